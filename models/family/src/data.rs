//! A job's data, as the commands see it.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sparsemill_core::Notice;
use sparsemill_datasets::Dataset;
use sparsemill_datasets::clicks::ClickLog;

pub trait Data {
    /// What it holds and how it was read.
    fn describe(&self) -> Vec<Notice>;

    /// The same, for `data inspect --json`.
    fn to_json(&self) -> Value;

    /// The files that it was read from; none for generated data.
    fn source_files(&self) -> &[PathBuf];

    /// The memory that it takes, once for all the processes of a machine.
    fn memory_bytes(&self) -> u64;

    fn save_snapshot(&self, path: &Path) -> io::Result<()>;

    /// Whether a model can be measured on the test split, and on validation.
    fn can_test(&self) -> bool;
    fn can_validate(&self) -> bool;

    /// What a recommender has. Refits and warm starts make other interactions from them.
    fn interactions(&self) -> Option<&Dataset> {
        None
    }
}

impl Data for Dataset {
    fn describe(&self) -> Vec<Notice> {
        self.summary().notices()
    }

    fn to_json(&self) -> Value {
        json!(self.summary())
    }

    fn source_files(&self) -> &[PathBuf] {
        self.source_files()
    }

    fn memory_bytes(&self) -> u64 {
        (size_of_val(self.train_items()) + size_of_val(self.train_offsets())) as u64
    }

    fn save_snapshot(&self, path: &Path) -> io::Result<()> {
        self.save_snapshot(path)
    }

    fn can_test(&self) -> bool {
        self.summary().evaluated_users > 0
    }

    fn can_validate(&self) -> bool {
        self.summary().validated_users > 0
    }

    fn interactions(&self) -> Option<&Dataset> {
        Some(self)
    }
}

impl Data for ClickLog {
    fn describe(&self) -> Vec<Notice> {
        self.summary().notices()
    }

    fn to_json(&self) -> Value {
        json!(self.summary())
    }

    fn source_files(&self) -> &[PathBuf] {
        self.source_files()
    }

    /// It stays on disk.
    fn memory_bytes(&self) -> u64 {
        0
    }

    fn save_snapshot(&self, path: &Path) -> io::Result<()> {
        self.save_snapshot(path)
    }

    fn can_test(&self) -> bool {
        self.summary().test_rows > 0
    }

    /// AUC needs both classes.
    fn can_validate(&self) -> bool {
        (1..self.summary().validation_rows).contains(&self.summary().validation_positives)
    }
}
