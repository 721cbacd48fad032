//! The recommender `pooled`. It has no user rows: a user is the mean of their items' rows, with more
//! weight on the latest ones, as far as the data shows that they matter.
#![doc(hidden)]

mod chunks;
mod doctor;
mod first_weights;
mod job;
mod network;
mod sample;
mod saved;
mod scorer;
mod settings;
#[cfg(test)]
mod tests;
mod workload;

use std::path::Path;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_core::metrics::MetricSet;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Defaults, FamilySchema, Settings};
use sparsemill_cuda::{CheckedGpu, Gpu, GpuRequest};
use sparsemill_datasets::{Dataset, Observer};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Family, GpuCheck, Recommender, SearchSpace, Workload};
use sparsemill_ranking::saved::{FILES, SavedRecommender, data_of};

use crate::job::Job;
use crate::network::ITEMS;
use crate::scorer::PooledScorer;
use crate::settings::{FULL_BATCH, PooledSettings, SCHEMA, SEARCH, WARM_START};

/// A small file gets smaller batches, so that an epoch has about this many steps or more.
const MIN_STEPS: usize = 32;
const MIN_BATCH: u32 = 16;

pub struct Pooled;

impl Family for Pooled {
    fn schema(&self) -> FamilySchema {
        SCHEMA
    }

    fn metrics(&self) -> &'static MetricSet {
        &sparsemill_ranking::METRICS
    }

    fn search_spaces(&self) -> &'static [SearchSpace] {
        &SEARCH
    }

    fn warm_start_defaults(&self) -> Defaults {
        WARM_START
    }

    fn model_files(&self) -> &'static [&'static str] {
        &FILES
    }

    fn load(&self, settings: &mut Settings, observer: &dyn Observer) -> Result<Box<dyn Workload>> {
        let data = sparsemill_ranking::load(settings, observer)?;
        sparsemill_ranking::fit_batch_size(settings, &data, MIN_STEPS, MIN_BATCH..FULL_BATCH)?;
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
        let width = settings.section::<PooledSettings>()?.factors as usize;
        sparsemill_nn::cuda::check::at_start_up(settings, request, gpu, (ITEMS, width))
    }

    fn gpu_checks(&self) -> Vec<GpuCheck> {
        doctor::checks()
    }

    fn data_of(&self, model: &SavedModel) -> DataIdentity {
        data_of(model)
    }

    fn recommender(&self, model: &SavedModel, _: usize) -> Result<Box<dyn Recommender>> {
        let (saved, settings) =
            (SavedRecommender::new(model)?, model.settings(&[SCHEMA])?.resolve()?);
        let settings: PooledSettings = settings.section()?;
        let tables = saved::read_tables(&saved, &settings)?;
        sparsemill_ranking::recommender(
            saved,
            PooledScorer::new(tables, settings.factors as usize, settings.temperature),
        )
    }
}
