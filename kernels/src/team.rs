//! Threads that work through short phases together.
//!
//! A phase lasts tens of microseconds, about as long as waking a sleeping thread takes. So a
//! waiting thread spins first, then yields in case its core is shared, and only then sleeps.
//!
//! A team may have more threads than the machine has cores, since their number fixes the order of
//! sums. Each of the system's threads then runs a share of them, one after the other.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use sparsemill_core::{Failure, Result, machine};

const SPINS: u32 = 64;
const YIELD_TIME: Duration = Duration::from_micros(300);

/// Has each thread do what it would on a core of its own, but one after another and timed. That shows
/// on a small machine how the work would divide on a large one.
static TAKE_TURNS: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("SPARSEMILL_THREADS_TAKE_TURNS").is_some_and(|it| it == "1"));

/// A slice whose elements are divided among the threads.
struct Each<'a, T> {
    start: *mut T,
    len: usize,
    slice: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared reference lets each element move to one thread, which `T: Send` allows.
unsafe impl<T: Send> Sync for Each<'_, T> {}

impl<'a, T> Each<'a, T> {
    fn of(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), slice: PhantomData }
    }

    /// # Safety
    /// No element is asked for twice.
    unsafe fn take(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the slice, and the caller asks for its elements once.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// The numbers, among `threads`, that one of `os_threads` of the system's threads runs.
pub(crate) fn share_of(os_thread: usize, os_threads: usize, threads: usize) -> Range<usize> {
    os_thread * threads / os_threads..(os_thread + 1) * threads / os_threads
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
    threads: usize,
    os_threads: usize,
    /// If the threads take turns.
    times: Option<TurnTimes>,
}

/// What the phases have taken, in a team whose threads take turns.
#[derive(Clone, Copy, Default)]
pub struct TurnTimes {
    pub all_threads: Duration,
    /// The sum over the phases of their slowest thread's time, which is how long they would take at once.
    pub slowest_threads: Duration,
}

impl Team {
    pub fn new(threads: usize) -> Result<Self> {
        let os_threads = Self::os_threads_for(threads);
        let mut team = Self::on_os_threads(threads, if *TAKE_TURNS { 1 } else { os_threads })?;
        (team.os_threads, team.times) = (os_threads, TAKE_TURNS.then(TurnTimes::default));
        Ok(team)
    }

    /// The calling thread, with no helpers.
    pub fn alone() -> Self {
        let shared = Arc::new(Shared {
            phase: UnsafeCell::new(None),
            phases_begun: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
        });
        Self { shared, helpers: Vec::new(), threads: 1, os_threads: 1, times: None }
    }

    /// How many of the system's threads run a team of `threads`.
    pub fn os_threads_for(threads: usize) -> usize {
        // A control group's quota can change, and all callers must get one answer.
        static CORES: LazyLock<usize> = LazyLock::new(machine::cores);
        threads.clamp(1, if *TAKE_TURNS { usize::MAX } else { *CORES })
    }

    pub fn on_os_threads(threads: usize, os_threads: usize) -> Result<Self> {
        let mut team = Self::alone();
        (team.threads, team.os_threads) = (threads.max(1), os_threads.max(1));
        for index in 1..os_threads {
            let shared = Arc::clone(&team.shared);
            let builder = thread::Builder::new().name(format!("compute-{index}"));
            team.helpers.push(builder.spawn(move || help(&shared, index)).map_err(|cause| {
                Failure::run(format!(
                    "cannot start {os_threads} threads ({cause}); lower train.threads"
                ))
            })?);
        }
        Ok(team)
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn os_threads(&self) -> usize {
        self.os_threads
    }

    /// Since they were last taken, if the threads take turns.
    pub fn take_turn_times(&mut self) -> Option<TurnTimes> {
        self.times.as_mut().map(std::mem::take)
    }

    /// Runs `work` for every thread, with the thread's number and its element of `states`.
    pub fn each<T: Send>(&mut self, states: &mut [T], work: impl Fn(usize, &mut T) + Sync) {
        self.each_share(&mut vec![(); self.os_threads()], states, |share, (), states| {
            share.zip(states).for_each(|(thread, state)| work(thread, state));
        });
    }

    /// Runs `work` for each of any number of items, with its index. A lone item wakes no thread.
    pub fn each_item<T: Send>(&mut self, items: &mut [T], work: impl Fn(usize, &mut T) + Sync) {
        if items.len() < 2 {
            return items.iter_mut().for_each(|item| work(0, item));
        }
        let (os_threads, items) = (self.os_threads, Each::of(items));
        self.run(&|index| {
            let share = share_of(index, os_threads, items.len);
            // SAFETY: `run` calls this once for each index, and no two shares overlap.
            share.clone().zip(unsafe { items.take(share) }).for_each(|(at, item)| work(at, item));
        });
    }

    /// Runs `work` once on each of the system's threads, with the numbers of the threads in its
    /// share, its element of `own`, and those threads' elements of `states`.
    pub fn each_share<O: Send, T: Send>(
        &mut self,
        own: &mut [O],
        states: &mut [T],
        work: impl Fn(Range<usize>, &mut O, &mut [T]) + Sync,
    ) {
        assert_eq!(states.len(), self.threads, "one element for each thread");
        let (os_threads, threads, states) = (self.os_threads(), self.threads, Each::of(states));
        self.each_os_thread(own, |index, own| {
            let share = share_of(index, os_threads, threads);
            // SAFETY: this is called once for each index, and no two shares overlap.
            work(share.clone(), own, unsafe { states.take(share) });
        });
    }

    pub(crate) fn each_os_thread<O: Send>(
        &mut self,
        own: &mut [O],
        work: impl Fn(usize, &mut O) + Sync,
    ) {
        assert_eq!(own.len(), self.os_threads(), "one element for each of the system's threads");
        let own = Each::of(own);
        // SAFETY: `run` calls this once for each index.
        self.run(&|index| work(index, &mut unsafe { own.take(index..index + 1) }[0]));
    }

    fn run<'a>(&mut self, phase: &'a (dyn Fn(usize) + Sync + 'a)) {
        if let Some(times) = &mut self.times {
            let (mut last, mut slowest) = (Instant::now(), Duration::ZERO);
            for index in 0..self.os_threads {
                phase(index);
                let now = Instant::now();
                let turn = now - std::mem::replace(&mut last, now);
                (times.all_threads, slowest) = (times.all_threads + turn, slowest.max(turn));
            }
            return times.slowest_threads += slowest;
        }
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

    #[test]
    fn every_thread_takes_part_in_every_phase() {
        let mut team = Team::on_os_threads(5, 3).unwrap();
        let mut sums = [0; 5];
        for round in 0..2000 {
            if round % 500 == 0 {
                thread::sleep(YIELD_TIME * 10);
            }
            team.each(&mut sums, |thread, sum| *sum += thread + 1);
        }
        assert_eq!(sums, [2000, 4000, 6000, 8000, 10_000]);
    }

    #[test]
    #[should_panic(expected = "a compute thread panicked")]
    fn a_helpers_panic_reaches_the_caller() {
        Team::on_os_threads(2, 2).unwrap().each(&mut [(), ()], |index, ()| assert_eq!(index, 0));
    }
}
