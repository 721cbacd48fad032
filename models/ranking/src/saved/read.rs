//! Reads a saved recommender, trusting nothing in it.

use std::collections::HashMap;
use std::path::Path;

use safetensors::Dtype;
use serde_json::Value;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{FamilySchema, Settings};
use sparsemill_core::text::printable;
use sparsemill_core::{Failure, Result, machine};
use sparsemill_datasets::{Dataset, History};
use sparsemill_family::folder::{DESCRIPTION_FILE, Ids, SavedModel, TensorFile, WEIGHTS_FILE};
use sparsemill_store::TableSpec;
use sparsemill_store::tensors::Tensor;
use sparsemill_worker::RowSource;

use super::seen::Seen;
use super::{DISLIKES_FILE, FILES, ID_FILES, ITEMS, TITLES_FILE, USERS, id_of, ids_of};

/// Rows grow as they train, which changes no score but slows their learning. A warm start scales
/// them all back, to this many times the size of fresh ones, so that every night learns as fast.
const WARM_SCALE: f64 = 2.0;

/// The data that a model was trained on.
pub fn data_of(model: &SavedModel) -> DataIdentity {
    let fingerprint = model.description.get("split_fingerprint").and_then(Value::as_str);
    let counts = ["users", "items", "interactions"].map(|field| model.count(field));
    Dataset::identity_of(fingerprint.unwrap_or_default().into(), counts)
}

pub struct SavedRecommender<'a> {
    pub model: &'a SavedModel,
    /// Of the users, and of the items.
    pub ids: [Ids; 2],
}

impl<'a> SavedRecommender<'a> {
    /// `path` is a model folder or a run folder.
    pub fn open_folder(path: &Path) -> Result<SavedModel> {
        SavedModel::open(path, &FILES)
    }

    /// Opens one of `train.init_from` with its settings, and refuses a model of another family.
    pub fn open_for_warm_start(
        path: &Path,
        settings: &Settings,
        family: &'static [FamilySchema; 1],
    ) -> Result<(SavedModel, Settings)> {
        let (model, ours) = (Self::open_folder(path)?, settings.model.kind);
        let theirs = model.description.get("model").and_then(|model| model["kind"].as_str());
        if let Some(theirs) = theirs.filter(|kind| !family[0].kinds.contains(kind)) {
            return Err(Failure::input(format!(
                "train.init_from has {}, whose model.kind is {theirs}, but the job's is {ours}; \
                 set that to the same, or start afresh without train.init_from",
                path.display()
            )));
        }
        let saved = model.settings(family)?.resolve()?;
        Ok((model, saved))
    }

    pub fn new(model: &'a SavedModel) -> Result<Self> {
        let [users, items] = [USERS, ITEMS].map(|table| Ids::read(&model.files, ID_FILES[table]));
        Ok(Self { model, ids: [users?, items?] })
    }

    /// How many users and items it has.
    pub fn rows(&self) -> [u32; 2] {
        self.ids.each_ref().map(|ids| ids.count() as u32)
    }

    /// By item id; empty if the data had none.
    pub(crate) fn titles(&self) -> Result<HashMap<String, String>> {
        let files = &self.model.files;
        if files.has(TITLES_FILE) { files.json(TITLES_FILE) } else { Ok(HashMap::new()) }
    }

    /// The ids of each user and item that was disliked, where one of them has no row.
    pub(crate) fn unlisted_dislikes(&self) -> Result<Vec<(String, String)>> {
        let files = &self.model.files;
        if files.has(DISLIKES_FILE) { files.json(DISLIKES_FILE) } else { Ok(Vec::new()) }
    }

    pub(crate) fn seen(&self) -> Result<Seen> {
        Seen::open(&self.model.files, self.ids.each_ref().map(Ids::count))
    }

    /// All that it knows of its data.
    pub(crate) fn history(&self) -> Result<History> {
        let (seen, titles) = (self.seen()?, self.titles()?);
        let [user_ids, item_ids] =
            self.ids.each_ref().map(|ids| Vec::from_iter(ids.iter().map(String::from)));
        let title = |id| titles.get(id).map(|title| printable(title).into()).unwrap_or_default();
        Ok(History {
            titles: item_ids.iter().map(title).collect(),
            positives: seen.positives()?,
            repeats: seen.repeats()?,
            dislikes: (0..user_ids.len()).map(|user| seen.disliked(user).into()).collect(),
            unlisted_dislikes: self.unlisted_dislikes()?,
            latest_time: self.model.description.get("latest_time").and_then(|it| it.as_i64()),
            has_order: self.model.description.get("has_order").is_some_and(|has| has == true),
            has_weights: seen.has_weights(),
            user_ids,
            item_ids,
        })
    }

