//! The limits on a server's requests, replies and tables. `docs/server.md` states these.

use sparsemill_proto::wire::ExchangeRequest;
use sparsemill_proto::{MAX_GRAPH_NODES, MAX_GRAPH_REPLY_BYTES};
use tonic::Status;

/// A larger request comes in parts.
pub const MESSAGE_BYTES: usize = 64 << 20;
pub const TABLES: Limit = Limit { most: 4096, of: "tables on a server" };
pub const REPLY_BYTES: Limit = Limit { most: 2 << 30, of: "bytes in a reply" };
pub const LISTED_KEYS: Limit = Limit { most: 1 << 18, of: "keys in a part of a listing" };
pub const GRAPH_NODES: Limit = Limit { most: MAX_GRAPH_NODES, of: "nodes in a request" };
pub const GRAPH_REPLY_BYTES: Limit = Limit { most: MAX_GRAPH_REPLY_BYTES, of: "bytes in a reply" };
const REQUEST_BYTES: Limit = Limit { most: 2 << 30, of: "bytes in a request" };
const KEYS: Limit = Limit { most: 1 << 24, of: "keys in a request" };
const LISTS: Limit = Limit { most: 1 << 16, of: "parts, pushes, pulls and watches in a request" };

pub struct Limit {
    pub most: usize,
    of: &'static str,
}

impl Limit {
    pub fn check(&self, count: usize) -> Result<(), Status> {
        let Self { most, of } = *self;
        match count <= most {
            true => Ok(()),
            false => Err(Status::resource_exhausted(format!(
                "the limit is {most} {of}, and this would make {count}"
            ))),
        }
    }
}

/// The size of a request whose parts are arriving.
#[derive(Default)]
pub struct RequestSize {
    bytes: usize,
    keys: usize,
    lists: usize,
}

impl RequestSize {
    pub fn add(&mut self, part: &ExchangeRequest) -> Result<(), Status> {
        let pushes = part.pushes.iter().map(|push| (&push.table, &push.keys));
        let pulls = part.pulls.iter().chain(&part.read_ahead);
        for (table, keys) in pushes.chain(pulls.map(|pull| (&pull.table, &pull.keys))) {
            self.bytes += table.len();
            self.keys += keys.len();
            self.lists += 1;
        }
        self.bytes += part.watches.iter().map(|watch| watch.table.len()).sum::<usize>();
        self.bytes += part.payload_bytes();
        self.lists += 1 + part.watches.len();
        KEYS.check(self.keys).and(LISTS.check(self.lists)).and(REQUEST_BYTES.check(self.bytes))
    }
}
