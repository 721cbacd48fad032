//! The keys that give a graph as two tables.

use std::path::PathBuf;

use super::{DataSettings, Source};
use crate::settings::Resolver;
use crate::settings::check::{Check, as_path, parsed};
use crate::{Result, section};

const EDGES_KEY: &str = "data.edges";
const NODES_KEY: &str = "data.nodes";

section! {
    pub(super) struct Tables in "data" {
        edges: Option<PathBuf> => path(),
        nodes: Option<PathBuf> => path(),
    }
}

fn path() -> impl Check<Option<PathBuf>> {
    parsed("a path", |path| if path.is_null() { Some(None) } else { as_path(path).map(Some) })
}

/// Makes the table of edges the source. `--data` may name it too.
pub(super) fn read_tables(job: &mut Resolver, data: &mut DataSettings) -> Result<()> {
    let Tables { edges, nodes } = job.read()?;
    let mut locate = |key, path: Option<PathBuf>| {
        let path = path.map(|path| job.locate(key, &path)).transpose()?;
        path.iter().for_each(|path| job.record(key, path));
        Result::<_>::Ok(path)
    };
    let (edges, nodes) = (locate(EDGES_KEY, edges)?, locate(NODES_KEY, nodes)?);
    match (edges, &nodes) {
        (Some(_), None) => {
            let problem = "but a graph needs its nodes too; set data.nodes to a table of them";
            return Err(job.complain(EDGES_KEY, problem));
        }
        (None, Some(_)) if !matches!(data.source, Source::Path(_)) => {
            let problem = "but a graph needs its edges too; set data.edges to a table of them";
            return Err(job.complain(NODES_KEY, problem));
        }
        (Some(edges), Some(_)) => {
            let edges = Source::Path(edges);
            if data.source != edges {
                job.refuse("data.source", "beside data.edges, which names the graph")?;
            }
            job.omit("data.source");
            data.source = edges;
        }
        (None, _) => {}
    }
    data.nodes = nodes;
    Ok(())
}
