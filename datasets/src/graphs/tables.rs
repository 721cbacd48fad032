//! Reads a graph from a table of nodes and a table of edges, with the user's own ids.

use sparsemill_columns::numbers::is_value;
use sparsemill_columns::{Batch, HeaderHints, Options, Part, Table, shown};
use sparsemill_core::settings::DataSettings;

use super::graph::NO_LABEL;
use super::parsed::{GivenSplit, ParsedGraph, id_of, label_code};
use super::roles::{EdgeColumns, KnownNames, NodeColumns};
use super::rows::{Fault, features, for_each_batch};
use super::summary::GraphSummary;
use crate::DataError;
use crate::ids::Interner;
use crate::read::sample::table_options;

/// Reads each part. One whose header `is_row` after all is read again with none.
fn for_each_table(
    (parts, settings): (&[Part], &DataSettings),
    (expects_header, is_row): (bool, impl Fn(&[String]) -> bool),
    mut read: impl FnMut(&Part, Table) -> Result<(), DataError>,
) -> Result<(), DataError> {
    let options =
        Options { hints: Some(&KnownNames), expects_header, ..table_options(&settings.table) };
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
        let roles = columns.describe(names);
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
        let parsed = id_of(&id).map_err(|it| format!("the node's id {it}; correct the row"))?;
        if self.ids.code(parsed) as usize != self.labels.len() {
            return Err(format!("the node {} has an earlier row too; keep only one", shown(&id)));
        }
        let label = columns.label.map(|at| label_code(&mut self.label_names, &cell(at)));
        self.labels.push(label.transpose()?.unwrap_or(NO_LABEL));
        self.splits.push(columns.split_of(batch, row)? as u8);
        Ok(())
    }

    fn code_of(&self, id: &[u8]) -> Option<u32> {
        self.ids.find(id_of(id).ok()?)
    }
}

pub(super) fn parse(
    [edge_parts, node_parts]: [&[Part]; 2],
    settings: &DataSettings,
) -> Result<ParsedGraph, DataError> {
    let mut nodes = Nodes::default();
    nodes.ids.joins_spellings = true;
    let has_split = |names: &[String]| {
        names.iter().any(|name| GivenSplit::named(name).is_some_and(|it| it != GivenSplit::None))
            && !KnownNames.is_header(names)
    };
    for_each_table((node_parts, settings), (false, has_split), |part, table| {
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
        let needed = if KnownNames.is_header(names) { 2 } else { 1 };
        // `0,1` is an edge too, unless it comes after the empty name of pandas' index.
        ends.count() >= needed || names.iter().take(2).all(|name| is_value(name))
    };
    for_each_table((edge_parts, settings), (true, is_edge), |part, table| {
        let is_node = |cell: &str| nodes.code_of(cell.as_bytes()).is_some();
        let EdgeColumns { ends, ignored } = EdgeColumns::of(&table, &part.place, is_node)?;
        summary.ignored_columns = ignored;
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
