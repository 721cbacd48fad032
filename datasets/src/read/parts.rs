//! A table's parts, with each archive replaced by its entries and each workbook by its sheets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use sparsemill_columns::{Budget, Contents, Error, Options, Part, Pipe, listed};
use sparsemill_core::settings::{DataLayout, STANDARD_INPUT, Source, TableSettings};

use super::columns::{self, KnownNames};
use super::locate::{TableFiles, file_name, is_pipe};
use super::roles;
use super::selection::Selection;
use crate::{DataError, advice};

/// A workbook or a zip within a zip is read, and nothing deeper.
const MAX_NESTING: usize = 2;
/// Each split's setting, and the words for it in a file's name.
const SPLITS: [(&str, &[&str]); 3] = [
    ("data.source", &["train", "training", "trainset"]),
    ("data.test", &["test", "testing", "testset"]),
    ("data.validation", &["val", "valid", "validation", "dev"]),
];

/// A command may read its source twice, and a pipe gives its bytes only once.
static PIPES: Mutex<BTreeMap<PathBuf, Arc<Pipe>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
pub(crate) struct Parts {
    pub tables: Vec<Part>,
    pub titles: Option<Part>,
    pub passed_over: Vec<String>,
}

pub(super) fn one_file(path: &Path) -> Part {
    Part::file(path, &file_name(path), &Budget::default())
}

impl Parts {
    pub fn of(files: &TableFiles, settings: &TableSettings) -> Result<Self, DataError> {
        let (titles, budget) = (files.titles.as_deref().map(one_file), Budget::default());
        let mut parts = Self { tables: Vec::new(), titles, passed_over: files.passed_over.clone() };
        for (name, path) in &files.parts {
            let part =
                if is_pipe(path) { piped(path, &budget)? } else { Part::file(path, name, &budget) };
            parts.add(part, settings, 0)?;
        }
        match parts.tables.first() {
            Some(first)
                if settings.sheet.is_some() && !parts.tables.iter().any(|it| it.is_sheet) =>
            {
                Err(DataError::unusable(&first.place, "is not a workbook; remove data.sheet"))
            }
            _ => Ok(parts),
        }
    }

    fn add(&mut self, part: Part, settings: &TableSettings, depth: usize) -> Result<(), DataError> {
        let place = part.place.clone();
        match part.unpack()? {
            Contents::Table(part) => self.tables.push(part),
            _ if depth == MAX_NESTING => {
                return Err(DataError::unusable(place, "is packed too deeply; unpack it"));
            }
            Contents::Workbook(sheets) => self.add_sheets(&place, sheets, settings)?,
            Contents::Archive(entries) => {
                let names = Vec::from_iter(entries.iter().map(|entry| entry.name.clone()));
                let chosen =
                    Selection::among(&names).map_err(|why| DataError::unusable(place, why))?;
                let mut entries = Vec::from_iter(entries.into_iter().map(Some));
                self.titles =
                    self.titles.take().or(chosen.titles.and_then(|at| entries[at].take()));
                self.passed_over.extend(chosen.passed_over);
                for entry in chosen.parts.into_iter().filter_map(|at| entries[at].take()) {
                    self.add(entry, settings, depth + 1)?;
                }
            }
        }
        Ok(())
    }

