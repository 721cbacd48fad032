//! Reads a graph from a table of nodes and a table of edges, with the user's own ids.

use sparsemill_columns::numbers::{is_number, is_value};
use sparsemill_columns::{Batch, HeaderHints, Options, Part, Table, listed, shown};
use sparsemill_core::settings::{ColumnChoice, DataSettings};

use super::graph::NO_LABEL;
use super::parsed::{GivenSplit, ParsedGraph, label_code};
use super::rows::{Fault, features, for_each_batch};
use super::summary::GraphSummary;
use crate::DataError;
use crate::ids::{Id, Interner, is_missing};
use crate::read::names::{is_index, plain};
use crate::read::numbers::mark_among;
use crate::read::sample::{Sample, table_options};

/// The names that each column is known by, as `plain` writes them.
const NODE: &[&str] = &["node", "nodeid", "id", "vertex"];
const LABEL: &[&str] = &["label", "class", "target", "category", "y"];
const SPLIT: &[&str] = &["split", "set", "subset", "partition", "mask"];
const SOURCE: &[&str] = &["source", "src", "from", "sourceid", "srcid", "fromid"];
const TARGET: &[&str] =
    &["target", "dst", "to", "dest", "destination", "targetid", "dstid", "toid"];

struct KnownNames;

impl HeaderHints for KnownNames {
    fn is_header(&self, row: &[String]) -> bool {
        row.iter().filter(|cell| self.is_name(cell)).count() > 1
    }

    fn is_name(&self, cell: &str) -> bool {
        [NODE, LABEL, SPLIT, SOURCE, TARGET].concat().contains(&&*plain(cell))
    }
}

fn named(table: &Table, known: &[&str]) -> Option<usize> {
    known.iter().find_map(|name| table.names.iter().position(|own| plain(own) == *name))
}

/// The columns, but for a first one that only numbers the rows, as pandas writes it.
fn own_columns(table: &Table, has_named_ids: bool) -> Vec<usize> {
    let has_index = table.form.has_header && has_named_ids && is_index(&table.names[0]);
    (usize::from(has_index)..table.names.len()).collect()
}

fn split_named(cell: &str) -> Option<GivenSplit> {
    Some(match &*cell.trim().to_ascii_lowercase() {
        "train" | "training" => GivenSplit::Training,
        "val" | "valid" | "validation" | "dev" => GivenSplit::Validation,
        "test" | "testing" => GivenSplit::Test,
        "unused" | "unlabelled" | "unlabeled" => GivenSplit::None,
        other => is_missing(other.as_bytes()).then_some(GivenSplit::None)?,
    })
}

/// Reads each part. One whose header `is_row` after all is read again with none.
fn for_each_table(
    (parts, settings): (&[Part], &DataSettings),
    is_row: impl Fn(&[String]) -> bool,
    mut read: impl FnMut(&Part, Table) -> Result<(), DataError>,
) -> Result<(), DataError> {
    let options = Options { hints: Some(&KnownNames), ..table_options(&settings.table) };
    parts.iter().try_for_each(|part| {
        let is_read = part.read(&options, |table| {
            match options.header.is_none() && table.form.has_header && is_row(&table.names) {
                true => Ok(false),
                false => read(part, table).map(|()| true),
            }
        })?;
        if is_read == Some(false) {
            part.read(&Options { header: Some(false), ..options }, |table| read(part, table))?;
        }
        Ok(())
    })
}

/// What the columns of a table of nodes are.
struct NodeColumns {
    node: usize,
    label: Option<usize>,
    split: Option<usize>,
    /// Each with whether it has decimal commas.
    features: Vec<(usize, bool)>,
}

