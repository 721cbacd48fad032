//! Reads parts of a safetensors file, without reading the whole.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytemuck::Pod;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sparsemill_core::{Failure, Result};
use sparsemill_store::tensors::Tensor;

use super::DESCRIPTION_FILE;
use super::files::ModelFiles;

/// As in the format's own library.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct TensorFile {
    path: PathBuf,
    file: File,
    metadata: Metadata,
    values_start: u64,
    /// The whole file, once it is loaded.
    bytes: Option<Vec<u8>>,
}

/// Where a tensor's values are.
#[derive(Clone, Copy)]
pub struct Place(u64);

impl TensorFile {
    pub fn open(files: &ModelFiles, name: &str) -> Result<Self> {
        let (path, file) = (files.path(name), files.file(name)?);
        let read = || -> Result<_, Box<dyn std::error::Error>> {
            let (file_bytes, mut length) = (file.metadata()?.len(), [0; 8]);
            let not_whole = "it is cut short, or is not a safetensors file";
            file.read_exact_at(&mut length, 0).map_err(|_| not_whole)?;
            let length =
                Some(u64::from_le_bytes(length)).filter(|&length| length <= MAX_HEADER_BYTES);
            let mut header = vec![0; length.ok_or(not_whole)? as usize];
            file.read_exact_at(&mut header, 8).map_err(|_| not_whole)?;
            let (metadata, start): (Metadata, _) =
                (serde_json::from_slice(&header)?, 8 + header.len() as u64);
            match start.checked_add(metadata.data_len() as u64) == Some(file_bytes) {
                true => Ok((metadata, start)),
                false => Err(not_whole.into()),
            }
        };
        let (metadata, values_start) = read().map_err(|cause| Failure::reading(&path, cause))?;
        Ok(Self { path, file, metadata, values_start, bytes: None })
    }

    /// From now on it reads from memory.
    pub fn load(&mut self) -> Result<()> {
        self.bytes =
            Some(self.read(Place(0), 0..self.values_start as usize + self.metadata.data_len())?);
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    pub fn find(&self, name: &str, dtype: Dtype, dimensions: &[usize]) -> Result<Place> {
        let info = self
            .metadata
            .info(name)
            .ok_or_else(|| self.fault(format!("it has no tensor {name}")))?;
        if info.dtype != dtype || info.shape != dimensions {
            return Err(self.fault(format!(
                "{name} is {} {:?}, but {DESCRIPTION_FILE} and the id lists call for {dtype} {dimensions:?}",
                info.dtype, info.shape
            )));
        }
        Ok(Place(self.values_start + info.data_offsets.0 as u64))
    }

    /// `values` lies within the tensor.
    pub fn read<T: Pod>(&self, Place(start): Place, values: Range<usize>) -> Result<Vec<T>> {
        let mut read = bytemuck::zeroed_vec(values.len());
        let at = start + (values.start * size_of::<T>()) as u64;
        let to: &mut [u8] = bytemuck::cast_slice_mut(&mut read);
        match &self.bytes {
            Some(bytes) => to.copy_from_slice(&bytes[at as usize..][..to.len()]),
            None => self.file.read_exact_at(to, at).map_err(|cause| self.fault(cause))?,
        }
        Ok(read)
    }

    /// A whole tensor of weights, which must be finite.
    pub fn read_weights(&self, name: &str, dimensions: &[usize]) -> Result<Vec<f32>> {
        let place = self.find(name, Dtype::F32, dimensions)?;
        let weights: Vec<f32> = self.read(place, 0..dimensions.iter().product())?;
        let finite = weights.iter().all(|weight| weight.is_finite()).then_some(weights);
        finite.ok_or_else(|| self.fault(format!("{name} holds NaN or infinity")))
    }

    /// A dense table of this size, whose weights are `tensors` in their order.
    pub fn read_dense(&self, tensors: &[Tensor], size: [usize; 2]) -> Result<Vec<f32>> {
        let mut all = Vec::new();
        for tensor in tensors {
            all.extend(self.read_weights(&tensor.name, &tensor.dimensions)?);
        }
        all.resize(size.iter().product(), 0.0);
        Ok(all)
    }

    /// For a file whose values are all of one type.
    pub fn read_all<T: Pod>(&self) -> Result<Vec<T>> {
        self.read(Place(self.values_start), 0..self.metadata.data_len() / size_of::<T>())
    }

    pub fn fault(&self, problem: impl std::fmt::Display) -> Failure {
        Failure::reading(&self.path, problem)
    }
}
