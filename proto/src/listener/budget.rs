//! The bytes that a listener's requests and replies may take, and the leases that bound how many
//! large transfers run at once.
//!
//! Two rules keep every wait out of a deadlock. Memory is reserved or refused, and never waited
//! for, since a request keeps its memory while it is held at a barrier. A lease is waited for, but
//! it is held only while bytes move, and a caller that stalls loses it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};
use tonic::Status;

/// A transfer of up to this size needs no lease, so it never waits behind large ones.
pub const SMALL_BYTES: usize = 1 << 20;
const MAX_SHARED_BYTES: usize = 512 << 20;
const LEASE_DEADLINE: Duration = Duration::from_secs(60);

pub struct Budget {
    max_bytes: usize,
    used_bytes: AtomicUsize,
    shared_bytes: usize,
    /// A permit for each of `shared_bytes`, for the transfers that run side by side.
    shared: Arc<Semaphore>,
    /// Lets one transfer of any size run. That needs no shared permits, so it can always finish.
    oversize: Arc<Semaphore>,
    /// Each transfer that is waiting holds a clone.
    waiting: Arc<()>,
    has_refused: AtomicBool,
}

/// Permission to transfer one request or reply.
#[derive(Default)]
pub enum Lease {
    #[default]
    Small,
    Shared(OwnedSemaphorePermit),
    Oversize {
        _permit: OwnedSemaphorePermit,
    },
}

impl Budget {
    pub fn new(max_bytes: usize) -> Self {
        let shared_bytes = MAX_SHARED_BYTES.min(max_bytes / 8);
        Self {
            max_bytes,
            used_bytes: AtomicUsize::new(0),
            shared_bytes,
            shared: Arc::new(Semaphore::new(shared_bytes)),
            oversize: Arc::new(Semaphore::new(1)),
            waiting: Arc::default(),
            has_refused: AtomicBool::new(false),
        }
    }

    /// Whether a transfer is waiting, or one has been refused since this was last asked.
    pub fn take_pressure(&self) -> bool {
        self.has_refused.swap(false, Relaxed) || Arc::strong_count(&self.waiting) > 1
    }

    /// Refuses a transfer that would not fit even alone.
    pub fn check_size(&self, bytes: usize) -> Result<(), Status> {
        let limit = self.max_bytes - 2 * self.shared_bytes;
        if bytes > limit { Err(exhausted(bytes, limit)) } else { Ok(()) }
    }

    /// Extends `lease` to a transfer of `bytes` in all, if that takes no waiting.
    pub fn try_extend(&self, lease: &mut Lease, bytes: usize) -> bool {
        if bytes <= SMALL_BYTES || matches!(lease, Lease::Oversize { .. }) {
            return true;
        }
        let (lacking, quarter) = (lease.lacking_permits(bytes), self.shared_bytes / 4);
        let take_shared = || Arc::clone(&self.shared).try_acquire_many_owned(lacking).ok();
        // A larger transfer leaves a quarter of the shared bytes to those that belong there.
        let has_spare = || lacking as usize + quarter <= self.shared.available_permits();
        if let Some(permits) = self.is_shared_size(bytes).then(take_shared).flatten() {
            lease.add(permits);
        } else if let Ok(_permit) = Arc::clone(&self.oversize).try_acquire_owned() {
            *lease = Lease::Oversize { _permit };
        } else if let Some(permits) = has_spare().then(take_shared).flatten() {
            lease.add(permits);
        } else {
            return false;
        }
        true
    }

    /// Waits until `lease` can be extended to a transfer of `bytes` in all.
    pub async fn extend(&self, mut lease: Lease, bytes: usize) -> Result<Lease, Status> {
        self.check_size(bytes)?;
        let _waiting = Arc::clone(&self.waiting);
        let shared = Arc::clone(&self.shared).acquire_many_owned(lease.lacking_permits(bytes));
        let closed = |_: AcquireError| Status::unavailable("the listener is stopping");
        tokio::select! {
            biased;
            permits = shared, if self.is_shared_size(bytes) => lease.add(permits.map_err(closed)?),
            permit = Arc::clone(&self.oversize).acquire_owned() => {
                lease = Lease::Oversize { _permit: permit.map_err(closed)? };
            }
            () = tokio::time::sleep(LEASE_DEADLINE) => return Err(self.busy()),
        }
        Ok(lease)
    }

    pub fn busy(&self) -> Status {
        self.has_refused.store(true, Relaxed);
        Status::unavailable("too many large requests and replies are under way; send it again")
    }

    fn is_shared_size(&self, bytes: usize) -> bool {
        bytes <= self.shared_bytes / 4
    }

    /// Each kind of transfer leaves room for the smaller kinds.
    fn limit_for(&self, lease: &Lease) -> usize {
        match lease {
            Lease::Small => self.max_bytes,
            Lease::Shared(_) => self.max_bytes - self.shared_bytes,
            Lease::Oversize { .. } => self.max_bytes - 2 * self.shared_bytes,
        }
    }
}

impl Lease {
    fn lacking_permits(&self, bytes: usize) -> u32 {
        let held = if let Self::Shared(permits) = self { permits.num_permits() } else { 0 };
        bytes.saturating_sub(held).try_into().unwrap_or(u32::MAX)
    }

    fn add(&mut self, permits: OwnedSemaphorePermit) {
        match self {
            Self::Shared(held) => held.merge(permits),
            _ => *self = Self::Shared(permits),
        }
    }
}

fn exhausted(bytes: usize, limit: usize) -> Status {
    Status::resource_exhausted(format!(
        "the limit is {limit} bytes in requests and replies under way, which follows from this \
         process's memory, and this would make {bytes}; send smaller requests, or add memory"
    ))
}

/// Bytes of a budget, which return to it when this is dropped.
pub struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Reservation {
    pub(super) fn empty(budget: &Arc<Budget>) -> Self {
        Self { budget: Arc::clone(budget), bytes: 0 }
    }

    /// Counts bytes that have been allocated already, and so cannot be refused.
    pub(super) fn of_existing(budget: &Arc<Budget>, bytes: usize) -> Self {
        budget.used_bytes.fetch_add(bytes, Relaxed);
        Self { budget: Arc::clone(budget), bytes }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn grow(&mut self, bytes: usize, lease: &Lease) -> Result<(), Status> {
        let (budget, limit) = (&self.budget, self.budget.limit_for(lease));
        let add = |used: usize| Some(used + bytes).filter(|&sum| sum <= limit);
        budget.used_bytes.fetch_update(Relaxed, Relaxed, add).map_err(|used| {
            budget.has_refused.store(true, Relaxed);

            exhausted(used + bytes, limit)
        })?;
        self.bytes += bytes;
        Ok(())
    }

    pub(super) fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: Arc::clone(&self.budget), bytes }
    }

    pub(super) fn clear(&mut self) {
        self.budget.used_bytes.fetch_sub(std::mem::take(&mut self.bytes), Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.clear();
    }
}
