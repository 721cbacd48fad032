//! Threads that work through short phases together.
//!
//! A phase lasts tens of microseconds, about as long as waking a sleeping thread takes. So a
//! waiting thread spins first, then yields in case its core is shared, and only then sleeps.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use sparsemill_core::Failure;

const SPINS: u32 = 64;
const YIELD_TIME: Duration = Duration::from_micros(300);

/// Something of which each thread of a team can have a part to itself.
///
/// # Safety
/// Shares with different indices below one count must not give access to the same memory.
pub unsafe trait Divide: Sync {
    type Share;

    /// # Safety
    /// Call at most once for each `index` below `count`, always with the same `count`.
    unsafe fn share(&self, index: usize, count: usize) -> Self::Share;
}

/// A slice with one element for each thread.
pub struct Each<'a, T> {
    start: *mut T,
    len: usize,
    slice: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared reference lets each element move to one thread, which `T: Send` allows.
unsafe impl<T: Send> Sync for Each<'_, T> {}

impl<'a, T> Each<'a, T> {
    pub fn of(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), slice: PhantomData }
    }
}

// SAFETY: different indices give different elements.
unsafe impl<'a, T: Send> Divide for Each<'a, T> {
    type Share = &'a mut T;

    unsafe fn share(&self, index: usize, count: usize) -> &'a mut T {
        assert_eq!(self.len, count, "one element for each thread");
        // SAFETY: `index` is below the length, and the caller asks for it once.
        unsafe { &mut *self.start.add(index) }
    }
}

// SAFETY: each part is divided on its own.
unsafe impl<T: Divide, const N: usize> Divide for [T; N] {
    type Share = [T::Share; N];

    unsafe fn share(&self, index: usize, count: usize) -> Self::Share {
        // SAFETY: the caller's promise covers each part.
        self.each_ref().map(|part| unsafe { part.share(index, count) })
    }
}

type Phase = dyn Fn(usize) + Sync;

struct Shared {
    /// The current phase and the thread that waits for its end; `None` tells helpers to leave.
    phase: UnsafeCell<Option<(*const Phase, Thread)>>,
    phases_begun: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: `phase` is written only while no helper is inside a phase, and read only inside one;
// `phases_begun` and `unfinished` order the two. The closure behind the pointer is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

/// The calling thread, as number 0, and its helpers.
pub struct Team {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Team {
    pub fn new(threads: usize) -> Result<Self, Failure> {
        let shared = Arc::new(Shared {
            phase: UnsafeCell::new(None),
            phases_begun: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
        });
        let mut team = Self { shared, helpers: Vec::new() };
        for index in 1..threads {
            let shared = Arc::clone(&team.shared);
            let builder = thread::Builder::new().name(format!("compute-{index}"));
            team.helpers.push(builder.spawn(move || help(&shared, index)).map_err(|cause| {
                Failure::run(format!(
                    "cannot start {threads} threads ({cause}); lower train.threads"
                ))
            })?);
        }
        Ok(team)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Runs `work` on every thread, with the thread's number and its element of `states`.
    pub fn each<T: Send>(&mut self, states: &mut [T], work: impl Fn(usize, &mut T) + Sync) {
        self.each_sharing(states, [] as [Each<()>; 0], |index, state, []| work(index, state));
    }

    /// Like [`each`](Self::each), and also hands each thread its share of `whole`.
    pub fn each_sharing<T: Send, D: Divide>(
        &mut self,
        states: &mut [T],
        whole: D,
        work: impl Fn(usize, &mut T, D::Share) + Sync,
    ) {
        let count = self.threads();
        let states = Each::of(states);
        self.run(&|index| {
            // SAFETY: `run` calls this once for each index below `count`.
            let (state, share) = unsafe { (states.share(index, count), whole.share(index, count)) };
            work(index, state, share);
        });
    }

    fn run<'a>(&mut self, phase: &'a (dyn Fn(usize) + Sync + 'a)) {
        if self.helpers.is_empty() {
            return phase(0);
        }
        // SAFETY: only the lifetime changes. Every helper is done with the pointer before this
        // function returns or unwinds.
        let erased = unsafe { std::mem::transmute::<&'a (dyn Fn(usize) + Sync), &Phase>(phase) };
        self.begin(Some((erased, thread::current())));
        let own = catch_unwind(AssertUnwindSafe(|| phase(0)));
        wait_until(|| self.shared.unfinished.load(Acquire) == 0);
        own.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!self.shared.panicked.swap(false, Relaxed), "a compute thread panicked");
    }

    fn begin(&mut self, phase: Option<(*const Phase, Thread)>) {
        // SAFETY: the last phase has ended, so no helper reads this until `phases_begun` changes.
        unsafe { *self.shared.phase.get() = phase };
        self.shared.unfinished.store(self.helpers.len(), Relaxed);
        self.shared.phases_begun.fetch_add(1, Release);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.begin(None);
        // A helper's panic has been reported by `run` already.
        self.helpers.drain(..).for_each(|helper| drop(helper.join()));
    }
}

fn help(shared: &Shared, index: usize) {
    for phases_done in 0.. {
        wait_until(|| shared.phases_begun.load(Acquire) != phases_done);
        // SAFETY: a phase has begun, and the leader leaves this alone until we finish it.
        let Some((phase, leader)) = (unsafe { &*shared.phase.get() }).clone() else { return };
        // SAFETY: the leader keeps the closure alive until `unfinished` reaches zero.
        if catch_unwind(AssertUnwindSafe(|| unsafe { (*phase)(index) })).is_err() {
            shared.panicked.store(true, Relaxed);
        }
        if shared.unfinished.fetch_sub(1, AcqRel) == 1 {
            leader.unpark();
        }
    }
}

fn wait_until(is_ready: impl Fn() -> bool) {
    for _ in 0..SPINS {
        if is_ready() {
            return;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !is_ready() {
        if start.elapsed() < YIELD_TIME { thread::yield_now() } else { thread::park() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RowsMut;

    #[test]
    fn every_row_has_one_owner_in_every_phase() {
        let mut team = Team::new(5).unwrap();
        let mut slab = vec![0.0; 100];
        let mut phases = [0; 5];
        for round in 0..2000 {
            if round % 500 == 0 {
                thread::sleep(YIELD_TIME * 10);
            }
            team.each_sharing(&mut phases, RowsMut::new(&mut slab, 1, 1), |_, seen, mut rows| {
                *seen += 1;
                for slot in 0..100 {
                    if rows.owns(slot) {
                        rows.with_state(slot)[0] += 1.0;
                    }
                }
            });
        }
        assert_eq!(phases, [2000; 5]);
        assert_eq!(slab, [2000.0; 100]);
    }

    #[test]
    #[should_panic(expected = "a compute thread panicked")]
    fn a_helpers_panic_reaches_the_caller() {
        Team::new(2).unwrap().each(&mut [(), ()], |index, ()| assert_eq!(index, 0));
    }
}
