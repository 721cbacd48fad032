//! The loss against shared negatives: for each chunk of the queries, a product for the logits, a
//! kernel for their gradients, and two products that send those back.

use sparsemill_core::Result;
use sparsemill_core::settings::Loss;

use super::product::Store;
use super::program::{Contrasting, Query, TILE};
use super::queue::Queue;
use crate::backend::{Contrast, Tensor};

/// Bounds the memory of the logits, but for a catalogue so large that a tile of queries has more.
pub const CHUNK_LOGITS: usize = 1 << 26;

/// The queries in a chunk.
pub fn chunk_rows(queries: usize, negatives: usize, chunk_logits: usize) -> usize {
    ((chunk_logits / negatives.max(1) / TILE).max(1) * TILE).min(queries)
}

pub fn contrast(
    queue: &mut Queue,
    (contrast, chunk_logits): (&Contrast, usize),
    inputs @ [queries, _, negatives]: [Tensor; 3],
) -> Result<[Tensor; 3]> {
    let (rows, width, count) = (queries.rows, queries.columns, negatives.rows);
    let (chunk, loss, scale) =
        (chunk_rows(rows, count, chunk_logits), contrast.loss, contrast.scale);
    let results =
        [queue.allocate(rows, width)?, queue.allocate(rows, width)?, queue.zeros(count, width)?];
    let products = queue.allocate(chunk, count)?;
    let of_products =
        if loss == Loss::Softmax { products } else { queue.allocate(chunk, count)? };
    let [products, of_products] = [products, of_products].map(|tensor| queue.matrix(tensor));
    let [[queries, targets, negatives], [of_queries, of_targets, of_negatives]] =
        [inputs, results].map(|tensors| tensors.map(|tensor| queue.matrix(tensor)));

    let details = queue.list(&Vec::from_iter((0..rows).map(|query| Query {
        weight: contrast.weights[query],
        offset: if loss == Loss::Softmax { contrast.offsets[0][query] } else { 0.0 },
        list_start: contrast.lists[query].start,
        list_end: contrast.lists[query].end,
    })));
    let (listed, offsets) = (queue.list(&contrast.listed), queue.list(&contrast.offsets[1]));
    queue.push(move |on| {
        let multiply = |factors, result| on.multiplier.multiply(on.kernels, factors, result);
        let judge =
            if loss == Loss::Softmax { &on.kernels.softmax_loss } else { &on.kernels.pair_loss };
        (0..rows).step_by(chunk.max(1)).try_for_each(|first| {
            let len = chunk.min(rows - first);
            let args = Contrasting {
                queries: queries.slice(first, len),
                targets: targets.slice(first, len),
                products: products.slice(0, len),
                of_queries: of_queries.slice(first, len),
                of_targets: of_targets.slice(first, len),
                of_products: of_products.slice(0, len),
                details: on.at(details).offset(first),
                listed: on.at(listed),
                offsets: on.at(offsets),
                progress: on.progress,
                scale,
                is_bpr: (loss == Loss::Bpr).into(),
            };
            if count == 0 {
                return judge.launch(args.products.row_threads(), &args);
            }
            let [queries, negatives, gradients] =
                [args.queries, negatives, args.of_products].map(|matrix| matrix.factor());
            multiply([queries, negatives.transposed()], (Store::Assign, args.products))?;
            judge.launch(args.products.row_threads(), &args)?;
            multiply([gradients, negatives], (Store::Add, args.of_queries))?;
            multiply([gradients.transposed(), queries], (Store::Add, of_negatives))
        })
    });
    Ok(results)
}
