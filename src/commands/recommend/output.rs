//! Where answers go: to stdout, or to a file that appears whole or not at all.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sparsemill_core::files::AtomicWrite;
use sparsemill_core::{Failure, Result};

use super::formats::Printer;
use super::listing::{Answer, Listing};
use super::parquet_file::ParquetFile;
use crate::cli::{Format, ListArgs};
use crate::shutdown::Shutdown;
use crate::{console, run_folder};

const READ_BY_OTHERS: u32 = 0o004;

pub struct Output {
    format: Format,
    /// With links followed, so that a link stays one.
    path: Option<PathBuf>,
    is_private: bool,
}

impl Output {
    /// `usual` is the format if neither the flag nor the file's name gives one. The file may be
    /// no run's own, and may replace none of `inputs` nor a file within them. Only its owner may
    /// read it unless everyone can read all of `model`.
    pub fn new(
        args: &ListArgs,
        usual: Format,
        model: &[PathBuf],
        inputs: &[&Path],
    ) -> Result<Self> {
        let by_name = args.out.as_deref().and_then(|out| {
            match &*out.extension()?.to_ascii_lowercase().to_string_lossy() {
                "csv" => Some(Format::Csv),
                "json" | "jsonl" => Some(Format::Json),
                "parquet" => Some(Format::Parquet),
                _ => None,
            }
        });
        let format = args.format.or(by_name).unwrap_or(usual);
        let Some(out) = &args.out else {
            return match format {
                Format::Parquet => Err(Failure::input("--format parquet needs --out FILE")),
                _ => Ok(Self { format, path: None, is_private: false }),
            };
        };
        let refuse = |problem: &str| Failure::input(format!("--out {} {problem}", out.display()));
        let model = model.iter().map(PathBuf::as_path);
        let is_private = (model.clone().chain([&**out]).flat_map(fs::metadata))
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
                let mut inputs = model.chain(inputs.iter().copied()).flat_map(fs::metadata);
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

    /// Returns how many answers had fewer items than were asked for.
    pub fn write(&self, listing: &Listing, shutdown: &Shutdown) -> Result<usize> {
        let Some(path) = &self.path else { return self.write_text(listing, console::print) };
        let partial = path.with_file_name(format!(".sparsemill-{}.partial", std::process::id()));
        let file = AtomicWrite::to(path).via(partial.clone()).synced();
        shutdown.before_exit(|| _ = fs::remove_file(partial));
        let file = if self.is_private { file.private() } else { file };
        let written =
            file.write_with(|file| self.fill(file, path, listing).map_err(io::Error::other));
        written
            .map_err(|cause| cause.downcast().unwrap_or_else(|cause| Failure::writing(path, cause)))
    }

    fn fill(&self, file: &mut File, path: &Path, listing: &Listing) -> Result<usize> {
        if self.format != Format::Parquet {
            return self.write_text(listing, |text| {
                file.write_all(text.as_bytes()).map_err(|cause| Failure::writing(path, cause))?;
                Ok(true)
            });
        }
        let failure = |cause| Failure::writing(path, cause);
        let mut table = ParquetFile::new(file, listing).map_err(failure)?;
        let append = |answers| table.append(answers).map(|()| true).map_err(failure);
        let short_lists = listing.stream(|answers| answers, append)?;
        table.finish().map(|()| short_lists).map_err(failure)
    }

    /// `write` returns whether anyone is still reading.
    fn write_text(
        &self,
        listing: &Listing,
        mut write: impl FnMut(&str) -> Result<bool>,
    ) -> Result<usize> {
        let printer = Printer::new(self.format, listing);
        let to_text = |answers: Vec<Answer>| {
            let mut text = String::new();
            answers.iter().for_each(|answer| printer.append(answer, &mut text));
            text
        };
        if write(&printer.header())? { listing.stream(to_text, |text| write(&text)) } else { Ok(0) }
    }
}
