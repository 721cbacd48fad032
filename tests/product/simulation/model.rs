//! A model whose weights are whole numbers, so that a job's result is known exactly. Each sample adds 1
//! to a row of its own and to its worker's row. It also adds to one common row, and under `bsp` what it
//! adds there depends on what it has read.

use std::cell::RefCell;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Consistency, Settings};
use sparsemill_kernels::{Floats, Rows, Team};
use sparsemill_store::TableSpec;
use sparsemill_store::tensors::{ReadRows, Tensor};
use sparsemill_worker::{
    Assignment, DebugSamples, MayGoOn, Model, RowSource, Share, Slice, Table, TableKind,
    ThreadKernels, TrainStep,
};

use super::{EPOCHS, STEPS_PER_EPOCH};

pub const SAMPLES: &str = "samples";
/// The common row starts at this, so that a server that has lost its first weights shows.
pub const FIRST_COMMON: f32 = 1000.0;

/// The tables of the samples, of the workers, and of the common row.
pub type Weights = [Vec<f32>; 3];

pub struct Counter {
    settings: Rc<Settings>,
    tables: [Table; 3],
    saved: Rc<RefCell<Option<Weights>>>,
}

pub fn sample_count(settings: &Settings) -> u64 {
    u64::from(EPOCHS * settings.workers()) * STEPS_PER_EPOCH
}

fn reads_exactly(settings: &Settings) -> bool {
    settings
        .cluster
        .as_ref()
        .is_some_and(|it| it.consistency == Consistency::Bsp && it.cache.is_none())
}

fn gain(sample: u32, read: Option<f32>) -> f32 {
    ((read.unwrap_or(0.0).round() as u32 + sample * sample) % 11 + 1) as f32
}

/// What a job that has lost nothing ends with.
pub fn expected(settings: &Settings) -> Weights {
    let (workers, steps) = (settings.workers(), EPOCHS * STEPS_PER_EPOCH as u32);
    let step = |row: f32, step: u32| {
        let read = reads_exactly(settings).then_some(row);
        row + (0..workers).map(|rank| gain(step * workers + rank, read)).sum::<f32>()
    };
    let common = (0..steps).fold(FIRST_COMMON, step);
    [vec![1.0; sample_count(settings) as usize], vec![steps as f32; workers as usize], vec![common]]
}

impl Counter {
    pub fn new(settings: Rc<Settings>, saved: Rc<RefCell<Option<Weights>>>) -> Self {
        let tables = [
            (SAMPLES, sample_count(&settings), TableKind::Shared),
            ("workers", settings.workers().into(), TableKind::Owned),
            ("common", 1, TableKind::Shared),
        ];
        let table = |(name, rows, kind)| Table {
            spec: TableSpec::plain(name, 1),
            rows,
            kind,
            step_keys: 1,
        };
        Self { settings, tables: tables.map(table), saved }
    }

    pub fn parts(&self, rank: u32) -> (Sampler, impl Fn() -> Kernels) {
        let reads = reads_exactly(&self.settings);
        (Sampler { rank, workers: self.settings.workers(), epoch: 0 }, move || Kernels {
            reads,
            scale: 0.0,
        })
    }
}

impl Model for Counter {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn tables(&self) -> &[Table] {
        &self.tables
    }

    fn data_identity(&self) -> DataIdentity {
        DataIdentity::default()
    }

    fn share(&self, rank: u32) -> Share {
        Share { groups: STEPS_PER_EPOCH, owned_keys: rank..rank + 1 }
    }

    fn host_bytes(&self, _: &Share, _: usize) -> u64 {
        0
    }

    fn gpu_bytes(&self) -> usize {
        0
    }

    fn first_rows(&self, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
        load(2, &|_, rows| {
            rows.fill(FIRST_COMMON);
            Ok(())
        })
    }

    fn evaluate(
        &self,
        _: Assignment,
        weights: &mut dyn ReadRows,
        _: &mut Team,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        weights.read(2, 0..1)?;
        Ok(may_go_on()?.then(Counts::default))
    }

    fn tensors(&self, _: Range<u32>) -> Vec<Tensor> {
        Vec::new()
    }

    fn save(&self, _: &Path, _: u32, weights: &mut dyn ReadRows, _: &mut Team) -> Result<()> {
        let mut read = |at: usize| {
            let rows = weights.read(at, 0..self.tables[at].rows as u32)?;
            Result::<Vec<f32>>::Ok(rows.into_iter().map(f32::round).collect())
        };
        self.saved.replace(Some([read(0)?, read(1)?, read(2)?]));
        Ok(())
    }
}

/// Its keys in each table.
#[derive(Clone, Default)]
pub struct Batch([Vec<u32>; 3]);

impl sparsemill_worker::Batch for Batch {
    type Key = u32;

    fn samples(&self) -> u64 {
        self.0[0].len() as u64
    }

    fn keys(&self, table: usize) -> &[u32] {
        &self.0[table]
    }
}

pub struct Sampler {
    rank: u32,
    workers: u32,
    epoch: u32,
}

impl sparsemill_worker::Sampler for Sampler {
    type Batch = Batch;

    fn samples(&self) -> u64 {
        STEPS_PER_EPOCH
    }

    fn begin_epoch(&mut self, epoch: u32, _: &mut Team) {
        self.epoch = epoch;
    }

    fn fill(&self, positions: Range<u64>, batch: &mut Batch) {
        let steps = positions.map(|at| (self.epoch - 1) * STEPS_PER_EPOCH as u32 + at as u32);
        let samples = Vec::from_iter(steps.map(|step| step * self.workers + self.rank));
        let count = samples.len();
        *batch = Batch([samples, vec![self.rank; count], vec![0; count]]);
    }

    fn debug_samples(&self, _: &Batch, _: &mut dyn ReadRows) -> Result<DebugSamples> {
        unreachable!()
    }
}

pub struct Kernels {
    reads: bool,
    /// What turns a gain into the gradient that brings it about.
    scale: f32,
}

impl ThreadKernels for Kernels {
    type Batch = Batch;

    fn begin_step(&mut self, step: &TrainStep, _: &Slice<Batch>, _: &[Rows]) {
        self.scale = -(step.applied.samples as f32);
    }

    fn compute(
        &mut self,
        slice: &Slice<Batch>,
        rows: &[Rows],
        gradients: &mut [Floats],
    ) -> Result<f64> {
        let read = self.reads.then(|| rows[2].weights(slice.keys[2].slots[0])[0]);
        for (gradients, gain) in
            gradients.iter_mut().zip([1.0, 1.0, gain(slice.batch.0[0][0], read)])
        {
            gradients[0] = self.scale * gain;
        }
        Ok(1.0)
    }
}
