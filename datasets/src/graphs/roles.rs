//! Which column is which, in a graph's tables of nodes and of edges.

use std::collections::HashSet;

use sparsemill_columns::numbers::is_number;
use sparsemill_columns::{Batch, HeaderHints, Table, listed, shown};
use sparsemill_core::settings::{ColumnChoice, DataSettings};

use super::parsed::GivenSplit;
use crate::DataError;
use crate::read::names::{is_id, is_index, plain};
use crate::read::numbers::mark_among;
use crate::read::sample::Sample;

/// The names that each column is known by, as `plain` writes them.
const NODE: &[&str] = &["node", "nodeid", "id", "vertex"];
const LABEL: &[&str] = &["label", "class", "target", "category", "y"];
const SPLIT: &[&str] = &["split", "set", "subset", "partition", "mask"];
/// These may also have one of `END_WORDS` in them.
const SOURCE: &[&str] = &["source", "src", "from"];
const TARGET: &[&str] = &["target", "dst", "to", "dest", "destination"];
const END_WORDS: [&str; 4] = ["node", "vertex", "index", "id"];
const NO_END: &[&str] =
    &["id", "edge", "edgeid", "weight", "type", "edgetype", "relation", "label", "count", "time"];
/// In fewer rows, a column's values may all differ by chance.
const MIN_ROWS_OF_KEYS: usize = 20;

pub(super) struct KnownNames;

impl HeaderHints for KnownNames {
    fn is_header(&self, row: &[String]) -> bool {
        row.iter().filter(|cell| self.is_name(cell)).count() > 1
    }

    fn is_name(&self, cell: &str) -> bool {
        [NODE, LABEL, SPLIT].concat().contains(&&*plain(cell))
            || [SOURCE, TARGET].concat().contains(&&*end_name(cell))
    }
}

fn end_name(name: &str) -> String {
    END_WORDS.iter().fold(plain(name), |name, word| name.replace(word, ""))
}

fn named(sample: &Sample, known: &[&str], spelling: fn(&str) -> String) -> Option<usize> {
    known.iter().find_map(|name| sample.names.iter().position(|own| spelling(own) == *name))
}

fn sample_of(table: &Table, place: &str) -> Result<Sample, DataError> {
    let (names, has_header) = (table.names.clone(), table.form.has_header);
    Ok(Sample { place: place.into(), names, has_header, rows: table.sample()? })
}

/// All but those that a separator at the end of each line makes.
fn filled_columns(sample: &Sample) -> Vec<usize> {
    let is_filled =
        |&at: &usize| !sample.names[at].is_empty() || sample.cells(at).any(|it| !it.is_empty());
    (0..=(0..sample.names.len()).rfind(is_filled).unwrap_or(0)).collect()
}

fn title(names: &[String], column: usize) -> String {
    match &*names[column] {
        "" => format!("column {}", column + 1),
        name => shown(name.as_bytes()),
    }
}

pub(super) struct NodeColumns {
    pub node: usize,
    pub label: Option<usize>,
    /// Whether only its place made it the label, although the columns have names.
    is_label_guessed: bool,
    split: Option<usize>,
    /// Columns of flags such as `train_mask`, as PyTorch Geometric and DGL have them.
    masks: Vec<(usize, GivenSplit)>,
    /// Each with whether it has decimal commas.
    pub features: Vec<(usize, bool)>,
}

impl NodeColumns {
    /// By their names, and failing that in the order node, label, split.
    pub fn of(table: &Table, place: &str, settings: &DataSettings) -> Result<Self, DataError> {
        let sample = &sample_of(table, place)?;
        let ignored =
            settings.features.ignore.iter().map(|it| sample.find("data.features.ignore", it));
        let mut ignored = ignored.collect::<Result<Vec<_>, _>>()?;
        let is_measure =
            |cell: &str| is_number(cell) && cell.parse::<f64>().is_ok_and(|it| it.fract() != 0.0);
        let has_no_measures = |&at: &usize| !sample.cells(at).any(is_measure);
        let (named_node, rows) = (named(sample, NODE, plain), sample.rows.len());
        // A data frame's index holds the ids itself, unless the next column does.
        let ids_are_next =
            sample.names.get(1).is_some_and(|it| is_id(it) || rows >= MIN_ROWS_OF_KEYS)
                && has_no_measures(&1)
                && HashSet::<&str>::from_iter(sample.cells(1)).len() == rows;
        if sample.has_header && is_index(&sample.names[0]) && (named_node.is_some() || ids_are_next)
        {
            ignored.push(0);
        }
        let mut rest = filled_columns(sample);
        rest.retain(|at| !ignored.contains(at));
        let mask_of = |&at: &usize| {
            let name = plain(&sample.names[at]);
            let split = GivenSplit::named(name.trim_start_matches("is").trim_end_matches("mask"))?;
            let has_flags = sample.cells(at).all(|cell| flag(cell).is_some());
            (split != GivenSplit::None && has_flags).then_some((at, split))
        };
        let mut masks = Vec::from_iter(rest.iter().filter_map(mask_of));
        // Among features that count words, one may be the word `test`.
        let is_word = |&(at, _): &(usize, _)| GivenSplit::named(&sample.names[at]).is_some();
        if masks.iter().all(is_word) && (masks.len() < 2 || named(sample, SPLIT, plain).is_some()) {
            masks.clear();
        }
        rest.retain(|at| masks.iter().all(|(mask, _)| mask != at));

        let mut take = |choose: &dyn Fn(&[usize]) -> Option<usize>| {
            let at = choose(&rest).and_then(|column| rest.iter().position(|&it| it == column));
            at.map(|at| rest.remove(at))
        };
        let node = take(&|rest| named_node.or(rest.first().copied()));
        let node = node.ok_or_else(|| sample.fault("has no column left for the nodes' ids"))?;
        let has_splits = |&at: &usize| {
            let splits: Option<Vec<_>> = sample.cells(at).map(GivenSplit::named).collect();
            splits.is_some_and(|splits| splits.iter().any(|&split| split != GivenSplit::None))
        };
        let split =
            take(&|rest| named(sample, SPLIT, plain).or(rest.iter().copied().find(has_splits)));
        let (named_label, mut is_label_guessed) =
            (named(sample, LABEL, plain).filter(has_no_measures), false);
        let label = match &settings.table.columns[6] {
            ColumnChoice::Ignore => None,
            ColumnChoice::Detect => {
                let label =
                    take(&|rest| named_label.or(rest.first().copied().filter(has_no_measures)));
                is_label_guessed = sample.has_header && label != named_label;
                label
            }
            choice => {
                let key = "data.columns.label, which is to be none for a graph with no labels";
                let column = sample.find(key, choice)?;
                take(&|_| Some(column))
            }
        };
        let usual = mark_among(rest.iter().flat_map(|&at| sample.cells(at))).unwrap_or(false);
        let with_mark = |&at: &usize| (at, mark_among(sample.cells(at)).unwrap_or(usual));
        let features = rest.iter().map(with_mark).collect();
        Ok(Self { node, label, is_label_guessed, split, masks, features })
    }

