//! The ways into a click log: parsed once by way of the cache folder, or streamed to be scored.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use sparsemill_columns::{Batch, listed};
use sparsemill_core::settings::{DataSettings, Holdout, Source};
use sparsemill_core::{Notice, Result};

use super::blocks::Row;
use super::build::Sources;
use super::log::{ClickLog, Split};
use super::parse::Parser;
use super::schema::Schema;
use super::source::Reader;
use super::splitter::unwritable;
use crate::cache::{self, Request};
use crate::read::is_pipe;
use crate::read::sample::Files;
use crate::summary::counted;
use crate::{DataError, DatasetLoader, Observer};

impl DatasetLoader {
    /// With a saved model's `schema`, the columns are read and scaled as they were for that model.
    pub fn open_clicks(
        &self,
        settings: &DataSettings,
        schema: Option<&Schema>,
        observer: &dyn Observer,
    ) -> Result<ClickLog, DataError> {
        let mut held_out = Vec::new();
        for (split, rows) in
            [(Split::Validation, &settings.validation), (Split::Test, &settings.holdout)]
        {
            if let Holdout::File(path) = rows {
                let real =
                    |path: &Path| std::fs::canonicalize(path).unwrap_or_else(|_| path.into());
                if matches!(&settings.source, Source::Path(source) if real(source) == real(path)) {
                    let problem =
                        "is both trained on and held out; hold out another file, or a share";
                    return Err(DataError::unusable(path.display(), problem));
                }
                held_out.push((split, Files::locate(path)?));
            }
        }
        let sources =
            Sources { settings, schema, source: locate(settings)?, held_out, segment: None };
        let (files, variant) = (sources.paths(), format!("clicks {schema:?}"));
        let folder = self.parsed_folder().filter(|folder| cache::make_private(folder).is_ok());
        let build = |out: &_, scratch: &Path| {
            observer.note(&format!("Reading {}", settings.source));
            sources.build(out, scratch)
        };
        let mut opened = Ok(None);
        if let Some(folder) = folder.as_ref().filter(|_| !files.iter().any(|file| is_pipe(file))) {
            let request = Request { files: &files, variant: Some(&variant), settings };
            opened =
                request.load_or_build(folder, observer, ClickLog::at, |out| build(out, folder));
        }
        self.prune();
        let mut log = match opened? {
            Some(log) => log,
            None => self.build_unnamed(build)?,
        };
        log.description.summary.source = settings.source.to_string();
        Ok(log)
    }

    /// Has `build` fill a file with no name, and gives it a folder for its temporary files.
    pub(super) fn build_unnamed(
        &self,
        build: impl FnOnce(&File, &Path) -> Result<(), DataError>,
    ) -> Result<ClickLog, DataError> {
        let is_usable =
            |it: &PathBuf| cache::make_private(it).is_ok() && tempfile::tempfile_in(it).is_ok();
        let scratch = &self.parsed_folder().filter(is_usable).unwrap_or_else(std::env::temp_dir);
        let file = tempfile::tempfile_in(scratch).map_err(unwritable(scratch))?;
        build(&file, scratch)?;
        let lost = || unwritable(scratch)(io::ErrorKind::InvalidData.into());
        ClickLog::of_file(file, None).ok_or_else(lost)
    }
}

fn locate(settings: &DataSettings) -> Result<Files, DataError> {
    match &settings.source {
        Source::Path(path) => Files::locate(path),
        source => Err(DataError::unusable(source, "holds ratings; a click model needs a table")),
    }
}

/// Streams every row of the source, whether it has a label or not. `work` runs on all cores, and
/// `consume` gets its results in order, and says whether to go on. A bad row is always an error,
/// since the results must match the rows one to one. Returns what the user must know to match them.
pub fn for_each_unlabelled<T: Send>(
    settings: &DataSettings,
    schema: &Schema,
    work: impl Fn(&mut dyn Iterator<Item = Row>) -> T + Sync,
    mut consume: impl FnMut(T) -> Result<bool>,
) -> Result<Vec<Notice>> {
    let (parts, mut reader) =
        (locate(settings)?.parts(settings)?, Reader::new(settings, Some(schema)));
    reader.keeps_empty_rows = true;
    let (mut names, mut end, mut others) = (None, None, 0);
    let read = parts.tables.iter().try_for_each(|part| {
        let read = reader.read(part, None, |table| {
            let parser = Parser::new((&table, &part.place), schema, None, &mut names)?;
            let score = |batch: &Batch| {
                let parsed = parser.parse(batch);
                parsed
                    .bad_rows
                    .first()
                    .cloned()
                    .map_or_else(|| Ok(work(&mut parser.rows_of(&parsed))), Err)
            };
            table.for_each(&parser.columns(), score, |batch, scored| {
                let bad = |(line, problem)| DataError::BadLine {
                    location: batch.location(line),
                    problem,
                };
                match consume(scored.map_err(bad)?) {
                    Ok(true) => return Ok(()),
                    stopped => end = Some(stopped.map(drop)),
                }
                Err(DataError::unusable(&part.place, "was not read to its end"))
            })
        });
        let lines = read?.map(|form| form.passed_over).unwrap_or_default();
        others += lines.empty + lines.notes + lines.headers;
        Ok::<_, DataError>(())
    });
    end.unwrap_or_else(|| Ok(read?))?;
    let order = (parts.tables.len() > 1).then(|| {
        let places = Vec::from_iter(parts.tables.iter().map(|part| part.place.clone()));
        format!("The parts are scored in this order: {}", listed(&places))
    });
    let others = (others > 0).then(|| {
        format!("{} passed over as blank, a title or a repeated header", counted(others, "line"))
    });
    Ok(order.into_iter().chain(others).map(Notice::Info).collect())
}
