//! One long-lived stream to each server, behind calls that block the training thread. A stream that
//! drops is opened again and its request repeated, which the server applies once.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use prost::Message;
use sparsemill_core::settings::{ClusterSettings, OnFailure};
use sparsemill_core::{Failure, Result, machine};
use sparsemill_proto::streaming::{self, Messages, PREFIX_BYTES};
use sparsemill_proto::transport::{self, AuthChannel, Backoff, CallError};
use sparsemill_proto::wire::parameter_server_client::ParameterServerClient;
use sparsemill_proto::wire::{
    CreateTableRequest, ExchangeReply, ExchangeRequest, Header, ListKeysReply, ListKeysRequest,
    Push,
};
use sparsemill_proto::{Access, EXCHANGE_PATH, Member, PROTOCOL_VERSION};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Response;

use super::{Addresses, Transport};
use crate::waiter::Waiter;

/// Twice what a server puts in a part of a reply.
const MAX_PART_BYTES: usize = 4 << 20;
/// For a request that itself makes each connection fail.
const MAX_SENDINGS: u32 = 100;

/// How a worker finds its servers or its next stage, and who it is to them.
pub struct Contact {
    pub addresses: Addresses,
    pub access: Access,
    pub incarnation: u64,
    pub rank: u32,
    /// Higher than that of any process that had the rank before.
    pub session: u64,
    /// How long a server may be out of reach.
    pub timeout: Duration,
    /// Whether the process has no more than one core to itself.
    pub has_one_core: bool,
    /// Ends every wait on a server.
    pub job_failed: BoxFuture<'static, Failure>,
}

impl Contact {
    pub fn of_servers(member: &Member, cluster: &ClusterSettings, access: &Access) -> Self {
        // The scheduler may take a whole timeout to find that a server is to be replaced.
        let timeouts = if cluster.on_failure == OnFailure::Replace { 3 } else { 1 };
        Self {
            addresses: member.server_addresses().into(),
            access: access.clone(),
            incarnation: member.welcome.incarnation,
            rank: member.node.rank,
            session: member.welcome.generation,
            timeout: timeouts * cluster.timeout,
            has_one_core: machine::cores() < 2 * member.welcome.workers_on_host as usize,
            job_failed: Box::pin(member.failed()),
        }
    }
}

pub struct Links {
    links: Vec<Link>,
    header: Header,
    waiter: Waiter,
}

impl Links {
    pub fn connect(contact: Contact) -> Result<Self> {
        let Contact {
            addresses,
            access,
            incarnation,
            rank,
            session,
            timeout,
            has_one_core,
            job_failed,
        } = contact;
        let waiter = if has_one_core { Waiter::for_one_core } else { Waiter::new }(job_failed)?;
        let links = (0..addresses.count()).map(|server| {
            let route =
                Route { server, addresses: addresses.clone(), access: access.clone(), timeout };
            let stream = waiter.wait(&format!("server {server}"), route.open())?;
            Ok(Link { route, stream, unanswered: None })
        });
        let header =
            Header { protocol_version: PROTOCOL_VERSION, incarnation, rank, sequence: 0, session };
        Ok(Self { links: links.collect::<Result<_>>()?, header, waiter })
    }
}

impl Transport for Links {
    fn servers(&self) -> usize {
        self.links.len()
    }

    fn header(&self) -> Header {
        self.header
    }

    fn create_table(&mut self, server: usize, request: CreateTableRequest) -> Result<()> {
        let create = async |stream: &mut Stream| {
            let created = stream.client.create_table(request.clone()).await;
            created.map(drop).map_err(|status| CallError::of_call(&stream.name, &status))
        };
        self.links[server].call(&self.waiter, create)
    }

    fn list_keys(&mut self, server: usize, request: ListKeysRequest) -> Result<ListKeysReply> {
        let list = async |stream: &mut Stream| {
            let listed = stream.client.list_keys(request.clone()).await;
            listed
                .map(Response::into_inner)
                .map_err(|status| CallError::of_call(&stream.name, &status))
        };
        self.links[server].call(&self.waiter, list)
    }

    fn send(&mut self, server: usize, request: ExchangeRequest) {
        let link = &mut self.links[server];
        link.unanswered = Some(Arc::new(request));
        self.waiter.send(|| link.post());
    }

    fn receive(&mut self, server: usize) -> Result<(ExchangeReply, u64)> {
        let link = &mut self.links[server];
        let reply = link.call(&self.waiter, async |stream| stream.reply().await);
        match link.unanswered.take() {
            Some(request) if reply.is_err() && !request.pushes.iter().all(Push::is_finite) => {
                Err(Failure::diverged("an update is NaN or infinite"))
            }
            _ => reply,
        }
    }
}

struct Link {
    route: Route,
    stream: Stream,
    unanswered: Option<Arc<ExchangeRequest>>,
}

impl Link {
    /// If the stream has dropped, waiting for the reply finds that out.
    fn post(&self) {
        self.unanswered
            .iter()
            .for_each(|request| _ = self.stream.requests.try_send(Arc::clone(request)));
    }

