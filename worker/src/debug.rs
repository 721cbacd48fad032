//! What the `debug` settings have a worker print and write. It looks at a step just before taking
//! it, while all stand still, so this is the same in every mode and changes no weight.

use std::fs;
use std::path::{Path, PathBuf};

use sparsemill_core::files::AtomicWrite;
use sparsemill_core::node::NodeId;
use sparsemill_core::profile::{self, Profiler};
use sparsemill_core::settings::Watch;
use sparsemill_core::text::{csv_cell, printable};
use sparsemill_core::{Failure, Result};
use sparsemill_store::tensors::{ReadRows, Tensor, write_tensors};

use crate::model::{DebugSamples, Model, TableKind};

pub const DUMP_FOLDER: &str = "dump";
const PRINTED_VALUES: usize = 5;

pub fn save_profile(run: &Path, profiler: &Profiler) -> Result<()> {
    let Some(profile) = profiler.profile() else { return Ok(()) };
    let path = new_file(run, profile::FOLDER, format!("{}.json", profile.node.label()))?;
    let text = serde_json::to_vec(profile).map_err(Failure::run)?;
    let write = AtomicWrite::to(&path).via(path.with_extension("partial"));
    write.write(text).map_err(|cause| Failure::writing(&path, cause))
}

fn new_file(run: &Path, folder: &str, name: String) -> Result<PathBuf> {
    let folder = run.join(folder);
    fs::create_dir_all(&folder)
        .map_err(|cause| Failure::writing(&folder, cause))
        .map(|()| folder.join(name))
}

pub struct Inspection<'a> {
    pub model: &'a dyn Model,
    pub node: NodeId,
    /// The job's step, from 1.
    pub step: u64,
    pub lr: f64,
    pub samples: DebugSamples,
}

impl Inspection<'_> {
    /// Returns the line to print, if one is due.
    pub fn carry_out(&self, run: &Path, weights: &mut dyn ReadRows) -> Result<Option<String>> {
        let (debug, samples) = (&self.model.settings().debug, &self.samples.fields);
        self.dump(run, Watch::due_at(&debug.dump, self.step), weights)?;
        let (printed, mut parts) = (Watch::due_at(&debug.print, self.step), Vec::new());
        let tensors = self.tensors(printed);
        for name in printed {
            let tensor = tensors.iter().find(|tensor| tensor.name == *name);
            let value = match (&**name, tensor, self.field(name)) {
                (_, Some(tensor), _) => summarize(tensor, weights)?,
                (.., Some(field)) => {
                    let first = samples.iter().take(PRINTED_VALUES).map(|sample| &*sample[field]);
                    format!("[{}]", printable(&Vec::from_iter(first).join(", ")))
                }
                ("lr", ..) => (self.lr as f32).to_string(),
                ("loss", ..) if !samples.is_empty() => {
                    format!("{:.6}", self.samples.loss_sum / samples.len() as f64)
                }
                _ => continue,
            };
            parts.push(format!("{name} {value}"));
        }
        Ok((!parts.is_empty())
            .then(|| format!("step {}, {}: {}", self.step, self.node, parts.join("; "))))
    }

    fn field(&self, name: &str) -> Option<usize> {
        self.model.settings().model.sample_fields.iter().position(|field| *field == name)
    }

    /// Each worker shows the rows that it owns, and worker 0 shows all others.
    fn tensors(&self, names: &[String]) -> Vec<Tensor> {
        let mut tensors = self.model.tensors(self.model.share(self.node.rank).owned_keys);
        tensors.retain(|tensor| {
            let is_owned = self.model.tables()[tensor.table].kind == TableKind::Owned;
            names.contains(&tensor.name) && (is_owned || self.node.rank == 0)
        });
        tensors
    }

    fn dump(&self, run: &Path, names: &[String], weights: &mut dyn ReadRows) -> Result<()> {
        let stem = format!("step-{:09}.{}", self.step, self.node.label());
        let file = |ending| new_file(run, DUMP_FOLDER, format!("{stem}.{ending}"));
        let (header, fields): (Vec<_>, Vec<_>) =
            names.iter().filter_map(|name| Some((&**name, self.field(name)?))).unzip();
        if !fields.is_empty() {
            let (path, mut text) = (file("csv")?, header.join(",") + "\n");
            for sample in &self.samples.fields {
                let cells = fields.iter().map(|&field| csv_cell(&sample[field]));
                text += &(Vec::from_iter(cells).join(",") + "\n");
            }
            fs::write(&path, text).map_err(|cause| Failure::writing(&path, cause))?;
        }
        match &self.tensors(names)[..] {
            [] => Ok(()),
            tensors => write_tensors(file("safetensors")?, tensors, weights),
        }
    }
}

fn summarize(tensor: &Tensor, weights: &mut dyn ReadRows) -> Result<String> {
    let (mut sums, mut largest) = ([0.0; 2], 0f32);
    tensor.for_each_row(weights, |row| {
        for &value in row {
            sums = [sums[0] + f64::from(value), sums[1] + f64::from(value).powi(2)];
            largest = largest.max(value.abs());
        }
        Ok(())
    })?;
    let count = tensor.dimensions.iter().product::<usize>().max(1);
    let [mean, square] = sums.map(|sum| sum / count as f64);
    Ok(format!("mean {mean:.4e}, rms {:.4e}, largest {largest:.4e}", square.sqrt()))
}
