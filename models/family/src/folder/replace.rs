//! Puts a model that has been written in place of the earlier one, and removes what is left over.
//! Files that users have added are never removed.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use sparsemill_core::{Failure, Result};
use sparsemill_store::checkpoint::OwnFiles;

use super::{FOLDER, PARTIAL_FOLDER};

/// Writes the model folder of the run folder `run`, whole or not at all. `write` is given the
/// folder in which to create files, which must be among `names`.
pub fn write_whole(
    run: &Path,
    names: &[&str],
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let (partial, complete) = (run.join(PARTIAL_FOLDER), run.join(FOLDER));
    own_files(names).remove_from(&partial);
    fs::create_dir_all(&partial).map_err(|cause| Failure::writing(&partial, cause))?;
    let put = |()| {
        put_in_place(&partial, &complete, names).map_err(|cause| Failure::writing(&complete, cause))
    };
    write(&partial).and_then(put).inspect_err(|_| discard_partial(run, names))
}

fn own_files(names: &[&str]) -> OwnFiles<impl Fn(&str) -> bool + Copy> {
    OwnFiles(move |name: &str| names.contains(&name))
}

/// Removes what an unfinished [`write_whole`] has left, if anything. It is renamed first,
/// since a writer on another thread must put all of it in place or none.
pub fn discard_partial(run: &Path, names: &[&str]) {
    let (partial, doomed) = (run.join(PARTIAL_FOLDER), run.join(FOLDER).with_extension("removed"));
    own_files(names).remove_from(&doomed);
    if own_files(names).are_all_of(&partial) && fs::rename(partial, &doomed).is_ok() {
        own_files(names).remove_from(&doomed);
    }
}

/// A run that has been continued has a model already. What users have added to that one moves to
/// the new one.
fn put_in_place(partial: &Path, complete: &Path, names: &[&str]) -> io::Result<()> {
    let sync = |path: &Path| File::open(path)?.sync_all();
    sync(partial)?;
    if !complete.exists() {
        return fs::rename(partial, complete).and_then(|()| sync(&complete.join("..")));
    }
    let earlier = swap(partial, complete, names)?;
    sync(&complete.join(".."))?;
    // If a link stood for the earlier model, the model itself stays where the user keeps it.
    if earlier.is_symlink() {
        return fs::remove_file(earlier);
    }
    for entry in fs::read_dir(&earlier)?.collect::<io::Result<Vec<_>>>()? {
        let place = complete.join(entry.file_name());
        if fs::symlink_metadata(&place).is_err() {
            fs::rename(entry.path(), place)?;
        }
    }
    // A link that stood for one of the model's files goes in the same way.
    names.iter().for_each(|name| _ = fs::remove_file(earlier.join(name)));
    let _ = fs::remove_dir(earlier);
    Ok(())
}

/// Returns where the earlier model now is.
fn swap(partial: &Path, complete: &Path, names: &[&str]) -> io::Result<PathBuf> {
    match renameat_with(CWD, partial, CWD, complete, RenameFlags::EXCHANGE) {
        // NFS cannot do it in one move. After a crash between the two, resuming writes the new
        // model again from the last checkpoint.
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
            let earlier = complete.with_extension("earlier");
            own_files(names).remove_from(&earlier);
            fs::rename(complete, &earlier)?;
            fs::rename(partial, complete).map(|()| earlier)
        }
        exchanged => Ok(exchanged.map(|()| partial.into())?),
    }
}