    fn call<T>(
        &mut self,
        waiter: &Waiter,
        call: impl AsyncFn(&mut Stream) -> Result<T, CallError>,
    ) -> Result<T> {
        waiter.wait(&Arc::clone(&self.stream.name), self.persist(call))
    }

    /// Makes `call` on one stream after another, until it is answered.
    async fn persist<T>(
        &mut self,
        call: impl AsyncFn(&mut Stream) -> Result<T, CallError>,
    ) -> Result<T> {
        let (mut sendings, mut backoff) = (1, Backoff::default());
        loop {
            let (name, address) = (Arc::clone(&self.stream.name), Arc::clone(&self.stream.address));
            let answer = tokio::select! {
                biased;
                answer = call(&mut self.stream) => answer,
                () = self.route.addresses.moved_from(self.route.server, &address) => {
                    Err(CallError::Lost("it is being replaced".into()))
                }
            };
            match answer {
                Ok(answer) => return Ok(answer),
                Err(CallError::Refused(failure)) => return Err(failure),
                Err(CallError::Lost(cause)) if sendings == MAX_SENDINGS => {
                    return Err(Failure::peer(format!("lost {name} again and again: {cause}")));
                }
                Err(CallError::Lost(cause)) => {
                    tracing::info!("connecting again to {name}: {cause}")
                }
            }
            backoff.pause().await;
            self.stream = self.route.open().await?;
            self.post();
            sendings += 1;
        }
    }
}

struct Route {
    server: usize,
    addresses: Addresses,
    access: Access,
    timeout: Duration,
}

impl Route {
    async fn open(&self) -> Result<Stream> {
        loop {
            let address = self.addresses.of(self.server).await;
            tokio::select! {
                stream = self.open_at(&address) => return stream,
                () = self.addresses.moved_from(self.server, &address) => {}
            }
        }
    }

    async fn open_at(&self, address: &str) -> Result<Stream> {
        let name = format!("server {} at {address}", self.server).into();
        let (deadline, mut backoff) = (Instant::now() + self.timeout, Backoff::default());
        let mut last_cause = "no answer".into();
        while Instant::now() < deadline {
            match timeout_at(deadline, self.try_to_open(&name, address)).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(CallError::Refused(failure))) => return Err(failure),
                Ok(Err(CallError::Lost(cause))) => last_cause = cause,
                Err(_) => {}
            }
            backoff.pause().await;
        }
        Err(Failure::peer(format!(
            "cannot reach {name} within {} ({last_cause}); check its address, or raise cluster.timeout",
            humantime::format_duration(self.timeout)
        )))
    }

    async fn try_to_open(&self, name: &Arc<str>, address: &str) -> Result<Stream, CallError> {
        let channel = transport::dial(name, address, self.timeout, &self.access).await?;
        let (client, (requests, queued)) =
            (ParameterServerClient::new(channel.clone()), mpsc::channel(1));
        let parts = ReceiverStream::new(queued).flat_map(|request| {
            stream::iter(ExchangeRequest::into_parts(Arc::unwrap_or_clone(request)))
        });
        let parts = parts.map(|part| streaming::encode(&part));
        let called = streaming::call(channel, EXCHANGE_PATH, parts).await;
        let replies = called.map_err(|status| CallError::of_call(name, &status))?;
        let replies = Messages::new(replies, MAX_PART_BYTES);
        let (whole, received) = mpsc::channel(1);
        let mut reader = JoinSet::new();
        reader.spawn(read_replies(replies, Arc::clone(name), whole));
        let (name, address) = (Arc::clone(name), address.into());
        Ok(Stream { name, address, client, requests, replies: received, _reader: reader })
    }
}

struct Stream {
    name: Arc<str>,
    address: Arc<str>,
    client: ParameterServerClient<AuthChannel>,
    requests: mpsc::Sender<Arc<ExchangeRequest>>,
    replies: mpsc::Receiver<Received>,
    /// Its task ends with the stream.
    _reader: JoinSet<()>,
}

/// A whole reply, and the bytes that it took.
type Received = Result<(ExchangeReply, u64), CallError>;

impl Stream {
    async fn reply(&mut self) -> Received {
        self.replies.recv().await.unwrap_or_else(|| Err(CallError::closed()))
    }
}

/// Reads replies as they come, so that a slow step does not keep a large one in the server's budget.
async fn read_replies(mut parts: Messages, server: Arc<str>, replies: mpsc::Sender<Received>) {
    loop {
        let reply = read_reply(&mut parts, &server).await;
        let has_failed = reply.is_err();
        if replies.send(reply).await.is_err() || has_failed {
            return;
        }
    }
}

async fn read_reply(parts: &mut Messages, server: &str) -> Received {
    let (mut earlier, mut bytes) = (BytesMut::new(), 0);
    loop {
        let part = parts.next().await.map_err(|status| CallError::of_call(server, &status))?;
        let part: ExchangeReply = part.ok_or_else(CallError::closed)?;
        bytes += (PREFIX_BYTES + part.encoded_len()) as u64;
        if !part.more && earlier.is_empty() {
            return Ok((part, bytes));
        }
        earlier.extend_from_slice(&part.values);
        if !part.more {
            return Ok((ExchangeReply { values: earlier.freeze(), ..part }, bytes));
        }
    }
}
