//! Which files hold a graph, and in which layout.

use std::fs;
use std::path::{Path, PathBuf};

use sparsemill_columns::{Budget, Contents, Part, listed};
use sparsemill_core::settings::{DataSettings, OGB_PRODUCTS, Source};

use super::graph::INDEX_FILE;
use super::ogb::{OgbFiles, is_edge_file};
use super::parsed::ParsedGraph;
use super::tables;
use crate::DataError;
use crate::read::locate::regular_file;
use crate::read::sample::Files;

/// An unpacked archive has a folder of its own, and then `split/NAME/train.csv.gz`.
const MAX_DEPTH: usize = 4;
const NOT_A_GRAPH: &str = "is not a graph; give a folder or zip in OGB's layout, with raw/edge.csv.gz, \
                           or set data.edges and data.nodes to two tables";

pub(super) enum GraphSource {
    /// Each file has its path within the folder.
    OgbFolder(Vec<(String, PathBuf)>),
    Archive(PathBuf),
    /// The edges, and the nodes.
    Tables([Files; 2]),
}

/// Whether the data can only be meant as a graph. It looks at the names of files, and no further.
pub fn is_graph(settings: &DataSettings) -> bool {
    match &settings.source {
        _ if settings.nodes.is_some() => true,
        Source::Path(path) if path.is_dir() => {
            is_partitioned(path) || ogb_root(path).is_some() || tables_in(path).is_some()
        }
        Source::Path(path) => {
            path.extension().is_some_and(|it| it == "zip") && graph_entries(path).is_ok()
        }
        other => *other == Source::Archive(OGB_PRODUCTS),
    }
}

pub(super) fn is_partitioned(path: &Path) -> bool {
    path.join(INDEX_FILE).exists()
}

/// The names and paths of what is in a folder, in order.
fn list(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named =
        entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()));
    let mut all = Vec::from_iter(named.filter(|(name, _)| !name.starts_with('.')));
    all.sort();
    all
}

/// The folder that has `raw/`: this one, or the only one in it.
fn ogb_root(folder: &Path) -> Option<PathBuf> {
    let has_edges = |root: &PathBuf| {
        list(&root.join("raw")).iter().any(|(name, _)| is_edge_file(&format!("raw/{name}")))
    };
    let inner = <[_; 1]>::try_from(list(folder)).ok().map(|[(_, only)]| only);
    [folder.to_owned()].into_iter().chain(inner).find(has_edges)
}

fn files_within(folder: &Path, depth: usize) -> Vec<(String, PathBuf)> {
    let within = |(name, path): (String, PathBuf)| match path.is_dir() {
        true if depth > 1 => {
            let inner = files_within(&path, depth - 1).into_iter();
            inner.map(|(inner, path)| (format!("{name}/{inner}"), path)).collect()
        }
        _ => Vec::from_iter(regular_file(&path).map(|path| (name, path))),
    };
    list(folder).into_iter().flat_map(within).collect()
}

/// Among `files`, the tables `edges` and `nodes`, with any endings. There may be several of each.
fn tables_among<T>(files: Vec<T>, name: impl Fn(&T) -> &str) -> Option<[Vec<T>; 2]> {
    let mut tables = [Vec::new(), Vec::new()];
    for file in files {
        let stem = name(&file).rsplit('/').next().and_then(|name| name.split('.').next());
        let is_it = |wanted: &&str| stem.is_some_and(|stem| stem.eq_ignore_ascii_case(wanted));
        if let Some(at) = ["edges", "nodes"].iter().position(is_it) {
            tables[at].push(file);
        }
    }
    tables.iter().all(|found| !found.is_empty()).then_some(tables)
}

fn tables_in(folder: &Path) -> Option<[Vec<(String, PathBuf)>; 2]> {
    tables_among(list(folder), |(name, _)| name)
}

