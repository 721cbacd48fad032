//! How often a member and the scheduler exchange heartbeats, and when each takes the other for dead.

use std::time::{Duration, Instant};

use tokio::time::sleep_until;

const MAX_INTERVAL: Duration = Duration::from_millis(250);
const MAX_SILENCE_BEFORE_WARNING: Duration = Duration::from_secs(5);

/// How long a member waits on a silent connection before it reconnects. The scheduler allows half
/// of `timeout` after a connection has closed, so a quarter leaves time for that.
pub fn reconnect_timeout(timeout: Duration) -> Duration {
    timeout / 4
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wakeup {
    OnTime,
    /// This process was suspended or starved, so a peer's silence meanwhile proves nothing.
    Late,
}

pub struct HeartbeatTimer {
    timeout: Duration,
    due: Instant,
}

impl HeartbeatTimer {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, due: Instant::now() }
    }

    pub async fn wakeup(&mut self) -> Wakeup {
        sleep_until(self.due.into()).await;
        let delay = self.due.elapsed();
        self.due = Instant::now() + MAX_INTERVAL.min(self.timeout / 10);
        if delay > self.timeout / 2 { Wakeup::Late } else { Wakeup::OnTime }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outage {
    /// The peer has been silent long enough for a warning. This is given once for each silence.
    Suspected,
    /// The connection closed, and no other has come. That suggests a death more than silence does,
    /// so it is given after half of the timeout.
    Closed,
    Silent,
}

/// When a peer was last heard.
pub struct Liveness {
    heard_at: Instant,
    closed_at: Option<Instant>,
    has_warned: bool,
}

impl Liveness {
    pub fn new(heard_at: Instant) -> Self {
        Self { heard_at, closed_at: None, has_warned: false }
    }

    pub fn close(&mut self, now: Instant) {
        self.closed_at.get_or_insert(now);
    }

    pub fn is_closed(&self) -> bool {
        self.closed_at.is_some()
    }

    /// Starts the deadlines anew, after a [`Wakeup::Late`].
    pub fn restart(&mut self, now: Instant) {
        (self.heard_at, self.closed_at) = (now, self.closed_at.map(|_| now));
    }

    pub fn outage(&mut self, timeout: Duration, now: Instant) -> Option<Outage> {
        let silence = now - self.heard_at;
        if silence > timeout {
            Some(Outage::Silent)
        } else if self.closed_at.is_some_and(|closed_at| now - closed_at > timeout / 2) {
            Some(Outage::Closed)
        } else {
            let is_suspect = silence > MAX_SILENCE_BEFORE_WARNING.min(timeout / 2);
            (is_suspect && !std::mem::replace(&mut self.has_warned, true))
                .then_some(Outage::Suspected)
        }
    }
}
