//! What a graph holds, and how it was read and cut.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sparsemill_columns::listed;
use sparsemill_core::Notice;

use crate::summary::counted;

/// What each of a graph's files says of the whole.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Description {
    pub summary: GraphSummary,
    /// A checksum of the ids, edges, features, labels and splits.
    pub fingerprint: u64,
    /// The same, with each node's part.
    pub partition_fingerprint: u64,
    /// The labels of all nodes, in the order of their numbers.
    pub labels: Vec<String>,
    pub columns: Vec<FeatureColumn>,
    /// What each part takes on disk and in memory.
    pub part_bytes: Vec<u64>,
    pub source_files: Vec<PathBuf>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FeatureColumn {
    /// Empty with no header.
    pub name: String,
    pub mean: f64,
    pub deviation: f64,
    /// The largest absolute value.
    pub largest: f32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GraphSummary {
    pub source: String,
    pub synthetic: bool,
    pub credit: Option<String>,
    pub nodes: u32,
    /// Distinct pairs of two different nodes.
    pub edges: u64,
    pub features: usize,
    pub classes: usize,
    pub unlabelled_nodes: u32,
    pub isolated_nodes: u32,
    /// Rows that repeat an edge, in either direction.
    pub edges_merged: u64,
    pub self_loops: u64,
    /// Whether the files say which nodes are for training, validation and the test.
    pub has_split: bool,
    /// Which columns of the two tables were taken for what, as a sentence.
    pub read_as: Option<String>,
    /// Columns of the edges beyond the two ends.
    pub ignored_columns: Vec<String>,
    /// `None` for a graph in one piece.
    pub cut: Option<Cut>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub parts: usize,
    /// The share of the edges whose ends are in two parts.
    pub edges_cut: f64,
    /// The same if a hash of each node chose its part.
    pub edges_cut_by_hashing: f64,
    /// The largest part's share of the bytes.
    pub largest_part: f64,
}

impl GraphSummary {
    pub fn notices(&self) -> Vec<Notice> {
        let origin = match (&self.credit, self.synthetic) {
            (Some(credit), _) => format!(" ({credit})"),
            (None, true) => " (synthetic)".into(),
            (None, false) => String::new(),
        };
        let mut lines = vec![format!(
            "{}{origin}: {}, {}, {}; classes: {}",
            self.source,
            counted(self.nodes.into(), "node"),
            counted(self.edges, "edge"),
            counted(self.features as u64, "feature"),
            self.classes
        )];
        lines.extend(self.read_as.clone());
        if !self.ignored_columns.is_empty() {
            lines.push(format!(
                "Other columns of the edges are not used: {}",
                listed(&self.ignored_columns)
            ));
        }
        let oddities = [
            (self.edges_merged, "repeated edge", " merged"),
            (self.self_loops, "self loop", " left out"),
            (self.isolated_nodes.into(), "isolated node", ""),
            (self.unlabelled_nodes.into(), "unlabelled node", ""),
        ];
        let oddities = oddities.iter().filter(|(count, ..)| *count > 0);
        let oddities =
            Vec::from_iter(oddities.map(|(count, noun, end)| counted(*count, noun) + end));
        lines.extend((!oddities.is_empty()).then(|| oddities.join("; ")));
        lines.extend(self.cut.as_ref().map(Cut::describe));
        let warning =
            (self.edges == 0).then(|| Notice::warning("the graph has no edges; check their file"));
        lines.into_iter().map(Notice::Info).chain(warning).collect()
    }
}

impl Cut {
    pub fn describe(&self) -> String {
        format!(
            "{} parts, of which the largest has {:.1}% of the bytes; {:.1}% of the edges are cut, \
             against {:.1}% by hashing",
            self.parts,
            100.0 * self.largest_part,
            100.0 * self.edges_cut,
            100.0 * self.edges_cut_by_hashing
        )
    }
}
