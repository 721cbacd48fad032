//! Work on all cores, with the results in order.

use std::sync::{Mutex, mpsc};
use std::thread;

use sparsemill_core::machine;

/// More threads would only wait for the one that consumes.
const MAX_THREADS: usize = 16;

/// Does `work` on all cores, and `consume` on this thread in the order of the `jobs`. Only a few
/// results wait at a time, so memory does not grow with the number of jobs.
pub fn map_in_order<J: Send, T: Send, E>(
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J) -> T + Sync,
    mut consume: impl FnMut(T) -> Result<(), E>,
) -> Result<(), E> {
    let mut jobs = jobs.fuse();
    let first = Vec::from_iter(jobs.by_ref().take(2));
    let threads = if first.len() > 1 { machine::cores().min(MAX_THREADS) } else { 1 };
    let mut jobs = first.into_iter().chain(jobs);
    if threads > 1 {
        let (shared, work) = (&Mutex::new(&mut jobs), &work);
        thread::scope(|scope| {
            let (queue, results) = mpsc::sync_channel(2 * threads);
            for queue in vec![queue; threads] {
                // A result's place in the queue is taken under the same lock as its job.
                let take = move || {
                    let (mut jobs, (place, result)) = (shared.lock().ok()?, mpsc::sync_channel(1));
                    let job = jobs.next()?;
                    queue.send(result).ok().map(|()| (job, place))
                };
                // What a thread that cannot be started would have done is done by the others.
                let _ = thread::Builder::new().spawn_scoped(scope, move || {
                    std::iter::from_fn(take).try_for_each(|(job, place)| place.send(work(job)).ok())
                });
            }
            results.into_iter().map_while(|result| result.recv().ok()).try_for_each(&mut consume)
        })?;
    }
    jobs.try_for_each(|job| consume(work(job)))
}
