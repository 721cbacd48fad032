//! The processes of a job: their roles and ranks.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Role {
    Scheduler,
    Server,
    Worker,
    /// A worker of a pipeline's later stage, which has this number.
    Stage(u8),
}

impl Role {
    pub const DAEMONS: [Self; 3] = [Self::Scheduler, Self::Server, Self::Worker];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scheduler => f.write_str("scheduler"),
            Self::Server => f.write_str("server"),
            Self::Worker => f.write_str("worker"),
            Self::Stage(number) => write!(f, "stage {number} worker"),
        }
    }
}

/// As one word, for files and their names.
impl From<Role> for String {
    fn from(role: Role) -> Self {
        if let Role::Stage(number) = role { format!("stage-{number}") } else { role.to_string() }
    }
}

impl TryFrom<String> for Role {
    type Error = String;

    fn try_from(word: String) -> Result<Self, String> {
        let stage = word.strip_prefix("stage-").and_then(|number| number.parse().ok());
        let daemon = Self::DAEMONS.into_iter().find(|role| role.to_string() == word);
        daemon.or(stage.map(Self::Stage)).ok_or(word)
    }
}

/// One process of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId {
    pub role: Role,
    pub rank: u32,
}

impl NodeId {
    pub const SCHEDULER: Self = Self { role: Role::Scheduler, rank: 0 };

    /// For the names of its files.
    pub fn label(self) -> String {
        match self.role {
            Role::Scheduler => self.role.to_string(),
            role => format!("{}-{}", String::from(role), self.rank),
        }
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.role {
            Role::Scheduler => f.write_str("the scheduler"),
            role => write!(f, "{role} {}", self.rank),
        }
    }
}
