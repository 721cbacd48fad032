//! MPI itself. On an error it ends the process, so its calls return none.

use std::mem::ManuallyDrop;

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence};
use sparsemill_core::{Failure, Result};

pub struct World(ManuallyDrop<Universe>);

impl World {
    /// Its name and version, which may be asked before MPI has started.
    pub fn library() -> Option<String> {
        mpi::environment::library_version().ok()
    }

    pub fn start() -> Result<Self> {
        let started = mpi::initialize_with_threading(Threading::Funneled);
        let (universe, _) = started.ok_or_else(|| Failure::run("MPI has been started already"))?;
        Ok(Self(ManuallyDrop::new(universe)))
    }

    pub fn split(&self, is_member: bool) -> Option<Group> {
        let color = if is_member { Color::with_value(0) } else { Color::undefined() };
        self.0.world().split_by_color(color).map(ManuallyDrop::new).map(Group)
    }

    pub fn finish(self) {
        drop(ManuallyDrop::into_inner(self.0));
    }
}

/// Never freed, since freeing may wait for the other ranks too.
pub struct Group(ManuallyDrop<SimpleCommunicator>);

impl Group {
    pub fn rank(&self) -> usize {
        self.0.rank() as usize
    }

    pub fn count(&self) -> usize {
        self.0.size() as usize
    }

    pub fn all_reduce(&self, own: &[f32], sums: &mut [f32]) {
        assert_eq!(own.len(), sums.len());
        self.0.all_reduce_into(own, sums, SystemOperation::sum());
    }

    pub fn all_gather<T: Equivalence>(&self, own: &[T], all: &mut [T]) {
        assert_eq!(own.len() * self.count(), all.len());
        self.0.all_gather_into(own, all);
    }

    pub fn reduce_scatter(&self, all: &[f32], own: &mut [f32]) {
        assert_eq!(own.len() * self.count(), all.len());
        self.0.reduce_scatter_block_into(all, own, SystemOperation::sum());
    }
}
