//! The rhythm at which a member and the scheduler tell each other that they are alive.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const LONGEST_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Beat {
    OnTime,
    /// This process was suspended or starved, so a peer's silence meanwhile proves nothing.
    Late,
}

pub struct Pulse {
    timeout: Duration,
    due: Instant,
}

impl Pulse {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, due: Instant::now() }
    }

    pub async fn beat(&mut self) -> Beat {
        sleep_until(self.due).await;
        let delay = self.due.elapsed();
        self.due = Instant::now() + LONGEST_INTERVAL.min(self.timeout / 5);
        if delay > self.timeout / 2 { Beat::Late } else { Beat::OnTime }
    }
}
