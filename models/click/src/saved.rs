//! A click model's folder. `keys.safetensors` has the key of each row of the embedding table.

use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::clicks::Schema;
use sparsemill_family::folder::{
    self, DESCRIPTION_FILE, Place, SavedModel, TensorFile, WEIGHTS_FILE, write_whole,
};
use sparsemill_kernels::Team;
use sparsemill_store::KeyIndex;
use sparsemill_store::tensors::{Output, ReadRows};

use crate::architecture::{Architecture, EMBEDDING};
use crate::settings::{self, SCHEMA};

const KEYS_FILE: &str = "keys.safetensors";
pub const FILES: [&str; 3] = [DESCRIPTION_FILE, WEIGHTS_FILE, KEYS_FILE];
pub const EMBEDDING_NAME: &str = "embedding";
const KEYS_NAME: &str = "keys";
/// About how many rows are written or read at once.
pub const RUN_ROWS: u64 = 1 << 15;
/// It bounds the memory. With more threads, writing the file would take most of the time anyway.
const MAX_RUNS_AT_ONCE: usize = 8;

/// The family's own fields of `model.json`.
#[derive(Serialize, Deserialize)]
pub struct Description {
    /// The rows of the embedding table.
    pub keys: u64,
    pub synthetic_data: bool,
    pub data_size: String,
    /// The share of the training rows that were positive.
    pub base_rate: f64,
    pub split_fingerprint: String,
    pub source_fingerprint: String,
    pub features: Schema,
    /// Whether it was trained under `data.follow`, on whatever its source held.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub followed: bool,
}

/// Writes the model folder of the run folder `run`, a run of rows at a time.
pub fn write(
    run: &Path,
    (settings, architecture): (&Settings, &Architecture),
    (description, epoch): (&Description, u32),
    weights: &mut dyn ReadRows,
    team: &mut Team,
) -> Result<()> {
    write_whole(run, &FILES, |folder| {
        let create = |name: &str| Output::create(folder.join(name));
        let (mut keys_file, mut file) = (create(KEYS_FILE)?, create(WEIGHTS_FILE)?);
        let (count, dense) = (description.keys as usize, architecture.tensors());
        keys_file.tensor_header([(KEYS_NAME, Dtype::U64, vec![count])].into_iter())?;
        let rows = (EMBEDDING_NAME, Dtype::F32, vec![count, architecture.row_width()]);
        let others = dense.iter().map(|it| (&*it.name, Dtype::F32, it.dimensions.clone()));
        file.tensor_header([rows].into_iter().chain(others))?;
        let (parts, mut written) = (description.keys.div_ceil(RUN_ROWS), 0);
        let mut first = 0;
        while first < parts {
            for (keys, rows) in read_parts(weights, first, parts, team)? {
                first += 1;
                keys_file.write(&keys)?;
                file.write_weights(EMBEDDING_NAME, &rows)?;
                written += keys.len();
            }
        }
        if written != count {
            return Err(Failure::run("the servers' rows changed while the model was written"));
        }
        for tensor in &dense {
            tensor.for_each_row(weights, |values| file.write_weights(&tensor.name, values))?;
        }
        keys_file.finish().and_then(|()| file.finish())?;
        create(DESCRIPTION_FILE)?.json(&folder::describe(settings, epoch, json!(description))?)
    })
}

/// The keys and the weights of one or more parts, from `first` on.
fn read_parts(
    weights: &mut dyn ReadRows,
    first: u64,
    parts: u64,
    team: &mut Team,
) -> Result<Vec<(Vec<u64>, Vec<f32>)>> {
    let Some(table) = weights.in_memory(EMBEDDING) else {
        let keys = weights.list_keys(EMBEDDING, first, parts)?;
        return weights.look_up(EMBEDDING, &keys).map(|rows| vec![(keys, rows)]);
    };
    let numbers = (first..parts).take(team.os_threads().min(MAX_RUNS_AT_ONCE));
    let mut found = Vec::from_iter(numbers.map(|_| (Vec::new(), Vec::new())));
    team.each_item(&mut found, |at, (keys, rows)| {
        keys.extend(table.index.part(first + at as u64, parts));
        KeyIndex::sort_by_hash(keys);
        *rows = table.look_up(keys);
    });
    Ok(found)
}

/// A model folder whose files have the sizes that its description calls for.
pub struct Saved {
    pub description: Description,
    pub settings: Settings,
    pub architecture: Architecture,
    weights: (TensorFile, Place),
    keys: (TensorFile, Place),
}

impl Saved {
    pub fn open(model: &SavedModel) -> Result<Self> {
        let fault = |problem: String| model.files.fault(DESCRIPTION_FILE, problem);
        let kind = model.description.get("model").and_then(|section| section["kind"].as_str());
        if !kind.is_some_and(|kind| SCHEMA.kinds.contains(&kind)) {
            return Err(fault("it is not a click model's".into()));
        }
        let description = Description::deserialize(json!(model.description));
        let description = description.map_err(|cause| fault(cause.to_string()))?;
        if !(description.features.is_sound()
            && 0.0 < description.base_rate
            && description.base_rate < 1.0)
        {
            return Err(fault("its features or its base_rate are not those of a model".into()));
        }
        let settings = model.settings(&[SCHEMA])?.resolve()?;
        let architecture = Architecture::new(&settings::of(&settings)?, &description.features)?;
        let open = |name, (tensor, dtype), dimensions: &[usize]| {
            let file = TensorFile::open(&model.files, name)?;
            file.find(tensor, dtype, dimensions).map(|place| (file, place))
        };
        let (count, width) = (description.keys as usize, architecture.row_width());
        let weights = open(WEIGHTS_FILE, (EMBEDDING_NAME, Dtype::F32), &[count, width])?;
        let keys = open(KEYS_FILE, (KEYS_NAME, Dtype::U64), &[count])?;
        Ok(Self { description, settings, architecture, weights, keys })
    }

    /// The dense table's weights.
    pub fn dense(&self) -> Result<Vec<f32>> {
        self.weights.0.read_dense(&self.architecture.tensors(), self.architecture.dense_size())
    }

    /// Gives `take` runs of the keys at `places`, with their weights.
    pub fn for_each_run(
        &self,
        places: Range<u64>,
        mut take: impl FnMut(&[u64], &[f32]) -> Result<()>,
    ) -> Result<()> {
        let width = self.architecture.row_width();
        places.clone().step_by(RUN_ROWS as usize).try_for_each(|first| {
            let (start, end) = (first as usize, places.end.min(first + RUN_ROWS) as usize);
            let weights = self.weights.0.read(self.weights.1, start * width..end * width)?;
            take(&self.keys.0.read(self.keys.1, start..end)?, &self.finite(weights)?)
        })
    }

    pub fn repeated_key(&self, key: u64) -> Failure {
        self.keys.0.fault(format!("it has the key {key} twice"))
    }

    fn finite(&self, weights: Vec<f32>) -> Result<Vec<f32>> {
        let finite = weights.iter().all(|weight| weight.is_finite()).then_some(weights);
        finite.ok_or_else(|| self.weights.0.fault("it holds NaN or infinity"))
    }
}
