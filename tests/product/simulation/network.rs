//! Time, and what is on its way.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sparsemill_core::Signal;
use sparsemill_proto::wire::{ExchangeReply, ExchangeRequest, member_message, scheduler_message};
use sparsemill_scheduler::{FolderTask, TaskResult};

use super::Dice;

/// The scheduler is 0; then come the servers, the workers, and those that replace them.
pub type Node = usize;
pub const SCHEDULER: Node = 0;

/// Tells one sending of a worker's request from all others.
pub type Sending = u64;

pub enum Happening {
    Tick,
    Signal(Signal),
    Crash,
    Freeze(Duration),
    Partition(Duration),
    /// A member's connection to the scheduler drops, with or without either end's being told.
    Cut {
        is_noticed: bool,
    },
    Dial,
    ToScheduler(u64, member_message::Body),
    ToMember(u64, scheduler_message::Body),
    Closed(u64),
    FolderTask(FolderTask),
    TaskResult(TaskResult),
    /// A member has spent its time on some work.
    Wake,
    /// It has made its oldest draft durable.
    Persist,
    Request(Node, Sending, ExchangeRequest),
    Reply(Sending, ExchangeReply),
    /// A worker finds that its stream to a server has dropped.
    Dropped(Sending),
}

pub struct Network<'a> {
    dice: &'a Dice,
    pub now: Instant,
    queue: BTreeMap<(Instant, u64), (Node, Happening)>,
    count: u64,
    /// When each node can be reached again.
    pub healed_at: Vec<Instant>,
    /// Each direction of a connection keeps its order.
    last_arrivals: BTreeMap<(u64, Node), Instant>,
}

impl<'a> Network<'a> {
    pub fn new(dice: &'a Dice) -> Self {
        let (now, queue, last_arrivals) = (Instant::now(), BTreeMap::new(), BTreeMap::new());
        Self { dice, now, queue, count: 0, healed_at: Vec::new(), last_arrivals }
    }

    pub fn next(&mut self) -> (Node, Happening) {
        let ((at, _), next) = self.queue.pop_first().expect("nothing is left to happen");
        self.now = at;
        next
    }

    pub fn at(&mut self, time: Instant, node: Node, happening: Happening) {
        self.count += 1;
        self.queue.insert((time, self.count), (node, happening));
    }

    pub fn within(&mut self, most: Duration, node: Node, happening: Happening) {
        self.at(self.now + self.dice.up_to(most), node, happening);
    }

    /// As TCP does, it holds a message back until a partition has healed.
    pub fn send(&mut self, from: Node, to: Node, connection: Option<u64>, happening: Happening) {
        let delay = Duration::from_millis(if self.dice.one_in(30) { 200 } else { 10 });
        let mut arrival =
            self.now.max(self.healed_at[from]).max(self.healed_at[to]) + self.dice.up_to(delay);
        if let Some(connection) = connection {
            let last = self.last_arrivals.entry((connection, to)).or_insert(arrival);
            arrival = arrival.max(*last);
            *last = arrival;
        }
        self.at(arrival, to, happening);
    }
}
