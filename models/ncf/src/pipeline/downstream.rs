//! Calls to the next stage. A call that is cut off is made again, and the stage computes it once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use prost::Message;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::settings::{ClusterSettings, Stage};
use sparsemill_core::traffic::Traffic;
use sparsemill_core::{Failure, Result};
use sparsemill_proto::streaming::PREFIX_BYTES;
use sparsemill_proto::transport::{self, AuthChannel, Backoff, CallError};
use sparsemill_proto::wire::stage_client::StageClient;
use sparsemill_proto::wire::{MicroBatchGradients, MicroBatchMessage};
use sparsemill_proto::{Access, Member};
use sparsemill_worker::Waiter;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;

use super::micro_batch::{MAX_MESSAGE_BYTES, MicroBatch, MicroBatchId};

pub type Answer = (MicroBatchId, MicroBatchGradients);

/// As many calls are under way as the first stage has micro-batches out.
pub struct Downstream {
    /// A connection for each first-stage worker whose micro-batches come this way.
    routes: BTreeMap<u32, Arc<Route>>,
    incarnation: u64,
    calls: JoinSet<Result<Answer>>,
    name: String,
    waiter: Arc<Waiter>,
    pub traffic: Traffic,
}

impl Downstream {
    pub fn new(
        stage: &Stage,
        workers: &[u32],
        cluster: &ClusterSettings,
        (member, access): (&Member, &Access),
    ) -> Result<Self> {
        let first = cluster.whole().stages.partition_point(|&number| number < stage.number);
        let route = |&worker: &u32| {
            let node = NodeId { role: Role::Stage(stage.number), rank: stage.process_for(worker) };
            let address =
                member.welcome.stages.get(first + node.rank as usize).cloned().unwrap_or_default();
            let (name, client) = (format!("{node} at {address}"), OnceCell::new());
            (
                worker,
                Arc::new(Route {
                    name,
                    address,
                    access: access.clone(),
                    timeout: cluster.timeout,
                    client,
                }),
            )
        };
        Ok(Self {
            routes: workers.iter().map(route).collect(),
            incarnation: member.welcome.incarnation,
            calls: JoinSet::new(),
            name: format!("stage {}", stage.number),
            waiter: Waiter::new(Box::pin(member.failed()))?.into(),
            traffic: Traffic::default(),
        })
    }

    /// Does not wait.
    pub fn send(&mut self, id: MicroBatchId, micro_batch: MicroBatch) {
        let (message, route) =
            (micro_batch.into_message(id, self.incarnation), Arc::clone(&self.routes[&id.worker]));
        self.traffic.bytes += (PREFIX_BYTES + message.encoded_len()) as u64;
        let call = async move { Ok((id, route.pass(message).await?)) };
        self.calls.spawn_on(call, self.waiter.runtime.handle());
    }

    /// Waits for whichever answer comes next.
    pub fn receive(&mut self) -> Result<Answer> {
        let (start, waiter, name) = (Instant::now(), Arc::clone(&self.waiter), self.name.clone());
        let answer = waiter.wait(&name, self.next_answer());
        self.traffic.wait_seconds += start.elapsed().as_secs_f64();
        answer
    }

    /// Never ends while no call is under way.
    pub async fn next_answer(&mut self) -> Result<Answer> {
        let Some(joined) = self.calls.join_next().await else {
            return std::future::pending().await;
        };
        let (id, returns) = joined.map_err(Failure::run)??;
        self.traffic.bytes += (PREFIX_BYTES + returns.encoded_len()) as u64 + returns.network_bytes;
        Ok((id, returns))
    }
}

struct Route {
    name: String,
    address: String,
    access: Access,
    timeout: Duration,
    /// Once it has connected, it connects again by itself.
    client: OnceCell<StageClient<AuthChannel>>,
}

impl Route {
    async fn pass(&self, message: MicroBatchMessage) -> Result<MicroBatchGradients> {
        if message.encoded_len() > MAX_MESSAGE_BYTES / 2 {
            return Err(Failure::input(
                "a micro-batch takes more than 512 MiB; raise cluster.micro_batches, or lower train.batch_size",
            ));
        }
        let (mut first_loss, mut backoff) = (None, Backoff::default());
        loop {
            let (began, outcome) = (Instant::now(), self.call(message.clone()).await);
            // Dialling gives up after the timeout, so a call that took far longer had reached the stage.
            if began.elapsed() > 2 * self.timeout {
                first_loss = None;
            }
            match outcome {
                Ok(returns) => return Ok(returns),
                Err(CallError::Refused(failure)) => return Err(failure),
                Err(CallError::Lost(cause))
                    if first_loss.get_or_insert_with(Instant::now).elapsed() > self.timeout =>
                {
                    let (name, timeout) = (&self.name, humantime::format_duration(self.timeout));
                    return Err(Failure::peer(format!(
                        "cannot reach {name} within {timeout} ({cause}); check its address, or raise cluster.timeout"
                    )));
                }
                Err(CallError::Lost(_)) => backoff.pause().await,
            }
        }
    }

    async fn call(&self, message: MicroBatchMessage) -> Result<MicroBatchGradients, CallError> {
        let connect = || async {
            let channel =
                transport::dial(&self.name, &self.address, self.timeout, &self.access).await?;
            Ok(StageClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
        };
        let mut client = self.client.get_or_try_init(connect).await?.clone();
        let called = client.pass(message).await;
        called
            .map(tonic::Response::into_inner)
            .map_err(|status| CallError::of_call(&self.name, &status))
    }
}
