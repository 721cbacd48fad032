//! Click models: `lr`, `fm`, `wdl`, `deepfm`, `dcn` and `dlrm`. Each predicts a row's label from its
//! features, whose rows are kept under 64-bit keys in one table.
#![doc(hidden)]

mod architecture;
mod batch;
mod check;
mod doctor;
mod evaluation;
mod first_weights;
mod job;
mod metrics;
mod network;
mod onnx;
mod predictor;
mod sample;
mod saved;
mod settings;
mod workload;

use std::path::Path;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::metrics::MetricSet;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Defaults, FamilySchema, Settings};
use sparsemill_cuda::{CheckedGpu, Gpu, GpuRequest};
use sparsemill_datasets::clicks::{ClickLog, Split};
use sparsemill_datasets::{DatasetLoader, Observer};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Data, Family, GpuCheck, Predictor, SearchSpace, Workload};

use crate::job::Job;
use crate::saved::{FILES, Saved};
use crate::settings::{SCHEMA, SEARCH};

/// A small table gets smaller batches, so that an epoch has about this many steps or more.
const MIN_STEPS: u64 = 64;
const MIN_BATCH: u32 = 16;
/// For a table too small to tell on validation when to stop.
const BLIND_EPOCHS: u32 = 10;

pub struct Click;

impl Family for Click {
    fn schema(&self) -> FamilySchema {
        SCHEMA
    }

    fn metrics(&self) -> &'static MetricSet {
        &metrics::METRICS
    }

    fn advice(&self) -> &'static str {
        "check with `sparsemill data inspect` that each column is taken for what it is"
    }

    fn search_spaces(&self) -> &'static [SearchSpace] {
        &SEARCH
    }

    fn warm_start_defaults(&self) -> Defaults {
        &[]
    }

    fn model_files(&self) -> &'static [&'static str] {
        &FILES
    }

    fn load(&self, settings: &mut Settings, observer: &dyn Observer) -> Result<Box<dyn Workload>> {
        let earlier = first_weights::open_earlier(settings)?;
        let schema = earlier.as_ref().map(|earlier| &earlier.description.features);
        if settings.data.follow {
            let log = DatasetLoader::from_env().open_followed(&settings.data, schema, observer)?;
            return Ok(Box::new(Job::new(settings, log)?));
        }
        let log = DatasetLoader::from_env().open_clicks(&settings.data, schema, observer)?;
        let fitting =
            (log.rows(Split::Training) / MIN_STEPS / u64::from(settings.workers())).max(1);
        if fitting < settings.train.batch_size.into() {
            settings.adopt("train.batch_size", MIN_BATCH.max(1 << fitting.ilog2()))?;
        }
        if settings.eval.patience.is_some() && !log.can_validate() {
            settings.adopt("train.epochs", BLIND_EPOCHS)?;
        }
        Ok(Box::new(Job::new(settings, log)?))
    }

    fn load_for(
        &self,
        model: &SavedModel,
        settings: &mut Settings,
        observer: &dyn Observer,
    ) -> Result<Box<dyn Workload>> {
        let schema = &Saved::open(model)?.description.features;
        let log = DatasetLoader::from_env().open_clicks(&settings.data, Some(schema), observer)?;
        Ok(Box::new(Job::new(settings, log)?))
    }

    fn load_snapshot(&self, settings: &Settings, path: &Path) -> Result<Box<dyn Workload>> {
        Ok(Box::new(Job::new(settings, ClickLog::open_snapshot(path)?)?))
    }

    fn check_gpu(
        &self,
        settings: &Settings,
        request: &GpuRequest,
        gpu: &Rc<Gpu>,
    ) -> Result<CheckedGpu> {
        doctor::at_start_up(settings, request, gpu)
    }

    fn gpu_checks(&self) -> Vec<GpuCheck> {
        doctor::checks()
    }

    fn data_of(&self, model: &SavedModel) -> DataIdentity {
        model.data_identity()
    }

    fn predictor(&self, model: &SavedModel) -> Result<Box<dyn Predictor>> {
        Ok(Box::new(predictor::LoadedModel::new(Saved::open(model)?)?))
    }

    fn onnx(&self, model: &SavedModel) -> Result<sparsemill_family::onnx::Graph> {
        onnx::graph(&Saved::open(model)?)
    }
}
