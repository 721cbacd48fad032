//! Neural collaborative filtering (He et al., 2017): `neumf`, `gmf`, `mlp` and `mf`.
#![doc(hidden)]

pub mod batch;
pub mod cpu;
mod doctor;
pub mod gpu;
mod job;
mod metrics;
mod model;
pub mod pipeline;
mod ranking;
mod recommender;
pub mod reference;
pub mod regularizers;
pub mod sample;
mod samples;
mod saved;
pub mod settings;
pub mod shape;
pub mod tables;
mod top;
mod warm_start;
mod workload;

use std::path::Path;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::metrics::MetricSet;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{ALL_NEGATIVES, FamilySchema, Settings};
use sparsemill_cuda::{CheckedGpu, Gpu, GpuRequest};
use sparsemill_datasets::{Dataset, DatasetLoader, Observer};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Family, GpuCheck, Recommender, Workload};

use crate::job::Job;
use crate::recommender::NcfRecommender;
use crate::saved::NcfModel;

pub struct Ncf;

impl Family for Ncf {
    fn schema(&self) -> FamilySchema {
        settings::SCHEMA
    }

    fn metrics(&self) -> &'static MetricSet {
        &metrics::METRICS
    }

    fn model_files(&self) -> &'static [&'static str] {
        &saved::FILES
    }

    fn load(&self, settings: &mut Settings, observer: &dyn Observer) -> Result<Box<dyn Workload>> {
        let data = DatasetLoader::from_env().open(&settings.data, observer)?;
        settings.adopt_given_negatives(data.given_negative_count())?;
        let drawn = settings.eval.negatives;
        if let Some(given) = data.given_negative_count().filter(|&given| given != drawn) {
            let drawn = if drawn == ALL_NEGATIVES { "all".into() } else { drawn.to_string() };
            observer.note(&format!(
                "eval.negatives is {drawn}, so the split's own lists of {given} are not used"
            ));
        }
        Ok(Box::new(Job::new(settings, data)?))
    }

    fn load_snapshot(&self, settings: &Settings, path: &Path) -> Result<Box<dyn Workload>> {
        Ok(Box::new(Job::new(settings, Dataset::open_snapshot(path)?)?))
    }

    fn check_gpu(
        &self,
        settings: &Settings,
        request: &GpuRequest,
        gpu: &Rc<Gpu>,
    ) -> Result<CheckedGpu> {
        gpu::check::at_start_up(settings, request, gpu)
    }

    fn gpu_checks(&self) -> Vec<GpuCheck> {
        doctor::checks()
    }

    fn data_of(&self, model: &SavedModel) -> DataIdentity {
        NcfModel(model).data()
    }

    fn recommender(&self, model: &SavedModel, threads: usize) -> Result<Box<dyn Recommender>> {
        Ok(Box::new(NcfRecommender::open(NcfModel(model), threads)?))
    }
}
