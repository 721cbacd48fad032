//! Reads and copies checkpoints as `docs/outputs.md` describes them, with none of the product's code.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::harness::{Sandbox, number, values};

/// By table, key, and then 0 for a weight or 1 on for its optimizer state, and column.
pub type Floats = BTreeMap<(String, u64, usize, usize), f32>;

impl Sandbox {
    /// The committed ones, oldest first.
    pub fn checkpoints(&self, run: &str) -> Vec<PathBuf> {
        self.in_checkpoints(run, |name| name.parse::<u64>().is_ok())
    }

    pub fn drafts(&self, run: &str) -> Vec<PathBuf> {
        self.in_checkpoints(run, |name| name.starts_with("partial-"))
    }

    fn in_checkpoints(&self, run: &str, is_wanted: fn(&str) -> bool) -> Vec<PathBuf> {
        let entries =
            fs::read_dir(self.path(run).join("checkpoints")).into_iter().flatten().flatten();
        let wanted = entries.filter(|entry| is_wanted(entry.file_name().to_str().unwrap()));
        let mut paths = Vec::from_iter(wanted.map(|entry| entry.path()));
        paths.sort();
        paths
    }

    pub fn newest_manifest(&self, run: &str) -> Value {
        manifest(self.checkpoints(run).last().unwrap())
    }

    pub fn newest_floats(&self, run: &str) -> Floats {
        let (folder, mut floats) = (self.checkpoints(run).pop().unwrap(), Floats::new());
        for piece in manifest(&folder)["pieces"].as_array().unwrap() {
            let bytes = fs::read(folder.join(piece["file"].as_str().unwrap())).unwrap();
            let [start, end] =
                ["start", "end"].map(|side| number(&piece["columns"][side]) as usize);
            for record in bytes.chunks(bytes.len() / number(&piece["rows"]) as usize) {
                let (key, row) = record.split_first_chunk().unwrap();
                for (at, float) in values(row, f32::from_le_bytes).into_iter().enumerate() {
                    let (table, key) = (piece["table"].as_str().unwrap(), u64::from_le_bytes(*key));
                    let place = (table.into(), key, at / (end - start), start + at % (end - start));
                    assert_eq!(floats.insert(place, float), None);
                }
            }
        }
        floats
    }

    pub fn copy(&self, from: impl AsRef<Path>, to: &str) {
        let mut command = self.command("cp");
        self.spawn(command.arg("-r").arg(from.as_ref()).arg(to)).finish().succeeded();
    }

    /// The models have the same bits, and each epoch has one line, with the same figures.
    #[track_caller]
    pub fn assert_same_run(&self, runs: [&str; 2]) {
        let fields = ["epoch", "loss", "samples", "hr", "ndcg"];
        let figures = |line: &Value| fields.map(|field| line[field].clone());
        let [first, second] = runs.map(|run| Vec::from_iter(self.metrics(run).iter().map(figures)));
        assert_eq!(first, second, "{runs:?}");
        assert!(self.weights_file(runs[0]) == self.weights_file(runs[1]), "{runs:?}");
    }
}

fn manifest(folder: &Path) -> Value {
    let text = fs::read(folder.join("manifest.json")).unwrap();
    serde_json::from_slice::<Value>(&text).unwrap()["checkpoint"].take()
}
