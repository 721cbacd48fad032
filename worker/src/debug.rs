//! What the `debug` settings have a worker print and write. It looks at a step just before taking
//! it, while all stand still, so this is the same in every mode and changes no weight.

use std::fmt::Write;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use sparsemill_core::Failure;
use sparsemill_core::job::NodeId;
use sparsemill_core::profile::{self, Profiler};
use sparsemill_core::settings::{SAMPLE_FIELDS, Watch};
use sparsemill_core::shape::{ITEMS, Tensor, USERS};
use sparsemill_core::text::{csv_cell, printable};
use sparsemill_kernels::{Batch, Network, Rows};
use sparsemill_model::folder::{ReadRows, write_tensors};
use sparsemill_model::{DENSE, TABLES, dense_rows};

use crate::Assignment;
use crate::parameters::{ParameterStore, RowSlab};

const DUMP_FOLDER: &str = "dump";
const PRINTED_VALUES: usize = 5;
const CHUNK_ROWS: usize = 1 << 12;

pub fn save_profile(run: &Path, profiler: &Profiler) -> Result<(), Failure> {
    let Some(profile) = profiler.profile() else { return Ok(()) };
    let path = new_file(run, profile::FOLDER, format!("{}.json", profile.node.label()))?;
    let (text, partial) =
        (serde_json::to_vec(profile).map_err(Failure::run)?, path.with_extension("partial"));
    fs::write(&partial, text)
        .and_then(|()| fs::rename(partial, &path))
        .map_err(|cause| Failure::writing(&path, cause))
}

fn new_file(run: &Path, folder: &str, name: String) -> Result<PathBuf, Failure> {
    let folder = run.join(folder);
    fs::create_dir_all(&folder)
        .map_err(|cause| Failure::writing(&folder, cause))
        .map(|()| folder.join(name))
}

pub struct Inspection<'a> {
    pub assignment: Assignment<'a>,
    pub node: NodeId,
    /// This worker's own.
    pub users: Range<u32>,
    /// The job's step, from 1.
    pub step: u64,
    pub lr: f64,
    pub batch: Batch,
}

struct Sample<'a> {
    ids: [&'a str; 2],
    is_positive: bool,
    logit: f64,
}

impl Sample<'_> {
    fn field(&self, name: &str) -> String {
        match name {
            "user" => self.ids[USERS].into(),
            "item" => self.ids[ITEMS].into(),
            "label" => u8::from(self.is_positive).to_string(),
            _ => ((1.0 / (1.0 + (-self.logit).exp())) as f32).to_string(),
        }
    }

    fn loss(&self) -> f64 {
        let miss = if self.is_positive { -self.logit } else { self.logit };
        miss.max(0.0) + (-miss.abs()).exp().ln_1p()
    }
}

