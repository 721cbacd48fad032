//! The error that ends a process, in a form that can cross to other processes.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// Bad usage, settings or input.
    Input,
    /// The run itself failed.
    Run,
    /// Another process died, froze or was cut off, so starting the job again may help.
    Peer,
    /// Another process failed, in a way that starting again would not mend.
    Elsewhere,
    /// Whatever started this process has ended it, because of something that it knows better.
    Dismissed,
    Stopped(Signal),
}

/// A request to save and stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    Interrupt,
    Terminate,
    /// The terminal has closed.
    Hangup,
}

impl Signal {
    /// `outcome` says what has become of the work.
    pub fn stopped(self, outcome: impl Display) -> Failure {
        let cause = match self {
            Self::Interrupt => "interrupted by SIGINT",
            Self::Terminate => "stopped by SIGTERM",
            Self::Hangup => "stopped by SIGHUP",
        };
        Failure { kind: FailureKind::Stopped(self), message: format!("{cause}{outcome}") }
    }
}

/// A complete message for the user: the cause and, where there is one, the fix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn input(message: impl Display) -> Self {
        Self { kind: FailureKind::Input, message: message.to_string() }
    }

    pub fn run(message: impl Display) -> Self {
        Self { kind: FailureKind::Run, message: message.to_string() }
    }

    pub fn peer(message: impl Display) -> Self {
        Self { kind: FailureKind::Peer, message: message.to_string() }
    }

    pub fn dismissed(message: impl Display) -> Self {
        Self { kind: FailureKind::Dismissed, message: message.to_string() }
    }

    pub fn diverged(symptom: impl Display) -> Self {
        Self::run(format!("training diverged: {symptom}; lower train.lr"))
    }

    pub fn reading(path: &Path, cause: impl Display) -> Self {
        Self::input(format!("cannot read {}: {cause}", path.display()))
    }

    pub fn writing(path: &Path, cause: impl Display) -> Self {
        Self::run(format!("cannot write {}: {cause}", path.display()))
    }
}
