//! The wire format, connection set-up, and a member's link to the scheduler.
#![doc(hidden)]

mod access;
mod chunks;
mod codec;
mod convert;
mod heartbeat;
pub mod listener;
mod member;
mod membership;
pub mod prometheus;
pub mod streaming;
mod tls;
mod token;
pub mod transport;

pub use access::{Access, is_beyond_loopback};
pub use heartbeat::{HeartbeatTimer, Liveness, Outage, Wakeup, reconnect_timeout};
pub use member::Member;
pub use membership::{JoinRequest, Membership};
pub use token::Token;

/// The messages and services of `sparsemill/v1/*.proto`.
pub mod wire {
    #![allow(clippy::all, clippy::unwrap_used)]
    tonic::include_proto!("sparsemill.v1");
}

/// The most nodes in a request to the graph service, and the most bytes of numbers in its reply.
pub const MAX_GRAPH_NODES: usize = 1 << 20;
pub const MAX_GRAPH_REPLY_BYTES: usize = 64 << 20;

/// The one call that goes through [`streaming`], and not through the generated code.
pub const EXCHANGE_PATH: &str = "/sparsemill.v1.ParameterServer/Exchange";

/// The version of the server's calls, which other programs make too.
pub const PROTOCOL_VERSION: u32 = 1;
/// The version of the protocol among a job's own processes, which must all have the same.
pub const JOB_PROTOCOL_VERSION: u32 = 4;
