//! A graph model's folder.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::graphs::{Graph, MappedRows, ScratchRows};
use sparsemill_family::folder::{
    self, DESCRIPTION_FILE, Ids, SavedModel, TensorFile, WEIGHTS_FILE, write_whole,
};
use sparsemill_store::tensors::{Output, ReadRows, Tensor, write_tensors};

use crate::first_weights::open_earlier;
use crate::job::Job;
use crate::network::{NODES, Sage};
use crate::scaling::Scaling;
use crate::settings::{NODE_TENSOR, SCHEMA};

const CLASSES_FILE: &str = "classes.json";
const TRAINED_FILE: &str = "trained.json";
const NODES_FILE: &str = "nodes.json";
pub const FILES: [&str; 5] =
    [DESCRIPTION_FILE, WEIGHTS_FILE, CLASSES_FILE, TRAINED_FILE, NODES_FILE];
/// How many learned rows are copied at once.
const RUN_ROWS: usize = 1 << 12;

/// The family's own fields of `model.json`.
#[derive(Serialize, Deserialize)]
pub struct Description {
    pub synthetic_data: bool,
    pub data_size: String,
    /// The place in `classes.json` of the class that most training nodes had.
    pub majority_class: u32,
    pub split_fingerprint: String,
    pub source_fingerprint: String,
    pub features: Scaling,
}

pub fn source_fingerprint(graph: &Graph) -> String {
    format!("{:016x}", graph.fingerprint())
}

pub fn tensors(Job { data, network, .. }: &Job) -> Vec<Tensor> {
    let (nodes, width) = (data.graph.nodes(), network.input_width());
    let rows = network.learns_rows.then(|| Tensor {
        name: NODE_TENSOR.into(),
        dimensions: vec![nodes as usize, width],
        table: NODES,
        rows: Some(0..nodes),
        columns: 0..width,
    });
    network.tensors().into_iter().chain(rows).collect()
}

/// Writes the model folder of the run folder `run`.
pub fn write(run: &Path, job: &Job, epoch: u32, weights: &mut dyn ReadRows) -> Result<()> {
    let (Job { settings, data, .. }, graph) = (job, &job.data.graph);
    let DataIdentity { fingerprint, size, .. } = data.identity();
    let description = Description {
        synthetic_data: graph.summary().synthetic,
        data_size: size,
        majority_class: data.majority(),
        split_fingerprint: fingerprint,
        source_fingerprint: source_fingerprint(graph),
        features: job.scaling.clone(),
    };
    let earlier = open_earlier(settings)?.map(|earlier| earlier.trained()).transpose()?;
    let trained = data.splits.training.iter().map(|&node| graph.id(node));
    let trained = BTreeSet::from_iter(trained.chain(earlier.iter().flat_map(Ids::iter)));
    write_whole(run, &FILES, |folder| {
        let create = |name: &str| Output::create(folder.join(name));
        write_tensors(folder.join(WEIGHTS_FILE), &tensors(job), weights)?;
        create(CLASSES_FILE)?.json(&data.classes)?;
        create(TRAINED_FILE)?.json(&trained)?;
        if job.network.learns_rows {
            create(NODES_FILE)?
                .json(&Vec::from_iter((0..graph.nodes()).map(|node| graph.id(node))))?;
        }
        create(DESCRIPTION_FILE)?.json(&folder::describe(settings, epoch, json!(description))?)
    })
}

pub struct Saved {
    pub description: Description,
    pub settings: Settings,
    pub classes: Ids,
    pub network: Sage,
    pub weights: TensorFile,
    model: SavedModel,
}

impl Saved {
    /// `folder` is a model folder or a run folder.
    pub fn open(folder: &Path) -> Result<Self> {
        let model = SavedModel::open(folder, &FILES)?;
        let fault = |problem: String| model.files.fault(DESCRIPTION_FILE, problem);
        if model.description.get("model").is_none_or(|section| section["kind"] != SCHEMA.kinds[0]) {
            return Err(fault("it is not a graph model's".into()));
        }
        let description = Description::deserialize(json!(model.description));
        let description = description.map_err(|cause| fault(cause.to_string()))?;
        let classes = Ids::read(&model.files, CLASSES_FILE)?;
        if !description.features.is_sound()
            || description.majority_class as usize >= classes.count()
        {
            return Err(fault(
                "its features or its majority_class are not those of a model".into(),
            ));
        }
        let settings = model.settings(&[SCHEMA])?.resolve()?;
        let network =
            Sage::new(&settings.section()?, description.features.names.len(), classes.count())?;
        let weights = TensorFile::open(&model.files, WEIGHTS_FILE)?;
        Ok(Self { description, settings, classes, network, weights, model })
    }

    pub fn dense(&self) -> Result<Vec<f32>> {
        self.weights.read_dense(&self.network.tensors(), self.network.dense_size())
    }

    /// The ids of the nodes whose labels it, or a model that it started from, was trained on.
    pub fn trained(&self) -> Result<Ids> {
        Ids::read(&self.model.files, TRAINED_FILE)
    }

    /// The ids of the nodes that have learned rows, and those rows.
    pub fn rows(&self) -> Result<(Ids, Vec<f32>)> {
        let ids = Ids::read(&self.model.files, NODES_FILE)?;
        let rows =
            self.weights.read_weights(NODE_TENSOR, &[ids.count(), self.network.input_width()])?;
        Ok((ids, rows))
    }

    /// The learned rows in the graph's order, and how many nodes have none and so get zeros.
    pub fn rows_for(&self, graph: &Graph) -> Result<(MappedRows, u32)> {
        let ((ids, rows), width) = (self.rows()?, self.network.input_width());
        let (mut file, mut unknown, mut run) = (ScratchRows::new(width)?, 0, Vec::new());
        for node in 0..graph.nodes() {
            let row = ids.row_of(graph.id(node)).map(|row| &rows[row * width..][..width]);
            unknown += u32::from(row.is_none());
            run.extend(row.unwrap_or_default());
            run.resize(run.len() + if row.is_none() { width } else { 0 }, 0.0);
            if run.len() == RUN_ROWS * width || node + 1 == graph.nodes() {
                file.append(&std::mem::take(&mut run))?;
            }
        }
        Ok((file.finish()?, unknown))
    }

    /// Features go by their order, so where both have names, those must agree.
    pub fn check_features(&self, graph: &Graph) -> Result<()> {
        let (ours, theirs) = (&self.description.features.names, graph.feature_columns());
        let differs = |(our, their): &(&String, &String)| {
            !our.is_empty() && !their.is_empty() && !our.eq_ignore_ascii_case(their)
        };
        let problem = match ours.iter().zip(theirs.iter().map(|column| &column.name)).find(differs)
        {
            _ if ours.len() != theirs.len() => {
                format!("{} features, but the model has {}", theirs.len(), ours.len())
            }
            Some((our, their)) => format!("the feature {their:?} where the model has {our:?}"),
            None => return Ok(()),
        };
        Err(Failure::input(format!(
            "{} has {problem}; give it the same features in the same order, and if it has no label, set \
             data.columns.label to none",
            graph.summary().source
        )))
    }
}
