//! Calls to the servers' graph service. Any number of threads may have calls under way.

use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use prost::Message;
use sparsemill_core::random::Stream;
use sparsemill_core::traffic::Traffic;
use sparsemill_core::{Failure, Result};
use sparsemill_proto::streaming::PREFIX_BYTES;
use sparsemill_proto::transport::{self, AuthChannel, Backoff, CallError};
use sparsemill_proto::wire::graph_client::GraphClient as Stub;
use sparsemill_proto::wire::{FeaturesRequest, SampleRequest};
use sparsemill_proto::{Access, MAX_GRAPH_NODES, MAX_GRAPH_REPLY_BYTES};

use tokio::time::Instant;
use tonic::{Response, Status};

use super::{Addresses, Contact};
use crate::waiter::Waiter;

const WORD_BYTES: usize = size_of::<u32>();
/// A reply of this size is read while it is still in the processor's cache.
const USUAL_REPLY_BYTES: usize = 1 << 20;

pub struct GraphClient {
    addresses: Addresses,
    /// For each server, with the address that it is to. It connects again by itself after a loss.
    channels: Vec<tokio::sync::Mutex<Option<(String, AuthChannel)>>>,
    server_of: Box<dyn Fn(u32) -> usize + Send + Sync>,
    fingerprint: u64,
    access: Access,
    timeout: Duration,
    waiter: Waiter,
    traffic: Mutex<Traffic>,
}

impl GraphClient {
    /// `fingerprint` is that of the graph with its parts, which `server_of` follows.
    pub fn new(
        Contact { addresses, access, timeout, job_failed, .. }: Contact,
        fingerprint: u64,
        server_of: impl Fn(u32) -> usize + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(Self {
            channels: (0..addresses.count()).map(|_| Default::default()).collect(),
            addresses,
            server_of: Box::new(server_of),
            fingerprint,
            access,
            timeout,
            waiter: Waiter::new(job_failed)?,
            traffic: Mutex::default(),
        })
    }

    /// Sets `counts` to how many neighbours each node gets, and `neighbours` to those. A `fanout` of
    /// `u32::MAX` asks for all, and is for a graph whose lists together fit in one reply.
    pub fn sample(
        &self,
        nodes: &[u32],
        (fanout, stream): (u32, Stream),
        (counts, neighbours): (&mut Vec<u32>, &mut Vec<u32>),
    ) -> Result<()> {
        let (fingerprint, seed) = (self.fingerprint, stream.state());
        let words_each = if fanout == u32::MAX { 1 } else { 1 + fanout as usize };
        let replies = self.ask_owners(nodes, words_each, async |mut stub, nodes| {
            stub.sample(SampleRequest { fingerprint, nodes, fanout, seed }).await
        })?;
        let words = |bytes: &Bytes| bytemuck::pod_collect_to_vec::<u8, u32>(bytes);
        let replies = Vec::from_iter(
            replies
                .iter()
                .map(|(places, reply)| (places, words(&reply.counts), words(&reply.neighbours))),
        );
        let mut lists = vec![&[][..]; nodes.len()];
        for (places, counts, neighbours) in &replies {
            let mut rest = &neighbours[..];
            for (at, &place) in places.iter().enumerate() {
                let list = counts.get(at).and_then(|&count| rest.split_off(..count as usize));
                lists[place as usize] = list.ok_or_else(too_short)?;
            }
        }
        counts.clear();
        counts.extend(lists.iter().map(|list| list.len() as u32));
        neighbours.clear();
        lists.into_iter().for_each(|list| neighbours.extend_from_slice(list));
        Ok(())
    }

    /// Sets `rows` to the features of `nodes`.
    pub fn features(&self, nodes: &[u32], rows: &mut [f32]) -> Result<()> {
        let (fingerprint, width) = (self.fingerprint, rows.len() / nodes.len().max(1));
        let replies = self.ask_owners(nodes, width.max(1), async |mut stub, nodes| {
            stub.features(FeaturesRequest { fingerprint, nodes }).await
        })?;
        for (places, reply) in replies {
            if reply.values.len() != places.len() * width * WORD_BYTES {
                return Err(too_short());
            }
            for (place, row) in places.into_iter().zip(reply.values.chunks(width * WORD_BYTES)) {
                bytemuck::cast_slice_mut(&mut rows[place as usize * width..][..width])
                    .copy_from_slice(row);
            }
        }
        self.count(Traffic { rows_pulled: nodes.len() as u64, ..Traffic::default() });
        Ok(())
    }

