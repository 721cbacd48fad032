//! A job's settings, graph and tables.

use std::sync::OnceLock;

use sparsemill_core::settings::{Lifetime, Settings};
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::graphs::Graph;
use sparsemill_nn::dense_table;
use sparsemill_store::{RowInit, TableSpec};
use sparsemill_worker::{Table, TableKind};

use crate::data::LabelledGraph;
use crate::first_weights::open_earlier;
use crate::network::Sage;
use crate::scaling::Scaling;
use crate::settings::Keys;
use crate::source::GraphSource;

pub struct Job {
    pub settings: Settings,
    pub keys: Keys,
    pub data: LabelledGraph,
    pub scaling: Scaling,
    pub network: Sage,
    pub tables: Vec<Table>,
    /// It is set when training begins, so that nothing else has to read the edges.
    pub source: OnceLock<GraphSource>,
}

impl Job {
    pub fn new(settings: &Settings, graph: Graph) -> Result<Self> {
        let (keys, train, earlier) =
            (settings.section::<Keys>()?, &settings.train, open_earlier(settings)?);
        earlier.iter().try_for_each(|earlier| earlier.check_features(&graph))?;
        let data = LabelledGraph::new(graph, &settings.data, earlier.as_ref())?;
        let graph = &data.graph;
        let scaling = earlier
            .map_or_else(|| Scaling::of(graph.feature_columns()), |it| it.description.features);
        let network = Sage::new(&keys, graph.summary().features, data.classes.len().max(1))?;
        let mut tables = vec![dense_table("dense", network.dense_size(), train)];
        if network.learns_rows {
            let (width, std) = (network.input_width(), keys.init_std as f32);
            let init = RowInit { seed: train.seed, std, random_columns: width, first_column: 0 };
            let (optimizer, weight_decay) = (train.optimizer.for_rows(), train.embedding_l2);
            tables.push(Table {
                spec: TableSpec {
                    name: "node".into(),
                    width,
                    optimizer,
                    weight_decay,
                    init,
                    lifetime: Lifetime::FOREVER,
                },
                rows: graph.nodes().into(),
                kind: TableKind::Shared,
                step_keys: most_targets(graph, &keys.fanout, settings.groups_per_step())
                    [keys.fanout.len()],
            });
        }
        Ok(Self {
            settings: settings.clone(),
            keys,
            data,
            scaling,
            network,
            tables,
            source: OnceLock::new(),
        })
    }

    pub fn source(&self) -> Result<&GraphSource> {
        self.source.get().ok_or_else(|| Failure::run("the graph is read before training has begun"))
    }

    /// About the floats of the layers' inputs and outputs for a slice of `nodes`, and of the first
    /// input alone.
    pub fn slice_floats(&self, nodes: usize) -> [usize; 2] {
        let targets = most_targets(&self.data.graph, &self.keys.fanout, nodes);
        let layers = self.network.layers.iter().rev().zip(&targets);
        let all = layers.map(|(layer, targets)| targets * (layer.inputs + layer.outputs)).sum();
        [all, targets[targets.len() - 2] * self.network.layers[0].inputs]
    }
}

/// At most, the targets of each hop for a batch of `nodes`, and then the nodes that the last one reads.
fn most_targets(graph: &Graph, fanout: &[u32], nodes: usize) -> Vec<usize> {
    let mut counts = vec![nodes.min(graph.nodes() as usize)];
    for &fanout in fanout {
        counts.push((counts[counts.len() - 1] * (1 + fanout as usize)).min(graph.nodes() as usize));
    }
    counts
}
