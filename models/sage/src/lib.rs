//! The graph model `sage`: GraphSAGE, which predicts a node's class from its own features and those
//! of a sample of its neighbours. In a cluster the servers hold the graph, and do the sampling.
#![doc(hidden)]

mod batch;
mod check;
mod data;
mod evaluation;
mod first_weights;
mod hop;
mod inference;
mod job;
mod metrics;
mod network;
mod sample;
mod saved;
mod scaling;
mod settings;
mod source;
mod workload;

use std::path::Path;
use std::rc::Rc;

use indicatif::HumanCount;
use sparsemill_core::metrics::MetricSet;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Defaults, FamilySchema, Settings};
use sparsemill_core::{Notice, Result};
use sparsemill_cuda::{CheckedGpu, Gpu, GpuRequest};
use sparsemill_datasets::graphs::Graph;
use sparsemill_datasets::{DatasetLoader, Observer};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{
    Family, GpuCheck, GraphJob, Names, SearchSpace, TakeLabels, TakeVectors, Vectors, Workload,
};
use sparsemill_kernels::Team;

use crate::job::Job;
use crate::saved::{FILES, Saved};
use crate::settings::{SCHEMA, SEARCH};

/// A graph with few training nodes gets more epochs, so that the job has about this many steps.
const MIN_STEPS: u64 = 100;

pub struct Sage;

impl Family for Sage {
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
        let graph = DatasetLoader::from_env().open_graph(
            &settings.data,
            settings.graph_parts(),
            observer,
        )?;
        let mut job = Job::new(settings, graph)?;
        let steps = (job.data.splits.training.len() as u64).div_ceil(settings.global_batch_size());
        let epochs = MIN_STEPS.div_ceil(steps.max(1));
        if epochs > settings.train.epochs.into() {
            settings.adopt("train.epochs", epochs)?;
            job.settings = settings.clone();
        }
        Ok(Box::new(job))
    }

    fn load_snapshot(&self, settings: &Settings, path: &Path) -> Result<Box<dyn Workload>> {
        Ok(Box::new(Job::new(settings, Graph::open_snapshot(path, &settings.data)?)?))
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
        model.data_identity()
    }

    fn label_nodes(
        &self,
        model: &SavedModel,
        job: GraphJob,
        take: TakeLabels,
    ) -> Result<Vec<Notice>> {
        let (model, graph, mut team) = open_for_inference(model, job)?;
        let unknown =
            inference::classify((&model, &graph), (job.1, &mut team), |nodes, classes| {
                let label = |(node, &class): (u32, &u32)| {
                    [graph.id(node), model.classes.id(class as usize)]
                };
                take(&Vec::from_iter(nodes.zip(classes).map(label)))
            })?;
        Ok(Vec::from_iter(unknown_nodes(unknown)))
    }

    /// A node's vector is the output of the last hidden layer, or with none its logits.
    fn embed_nodes(
        &self,
        model: &SavedModel,
        job: GraphJob,
        take: TakeVectors,
    ) -> Result<Vec<Notice>> {
        let (model, graph, mut team) = open_for_inference(model, job)?;
        let layers = (model.network.layers.len() - 1).max(1);
        let unknown = inference::compute(
            (&model, &graph),
            (job.1, &mut team),
            layers,
            |nodes, values, width| {
                let names = Names::Ids(nodes.map(|node| graph.id(node)).collect());
                let values = &Vec::from_iter(values.iter().map(|&value| value as f32));
                take(Vectors { names, width, values, biases: None }).map(|()| true)
            },
        )?;
        Ok(Vec::from_iter(unknown_nodes(unknown)))
    }
}

fn open_for_inference(
    model: &SavedModel,
    (settings, _, observer): GraphJob,
) -> Result<(Saved, sparsemill_datasets::graphs::Graph, Team)> {
    let model = Saved::open(model.folder())?;
    let graph = DatasetLoader::from_env().open_graph(&settings.data, 1, observer)?;
    Ok((model, graph, Team::new(settings.train.threads_among(1))?))
}

fn unknown_nodes(count: u32) -> Option<Notice> {
    (count > 0).then(|| {
        Notice::Warning(format!(
            "the model has learned no row for {} of the nodes, so only their neighbours tell their labels",
            HumanCount(count.into())
        ))
    })
}
