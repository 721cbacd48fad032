//! The model's forward and backward pass, fused: a tile of samples goes through gather, forward,
//! loss, backward and scatter while it is still in cache.

mod embedding;
mod head;
mod loss;
mod product;
mod section;
mod step;
mod tower;

use std::ops::Range;

use fearless_simd::prelude::*;
use sparsemill_kernels::matmul::ROW_BLOCK;
use sparsemill_kernels::simd::{LANES, with_simd};
use sparsemill_kernels::{Dropout, Floats, PrefetchQueue, Rows, SimdLevel};

use self::embedding::{Side, Sums};
use self::head::Head;
use self::product::ItemsInPlace;
pub use self::section::{Inputs, Returns, Section};
pub use self::step::StepKernels;
use self::tower::Tower;
use crate::batch::Batch;
use crate::regularizers::Regularizers;
use crate::shape::{ITEMS, Shape, USERS};

/// A step's rows beyond this much would leave the second-level cache again before their update.
const CACHED_ROW_BYTES: usize = 1 << 20;

/// Runs `$body` with some widths, which are constants if they are the default model's. Loops over a
/// few vectors cost more in counting than in arithmetic, unless they are unrolled.
macro_rules! unrolled_for {
    ($usual:expr, $widths:pat = $actual:expr => $body:expr) => {
        if $actual == $usual {
            let $widths = $usual;
            $body
        } else {
            let $widths = $actual;
            $body
        }
    };
}
use unrolled_for;

/// Where a batch's users or items are: entry `n` is the row at `slots[places[n]]`, and its
/// gradient is added to row `places[n]` of the gradients.
#[derive(Clone, Copy)]
pub struct Embeddings<'a> {
    pub rows: Rows<'a>,
    pub slots: &'a [u32],
    pub places: &'a [u32],
}

impl Embeddings<'_> {
    #[inline(always)]
    fn slot(&self, entry: usize) -> u32 {
        self.slots[self.places[entry] as usize]
    }
}

/// The samples that are in the buffers: `groups` users with `group_len` items each.
#[derive(Clone, Copy)]
struct Tile<'a> {
    groups: usize,
    group_len: usize,
    /// With the serial of each group.
    dropout: Option<(Dropout, &'a [u64])>,
}

impl Tile<'_> {
    #[inline(always)]
    fn samples(&self) -> usize {
        self.groups * self.group_len
    }

    #[inline(always)]
    fn samples_of(&self, group: usize) -> Range<usize> {
        group * self.group_len..(group + 1) * self.group_len
    }
}

/// One thread's copy of the dense weights, laid out for the kernels, and its tile buffers.
pub struct Network {
    level: SimdLevel,
    group_len: usize,
    tile_groups: usize,
    sides: [Side; 2],
    tower: Option<Tower>,
    head: Head,
    /// Whether training can use [`ItemsInPlace`].
    has_plain_items: bool,
    /// -1 for a positive, 1 for a negative, and 0 where there is no sample.
    signs: Floats,
    /// The logits, which the loss replaces with its gradients.
    logits: Floats,
    queue: PrefetchQueue,
}

impl Network {
    pub fn new(level: SimdLevel, shape: &Shape, group_len: usize) -> Self {
        let groups = groups_per_tile(shape, group_len);
        let samples = groups * group_len;
        Self {
            level,
            group_len,
            tile_groups: groups,
            sides: [Side::new(shape, groups), Side::new(shape, samples)],
            tower: (shape.tower_columns > 0).then(|| Tower::new(level, shape, groups, samples)),
            head: Head::new(shape),
            has_plain_items: shape.tower_columns == 0 && shape.factors.is_multiple_of(LANES),
            signs: Floats::zeros(samples.next_multiple_of(LANES)),
            logits: Floats::zeros(samples.next_multiple_of(LANES)),
            queue: PrefetchQueue::default(),
        }
    }

    /// Takes the dense weights, in the order that [`Shape`] gives.
    pub fn load(&mut self, dense: &[f32]) {
        self.tower.iter_mut().for_each(|tower| tower.load(dense));
        self.head.load(dense);
    }

    /// Returns the batch's summed loss, and writes the summed gradients: one row for each slot of
    /// the users and of the items, and the dense weights'.
    pub fn train(
        &mut self,
        batch: &Batch,
        tables: [Embeddings; 2],
        regularizers: Regularizers,
        [users, items, dense]: [&mut [f32]; 3],
    ) -> f64 {
        assert_eq!(batch.group_len, self.group_len);
        let row_bytes = tables.map(|of| of.slots.len() * of.rows.stride() * size_of::<f32>());
        self.queue.with_state = row_bytes[USERS] + row_bytes[ITEMS] <= CACHED_ROW_BYTES;
        // Later tiles' rows are fetched while the tile before them is computed.
        for (table, entries) in tables.iter().zip([1, self.group_len]) {
            let first_tile = 0..table.places.len().min(entries * self.tile_groups);
            first_tile.for_each(|entry| table.rows.prefetch(table.slot(entry)));
        }
        let (mut gradients, mut loss) = ([users, items].map(Sums::new), 0.0);
        for first in (0..batch.users.len()).step_by(self.tile_groups) {
            let groups = first..(first + self.tile_groups).min(batch.users.len());
            let l2 = regularizers.embedding_l2;
            loss += with_simd!(self.level, simd => match self.has_plain_items {
                true => self.train_in_place(simd, batch, groups, tables, l2, &mut gradients),
                false => self.train_tile(simd, batch, groups, tables, regularizers, &mut gradients),
            });
        }
        gradients.into_iter().for_each(Sums::finish);
        // For the gaps between layers.
        dense.fill(0.0);
        self.tower.iter_mut().for_each(|tower| tower.take_gradients(dense));
        self.head.take_gradients(dense);
        loss
    }

