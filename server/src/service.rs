//! The gRPC service: reads requests off each worker's stream and answers them in order.

use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use sparsemill_core::Failure;
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::wire::parameter_server_server::{
    ParameterServer, ParameterServerServer, SERVICE_NAME,
};
use sparsemill_proto::wire::{
    CreateTableReply, CreateTableRequest, ExchangeReply, ExchangeRequest, Header,
};
use sparsemill_proto::{PROTOCOL_VERSION, transport};
use sparsemill_store::Tick;
use tokio::sync::{oneshot, watch};
use tonic::service::Routes;
use tonic::{Response, Status, Streaming};

use crate::clock::{Progress, StepClock};
use crate::request::{Push, Request};
use crate::tables::{self, Tables};

/// A larger request comes in parts.
const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// The job that a server belongs to.
#[derive(Clone, Copy)]
pub struct JobIdentity {
    /// 0 for a server on its own, whose clients may leave out the header.
    pub incarnation: u64,
    pub workers: u32,
}

/// Serves until it is dropped, or the listener fails.
pub async fn serve(
    listener: TcpListener,
    job: JobIdentity,
    level: SimdLevel,
) -> Result<(), Failure> {
    let state = State {
        job,
        tables: Tables::new(level),
        clock: Mutex::new(StepClock::new(job.workers)),
        progress: watch::Sender::new(Progress::new(job.workers)),
    };
    let service = ParameterServerServer::new(Service(Arc::new(state)))
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    transport::serve(listener, SERVICE_NAME, Routes::new(service)).await
}

struct Service(Arc<State>);

struct State {
    job: JobIdentity,
    tables: Tables,
    clock: Mutex<StepClock<StepPart>>,
    progress: watch::Sender<Progress>,
}

/// One worker's part of a synchronous step.
struct StepPart {
    pushes: Vec<Push>,
    samples: u64,
    applied: oneshot::Sender<Result<(), Status>>,
}

#[tonic::async_trait]
impl ParameterServer for Service {
    type ExchangeStream = BoxStream<'static, Result<ExchangeReply, Status>>;

    async fn create_table(
        &self,
        request: tonic::Request<CreateTableRequest>,
    ) -> Result<Response<CreateTableReply>, Status> {
        self.0.check_header(request.get_ref().header, 0)?;
        self.0.tables.create(request.get_ref().spec().map_err(Status::invalid_argument)?)?;
        Ok(Response::new(CreateTableReply {}))
    }

    async fn exchange(
        &self,
        request: tonic::Request<Streaming<ExchangeRequest>>,
    ) -> Result<Response<Self::ExchangeStream>, Status> {
        let start = (Arc::clone(&self.0), request.into_inner(), 0);
        let replies = stream::try_unfold(start, |(state, mut incoming, sequence)| async move {
            let Some((rank, request)) = state.receive(&mut incoming, sequence).await? else {
                return Ok::<_, Status>(None);
            };
            let parts = state.answer(rank, request).await?.into_parts().map(Ok);
            Ok(Some((stream::iter(parts), (state, incoming, sequence + 1))))
        });
        Ok(Response::new(replies.try_flatten().boxed()))
    }
}

impl State {
    /// Returns the sender's rank.
    fn check_header(&self, header: Option<Header>, sequence: u64) -> Result<u32, Status> {
        if header.is_none() && self.job.incarnation == 0 {
            return Ok(0);
        }
        let header = header.unwrap_or_default();
        let expected = [
            ("protocol_version", header.protocol_version.into(), PROTOCOL_VERSION.into()),
            ("incarnation", header.incarnation, self.job.incarnation),
            ("sequence", header.sequence, sequence),
        ];
        match expected.into_iter().find(|(_, given, expected)| given != expected) {
            Some((field, given, expected)) => Err(Status::failed_precondition(format!(
                "the header's {field} is {given}, but this server expects {expected}"
            ))),
            None => Ok(header.rank),
        }
    }

    /// The next whole request and its sender's rank, or `None` at the end of the stream.
    async fn receive(
        &self,
        incoming: &mut Streaming<ExchangeRequest>,
        sequence: u64,
    ) -> Result<Option<(u32, Request)>, Status> {
        let Some(mut request) = incoming.message().await? else { return Ok(None) };
        let rank = self.check_header(request.header, sequence)?;
        while request.more {
            let cut_off =
                || Status::invalid_argument("the stream ended in the middle of a request");
            let part = incoming.message().await?.ok_or_else(cut_off)?;
            self.check_header(part.header, sequence)?;
            request.absorb(part);
        }
        if request.step.is_some() && rank >= self.job.workers {
            let workers = self.job.workers;
            return Err(Status::invalid_argument(format!(
                "rank {rank} is not below the job's {workers} workers"
            )));
        }
        Ok(Some((rank, Request::check(request, &self.tables)?)))
    }

    async fn answer(&self, rank: u32, request: Request) -> Result<ExchangeReply, Status> {
        match request.tick.filter(|_| request.is_synchronous) {
            Some(tick) => self.step_together(rank, request.pushes, tick).await?,
            None => {
                tables::push(&request.pushes, request.tick)?;
                if let Some(tick) = request.tick {
                    self.progress.send_if_modified(|progress| progress.advance(rank, tick.step));
                }
            }
        }
        // As in `step_together`, the scheduler ends this wait if a worker never comes.
        let mut progress = self.progress.subscribe();
        let caught_up =
            progress.wait_for(|progress| progress.slowest() >= request.await_step).await;
        let slowest_step =
            caught_up.map_err(|_| Status::unavailable("the server is stopping"))?.slowest();
        Ok(ExchangeReply { values: tables::pull(&request.pulls)?, more: false, slowest_step })
    }

    /// The last worker to arrive applies the step for all. If one never does, the scheduler
    /// notices its silence and ends the job, and this wait with it.
    async fn step_together(&self, rank: u32, pushes: Vec<Push>, tick: Tick) -> Result<(), Status> {
        let (applied, outcome) = oneshot::channel();
        let part = StepPart { pushes, samples: tick.samples, applied };
        let panicked = || Status::internal("an earlier request panicked");
        let arrival = self.clock.lock().map_err(|_| panicked())?.arrive(rank, tick.step, part);
        if let Some(mut parts) = arrival.map_err(Status::failed_precondition)? {
            let samples = parts.iter().fold(0u64, |sum, part| sum.saturating_add(part.samples));
            let pushes: Vec<Push> =
                parts.iter_mut().flat_map(|part| part.pushes.drain(..)).collect();
            let result = tables::push(&pushes, Some(Tick { samples, ..tick }));
            self.progress.send_modify(|progress| {
                (0..self.job.workers).for_each(|rank| _ = progress.advance(rank, tick.step));
            });
            // A worker that has hung up no longer needs to know.
            parts.into_iter().for_each(|part| drop(part.applied.send(result.clone())));
        }
        outcome.await.map_err(|_| panicked())?
    }
}
