//! Where the weights live, and how a step's rows get to the kernels and its gradients back.

mod local;
mod remote;

use sparsemill_core::Failure;
use sparsemill_kernels::{Gradients, Rows, Team};
use sparsemill_model::folder::ReadRows;
use sparsemill_model::{Lane, Slice, TABLES};
use sparsemill_store::Tick;

pub use self::local::LocalHome;
pub use self::remote::RemoteHome;

/// A step whose gradients are ready.
#[derive(Clone, Copy)]
pub struct Computed<'a> {
    pub slices: &'a [Slice],
    pub lanes: &'a [Lane],
    pub tick: Tick,
}

impl<'a> Computed<'a> {
    /// Each thread's gradients for `table`, in thread order.
    fn gradients(self, table: usize) -> impl Iterator<Item = Gradients<'a>> + Clone {
        self.lanes.iter().zip(self.slices).map(move |(lane, slice)| lane.gradients(slice, table))
    }
}

/// An epoch is `request`, then `acquire` and `release` for each step, then `acquire`.
pub trait Home: ReadRows {
    /// Starts making a step's rows resident, and sets the slots at which they will be.
    fn request(&mut self, step: &mut [Slice]) -> Result<(), Failure>;

    /// Waits until the rows last asked for are resident.
    fn acquire(&mut self) -> Result<[Rows<'_>; TABLES], Failure>;

    /// Hands back a step's gradients, and requests the next step's rows.
    fn release(
        &mut self,
        team: &mut Team,
        computed: Computed,
        next: &mut [Slice],
    ) -> Result<(), Failure>;

    /// Sent and received so far.
    fn network_bytes(&self) -> u64;
}
