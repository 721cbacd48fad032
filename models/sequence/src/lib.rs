//! The sequence model `sasrec`, which predicts a user's next item by self-attention over the latest ones.
#![doc(hidden)]

mod block;
mod check;
mod encoder;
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
use sparsemill_core::settings::{DataLayout, Defaults, FamilySchema, Order, Settings};
use sparsemill_cuda::{CheckedGpu, Gpu, GpuRequest};
use sparsemill_datasets::{Dataset, DatasetLoader, Observer};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Family, GpuCheck, Recommender, SearchSpace, Workload};
use sparsemill_kernels::SimdLevel;
use sparsemill_ranking::saved::{FILES, SavedRecommender, data_of};

use crate::job::Job;
use crate::saved::SavedWeights;
use crate::settings::{FULL_BATCH, SCHEMA, SEARCH, WARM_START};

/// A small file gets smaller batches, so that an epoch has about this many steps or more.
const MIN_STEPS: usize = 32;
const MIN_BATCH: u32 = 128;

pub struct Sequence;

/// Whether the data is a table with no time column, and the job leaves its order to the defaults.
fn lacks_times(settings: &Settings, data: &Dataset) -> bool {
    let (table, read_as) = (&settings.data.table, data.summary().read_as.as_ref());
    (table.order, table.layout) == (Order::Auto, DataLayout::Rows)
        && read_as.is_some_and(|read_as| !read_as.columns.iter().any(|role| role == "time"))
}

impl Family for Sequence {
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

    /// Only reading a table shows whether it has times. One with none is read again, in the rows' order.
    fn load(&self, settings: &mut Settings, observer: &dyn Observer) -> Result<Box<dyn Workload>> {
        let (mut source, order) = (settings.data.clone(), settings.data.table.order);
        source.adds_to_history = !settings.train.init_from.is_empty();
        if order == Order::Auto
            && lacks_times(settings, &DatasetLoader::from_env().open(&source, observer)?)
        {
            settings.data.table.order = Order::Rows;
        }
        let data = sparsemill_ranking::load(settings, observer)?;
        settings.data.table.order = order;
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
        check::at_start_up(settings, request, gpu)
    }

    fn gpu_checks(&self) -> Vec<GpuCheck> {
        check::gpu_checks()
    }

    fn data_of(&self, model: &SavedModel) -> DataIdentity {
        data_of(model)
    }

    fn recommender(&self, model: &SavedModel, _: usize) -> Result<Box<dyn Recommender>> {
        let (saved, keys) =
            (SavedRecommender::new(model)?, model.settings(&[SCHEMA])?.resolve()?.section()?);
        let scorer = SavedWeights::open(&saved, &keys)?.scorer(None, SimdLevel::from_env()?)?;
        sparsemill_ranking::recommender(saved, scorer)
    }
}