    /// Writes the logit of `user`, a row's weights, with the item at each of `slots`.
    pub fn score(&mut self, user: &[f32], items: Rows, slots: &[u32], logits: &mut [f32]) {
        assert_eq!(slots.len(), logits.len());
        let samples = self.tile_groups * self.group_len;
        // A longer list is the catalogue in order, which needs no help.
        slots.iter().take(2 * samples).for_each(|&slot| items.prefetch(slot));
        for (slots, logits) in slots.chunks(samples).zip(logits.chunks_mut(samples)) {
            with_simd!(self.level, simd => {
                self.sides[USERS].gather(simd, std::iter::once(user));
                self.sides[ITEMS].gather(simd, slots.iter().map(|&slot| items.weights(slot)));
                self.forward(simd, Tile { groups: 1, group_len: slots.len(), dropout: None });
            });
            logits.copy_from_slice(&self.logits[..logits.len()]);
        }
    }

    #[inline(always)]
    fn train_tile<S: Simd>(
        &mut self,
        simd: S,
        batch: &Batch,
        groups: Range<usize>,
        tables: [Embeddings; 2],
        regularizers: Regularizers,
        gradients: &mut [Sums; 2],
    ) -> f64 {
        let dropout = regularizers.dropout.map(|dropout| (dropout, &batch.serials[groups.clone()]));
        let tile = Tile { groups: groups.len(), group_len: self.group_len, dropout };
        let entries = [groups.clone(), groups.start * tile.group_len..groups.end * tile.group_len];
        for ((side, table), entries) in self.sides.iter_mut().zip(&tables).zip(entries.clone()) {
            let next_tile = entries.end..(entries.end + entries.len()).min(table.places.len());
            next_tile.for_each(|entry| self.queue.push(table.rows, table.slot(entry)));
            side.gather(simd, entries.map(|entry| table.rows.weights(table.slot(entry))));
        }
        self.set_signs(batch, groups.clone());
        self.forward(simd, tile);
        let padded = tile.samples().next_multiple_of(LANES);
        let mut loss = loss::cross_entropy(simd, &self.signs[..padded], &mut self.logits[..padded]);
        self.head.backward(simd, tile, &self.logits, &mut self.sides, self.tower.as_mut());
        if let Some(tower) = &mut self.tower {
            tower.backward(simd, tile, &mut self.sides, &mut self.queue);
        }
        self.queue.fetch_rest();
        for table in [USERS, ITEMS] {
            let places = &tables[table].places[entries[table].clone()];
            self.sides[table].scatter(simd, places, &mut gradients[table]);
            let (tile, rows) = ((batch, groups.clone()), (table, tables[table]));
            loss += embedding::penalize(
                simd,
                tile,
                rows,
                regularizers.embedding_l2,
                &mut gradients[table],
            );
        }
        loss
    }

    #[inline(always)]
    fn train_in_place<S: Simd>(
        &mut self,
        simd: S,
        batch: &Batch,
        groups: Range<usize>,
        [of_users, of_items]: [Embeddings; 2],
        l2: f32,
        [user_sums, item_sums]: &mut [Sums; 2],
    ) -> f64 {
        self.set_signs(batch, groups.clone());
        let Self { sides: [users, spare], head, signs, logits, .. } = self;
        let items = ItemsInPlace { batch, groups: groups.clone(), table: of_items };
        users.gather(simd, groups.clone().map(|entry| of_users.rows.weights(of_users.slot(entry))));
        items.forward(simd, head, users, logits);
        let padded = (groups.len() * batch.group_len).next_multiple_of(LANES);
        let loss = loss::cross_entropy(simd, &signs[..padded], &mut logits[..padded]);
        let scratch = spare.gradients.product.row_mut(0);
        let penalty = items.backward(simd, (logits, l2), (head, users), scratch, item_sums);
        users.scatter(simd, &of_users.places[groups.clone()], user_sums);
        loss + penalty
            + embedding::penalize(simd, (batch, groups), (USERS, of_users), l2, user_sums)
    }

    #[inline(always)]
    fn forward<S: Simd>(&mut self, simd: S, tile: Tile) {
        if let Some(tower) = &mut self.tower {
            tower.forward(simd, tile, &mut self.sides, &mut self.queue);
        }
        self.head.forward(simd, tile, &self.sides, self.tower.as_ref(), &mut self.logits);
    }

    #[inline(always)]
    fn set_signs(&mut self, batch: &Batch, groups: Range<usize>) {
        let (signs, padding) = self.signs.split_at_mut(groups.len() * self.group_len);
        padding.fill(0.0);
        signs.fill(1.0);
        for (group, signs) in groups.zip(signs.chunks_exact_mut(self.group_len)) {
            signs[0] = -1.0;
            if batch.samples_in(group) == 1 {
                signs[1..].fill(0.0);
            }
        }
    }
}

/// A small tower's tile stays in L1. A wide tower's weights do not fit there, so its tile is
/// long enough to pay for streaming them in.
fn groups_per_tile(shape: &Shape, group_len: usize) -> usize {
    let samples = if shape.dense_len() <= 16_384 { 60 } else { 240 };
    (samples / group_len).max(1).next_multiple_of(ROW_BLOCK)
}
