//! Connects the scheduler's decisions to gRPC streams and a clock.

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use sparsemill_core::metrics::MetricSet;
use sparsemill_core::random::unique_number;
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_core::{Failure, Result, threads};
use sparsemill_proto::wire::scheduler_server::{SERVICE_NAME, Scheduler, SchedulerServer};
use sparsemill_proto::wire::{MemberMessage, SchedulerMessage};
use sparsemill_proto::{Access, HeartbeatTimer, transport};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use crate::members::Connection;
use crate::{Action, Event, FolderTask, Input, Job, TaskResult};

/// A worker's evaluation report may hold several bits for each row of a table, as text.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
const INBOX_MESSAGES: usize = 1024;
const OUTBOX_MESSAGES: usize = 64;
/// A commit, and one task that the job waits for.
const QUEUED_TASKS: usize = 2;
/// How long members get to hear that the job is over.
const STOP_WAIT: Duration = Duration::from_secs(1);

type Outbox = mpsc::Sender<Result<SchedulerMessage, Status>>;
type Announce<'a> = &'a mut dyn FnMut(Event) -> Result<()>;

enum InboxItem {
    Opened(Connection, Outbox),
    Input(Input),
}

/// Lets another thread send the scheduler an [`Input`].
#[derive(Clone)]
pub struct Handle(mpsc::Sender<InboxItem>);

impl Handle {
    /// Does nothing once the scheduler has stopped.
    pub fn send(&self, input: Input) {
        let _ = self.0.blocking_send(InboxItem::Input(input));
    }
}

pub struct Service {
    pub handle: Handle,
    receiver: mpsc::Receiver<InboxItem>,
    tasks: SyncSender<FolderTask>,
}

impl Service {
    /// `writer` does the tasks, on a thread of its own.
    pub fn new(
        mut writer: impl FnMut(FolderTask) -> Result<TaskResult> + Send + 'static,
    ) -> Result<Self> {
        let ((inbox, receiver), (tasks, due)) =
            (mpsc::channel(INBOX_MESSAGES), sync_channel(QUEUED_TASKS));
        let handle = Handle(inbox.clone());
        let work =
            move || due.into_iter().for_each(|task| handle.send(Input::TaskResult(writer(task))));
        threads::spawn("run-writer", work)?;
        Ok(Self { handle: Handle(inbox), receiver, tasks })
    }

    /// Runs until the job ends. A failure of `announce` ends it too.
    pub fn run(
        self,
        (listener, access): (TcpListener, Access),
        model: (&Settings, &MetricSet),
        cluster: &ClusterSettings,
        announce: Announce,
    ) -> Result<()> {
        transport::runtime("scheduler", 1)?.block_on(async {
            let grpc = GrpcService { inbox: self.handle.0.clone(), connections: AtomicU64::new(0) };
            let service = SchedulerServer::new(grpc);
            let routes = Routes::new(service.max_decoding_message_size(MAX_MESSAGE_BYTES));
            tokio::spawn(transport::serve(listener, SERVICE_NAME, routes, access));
            let job = Job::new(model, cluster, unique_number(), Instant::now());
            let mut driver = Driver { job, service: self, outboxes: HashMap::new(), announce };
            let end = driver.run(cluster.timeout).await;
            // A member that does not disconnect in time is frozen or cut off, and cannot be helped.
            let _ = timeout(STOP_WAIT, driver.wait_for_disconnects()).await;
            end
        })
    }
}

struct Driver<'a> {
    job: Job<'a>,
    service: Service,
    outboxes: HashMap<Connection, Outbox>,
    announce: Announce<'a>,
}

impl Driver<'_> {
    async fn run(&mut self, timeout: Duration) -> Result<()> {
        let mut timer = HeartbeatTimer::new(timeout);
        loop {
            if let Some(end) = &self.job.end {
                return end.clone();
            }
            let item = tokio::select! {
                // Heartbeats that have arrived count before anyone is judged silent.
                biased;
                Some(item) = self.service.receiver.recv() => item,
                wakeup = timer.wakeup() => InboxItem::Input(Input::Tick(wakeup)),
            };
            self.take(item);
        }
    }

    async fn wait_for_disconnects(&mut self) {
        while !self.outboxes.is_empty()
            && let Some(item) = self.service.receiver.recv().await
        {
            self.take(item);
        }
    }

    fn take(&mut self, item: InboxItem) {
        let input = match item {
            InboxItem::Opened(connection, outbox) => {
                self.outboxes.insert(connection, outbox);
                return;
            }
            InboxItem::Input(input) => input,
        };
        if let Input::Closed(connection) = input {
            self.outboxes.remove(&connection);
        }
        self.job.handle(input, Instant::now());
        let actions = std::mem::take(&mut self.job.actions).into_iter();
        if let Some(failure) = actions.filter_map(|action| self.act(action).err()).last() {
            self.take(InboxItem::Input(Input::Abort(failure)));
        }
    }

    fn act(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Announce(event) => (self.announce)(event),
            Action::Do(task) => (self.service.tasks.try_send(task))
                .map_err(|_| Failure::run("the thread that writes the run folder has stopped")),
            Action::Send(connection, body) => {
                let message = Ok(SchedulerMessage { body: Some(body) });
                // A member that does not read is disconnected, since no message may be skipped.
                if self.outboxes.get(&connection).is_some_and(|to| to.try_send(message).is_err()) {
                    self.outboxes.remove(&connection);
                }
                Ok(())
            }
        }
    }
}

struct GrpcService {
    inbox: mpsc::Sender<InboxItem>,
    connections: AtomicU64,
}

#[tonic::async_trait]
impl Scheduler for GrpcService {
    async fn attend(
        &self,
        request: Request<Streaming<MemberMessage>>,
    ) -> Result<Response<BoxStream<SchedulerMessage>>, Status> {
        let origin = request.remote_addr().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        let origin = (origin.ip().to_canonical(), origin.port()).into();
        let connection = self.connections.fetch_add(1, Ordering::Relaxed);
        let (outbox, outgoing) = mpsc::channel(OUTBOX_MESSAGES);
        let (inbox, mut incoming) = (self.inbox.clone(), request.into_inner());
        tokio::spawn(async move {
            inbox.send(InboxItem::Opened(connection, outbox)).await?;
            while let Ok(Some(MemberMessage { body })) = incoming.message().await {
                if let Some(body) = body {
                    inbox.send(InboxItem::Input(Input::Message(connection, origin, body))).await?;
                }
            }
            inbox.send(InboxItem::Input(Input::Closed(connection))).await
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(outgoing))))
    }
}
