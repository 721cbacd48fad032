//! What a family of models gives the rest of the program, and the model folder that all of them
//! write. A family is one crate beside this one, and one line in `src/families.rs`.
#![doc(hidden)]

mod answers;
mod data;
pub mod folder;
mod gpu_check;
pub mod onnx;

use std::path::Path;
use std::rc::Rc;

use sparsemill_core::metrics::{MetricSet, Metrics};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{DataSettings, Defaults, FamilySchema, Settings, Source};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_cuda::{CheckedGpu, Gpu, GpuRequest};
use sparsemill_datasets::{Dataset, Observer, is_given_split};
use sparsemill_kernels::SimdLevel;
use sparsemill_worker::{Engine, Model, Worker};

pub use crate::answers::{
    Catalogue, GraphJob, Names, Predictor, Query, Ranked, Recommender, Side, Subject, TakeLabels,
    TakeVectors, Vectors,
};
pub use crate::data::Data;
use crate::folder::SavedModel;
pub use crate::gpu_check::{GpuCheck, SendFinding};

pub trait Family: Sync {
    /// Its kinds, and its `model` section of the settings.
    fn schema(&self) -> FamilySchema;

    fn metrics(&self) -> &'static MetricSet;

    /// What to try when one of its models does no better than the baseline.
    fn advice(&self) -> &'static str {
        "`sparsemill tune` searches for a better model and settings"
    }

    /// What `tune` tries for each of its kinds.
    fn search_spaces(&self) -> &'static [SearchSpace] {
        &[]
    }

    /// The defaults of a job that starts from one of its saved models, on one's own table. They take
    /// the place of that model's settings.
    fn warm_start_defaults(&self) -> Defaults {
        &[("train.epochs", "3")]
    }

    /// The names of all that it may write in a model folder.
    fn model_files(&self) -> &'static [&'static str];

    /// Reads a job's data, and lets it set the defaults that depend on it.
    fn load(&self, settings: &mut Settings, observer: &dyn Observer) -> Result<Box<dyn Workload>>;

    /// Reads data on which a saved model is to be evaluated.
    fn load_for(
        &self,
        _: &SavedModel,
        settings: &mut Settings,
        observer: &dyn Observer,
    ) -> Result<Box<dyn Workload>> {
        self.load(settings, observer)
    }

    /// Opens what [`Data::save_snapshot`] has written.
    fn load_snapshot(&self, settings: &Settings, path: &Path) -> Result<Box<dyn Workload>>;

    /// Loads the job's kernels on `gpu`, if the request fits there, and checks them against the CPU.
    fn check_gpu(&self, settings: &Settings, _: &GpuRequest, _: &Rc<Gpu>) -> Result<CheckedGpu> {
        Err(Failure::input(format!("model.kind {} has no kernels for a GPU", settings.model.kind)))
    }

    /// For `doctor --gpu`.
    fn gpu_checks(&self) -> Vec<GpuCheck> {
        Vec::new()
    }

    /// The data that one of its saved models was trained on.
    fn data_of(&self, model: &SavedModel) -> DataIdentity;

    /// For use by `threads` threads.
    fn recommender(&self, model: &SavedModel, _threads: usize) -> Result<Box<dyn Recommender>> {
        let folder = model.folder().display();
        Err(Failure::input(format!("{folder} is no recommender; use `sparsemill predict`")))
    }

    fn predictor(&self, model: &SavedModel) -> Result<Box<dyn Predictor>> {
        let folder = model.folder().display();
        Err(Failure::input(format!("{folder} is a recommender; use `sparsemill recommend`")))
    }

    /// Gives `take` each node of a graph with its class, in order, for as long as it says yes.
    fn label_nodes(
        &self,
        model: &SavedModel,
        _: GraphJob,
        _take: TakeLabels,
    ) -> Result<Vec<Notice>> {
        Err(Failure::input(format!("{} is no graph model", model.folder().display())))
    }

    /// The same for the nodes' vectors.
    fn embed_nodes(
        &self,
        model: &SavedModel,
        _: GraphJob,
        _take: TakeVectors,
    ) -> Result<Vec<Notice>> {
        Err(Failure::input(format!("{} is no graph model", model.folder().display())))
    }

    fn onnx(&self, model: &SavedModel) -> Result<onnx::Graph> {
        Err(Failure::input(format!(
            "{} has no form in ONNX, which is for NCF's kinds and the click models; use --format parquet for its vectors",
            model.folder().display()
        )))
    }
}

/// Whether the data is anything but a benchmark, which keeps its published protocol.
pub fn is_own_table(data: &DataSettings) -> bool {
    matches!(&data.source, Source::Path(path) if !is_given_split(path))
}

/// The settings that `tune` tries for one kind. Every list is in order of promise, and a value is
/// JSON or a bare word.
pub struct SearchSpace {
    pub kind: &'static str,
    /// These are tried first, each on top of the kind's best trial so far. A kind with none is
    /// searched only if it is the job's own.
    pub candidates: &'static [Defaults],
    /// Then one key at a time takes these. `train.epochs` counts only under a `train.schedule`.
    pub values: SearchValues,
    /// Whether it is of use only where the data has an order.
    pub needs_order: bool,
    /// It is tried beside other kinds only if the budget is that of this many of the first trial's epochs.
    pub min_budget_epochs: f64,
}

impl SearchSpace {
    /// For any data and budget.
    pub const fn new(
        kind: &'static str,
        candidates: &'static [Defaults],
        values: SearchValues,
    ) -> Self {
        Self { kind, candidates, values, needs_order: false, min_budget_epochs: 0.0 }
    }
}

/// Dotted keys, each with the values that it may take.
pub type SearchValues = &'static [(&'static str, &'static [&'static str])];

/// One of a family's models with its data, ready to be trained or evaluated.
pub trait Workload: Model {
    fn data(&self) -> &dyn Data;

    /// Another job of the same family, for a recommender.
    fn with_data(&self, settings: &Settings, _: Dataset) -> Result<Box<dyn Workload>> {
        Err(Failure::run(format!("model.kind {} takes no interactions", settings.model.kind)))
    }

    /// Refuses a job that cannot be trained, and otherwise returns what is worth knowing about it.
    /// A job that `resumes` from a checkpoint does not use its first weights.
    fn check(&self, resumes: bool) -> Result<Vec<Notice>>;

    /// Gives [`Worker::run`] the sampler and the kernels for this engine.
    fn train(&self, worker: Worker, engine: Engine) -> Result<()>;

    /// Scores a saved model: on its test split if this is its own data, and otherwise on the rows
    /// that it has not seen.
    fn evaluate_saved(&self, model: &SavedModel, host: &dyn Host) -> Result<Metrics>;
}

/// What the program does for a family while it evaluates a saved model.
pub trait Host {
    fn level(&self) -> SimdLevel;

    fn show(&self, notice: &Notice);

    /// Says something that the figures should not be read without.
    fn qualify(&self, remark: &str) -> Result<()>;

    fn choose_device(&self, request: &GpuRequest, threads: usize) -> Result<Engine>;
}
