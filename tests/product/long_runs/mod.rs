//! What a job needs to run for months.

mod bucket;
mod changes;
mod disk;
mod fixture;
mod follow;
mod lifetimes;
mod replacement;

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;

use safetensors::SafeTensors;
use sparsemill_datasets::clicks::key_of;

use crate::harness::{Running, Sandbox, values, wait_for};

const EVERY_ROW: &str = "data.holdout=none";
/// With it, and a log of [`own_keys`], a key's weight says how often its row has been trained.
const COUNTING: [&str; 3] = [
    "model.kind=lr",
    "data.features.categorical=[id]",
    "train={batch_size: 1, optimizer: sgd, lr: 1e-5, embedding_l2: 0, threads: 1}",
];

/// A log in which each row has a key of its own.
fn own_keys(rows: Range<u64>) -> String {
    String::from("label,id\n") + &own_rows(rows)
}

fn own_rows(rows: Range<u64>) -> String {
    rows.map(|row| format!("{},k{row}\n", row % 2)).collect()
}

fn key(value: impl std::fmt::Display) -> u64 {
    key_of("id", format!("k{value}").as_bytes())
}

impl Sandbox {
    /// The rows of a click model, by key.
    fn rows(&self, run: &str) -> BTreeMap<u64, Vec<f32>> {
        let bytes = fs::read(self.path(run).join("model/keys.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let (shape, weights) = &self.tensors(run)["embedding"];
        let keys = values(file.tensor("keys").unwrap().data(), u64::from_le_bytes);
        keys.into_iter().zip(weights.chunks(shape[1]).map(Vec::from)).collect()
    }

    /// For a job under [`COUNTING`]: how often each of `rows` has been trained.
    fn times_trained(&self, run: &str, rows: Range<u64>) -> Vec<u32> {
        let weights = self.rows(run);
        let times =
            |row| weights.get(&key(row)).map_or(0.0, |it| it[0].abs() / 5e-6).round() as u32;
        rows.map(times).collect()
    }

    /// The number of the newest checkpoint, or 0.
    fn newest_checkpoint(&self, run: &str) -> u32 {
        let name = |path: std::path::PathBuf| path.file_name()?.to_str()?.parse().ok();
        self.checkpoints(run).pop().and_then(name).unwrap_or(0)
    }

    fn wait_for_checkpoints(&self, run: &str, more: u32) {
        let wanted = self.newest_checkpoint(run) + more;
        wait_for("a checkpoint", || (self.newest_checkpoint(run) >= wanted).then_some(()));
    }
}

/// Waits until the job has said `phrase` so many times.
fn wait_to_hear(job: &Running, phrase: &str, times: usize) {
    wait_for(phrase, || {
        let said = job.stderr();
        assert!(!said.contains("error: "), "{said}");
        (said.matches(phrase).count() >= times).then_some(())
    });
}
