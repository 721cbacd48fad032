//! First weights from saved models: `train.init_from`.

use std::ops::Range;

use sparsemill_core::settings::differences;
use sparsemill_core::{Failure, Result};
use sparsemill_family::folder::SavedModel;
use sparsemill_ranking::saved::SavedRecommender;

use crate::job::Job;
use crate::saved::read_tables;
use crate::settings::{NcfSettings, SCHEMA};
use crate::shape::{DENSE, DENSE_ROW_WIDTH, Linear, Shape, TABLES};

/// The settings that a model's tensors follow from.
const SHAPE_KEYS: [&str; 4] = ["model.kind", "model.factors", "model.layers", "model.bias"];

/// A saved model whose rows are some columns of the job's.
struct Part {
    model: SavedModel,
    shape: Shape,
    columns: Range<usize>,
}

pub struct WarmStart<'a> {
    job: &'a Job,
    /// One, or a gmf and then an mlp.
    parts: Vec<Part>,
}

impl<'a> WarmStart<'a> {
    /// `None` if the job starts fresh. Refuses models that do not make up the job's.
    pub fn open(job: &'a Job) -> Result<Option<Self>> {
        let settings = &job.settings;
        let (ours, shape, is_pair) =
            (settings.shared(), &job.model.shape, settings.train.init_from.len() == 2);
        let mut parts = Vec::new();
        for path in &settings.train.init_from {
            let refuse = |problem| {
                Failure::input(format!("train.init_from has {}, {problem}", path.display()))
            };
            let (model, saved) = SavedRecommender::open_for_warm_start(path, settings, &[SCHEMA])?;
            let theirs = saved.shared();
            let columns = match (is_pair, &*theirs["model.kind"], &*ours["model.kind"]) {
                (false, ..) => 0..shape.row_width(),
                (true, "gmf", "neumf") => 0..shape.factors,
                (true, "mlp", "neumf") => shape.factors..shape.row_width(),
                _ => {
                    return Err(refuse(
                        "but two models must be a gmf and an mlp, for a neumf".into(),
                    ));
                }
            };
            let changes = differences([&theirs, &ours]);
            let mut changes =
                SHAPE_KEYS[is_pair.into()..].iter().filter_map(|key| changes.get_key_value(key));
            if let Some((key, [theirs, ours])) = changes.find(|(_, values)| values[0] != "unset") {
                return Err(refuse(format!(
                    "whose {key} is {theirs}, but the job's is {ours}; set that to the same"
                )));
            }
            if parts.iter().any(|part: &Part| part.columns == columns) {
                return Err(refuse(
                    "but two models must be a gmf and an mlp, not two of a kind".into(),
                ));
            }
            parts.push(Part { model, shape: NcfSettings::of(&saved)?.shape, columns });
        }
        parts.sort_by_key(|part| part.columns.start);
        Ok((!parts.is_empty()).then_some(Self { job, parts }))
    }

    /// Reads the models. The result sets whole rows of a table, from a key on, with no optimizer state.
    pub fn rows(&self) -> Result<impl Fn(usize, u64, &mut [f32])> {
        let mut loaded = Vec::new();
        for Part { model, shape, .. } in &self.parts {
            let saved = SavedRecommender::new(model)?;
            let tables = read_tables(&saved, shape, 0)?;
            saved.check_finite(&tables)?;
            loaded.push((saved, tables));
        }
        let dense = self.dense(&Vec::from_iter(loaded.iter().map(|(_, tables)| tables)));
        let specs = self.job.tables.each_ref().map(|table| &table.spec);
        Ok(move |table: usize, first: u64, rows: &mut [f32]| {
            let (initialize, stride) = (specs[table].initializer(), specs[table].stride());
            rows.fill(0.0);
            for (row, key) in rows.chunks_mut(stride).zip(first..) {
                if table == DENSE {
                    let weights =
                        dense.chunks(DENSE_ROW_WIDTH).nth(key as usize).unwrap_or_default();
                    row[..weights.len()].copy_from_slice(weights);
                    continue;
                }
                initialize(key, row);
                for (Part { columns, .. }, (saved, tables)) in self.parts.iter().zip(&loaded) {
                    let part = &mut row[columns.clone()];
                    saved.copy_rows((&self.job.data, table), &tables[table], (key, stride), part);
                }
            }
        })
    }

    /// From two models, the mlp's layers and half of each head, as in He et al. (2017).
    fn dense(&self, saved: &[&[Vec<f32>; TABLES]]) -> Vec<f32> {
        let [gmf, mlp] = &self.parts[..] else { return saved[0][DENSE].clone() };
        let heads = [(&gmf.shape.head, &saved[0][DENSE]), (&mlp.shape.head, &saved[1][DENSE])];
        let halves = |of: fn(&Linear) -> &Range<usize>| {
            heads
                .into_iter()
                .flat_map(move |(head, dense)| &dense[of(head).clone()])
                .map(|weight| weight / 2.0)
        };
        let layers = saved[1][DENSE][..mlp.shape.head.weights.start].iter().copied();
        layers
            .chain(halves(|head| &head.weights))
            .chain(halves(|head| &head.bias).reduce(|a, b| a + b))
            .collect()
    }
}
