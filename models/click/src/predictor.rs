//! A saved model in memory, to be evaluated or asked.

use std::sync::{Mutex, PoisonError};

use sparsemill_core::settings::DataSettings;
use sparsemill_core::{Failure, Notice, Result, machine};
use sparsemill_datasets::clicks::{Record, Row, for_each_record, for_each_unlabelled};
use sparsemill_family::{Names, Predictor, TakeVectors, Vectors};
use sparsemill_kernels::SimdLevel;
use sparsemill_store::tensors::ReadRows;
use sparsemill_store::{KeyIndex, KeyedRows, Slab};

use crate::architecture::DENSE;
use crate::batch::Encoder;
use crate::evaluation::Scorer;
use crate::saved::{RUN_ROWS, Saved};

/// The first rows of each batch are searched for values that the model does not know.
const CHECKED_ROWS: usize = 64;
/// With fewer rows, a column's values may all be new by chance.
const MIN_CHECKED_ROWS: usize = 10;

pub struct LoadedModel {
    pub saved: Saved,
    index: KeyIndex,
    rows: Slab,
    dense: Vec<f32>,
}

impl LoadedModel {
    pub fn new(saved: Saved) -> Result<Self> {
        let (count, width) = (saved.description.keys, saved.architecture.row_width());
        let bytes = count * (width * size_of::<f32>() + KeyIndex::BYTES_PER_KEY) as u64;
        machine::check_fits("the model", bytes, "use a machine with more memory")?;
        let (mut index, mut rows) = (KeyIndex::new()?, Slab::new(width, width, count as usize)?);
        index.reserve(count as usize)?;
        saved.for_each_run(0..count, |keys, weights| {
            rows.floats_mut()[index.count() * width..][..weights.len()].copy_from_slice(weights);
            let repeated =
                keys.iter().find(|&&key| index.insert(key, index.count() as u32).is_some());
            repeated.map_or(Ok(()), |&key| Err(saved.repeated_key(key)))
        })?;
        Ok(Self { dense: saved.dense()?, saved, index, rows })
    }

    fn probabilities(&self, scorer: &mut Scorer) -> Result<Vec<f64>> {
        scorer.index();
        let weights = self.table().look_up(scorer.keys());
        let logits = scorer.logits(&self.saved.architecture, [&weights, &self.dense])?;
        Ok(logits.into_iter().map(|logit| 1.0 / (1.0 + libm::exp(-logit))).collect())
    }

    fn table(&self) -> KeyedRows<'_> {
        KeyedRows { index: &self.index, rows: self.rows.rows() }
    }
}

impl ReadRows for LoadedModel {
    fn width(&self, table: usize) -> usize {
        let architecture = &self.saved.architecture;
        if table == DENSE { architecture.dense_size()[1] } else { architecture.row_width() }
    }

    fn gather(&mut self, _: usize, keys: &[u32]) -> Result<Vec<f32>> {
        let width = self.width(DENSE);
        Ok(keys
            .iter()
            .flat_map(|&key| &self.dense[key as usize * width..][..width])
            .copied()
            .collect())
    }

    fn look_up(&mut self, _: usize, keys: &[u64]) -> Result<Vec<f32>> {
        Ok(self.table().look_up(keys))
    }

    fn in_memory(&mut self, _: usize) -> Option<KeyedRows<'_>> {
        Some(self.table())
    }
}

impl Predictor for LoadedModel {
    fn predict(
        &self,
        data: &DataSettings,
        level: SimdLevel,
        take: &mut dyn FnMut(&[f64]) -> Result<bool>,
    ) -> Result<Vec<Notice>> {
        let (schema, architecture) = (&self.saved.description.features, &self.saved.architecture);
        let (encoder, spare) = (Encoder::new(schema, architecture), Mutex::new(Vec::new()));
        let spare = || spare.lock().unwrap_or_else(PoisonError::into_inner);
        let score = |rows: &mut dyn Iterator<Item = Row>| {
            let mut scorer = spare().pop().unwrap_or_else(|| Scorer::new(level));
            scorer.batch.clear();
            let mut unseen = vec![0; schema.categorical.len()];
            for (at, row) in rows.enumerate() {
                for (count, &key) in unseen.iter_mut().zip(row.keys).filter(|_| at < CHECKED_ROWS) {
                    *count += usize::from(self.index.find(key).is_none());
                }
                encoder.append(row, &mut scorer.batch);
            }
            let probabilities = self.probabilities(&mut scorer);
            spare().push(scorer);
            probabilities.map(|all| (all, unseen))
        };
        let (mut checked, mut unseen) = (0, vec![0; schema.categorical.len()]);
        let mut notices = for_each_unlabelled(data, schema, score, |scored| {
            let (probabilities, counts) = scored?;
            checked += probabilities.len().min(CHECKED_ROWS);
            unseen.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
            take(&probabilities)
        })?;
        for (column, unseen) in schema.categorical.iter().zip(unseen) {
            if checked >= MIN_CHECKED_ROWS && 10 * unseen > 9 * checked {
                notices.push(Notice::warning(format!(
                    "nearly every value of {column:?} is new to the model; check that they are spelled as in training"
                )));
            }
        }
        Ok(notices)
    }

    fn predict_records(
        &self,
        requests: &[&[Record]],
        level: SimdLevel,
    ) -> Result<Vec<Result<Vec<f64>>>> {
        let schema = &self.saved.description.features;
        let (encoder, mut scorer) =
            (Encoder::new(schema, &self.saved.architecture), Scorer::new(level));
        scorer.batch.clear();
        let counts = Vec::from_iter(requests.iter().map(|records| {
            for_each_record(schema, records, |row| encoder.append(row, &mut scorer.batch))
                .map(|()| records.len())
        }));
        let is_empty = scorer.batch.labels.is_empty();
        let mut all =
            if is_empty { Vec::new() } else { self.probabilities(&mut scorer)? }.into_iter();
        Ok(counts
            .into_iter()
            .map(|count| Ok(all.by_ref().take(count.map_err(Failure::input)?).collect()))
            .collect())
    }

    fn vectors(&self, take: TakeVectors) -> Result<()> {
        let width = self.saved.architecture.row_width();
        let parts = (self.index.count() as u64).div_ceil(RUN_ROWS).max(1);
        (0..parts).try_for_each(|part| {
            let keys = Vec::from_iter(self.index.part(part, parts));
            take(Vectors {
                names: Names::Keys(&keys),
                width,
                values: &self.table().look_up(&keys),
                biases: None,
            })
        })
    }
}