impl NodeColumns {
    /// By their names, and failing that in the order node, label, split.
    fn of(table: &Table, place: &str, settings: &DataSettings) -> Result<Self, DataError> {
        let (names, has_header) = (table.names.clone(), table.form.has_header);
        let sample = Sample { place: place.into(), names, has_header, rows: table.sample()? };
        let ignored =
            settings.features.ignore.iter().map(|it| sample.find("data.features.ignore", it));
        let ignored = ignored.collect::<Result<Vec<_>, _>>()?;
        let mut rest = own_columns(table, named(table, NODE).is_some());
        rest.retain(|at| !ignored.contains(at));
        let mut take = |choose: &dyn Fn(&[usize]) -> Option<usize>| {
            let at = choose(&rest).and_then(|column| rest.iter().position(|&it| it == column));
            at.map(|at| rest.remove(at))
        };
        let node = take(&|rest| named(table, NODE).or(rest.first().copied()));
        let node = node.ok_or_else(|| sample.fault("has no column left for the nodes' ids"))?;
        let has_splits = |&at: &usize| {
            let splits: Option<Vec<_>> = sample.cells(at).map(split_named).collect();
            splits.is_some_and(|splits| splits.iter().any(|&split| split != GivenSplit::None))
        };
        let split = take(&|rest| named(table, SPLIT).or(rest.iter().copied().find(has_splits)));
        let is_measure =
            |cell: &str| is_number(cell) && cell.parse::<f64>().is_ok_and(|it| it.fract() != 0.0);
        let label = match &settings.table.columns[6] {
            ColumnChoice::Ignore => None,
            ColumnChoice::Detect => take(&|rest| {
                let next = rest.first().copied().filter(|&at| !sample.cells(at).any(is_measure));
                named(table, LABEL).or(next)
            }),
            choice => {
                let column = sample.find("data.columns.label", choice)?;
                take(&|_| Some(column))
            }
        };
        let usual = mark_among(rest.iter().flat_map(|&at| sample.cells(at))).unwrap_or(false);
        let with_mark = |&at: &usize| (at, mark_among(sample.cells(at)).unwrap_or(usual));
        Ok(Self { node, label, split, features: rest.iter().map(with_mark).collect() })
    }

    fn all(&self) -> Vec<usize> {
        let features = self.features.iter().map(|&(at, _)| at);
        features.chain([self.node]).chain(self.label).chain(self.split).collect()
    }
}

fn title(names: &[String], column: usize) -> String {
    match &*names[column] {
        "" => format!("column {}", column + 1),
        name => shown(name.as_bytes()),
    }
}

/// The nodes in the order of the file, which is that of their codes.
#[derive(Default)]
struct Nodes {
    ids: Interner,
    labels: Vec<u32>,
    label_names: Interner,
    splits: Vec<u8>,
    features: Vec<f32>,
    /// Of the first part: the features' names, and its columns in a sentence.
    first: Option<(Vec<String>, String)>,
}

impl Nodes {
    fn read(
        &mut self,
        part: &Part,
        table: Table,
        settings: &DataSettings,
    ) -> Result<(), DataError> {
        let (columns, names) = (NodeColumns::of(&table, &part.place, settings)?, &table.names);
        let feature_names =
            Vec::from_iter(columns.features.iter().map(|&(at, _)| names[at].clone()));
        let [label, split] = [columns.label, columns.split]
            .map(|at| at.map_or("none".into(), |at| title(names, at)));
        let node = title(names, columns.node);
        let roles = format!("Nodes: the id is {node}, the label {label}, and the split {split}");
        if *self.first.get_or_insert((feature_names.clone(), roles.clone()))
            != (feature_names, roles)
        {
            let problem = "has other columns than the first part; give every part the same ones";
            return Err(DataError::unusable(&part.place, problem));
        }
        let parse = |batch: &Batch| features(batch, &columns.features);
        for_each_batch(table, &columns.all(), parse, |batch, features| {
            self.features.extend(features);
            (0..batch.rows()).try_for_each(|row| {
                self.add(batch, row, &columns).map_err(|problem| (batch.line(row), problem))
            })
        })
    }

    fn add(&mut self, batch: &Batch, row: usize, columns: &NodeColumns) -> Result<(), String> {
        let cell = |column| batch.cell(row, column).text();
        let id = cell(columns.node);
        let parsed = Id::parse(id.trim_ascii())
            .map_err(|it| format!("the node's id {it}; correct the row"))?;
        if self.ids.code(parsed) as usize != self.labels.len() {
            return Err(format!("the node {} has an earlier row too; keep only one", shown(&id)));
        }
        let label = columns.label.map(|at| label_code(&mut self.label_names, &cell(at)));
        self.labels.push(label.transpose()?.unwrap_or(NO_LABEL));
        let split = columns.split.map(|at| batch.cell(row, at).to_plain()).unwrap_or_default();
        let unknown = || {
            let split = shown(split.as_bytes());
            format!("the split is {split}; it must be train, valid or test, or else empty")
        };
        self.splits.push(split_named(&split).ok_or_else(unknown)? as u8);
        Ok(())
    }

