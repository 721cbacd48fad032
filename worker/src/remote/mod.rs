//! A worker's dealings with the servers: what each consistency puts in a request, and the figures.

mod addresses;
mod graph;
mod links;
mod push_pull;
mod router;

use std::time::Instant;

use prost::Message;
use sparsemill_core::Result;
use sparsemill_core::settings::Consistency;
use sparsemill_core::sharding::Sharding;
use sparsemill_core::traffic::Traffic;
use sparsemill_proto::streaming::PREFIX_BYTES;
use sparsemill_proto::wire;
use sparsemill_store::{OptimizerStep, TableSpec};

pub use self::addresses::Addresses;
pub use self::graph::GraphClient;
pub use self::links::{Contact, Links};
pub use self::push_pull::PushPull;
use self::router::Router;

/// Carries requests to the servers, and sends each again until it is answered.
pub trait Transport {
    fn servers(&self) -> usize;

    /// Who this worker is to them.
    fn header(&self) -> wire::Header;

    fn create_table(&mut self, server: usize, request: wire::CreateTableRequest) -> Result<()>;

    fn list_keys(
        &mut self,
        server: usize,
        request: wire::ListKeysRequest,
    ) -> Result<wire::ListKeysReply>;

    /// Does not wait; the server's last reply must have been received.
    fn send(&mut self, server: usize, request: wire::ExchangeRequest);

    /// A server's next reply, whole, and the bytes that it took.
    fn receive(&mut self, server: usize) -> Result<(wire::ExchangeReply, u64)>;
}

/// When an exchange takes place.
#[derive(Clone, Copy)]
pub enum ExchangeKind {
    /// Tells every server how far this worker had come when it started.
    Start {
        step: u64,
    },
    /// Within a step range: after the step `finished`, or before the first.
    Step {
        finished: Option<OptimizerStep>,
        pulls_for: u64,
    },
    /// Tells every server how far this worker has come, unless each step has.
    EndOfRange {
        step: u64,
    },
    Transfer,
}

pub struct ServerClient<T: ?Sized = dyn Transport> {
    links: Box<T>,
    /// By server, that of the next request.
    sequences: Vec<u64>,
    router: Router,
    consistency: Consistency,
    /// The exchange in flight, and the servers that it went to.
    awaited: Option<ExchangeKind>,
    asked: Vec<usize>,
    traffic: Traffic,
}

impl<T: Transport + ?Sized> ServerClient<T> {
    /// Creates each table's shards.
    pub fn new(
        mut links: Box<T>,
        specs: &[TableSpec],
        sharding: Sharding,
        consistency: Consistency,
    ) -> Result<Self> {
        let router = Router::new(specs, sharding, links.servers());
        for (server, spec) in router.shards() {
            links.create_table(server, wire::CreateTableRequest::new(links.header(), &spec))?;
        }
        Ok(Self {
            sequences: vec![0; links.servers()],
            links,
            router,
            consistency,
            awaited: None,
            asked: Vec::new(),
            traffic: Traffic::default(),
        })
    }

    /// Whether a step's rows may be read while the step before it is computed.
    pub(crate) fn overlaps(&self) -> bool {
        !matches!(self.consistency, Consistency::Bsp | Consistency::Ssp { staleness: 0 })
    }

    /// Empties `push_pull`, one for each table, into a request to each server that needs one.
    pub(crate) fn send(&mut self, push_pull: &mut [PushPull], kind: ExchangeKind) {
        self.traffic.rows_pushed += push_pull.iter().map(PushPull::rows_pushed).sum::<u64>();
        self.traffic.rows_pulled += push_pull.iter().map(PushPull::rows_pulled).sum::<u64>();
        let (step, await_step, is_for_all) = self.terms(kind);
        self.asked.clear();
        for (server, request) in self.router.route(push_pull).into_iter().enumerate() {
            if is_for_all || request != wire::ExchangeRequest::default() {
                let header =
                    Some(wire::Header { sequence: self.sequences[server], ..self.links.header() });
                let request = wire::ExchangeRequest { header, step, await_step, ..request };
                self.sequences[server] += 1;
                self.traffic.bytes += (PREFIX_BYTES + request.encoded_len()) as u64;
                self.links.send(server, request);
                self.traffic.requests += 1;
                self.asked.push(server);
            }
        }
        self.awaited = Some(kind);
    }

    /// The step to name, the step to wait for, and whether even idle servers must hear of it.
    fn terms(&self, kind: ExchangeKind) -> (Option<wire::Step>, u64, bool) {
        let synchronous = self.consistency == Consistency::Bsp;
        match kind {
            ExchangeKind::Step {
                finished: Some(OptimizerStep { step, lr, samples }),
                pulls_for,
            } => {
                let await_step = match self.consistency {
                    Consistency::Ssp { staleness } => {
                        (pulls_for - 1).saturating_sub(staleness.into())
                    }
                    _ => 0,
                };
                (
                    Some(wire::Step { number: step, lr, samples, synchronous }),
                    await_step,
                    self.consistency != Consistency::Asp,
                )
            }
            ExchangeKind::EndOfRange { .. } if self.consistency != Consistency::Asp => {
                (None, 0, false)
            }
            ExchangeKind::Start { step } | ExchangeKind::EndOfRange { step } if step > 0 => {
                (Some(wire::Step { number: step, ..wire::Step::default() }), 0, true)
            }
            _ => (None, 0, false),
        }
    }

    /// Waits for the exchange in flight and puts its rows in `push_pull`. Returns whether there was one.
    pub(crate) fn receive(&mut self, push_pull: &mut [PushPull]) -> Result<bool> {
        let Some(kind) = self.awaited.take() else { return Ok(false) };
        self.router.make_room(push_pull);
        for &server in &self.asked {
            let start = Instant::now();
            let (reply, bytes) = self.links.receive(server)?;
            self.traffic.wait_seconds += start.elapsed().as_secs_f64();
            self.traffic.bytes += bytes;
            self.router.deliver(server, &reply, push_pull)?;
            if let ExchangeKind::Step { pulls_for, .. } = kind
                && !reply.values.is_empty()
            {
                self.traffic.staleness.record((pulls_for - 1).saturating_sub(reply.slowest_step));
            }
        }
        Ok(true)
    }

    pub(crate) fn exchange(
        &mut self,
        push_pull: &mut [PushPull],
        kind: ExchangeKind,
    ) -> Result<()> {
        self.send(push_pull, kind);
        self.receive(push_pull).map(drop)
    }

    /// What the servers say together, for one of `parts` parts of a table's keys.
    pub(crate) fn list_keys(
        &mut self,
        table: usize,
        part: u64,
        parts: u64,
    ) -> Result<wire::ListKeysReply> {
        let ((name, mut servers), mut all) =
            (self.router.holders_of_keys(table), wire::ListKeysReply::default());
        let request = wire::ListKeysRequest {
            header: Some(self.links.header()),
            table: name.into(),
            part,
            parts,
        };
        servers.try_for_each(|server| {
            let reply = self.links.list_keys(server, request.clone())?;
            all.keys.extend(reply.keys);
            all.rows += reply.rows;
            Result::<()>::Ok(())
        })?;
        Ok(all)
    }

    pub(crate) fn wait_seconds(&self) -> f64 {
        self.traffic.wait_seconds
    }

    pub(crate) fn take_traffic(&mut self) -> Traffic {
        std::mem::take(&mut self.traffic)
    }
}
