//! Chooses the kernels for one model and card, and puts their source together.

use std::fmt;

use sparsemill_cuda::driver::Card;
use sparsemill_cuda::{constants, device_files, preamble};

use super::arguments::{self, MAX_GRADIENT};
use super::kernels::{FusedKernels, StepKernels, WideKernels};
use super::tiling::{Tiling, start_if_any};
use super::wide::chunk_groups;
use crate::shape::{DENSE, DENSE_ROW_WIDTH, ITEMS, Shape, USERS};

/// Samples in a tile, most efficient first.
const TILES: [usize; 3] = [128, 64, 32];
/// What the driver takes of a multiprocessor's shared memory for each block.
const RESERVED_SHARED_BYTES: usize = 1024;

/// How a model's forward and backward pass is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tower {
    /// In one kernel, `tile` samples to a block at a time.
    Fused { tile: usize },
    /// By cuBLAS, `chunk_groups` groups at a time.
    Wide { chunk_groups: usize },
}

/// Everything that a model's kernels are compiled for.
#[derive(Clone, Debug)]
pub struct KernelConfig {
    pub shape: Shape,
    pub group_len: usize,
    pub tower: Tower,
}

impl KernelConfig {
    /// Fused if a tile fits in shared memory. Large tiles are for batches that fill the card with
    /// them, and only if two blocks then fit, so that one computes while the other waits for rows.
    pub fn new(shape: &Shape, group_len: usize, batch_groups: usize, card: &Card) -> Self {
        let bytes = |tile| Tiling::new(shape, group_len, tile).bytes();
        let useful = |&tile: &usize| {
            tile == TILES[2] || batch_groups * group_len >= tile * card.multiprocessors
        };
        let fitting = |limit| TILES.into_iter().filter(useful).find(|&tile| bytes(tile) <= limit);
        let two_fit = fitting((card.shared_bytes / 2).saturating_sub(RESERVED_SHARED_BYTES));
        match two_fit.or_else(|| fitting(card.shared_bytes)) {
            Some(tile) => Self { shape: shape.clone(), group_len, tower: Tower::Fused { tile } },
            None => Self::wide(shape, group_len, batch_groups),
        }
    }

    pub fn wide(shape: &Shape, group_len: usize, batch_groups: usize) -> Self {
        let chunk_groups = chunk_groups(shape, group_len, batch_groups);
        Self { shape: shape.clone(), group_len, tower: Tower::Wide { chunk_groups } }
    }

    pub fn source(&self) -> String {
        let (declarations, files) = match self.tower {
            Tower::Fused { tile } => (
                FusedKernels::declarations()
                    + Tiling::new(&self.shape, self.group_len, tile).source(),
                device_files!("tiles.cuh", "fused_tower.cuh", "fused.cu"),
            ),
            Tower::Wide { .. } => (WideKernels::declarations(), device_files!("wide.cu")),
        };
        let shared = device_files!("sums.cuh", "model.cuh", "batch.cu", "update.cu");
        preamble()
            + &arguments::declarations()
            + &self.constants()
            + &StepKernels::declarations()
            + &declarations
            + shared
            + files
    }

    fn constants(&self) -> String {
        let shape = &self.shape;
        let sizes = [
            ("USERS", USERS),
            ("ITEMS", ITEMS),
            ("DENSE", DENSE),
            ("DENSE_ROW_WIDTH", DENSE_ROW_WIDTH),
            ("MAX_GRADIENT", MAX_GRADIENT),
            ("FACTORS", shape.factors),
            ("HALF", shape.tower_columns),
            ("ROW_WIDTH", shape.row_width()),
            ("LAYERS", shape.layers.len()),
            ("HEAD_INPUTS", shape.head.inputs),
            ("DENSE_LEN", shape.dense_len()),
            ("DENSE_ROWS", shape.dense_rows()),
            ("GROUP_LEN", self.group_len),
        ];
        let head = [("HEAD_WEIGHTS_AT", &shape.head.weights), ("HEAD_BIAS_AT", &shape.head.bias)];
        constants(sizes) + &constants(head.map(|(name, range)| (name, start_if_any(range))))
    }
}

impl fmt::Display for KernelConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tower {
            Tower::Fused { tile } => write!(f, "one fused kernel, tiles of {tile}"),
            Tower::Wide { .. } if self.shape.layers.is_empty() => f.write_str("unfused kernels"),
            Tower::Wide { .. } => f.write_str("cuBLAS with TF32"),
        }
    }
}
