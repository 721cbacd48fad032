//! A server's or worker's link to the scheduler. It has a thread of its own, so heartbeats go on
//! however long the member computes, and every wait on it ends when the scheduler falls silent.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use futures_util::stream;
use sparsemill_core::node::NodeId;
use sparsemill_core::orders::{EpochStats, Order, Report};
use sparsemill_core::{Failure, FailureKind, Result, Signal};
use sparsemill_store::checkpoint::Draft;
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use crate::prometheus::Metric;
use crate::transport::{self, Backoff, CallError};
use crate::wire::scheduler_client::SchedulerClient;
use crate::wire::{self, MemberMessage};
use crate::{Access, HeartbeatTimer, JoinRequest, Membership, reconnect_timeout};

/// How long a failing member waits for the scheduler to stop the job.
const STOP_WAIT: Duration = Duration::from_millis(500);

type Shared = watch::Sender<Membership>;

pub struct Member {
    pub node: NodeId,
    pub welcome: wire::Welcome,
    state: Shared,
    persisting: Mutex<Option<JoinHandle<()>>>,
    runtime: Runtime,
}

impl Member {
    /// Returns once the whole job has joined.
    pub fn join(request: JoinRequest, access: &Access) -> Result<Self> {
        let (runtime, role, cluster) =
            (transport::runtime("membership", 1)?, request.role, request.cluster);
        let state = Shared::new(Membership::new(request, Instant::now()));
        let link = Link {
            address: cluster.scheduler.clone(),
            timeout: cluster.timeout,
            access: access.clone(),
            state: state.clone(),
        };
        runtime.spawn(link.run());
        let welcome = runtime.block_on(wait_for(&state, |state| state.welcome.clone()))?;
        Ok(Self {
            node: NodeId { role, rank: welcome.rank },
            welcome,
            state,
            persisting: Mutex::default(),
            runtime,
        })
    }

    pub fn report(&self, report: &Report) {
        self.state.send_modify(|state| state.report(report));
    }

    pub fn next_order(&self) -> Result<Order> {
        self.runtime.block_on(wait_for(&self.state, |state| match &state.end {
            Some(end) => end.is_ok().then_some(Order::Exit),
            None => state.order.take(),
        }))
    }

    /// As [`Membership::claim`], but it waits for the answer.
    pub fn claim(&self, steps: u64, done: &EpochStats) -> Result<u64> {
        let claim = |state: &mut Membership| state.claim(steps, done);
        poll(&self.state, claim)
            .unwrap_or_else(|| self.runtime.block_on(wait_for(&self.state, claim)))
    }

    /// Makes the pieces of the current order durable on another thread, and then tells the scheduler.
    pub fn persist(&self, draft: Draft) {
        let (state, order) = (self.state.clone(), self.state.borrow().order_number);
        let mut latest = self.persisting.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = latest.take();
        *latest = Some(self.runtime.spawn(async move {
            // An abandoned draft is removed once the next is committed, so it must be out of use by then.
            OptionFuture::from(earlier).await;
            let persisted =
                spawn_blocking(|| draft.persist()).await.map_err(Failure::run).flatten();
            state.send_modify(|state| match persisted {
                Ok(()) => state.note_persisted(order),
                Err(failure) => state.fail(&failure),
            });
        }));
    }

    /// The servers' addresses, which change when one is replaced.
    pub fn server_addresses(&self) -> watch::Receiver<Vec<String>> {
        let (addresses, watched) = watch::channel(self.welcome.servers.clone());
        let mut changes = self.state.subscribe();
        self.runtime.spawn(async move {
            loop {
                let latest =
                    changes.borrow_and_update().welcome.clone().unwrap_or_default().servers;
                addresses.send_if_modified(|known| std::mem::replace(known, latest) != *known);
                if changes.changed().await.is_err() {
                    return;
                }
            }
        });
        watched
    }

    /// Completes when the job ends, with its failure, or with one that says it ended too soon.
    pub fn failed(&self) -> impl Future<Output = Failure> + Send + use<> {
        let state = self.state.clone();
        async move {
            let Err(failure) = wait_for(&state, |_| None::<std::convert::Infallible>).await;
            failure
        }
    }

    pub fn is_job_done(&self) -> bool {
        self.state.borrow().end == Some(Ok(()))
    }

    /// Calls `notify` on another thread if the job fails for a reason other than this member's.
    pub fn on_failure(&self, notify: impl FnOnce(Failure) + Send + 'static) {
        let (failed, state) = (self.failed(), self.state.clone());
        self.runtime.spawn(async move {
            let failure = failed.await;
            let is_foreign = |state: &Membership| !state.has_failed() && state.end != Some(Ok(()));
            if is_foreign(&state.borrow()) {
                notify(failure);
            }
        });
    }

