//! A graph on disk: its nodes' ids, labels and parts. The edges and features are in its [`Parts`].

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::file::SectionFile;
use super::parts::{Part, Parts};
use super::summary::{Description, FeatureColumn, GraphSummary};
use crate::column::{Column, span};
use crate::{DataError, cache};

/// In a folder of parts, the file that has all but the parts.
pub(super) const INDEX_FILE: &str = "nodes.graph";
pub(super) const NO_LABEL: u32 = u32::MAX;

/// Nodes are numbered from 0, in the sorted order of their ids.
pub struct Graph {
    file: SectionFile,
    pub(super) description: Description,
    /// Where the parts' files are, unless the one file has them too.
    pub(super) folder: Option<PathBuf>,
    pub(super) id_text: Column<u8>,
    pub(super) id_offsets: Column<u64>,
    pub(super) labels: Column<u32>,
    pub(super) splits: Column<u8>,
    /// Each node's part, and its place there. Both are empty for a graph in one piece.
    owners: Column<u16>,
    places: Column<u32>,
}

pub(super) fn part_file(part: usize) -> String {
    format!("part-{part}.graph")
}

impl Graph {
    pub(crate) fn at(path: &Path) -> Result<Self, DataError> {
        Self::of(SectionFile::open(path)?)
    }

    pub(super) fn of(file: SectionFile) -> Result<Self, DataError> {
        Ok(Self {
            description: file.description().clone(),
            folder: None,
            id_text: file.column("id_text")?,
            id_offsets: file.column("id_offsets")?,
            labels: file.column("labels")?,
            splits: file.column("splits")?,
            owners: file.column("owners")?,
            places: file.column("places")?,
            file,
        })
    }

    pub fn summary(&self) -> &GraphSummary {
        &self.description.summary
    }

    pub fn nodes(&self) -> u32 {
        self.summary().nodes
    }

    pub fn feature_columns(&self) -> &[FeatureColumn] {
        &self.description.columns
    }

    /// It does not depend on the format, the order of the rows or the parts.
    pub fn fingerprint(&self) -> u64 {
        self.description.fingerprint
    }

    /// Two processes that have the same one agree on the graph, and on which part has each node.
    pub fn partition_fingerprint(&self) -> u64 {
        self.description.partition_fingerprint
    }

    /// What each part takes in memory.
    pub fn part_bytes(&self) -> &[u64] {
        &self.description.part_bytes
    }

    pub fn source_files(&self) -> &[PathBuf] {
        &self.description.source_files
    }

    pub fn id(&self, node: u32) -> &str {
        str::from_utf8(&self.id_text[span(&self.id_offsets, node)]).unwrap_or_default()
    }

    /// The node's place among [`Self::label_names`].
    pub fn label(&self, node: u32) -> Option<usize> {
        Some(self.labels[node as usize]).filter(|&label| label != NO_LABEL).map(|it| it as usize)
    }

    pub fn label_names(&self) -> &[String] {
        &self.description.labels
    }

    /// Says which of `servers` has a node. They take the parts in turn.
    pub fn server_of(&self, servers: usize) -> impl Fn(u32) -> usize + Send + Sync + use<> {
        let owners = self.owners.clone();
        move |node| owners.get(node as usize).map_or(0, |&part| usize::from(part) % servers)
    }

    /// Reads the parts of one of `servers`, and no others.
    pub fn load_parts(&self, (server, servers): (usize, usize)) -> Result<Parts, DataError> {
        let load = |part: usize| {
            let own_file = self.folder.as_ref().map(|folder| folder.join(part_file(part)));
            let own_file = own_file.map(|path| SectionFile::open(&path)).transpose()?;
            let file = own_file.as_ref().unwrap_or(&self.file);
            if file.description().partition_fingerprint != self.partition_fingerprint() {
                let problem = format!(
                    "is of another graph or partition than {INDEX_FILE}; copy both from one folder"
                );
                return Err(DataError::unusable(file.path.display(), problem));
            }
            Part::load(file, part)
        };
        let parts = 0..self.part_bytes().len();
        let parts = parts.map(|part| (part % servers == server).then(|| load(part)).transpose());
        Ok(Parts {
            parts: parts.collect::<Result<_, _>>()?,
            owners: self.owners.clone(),
            places: self.places.clone(),
            nodes: self.nodes(),
            width: self.summary().features,
            partition_fingerprint: self.partition_fingerprint(),
        })
    }

    pub fn load_all(&self) -> Result<Parts, DataError> {
        self.load_parts((0, 1))
    }

    /// Of a folder, it keeps only the index. Each server finds its part where the folder is.
    pub fn save_snapshot(&self, path: &Path) -> io::Result<()> {
        let copy = |file: &mut File| file.write_all(self.file.bytes());
        cache::save_snapshot(self.folder.is_none().then_some(&*self.file.path), path, copy)
    }
}
