//! A row of floats for each node, in a temporary file, so that it need not fit in memory.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use crate::column::{Column, map_file};
use crate::{DataError, DatasetLoader};

pub struct ScratchRows {
    file: File,
    folder: PathBuf,
    width: usize,
}

pub struct MappedRows {
    values: Column<f32>,
    width: usize,
}

impl ScratchRows {
    pub fn new(width: usize) -> Result<Self, DataError> {
        let (file, folder) = DatasetLoader::from_env().scratch_file()?;
        Ok(Self { file, folder, width })
    }

    pub fn append(&mut self, rows: &[f32]) -> Result<(), DataError> {
        self.file
            .write_all(bytemuck::cast_slice(rows))
            .map_err(|cause| unwritable(&self.folder, cause))
    }

    pub fn finish(self) -> Result<MappedRows, DataError> {
        let map = Arc::new(map_file(&self.file).map_err(|cause| unwritable(&self.folder, cause))?);
        let values = Column::mapped(&map, 0..map.len()).unwrap_or_else(|| Vec::new().into());
        Ok(MappedRows { values, width: self.width })
    }
}

impl MappedRows {
    #[inline]
    pub fn row(&self, node: u32) -> &[f32] {
        &self.values[node as usize * self.width..][..self.width]
    }
}

impl DatasetLoader {
    /// A file with no name, and its folder. The cache's comes first, as `/tmp` is often in memory.
    pub(super) fn scratch_file(&self) -> Result<(File, PathBuf), DataError> {
        let create = |folder: PathBuf| match tempfile::tempfile_in(&folder) {
            Ok(file) => Ok((file, folder)),
            Err(cause) => Err(unwritable(&folder, cause)),
        };
        let in_cache = self.parsed_folder().and_then(|folder| create(folder).ok());
        in_cache.map_or_else(|| create(std::env::temp_dir()), Ok)
    }
}

pub(super) fn unwritable(folder: &std::path::Path, cause: io::Error) -> DataError {
    let fix = "set SPARSEMILL_CACHE to a writable folder with room";
    DataError::Write { path: folder.into(), cause, fix }
}
