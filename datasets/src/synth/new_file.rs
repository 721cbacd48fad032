//! Creates a file that appears whole or not at all, and never in place of another.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// That of an ordinary file, before the umask.
const MODE: u32 = 0o666;

pub(super) fn create<T>(path: &Path, fill: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    #[cfg(target_os = "linux")]
    if let Some(file) = nameless::open(folder) {
        let result = fill(&file)?;
        return nameless::link(&file, path).map(|()| result);
    }
    let permissions = Permissions::from_mode(MODE);
    let draft = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    let result = fill(draft.as_file())?;
    draft.persist_noclobber(path)?;
    Ok(result)
}

/// A file with no name leaves nothing behind even when the process is killed.
#[cfg(target_os = "linux")]
mod nameless {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    use super::{File, MODE, Path, io};

    /// `None` where the file system cannot do it, or there is no `/proc` to name the file by.
    pub fn open(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from(MODE)).ok()?);
        Path::new(&handle(&file)).exists().then_some(file)
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, handle(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn handle(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}
