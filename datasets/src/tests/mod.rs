//! Tests through the crate's public interface, on small files of their own making.

mod bad_input;
mod cache;
mod columns;
mod dialects;
mod download;
mod exports;
mod formats;
mod fuzz;
mod given;
mod graphs;
mod held_out;
mod history;
mod limits;
mod lists;
mod parquet;
mod parts;
mod ratings;
mod repeats;
mod split;
mod times;
mod titles;

use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use sparsemill_core::settings::{DataSettings, Holdout, MinRating, Source, for_tests};
use tempfile::TempDir;

use crate::download::Limits;
use crate::{DataError, Dataset, DatasetLoader, Observer};

#[derive(Default)]
struct Log {
    notes: Mutex<Vec<String>>,
    progress: Mutex<Vec<(u64, Option<u64>)>>,
}

impl Observer for Log {
    fn note(&self, text: &str) {
        self.notes.lock().unwrap().push(text.into());
    }

    fn downloading(&self, done_bytes: u64, total_bytes: Option<u64>) {
        self.progress.lock().unwrap().push((done_bytes, total_bytes));
    }
}

impl Log {
    fn count(&self, phrase: &str) -> usize {
        self.notes.lock().unwrap().iter().filter(|note| note.contains(phrase)).count()
    }
}

/// A folder for input files, and a library with a cache of its own and no server.
struct Sandbox {
    root: TempDir,
    loader: DatasetLoader,
    settings: DataSettings,
    log: Log,
}

impl Sandbox {
    fn new() -> Self {
        Self::with(DataSettings::default())
    }

    fn with(settings: DataSettings) -> Self {
        let root = tempfile::tempdir().unwrap();
        let folder = Some(root.path().join("cache"));
        let loader = DatasetLoader {
            ogb_url: String::new(),
            folder,
            base_url: String::new(),
            limits: Limits::default(),
        };
        Self { root, loader, settings, log: Log::default() }
    }

    /// With `data` settings in YAML's flow style, less the braces.
    fn set(settings: &str) -> Self {
        Self::assign(&[&format!("data={{{settings}}}")])
    }

    /// With assignments as they follow `--set`, on top of those for one's own table.
    fn assign(assignments: &[&str]) -> Self {
        let own = ["data.source=a", "data.columns.label=auto"];
        Self::with(for_tests(&[&own, assignments].concat()).unwrap().data)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn open(&self, name: &str) -> Result<Dataset, DataError> {
        let source = Source::Path(self.path(name));
        self.loader.open(&DataSettings { source, ..self.settings.clone() }, &self.log)
    }

    /// Reads `content` as a file, without the cache.
    fn read(&self, content: impl AsRef<[u8]>) -> Result<Dataset, DataError> {
        self.write("input.txt", content);
        let input = crate::read::Input::locate(&self.path("input.txt"))?;
        crate::read::parse(&input, &Default::default(), &self.settings)
    }
}

/// Each user as `user: training items | each test item`, in original ids.
fn listing(data: &Dataset) -> Vec<String> {
    let line = |user| {
        let train: Vec<&str> = data.train_items_of(user).iter().map(|&i| data.item_id(i)).collect();
        let held_out = data.test_items(user).iter().map(|&i| format!(" | {}", data.item_id(i)));
        format!("{}: {}{}", data.user_id(user), train.join(" "), String::from_iter(held_out))
    };
    (0..data.users()).map(line).collect()
}

/// Each user as `user: history / validation items / test items / dislikes`, in original ids.
fn splits(data: &Dataset) -> Vec<String> {
    let ids = |items: &[u32]| Vec::from_iter(items.iter().map(|&i| data.item_id(i))).join(" ");
    let line = |user| {
        let lists = [
            Dataset::history_of,
            Dataset::validation_items,
            Dataset::test_items,
            Dataset::disliked,
        ];
        format!("{}: {}", data.user_id(user), lists.map(|list| ids(list(data, user))).join("/"))
    };
    (0..data.users()).map(line).collect()
}

#[track_caller]
fn assert_says(data: &Dataset, phrase: &str) {
    let text = format!("{}\n{}", data.summary(), data.summary().warnings.join("\n"));
    assert!(text.contains(phrase), "{phrase:?} is not in: {text}");
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, DataError>, phrase: &str) {
    let error = result.unwrap_err();
    assert!(error.is_bad_input(), "{error}");
    assert!(error.to_string().contains(phrase), "{phrase:?} is not in: {error}");
}

fn files_ending(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.to_string_lossy().ends_with(ending)).collect()
}

fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes_of).collect()
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(content.as_ref()).unwrap();
    packer.finish().unwrap()
}

fn zip(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut packer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in entries {
        packer.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        packer.write_all(content.as_bytes()).unwrap();
    }
    packer.finish().unwrap().into_inner()
}

fn zstd(content: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(content.as_ref(), 1).unwrap()
}

fn bzip2(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    packer.write_all(content.as_ref()).unwrap();
    packer.finish().unwrap()
}

fn tar(name: &str, content: &[u8]) -> Vec<u8> {
    let (mut packer, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(content.len() as u64);
    packer.append_data(&mut header, name, content).unwrap();
    packer.into_inner().unwrap()
}

/// Each row that was read is a positive, or is counted under one reason.
#[track_caller]
fn assert_accounted(data: &Dataset) {
    let summary = serde_json::to_value(data.summary()).unwrap();
    let reasons = "interactions rows_merged rows_filtered rows_overruled rows_without_weight \
                   rows_missing_id rows_of_totals rows_labelled_no rows_returned rows_not_kept \
                   rows_dropped rows_skipped";
    let counted = reasons.split(' ').map(|reason| summary[reason].as_u64().unwrap()).sum::<u64>();
    assert_eq!(counted, data.summary().rows_read, "{summary}");
}
