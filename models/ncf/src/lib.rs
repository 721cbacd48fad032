//! Neural collaborative filtering (He et al., 2017): `neumf`, `gmf`, `mlp` and `mf`.
#![doc(hidden)]

pub mod batch;
mod contrastive;
pub mod cpu;
mod doctor;
pub mod gpu;
mod job;
mod model;
mod onnx;
pub mod pipeline;
pub mod reference;
pub mod regularizers;
pub mod sample;
mod samples;
mod saved;
mod scorer;
mod search;
pub mod settings;
pub mod shape;
pub mod tables;
mod warm_start;
mod workload;

use std::path::Path;
use std::rc::Rc;

use sparsemill_core::metrics::MetricSet;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{FamilySchema, Optimizer, Settings};
use sparsemill_core::{Failure, Result};
use sparsemill_cuda::{CheckedGpu, Gpu, GpuRequest};
use sparsemill_datasets::{Dataset, Observer};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Family, GpuCheck, Recommender, SearchSpace, Workload};
use sparsemill_ranking::saved::{FILES, SavedRecommender, data_of};

use crate::job::Job;
use crate::scorer::NcfScorer;
use crate::settings::{NcfSettings, SCHEMA};

pub struct Ncf;

impl Family for Ncf {
    fn schema(&self) -> FamilySchema {
        SCHEMA
    }

    fn metrics(&self) -> &'static MetricSet {
        &sparsemill_ranking::METRICS
    }

    fn advice(&self) -> &'static str {
        "try model.kind pooled, or let `sparsemill tune` search for a better model and settings"
    }

    fn search_spaces(&self) -> &'static [SearchSpace] {
        &search::SPACES
    }

    fn model_files(&self) -> &'static [&'static str] {
        &FILES
    }

    fn load(&self, settings: &mut Settings, observer: &dyn Observer) -> Result<Box<dyn Workload>> {
        let data = sparsemill_ranking::load(settings, observer)?;
        job::fit_to_small_table(settings, &data)?;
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
        let NcfSettings { shape, shares_negatives, .. } = NcfSettings::of(settings)?;
        let items = (shape::ITEMS, shape.row_width());
        match shares_negatives {
            true => sparsemill_nn::cuda::check::at_start_up(settings, request, gpu, items),
            false if matches!(settings.train.optimizer, Optimizer::RowwiseAdagrad { .. }) => {
                Err(Failure::input(
                    "NCF's GPU kernels have no rowwise_adagrad; set train.optimizer to adagrad",
                ))
            }
            false => gpu::check::at_start_up(settings, request, gpu),
        }
    }

    fn gpu_checks(&self) -> Vec<GpuCheck> {
        doctor::checks()
    }

    fn data_of(&self, model: &SavedModel) -> DataIdentity {
        data_of(model)
    }

    fn recommender(&self, model: &SavedModel, threads: usize) -> Result<Box<dyn Recommender>> {
        let (saved, shape, tables) = read_model(model, threads)?;
        sparsemill_ranking::recommender(saved, NcfScorer::new(&shape, tables))
    }

    fn onnx(&self, model: &SavedModel) -> Result<sparsemill_family::onnx::Graph> {
        read_model(model, 0).map(|(_, shape, tables)| onnx::graph(&shape, &tables))
    }
}

fn read_model(
    model: &SavedModel,
    threads: usize,
) -> Result<(SavedRecommender<'_>, shape::Shape, [Vec<f32>; shape::TABLES])> {
    let saved = SavedRecommender::new(model)?;
    let shape = NcfSettings::of(&model.settings(&[SCHEMA])?.resolve()?)?.shape;
    let tables = saved::read_tables(&saved, &shape, threads)?;
    saved.check_finite(&tables)?;
    Ok((saved, shape, tables))
}
