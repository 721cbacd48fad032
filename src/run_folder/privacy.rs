//! Keeps a run from those who cannot read its input, since the model lists the input's ids.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::process::umask;
use sparsemill_core::Result;
use sparsemill_core::settings::Source;
use sparsemill_family::Workload;

use super::unusable;
use crate::families;

const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const READ: u32 = 0o044;
const SEARCH: u32 = 0o011;

/// The user's files that a run holds something of. A MovieLens archive is public wherever it lies.
pub fn inputs(workload: &dyn Workload) -> Vec<PathBuf> {
    let settings = workload.settings();
    let is_own_data = matches!(settings.data.source, Source::Path(_));
    let files = workload.data().source_files().iter().filter(|_| is_own_data);
    // A model that cannot be opened is refused where it is needed.
    let models = settings.train.init_from.iter().filter_map(|path| families::open_model(path).ok());
    files.cloned().chain(models.flat_map(|model| model.files.paths())).collect()
}

/// Closes the folder, and every file that this process or its children create from now on, to the
/// group and to others unless they can read all of `inputs`. It never opens anything up.
pub fn restrict(run: &Path, inputs: &[PathBuf]) -> Result<()> {
    let restrict = || {
        let (run, folder) = (fs::canonicalize(run)?, fs::metadata(run)?);
        let denied = inputs.iter().fold(0, |all, input| {
            all | denied_by(input, &run, folder.gid()).unwrap_or(GROUP | OTHERS)
        });
        if denied != 0 {
            // The mask can be read only by setting it.
            let before = umask(Mode::from_raw_mode(GROUP | OTHERS));
            umask(before | Mode::from_raw_mode(denied));
        }
        if folder.mode() & denied == 0 {
            return Ok(());
        }
        fs::set_permissions(run, Permissions::from_mode(folder.mode() & !denied))
    };
    match restrict() {
        // A folder of another owner's, such as a mounted volume, stays open around private files.
        Err(cause) if cause.kind() != ErrorKind::PermissionDenied => Err(unusable(run, cause)),
        _ => Ok(()),
    }
}

/// A folder on the way to the input counts too, unless it also guards the run.
fn denied_by(input: &Path, run: &Path, group: u32) -> io::Result<u32> {
    let denied = |found: Metadata, needed: u32| match found.mode() & needed {
        granted if granted == needed => 0,
        granted if granted & GROUP != 0 && found.gid() == group => OTHERS,
        _ => GROUP | OTHERS,
    };
    let input = fs::canonicalize(input)?;
    let mut folders = input.ancestors().skip(1).take_while(|folder| !run.starts_with(folder));
    folders.try_fold(denied(fs::metadata(&input)?, READ), |all, folder| {
        Ok(all | denied(fs::metadata(folder)?, SEARCH))
    })
}
