//! A job's workers as MPI ranks. Without the feature `mpi`, [`Session::start`] says how to get it.
#![doc(hidden)]

mod launcher;
mod watchdog;
#[cfg_attr(not(feature = "mpi"), path = "without_mpi.rs")]
mod world;

use std::cell::Cell;
use std::time::{Duration, Instant};

use sparsemill_core::traffic::Traffic;
use sparsemill_core::{Failure, Result};

pub use self::launcher::{check_starts_ranks, open_mpi_version};
use self::watchdog::Watchdog;
use self::world::{Group, World};

/// A rank that is alive may be a slow step, or an epoch's first pass over its data, behind. One that
/// is dead or frozen is noticed by the scheduler, much sooner.
const TIMEOUTS_PER_CALL: u32 = 4;

/// Fails in a build that has no MPI.
pub fn check_built() -> Result<()> {
    if cfg!(feature = "mpi") { Ok(()) } else { World::start().map(drop) }
}

/// This process's part in MPI. It stays on one thread. Dropping it does not finalise MPI, since that
/// waits for the other processes, which a failure must not.
pub struct Session {
    world: World,
    watchdog: Watchdog,
}

impl Session {
    /// MPI has no deadlines, so `on_stall` is called on another thread if a call takes too long.
    pub fn start(
        timeout: Duration,
        on_stall: impl FnOnce(Failure) + Send + 'static,
    ) -> Result<Self> {
        let watchdog = Watchdog::start(timeout * TIMEOUTS_PER_CALL, on_stall)?;
        Ok(Self { world: watchdog.watch(World::start)?, watchdog })
    }

    /// Every process calls this once; the workers among them get their ranks, in the same order.
    pub fn split_off_workers(&self, is_worker: bool) -> Option<Ranks> {
        let group = self.watchdog.watch(|| self.world.split(is_worker))?;
        Some(Ranks { group, watchdog: self.watchdog.clone(), traffic: Cell::default() })
    }

    /// Finalises MPI. Call it only after a job that succeeded, and once [`Ranks`] is gone.
    pub fn finish(self) {
        self.watchdog.watch(|| self.world.finish());
    }
}

/// The workers. Every one must make the same calls in the same order, with the same lengths.
pub struct Ranks {
    group: Group,
    watchdog: Watchdog,
    traffic: Cell<Traffic>,
}

impl Ranks {
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    pub fn count(&self) -> usize {
        self.group.count()
    }

    /// How long a collective may take.
    pub fn patience(&self) -> Duration {
        self.watchdog.timeout
    }

    pub fn all_reduce(&self, own: &[f32], sums: &mut [f32]) -> Result<()> {
        self.exchange([own.len(), sums.len()], || self.group.all_reduce(own, sums))
    }

    /// `all` gets each rank's `own`, in rank order.
    pub fn all_gather(&self, own: &[f32], all: &mut [f32]) -> Result<()> {
        self.exchange([own.len(), all.len()], || self.group.all_gather(own, all))
    }

    /// `own` gets this rank's equal part of the sum of each rank's `all`.
    pub fn reduce_scatter(&self, all: &[f32], own: &mut [f32]) -> Result<()> {
        self.exchange([all.len(), own.len()], || self.group.reduce_scatter(all, own))
    }

    pub fn all_gather_words(&self, own: &[u32], all: &mut Vec<u32>) -> Result<()> {
        all.resize(own.len() * self.count(), 0);
        self.exchange([own.len(), all.len()], || self.group.all_gather(own, all))
    }

    /// Whether `holds` is true on each rank.
    pub fn poll(&self, holds: bool) -> Result<Vec<bool>> {
        let mut all = Vec::new();
        self.all_gather_words(&[holds.into()], &mut all)?;
        Ok(all.into_iter().map(|word| word != 0).collect())
    }

    /// Runs a collective, of MPI's or of another library's, under the deadline. It hands over and
    /// gets back these many 4-byte words.
    pub fn exchange<T>(&self, words: [usize; 2], call: impl FnOnce() -> T) -> Result<T> {
        if words.iter().any(|&len| len > i32::MAX as usize) {
            return Err(Failure::input(
                "a step exchanges more than 2^31 floats; lower train.batch_size",
            ));
        }
        let (start, mut traffic) = (Instant::now(), self.traffic.get());
        let result = self.watchdog.watch(call);
        traffic.bytes += ((words[0] + words[1]) * size_of::<f32>()) as u64;
        traffic.wait_seconds += start.elapsed().as_secs_f64();
        self.traffic.set(traffic);
        Ok(result)
    }

    /// The time spent in collectives since [`Self::take_traffic`] was last called.
    pub fn wait_seconds(&self) -> f64 {
        self.traffic.get().wait_seconds
    }

    pub fn take_traffic(&self) -> Traffic {
        self.traffic.take()
    }
}