    /// Refuses a model whose weights, with `more_bytes` for scoring, are too large for this machine.
    pub fn check_fits(&self, more_bytes: usize) -> Result<()> {
        let files = &self.model.files;
        let weights = files.file(WEIGHTS_FILE)?.metadata();
        let bytes = weights.map_err(|cause| files.fault(WEIGHTS_FILE, cause))?.len();
        let advice = "give it more memory, or fewer cores or threads";
        machine::check_fits("the model", bytes + more_bytes as u64, advice)
    }

    /// The weights of each table, in the model's own order. `sizes` has each table's rows and width;
    /// a table whose tensors have no rows is one long row.
    pub fn tables<const N: usize>(
        &self,
        tensors: Vec<Tensor>,
        sizes: [(usize, usize); N],
    ) -> Result<[Vec<f32>; N]> {
        let file = TensorFile::open(&self.model.files, WEIGHTS_FILE)?;
        if let Some(extra) =
            file.names().iter().find(|name| tensors.iter().all(|t| t.name != **name))
        {
            return Err(
                file.fault(format!("{DESCRIPTION_FILE} describes a model with no tensor {extra}"))
            );
        }
        let places =
            tensors.iter().map(|tensor| file.find(&tensor.name, Dtype::F32, &tensor.dimensions));
        let places: Vec<_> = places.collect::<Result<_, _>>()?;
        let mut weights = sizes.map(|(rows, width)| vec![0.0; rows * width]);
        for (Tensor { table, columns, .. }, place) in tensors.into_iter().zip(places) {
            let (rows, width) = sizes[table];
            let values = file.read(place, 0..rows * columns.len())?;
            if columns.len() == width {
                weights[table] = values;
                continue;
            }
            let pairs = weights[table].chunks_mut(width).zip(values.chunks(columns.len()));
            pairs.for_each(|(row, values)| row[columns.clone()].copy_from_slice(values));
        }
        Ok(weights)
    }

    /// Refuses weights that could give no answer and no start.
    pub fn check_finite(&self, tables: &[Vec<f32>]) -> Result<()> {
        let is_sound = tables.iter().flatten().fold(true, |all, weight| all & weight.is_finite());
        let problem =
            "the model has weights that are not finite; train it again, or restore its files";
        if is_sound { Ok(()) } else { Err(Failure::reading(self.model.folder(), problem)) }
    }

    /// The `saved` rows of the users or of the items, in the order of `data`, which has no others.
    pub fn rows_for(&self, (data, table): (&Dataset, usize), saved: &[f32]) -> Result<Vec<f32>> {
        let mut matched = Vec::new();
        for id in ids_of(data, table) {
            let row = self.row_by_id(table, id, saved).ok_or_else(|| {
                let problem = format!("it does not list {id:?}, which the model was trained on");
                self.model.files.fault(ID_FILES[table], problem)
            })?;
            matched.extend_from_slice(row);
        }
        Ok(matched)
    }

    /// For a warm start. `rows` are those of the job's users or items from `first` on, `stride` floats
    /// apart. Each whose id the model knows gets its `saved` row at its start.
    pub fn copy_rows(
        &self,
        (data, table): (&Dataset, usize),
        saved: &[f32],
        (first, stride): (u64, usize),
        rows: &mut [f32],
    ) {
        for (row, key) in rows.chunks_mut(stride).zip(first as u32..) {
            let saved = self.row_by_id(table, id_of(data, table, key), saved).unwrap_or_default();
            row[..saved.len()].copy_from_slice(saved);
        }
    }

    /// For a warm start of a model that compares the directions of its items' rows. Gives `load` the
    /// `saved` rows, and fresh ones for new items.
    pub fn load_item_rows(
        &self,
        (data, spec): (&Dataset, &TableSpec),
        mut saved: Vec<f32>,
        load: impl FnOnce(RowSource) -> Result<()>,
    ) -> Result<()> {
        set_rms(&mut saved, WARM_SCALE * f64::from(spec.init.std));
        let (initialize, stride) = (spec.initializer(), spec.stride());
        load(&|first, rows| {
            rows.fill(0.0);
            rows.chunks_mut(stride).zip(first..).for_each(|(row, key)| initialize(key, row));
            self.copy_rows((data, ITEMS), &saved, (first, stride), rows);
            Ok(())
        })
    }

    fn row_by_id<'w>(&self, table: usize, id: &str, saved: &'w [f32]) -> Option<&'w [f32]> {
        let (row, count) = (self.ids[table].row_of(id)?, self.ids[table].count());
        saved.chunks(saved.len() / count).nth(row)
    }
}

fn set_rms(values: &mut [f32], wanted: f64) {
    let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
    let factor = wanted / (squares / values.len() as f64).sqrt().max(f32::MIN_POSITIVE.into());
    values.iter_mut().for_each(|value| *value = (f64::from(*value) * factor) as f32);
}
