//! Which files a path stands for.

use std::fs;
use std::path::{Path, PathBuf};

use crate::DataError;

const RATINGS_NAMES: [&str; 3] = ["ratings.csv", "ratings.dat", "u.data"];
const SPLIT_ENDINGS: [&str; 3] = [".train.rating", ".test.rating", ".test.negative"];

/// Regular files, by their canonical paths.
pub(crate) enum Input {
    Table(PathBuf),
    /// He et al.'s training pairs, test pairs and test negatives.
    Split([PathBuf; 3]),
}

impl Input {
    pub fn locate(path: &Path) -> Result<Self, DataError> {
        if !path.is_dir() {
            return regular_file(path).map(Self::Table);
        }
        let entries = list(path)?;
        let mut found = candidates(&entries);
        if found.is_empty() {
            // An unpacked archive has a folder of its own. One that cannot be listed is not it.
            let inner = entries.iter().filter_map(|entry| list(entry).ok());
            found = inner.flat_map(|entries| candidates(&entries)).collect();
        }
        match found.as_slice() {
            [only] if is_ratings_name(&file_name(only)) => regular_file(only).map(Self::Table),
            [only] => split_beside(only),
            _ => Err(not_exactly_one(path, &found)),
        }
    }

    pub fn files(&self) -> &[PathBuf] {
        match self {
            Self::Table(path) => std::slice::from_ref(path),
            Self::Split(paths) => paths,
        }
    }
}

pub(super) fn is_ratings_name(name: &str) -> bool {
    RATINGS_NAMES.contains(&without_gz(name))
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn without_gz(name: &str) -> &str {
    name.strip_suffix(".gz").unwrap_or(name)
}

/// Checked before the file is opened, because opening a pipe can block for ever.
fn regular_file(path: &Path) -> Result<PathBuf, DataError> {
    let unreadable = |cause| DataError::unreadable(path, &cause);
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        let problem = "is not a regular file; save the data to one and pass its path";
        return Err(DataError::unusable(path.display(), problem));
    }
    fs::canonicalize(path).map_err(unreadable)
}

fn list(folder: &Path) -> Result<Vec<PathBuf>, DataError> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .map_err(|cause| DataError::unreadable(folder, &cause))?;
    paths.retain(|path| !file_name(path).starts_with('.'));
    paths.sort();
    Ok(paths)
}

/// Ratings files, and the training files of splits.
fn candidates(paths: &[PathBuf]) -> Vec<PathBuf> {
    let wanted = |name: &str| is_ratings_name(name) || without_gz(name).ends_with(SPLIT_ENDINGS[0]);
    paths.iter().filter(|path| wanted(&file_name(path))).cloned().collect()
}

fn split_beside(train: &Path) -> Result<Input, DataError> {
    let name = file_name(train);
    let stem = without_gz(&name).strip_suffix(SPLIT_ENDINGS[0]).unwrap_or_default();
    let sibling = |ending: &str| {
        let forms = ["", ".gz"].map(|gz| train.with_file_name(format!("{stem}{ending}{gz}")));
        let missing = || {
            let problem = format!("is missing; the split needs it beside {name}");
            DataError::unusable(forms[0].display(), problem)
        };
        regular_file(forms.iter().find(|path| path.exists()).ok_or_else(missing)?)
    };
    Ok(Input::Split([regular_file(train)?, sibling(SPLIT_ENDINGS[1])?, sibling(SPLIT_ENDINGS[2])?]))
}

fn not_exactly_one(folder: &Path, found: &[PathBuf]) -> DataError {
    let problem = if found.is_empty() {
        let names = RATINGS_NAMES.join(", ");
        format!("holds no {names} or *{}; pass the path of the file itself", SPLIT_ENDINGS[0])
    } else {
        let relative = found.iter().map(|path| path.strip_prefix(folder).unwrap_or(path));
        let names: Vec<String> = relative.map(|path| path.display().to_string()).collect();
        format!(
            "holds several datasets ({}); pass one file, or a folder with one dataset in it",
            names.join(", ")
        )
    };
    DataError::unusable(folder.display(), problem)
}
