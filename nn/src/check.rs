//! A random step that uses every operation, for holding a backend to the reference.

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Loss;
use sparsemill_kernels::Dropout;

use crate::backend::{Backend, Contrast, Pooling, Run, Tensor};

const TABLE_ROWS: u32 = 23;
const LISTED: u32 = 40;
const DECAYS: [f32; 2] = [0.8, 0.4];

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub width: usize,
    pub runs: usize,
    pub negatives: usize,
    /// Up to 2.
    pub decays: usize,
}

pub struct RandomStep {
    sizes: Sizes,
    /// The rows, and the gates.
    pub weights: [Vec<f32>; 2],
    runs: Vec<Run>,
    entries: Vec<u32>,
    entry_weights: Vec<f32>,
    contrast: Contrast,
    /// The rows of the targets, and of the negatives.
    keys: [Vec<u32>; 2],
}

impl RandomStep {
    pub fn new(sizes: Sizes, loss: Loss, seed: u64) -> Self {
        let stream = Stream::new(seed, "random step");
        let floats = |label, count: usize, least: f64| {
            Vec::from_iter((0..count as u64).map(|at| (least + stream.fork(label).unit(at)) as f32))
        };
        let numbers = |label, count: usize, bound| {
            Vec::from_iter((0..count as u64).map(|at| stream.fork(label).below(at, bound)))
        };
        let mut runs = Vec::<Run>::new();
        for lengths in numbers(0, 3 * sizes.runs, 9).chunks(3) {
            let start = runs.last().map_or(0, |run| run.end);
            let [before, own, after] = [0, 1, 2].map(|part| lengths[part] as usize);
            let targets = start + before..start + before + own + 1;
            runs.push(Run { start, end: targets.end + after + usize::from(own == 0), targets });
        }
        let entries = numbers(1, runs.last().map_or(0, |run| run.end), TABLE_ROWS);
        let targets =
            Vec::from_iter(runs.iter().flat_map(|run| &entries[run.targets.clone()]).copied());
        let (queries, listed) =
            (targets.len(), numbers(2, LISTED as usize, sizes.negatives as u32));
        let lists = numbers(10, queries, LISTED).into_iter().zip(numbers(11, queries, 5));
        Self {
            sizes,
            weights: [
                floats(3, TABLE_ROWS as usize * sizes.width, -0.5),
                floats(4, (1 + DECAYS.len()) * sizes.width, 0.2),
            ],
            entry_weights: floats(5, entries.len(), 0.5),
            contrast: Contrast {
                loss,
                scale: 3.0,
                weights: floats(6, queries, 0.5),
                offsets: [floats(8, queries, -0.5), floats(9, sizes.negatives, -0.5)],
                lists: lists.map(|(start, len)| start..LISTED.min(start + len)).collect(),
                listed,
            },
            keys: [targets, numbers(7, sizes.negatives, TABLE_ROWS)],
            runs,
            entries,
        }
    }

    /// The loss, and then the gradients of the rows and of the gates.
    pub fn run(&self, backend: &mut dyn Backend) -> Result<[Vec<f64>; 3]> {
        backend.begin_step();
        let [rows, gates] =
            self.weights.each_ref().map(|weights| backend.upload(weights, self.sizes.width));
        self.run_on(backend, [rows?, gates?])
    }

    pub fn run_on(
        &self,
        backend: &mut dyn Backend,
        [rows, gates]: [Tensor; 2],
    ) -> Result<[Vec<f64>; 3]> {
        let [of_rows, of_gates] =
            [backend.zeros(rows.rows, rows.columns)?, backend.zeros(gates.rows, gates.columns)?];
        let (contrast, decays) = (&self.contrast, &DECAYS[..self.sizes.decays]);
        let pooling =
            Pooling { runs: &self.runs, rows: &self.entries, weights: &self.entry_weights, decays };
        let queries = backend.pool(pooling, rows, gates)?;
        let (dropout, serials) = (Dropout::new(0.2, 1, 1), &Vec::from_iter(0..queries.rows as u64));
        dropout.iter().try_for_each(|&dropout| backend.dropout(queries, dropout, serials))?;
        backend.fill_column(queries, 0, 0.5)?;
        let [targets, negatives] =
            [backend.gather(rows, &self.keys[0])?, backend.gather(rows, &self.keys[1])?];
        let factors = backend.normalize(queries)?;
        let [of_queries, of_targets, of_negatives] =
            backend.contrast(contrast, [queries, targets, negatives])?;
        backend.normalize_backward(queries, factors, of_queries)?;
        backend.penalize(targets, 0.1, of_targets)?;
        backend.scatter_add(of_targets, &self.keys[0], of_rows)?;
        backend.scatter_add(of_negatives, &self.keys[1], of_rows)?;
        backend.fill_column(of_queries, 0, 0.0)?;
        dropout.iter().try_for_each(|&dropout| backend.dropout(of_queries, dropout, serials))?;
        backend.pool_backward(pooling, [rows, gates], of_queries, [of_rows, of_gates])?;
        Ok([vec![backend.take_loss()?], backend.download(of_rows)?, backend.download(of_gates)?])
    }
}
