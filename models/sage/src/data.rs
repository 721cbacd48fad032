//! A graph with a job's split and classes.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::DataSettings;
use sparsemill_core::{Notice, Result};
use sparsemill_datasets::graphs::{Graph, NodeSplits};
use sparsemill_family::Data;

use crate::saved::Saved;

/// The class of a node whose label the model does not have. No prediction is right for it.
pub const NO_CLASS: u32 = u32::MAX;

pub struct LabelledGraph {
    pub graph: Graph,
    pub splits: NodeSplits,
    /// Only the training nodes add classes, so nothing about a held-out label reaches the model.
    pub classes: Vec<String>,
    class_of_label: Vec<u32>,
    /// The held-out nodes that are left out because an earlier model was trained on them.
    already_trained: usize,
}

impl LabelledGraph {
    /// The classes of the `earlier` model of a warm start come first.
    pub fn new(graph: Graph, settings: &DataSettings, earlier: Option<&Saved>) -> Result<Self> {
        let mut splits = NodeSplits::of(&graph, settings);
        let (mut classes, mut already_trained) = (Vec::new(), 0);
        if let Some(earlier) = earlier {
            let trained = earlier.trained()?;
            for held_out in [&mut splits.validation, &mut splits.test] {
                already_trained += held_out
                    .extract_if(.., |node| trained.row_of(graph.id(*node)).is_some())
                    .count();
            }
            classes.extend(earlier.classes.iter().map(String::from));
        }
        let mut is_trained = vec![false; graph.label_names().len()];
        splits
            .training
            .iter()
            .filter_map(|&node| graph.label(node))
            .for_each(|it| is_trained[it] = true);
        let is_new =
            |name: &str| earlier.is_none_or(|earlier| earlier.classes.row_of(name).is_none());
        let names = graph.label_names().iter().zip(is_trained);
        classes.extend(
            names.filter(|(name, is_trained)| *is_trained && is_new(name)).map(|it| it.0.clone()),
        );
        let class_of_label = classes_of_labels(&graph, classes.iter().map(String::as_str));
        Ok(Self { graph, splits, classes, class_of_label, already_trained })
    }

    pub fn class_of(&self, node: u32) -> u32 {
        self.graph.label(node).map_or(NO_CLASS, |label| self.class_of_label[label])
    }

    /// The class that most training nodes have.
    pub fn majority(&self) -> u32 {
        let mut counts = vec![0u32; self.classes.len()];
        self.splits.training.iter().for_each(|&node| counts[self.class_of(node) as usize] += 1);
        (0..counts.len()).rev().max_by_key(|&class| counts[class]).unwrap_or(0) as u32
    }

    pub fn identity(&self) -> DataIdentity {
        let NodeSplits { training, validation, test } = &self.splits;
        let mut hash = self
            .classes
            .iter()
            .fold(Stream::new(self.graph.fingerprint(), "split"), |hash, it| hash.fork_text(it));
        for nodes in [training, validation, test] {
            hash = nodes.iter().fold(hash.fork(u64::MAX), |hash, &node| hash.fork(node.into()));
        }
        let summary = self.graph.summary();
        DataIdentity {
            columns: None,
            fingerprint: format!("{:016x}", hash.state()),
            size: format!("{} nodes and {} edges", summary.nodes, summary.edges),
        }
    }
}

/// For each of the graph's labels, its place among `classes`.
pub fn classes_of_labels<'a>(graph: &Graph, classes: impl Iterator<Item = &'a str>) -> Vec<u32> {
    let places = HashMap::<_, _>::from_iter(classes.zip(0..));
    graph
        .label_names()
        .iter()
        .map(|name| places.get(&**name).copied().unwrap_or(NO_CLASS))
        .collect()
}

impl Data for LabelledGraph {
    fn describe(&self) -> Vec<Notice> {
        let mut notices = self.graph.summary().notices();
        notices.push(self.splits.describe(&self.graph));
        if self.already_trained > 0 {
            notices.push(Notice::Info(format!(
                "{} more are not measured, because the model of train.init_from was trained on them",
                self.already_trained
            )));
        }
        notices
    }

    fn to_json(&self) -> Value {
        let (mut all, NodeSplits { training, validation, test }) =
            (json!(self.graph.summary()), &self.splits);
        for (name, nodes) in
            [("training_nodes", training), ("validation_nodes", validation), ("test_nodes", test)]
        {
            all[name] = nodes.len().into();
        }
        all
    }

    fn source_files(&self) -> &[PathBuf] {
        self.graph.source_files()
    }

    fn memory_bytes(&self) -> u64 {
        self.graph.part_bytes().iter().sum()
    }

    fn save_snapshot(&self, path: &Path) -> io::Result<()> {
        self.graph.save_snapshot(path)
    }

    fn can_test(&self) -> bool {
        !self.splits.test.is_empty()
    }

    fn can_validate(&self) -> bool {
        !self.splits.validation.is_empty()
    }
}
