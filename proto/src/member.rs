//! A server's or worker's link to the scheduler. It has a thread of its own, so heartbeats go on
//! however long the member computes, and every wait on it ends when the scheduler falls silent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use sparsemill_core::job::{Report, Role, Seat};
use sparsemill_core::settings::{ClusterSettings, Settings};
use sparsemill_core::{Failure, FailureKind};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;

use crate::wire::scheduler_client::SchedulerClient;
use crate::wire::{self, MemberMessage, member_message, scheduler_message};
use crate::{Beat, PROTOCOL_VERSION, Pulse, transport};

const OUTBOX_MESSAGES: usize = 8;
/// How long a failing member waits for the scheduler to take note.
const VERDICT_WAIT: Duration = Duration::from_millis(500);

/// What a process tells the scheduler about itself.
pub struct Application<'a> {
    pub role: Role,
    pub rank: Option<u32>,
    /// Where workers reach a server.
    pub address: String,
    pub settings: &'a Settings,
    pub cluster: &'a ClusterSettings,
}

#[derive(Default)]
struct Heard {
    welcome: Option<wire::Welcome>,
    releases: u64,
    end: Option<Result<(), Failure>>,
}

pub struct Member {
    pub seat: Seat,
    pub welcome: wire::Welcome,
    outbox: mpsc::Sender<MemberMessage>,
    heard: watch::Receiver<Heard>,
    samples: Arc<AtomicU64>,
    has_failed: Arc<AtomicBool>,
    runtime: Runtime,
}

impl Member {
    /// Returns once the whole job has joined.
    pub fn join(application: Application) -> Result<Self, Failure> {
        let runtime = transport::runtime("membership", 1)?;
        let (outbox, outgoing) = mpsc::channel(OUTBOX_MESSAGES);
        let (tell, mut heard) = watch::channel(Heard::default());
        let samples = Arc::new(AtomicU64::new(0));
        let link = Link {
            address: application.cluster.scheduler.clone(),
            timeout: application.cluster.timeout,
            outbox: outbox.clone(),
            samples: Arc::clone(&samples),
            tell,
        };
        link.post(member_message::Body::Join(application.to_wire()));
        runtime.spawn(async move {
            let end = link.attend(outgoing).await;
            link.tell.send_modify(|heard| heard.end = Some(end));
        });
        let welcome = runtime.block_on(wait_for(&mut heard, |heard| heard.welcome.clone()))?;
        let seat = Seat { role: application.role, rank: welcome.rank };
        Ok(Self { seat, welcome, outbox, heard, samples, has_failed: Arc::default(), runtime })
    }

    /// Waits at a barrier until every worker has reported.
    pub fn meet(&self, report: Report) -> Result<(), Failure> {
        let mut heard = self.heard.clone();
        let passed = heard.borrow().releases;
        self.samples.store(0, Ordering::Relaxed);
        self.runtime.block_on(async {
            self.send(member_message::Body::Report(report.into())).await;
            wait_for(&mut heard, |heard| (heard.releases > passed).then_some(())).await
        })
    }

    /// Notes progress for the next heartbeat, and fails if the job has been stopped.
    pub fn progress(&self, samples: u64) -> Result<(), Failure> {
        self.samples.store(samples, Ordering::Relaxed);
        self.heard.borrow().end.clone().unwrap_or(Ok(()))
    }

    /// How the job ends.
    pub fn ended(&self) -> impl Future<Output = Result<(), Failure>> + Send + use<> {
        let mut heard = self.heard.clone();
        async move { wait_for(&mut heard, |heard| heard.end.clone()).await? }
    }

    pub fn wait_for_end(&self) -> Result<(), Failure> {
        self.runtime.block_on(self.ended())
    }

    /// Calls `notify` on another thread if the job fails for a reason other than this member's.
    pub fn on_failure(&self, notify: impl FnOnce(Failure) + Send + 'static) {
        let (ended, has_failed) = (self.ended(), Arc::clone(&self.has_failed));
        self.runtime.spawn(async move {
            ended.await.err().filter(|_| !has_failed.load(Ordering::SeqCst)).map(notify)
        });
    }

