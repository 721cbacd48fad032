//! A later stage's gRPC service, which queues micro-batches for the stage's thread.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Mutex, PoisonError};

use sparsemill_core::Failure;
use sparsemill_core::settings::{ClusterSettings, Settings, Stage};
use sparsemill_core::shape::Shape;
use sparsemill_proto::wire::stage_server::{self, SERVICE_NAME, StageServer};
use sparsemill_proto::wire::{MicroBatch, MicroBatchReturns};
use sparsemill_proto::{Access, Member, transport};
use tokio::sync::{mpsc, watch};
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::parcel::{MAX_MESSAGE_BYTES, Parcel, Ticket};
use crate::waiter::Waiter;

pub type Reply = watch::Sender<Option<MicroBatchReturns>>;
type Awaited = watch::Receiver<Option<MicroBatchReturns>>;

pub struct Arrival {
    pub ticket: Ticket,
    pub parcel: Parcel,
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
    ) -> Result<Self, Failure> {
        let workers = Vec::from_iter(
            (0..cluster.workers).filter(|&worker| stage.process_for(worker) == member.node.rank),
        );
        let (queue, arrivals) = mpsc::channel(workers.len() * cluster.micro_batches as usize);
        let service = Service {
            shape: settings.model.shape.clone(),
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
    fn admit(&self, message: &MicroBatch) -> Result<Awaited, Status> {
        let ticket @ Ticket { number, worker } =
            Ticket { number: message.number, worker: message.worker };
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
        let parcel = Parcel::read(message, &self.shape, self.group_len, self.first_layer);
        let parcel = parcel.ok_or_else(|| {
            Status::invalid_argument("the micro-batch's lengths do not fit this stage")
        })?;
        let (reply, awaited) = watch::channel(None);
        let queued = self.queue.try_send(Arrival { ticket, parcel, reply });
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
        request: Request<MicroBatch>,
    ) -> Result<Response<MicroBatchReturns>, Status> {
        let mut awaited = self.admit(&request.into_inner())?;
        let returns =
            awaited.wait_for(Option::is_some).await.ok().and_then(|returns| returns.clone());
        returns.map(Response::new).ok_or_else(|| Status::unavailable("the stage is stopping"))
    }
}
