//! Creates a file that appears whole or not at all, and never in place of another.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use sparsemill_core::files::AtomicWrite;

pub(super) fn create<T>(path: &Path, fill: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    #[cfg(target_os = "linux")]
    if let Some(file) = nameless::open(folder) {
        let result = fill(&file)?;
        return nameless::link(&file, path).map(|()| result);
    }
    AtomicWrite::to(path).no_clobber().write_with(|file| fill(file))
}

/// A file with no name leaves nothing behind even when the process is killed.
#[cfg(target_os = "linux")]
mod nameless {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};
    use sparsemill_core::files::ORDINARY_MODE;

    use super::{File, Path, io};

    /// `None` where the file system cannot do it, or there is no `/proc` to name the file by.
    pub fn open(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from(ORDINARY_MODE)).ok()?);
        Path::new(&handle(&file)).exists().then_some(file)
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, handle(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn handle(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }
}
