//! First weights from saved models: `train.init_from`.

use std::ops::Range;

use sparsemill_core::settings::differences;
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::SavedModel;

use crate::job::Job;
use crate::saved::{FILES, NcfModel, ids_of};
use crate::settings::NcfSettings;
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
            let model = SavedModel::open(path, &FILES)?;
            let saved = NcfModel(&model).settings()?;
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

    pub fn describe(&self) -> Result<Vec<Notice>> {
        let mut lines = Vec::new();
        for Part { model, .. } in &self.parts {
            let (saved, folder) = (NcfModel(model).ids()?, model.folder().display());
            let [users, items] = [0, 1].map(|table| {
                ids_of(&self.job.data, table).filter(|id| saved[table].row_of(id).is_some()).count()
            });
            let (all_users, all_items) = (self.job.data.users(), self.job.data.items());
            lines.push(Notice::Info(format!(
                "Starting from {folder}, which has {users} of the {all_users} users and {items} of the {all_items} items"
            )));
            if self.job.settings.eval.every != 0
                && NcfModel(model).data().fingerprint != self.job.data.identity().fingerprint
            {
                lines.push(Notice::Warning(format!(
                    "{folder} was trained on another split; if it has seen the items that are now \
                     held out, the figures are too high"
                )));
            }
        }
        Ok(lines)
    }

    /// Reads the models. The result sets whole rows of a table, from a key on, with no optimizer state.
    pub fn rows(&self) -> Result<impl Fn(usize, u64, &mut [f32])> {
        let mut loaded = Vec::new();
        for Part { model, shape, .. } in &self.parts {
            let ids = NcfModel(model).ids()?;
            let tables = NcfModel(model).tables(shape, ids.each_ref().map(|ids| ids.count()))?;
            if !tables.iter().flatten().all(|weight| weight.is_finite()) {
                return Err(Failure::reading(model.folder(), "its weights hold NaN or infinity"));
            }
            loaded.push((ids, tables));
        }
        let dense = self.dense(&Vec::from_iter(loaded.iter().map(|(_, tables)| tables)));
        let specs = self.job.tables.each_ref().map(|table| &table.spec);
        Ok(move |table: usize, first: u64, rows: &mut [f32]| {
            let initialize = specs[table].initializer();
            rows.fill(0.0);
            for (row, key) in rows.chunks_mut(specs[table].stride()).zip(first as usize..) {
                if table == DENSE {
                    let weights = dense.chunks(DENSE_ROW_WIDTH).nth(key).unwrap_or_default();
                    row[..weights.len()].copy_from_slice(weights);
                    continue;
                }
                initialize(key as u64, row);
                let id = [Dataset::user_id, Dataset::item_id][table](&self.job.data, key as u32);
                for (Part { columns, .. }, (ids, tables)) in self.parts.iter().zip(&loaded) {
                    if let Some(saved) = ids[table].row_of(id) {
                        row[columns.clone()].copy_from_slice(
                            &tables[table][saved * columns.len()..][..columns.len()],
                        );
                    }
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