fn only<T>(found: Vec<T>, name: impl Fn(&T) -> &str, place: &Path) -> Result<T, DataError> {
    let names = listed(&Vec::from_iter(found.iter().map(|it| name(it).to_owned())));
    let several =
        |_| DataError::unusable(place.display(), format!("has {names}; keep only one of them"));
    <[T; 1]>::try_from(found).map(|[only]| only).map_err(several)
}

/// The files of an archive that has a graph, in either layout.
pub(super) fn graph_entries(archive: &Path) -> Result<Vec<Part>, DataError> {
    let mut entries = match Part::file(&regular_file(archive)?, "", &Budget::default()).unpack()? {
        Contents::Archive(entries) => entries,
        _ => Vec::new(),
    };
    entries.retain(|entry| !entry.name.starts_with("__MACOSX/"));
    let names = Vec::from_iter(entries.iter().map(|entry| entry.name.as_str()));
    match names.iter().any(|name| is_edge_file(name)) || tables_among(names, |name| name).is_some()
    {
        true => Ok(entries),
        false => Err(DataError::unusable(archive.display(), NOT_A_GRAPH)),
    }
}

impl GraphSource {
    pub fn locate(path: &Path, nodes: Option<&Path>) -> Result<Self, DataError> {
        let tables =
            |edges: &Path, nodes| Ok(Self::Tables([Files::locate(edges)?, Files::locate(nodes)?]));
        match nodes {
            Some(nodes) => tables(path, nodes),
            None if !path.is_dir() => regular_file(path).map(Self::Archive),
            None => match (ogb_root(path), tables_in(path)) {
                (Some(root), _) => Ok(Self::OgbFolder(files_within(&root, MAX_DEPTH))),
                (None, Some(found)) => {
                    let [edges, nodes] = found.map(|it| only(it, |(name, _)| name, path));
                    tables(&edges?.1, &nodes?.1)
                }
                (None, None) => Err(DataError::unusable(path.display(), NOT_A_GRAPH)),
            },
        }
    }

    /// All that the graph depends on.
    pub fn files(&self) -> Vec<PathBuf> {
        match self {
            Self::OgbFolder(files) => files.iter().map(|(_, path)| path.clone()).collect(),
            Self::Archive(path) => vec![path.clone()],
            Self::Tables(tables) => tables.iter().flat_map(Files::paths).collect(),
        }
    }

    pub fn parse(&self, settings: &DataSettings) -> Result<ParsedGraph, DataError> {
        let (place, budget) = (&settings.source.to_string(), Budget::default());
        let parts = &match self {
            Self::OgbFolder(files) => {
                files.iter().map(|(name, path)| Part::file(path, name, &budget)).collect()
            }
            Self::Archive(path) => {
                let entries = graph_entries(path)?;
                if !entries.iter().any(|entry| is_edge_file(&entry.name)) {
                    let found = tables_among(entries, |entry| &entry.name).unwrap_or_default();
                    let [edges, nodes] = found.map(|it| only(it, |entry| &entry.name, path));
                    return tables::parse([&[edges?], &[nodes?]], settings);
                }
                entries
            }
            Self::Tables([edges, nodes]) => {
                let [edges, nodes] = [edges.parts(settings)?, nodes.parts(settings)?];
                return tables::parse([&edges.tables, &nodes.tables], settings);
            }
        };
        refuse_table_settings(settings)?;
        OgbFiles { place, parts }.parse()
    }
}

/// Only two tables have a format to describe, and columns to choose from.
pub(super) fn refuse_table_settings(settings: &DataSettings) -> Result<(), DataError> {
    let table =
        sparsemill_core::settings::TableSettings { is_literal: false, ..settings.table.clone() };
    if table == Default::default() && settings.features == Default::default() {
        return Ok(());
    }
    let problem = "has a fixed layout, so the settings of a table's format and columns do not apply; \
                   remove them";
    Err(DataError::unusable(&settings.source, problem))
}
