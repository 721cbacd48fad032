//! Which files a path stands for.

use std::fs;
use std::io::{self, IsTerminal};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use sparsemill_core::settings::{DataSettings, Holdout, STANDARD_INPUT};

use super::selection::{
    PACKED_ENDINGS, Selection, TITLES_NAMES, is_hidden, is_ratings_name, unpacked_name,
};
use crate::DataError;
use crate::builder::Split;

const SPLIT_ENDINGS: [&str; 3] = [".train.rating", ".test.rating", ".test.negative"];
const MAX_DEPTH: usize = 8;
const MAX_FILES: usize = 100_000;

/// Regular files by their canonical paths, or one pipe.
pub(crate) enum Input {
    Table(TableFiles),
    /// He et al.'s training pairs, test pairs and test negatives.
    Split([PathBuf; 3]),
}

#[derive(Default)]
pub(crate) struct TableFiles {
    /// Each with a short name for the summary.
    pub parts: Vec<(String, PathBuf)>,
    pub titles: Option<PathBuf>,
    /// The names of other files in a folder of parts.
    pub passed_over: Vec<String>,
}

impl Input {
    pub fn locate(path: &Path) -> Result<Self, DataError> {
        if !path.is_dir() {
            return one_table(path);
        }
        let entries = list(path)?;
        let mut found = candidates(&entries);
        if found.is_empty() {
            // An unpacked archive has a folder of its own. One that cannot be listed is not it.
            let inner = entries.iter().filter_map(|entry| list(entry).ok());
            found = inner.flat_map(|entries| candidates(&entries)).collect();
        }
        match found.as_slice() {
            [] => folder_of_parts(path),
            [only] if is_ratings_name(&file_name(only)) => one_table(only),
            [only] => split_beside(only),
            _ => Err(several_datasets(path, &found)),
        }
    }

    /// All that the dataset depends on.
    pub fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::Table(TableFiles { parts, titles, .. }) => {
                parts.iter().map(|(_, path)| path).chain(titles).cloned().collect()
            }
            Self::Split(paths) => paths.to_vec(),
        }
    }
}

/// Whether a source is a split in He et al.'s layout. It looks only at the names of files.
pub fn is_given_split(path: &Path) -> bool {
    matches!(Input::locate(path), Ok(Input::Split(_)))
}

/// The tables of `data.validation` and `data.test`, each with the path that was given.
#[derive(Default)]
pub(crate) struct HeldOutFiles(pub(super) Vec<(Split, PathBuf, TableFiles)>);

impl HeldOutFiles {
    pub fn locate(settings: &DataSettings) -> Result<Self, DataError> {
        let mut tables = Vec::new();
        for (split, rows, forms) in [
            (
                Split::Validation,
                &settings.validation,
                "data.validation is none, last, a share or a table",
            ),
            (Split::Test, &settings.holdout, "data.test is a table of test rows"),
        ] {
            let Holdout::File(path) = rows else { continue };
            match Input::locate(path) {
                Ok(Input::Table(files)) => tables.push((split, path.clone(), files)),
                Ok(Input::Split(_)) => {
                    let problem = format!("holds a whole split, but {forms}; pass one file");
                    return Err(DataError::unusable(path.display(), problem));
                }
                Err(DataError::Unusable { place, problem }) => {
                    return Err(DataError::unusable(place, format!("{problem} ({forms})")));
                }
                Err(other) => return Err(other),
            }
        }
        Ok(Self(tables))
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let parts = self.0.iter().flat_map(|(.., files)| &files.parts);
        parts.map(|(_, path)| path.clone()).collect()
    }
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether the path is of input that comes only once. Nothing is known of it before it is read.
pub(crate) fn is_pipe(path: &Path) -> bool {
    let is_piped = |kind: fs::FileType| {
        kind.is_fifo() || path == Path::new(STANDARD_INPUT) && kind.is_socket()
    };
    fs::metadata(path).is_ok_and(|found| is_piped(found.file_type()))
}

/// Checked before the file is opened, because opening a pipe can block for ever.
pub(crate) fn regular_file(path: &Path) -> Result<PathBuf, DataError> {
    let unreadable = |cause| DataError::unreadable(path, &cause);
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        let problem = "is not a regular file; save the data to one and pass its path";
        return Err(DataError::unusable(path.display(), problem));
    }
    fs::canonicalize(path).map_err(unreadable)
}

