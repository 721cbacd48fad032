//! Where neighbours and features come from: this process's own map of the graph, or the servers.

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{CachePolicy, Capacity, ClusterSettings};
use sparsemill_core::traffic::{MeanAndMax, Traffic};
use sparsemill_datasets::graphs::{Graph, Neighbours, Parts};
use sparsemill_kernels::SimdLevel;
use sparsemill_nn::Bags;
use sparsemill_worker::{Contact, GraphClient, ReadOnlyCache};

use crate::hop::{Hop, aggregate};

/// Bounds the features that one read of the cache may have to fetch.
pub const READ_FLOATS: usize = 1 << 22;

pub enum GraphSource {
    Local(Parts),
    Remote(Box<RemoteGraph>),
}

pub struct RemoteGraph {
    client: GraphClient,
    cache: ReadOnlyCache,
    /// Whether the job has a cache, and so a hit rate.
    is_measured: bool,
}

/// How many nodes' features a worker keeps.
pub fn cached_rows(graph: &Graph, cluster: &ClusterSettings) -> usize {
    let (nodes, width) = (graph.nodes() as usize, graph.summary().features);
    match cluster.cache.map(|cache| cache.capacity).filter(|_| width > 0) {
        None => 0,
        Some(Capacity::Share(share)) => (nodes as f64 * share) as usize,
        Some(Capacity::Bytes(bytes)) => nodes.min(bytes as usize / ReadOnlyCache::row_bytes(width)),
    }
}

impl GraphSource {
    pub fn connect(graph: &Graph, cluster: &ClusterSettings, contact: Contact) -> Result<Self> {
        let server_of = graph.server_of(cluster.servers as usize);
        let policy = cluster.cache.map_or(CachePolicy::Lru, |cache| cache.policy);
        let size = [graph.nodes() as usize, graph.summary().features];
        Ok(Self::Remote(Box::new(RemoteGraph {
            client: GraphClient::new(contact, graph.partition_fingerprint(), server_of)?,
            cache: ReadOnlyCache::new(policy, size, cached_rows(graph, cluster))?,
            is_measured: cluster.cache.is_some(),
        })))
    }

    pub fn sample(
        &self,
        nodes: &[u32],
        fanout: u32,
        stream: Stream,
        out: &mut Neighbours,
    ) -> Result<()> {
        match self {
            Self::Local(parts) => {
                parts.sample(nodes, fanout, stream, out);
                Ok(())
            }
            Self::Remote(remote) => {
                remote.client.sample(nodes, (fanout, stream), (&mut out.counts, &mut out.nodes))
            }
        }
    }

    /// Sets `out` to each target's features, and the mean of its neighbours'. The hop's rows are nodes.
    pub fn aggregate_features(&self, level: SimdLevel, hop: &Hop, out: &mut [f32]) -> Result<()> {
        match self {
            Self::Local(parts) => {
                aggregate(level, hop.bags(), |node| parts.features(node), out);
                Ok(())
            }
            Self::Remote(remote) => remote.aggregate_features(level, hop, out),
        }
    }

    pub fn take_traffic(&self) -> Traffic {
        match self {
            Self::Local(_) => Traffic::default(),
            Self::Remote(remote) => remote.client.take_traffic(),
        }
    }
}

impl RemoteGraph {
    fn aggregate_features(&self, level: SimdLevel, hop: &Hop, mut out: &mut [f32]) -> Result<()> {
        let (mut starts, width) = (&hop.starts[..], out.len() / (hop.starts.len() - 1).max(1));
        while let [first, _, ..] = *starts {
            let bags = starts
                .partition_point(|&start| (start - first) as usize * width <= READ_FLOATS)
                .max(2)
                - 1;
            let (own, sums) =
                (&starts[..=bags], out.split_off_mut(..bags * width).unwrap_or_default());
            let nodes = &hop.rows[first as usize..starts[bags] as usize];
            let misses = self.cache.read(
                nodes,
                |nodes, rows| self.client.features(nodes, rows),
                |rows| {
                    let bags = Bags { starts: own, rows: rows.places, ..hop.bags() };
                    aggregate(level, bags, |place| rows.row(place), sums);
                },
            )?;
            if self.is_measured {
                let cache_age = MeanAndMax { count: nodes.len() as u64, ..MeanAndMax::default() };
                self.client.count(Traffic {
                    cache_age,
                    cache_fetches: misses as u64,
                    ..Traffic::default()
                });
            }
            starts = &starts[bags..];
        }
        Ok(())
    }
}
