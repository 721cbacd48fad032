//! A graph in memory, as either reader gives it.

use std::convert::Infallible;

use sparsemill_columns::map_in_order;

use super::graph::NO_LABEL;
use super::summary::{FeatureColumn, GraphSummary};
use crate::column::Lists;
use crate::ids::{Id, IdList, Interner, is_missing};

const NODES_PER_JOB: usize = 4096;

/// The split that a graph's files give a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GivenSplit {
    None,
    Training,
    Validation,
    Test,
}

impl GivenSplit {
    pub fn named(word: &str) -> Option<Self> {
        Some(match &*word.trim().to_ascii_lowercase() {
            "train" | "training" => Self::Training,
            "val" | "valid" | "validation" | "dev" => Self::Validation,
            "test" | "testing" => Self::Test,
            "unused" | "unlabelled" | "unlabeled" => Self::None,
            other => is_missing(other.as_bytes()).then_some(Self::None)?,
        })
    }
}

/// Nodes are in the order of their numbers, but for their features.
pub(super) struct ParsedGraph {
    /// With what the reader knows; the counts are added when it is written.
    pub summary: GraphSummary,
    pub ids: IdList,
    /// Codes of `label_names`.
    pub labels: Vec<u32>,
    pub label_names: Interner,
    pub splits: Vec<u8>,
    pub feature_names: Vec<String>,
    /// In the order of the file. `feature_rows` has each node's row there.
    pub features: Vec<f32>,
    pub feature_rows: Vec<u32>,
    pub edges: Vec<[u32; 2]>,
}

/// pandas writes whole numbers as `3.0` once their column has had a gap.
pub(super) fn id_of(cell: &[u8]) -> Result<Id<'_>, String> {
    let (cell, is_whole) = (cell.trim_ascii(), |digits: &&[u8]| {
        str::from_utf8(digits).is_ok_and(|it| it.parse::<i64>().is_ok())
    });
    Id::parse(cell.strip_suffix(b".0").filter(is_whole).unwrap_or(cell))
        .map_err(|it| it.to_string())
}

pub(super) fn label_code(names: &mut Interner, cell: &[u8]) -> Result<u32, String> {
    if is_missing(cell.trim_ascii()) {
        return Ok(NO_LABEL);
    }
    id_of(cell).map(|label| names.code(label)).map_err(|problem| format!("the label {problem}"))
}

impl ParsedGraph {
    pub fn features_of(&self, node: u32) -> &[f32] {
        let width = self.feature_names.len();
        &self.features[self.feature_rows[node as usize] as usize * width..][..width]
    }

    /// Each edge counts once, in both directions. It frees the edges.
    pub fn take_neighbours(&mut self) -> Lists {
        let (mut edges, nodes) = (std::mem::take(&mut self.edges), self.labels.len());
        let rows = edges.len() as u64;
        edges.retain(|[first, second]| first != second);
        self.summary.self_loops = rows - edges.len() as u64;
        let mut starts = vec![0; nodes + 1];
        edges.as_flattened().iter().for_each(|&node| starts[node as usize] += 1);
        (1..=nodes).for_each(|node| starts[node] += starts[node - 1]);
        let mut items = vec![0; 2 * edges.len()];
        for [first, second] in edges {
            for (node, neighbour) in [(first, second), (second, first)] {
                starts[node as usize] -= 1;
                items[starts[node as usize]] = neighbour;
            }
        }
        sort_lists(&mut items, &starts);
        let (mut offsets, mut kept) = (vec![0], 0);
        for list in starts.windows(2) {
            let first = kept;
            for at in list[0]..list[1] {
                if kept == first || items[kept - 1] != items[at] {
                    (items[kept], kept) = (items[at], kept + 1);
                }
            }
            offsets.push(kept as u64);
        }
        self.summary.edges_merged = (items.len() - kept) as u64 / 2;
        self.summary.edges = kept as u64 / 2;
        self.summary.isolated_nodes = offsets.windows(2).filter(|it| it[0] == it[1]).count() as u32;
        items.truncate(kept);
        Lists { offsets: offsets.into(), items: items.into() }
    }

    /// Numbers the labels in sorted order, and returns their names.
    pub fn sort_labels(&mut self) -> Vec<String> {
        // Beside classes that count from 0, -1 marks the nodes with no label. With only -1, 0 and 1
        // it may be a class, and stays one.
        let [minus_two, minus_one, two] = ["-2", "-1", "2"]
            .map(|name| id_of(name.as_bytes()).ok().and_then(|id| self.label_names.find(id)));
        let no_label = minus_one.filter(|_| two.is_some() && minus_two.is_none());
        let numbering = self.label_names.numbering(|code| Some(code as u32) != no_label);
        for label in self.labels.iter_mut().filter(|label| **label != NO_LABEL) {
            *label = numbering.of(*label).unwrap_or(NO_LABEL);
        }
        numbering.ids.iter().map(String::from).collect()
    }

    pub fn feature_columns(&self) -> Vec<FeatureColumn> {
        let nodes = self.labels.len() as u32;
        // Sums around the first row lose nothing to a large mean.
        let (origin, mut sums) = (self.features_of(0), vec![[0.0; 3]; self.feature_names.len()]);
        for row in (0..nodes).map(|node| self.features_of(node)) {
            for ((&value, &origin), [sum, squares, largest]) in
                row.iter().zip(origin).zip(&mut sums)
            {
                let offset = f64::from(value) - f64::from(origin);
                (*sum, *squares) = (*sum + offset, *squares + offset * offset);
                *largest = f64::max(*largest, value.abs().into());
            }
        }
        let column = |((name, [sum, squares, largest]), &origin): ((&String, [f64; 3]), &f32)| {
            let (mean, mean_square) = (sum / f64::from(nodes), squares / f64::from(nodes));
            FeatureColumn {
                name: name.clone(),
                mean: f64::from(origin) + mean,
                deviation: (mean_square - mean * mean).max(0.0).sqrt(),
                largest: largest as f32,
            }
        };
        self.feature_names.iter().zip(sums).zip(origin).map(column).collect()
    }
}

fn sort_lists(mut items: &mut [u32], starts: &[usize]) {
    let firsts = (0..starts.len() - 1).step_by(NODES_PER_JOB);
    let jobs = firsts.map(|first| &starts[first..starts.len().min(first + NODES_PER_JOB + 1)]);
    let jobs = jobs.map_while(|own| Some((own, items.split_off_mut(..own.last()? - own[0])?)));
    let sort = |(own, items): (&[usize], &mut [u32])| {
        own.windows(2).for_each(|list| items[list[0] - own[0]..list[1] - own[0]].sort_unstable());
    };
    let Ok(()) = map_in_order(jobs, sort, Ok::<(), Infallible>);
}