    /// Tells the scheduler why this member stops. A lost peer is only a symptom, so for that the
    /// scheduler's account is returned instead.
    pub fn fail(&self, failure: Failure) -> Failure {
        let verdict = || self.runtime.block_on(async { timeout(VERDICT_WAIT, self.ended()).await });
        if failure.kind == FailureKind::Peer
            && let Ok(Err(cause)) = verdict()
        {
            return cause;
        }
        self.has_failed.store(true, Ordering::SeqCst);
        let body = Some(member_message::Body::Failure((&failure).into()));
        if self.outbox.try_send(MemberMessage { body }).is_ok() {
            // Exiting at once could lose the message.
            let _ = verdict();
        }
        failure
    }

    async fn send(&self, body: member_message::Body) {
        tokio::select! {
            // If the link is gone, `heard` says why.
            _ = self.outbox.send(MemberMessage { body: Some(body) }) => {}
            _ = self.ended() => {}
        }
    }
}

async fn wait_for<T>(
    heard: &mut watch::Receiver<Heard>,
    pick: impl Fn(&Heard) -> Option<T>,
) -> Result<T, Failure> {
    let closed = || Failure::peer("the job ended before this process had finished");
    let heard = heard.wait_for(|heard| pick(heard).is_some() || heard.end.is_some()).await;
    let heard = heard.map_err(|_| closed())?;
    pick(&heard).ok_or_else(|| heard.end.clone().and_then(Result::err).unwrap_or_else(closed))
}

impl Application<'_> {
    fn to_wire(&self) -> wire::Join {
        let is_server = self.role == Role::Server;
        let settings = self.settings.shared().into_iter();
        wire::Join {
            protocol_version: PROTOCOL_VERSION,
            role: if is_server { wire::join::Role::Server } else { wire::join::Role::Worker }
                .into(),
            rank: self.rank,
            pid: std::process::id(),
            address: self.address.clone(),
            settings: settings.map(|(key, value)| wire::Setting { key, value }).collect(),
        }
    }
}

struct Link {
    address: String,
    timeout: Duration,
    outbox: mpsc::Sender<MemberMessage>,
    samples: Arc<AtomicU64>,
    tell: watch::Sender<Heard>,
}

impl Link {
    /// Drops the message if the queue is full, as the scheduler is then not listening anyway.
    fn post(&self, body: member_message::Body) {
        let _ = self.outbox.try_send(MemberMessage { body: Some(body) });
    }

    async fn attend(&self, outgoing: mpsc::Receiver<MemberMessage>) -> Result<(), Failure> {
        let channel = transport::connect("the scheduler", &self.address, self.timeout).await?;
        let mut client = SchedulerClient::new(channel);
        let call = timeout(self.timeout, client.attend(ReceiverStream::new(outgoing))).await;
        let call = call.map_err(|_| self.silent())?;
        let mut incoming =
            call.map_err(|status| self.lost(&transport::describe(&status)))?.into_inner();
        let mut pulse = Pulse::new(self.timeout);
        let mut last_heard = Instant::now();
        loop {
            tokio::select! {
                biased;
                message = incoming.message() => {
                    let message = message.map_err(|status| self.lost(&transport::describe(&status)))?;
                    last_heard = Instant::now();
                    if let Some(end) = self.hear(message.ok_or_else(|| self.lost("it hung up"))?) {
                        return end;
                    }
                }
                beat = pulse.beat() => {
                    if beat == Beat::Late {
                        last_heard = Instant::now();
                    } else if last_heard.elapsed() > self.timeout {
                        return Err(self.silent());
                    }
                    let samples = self.samples.load(Ordering::Relaxed);
                    self.post(member_message::Body::Heartbeat(wire::Heartbeat { samples }));
                }
            }
        }
    }

    fn hear(&self, message: wire::SchedulerMessage) -> Option<Result<(), Failure>> {
        match message.body? {
            scheduler_message::Body::Heartbeat(_) => {}
            scheduler_message::Body::Welcome(welcome) => {
                self.tell.send_modify(|heard| heard.welcome = Some(welcome));
            }
            scheduler_message::Body::Release(_) => {
                self.tell.send_modify(|heard| heard.releases += 1)
            }
            scheduler_message::Body::Stop(stop) => {
                return Some(stop.failure.map_or(Ok(()), |failure| Err(failure.into())));
            }
        }
        None
    }

    fn lost(&self, cause: &str) -> Failure {
        Failure::peer(format!("lost the scheduler at {}: {cause}", self.address))
    }

    fn silent(&self) -> Failure {
        let timeout = humantime::format_duration(self.timeout);
        self.lost(&format!("it has been silent for {timeout} (cluster.timeout)"))
    }
}
