//! One long-lived stream to each server, behind calls that block the training thread.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use prost::Message;
use sparsemill_core::Failure;
use sparsemill_proto::wire::parameter_server_client::ParameterServerClient;
use sparsemill_proto::wire::{CreateTableRequest, ExchangeReply, ExchangeRequest, Header};
use sparsemill_proto::{Member, PROTOCOL_VERSION, transport};
use sparsemill_store::TableSpec;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

/// More than are ever unanswered, so that sending never waits on a server that is itself waiting
/// for its reply to be read.
const QUEUED_REQUESTS: usize = 4;
/// What gRPC puts before each message.
const FRAMING_BYTES: usize = 5;

struct Link {
    name: String,
    client: ParameterServerClient<Channel>,
    requests: mpsc::Sender<ExchangeRequest>,
    replies: Streaming<ExchangeReply>,
    sequence: u64,
}

pub struct Servers<'a> {
    member: &'a Member,
    links: Vec<Link>,
    bytes_moved: u64,
    runtime: Runtime,
}

impl<'a> Servers<'a> {
    pub fn connect(member: &'a Member, timeout: Duration) -> Result<Self, Failure> {
        let runtime = transport::runtime("network", 1)?;
        let addresses = member.welcome.servers.iter().enumerate();
        let links = addresses
            .map(|(rank, address)| wait(&runtime, member, Link::open(rank, address, timeout)));
        Ok(Self { member, links: links.collect::<Result<_, _>>()?, bytes_moved: 0, runtime })
    }

    pub fn count(&self) -> usize {
        self.links.len()
    }

    pub fn bytes_moved(&self) -> u64 {
        self.bytes_moved
    }

    pub fn create_table(&self, spec: &TableSpec) -> Result<(), Failure> {
        self.links.iter().try_for_each(|link| {
            let (mut client, request) =
                (link.client.clone(), CreateTableRequest::new(header(self.member, 0), spec));
            let call = async {
                client.create_table(request).await.map_err(|status| failure(&link.name, &status))
            };
            wait(&self.runtime, self.member, call).map(drop)
        })
    }

    /// Sends each server its request, without waiting.
    pub fn send(&mut self, requests: Vec<ExchangeRequest>) -> Result<(), Failure> {
        for (link, mut request) in self.links.iter_mut().zip(requests) {
            request.header = Some(header(self.member, link.sequence));
            link.sequence += 1;
            self.bytes_moved += (FRAMING_BYTES + request.encoded_len()) as u64;
            link.requests.try_send(request).map_err(|_| hung_up(&link.name))?;
        }
        Ok(())
    }

    /// Waits for a server's next reply, which must fill `targets` exactly.
    pub fn receive(&mut self, server: usize, targets: &mut [&mut [f32]]) -> Result<(), Failure> {
        let Link { name, replies, .. } = &mut self.links[server];
        let mut missing: usize = targets.iter().map(|floats| size_of_val(*floats)).sum();
        let mut targets =
            targets.iter_mut().map(|floats| bytemuck::cast_slice_mut::<f32, u8>(floats));
        let mut target: &mut [u8] = &mut [];
        loop {
            let next = async { replies.message().await.map_err(|status| failure(name, &status)) };
            let reply = wait(&self.runtime, self.member, next)?.ok_or_else(|| hung_up(name))?;
            self.bytes_moved += (FRAMING_BYTES + reply.encoded_len()) as u64;
            missing = missing
                .checked_sub(reply.values.len())
                .filter(|&missing| reply.more || missing == 0)
                .ok_or_else(|| Failure::run(format!("{name} sent a reply of the wrong length")))?;
            let mut values = &reply.values[..];
            while !values.is_empty() {
                if target.is_empty() {
                    target = targets.next().unwrap_or_default();
                }
                let (now, later) = values.split_at(values.len().min(target.len()));
                target.split_off_mut(..now.len()).unwrap_or_default().copy_from_slice(now);
                values = later;
            }
            if !reply.more {
                return Ok(());
            }
        }
    }
}

impl Link {
    async fn open(rank: usize, address: &str, timeout: Duration) -> Result<Self, Failure> {
        let channel = transport::connect(&format!("server {rank}"), address, timeout).await?;
        let (name, mut client) =
            (format!("server {rank} at {address}"), ParameterServerClient::new(channel));
        let (requests, queued) = mpsc::channel::<ExchangeRequest>(QUEUED_REQUESTS);
        let parts =
            ReceiverStream::new(queued).flat_map(|request| stream::iter(request.into_parts()));
        let replies = client.exchange(parts).await.map_err(|status| failure(&name, &status))?;
        Ok(Self { name, client, requests, replies: replies.into_inner(), sequence: 0 })
    }
}

fn header(member: &Member, sequence: u64) -> Header {
    let incarnation = member.welcome.incarnation;
    Header { protocol_version: PROTOCOL_VERSION, incarnation, rank: member.seat.rank, sequence }
}

/// The wait ends with the job, or when the connection's pings go unanswered.
fn wait<T>(
    runtime: &Runtime,
    member: &Member,
    call: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    runtime.block_on(async {
        tokio::select! {
            biased;
            result = call => result,
            end = member.ended() => Err(end.err().unwrap_or_else(|| hung_up("the scheduler"))),
        }
    })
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

fn hung_up(peer: &str) -> Failure {
    Failure::peer(format!("lost {peer}: it hung up"))
}
