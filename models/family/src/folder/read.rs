//! Opens a model folder, trusting nothing in it.

use std::io::ErrorKind;
use std::path::Path;

use indexmap::IndexSet;
use serde_json::{Map, Value, json};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{FamilySchema, RawSettings};
use sparsemill_core::{Failure, Result};

use super::files::ModelFiles;
use super::tensor_file::TensorFile;
use super::{DESCRIPTION_FILE, FOLDER, FORMAT_VERSION, SAVED_SECTIONS, WEIGHTS_FILE};

pub struct SavedModel {
    pub files: ModelFiles,
    pub description: Map<String, Value>,
}

impl SavedModel {
    /// `path` is a model folder or a run folder, and `names` are the files that it may have.
    pub fn open(path: &Path, names: &[&'static str]) -> Result<Self> {
        let mut found = [path.to_owned(), path.join(FOLDER)].into_iter().filter_map(|folder| {
            match ModelFiles::open(folder.clone(), names) {
                Ok(files) => files.has(DESCRIPTION_FILE).then_some(Ok(files)),
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
                {
                    None
                }
                Err(cause) => Some(Err(Failure::reading(&folder, cause))),
            }
        });
        let files = found.next().ok_or_else(|| {
            Failure::input(format!(
                "{} holds no model; give the folder of a finished run, or its {FOLDER} folder",
                path.display()
            ))
        })??;
        let file = files.path(DESCRIPTION_FILE);
        let description: Map<String, Value> = files.json(DESCRIPTION_FILE)?;
        match description.get("format_version").and_then(Value::as_u64) {
            Some(FORMAT_VERSION) => Ok(Self { files, description }),
            Some(version) if version > FORMAT_VERSION => Err(Failure::reading(
                &file,
                format!("its format_version, {version}, needs a newer sparsemill; upgrade"),
            )),
            _ => Err(Failure::reading(&file, "it has no valid format_version")),
        }
    }

    /// The model's settings, and those of the data and evaluation that it was trained with.
    pub fn settings(&self, families: &'static [FamilySchema]) -> Result<RawSettings> {
        let mut sections = self.description.clone();
        sections.retain(|name, _| SAVED_SECTIONS.contains(&name.as_str()));
        let mut raw = RawSettings::new(families);
        raw.read_saved(&Value::Object(sections), &self.files.path(DESCRIPTION_FILE))?;
        super::find_frames(&mut raw, &self.folder().join("..")).map(|()| raw)
    }

    /// If `raw` has this model's `data.min_rating: auto`, puts in its place what that decided. A
    /// small later file says too little about the scale of the ratings to decide again.
    pub fn settle_min_rating(&self, raw: &mut RawSettings) -> Result<()> {
        let is_auto = raw.value("data.min_rating").is_some_and(|rule| rule == "auto");
        let Some(decided) = self.description.get("min_rating").filter(|_| is_auto) else {
            return Ok(());
        };
        let rule =
            if decided.is_number() { json!({ "if_rated": decided }) } else { decided.clone() };
        raw.read_saved(&json!({ "data.min_rating": rule }), &self.files.path(DESCRIPTION_FILE))
    }

    /// The fingerprint of the split that its figures are from.
    pub fn measured_split(&self) -> Option<&str> {
        let measured = self.before_refit().map(|measured| &measured["split_fingerprint"]);
        measured.or(self.description.get("split_fingerprint"))?.as_str()
    }

    /// What it records of the job that was measured, if it was then refitted on every row.
    pub fn before_refit(&self) -> Option<&Value> {
        self.description.get("refit").filter(|measured| measured.is_object())
    }

    /// Whether `data` is what its job read, or what that became in a warm start or a refit.
    pub fn was_made_from(&self, data: &DataIdentity) -> bool {
        let own =
            ["source_fingerprint", "split_fingerprint"].map(|field| self.description.get(field));
        let measured = self.before_refit().map(|measured| &measured["split_fingerprint"]);
        own.into_iter().chain([measured]).flatten().any(|known| *known == *data.fingerprint)
    }

    /// For a family that keeps `split_fingerprint` and `data_size`.
    pub fn data_identity(&self) -> DataIdentity {
        let text = |field| self.description.get(field).and_then(Value::as_str).unwrap_or("");
        DataIdentity::new(text("split_fingerprint"), text("data_size"))
    }

    /// The `train.epochs` of the run that it finished.
    pub fn epochs(&self) -> u64 {
        self.count("epochs")
    }

    /// The epoch whose weights it has.
    pub fn kept_epoch(&self) -> u64 {
        self.count("kept_epoch")
    }

    pub fn count(&self, field: &str) -> u64 {
        self.description.get(field).and_then(Value::as_u64).unwrap_or(0)
    }

    pub fn folder(&self) -> &Path {
        &self.files.folder
    }

    /// Every weight, tensor after tensor.
    pub fn all_weights(&self) -> Result<Vec<f32>> {
        TensorFile::open(&self.files, WEIGHTS_FILE)?.read_all()
    }
}

/// Original ids, in row order.
pub struct Ids(IndexSet<String>);

impl Ids {
    pub fn read(files: &ModelFiles, name: &str) -> Result<Self> {
        let listed: Vec<String> = files.json(name)?;
        let mut ids = IndexSet::with_capacity(listed.len());
        match listed.into_iter().find_map(|id| ids.replace(id)) {
            Some(id) => Err(files.fault(name, format!("{id:?} is listed twice"))),
            None => Ok(Self(ids)),
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn id(&self, row: usize) -> &str {
        &self.0[row]
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    pub fn row_of(&self, id: &str) -> Option<usize> {
        self.0.get_index_of(id)
    }
}
