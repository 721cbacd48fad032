//! What a process started by `train` tells it: one JSON object per line of stdout.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use sparsemill_core::Failure;
use sparsemill_scheduler::Event;

pub const SUPERVISOR_IS_GONE: &str = "`sparsemill train` has exited";

#[derive(Serialize, Deserialize)]
pub enum Uplink {
    /// The scheduler's address.
    Listening(String),
    Event(Event),
    /// For the user. One that another process has sent already is not shown again.
    Note(String),
    Failed(Failure),
}

pub fn send(message: &Uplink) {
    // If `train` is gone, this process is about to notice and exit.
    if let Ok(line) = serde_json::to_string(message) {
        let _ = writeln!(io::stdout(), "{line}");
    }
}

/// `train` holds the other end of stdin, which the system closes however `train` dies.
pub fn wait_for_supervisor_to_exit() -> Failure {
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    Failure::peer(SUPERVISOR_IS_GONE)
}
