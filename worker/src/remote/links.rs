//! One long-lived stream to each server, behind calls that block the training thread. A stream that
//! drops is opened again and its request repeated, which the server applies once.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use prost::Message;
use sparsemill_core::settings::ClusterSettings;
use sparsemill_core::{Failure, Result};
use sparsemill_proto::transport::{self, AuthChannel, Backoff, CallError};
use sparsemill_proto::wire::parameter_server_client::ParameterServerClient;
use sparsemill_proto::wire::{
    CreateTableRequest, ExchangeReply, ExchangeRequest, Header, ListKeysReply, ListKeysRequest,
    Push,
};
use sparsemill_proto::{Access, Member, PROTOCOL_VERSION};
use sparsemill_store::TableSpec;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Streaming};

use crate::waiter::Waiter;

/// What gRPC puts before each message.
pub const FRAMING_BYTES: usize = 5;
/// For a request that itself makes each connection fail.
const MAX_SENDINGS: u32 = 100;

/// How a worker finds its servers or its next stage, and who it is to them.
pub struct Contact {
    pub addresses: Vec<String>,
    pub access: Access,
    pub incarnation: u64,
    pub rank: u32,
    pub timeout: Duration,
    /// Ends every wait on a server.
    pub job_failed: BoxFuture<'static, Failure>,
}

impl Contact {
    pub fn of_servers(member: &Member, cluster: &ClusterSettings, access: &Access) -> Self {
        Self {
            addresses: member.welcome.servers.clone(),
            access: access.clone(),
            incarnation: member.welcome.incarnation,
            rank: member.node.rank,
            timeout: cluster.timeout,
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
        let Contact { addresses, access, incarnation, rank, timeout, job_failed } = contact;
        let waiter = Waiter::new(job_failed)?;
        let links = addresses.into_iter().enumerate().map(|(rank, address)| {
            let name: Arc<str> = format!("server {rank} at {address}").into();
            let route = Route { name: Arc::clone(&name), address, access: access.clone(), timeout };
            let stream = waiter.wait(&name, route.open())?;
            Ok(Link { route, stream, sequence: 0, unanswered: None })
        });
        let header = Header {
            protocol_version: PROTOCOL_VERSION,
            incarnation,
            rank,
            sequence: 0,
            session: 1,
        };
        Ok(Self { links: links.collect::<Result<_>>()?, header, waiter })
    }

    pub fn create_table(&mut self, server: usize, spec: &TableSpec) -> Result<()> {
        let (link, request) = (&mut self.links[server], CreateTableRequest::new(self.header, spec));
        let name = Arc::clone(&link.route.name);
        let create = async |stream: &mut Stream| {
            let created = stream.client.create_table(request.clone()).await;
            created.map(drop).map_err(|status| CallError::of_call(&name, &status))
        };
        self.waiter.wait(&name, link.persist(create))
    }

    pub fn list_keys(&mut self, server: usize, request: ListKeysRequest) -> Result<ListKeysReply> {
        let request = ListKeysRequest { header: Some(self.header), ..request };
        let link = &mut self.links[server];
        let name = Arc::clone(&link.route.name);
        let list = async |stream: &mut Stream| {
            let listed = stream.client.list_keys(request.clone()).await;
            listed.map(Response::into_inner).map_err(|status| CallError::of_call(&name, &status))
        };
        self.waiter.wait(&name, link.persist(list))
    }

    /// Does not wait; the server's last reply must have been received. Returns the bytes sent.
    pub fn send(&mut self, server: usize, mut request: ExchangeRequest) -> u64 {
        let link = &mut self.links[server];
        request.header = Some(Header { sequence: link.sequence, ..self.header });
        link.sequence += 1;
        let bytes = FRAMING_BYTES + request.encoded_len();
        link.unanswered = Some(Arc::new(request));
        link.post();
        bytes as u64
    }

    /// A server's next reply, whole, and the bytes that it took.
    pub fn receive(&mut self, server: usize) -> Result<(ExchangeReply, u64)> {
        let link = &mut self.links[server];
        let name = Arc::clone(&link.route.name);
        let reply = self.waiter.wait(&name, link.persist(async |stream| stream.reply().await));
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
    sequence: u64,
    unanswered: Option<Arc<ExchangeRequest>>,
}

impl Link {
    /// If the stream has dropped, waiting for the reply finds that out.
    fn post(&self) {
        self.unanswered
            .iter()
            .for_each(|request| _ = self.stream.requests.try_send(Arc::clone(request)));
    }

    /// Makes `call` on one stream after another, until it is answered.
    async fn persist<T>(
        &mut self,
        call: impl AsyncFn(&mut Stream) -> Result<T, CallError>,
    ) -> Result<T> {
        let (mut sendings, mut backoff) = (1, Backoff::default());
        loop {
            let name = &self.route.name;
            match call(&mut self.stream).await {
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
    name: Arc<str>,
    address: String,
    access: Access,
    timeout: Duration,
}

impl Route {
    async fn open(&self) -> Result<Stream> {
        let (deadline, mut backoff) = (Instant::now() + self.timeout, Backoff::default());
        let mut last_cause = "no answer".into();
        while Instant::now() < deadline {
            match timeout_at(deadline, self.try_to_open()).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(CallError::Refused(failure))) => return Err(failure),
                Ok(Err(CallError::Lost(cause))) => last_cause = cause,
                Err(_) => {}
            }
            backoff.pause().await;
        }
        Err(Failure::peer(format!(
            "cannot reach {} within {} ({last_cause}); check its address, or raise cluster.timeout",
            self.name,
            humantime::format_duration(self.timeout)
        )))
    }

    async fn try_to_open(&self) -> Result<Stream, CallError> {
        let channel =
            transport::dial(&self.name, &self.address, self.timeout, &self.access).await?;
        let (mut client, (requests, queued)) =
            (ParameterServerClient::new(channel), mpsc::channel(1));
        let parts = ReceiverStream::new(queued).flat_map(|request| {
            stream::iter(ExchangeRequest::into_parts(Arc::unwrap_or_clone(request)))
        });
        let called = client.exchange(parts).await;
        let replies =
            called.map_err(|status| CallError::of_call(&self.name, &status))?.into_inner();
        let (whole, received) = mpsc::channel(1);
        let mut reader = JoinSet::new();
        reader.spawn(read_replies(replies, Arc::clone(&self.name), whole));
        Ok(Stream { client, requests, replies: received, _reader: reader })
    }
}

struct Stream {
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
async fn read_replies(
    mut parts: Streaming<ExchangeReply>,
    server: Arc<str>,
    replies: mpsc::Sender<Received>,
) {
    loop {
        let reply = read_reply(&mut parts, &server).await;
        let has_failed = reply.is_err();
        if replies.send(reply).await.is_err() || has_failed {
            return;
        }
    }
}

async fn read_reply(parts: &mut Streaming<ExchangeReply>, server: &str) -> Received {
    let (mut earlier, mut bytes) = (BytesMut::new(), 0);
    loop {
        let part = parts.message().await.map_err(|status| CallError::of_call(server, &status))?;
        let part = part.ok_or_else(CallError::closed)?;
        bytes += (FRAMING_BYTES + part.encoded_len()) as u64;
        if !part.more && earlier.is_empty() {
            return Ok((part, bytes));
        }
        earlier.extend_from_slice(&part.values);
        if !part.more {
            return Ok((ExchangeReply { values: earlier.freeze(), ..part }, bytes));
        }
    }
}
