//! A later stage's gRPC service, which queues micro-batches for the stage's thread.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Mutex, PoisonError};

use sparsemill_core::Result;
use sparsemill_core::settings::{ClusterSettings, Settings, Stage};
use sparsemill_proto::wire::stage_server::{self, SERVICE_NAME, StageServer};
use sparsemill_proto::wire::{MicroBatchGradients, MicroBatchMessage};
use sparsemill_proto::{Access, Member, transport};
use sparsemill_worker::Waiter;
use tokio::sync::{mpsc, watch};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::micro_batch::{MAX_MESSAGE_BYTES, MicroBatch, MicroBatchId};
use crate::settings::NcfSettings;
use crate::shape::Shape;

pub type Reply = watch::Sender<Option<MicroBatchGradients>>;
type Awaited = watch::Receiver<Option<MicroBatchGradients>>;

pub struct Arrival {
    pub id: MicroBatchId,
    pub micro_batch: MicroBatch,
    pub reply: Reply,
}

pub struct Upstream {
    /// The first-stage workers whose micro-batches come here.
    pub(super) workers: Vec<u32>,
    pub(super) arrivals: mpsc::Receiver<Arrival>,
    pub(super) waiter: Waiter,
}

impl Upstream {
    /// Calls are taken from now on, and wait until the stage runs.
    pub fn serve(
        listener: TcpListener,
        settings: &Settings,
        (cluster, stage): (&ClusterSettings, &Stage),
        (member, access): (&Member, &Access),
    ) -> Result<Self> {
        let workers = Vec::from_iter(
            (0..cluster.workers).filter(|&worker| stage.process_for(worker) == member.node.rank),
        );
        let (queue, arrivals) = mpsc::channel(workers.len() * cluster.micro_batches as usize);
        let service = Service {
            shape: NcfSettings::of(settings)?.shape,
            group_len: settings.group_len(),
            first_layer: stage.layers.start,
            incarnation: member.welcome.incarnation,
            window: cluster.micro_batches.into(),
            recent: workers.iter().map(|&worker| (worker, Mutex::default())).collect(),
            queue,
        };
        let routes =
            Routes::new(StageServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES));
        let waiter = Waiter::new(Box::pin(member.failed()))?;
        waiter.runtime.spawn(transport::serve(listener, SERVICE_NAME, routes, access.clone()));
        Ok(Self { workers, arrivals, waiter })
    }
}

struct Service {
    shape: Shape,
    group_len: usize,
    first_layer: usize,
    incarnation: u64,
    /// How many micro-batches a worker has out at most.
    window: u64,
    /// By worker and number, for calls that are made again.
    recent: BTreeMap<u32, Mutex<BTreeMap<u64, Awaited>>>,
    queue: mpsc::Sender<Arrival>,
}

impl Service {
    fn admit(&self, message: &MicroBatchMessage) -> Result<Awaited, Status> {
        let id @ MicroBatchId { number, worker } =
            MicroBatchId { number: message.number, worker: message.worker };
        let recent = self.recent.get(&worker).filter(|_| message.incarnation == self.incarnation);
        let recent = recent.ok_or_else(|| {
            Status::failed_precondition("the micro-batch is of another job, or for another process")
        })?;
        let mut recent = recent.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(awaited) = recent.get(&number) {
            return Ok(awaited.clone());
        }
        let next = recent.last_key_value().map_or(0, |(last, _)| last + 1);
        if !(next.saturating_sub(self.window)..next + self.window).contains(&number) {
            return Err(Status::failed_precondition(format!(
                "micro-batch {number} is out of turn; the next is {next}"
            )));
        }
        let micro_batch = MicroBatch::read(message, &self.shape, self.group_len, self.first_layer);
        let micro_batch = micro_batch.ok_or_else(|| {
            Status::invalid_argument("the micro-batch's lengths do not fit this stage")
        })?;
        let (reply, awaited) = watch::channel(None);
        let queued = self.queue.try_send(Arrival { id, micro_batch, reply });
        queued.map_err(|_| Status::unavailable("the stage is not taking micro-batches"))?;
        recent.insert(number, awaited.clone());
        recent.retain(|&other, _| other + self.window > number);
        Ok(awaited)
    }
}

#[tonic::async_trait]
impl stage_server::Stage for Service {
    async fn pass(
        &self,
        request: Request<MicroBatchMessage>,
    ) -> Result<Response<MicroBatchGradients>, Status> {
        let mut awaited = self.admit(&request.into_inner())?;
        let returns =
            awaited.wait_for(Option::is_some).await.ok().and_then(|returns| returns.clone());
        returns.map(Response::new).ok_or_else(|| Status::unavailable("the stage is stopping"))
    }
}
