//! What the training loop needs of a model and its data.

use std::ops::Range;
use std::path::Path;

use sparsemill_core::metrics::Counts;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::Settings;
use sparsemill_core::stream::{Reading, Segment};
use sparsemill_core::traffic::Traffic;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::{SimdLevel, Team};
use sparsemill_store::TableSpec;
use sparsemill_store::tensors::{ReadRows, Tensor};

use crate::parameters::RowSource;

/// One of a model's tables.
pub struct Table {
    pub spec: TableSpec,
    /// Its keys are the numbers below this. If they are open, it is an estimate of how many come.
    pub rows: u64,
    pub kind: TableKind,
    /// At most, how many of its keys one step uses. It may be more than `rows`.
    pub step_keys: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TableKind {
    /// Each key is used by only one worker, which may therefore hold its row.
    Owned,
    /// Any worker may use any key.
    Shared,
    /// Any worker may use any 64-bit key, which gets a row when it is first trained.
    Open,
    /// Dense weights, cut into rows. Every step uses them all.
    Dense,
}

/// One worker's part of the data.
pub struct Share {
    /// The groups of samples in an epoch.
    pub groups: u64,
    /// Its keys in each table of the kind [`TableKind::Owned`].
    pub owned_keys: Range<u32>,
}

/// Asked between the parts of an evaluation, which stops short if the answer is no.
pub type MayGoOn<'a> = &'a mut dyn FnMut() -> Result<bool>;

/// Takes a table, some of its keys, and their rows with their optimizer state.
pub type LoadOpenRows<'a> = &'a mut dyn FnMut(usize, &[u64], &[f32]) -> Result<()>;

/// A model with its settings and its data.
pub trait Model {
    fn settings(&self) -> &Settings;

    fn tables(&self) -> &[Table];

    /// The dense tables of which a step needs only one at a time. They are all of one size, and under
    /// `cluster.dense: sharded` each is gathered only while it is computed.
    fn blocks(&self) -> Range<usize> {
        0..0
    }

    fn data_identity(&self) -> DataIdentity;

    fn share(&self, rank: u32) -> Share;

    /// An estimate of what a worker needs for sampling, computing and evaluating, tables apart.
    fn host_bytes(&self, share: &Share, threads: usize) -> u64;

    /// The same on a GPU, without what the kernels need for a step.
    fn gpu_bytes(&self) -> usize;

    /// Calls `load` for each table whose first rows are not the ones that its spec gives.
    fn first_rows(&self, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()>;

    /// Calls `load` with runs of keys and their whole rows, for each open table that does not start
    /// empty. Between them, the workers load each row once.
    fn first_open_rows(&self, _rank: u32, _load: LoadOpenRows) -> Result<()> {
        Ok(())
    }

    /// Evaluates a worker's share on the CPU. Returns `None` if it was stopped short.
    fn evaluate(
        &self,
        assignment: Assignment,
        weights: &mut dyn ReadRows,
        team: &mut Team,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>>;

    /// The weights by name, with only these rows of the tables whose keys are owned.
    fn tensors(&self, owned_keys: Range<u32>) -> Vec<Tensor>;

    /// Writes the model folder of the run folder `run`, with the weights of `epoch`.
    fn save(
        &self,
        run: &Path,
        epoch: u32,
        weights: &mut dyn ReadRows,
        team: &mut Team,
    ) -> Result<()>;
}

/// Everything that a worker needs to know.
#[derive(Clone, Copy)]
pub struct Assignment<'a> {
    pub model: &'a dyn Model,
    pub level: SimdLevel,
    pub rank: u32,
    /// How many workers share this machine's cores and memory.
    pub workers_here: usize,
}

/// Some groups of samples.
pub trait Batch: Clone + Default + Send + Sync {
    /// `u32`, unless a table has open keys.
    type Key: Copy + Default + Eq + From<u32> + Into<u64> + Send + Sync;

    fn samples(&self) -> u64;

    /// Each use of a key of a table that is not dense.
    fn keys(&self, table: usize) -> &[Self::Key];
}

/// Decides how far a worker samples ahead, and on which threads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SamplingCost {
    /// The training threads sample several small steps at once.
    Light,
    /// They sample one step at a time, since its batch is large in memory.
    Heavy,
    /// It waits for other processes, so threads of its own keep several batches in flight.
    Remote,
}

/// A worker's samples. Each epoch has an order of its groups, so a position in that order is all
/// that a checkpoint has to store.
pub trait Sampler: Sync {
    type Batch: Batch;

    /// In an epoch.
    fn samples(&self) -> u64;

    /// From now on its share is these positions of the whole job's order. It is called only if the
    /// job's task [has one order](sparsemill_core::settings::Task::has_one_order).
    fn set_share(&mut self, _positions: Vec<Range<u64>>) {}

    /// Under `data.follow`: from now on, the rows of `segment` are the job's order.
    fn read_segment(&mut self, _segment: &Segment) -> Result<Reading> {
        Err(Failure::run("this model cannot follow a folder"))
    }

    fn cost(&self) -> SamplingCost {
        SamplingCost::Light
    }

    /// What it has sent and received since it was last asked.
    fn take_traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// It is called again when an epoch goes on after a pause.
    fn begin_epoch(&mut self, epoch: u32, team: &mut Team);

    /// Sets `batch` to the groups at `positions`.
    fn fill(&self, positions: Range<u64>, batch: &mut Self::Batch);

    /// The samples of `batch` as the model sees them, for `debug.print` and `debug.dump`.
    fn debug_samples(
        &self,
        batch: &Self::Batch,
        weights: &mut dyn ReadRows,
    ) -> Result<DebugSamples>;
}

#[derive(Default)]
pub struct DebugSamples {
    /// Each sample's, in the order of the family's sample fields.
    pub fields: Vec<Vec<String>>,
    pub loss_sum: f64,
}
