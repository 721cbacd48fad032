//! Where answers go: to stdout, or to a file that appears whole or not at all.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::json;
use sparsemill_core::files::AtomicWrite;
use sparsemill_core::settings::{Holdout, Source};
use sparsemill_core::{Failure, Result};
use sparsemill_family::folder::{DESCRIPTION_FILE, SavedModel};

use crate::answers::batches::TakeBatch;
use crate::cli::Format;
use crate::shutdown::Shutdown;
use crate::{console, families, run_folder};

const READ_BY_OTHERS: u32 = 0o004;
/// A row group is written once it takes this much memory.
const GROUP_BYTES: usize = 32 << 20;
const NEEDS_FILE: &str = "--format parquet needs --out FILE";

pub struct Output {
    pub format: Format,
    /// With links followed, so that a link stays one.
    path: Option<PathBuf>,
    is_private: bool,
}

impl Output {
    /// `usual` is the format if neither the flag nor the file's name gives one. The file may be no
    /// run's own, and may replace neither the model's data, nor one of `inputs`, nor a file within
    /// them. Only its owner may read it unless everyone can read all of the model.
    pub fn new(
        (format, out): (Option<Format>, Option<&Path>),
        usual: Format,
        model: &SavedModel,
        inputs: &[&Path],
    ) -> Result<Self> {
        let by_name =
            out.and_then(|out| match &*out.extension()?.to_ascii_lowercase().to_string_lossy() {
                "csv" => Some(Format::Csv),
                "json" | "jsonl" => Some(Format::Json),
                "parquet" => Some(Format::Parquet),
                _ => None,
            });
        let format = format.or(by_name).unwrap_or(usual);
        let Some(out) = out else {
            return match format {
                Format::Parquet => Err(Failure::input(NEEDS_FILE)),
                _ => Ok(Self { format, path: None, is_private: false }),
            };
        };
        let refuse = |problem: &str| Failure::input(format!("--out {} {problem}", out.display()));
        let (data, model) = (data_paths(model)?, model.files.paths());
        let (data, model) = (data.iter().map(PathBuf::as_path), model.iter().map(PathBuf::as_path));
        let is_private = (model.clone().chain([out]).flat_map(fs::metadata))
            .any(|found| found.mode() & READ_BY_OTHERS == 0);
        let path = match fs::metadata(out) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                let path =
                    std::path::absolute(out).map_err(|cause| Failure::writing(out, cause))?;
                let folder = path.parent().and_then(|folder| fs::canonicalize(folder).ok());
                let (folder, name) = (folder
                    .filter(|folder| folder.is_dir())
                    .zip(path.file_name()))
                .ok_or_else(|| refuse("is in a folder that does not exist; make that first"))?;
                folder.join(name)
            }
            Ok(found) if !found.is_file() => {
                return Err(refuse("is not a plain file; name one, or leave out --out to print"));
            }
            Ok(_) => {
                let path = fs::canonicalize(out).map_err(|cause| Failure::writing(out, cause))?;
                let identity = |found: Metadata| (found.dev(), found.ino());
                let places = Vec::from_iter(path.ancestors().flat_map(fs::metadata).map(identity));
                let mut inputs =
                    model.chain(data).chain(inputs.iter().copied()).flat_map(fs::metadata);
                if inputs.any(|input| places.contains(&identity(input))) {
                    return Err(refuse(
                        "is the model's data or one of the inputs; name another file",
                    ));
                }
                path
            }
            Err(cause) => return Err(Failure::writing(out, cause)),
        };
        if run_folder::is_own_file(&path) {
            return Err(refuse("belongs to a run, which writes it itself; name another file"));
        }
        Ok(Self { format, path: Some(path), is_private })
    }

    /// For a format of text. `fill` is given a function that writes some, and that returns whether
    /// anyone is still reading.
    pub fn write_text<T>(
        &self,
        shutdown: &Shutdown,
        fill: impl FnOnce(&mut dyn FnMut(&str) -> Result<bool>) -> Result<T>,
    ) -> Result<T> {
        if self.path.is_none() {
            return fill(&mut console::print);
        }
        self.write_file(shutdown, |file, path| {
            fill(&mut |text| {
                file.write_all(text.as_bytes()).map_err(|cause| Failure::writing(path, cause))?;
                Ok(true)
            })
        })
    }

    pub fn write_parquet<T>(
        &self,
        shutdown: &Shutdown,
        fill: impl FnOnce(TakeBatch) -> Result<T>,
    ) -> Result<T> {
        self.write_file(shutdown, |file, path| {
            let (failure, mut writer) = (|cause| Failure::writing(path, cause), None);
            let filled = fill(&mut |batch| {
                let writer = match &mut writer {
                    Some(writer) => writer,
                    None => {
                        let properties = WriterProperties::builder()
                            .set_compression(Compression::SNAPPY)
                            .build();
                        let file =
                            file.try_clone().map_err(|cause| Failure::writing(path, cause))?;
                        writer.insert(
                            ArrowWriter::try_new(file, batch.schema(), Some(properties))
                                .map_err(failure)?,
                        )
                    }
                };
                writer.write(&batch).map_err(failure)?;
                if writer.memory_size() < GROUP_BYTES {
                    Ok(())
                } else {
                    writer.flush().map_err(failure)
                }
            })?;
            writer.map(ArrowWriter::close).transpose().map(|_| filled).map_err(failure)
        })
    }

    /// `fill` is given the file, and the name that it will have.
    pub fn write_file<T>(
        &self,
        shutdown: &Shutdown,
        fill: impl FnOnce(&mut File, &Path) -> Result<T>,
    ) -> Result<T> {
        let path = self.path.as_ref().ok_or(Failure::input(NEEDS_FILE))?;
        let partial = path.with_file_name(format!(".sparsemill-{}.partial", std::process::id()));
        let file = AtomicWrite::to(path).via(partial.clone()).synced();
        shutdown.before_exit(|| _ = fs::remove_file(partial));
        let file = if self.is_private { file.private() } else { file };
        file.write_with(|file| fill(file, path).map_err(io::Error::other))
            .map_err(|cause| cause.downcast().unwrap_or_else(|cause| Failure::writing(path, cause)))
    }
}

/// The files and folders that a model's job read: its source, and its validation and test rows.
fn data_paths(model: &SavedModel) -> Result<Vec<PathBuf>> {
    let section = model.before_refit().map_or(model.description.get("data"), |it| it.get("data"));
    let mut raw = families::blank_settings();
    raw.read_saved(&json!({ "data": section }), &model.files.path(DESCRIPTION_FILE))?;
    let (data, mut paths) = (raw.data()?, Vec::new());
    if let Source::Path(path) = data.source {
        paths.push(path);
    }
    paths.extend(data.nodes);
    for rows in [data.holdout, data.validation] {
        if let Holdout::File(path) = rows {
            paths.push(path);
        }
    }
    Ok(paths)
}
