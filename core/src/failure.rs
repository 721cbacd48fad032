//! The error that ends a process, in a form that can cross to other processes.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// Bad usage, settings or input.
    Input,
    /// The run itself failed.
    Run,
    /// Contact with another process was lost. That process may know the real cause.
    Peer,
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

    pub fn reading(path: &Path, cause: impl Display) -> Self {
        Self::input(format!("cannot read {}: {cause}", path.display()))
    }

    pub fn writing(path: &Path, cause: impl Display) -> Self {
        Self::run(format!("cannot write {}: {cause}", path.display()))
    }
}