fn one_table(path: &Path) -> Result<Input, DataError> {
    if path == Path::new(STANDARD_INPUT) && io::stdin().is_terminal() {
        return Err(DataError::unusable("standard input", "is a terminal; pipe the data into it"));
    }
    let name = file_name(path);
    let beside =
        TITLES_NAMES.iter().flat_map(|name| PACKED_ENDINGS.map(|ending| format!("{name}{ending}")));
    // Any other table may lie beside MovieLens's files by chance.
    let titles = beside
        .filter(|_| is_ratings_name(&name))
        .find_map(|titles| regular_file(&path.with_file_name(titles)).ok());
    let parts = vec![(name, if is_pipe(path) { path.into() } else { regular_file(path)? })];
    Ok(Input::Table(TableFiles { parts, titles, passed_over: Vec::new() }))
}

fn folder_of_parts(folder: &Path) -> Result<Input, DataError> {
    let mut paths = Vec::new();
    walk(folder, 0, &mut paths)?;
    let names: Vec<String> = paths.iter().map(|path| name_within(folder, path)).collect();
    let Selection { parts, titles, passed_over } = Selection::among(&names)
        .map_err(|problem| DataError::unusable(folder.display(), problem))?;
    let part = |at: usize| Ok((names[at].clone(), regular_file(&paths[at])?));
    Ok(Input::Table(TableFiles {
        parts: parts.into_iter().map(part).collect::<Result<_, DataError>>()?,
        titles: titles.and_then(|at| regular_file(&paths[at]).ok()),
        passed_over,
    }))
}

/// A link to a folder is not followed, since it may lead in a circle.
fn walk(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<(), DataError> {
    for path in list(folder)? {
        if depth < MAX_DEPTH && path.is_dir() && !path.is_symlink() {
            walk(&path, depth + 1, files)?;
        } else {
            files.push(path);
        }
        if files.len() > MAX_FILES {
            let problem =
                format!("takes the count of files past {MAX_FILES}; pass a smaller folder");
            return Err(DataError::unusable(folder.display(), problem));
        }
    }
    Ok(())
}

fn list(folder: &Path) -> Result<Vec<PathBuf>, DataError> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .map_err(|cause| DataError::unreadable(folder, &cause))?;
    paths.retain(|path| !is_hidden(&file_name(path)));
    paths.sort();
    Ok(paths)
}

/// Ratings files, and the training files of splits. Spark writes a folder under such a name.
fn candidates(paths: &[PathBuf]) -> Vec<PathBuf> {
    let wanted =
        |name: &str| is_ratings_name(name) || unpacked_name(name).ends_with(SPLIT_ENDINGS[0]);
    paths.iter().filter(|path| wanted(&file_name(path)) && !path.is_dir()).cloned().collect()
}

fn split_beside(train: &Path) -> Result<Input, DataError> {
    let name = file_name(train);
    let stem = unpacked_name(&name).strip_suffix(SPLIT_ENDINGS[0]).unwrap_or_default();
    let sibling = |ending: &str| {
        let forms =
            PACKED_ENDINGS.map(|packed| train.with_file_name(format!("{stem}{ending}{packed}")));
        let missing = || {
            let problem = format!("is missing; the split needs it beside {name}");
            DataError::unusable(forms[0].display(), problem)
        };
        regular_file(forms.iter().find(|path| path.exists()).ok_or_else(missing)?)
    };
    Ok(Input::Split([regular_file(train)?, sibling(SPLIT_ENDINGS[1])?, sibling(SPLIT_ENDINGS[2])?]))
}

fn name_within(folder: &Path, path: &Path) -> String {
    path.strip_prefix(folder).unwrap_or(path).display().to_string()
}

fn several_datasets(folder: &Path, found: &[PathBuf]) -> DataError {
    let names: Vec<String> = found.iter().map(|path| name_within(folder, path)).collect();
    let problem = format!(
        "holds several datasets ({}); pass one file, or a folder with one dataset in it",
        names.join(", ")
    );
    DataError::unusable(folder.display(), problem)
}
