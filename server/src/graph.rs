//! The graph service: samples the neighbours of this server's nodes, and reads their features.

use std::sync::Arc;

use bytes::Bytes;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::MAX_FANOUT;
use sparsemill_datasets::graphs::{Neighbours, Parts};
use sparsemill_kernels::prefetch;
use sparsemill_proto::listener::Call;
use sparsemill_proto::wire::graph_server::{Graph, GraphServer};
use sparsemill_proto::wire::{FeaturesReply, FeaturesRequest, SampleReply, SampleRequest};
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use crate::limits::{GRAPH_NODES, GRAPH_REPLY_BYTES};

const WORD_BYTES: usize = size_of::<u32>();
const PREFETCH_ROWS_AHEAD: usize = 8;

/// A server answers its health checks and its tables' calls while it reads its parts.
pub struct GraphLoader(watch::Sender<Option<Arc<Parts>>>);

impl GraphLoader {
    pub fn finish(self, parts: Parts) {
        self.0.send_replace(Some(Arc::new(parts)));
    }
}

pub(crate) struct Service(watch::Receiver<Option<Arc<Parts>>>);

pub(crate) fn service() -> (GraphServer<Service>, GraphLoader) {
    let (loader, loaded) = watch::channel(None);
    let server = GraphServer::new(Service(loaded));
    // A list that is somewhat too long is still read, so that the refusal can name the limit.
    (server.max_decoding_message_size(2 * GRAPH_NODES.most * WORD_BYTES), GraphLoader(loader))
}

impl Service {
    /// Checks what both calls have.
    async fn admit(
        &self,
        fingerprint: u64,
        nodes: &[u8],
    ) -> Result<(Arc<Parts>, Vec<u32>), Status> {
        GRAPH_NODES.check(nodes.len() / WORD_BYTES)?;
        if !nodes.len().is_multiple_of(WORD_BYTES) {
            return Err(Status::invalid_argument("the nodes are not whole 32-bit numbers"));
        }
        let parts = self.0.clone().wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        let parts = parts.ok_or_else(|| Status::unavailable("the graph could not be loaded"))?;
        if fingerprint != parts.partition_fingerprint {
            return Err(Status::failed_precondition(
                "it has another graph, or other parts; give every process the same data",
            ));
        }
        let nodes: Vec<u32> = bytemuck::pod_collect_to_vec(nodes);
        match nodes.iter().find(|&&node| !parts.has(node)) {
            Some(node) => Err(Status::invalid_argument(format!("it does not have node {node}"))),
            None => Ok((parts, nodes)),
        }
    }
}

async fn reserve(call: &Call, words: usize) -> Result<(), Status> {
    GRAPH_REPLY_BYTES.check(words * WORD_BYTES)?;
    call.check_reply(words * WORD_BYTES)?;
    call.reserve_reply(words * WORD_BYTES).await
}

/// Lets a reply own its numbers, so that they are not copied to become bytes.
struct Words<T>(Vec<T>);

impl<T: bytemuck::Pod> AsRef<[u8]> for Words<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

#[tonic::async_trait]
impl Graph for Service {
    async fn sample(
        &self,
        request: Request<SampleRequest>,
    ) -> Result<Response<SampleReply>, Status> {
        let call = Call::of(&request)?;
        call.end_request();
        let SampleRequest { fingerprint, nodes, fanout, seed } = request.into_inner();
        // Drawing takes time by the square of the fanout, but giving whole lists does not.
        if fanout > MAX_FANOUT && fanout != u32::MAX {
            return Err(Status::invalid_argument(format!("the fanout is over {MAX_FANOUT}")));
        }
        let (parts, nodes) = self.admit(fingerprint, &nodes).await?;
        let lens = nodes.iter().map(|&node| 1 + parts.neighbours(node).len().min(fanout as usize));
        reserve(&call, lens.sum()).await?;
        let mut sampled = Neighbours::default();
        parts.sample(&nodes, fanout, Stream::from_state(seed), &mut sampled);
        let [counts, neighbours] =
            [sampled.counts, sampled.nodes].map(|it| Bytes::from_owner(Words(it)));
        Ok(Response::new(SampleReply { counts, neighbours }))
    }

    async fn features(
        &self,
        request: Request<FeaturesRequest>,
    ) -> Result<Response<FeaturesReply>, Status> {
        let call = Call::of(&request)?;
        call.end_request();
        let FeaturesRequest { fingerprint, nodes } = request.into_inner();
        let (parts, nodes) = self.admit(fingerprint, &nodes).await?;
        reserve(&call, nodes.len() * parts.width).await?;
        let mut values = Vec::with_capacity(nodes.len() * parts.width);
        for (at, &node) in nodes.iter().enumerate() {
            if let Some(&ahead) = nodes.get(at + PREFETCH_ROWS_AHEAD) {
                parts.features(ahead).chunks(16).take(8).for_each(|line| prefetch(line.as_ptr()));
            }
            values.extend_from_slice(parts.features(node));
        }
        Ok(Response::new(FeaturesReply { values: Bytes::from_owner(Words(values)) }))
    }
}
