//! Writes a file piece by piece, so that no table has to be in memory whole.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use bytemuck::Pod;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;
use sparsemill_core::{Failure, Result};

pub struct Output {
    path: PathBuf,
    file: BufWriter<File>,
}

impl Output {
    pub fn create(path: PathBuf) -> Result<Self> {
        let file = File::create(&path).map_err(|cause| Failure::writing(&path, cause))?;
        Ok(Self { path, file: BufWriter::with_capacity(1 << 20, file) })
    }

    pub fn json(mut self, value: &impl Serialize) -> Result<()> {
        serde_json::to_writer_pretty(&mut self.file, value).map_err(|cause| self.failure(cause))?;
        self.write(b"\n")?;
        self.finish()
    }

    /// Starts a safetensors file. The tensors' values must follow in this order.
    pub fn tensor_header<'a>(
        &mut self,
        tensors: impl Iterator<Item = (&'a str, Dtype, Vec<usize>)>,
    ) -> Result<()> {
        let mut end = 0;
        let describe = |(name, dtype, shape): (&str, Dtype, Vec<usize>)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name.to_owned(), TensorInfo { dtype, shape, data_offsets: (start, end) })
        };
        let metadata = Metadata::new(None, tensors.map(describe).collect());
        let metadata = metadata.map_err(|cause| self.failure(cause))?;
        let mut header = serde_json::to_vec(&metadata).map_err(|cause| self.failure(cause))?;
        header.resize(header.len().next_multiple_of(8), b' ');
        self.write(&[header.len() as u64])?;
        self.write(&header)
    }

    pub fn write<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.file.write_all(bytemuck::cast_slice(values)).map_err(|cause| self.failure(cause))
    }

    /// Writes a part of the tensor `name`, and refuses weights that are not finite.
    pub fn write_weights(&mut self, name: &str, weights: &[f32]) -> Result<()> {
        match weights.iter().fold(true, |all, weight| all & weight.is_finite()) {
            true => self.write(weights),
            false => Err(Failure::diverged(format_args!("{name} holds NaN or infinity"))),
        }
    }

    pub fn finish(mut self) -> Result<()> {
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_all());
        synced.map_err(|cause| self.failure(cause))
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::writing(&self.path, cause)
    }
}
