//! Connects the scheduler's decisions to gRPC streams and a clock.

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use sparsemill_core::Failure;
use sparsemill_core::random::mix;
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_proto::wire::scheduler_server::{SERVICE_NAME, Scheduler, SchedulerServer};
use sparsemill_proto::wire::{MemberMessage, SchedulerMessage};
use sparsemill_proto::{Beat, Pulse, transport};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use crate::Event;
use crate::job::{Action, Input, Job};
use crate::roster::Connection;

const INBOX_MESSAGES: usize = 1024;
const OUTBOX_MESSAGES: usize = 64;
/// How long members get to hear that the job is over.
const FAREWELL: Duration = Duration::from_secs(1);

type Outbox = mpsc::Sender<Result<SchedulerMessage, Status>>;
type Announce<'a> = &'a mut dyn FnMut(Event) -> Result<(), Failure>;

enum Arrival {
    Opened(Connection, Outbox),
    Input(Input),
}

/// Runs the scheduler until the job ends. A failure of `announce` ends it too.
pub fn serve(
    listener: TcpListener,
    settings: &Settings,
    cluster: &ClusterSettings,
    announce: Announce,
) -> Result<(), Failure> {
    transport::runtime("scheduler", 1)?.block_on(async {
        let (inbox, arrivals) = mpsc::channel(INBOX_MESSAGES);
        let service = SchedulerServer::new(Doorway { inbox, connections: AtomicU64::new(0) });
        tokio::spawn(transport::serve(listener, SERVICE_NAME, Routes::new(service)));
        let job = Job::new(settings, cluster, new_incarnation(), Instant::now());
        let mut driver = Driver { job, arrivals, outboxes: HashMap::new(), announce };
        let end = driver.run(cluster.timeout).await;
        driver.job.stop(&end);
        let told = driver.act();
        // A member that does not hang up in time is frozen or cut off, and cannot be helped.
        let _ = timeout(FAREWELL, driver.wait_for_hang_ups()).await;
        end.and(told)
    })
}

fn new_incarnation() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    mix(since_epoch.as_nanos() as u64 ^ mix(std::process::id().into())).max(1)
}

struct Driver<'a> {
    job: Job<'a>,
    arrivals: mpsc::Receiver<Arrival>,
    outboxes: HashMap<Connection, Outbox>,
    announce: Announce<'a>,
}

impl Driver<'_> {
    async fn run(&mut self, timeout: Duration) -> Result<(), Failure> {
        let mut pulse = Pulse::new(timeout);
        while !self.job.is_finished() {
            let arrival = tokio::select! {
                // Heartbeats that have arrived count before anyone is judged silent.
                biased;
                arrival = self.arrivals.recv() => arrival,
                beat = pulse.beat() => Some(Arrival::Input(if beat == Beat::OnTime { Input::Tick } else { Input::Resumed })),
            };
            let arrival = arrival.ok_or_else(|| Failure::run("the scheduler stopped listening"))?;
            if let Some(input) = self.track(arrival) {
                self.job.handle(input, Instant::now())?;
                self.act()?;
            }
        }
        Ok(())
    }

    async fn wait_for_hang_ups(&mut self) {
        while !self.outboxes.is_empty()
            && let Some(arrival) = self.arrivals.recv().await
        {
            self.track(arrival);
        }
    }

    fn track(&mut self, arrival: Arrival) -> Option<Input> {
        match arrival {
            Arrival::Opened(connection, outbox) => {
                self.outboxes.insert(connection, outbox);
                None
            }
            Arrival::Input(input) => {
                if let Input::Closed(connection) = input {
                    self.outboxes.remove(&connection);
                }
                Some(input)
            }
        }
    }

    fn act(&mut self) -> Result<(), Failure> {
        for action in std::mem::take(&mut self.job.actions) {
            match action {
                Action::Announce(event) => (self.announce)(event)?,
                Action::Send(connection, body) => {
                    let message = Ok(SchedulerMessage { body: Some(body) });
                    // Hanging up on a member that does not read beats skipping a message.
                    if self
                        .outboxes
                        .get(&connection)
                        .is_some_and(|to| to.try_send(message).is_err())
                    {
                        self.outboxes.remove(&connection);
                    }
                }
            }
        }
        Ok(())
    }
}

struct Doorway {
    inbox: mpsc::Sender<Arrival>,
    connections: AtomicU64,
}

#[tonic::async_trait]
impl Scheduler for Doorway {
    type AttendStream = ReceiverStream<Result<SchedulerMessage, Status>>;

    async fn attend(
        &self,
        request: Request<Streaming<MemberMessage>>,
    ) -> Result<Response<Self::AttendStream>, Status> {
        let origin = request.remote_addr().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        let origin = (origin.ip().to_canonical(), origin.port()).into();
        let connection = self.connections.fetch_add(1, Ordering::Relaxed);
        let (outbox, outgoing) = mpsc::channel(OUTBOX_MESSAGES);
        let (inbox, mut incoming) = (self.inbox.clone(), request.into_inner());
        tokio::spawn(async move {
            inbox.send(Arrival::Opened(connection, outbox)).await?;
            while let Ok(Some(MemberMessage { body })) = incoming.message().await {
                if let Some(body) = body {
                    inbox.send(Arrival::Input(Input::Message(connection, origin, body))).await?;
                }
            }
            inbox.send(Arrival::Input(Input::Closed(connection))).await
        });
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}