    fn code_of(&self, id: &[u8]) -> Option<u32> {
        let find = |id| self.ids.find(Id::parse(id).ok()?);
        // pandas writes a column of whole numbers so, once it has had a gap.
        find(id.trim_ascii()).or_else(|| find(id.trim_ascii().strip_suffix(b".0")?))
    }
}

pub(super) fn parse(
    [edge_parts, node_parts]: [&[Part]; 2],
    settings: &DataSettings,
) -> Result<ParsedGraph, DataError> {
    let mut nodes = Nodes::default();
    nodes.ids.joins_spellings = true;
    let has_split = |names: &[String]| {
        names.iter().any(|name| split_named(name).is_some_and(|it| it != GivenSplit::None))
            && !KnownNames.is_header(names)
    };
    for_each_table((node_parts, settings), has_split, |part, table| {
        nodes.read(part, table, settings)
    })?;
    let Some((feature_names, roles)) = nodes.first.take().filter(|_| !nodes.labels.is_empty())
    else {
        let place = node_parts.first().map_or("data.nodes", |part| &part.place);
        return Err(DataError::unusable(place, "has no nodes; check the export"));
    };
    let (numbering, mut edges) = (nodes.ids.numbering(|_| true), Vec::new());
    let mut summary = GraphSummary { read_as: Some(roles), ..GraphSummary::default() };
    let is_edge = |names: &[String]| {
        let ends = names.iter().take(2).filter(|name| nodes.code_of(name.as_bytes()).is_some());
        // `0,1` is an edge too, unless it comes after the empty name of pandas' index.
        ends.count() == 2 || names.iter().take(2).all(|name| is_value(name))
    };
    for_each_table((edge_parts, settings), is_edge, |part, table| {
        let columns = own_columns(&table, table.names.len() > 2);
        let ends = match (named(&table, SOURCE).zip(named(&table, TARGET)), &columns[..]) {
            (Some((source, target)), _) | (None, &[source, target, ..]) => [source, target],
            _ => {
                let problem = format!(
                    "has only {}, and an edge needs a source and a target",
                    listed(&table.names)
                );
                return Err(DataError::unusable(&part.place, problem));
            }
        };
        let others = columns.iter().filter(|at| !ends.contains(at));
        let name = |&at: &usize| {
            Some(table.names[at].clone())
                .filter(|it| !it.is_empty())
                .unwrap_or((at + 1).to_string())
        };
        summary.ignored_columns = others.map(name).collect();
        let number = |batch: &Batch, row: usize, column: usize| {
            let id = batch.cell(row, column).text();
            nodes.code_of(&id).and_then(|code| numbering.of(code)).ok_or_else(|| {
                let problem =
                    format!("the edge names {}, which is not in the table of nodes", shown(&id));
                (batch.line(row), problem + "; add that node, or remove the edge")
            })
        };
        let parse = |batch: &Batch| {
            let edge = |row| Ok([number(batch, row, ends[0])?, number(batch, row, ends[1])?]);
            (0..batch.rows()).map(edge).collect::<Result<Vec<_>, Fault>>()
        };
        for_each_batch(table, &ends, parse, |_, more| {
            edges.extend(more);
            Ok(())
        })
    })?;
    summary.has_split = nodes.splits.iter().any(|&split| split != GivenSplit::None as u8);
    let rows = numbering.codes.iter().map(|&code| code as usize);
    Ok(ParsedGraph {
        summary,
        labels: rows.clone().map(|row| nodes.labels[row]).collect(),
        splits: rows.map(|row| nodes.splits[row]).collect(),
        ids: numbering.ids,
        label_names: nodes.label_names,
        feature_names,
        features: nodes.features,
        feature_rows: numbering.codes,
        edges,
    })
}
