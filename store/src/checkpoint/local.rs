//! Checkpoints in a folder of the file system.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use sparsemill_core::{Failure, Result};

use super::{Listed, Storage};

pub struct LocalFolder(pub PathBuf);

impl LocalFolder {
    fn entries(&self, folder: &str) -> Result<Vec<Listed>> {
        let listed = |entry: io::Result<fs::DirEntry>| {
            let (entry, is_file) = (entry?, fs::Metadata::is_file);
            let bytes = entry.metadata().ok().filter(is_file).map(|file| file.len());
            Ok(Listed { name: entry.file_name().to_string_lossy().into(), bytes })
        };
        let path = self.0.join(folder);
        match fs::read_dir(&path).and_then(|entries| entries.map(listed).collect()) {
            Err(cause) if is_absent(&cause) => Ok(Vec::new()),
            entries => entries.map_err(|cause| Failure::reading(&path, cause)),
        }
    }
}

impl Storage for LocalFolder {
    fn is_remote(&self) -> bool {
        false
    }

    fn locate(&self, path: &str) -> String {
        self.0.join(path).display().to_string()
    }

    fn folders(&self) -> Result<Vec<String>> {
        Ok(self.entries("")?.into_iter().map(|entry| entry.name).collect())
    }

    fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let mut entries = self.entries(folder)?;
        // The program makes no links, so what one leads to is the user's.
        if self.0.join(folder).is_symlink() {
            entries.iter_mut().for_each(|entry| entry.bytes = None);
        }
        Ok(entries)
    }

    fn read(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let (path, Range { start, end }) = (self.0.join(path), range.unwrap_or(0..u64::MAX));
        let read = || {
            let mut file = File::open(&path)?;
            let len = end.min(file.metadata()?.len()).saturating_sub(start);
            let mut bytes = Vec::with_capacity(len as usize);
            file.seek(SeekFrom::Start(start))?;
            file.take(len).read_to_end(&mut bytes).map(|_| bytes)
        };
        match read() {
            Err(cause) if is_absent(&cause) => Ok(None),
            bytes => bytes.map(Some).map_err(|cause| Failure::reading(&path, cause)),
        }
    }

    fn stage(&self, path: &str, bytes: &[u8]) -> Result<()> {
        let path = self.0.join(path);
        let created = path.parent().map_or(Ok(()), fs::create_dir_all);
        created.and_then(|()| fs::write(&path, bytes)).map_err(|it| Failure::writing(&path, it))
    }

    fn persist(&self, path: &str) -> Result<()> {
        let path = self.0.join(path);
        let mut with_folder = path.ancestors().take(2);
        let synced = with_folder.try_for_each(|path| File::open(path)?.sync_all());
        synced.map_err(|cause| Failure::writing(&path, cause))
    }

    fn rename(&self, folder: &str, to: &str) -> Result<()> {
        let (to, sync) = (self.0.join(to), |path| File::open(self.0.join(path))?.sync_all());
        fs::rename(self.0.join(folder), &to)
            .and_then(|()| [".", ".."].into_iter().try_for_each(sync))
            .map_err(|cause| Failure::writing(&to, cause))
    }

    fn remove(&self, folder: &str, files: &[String]) -> Result<()> {
        let folder = self.0.join(folder);
        for path in files.iter().map(|file| folder.join(file)) {
            fs::remove_file(&path).map_err(|cause| Failure::writing(&path, cause))?;
        }
        // This fails if the folder is not empty, as it should.
        let _ = fs::remove_dir(folder);
        Ok(())
    }
}

fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