    /// Returns a function that gives a worker's metrics.
    pub fn gauges(&self) -> impl Fn() -> Vec<Metric> + Send + Sync + use<> {
        let state = self.state.clone();
        move || {
            let samples = state.borrow().done.samples as f64;
            let help = "This worker's samples of the current epoch.";
            vec![Metric::new("worker_epoch_samples", help, samples)]
        }
    }

    /// A function that asks the job to save and stop.
    pub fn stopper(&self) -> impl Fn(Signal) + Send + use<> {
        let state = self.state.clone();
        move |signal| state.send_modify(|state| state.forward_signal(signal))
    }

    /// Tells the scheduler why this member stops. A lost peer is only a symptom, so for that the
    /// scheduler's own failure is returned instead, if it has one.
    pub fn fail(&self, failure: Failure) -> Failure {
        let job_failure =
            || self.runtime.block_on(async { timeout(STOP_WAIT, self.failed()).await });
        if failure.kind == FailureKind::Peer
            && let Ok(cause) = job_failure()
        {
            return cause;
        }
        self.state.send_modify(|state| state.fail(&failure));
        // Exiting at once could lose the message.
        let _ = job_failure();
        failure
    }
}

/// Returns what `pick` gives, or else the job's end as a failure. It notifies no subscriber.
fn poll<T>(
    state: &Shared,
    mut pick: impl FnMut(&mut Membership) -> Option<T>,
) -> Option<Result<T>> {
    let too_soon = || Failure::peer("the job ended before this process had finished");
    let mut found = None;
    state.send_if_modified(|state| {
        let failure = |end: Result<(), _>| Err(end.err().unwrap_or_else(too_soon));
        found = pick(state).map(Ok).or_else(|| state.end.clone().map(failure));
        false
    });
    found
}

async fn wait_for<T>(
    state: &Shared,
    mut pick: impl FnMut(&mut Membership) -> Option<T>,
) -> Result<T> {
    let mut changes = state.subscribe();
    loop {
        if let Some(found) = poll(state, &mut pick) {
            return found;
        }
        // It fails only when there is no sender, and `state` is one.
        let _ = changes.changed().await;
    }
}

struct Link {
    address: String,
    timeout: Duration,
    access: Access,
    state: Shared,
}

impl Link {
    async fn run(self) {
        let tick = async {
            let mut timer = HeartbeatTimer::new(self.timeout);
            loop {
                let wakeup = timer.wakeup().await;
                self.state.send_modify(|state| state.tick(wakeup, Instant::now()));
            }
        };
        tokio::select! {
            biased;
            _ = wait_for(&self.state, |_| None::<()>) => {}
            () = self.stay_connected() => {}
            () = tick => {}
        }
    }

    async fn stay_connected(&self) {
        let (mut backoff, mut last_cause) = (Backoff::default(), None);
        loop {
            match self.run_connection().await {
                Ok(()) => {}
                Err(CallError::Refused(failure)) => {
                    return self.state.send_modify(|state| state.finish(Err(failure)));
                }
                Err(CallError::Lost(cause)) => {
                    if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                        tracing::info!("waiting for the scheduler at {}: {cause}", self.address);
                    }
                    self.state.send_modify(|state| state.lose_connection(cause, Instant::now()));
                }
            }
            backoff.pause().await;
        }
    }

    /// Returns `Ok` if the connection has been silent for too long.
    async fn run_connection(&self) -> Result<(), CallError> {
        let peer = format!("the scheduler at {}", self.address);
        let limit = reconnect_timeout(self.timeout);
        let call = async {
            let channel = transport::dial(&peer, &self.address, self.timeout, &self.access).await?;
            self.state.send_modify(Membership::begin_connection);
            let attempt = self.state.borrow().attempt();
            let outgoing = stream::unfold((self.state.clone(), attempt), next_message);
            let called = SchedulerClient::new(channel).attend(outgoing).await;
            called.map_err(|status| CallError::of_call(&peer, &status))
        };
        let Ok(called) = timeout(limit, call).await else { return Ok(()) };
        let mut incoming = called?.into_inner();
        while let Ok(message) = timeout(limit, incoming.message()).await {
            let message = message.map_err(|status| CallError::of_call(&peer, &status))?;
            if let Some(body) = message.ok_or_else(CallError::closed)?.body {
                self.state.send_modify(|state| state.receive(body, Instant::now()));
            }
        }
        Ok(())
    }
}

/// A connection that has been replaced must not take the next one's messages.
async fn next_message((state, attempt): (Shared, u64)) -> Option<(MemberMessage, (Shared, u64))> {
    let take = |state: &mut Membership| match state.attempt() == attempt {
        true => state.outbox.pop_front().map(Some),
        false => Some(None),
    };
    let body = wait_for(&state, take).await.ok()??;
    Some((MemberMessage { body: Some(body) }, (state, attempt)))
}
