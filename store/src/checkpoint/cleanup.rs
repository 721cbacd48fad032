//! Removes a folder that the program wrote, but never a file that someone has added to it.

use std::fs::{self, DirEntry};
use std::path::Path;

/// Tells by its name whether a file is one that the program writes in some folder.
#[derive(Clone, Copy)]
pub struct OwnFiles<F = fn(&str) -> bool>(pub F);

impl<F: Fn(&str) -> bool + Copy> OwnFiles<F> {
    /// Whether `folder` is a real folder, not a link, with nothing else in it.
    pub fn are_all_of(self, folder: &Path) -> bool {
        entries(folder).is_some_and(|entries| entries.iter().all(|entry| self.include(entry)))
    }

    /// Removes them, and then the folder if that has left it empty. Returns whether there were any.
    /// What cannot be removed only takes up room.
    pub fn remove_from(self, folder: &Path) -> bool {
        let had_any = self.remove_within(folder);
        let _ = fs::remove_dir(folder);
        had_any
    }

    /// The same, but the folder stays.
    pub fn remove_within(self, folder: &Path) -> bool {
        let mut own = entries(folder).unwrap_or_default();
        own.retain(|entry| self.include(entry));
        own.iter().for_each(|entry| _ = fs::remove_file(entry.path()));
        !own.is_empty()
    }

    fn include(self, entry: &DirEntry) -> bool {
        entry.file_type().is_ok_and(|kind| kind.is_file())
            && entry.file_name().to_str().is_some_and(self.0)
    }
}

/// A link is not followed, since the program makes none.
fn entries(folder: &Path) -> Option<Vec<DirEntry>> {
    fs::symlink_metadata(folder).ok().filter(fs::Metadata::is_dir)?;
    fs::read_dir(folder).and_then(Iterator::collect).ok()
}
