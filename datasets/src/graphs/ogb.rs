//! Reads the layout of the Open Graph Benchmark: headerless files of numbers, in `raw/` and `split/`.

use sparsemill_columns::{Batch, Options, Part, Table, listed, shown};

use super::graph::NO_LABEL;
use super::parsed::{GivenSplit, ParsedGraph, label_code};
use super::rows::{Fault, features, for_each_batch};
use super::summary::GraphSummary;
use crate::DataError;
use crate::ids::Interner;

/// `data synth` leaves it beside `raw/`.
pub(crate) const SYNTHETIC_FILE: &str = "SYNTHETIC.txt";

/// The names of the folders that a file is in, and its own without the endings.
fn steps_of(name: &str) -> Vec<&str> {
    let mut steps = Vec::from_iter(name.split('/'));
    steps.last_mut().into_iter().for_each(|file| *file = file.split('.').next().unwrap_or(file));
    steps
}

pub(super) fn is_edge_file(name: &str) -> bool {
    steps_of(name).ends_with(&["raw", "edge"])
}

/// The files of a folder or an archive, each named by its path there.
pub(super) struct OgbFiles<'a> {
    pub place: &'a str,
    pub parts: &'a [Part],
}

impl OgbFiles<'_> {
    /// `name` has the steps that the file's path ends with.
    fn find(&self, name: &[&str]) -> Result<Option<&Part>, DataError> {
        self.only(|steps| steps.ends_with(name))
    }

    fn only(&self, is_it: impl Fn(&[&str]) -> bool) -> Result<Option<&Part>, DataError> {
        match Vec::from_iter(self.parts.iter().filter(|part| is_it(&steps_of(&part.name))))[..] {
            [] => Ok(None),
            [only] => Ok(Some(only)),
            ref all => {
                let names = listed(&Vec::from_iter(all.iter().map(|part| part.name.clone())));
                Err(DataError::unusable(self.place, format!("has {names}; keep only one of them")))
            }
        }
    }

    pub fn parse(&self) -> Result<ParsedGraph, DataError> {
        let (mut labels, mut label_names) = (Vec::new(), Interner::default());
        let mut last_empty_lines = 0;
        let label_file = self.find(&["raw", "node-label"])?;
        read(
            label_file,
            Some(1),
            |_| Ok(()),
            |batch, ()| {
                (0..batch.rows()).try_for_each(|row| {
                    let cell = batch.cell(row, 0).text();
                    last_empty_lines = if cell.is_empty() { last_empty_lines + 1 } else { 0 };
                    let code = match cell.starts_with(b"-") {
                        true => Ok(NO_LABEL),
                        false => label_code(&mut label_names, &cell),
                    };
                    code.map(|code| labels.push(code)).map_err(|problem| (batch.line(row), problem))
                })
            },
        )?;
        let (feature_file, mut values, mut rows) =
            (self.find(&["raw", "node-feat"])?, Vec::new(), 0);
        let width = feature_file
            .map(|part| part.read(&options(part), |it| Ok::<_, DataError>(it.names.len())));
        let columns =
            &Vec::from_iter((0..width.transpose()?.flatten().unwrap_or(0)).map(|at| (at, false)));
        read(
            feature_file,
            None,
            |batch| features(batch, columns),
            |batch, more| {
                values.extend(more);
                rows += batch.rows();
                Ok(())
            },
        )?;
        if feature_file.is_some() && labels.len().saturating_sub(rows) <= last_empty_lines {
            labels.truncate(rows);
        }
        let nodes = self.count_nodes([(label_file, labels.len()), (feature_file, rows)])?;
        labels.resize(nodes, NO_LABEL);

        let mut edges = Vec::new();
        let edge_file = self.find(&["raw", "edge"])?;
        let parse =
            |batch: &Batch| Ok([node_numbers(batch, 0, nodes)?, node_numbers(batch, 1, nodes)?]);
        read(edge_file, Some(2), parse, |_, [sources, targets]| {
            edges.extend(sources.into_iter().zip(targets).map(<[u32; 2]>::from));
            Ok(())
        })?;
        let splits = self.read_splits(nodes)?;
        let ids = Vec::from_iter((0..nodes).map(|node| node.to_string()));
        Ok(ParsedGraph {
            summary: GraphSummary {
                synthetic: self.parts.iter().any(|part| part.name.ends_with(SYNTHETIC_FILE)),
                has_split: splits.iter().any(|&split| split != GivenSplit::None as u8),
                ..GraphSummary::default()
            },
            ids: ids.iter().map(String::as_str).collect(),
            labels,
            label_names,
            splits,
            feature_names: vec![String::new(); columns.len()],
            features: values,
            feature_rows: (0..nodes as u32).collect(),
            edges,
        })
    }

    /// Each file of `rows` has a row for every node, so a row that is lost would shift the rest.
    fn count_nodes(&self, rows: [(Option<&Part>, usize); 2]) -> Result<usize, DataError> {
        let (count_file, mut declared) = (self.find(&["raw", "num-node-list"])?, Vec::new());
        read(
            count_file,
            Some(1),
            |batch| node_numbers(batch, 0, u32::MAX as usize),
            |_, more| {
                declared.extend(more);
                Ok(())
            },
        )?;
        if declared.len() > 1 {
            let problem = format!("holds {} graphs; node classification takes one", declared.len());
            return Err(DataError::unusable(self.place, problem));
        }
        let counts = rows.into_iter().filter_map(|(part, count)| Some((part?, count)));
        let mut counts = counts.chain(count_file.zip(declared.first().map(|&it| it as usize)));
        let Some((first, nodes @ 1..)) = counts.next().filter(|_| rows.iter().any(|it| it.1 > 0))
        else {
            let problem =
                "has no rows in raw/node-label.csv.gz or raw/node-feat.csv.gz; get it again";
            return Err(DataError::unusable(self.place, problem));
        };
        match counts.find(|(_, count)| *count != nodes) {
            None => Ok(nodes),
            Some((other, count)) => Err(DataError::unusable(
                &first.place,
                format!(
                    "has {nodes} nodes, but {} has {count}; give each node one line, with nan for \
                     no label",
                    other.name
                ),
            )),
        }
    }

    fn read_splits(&self, nodes: usize) -> Result<Vec<u8>, DataError> {
        let mut splits = vec![GivenSplit::None as u8; nodes];
        let split_of = |steps: &[&str]| match steps {
            [.., "split", name] | [.., "split", _, name] => Some(GivenSplit::named(name)),
            _ => None,
        };
        let found =
            Vec::from_iter(self.parts.iter().filter_map(|it| split_of(&steps_of(&it.name))));
        if !found.is_empty() && found.iter().all(Option::is_none) {
            let problem =
                "has files in split/, but none is called train, valid or test; rename them";
            return Err(DataError::unusable(self.place, problem));
        }
        for split in [GivenSplit::Training, GivenSplit::Validation, GivenSplit::Test] {
            let file = self.only(|steps| split_of(steps) == Some(Some(split)))?;
            let parse = |batch: &Batch| node_numbers(batch, 0, nodes);
            read(file, Some(1), parse, |batch, listed| {
                listed.into_iter().enumerate().try_for_each(|(row, node)| {
                    let before = std::mem::replace(&mut splits[node as usize], split as u8);
                    let problem = || format!("node {node} is in another split too; keep it in one");
                    let is_new = [GivenSplit::None as u8, split as u8].contains(&before);
                    if is_new { Ok(()) } else { Err((batch.line(row), problem())) }
                })
            })?;
        }
        Ok(splits)
    }
}

