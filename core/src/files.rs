//! Writes a file under a temporary name and then renames it, so that nobody reads half of it.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile, TempPath};

/// Modes of a file, before the umask.
pub const PRIVATE_MODE: u32 = 0o600;
pub const ORDINARY_MODE: u32 = 0o666;

/// By default the file has the ordinary mode, is not synced, and replaces any that is there. The
/// temporary file has a random name in the same folder, and is removed if the write fails.
#[must_use]
pub struct AtomicWrite<'a> {
    path: &'a Path,
    temporary: Option<PathBuf>,
    mode: u32,
    syncs: bool,
    replaces: bool,
}

impl<'a> AtomicWrite<'a> {
    pub fn to(path: &'a Path) -> Self {
        Self { path, temporary: None, mode: ORDINARY_MODE, syncs: false, replaces: true }
    }

    /// Fixes the temporary name, so that what a killed process leaves can be recognised, and is
    /// replaced by the next write. Only one process at a time may use the name.
    pub fn via(self, temporary: PathBuf) -> Self {
        Self { temporary: Some(temporary), ..self }
    }

    pub fn private(self) -> Self {
        Self { mode: PRIVATE_MODE, ..self }
    }

    pub fn synced(self) -> Self {
        Self { syncs: true, ..self }
    }

    /// Makes the write fail with `AlreadyExists` if the path is taken.
    pub fn no_clobber(self) -> Self {
        Self { replaces: false, ..self }
    }

    pub fn write(self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.write_with(|file| file.write_all(bytes.as_ref()))
    }

    pub fn write_with<T>(self, fill: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<T> {
        let mut file = self.create_temporary()?;
        let result = fill(file.as_file_mut())?;
        if self.syncs {
            file.as_file().sync_data()?;
        }
        if self.replaces { file.persist(self.path) } else { file.persist_noclobber(self.path) }?;
        Ok(result)
    }

    fn create_temporary(&self) -> io::Result<NamedTempFile> {
        let Some(name) = &self.temporary else {
            let folder = self.path.parent().unwrap_or(self.path);
            return Builder::new()
                .permissions(Permissions::from_mode(self.mode))
                .tempfile_in(folder);
        };
        // If this fails for any reason but absence, so does the next line.
        let _ = fs::remove_file(name);
        let file = File::options().write(true).create_new(true).mode(self.mode).open(name)?;
        Ok(NamedTempFile::from_parts(file, TempPath::try_from_path(name)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_fails_keeps_the_old_file_and_leaves_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let (path, partial) = (folder.path().join("a"), folder.path().join("a.partial"));
        fs::write(&partial, "left by a killed process").unwrap();
        AtomicWrite::to(&path).via(partial.clone()).private().write("old").unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, PRIVATE_MODE);

        let refused = AtomicWrite::to(&path).no_clobber().write("new").unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::AlreadyExists);
        let fail = |file: &mut File| file.write_all(b"new").and(Err::<(), _>(refused));
        AtomicWrite::to(&path).via(partial).write_with(fail).unwrap_err();
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
