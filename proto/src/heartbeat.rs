//! The rhythm at which a member and the scheduler tell each other that they are alive, and when
//! each gives the other up.

use std::time::{Duration, Instant};

use tokio::time::sleep_until;

const LONGEST_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_UNREMARKED_SILENCE: Duration = Duration::from_secs(5);

/// How long a member puts up with a silent connection before it makes another. That leaves time
/// even if the scheduler has seen this one close.
pub fn patience_with_a_connection(timeout: Duration) -> Duration {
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
        self.due = Instant::now() + LONGEST_INTERVAL.min(self.timeout / 10);
        if delay > self.timeout / 2 { Wakeup::Late } else { Wakeup::OnTime }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outage {
    /// Worth a remark. It is given once for each silence.
    Worrying,
    /// The connection closed, and no other has come. That is more likely a death than silence is,
    /// so it gets half the time.
    Closed,
    Silent,
}

/// When a peer was last heard.
pub struct Liveness {
    heard_at: Instant,
    closed_at: Option<Instant>,
    is_remarked: bool,
}

impl Liveness {
    pub fn new(heard_at: Instant) -> Self {
        Self { heard_at, closed_at: None, is_remarked: false }
    }

    pub fn close(&mut self, now: Instant) {
        self.closed_at.get_or_insert(now);
    }

    pub fn is_closed(&self) -> bool {
        self.closed_at.is_some()
    }

    /// Starts the deadlines anew, after a [`Wakeup::Late`].
    pub fn excuse(&mut self, now: Instant) {
        (self.heard_at, self.closed_at) = (now, self.closed_at.map(|_| now));
    }

    pub fn outage(&mut self, timeout: Duration, now: Instant) -> Option<Outage> {
        let silence = now - self.heard_at;
        if silence > timeout {
            Some(Outage::Silent)
        } else if self.closed_at.is_some_and(|closed_at| now - closed_at > timeout / 2) {
            Some(Outage::Closed)
        } else {
            let is_worrying = silence > LONGEST_UNREMARKED_SILENCE.min(timeout / 2);
            (is_worrying && !std::mem::replace(&mut self.is_remarked, true))
                .then_some(Outage::Worrying)
        }
    }
}