impl Inspection<'_> {
    /// Returns the line to print, if one is due.
    pub fn carry_out(
        &self,
        run: &Path,
        store: &mut ParameterStore<TABLES, impl RowSlab>,
    ) -> Result<Option<String>, Failure> {
        let (debug, samples) = (&self.assignment.settings.debug, self.samples(store)?);
        self.dump(run, Watch::due_at(&debug.dump, self.step), &samples, store)?;
        let (printed, mut parts) = (Watch::due_at(&debug.print, self.step), Vec::new());
        let tensors = self.tensors(printed);
        for name in printed {
            let value = match (&**name, tensors.iter().find(|tensor| tensor.name == *name)) {
                (_, Some(tensor)) => self.summarize(tensor, store)?,
                ("lr", _) => (self.lr as f32).to_string(),
                ("loss", _) if !samples.is_empty() => format!(
                    "{:.6}",
                    samples.iter().map(Sample::loss).sum::<f64>() / samples.len() as f64
                ),
                (name, _) if SAMPLE_FIELDS.contains(&name) => {
                    let first =
                        samples.iter().take(PRINTED_VALUES).map(|sample| sample.field(name));
                    format!("[{}]", printable(&Vec::from_iter(first).join(", ")))
                }
                _ => continue,
            };
            parts.push(format!("{name} {value}"));
        }
        Ok((!parts.is_empty())
            .then(|| format!("step {}, {}: {}", self.step, self.node, parts.join("; "))))
    }

    fn samples(
        &self,
        store: &mut ParameterStore<TABLES, impl RowSlab>,
    ) -> Result<Vec<Sample<'_>>, Failure> {
        let (Assignment { settings, data, level, .. }, batch) = (self.assignment, &self.batch);
        let (shape, group_len, mut samples) = (&settings.model.shape, batch.group_len, Vec::new());
        let mut read = |table, ids: &[u32]| store.weights(table, ids.iter().map(|&id| id.into()));
        let (users, items) = (read(USERS, &batch.users)?, read(ITEMS, &batch.items)?);
        let (mut network, width) = (Network::new(level, shape, group_len), shape.row_width());
        network.load(&store.read(DENSE, 0..dense_rows(shape))?);
        for (group, (&user, row)) in batch.users.iter().zip(users.chunks(width)).enumerate() {
            let places =
                Vec::from_iter(((group * group_len) as u32..).take(batch.samples_in(group)));
            let mut logits = vec![0.0; places.len()];
            network.score(row, Rows::new(&items, width, width), &places, &mut logits);
            samples.extend(places.iter().zip(logits).map(|(&place, logit)| Sample {
                ids: [data.user_id(user), data.item_id(batch.items[place as usize])],
                is_positive: place == places[0],
                logit: logit.into(),
            }));
        }
        Ok(samples)
    }

    fn rows(&self) -> [Range<u32>; 2] {
        [self.users.clone(), 0..self.assignment.data.items()]
    }

    /// Each worker has its own users, and worker 0 speaks for the rest.
    fn tensors(&self, names: &[String]) -> Vec<Tensor> {
        let mut tensors =
            self.assignment.settings.model.shape.tensors(self.rows().map(|rows| rows.len()));
        tensors.retain(|tensor| {
            names.contains(&tensor.name) && (tensor.table == USERS || self.node.rank == 0)
        });
        tensors
    }

    fn summarize(&self, tensor: &Tensor, store: &mut impl ReadRows) -> Result<String, Failure> {
        let (shape, mut sums, mut largest) =
            (&self.assignment.settings.model.shape, [0.0; 2], 0f32);
        let mut take = |row: &[f32]| {
            for &value in &row[tensor.columns.clone()] {
                sums = [sums[0] + f64::from(value), sums[1] + f64::from(value).powi(2)];
                largest = largest.max(value.abs());
            }
        };
        match self.rows().get(tensor.table) {
            None => take(&store.read(DENSE, 0..dense_rows(shape))?),
            Some(rows) => {
                for first in rows.clone().step_by(CHUNK_ROWS) {
                    let chunk = first..rows.end.min(first.saturating_add(CHUNK_ROWS as u32));
                    store.read(tensor.table, chunk)?.chunks(shape.row_width()).for_each(&mut take);
                }
            }
        }
        let [mean, square] =
            sums.map(|sum| sum / tensor.dimensions.iter().product::<usize>().max(1) as f64);
        Ok(format!("mean {mean:.4e}, rms {:.4e}, largest {largest:.4e}", square.sqrt()))
    }

    fn dump(
        &self,
        run: &Path,
        names: &[String],
        samples: &[Sample],
        store: &mut impl ReadRows,
    ) -> Result<(), Failure> {
        let file = |ending| {
            new_file(
                run,
                DUMP_FOLDER,
                format!("step-{:09}.{}.{ending}", self.step, self.node.label()),
            )
        };
        let fields = Vec::from_iter(
            names.iter().map(String::as_str).filter(|name| SAMPLE_FIELDS.contains(name)),
        );
        if !fields.is_empty() {
            let (path, mut text) = (file("csv")?, fields.join(",") + "\n");
            for sample in samples {
                let cells = fields.iter().map(|name| csv_cell(&sample.field(name)).into_owned());
                // Writing to a string cannot fail.
                let _ = writeln!(text, "{}", Vec::from_iter(cells).join(","));
            }
            fs::write(&path, text).map_err(|cause| Failure::writing(&path, cause))?;
        }
        match &self.tensors(names)[..] {
            [] => Ok(()),
            tensors => write_tensors(
                file("safetensors")?,
                &self.assignment.settings.model.shape,
                (tensors, self.rows()),
                store,
            ),
        }
    }
}
