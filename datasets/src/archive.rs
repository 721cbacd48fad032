//! The MovieLens archives that are known by name: their sums and their terms.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha2::{Digest, Sha256};
use sparsemill_core::settings::ARCHIVE_NAMES;

use crate::DataError;

pub(crate) const CREDIT: &str = "MovieLens, by GroupLens Research, University of Minnesota";

const SUMS: [(&str, &str); ARCHIVE_NAMES.len()] = [
    ("ml-100k", "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229"),
    ("ml-latest-small", "696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436"),
    ("ml-1m", "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20"),
    ("ml-10m", "813c411ccb6122564edfe752e7f80c4dcc5aa25fa94c93622f6877a7ba252862"),
    ("ml-20m", "96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3"),
    ("ml-25m", "8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa"),
    ("ml-32m", "e4a68655d7386b8f95f2f2424b2ff975dfdd15ffd59e0d864a14dca43e99d6ee"),
];

#[derive(Clone, Copy)]
pub(crate) struct Archive {
    pub name: &'static str,
    pub sha256: &'static str,
}

impl Archive {
    pub fn named(wanted: &str) -> Result<Self, DataError> {
        let known = SUMS.into_iter().find(|&(name, _)| name == wanted);
        known.map(|(name, sha256)| Self { name, sha256 }).ok_or_else(|| DataError::UnknownName {
            kind: "archive",
            name: wanted.into(),
            choices: ARCHIVE_NAMES.join(", "),
        })
    }

    pub fn terms(self) -> String {
        let sharing = match self.name {
            "ml-latest-small" => "Pass it on only under the same terms.",
            _ => "Do not pass it on unless its README or GroupLens allows that.",
        };
        format!(
            "{} is {CREDIT}. It is for research: credit it in publications (Harper and Konstan, \
             2015), imply no endorsement, and ask GroupLens before any commercial use. {sharing} \
             The README in the zip has the full terms.",
            self.name
        )
    }

    /// Checks a zip in the cache folder, which the user may have put there.
    pub fn verify(self, path: &Path) -> Result<(), DataError> {
        let found = sha256_of(path).map_err(|cause| DataError::unreadable(path, &cause))?;
        if found != self.sha256 {
            return Err(DataError::WrongArchive {
                path: path.into(),
                expected: self.sha256,
                found,
            });
        }
        Ok(())
    }
}

fn sha256_of(path: &Path) -> io::Result<String> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    let mut sum = Sha256::new();
    while !file.fill_buf()?.is_empty() {
        sum.update(file.buffer());
        file.consume(file.buffer().len());
    }
    Ok(hex(&sum.finalize()))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
