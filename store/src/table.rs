//! Rows under any `u64` keys, created when first touched.

use sparsemill_core::Failure;
use sparsemill_kernels::{Rows, RowsMut};

use crate::index::KeyIndex;
use crate::{Slab, TableSpec};

const PREFETCH_KEYS_AHEAD: usize = 16;

pub struct Table {
    spec: TableSpec,
    index: KeyIndex,
    slab: Slab,
}

impl Table {
    pub fn new(spec: TableSpec) -> Result<Self, Failure> {
        Ok(Self { index: KeyIndex::new()?, slab: Slab::new(spec.width, spec.stride(), 0)?, spec })
    }

    /// Appends the slot of each key to `slots`.
    pub fn locate(&mut self, keys: &[u64], slots: &mut Vec<u32>) -> Result<(), Failure> {
        self.index.reserve(keys.len())?;
        self.slab.reserve(self.index.len() + keys.len())?;
        let (initialize, mut rows) = (self.spec.initializer(), self.slab.rows_mut());
        slots.extend(keys.iter().enumerate().map(|(at, &key)| {
            if let Some(&ahead) = keys.get(at + PREFETCH_KEYS_AHEAD) {
                self.index.prefetch(ahead);
            }
            let (slot, is_new) = self.index.find_or_insert(key);
            if is_new {
                initialize(key, rows.with_state(slot));
            }
            slot
        }));
        Ok(())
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
                init: RowInit { seed: 5, std: 1.0, random_columns: 3 },
            };
            let mut table = Table::new(spec.clone()).unwrap();
            let mut touches = HashMap::<u64, f32>::new();
            for keys in requests {
                let mut slots = Vec::new();
                table.locate(&keys, &mut slots).unwrap();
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
