//! Rows under any `u64` keys, created when first touched.

use std::path::Path;

use sparsemill_core::Result;
use sparsemill_core::node::NodeId;
use sparsemill_core::orders::Piece;
use sparsemill_kernels::{Rows, RowsMut};

use crate::checkpoint::PieceWriter;
use crate::{KeyIndex, Slab, TableSpec};

const PREFETCH_ROWS_AHEAD: usize = 8;

pub struct Table {
    spec: TableSpec,
    index: KeyIndex,
    slab: Slab,
}

impl Table {
    pub fn new(spec: TableSpec) -> Result<Self> {
        Ok(Self { index: KeyIndex::new()?, slab: Slab::new(spec.width, spec.stride(), 0)?, spec })
    }

    /// Appends the slot of each key to `slots`, or [`KeyIndex::ABSENT`] if it has no row.
    pub fn find(&self, keys: &[u64], slots: &mut Vec<u32>) {
        self.index.find_all(keys, slots);
    }

    /// Gives a row and a slot to each key that [`find`](Self::find) found none for.
    pub fn create_missing(&mut self, keys: &[u64], slots: &mut [u32]) -> Result<()> {
        let missing = slots.iter().filter(|&&slot| slot == KeyIndex::ABSENT).count();
        if missing == 0 {
            return Ok(());
        }
        self.index.reserve(missing)?;
        self.slab.reserve(self.index.count() + missing)?;
        let (initialize, mut rows) = (self.spec.initializer(), self.slab.rows_mut());
        for (&key, slot) in keys.iter().zip(slots).filter(|(_, slot)| **slot == KeyIndex::ABSENT) {
            // A key may be here twice.
            *slot = self.index.find(key).unwrap_or_else(|| {
                let slot = self.index.count() as u32;
                self.index.insert(key, slot);
                initialize(key, rows.with_state(slot));
                slot
            });
        }
        Ok(())
    }

    pub fn row_count(&self) -> usize {
        self.index.count()
    }

    pub fn index(&self) -> &KeyIndex {
        &self.index
    }

    pub fn has_row(&self, key: u64) -> bool {
        self.index.find(key).is_some()
    }

    /// Writes every row into the checkpoint folder `folder`.
    pub fn save(&self, folder: &Path, writer: NodeId) -> Result<Piece> {
        let (mut piece, rows) = (PieceWriter::create(folder, writer, &self.spec)?, self.rows());
        self.index.for_each_sorted(|entries| {
            entries.iter().enumerate().try_for_each(|(at, &(key, slot))| {
                if let Some(&(_, ahead)) = entries.get(at + PREFETCH_ROWS_AHEAD) {
                    rows.prefetch(ahead);
                }
                piece.write(key, rows.with_state(slot))
            })
        })?;
        piece.finish()
    }

    /// An upper bound, for a large table.
    pub fn bytes_per_row(spec: &TableSpec) -> usize {
        spec.stride() * size_of::<f32>() + KeyIndex::BYTES_PER_KEY
    }

    pub fn rows(&self) -> Rows<'_> {
        self.slab.rows()
    }

    pub fn rows_mut(&mut self) -> RowsMut<'_> {
        self.slab.rows_mut()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sparsemill_core::settings::Optimizer;

    use super::*;
    use crate::RowInit;

    fn key() -> impl Strategy<Value = u64> {
        let edges = prop::sample::select(&[0, 1 << 24, 1 << 32, 1 << 53, u64::MAX][..]);
        prop_oneof![0..2000u64, any::<u64>(), (edges, 0..3u64).prop_map(|(e, d)| e.wrapping_add(d))]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 50, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_key_keeps_its_own_row_as_the_table_grows(
            requests in prop::collection::vec(prop::collection::vec(key(), 0..300), 1..12)
        ) {
            let spec = TableSpec {
                name: "t".into(),
                width: 4,
                optimizer: Optimizer::Adagrad { eps: 1e-8 },
                weight_decay: 0.0,
                init: RowInit { seed: 5, std: 1.0, random_columns: 3, first_column: 0 },
            };
            let mut table = Table::new(spec.clone()).unwrap();
            let mut touches = HashMap::<u64, f32>::new();
            for keys in requests {
                let mut slots = Vec::new();
                table.find(&keys, &mut slots);
                table.create_missing(&keys, &mut slots).unwrap();
                for (key, slot) in keys.into_iter().zip(slots) {
                    let mut expected = [0.0; 8];
                    spec.initializer()(key, &mut expected);
                    expected[3] = *touches.entry(key).and_modify(|n| *n += 1.0).or_insert(1.0);
                    table.rows_mut().with_state(slot)[3] += 1.0;
                    prop_assert_eq!(table.rows().with_state(slot), expected);
                }
            }
        }
    }
}