fn options(part: &Part) -> Options<'static> {
    Options {
        separator: Some(","),
        header: Some(false),
        // In these, a row's place says whose it is.
        keeps_empty_rows: matches!(steps_of(&part.name)[..], [.., "node-label" | "node-feat"]),
        allows_one_column: true,
        ..Options::default()
    }
}

/// Reads all the columns of a file, if it is there. It must have `width` of them, if that is given.
fn read<T: Send>(
    part: Option<&Part>,
    width: Option<usize>,
    parse: impl Fn(&Batch) -> Result<T, Fault> + Sync,
    take: impl FnMut(&Batch, T) -> Result<(), Fault>,
) -> Result<(), DataError> {
    let Some(part) = part else { return Ok(()) };
    let read = |table: Table| {
        let found = table.names.len();
        if let Some(width) = width.filter(|&width| width != found) {
            let problem = format!("has {found} columns, but this layout has {width} there");
            return Err(DataError::unusable(&part.place, problem));
        }
        for_each_batch(table, &Vec::from_iter(0..found), parse, take)
    };
    part.read(&options(part), read).map(drop)
}

fn node_numbers(batch: &Batch, column: usize, nodes: usize) -> Result<Vec<u32>, Fault> {
    let check = |(row, number): (usize, i64)| {
        let written = || batch.cell(row, column).to_plain().parse::<u32>().ok();
        let node = u32::try_from(number).ok().or_else(written);
        node.filter(|&node| (node as usize) < nodes).ok_or_else(|| {
            let (cell, last) = (shown(&batch.cell(row, column).text()), nodes - 1);
            (
                batch.line(row),
                format!(
                    "{cell} is no node, as they are numbered from 0 to {last}; correct the row"
                ),
            )
        })
    };
    batch.integers(column).into_iter().enumerate().map(check).collect()
}
