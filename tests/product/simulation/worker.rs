//! The real worker, in a coroutine that gives way whenever it would wait or spend time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use corosensei::{Coroutine, CoroutineResult, Yielder};
use sparsemill_core::Result;
use sparsemill_core::orders::{EpochStats, Order, Report};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::wire::{
    CreateTableRequest, ExchangeReply, ExchangeRequest, Header, ListKeysReply, ListKeysRequest,
};
use sparsemill_proto::{Membership, PROTOCOL_VERSION};
use sparsemill_store::checkpoint::{CheckpointDir, Draft};
use sparsemill_worker::{Assignment, CpuCompute, SchedulerLink, Transport, sampled_steps};

use super::model::Counter;

/// What a member shares with the simulation.
pub struct Port {
    pub link: Membership,
    /// By server.
    pub unanswered: BTreeMap<usize, ExchangeRequest>,
    pub replies: BTreeMap<usize, ExchangeReply>,
    pub to_create: Option<(usize, CreateTableRequest)>,
    /// With the numbers of their orders.
    pub drafts: Vec<(u64, Draft)>,
}

impl Port {
    pub fn new(link: Membership) -> Rc<RefCell<Self>> {
        let (unanswered, replies, to_create, drafts) = Default::default();
        Rc::new(RefCell::new(Self { link, unanswered, replies, to_create, drafts }))
    }
}

#[derive(PartialEq)]
pub enum Pause {
    Working,
    Waiting,
}

/// Dropping it is the end of its process.
pub struct Worker(Coroutine<(), Pause, Result<()>>);

impl Worker {
    pub fn start(model: Counter, port: Rc<RefCell<Port>>, checkpoints: CheckpointDir) -> Self {
        Self(Coroutine::new(move |yielder: &Yielder<(), Pause>, ()| {
            let rank = port.borrow().link.welcome.as_ref().unwrap().rank;
            let (io, level) = (Io { port, yielder }, SimdLevel::best());
            let worker = sparsemill_worker::Worker {
                assignment: Assignment { model: &model, level, rank, workers_here: 1 },
                run_folder: Path::new(""),
                checkpoints,
                scheduler: &mut io.clone(),
                member: None,
                transport: Some(Box::new(io)),
            };
            let (sampler, kernels) = model.parts(rank);
            worker.run(sampler, (CpuCompute::new(level, 1, kernels), None), sampled_steps)
        }))
    }

    /// The simulation ends a process as soon as its job has ended, so the worker returns only to fail.
    pub fn resume(&mut self) -> Result<Pause> {
        match self.0.resume(()) {
            CoroutineResult::Yield(pause) => Ok(pause),
            CoroutineResult::Return(end) => Err(end.unwrap_err()),
        }
    }
}

#[derive(Clone)]
struct Io {
    port: Rc<RefCell<Port>>,
    /// A pointer, since the worker takes its transport as a box that borrows nothing.
    yielder: *const Yielder<(), Pause>,
}

impl Io {
    #[allow(unsafe_code)]
    fn pause(&self, pause: Pause) {
        // SAFETY: every `Io` is dropped before its coroutine's function returns, and the yielder lives until then.
        let yielder = unsafe { &*self.yielder };
        yielder.suspend(pause);
    }

    fn wait_for<T>(&self, mut pick: impl FnMut(&mut Port) -> Option<T>) -> T {
        loop {
            if let Some(found) = pick(&mut self.port.borrow_mut()) {
                return found;
            }
            self.pause(Pause::Waiting);
        }
    }
}

impl SchedulerLink for Io {
    fn answer(&mut self, report: Report) -> Result<Order> {
        self.pause(Pause::Working);
        self.port.borrow_mut().link.report(&report);
        Ok(self.wait_for(|port| port.link.order.take()))
    }

    fn claim(&mut self, steps: u64, done: &EpochStats) -> Result<u64> {
        let granted = self.wait_for(|port| port.link.claim(steps, done));
        self.pause(Pause::Working);
        Ok(granted)
    }

    fn persist(&mut self, draft: Draft) {
        let port = &mut *self.port.borrow_mut();
        port.drafts.push((port.link.order_number, draft));
    }
}

impl Transport for Io {
    fn servers(&self) -> usize {
        self.port.borrow().link.welcome.as_ref().unwrap().servers.len()
    }

    fn header(&self) -> Header {
        let port = self.port.borrow();
        let welcome = port.link.welcome.as_ref().unwrap();
        let (incarnation, rank, session) = (welcome.incarnation, welcome.rank, welcome.generation);
        Header { protocol_version: PROTOCOL_VERSION, incarnation, rank, sequence: 0, session }
    }

    fn create_table(&mut self, server: usize, request: CreateTableRequest) -> Result<()> {
        self.port.borrow_mut().to_create = Some((server, request));
        self.wait_for(|port| port.to_create.is_none().then_some(Ok(())))
    }

    fn list_keys(&mut self, _: usize, _: ListKeysRequest) -> Result<ListKeysReply> {
        unreachable!()
    }

    fn send(&mut self, server: usize, request: ExchangeRequest) {
        assert!(self.port.borrow_mut().unanswered.insert(server, request).is_none());
    }

    fn receive(&mut self, server: usize) -> Result<(ExchangeReply, u64)> {
        Ok((self.wait_for(|port| port.replies.remove(&server)), 0))
    }
}
