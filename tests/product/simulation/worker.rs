//! A worker that adds whole numbers to one row on each server, so that the result is exact. Under
//! `bsp` what it adds depends on what it has read.

use std::collections::BTreeMap;

use bytes::Bytes;
use sparsemill_core::orders::{DataIdentity, Order, Report, StepRange};
use sparsemill_core::settings::{ClusterSettings, Consistency, Settings};
use sparsemill_proto::wire::{
    ExchangeReply, ExchangeRequest, Header, Pull, Push, Step, push::Kind,
};
use sparsemill_proto::{Membership, PROTOCOL_VERSION};

use super::disk::{Disk, Rows};
use super::{EPOCHS, STEPS_PER_EPOCH};

pub const TABLE: &str = "t";
/// Where a checkpoint has the steps that worker 0 has taken, as it would have its users.
const FIRST_HELD_KEY: u64 = 100;
/// How many steps it commits itself to ahead.
const REACH: u64 = 3;

fn gain(cluster: &ClusterSettings, rank: u32, step: u64, read: f32) -> f32 {
    let read = if cluster.consistency == Consistency::Bsp { read as u64 } else { 0 };
    ((read + u64::from(rank) * 5 + step * step) % 11 + 1) as f32
}

pub fn expected_rows(settings: &Settings) -> Rows {
    let cluster = settings.cluster.as_ref().unwrap();
    let step = |row: f32, step| {
        row + (0..cluster.workers).map(|rank| gain(cluster, rank, step, row)).sum::<f32>()
    };
    let row = (1..=u64::from(EPOCHS) * STEPS_PER_EPOCH).fold(0.0, step);
    (0..cluster.servers.into()).map(|key| (key, row)).collect()
}

pub fn pull(key: u64, header: Header) -> ExchangeRequest {
    let pulls = vec![Pull { table: TABLE.into(), keys: vec![key], ..Pull::default() }];
    ExchangeRequest { header: Some(header), pulls, ..ExchangeRequest::default() }
}

pub fn row_in(reply: &ExchangeReply) -> f32 {
    bytemuck::pod_read_unaligned(&reply.values)
}

pub struct Worker<'a> {
    cluster: &'a ClusterSettings,
    header: Header,
    /// With whether its first exchange has been made.
    order: Option<(Order, bool)>,
    steps_taken: u64,
    rows: Rows,
    /// By server.
    pub unanswered: BTreeMap<u64, ExchangeRequest>,
}

impl<'a> Worker<'a> {
    pub fn new(cluster: &'a ClusterSettings, link: &mut Membership) -> Self {
        let welcome = link.welcome.as_ref().unwrap();
        let (incarnation, rank) = (welcome.incarnation, welcome.rank);
        let data = DataIdentity { fingerprint: "0".into(), size: String::new() };
        link.report(&Report::Ready {
            data,
            samples: STEPS_PER_EPOCH,
            steps_per_epoch: STEPS_PER_EPOCH,
        });
        let header = Header {
            protocol_version: PROTOCOL_VERSION,
            incarnation,
            rank,
            sequence: 0,
            session: 1,
        };
        Self {
            cluster,
            header,
            order: None,
            steps_taken: 0,
            rows: Rows::new(),
            unanswered: BTreeMap::new(),
        }
    }

    pub fn take_reply(&mut self, server: u64, reply: &ExchangeReply) {
        self.unanswered.remove(&server);
        self.rows.insert(server, row_in(reply));
    }

    pub fn has_work(&self, link: &Membership) -> bool {
        self.unanswered.is_empty() && (self.order.is_some() || link.order.is_some())
    }

    /// Does the next thing, which may leave requests in `unanswered`.
    pub fn work(&mut self, link: &mut Membership, disk: &mut Disk) {
        let (order, has_begun) =
            self.order.take().unwrap_or_else(|| (link.order.take().unwrap(), false));
        let held_key = FIRST_HELD_KEY + u64::from(self.header.rank);
        let report = match order {
            Order::Load { ref checkpoint, steps } if !has_begun => {
                let saved = checkpoint.as_ref().map(|_| &disk.checkpoint.as_ref().unwrap().1);
                self.steps_taken = saved.map_or(0, |rows| rows[&held_key] as u64);
                assert_eq!(self.steps_taken, steps);
                let step = (steps > 0).then_some(Step { number: steps, ..Step::default() });
                let rows = saved.filter(|_| self.header.rank == 0);
                self.ask(step, 0, |key| Some((Kind::Assign, rows?[&key])));
                return self.order = Some((order, true));
            }
            Order::Train(_) | Order::WriteModel { .. } if !has_begun => {
                self.ask(None, 0, |_| None);
                return self.order = Some((order, true));
            }
            Order::Train(mut range) => {
                let wanted = range.until.min(range.from.steps + REACH);
                if let Some(granted) = link.gate.claim(wanted) {
                    range.until = if granted < wanted { granted } else { range.until };
                    if range.from.steps == range.until {
                        return link.report(&Report::Trained(range.from));
                    }
                    self.step(&mut range);
                }
                return self.order = Some((Order::Train(range), true));
            }
            Order::Evaluate => Report::Evaluated(Default::default()),
            Order::Save { folder } => {
                disk.drafts.entry(folder).or_default().insert(held_key, self.steps_taken as f32);
                Report::Saved(Vec::new())
            }
            Order::WriteModel { .. } if self.header.rank == 0 => {
                disk.model = Some(self.rows.clone());
                Report::Done
            }
            _ => Report::Done,
        };
        link.report(&report);
    }

    fn step(&mut self, range: &mut StepRange) {
        (range.from.steps, range.from.samples) = (range.from.steps + 1, range.from.samples + 1);
        self.steps_taken += 1;
        let (number, cluster, rank) =
            (range.steps_before + range.from.steps, self.cluster, self.header.rank);
        let await_step = match cluster.consistency {
            Consistency::Ssp { staleness } => number.saturating_sub(staleness.into()),
            _ => 0,
        };
        let synchronous = cluster.consistency == Consistency::Bsp;
        let (step, rows) = (Step { number, lr: 0.0, samples: 1, synchronous }, self.rows.clone());
        self.ask(Some(step), await_step, |key| {
            Some((Kind::Add, gain(cluster, rank, number, rows[&key])))
        });
    }

    fn ask(
        &mut self,
        step: Option<Step>,
        await_step: u64,
        change: impl Fn(u64) -> Option<(Kind, f32)>,
    ) {
        for key in 0..self.cluster.servers.into() {
            let pushes = Vec::from_iter(change(key).map(|(kind, value)| Push {
                table: TABLE.into(),
                kind: kind.into(),
                keys: vec![key],
                values: Bytes::copy_from_slice(&value.to_le_bytes()),
                ..Push::default()
            }));
            self.unanswered.insert(
                key,
                ExchangeRequest { pushes, step, await_step, ..pull(key, self.header) },
            );
        }
        self.header.sequence += 1;
    }
}
