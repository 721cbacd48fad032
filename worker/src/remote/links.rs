//! One long-lived stream to each server, behind calls that block the training thread.

use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::{BoxFuture, FutureExt, Shared};
use futures_util::{StreamExt, stream};
use prost::Message;
use sparsemill_core::Failure;
use sparsemill_proto::wire::parameter_server_client::ParameterServerClient;
use sparsemill_proto::wire::{CreateTableRequest, ExchangeReply, ExchangeRequest, Header};
use sparsemill_proto::{PROTOCOL_VERSION, transport};
use sparsemill_store::TableSpec;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

/// What gRPC puts before each message.
const FRAMING_BYTES: usize = 5;

/// How a worker finds its servers, and who it is to them.
pub struct Contact {
    pub addresses: Vec<String>,
    pub incarnation: u64,
    pub rank: u32,
    pub timeout: Duration,
    /// Ends every wait on a server.
    pub job_failed: BoxFuture<'static, Failure>,
}

struct Link {
    name: String,
    client: ParameterServerClient<Channel>,
    requests: mpsc::Sender<ExchangeRequest>,
    replies: Streaming<ExchangeReply>,
    sequence: u64,
}

pub struct Links {
    links: Vec<Link>,
    header: Header,
    waiter: Waiter,
}

impl Links {
    pub fn connect(contact: Contact) -> Result<Self, Failure> {
        let Contact { addresses, incarnation, rank, timeout, job_failed } = contact;
        let mut waiter =
            Waiter { runtime: transport::runtime("network", 1)?, job_failed: job_failed.shared() };
        let links = addresses
            .iter()
            .enumerate()
            .map(|(rank, address)| waiter.wait(Link::open(rank, address, timeout)));
        let header = Header { protocol_version: PROTOCOL_VERSION, incarnation, rank, sequence: 0 };
        Ok(Self { links: links.collect::<Result<_, _>>()?, header, waiter })
    }

    pub fn create_table(&mut self, server: usize, spec: &TableSpec) -> Result<(), Failure> {
        let Link { name, client, .. } = &mut self.links[server];
        let call = client.create_table(CreateTableRequest::new(self.header, spec));
        self.waiter.wait(async { call.await.map(drop).map_err(|status| failure(name, &status)) })
    }

    /// Does not wait; the server's last reply must have been received. Returns the bytes sent.
    pub fn send(&mut self, server: usize, mut request: ExchangeRequest) -> Result<u64, Failure> {
        let link = &mut self.links[server];
        request.header = Some(Header { sequence: link.sequence, ..self.header });
        link.sequence += 1;
        let bytes = FRAMING_BYTES + request.encoded_len();
        link.requests.try_send(request).map(|()| bytes as u64).map_err(|_| hung_up(&link.name))
    }

    /// A server's next reply, whole, and the bytes that it took.
    pub fn receive(&mut self, server: usize) -> Result<(ExchangeReply, u64), Failure> {
        let Link { name, replies, .. } = &mut self.links[server];
        self.waiter.wait(async {
            let (mut earlier, mut bytes) = (BytesMut::new(), 0);
            loop {
                let part = replies.message().await.map_err(|status| failure(name, &status))?;
                let part = part.ok_or_else(|| hung_up(name))?;
                bytes += (FRAMING_BYTES + part.encoded_len()) as u64;
                if !part.more && earlier.is_empty() {
                    return Ok((part, bytes));
                }
                earlier.extend_from_slice(&part.values);
                if !part.more {
                    return Ok((ExchangeReply { values: earlier.freeze(), ..part }, bytes));
                }
            }
        })
    }
}

impl Link {
    async fn open(rank: usize, address: &str, timeout: Duration) -> Result<Self, Failure> {
        let channel = transport::connect(&format!("server {rank}"), address, timeout).await?;
        let (name, mut client) =
            (format!("server {rank} at {address}"), ParameterServerClient::new(channel));
        let (requests, queued) = mpsc::channel::<ExchangeRequest>(1);
        let parts =
            ReceiverStream::new(queued).flat_map(|request| stream::iter(request.into_parts()));
        let replies = client.exchange(parts).await.map_err(|status| failure(&name, &status))?;
        Ok(Self { name, client, requests, replies: replies.into_inner(), sequence: 0 })
    }
}

struct Waiter {
    runtime: Runtime,
    job_failed: Shared<BoxFuture<'static, Failure>>,
}

impl Waiter {
    /// The wait ends with the job, or when the connection's pings go unanswered.
    fn wait<T>(&mut self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                result = call => result,
                failure = self.job_failed.clone() => Err(failure),
            }
        })
    }
}

fn failure(server: &str, status: &Status) -> Failure {
    let cause = transport::describe(status);
    match status.code() {
        Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal => {
            Failure::peer(format!("lost {server}: {cause}"))
        }
        _ => Failure::run(format!("{server} refused a request: {cause}")),
    }
}

fn hung_up(server: &str) -> Failure {
    Failure::peer(format!("lost {server}: it hung up"))
}