    /// Takes `data.sheet`, or else the sheets that have interactions, if they have the same columns.
    fn add_sheets(
        &mut self,
        place: &str,
        sheets: Vec<Part>,
        settings: &TableSettings,
    ) -> Result<(), DataError> {
        let names = Vec::from_iter(sheets.iter().map(|sheet| sheet.name.clone()));
        let columns_of = |sheet: &Part| {
            let assign = |table: sparsemill_columns::Table<'_>| {
                roles::assign(&table, settings, &sheet.place)
            };
            sheet
                .read(
                    &Options { hints: Some(&KnownNames(settings)), ..columns::options(settings) },
                    assign,
                )
                .ok()
                .flatten()
        };
        let mut chosen = Vec::from_iter(0..sheets.len());
        if let Some(wanted) = &settings.sheet {
            chosen.retain(|&at| names[at] == *wanted);
            if chosen.is_empty() {
                let problem =
                    format!("has no sheet {wanted:?}; set data.sheet to one of {}", listed(&names));
                return Err(DataError::unusable(place, problem));
            }
        } else if sheets.len() > 1 && settings.layout == DataLayout::Rows {
            let found = Vec::from_iter(sheets.iter().map(columns_of));
            let named =
                |at: usize| found[at].as_ref().filter(|it| !it.has_guessed_ids).map(|it| &it.names);
            chosen.retain(|&at| named(at).is_some());
            if chosen.is_empty() || chosen.iter().any(|&at| named(at) != named(chosen[0])) {
                let offered =
                    (0..names.len()).filter(|at| chosen.is_empty() || chosen.contains(at));
                let readings =
                    Vec::from_iter(offered.map(|at| advice::set_text("data.sheet", &names[at])));
                let problem = format!("has several sheets; use {}", readings.join(" or "));
                return Err(DataError::unusable(place, problem));
            }
            let others = (0..names.len()).filter(|at| !chosen.contains(at));
            self.passed_over.extend(others.map(|at| sheets[at].place.clone()));
        }
        let sheets = sheets.into_iter().enumerate().filter(|(at, _)| chosen.contains(at));
        self.tables.extend(sheets.map(|(_, sheet)| sheet));
        Ok(())
    }

    /// Parts that are named for training and for the test must not be trained on as one table.
    pub fn refuse_own_split(&self, source: &Source) -> Result<(), DataError> {
        let words_of = |name: &str| {
            Vec::from_iter(
                name.to_lowercase().split(|c: char| !c.is_alphabetic()).map(String::from),
            )
        };
        let all =
            Vec::from_iter(self.tables.iter().map(|part| (&*part.name, words_of(&part.name))));
        let paths = SPLITS.map(|(_, words)| {
            let tells =
                |word: &&&str| !all.iter().all(|(_, own)| own.iter().any(|it| it == **word));
            let words = Vec::from_iter(words.iter().filter(tells));
            let is_named =
                |name: &str| words_of(name).iter().any(|own| words.iter().any(|it| **it == own));
            // Parts in a folder that is named for a split go by that folder.
            let start_of = |name: &'_ str| {
                let ends = name.match_indices('/').map(|(at, _)| at).chain([name.len()]);
                ends.map(|end| name[..end].to_owned()).find(|start| is_named(start))
            };
            let mut starts = Vec::from_iter(all.iter().filter_map(|(name, _)| start_of(name)));
            starts.dedup();
            starts
        });
        if paths[0].is_empty() || paths[1..].iter().all(Vec::is_empty) {
            return Ok(());
        }
        let folder = PathBuf::from(source.to_string());
        let is_ready = folder.is_dir() && paths.iter().all(|paths| paths.len() < 2);
        let flag = |((key, _), paths): (&(&str, _), &Vec<String>)| {
            let path = if is_ready {
                folder.join(paths.first()?)
            } else {
                paths.first().map(|_| "PATH")?.into()
            };
            Some(match (*key, path.display().to_string()) {
                ("data.source", path) => format!("{} as the data, with", advice::for_shell(&path)),
                (key, path) => format!("--set {}", advice::for_shell(&format!("{key}={path}"))),
            })
        };
        let flags = Vec::from_iter(SPLITS.iter().zip(&paths).filter_map(flag)).join(" ");
        let first =
            if is_ready { "" } else { "put each split in a file or folder of its own, and " };
        let problem = format!(
            "is already split ({}), and as one table its test rows would be trained on; {first}use {flags}",
            listed(&paths.concat())
        );
        Err(DataError::unusable(source, problem))
    }
}

fn piped(path: &Path, budget: &Budget) -> Result<Part, DataError> {
    let is_standard_input = path == Path::new(STANDARD_INPUT);
    let name = if is_standard_input { "standard input".into() } else { path.display().to_string() };
    let mut pipes = PIPES.lock().unwrap_or_else(PoisonError::into_inner);
    if !pipes.contains_key(path) {
        let pipe = match is_standard_input {
            true => Pipe::new(io::stdin()),
            false => {
                Pipe::new(File::open(path).map_err(|cause| DataError::unreadable(path, &cause))?)
            }
        };
        pipes.insert(path.into(), pipe.map_err(Error::Scratch)?.into());
    }
    Ok(Part::pipe(Arc::clone(&pipes[path]), &name, budget))
}