    pub fn all(&self) -> Vec<usize> {
        let features = self.features.iter().map(|&(at, _)| at);
        features.chain([self.node]).chain(self.label).chain(self.split_columns()).collect()
    }

    fn split_columns(&self) -> impl Iterator<Item = usize> {
        self.split.into_iter().chain(self.masks.iter().map(|&(at, _)| at))
    }

    pub fn describe(&self, names: &[String]) -> String {
        let [node, label, split] =
            [vec![self.node], Vec::from_iter(self.label), self.split_columns().collect()].map(
                |columns| {
                    let titles = Vec::from_iter(columns.into_iter().map(|at| title(names, at)));
                    if titles.is_empty() { "none".into() } else { titles.join(", ") }
                },
            );
        let doubt = match self.is_label_guessed {
            true => ". The label is only a guess; data.columns.label names another",
            false => "",
        };
        format!("Nodes: the id is {node}, the label {label}, and the split {split}{doubt}")
    }

    pub fn split_of(&self, batch: &Batch, row: usize) -> Result<GivenSplit, String> {
        let cell = |at| batch.cell(row, at).to_plain();
        let word = self.split.map(cell).unwrap_or_default();
        let mut found = GivenSplit::named(&word).ok_or_else(|| {
            let word = shown(word.as_bytes());
            format!("the split is {word}; it must be train, valid or test, or else empty")
        })?;
        for &(at, split) in &self.masks {
            match flag(&cell(at)) {
                Some(false) => {}
                Some(true) if [GivenSplit::None, split].contains(&found) => found = split,
                Some(true) => return Err("the node is in two splits; keep it in one".into()),
                None => return Err(format!("the mask in column {} must be 0 or 1", at + 1)),
            }
        }
        Ok(found)
    }
}

fn flag(cell: &str) -> Option<bool> {
    match &*cell.trim().to_ascii_lowercase() {
        "1" | "1.0" | "true" => Some(true),
        "0" | "0.0" | "false" | "" => Some(false),
        _ => None,
    }
}

pub(super) struct EdgeColumns {
    pub ends: [usize; 2],
    pub ignored: Vec<String>,
}

impl EdgeColumns {
    /// The ends go by their names, then by holding the ids of nodes, and with no header by their place.
    pub fn of(
        table: &Table,
        place: &str,
        is_node: impl Fn(&str) -> bool,
    ) -> Result<Self, DataError> {
        let sample = &sample_of(table, place)?;
        let (mut columns, names) = (filled_columns(sample), &sample.names);
        if sample.has_header && columns.len() > 2 && is_index(&names[0]) {
            columns.remove(0);
        }
        let mut candidates = columns.clone();
        let mut narrow = |keeps: &dyn Fn(usize) -> bool| {
            if candidates.iter().filter(|&&at| keeps(at)).count() >= 2 {
                candidates.retain(|&at| keeps(at));
            }
        };
        narrow(&|at| !NO_END.contains(&&*plain(&names[at])));
        // Most, so that an edge to an unknown node is still reported with its line.
        narrow(&|at| 2 * sample.cells(at).filter(|cell| is_node(cell)).count() > sample.rows.len());
        let named_ends = named(sample, SOURCE, end_name).zip(named(sample, TARGET, end_name));
        let ends = match (named_ends, &candidates[..]) {
            (Some((source, target)), _) | (None, &[source, target]) => [source, target],
            (None, &[source, target, ..]) if !sample.has_header => [source, target],
            _ => {
                let names = listed(names);
                return Err(sample.fault(format!(
                    "has {names}, of which an edge's two ends cannot be told; call them source and target"
                )));
            }
        };
        let name = |&at: &usize| {
            Some(names[at].clone()).filter(|it| !it.is_empty()).unwrap_or((at + 1).to_string())
        };
        Ok(Self {
            ends,
            ignored: columns.iter().filter(|at| !ends.contains(at)).map(name).collect(),
        })
    }
}
