//! The ways into a graph: parsed and cut once by way of the cache folder, or a folder of parts.

use std::fs::File;
use std::path::{Path, PathBuf};

use sparsemill_core::settings::{DataSettings, OGB_PRODUCTS, Source};

use super::file::SectionFile;
use super::graph::{Graph, INDEX_FILE};
use super::scratch::unwritable;
use super::source::{GraphSource, graph_entries, is_partitioned, refuse_table_settings};
use super::summary::GraphSummary;
use super::write::{Partitioned, write_whole};
use crate::cache::{self, Request};
use crate::download::Limits;
use crate::loader::OGB_VARIABLE;
use crate::read::is_pipe;
use crate::synth::create_folder;
use crate::{DataError, DatasetLoader, Observer};

const PRODUCTS_CREDIT: &str = "from the Open Graph Benchmark, by Hu et al., 2020";
/// About three times the archive.
const MAX_PRODUCTS_BYTES: u64 = 4 << 30;

impl DatasetLoader {
    /// OGB publishes no checksum, but the zip has one for each file, which reading checks.
    pub(crate) fn fetch_products(&self, observer: &dyn Observer) -> Result<PathBuf, DataError> {
        let (name, url) = (format!("{OGB_PRODUCTS}.zip"), format!("{}/products.zip", self.ogb_url));
        let limits = Limits { max_bytes: MAX_PRODUCTS_BYTES, ..self.limits };
        self.download_once(&name, (&url, OGB_VARIABLE), limits, observer, |path, _| {
            graph_entries(path).map(drop).map_err(|_| DataError::Download {
                url: url.clone(),
                path: path.with_file_name(&name),
                cause: "it is no zip with a graph in it".into(),
            })
        })
    }

    /// A graph that is not a folder of parts already is cut into `parts`.
    pub fn open_graph(
        &self,
        settings: &DataSettings,
        parts: usize,
        observer: &dyn Observer,
    ) -> Result<Graph, DataError> {
        let (path, credit) = match &settings.source {
            Source::Path(path) => (path.clone(), None),
            Source::Archive(OGB_PRODUCTS) => {
                (self.fetch_products(observer)?, Some(PRODUCTS_CREDIT))
            }
            other => return Err(DataError::unusable(other, "holds ratings, and no graph")),
        };
        let opened = match folder_of_parts(settings) {
            Some(folder) => refuse_table_settings(settings)
                .and_then(|()| Graph::at(&folder.join(INDEX_FILE)))
                .map(|index| index.with_parts_in(folder)),
            None => GraphSource::locate(&path, settings.nodes.as_deref())
                .and_then(|source| self.open_source(&source, settings, parts, observer)),
        };
        self.prune();
        let mut graph = opened?;
        let summary = &mut graph.description.summary;
        summary.source = settings.source.to_string();
        summary.credit = credit.map(String::from).or(summary.credit.take());
        Ok(graph)
    }

    fn open_source(
        &self,
        source: &GraphSource,
        settings: &DataSettings,
        parts: usize,
        observer: &dyn Observer,
    ) -> Result<Graph, DataError> {
        let files = &source.files();
        // The file has every node, so the job's split does not change it.
        let DataSettings { source: place, table, features, .. } = settings.clone();
        let settings = &DataSettings { source: place, table, features, ..DataSettings::default() };
        let request = |variant| Request { files, variant: Some(variant), settings };
        let variant = format!("graph in {parts} parts");
        if parts > 1
            && let Some(cached) = self.cached(&request(&variant))
        {
            return Ok(cached);
        }
        let whole = self.build(&request("graph"), observer, |file, folder| {
            observer.note(&format!("Reading {}", settings.source));
            let parsed = source.parse(settings)?;
            write_whole(parsed, files.clone(), file).map_err(|cause| unwritable(folder, cause))
        })?;
        if parts == 1 {
            return Ok(whole);
        }
        self.build(&request(&variant), observer, |file, folder| {
            observer.note(&format!("Cutting the graph into {parts} parts"));
            let written = Partitioned::new(&whole, &whole.load_all()?, parts).write_file(file);
            written.map_err(|cause| unwritable(folder, cause))
        })
    }

    fn cache_folder(&self, request: &Request) -> Option<PathBuf> {
        let can_cache = !request.files.iter().any(|file| is_pipe(file));
        self.parsed_folder().filter(|folder| can_cache && cache::make_private(folder).is_ok())
    }

    fn cached(&self, request: &Request) -> Option<Graph> {
        request.load(&self.cache_folder(request)?, |path| Graph::at(path).ok())
    }

    /// `write` gets a file and its folder: the cache's entry if there is none yet, or else a scratch file.
    fn build(
        &self,
        request: &Request,
        observer: &dyn Observer,
        write: impl Fn(&File, &Path) -> Result<(), DataError>,
    ) -> Result<Graph, DataError> {
        if let Some(folder) = &self.cache_folder(request) {
            let open = |path: &Path| Graph::at(path).ok();
            if let Some(graph) =
                request.load_or_build(folder, observer, open, |it| write(it, folder))?
            {
                return Ok(graph);
            }
        }
        let (file, folder) = self.scratch_file()?;
        write(&file, &folder).and_then(|()| Graph::of(SectionFile::of(&file, &folder)?))
    }

    /// Writes a folder with a file for each part, and an index that every process needs.
    pub fn partition_graph(
        &self,
        settings: &DataSettings,
        (parts, out): (usize, &Path),
        observer: &dyn Observer,
    ) -> Result<GraphSummary, DataError> {
        create_folder(out, |folder| {
            let graph = self.open_graph(settings, 1, observer).map_err(std::io::Error::other)?;
            let whole = graph.load_all().map_err(std::io::Error::other)?;
            let mut cut = Partitioned::new(&graph, &whole, parts);
            cut.description.source_files.clear();
            cut.write_folder(folder).map(|()| cut.description.summary)
        })
    }
}

fn folder_of_parts(settings: &DataSettings) -> Option<&Path> {
    match &settings.source {
        Source::Path(path) if settings.nodes.is_none() && is_partitioned(path) => Some(path),
        _ => None,
    }
}

impl Graph {
    fn with_parts_in(mut self, folder: &Path) -> Self {
        self.description.source_files = vec![folder.join(INDEX_FILE)];
        self.folder = Some(folder.into());
        self
    }

    /// Opens what [`Self::save_snapshot`] has written for a job with these settings.
    pub fn open_snapshot(path: &Path, settings: &DataSettings) -> Result<Self, DataError> {
        let mut graph = Self::at(path).map_err(|_| cache::lost_snapshot(path))?;
        graph.description.summary.source = settings.source.to_string();
        Ok(match folder_of_parts(settings) {
            Some(folder) => graph.with_parts_in(folder),
            None => graph,
        })
    }
}