    /// Sends each server its own nodes, all at once. Returns the replies, each with the places among
    /// `nodes` that it is for.
    fn ask_owners<R: Message>(
        &self,
        nodes: &[u32],
        words_each: usize,
        call: impl AsyncFn(Stub<AuthChannel>, Bytes) -> Result<Response<R>, Status>,
    ) -> Result<Vec<(Vec<u32>, R)>> {
        let mut places = vec![Vec::new(); self.channels.len()];
        (0..).zip(nodes).for_each(|(place, &node)| places[(self.server_of)(node)].push(place));
        let (len, call) =
            ((USUAL_REPLY_BYTES / WORD_BYTES / words_each).clamp(1, MAX_GRAPH_NODES), &call);
        let runs = places
            .iter()
            .enumerate()
            .flat_map(|(server, own)| own.chunks(len).map(move |run| (server, run)));
        let calls = runs.map(|(server, run)| async move {
            let own = Vec::from_iter(run.iter().map(|&place| nodes[place as usize]));
            let own = Bytes::copy_from_slice(bytemuck::cast_slice(&own));
            let reply = self.persist(server, |stub| call(stub, own.clone())).await?;
            let bytes = (2 * PREFIX_BYTES + own.len() + reply.encoded_len()) as u64;
            self.count(Traffic { bytes, requests: 1, ..Traffic::default() });
            Ok((run.to_vec(), reply))
        });
        self.waiter.wait("a server's part of the graph", try_join_all(calls))
    }

    /// Makes `call` again until it is answered, or until it has failed for as long as the timeout.
    async fn persist<R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        server: usize,
        call: impl Fn(Stub<AuthChannel>) -> F,
    ) -> Result<R> {
        let (mut first_loss, mut backoff) = (None, Backoff::default());
        loop {
            let address = &self.addresses.of(server).await;
            let name = &format!("server {server} at {address}");
            let attempt = async {
                let stub = Stub::new(self.channel(server, (name, address)).await?);
                let stub = stub.max_decoding_message_size(2 * MAX_GRAPH_REPLY_BYTES);
                call(stub).await.map_err(|status| CallError::of_call(name, &status))
            };
            let answer = tokio::select! {
                answer = attempt => answer,
                () = self.addresses.moved_from(server, address) => {
                    first_loss = None;
                    continue;
                }
            };
            match answer {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(CallError::Refused(failure)) => return Err(failure),
                Err(CallError::Lost(cause)) => {
                    if first_loss.get_or_insert_with(Instant::now).elapsed() > self.timeout {
                        return Err(Failure::peer(format!(
                            "cannot reach the graph on {name} within {} ({cause}); check its address, \
                             or raise cluster.timeout",
                            humantime::format_duration(self.timeout)
                        )));
                    }
                }
            }
            backoff.pause().await;
        }
    }

    async fn channel(
        &self,
        server: usize,
        (name, address): (&str, &str),
    ) -> Result<AuthChannel, CallError> {
        match &mut *self.channels[server].lock().await {
            Some((known, channel)) if known == address => Ok(channel.clone()),
            other => {
                let channel = transport::dial(name, address, self.timeout, &self.access).await?;
                Ok(other.insert((address.into(), channel)).1.clone())
            }
        }
    }

    pub fn count(&self, more: Traffic) {
        self.traffic.lock().iter_mut().for_each(|traffic| traffic.absorb(&more));
    }

    pub fn take_traffic(&self) -> Traffic {
        self.traffic.lock().map(|mut traffic| std::mem::take(&mut *traffic)).unwrap_or_default()
    }
}

fn too_short() -> Failure {
    Failure::run("a server's reply does not fit the nodes that it was asked for")
}
