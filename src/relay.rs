//! Shows the scheduler's events from another thread. A reader that stalls, such as a pager or a
//! suspended `train`, must not stop the scheduler's heartbeats.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use sparsemill_core::Result;
use sparsemill_scheduler::Event;

/// Epochs beyond these go unshown. `metrics.jsonl` still has them.
const QUEUED_EVENTS: usize = 4096;

/// Runs `job`, passing the events that it reports to `show`.
pub fn run(
    mut show: impl FnMut(Event) -> Result<()> + Send,
    job: impl FnOnce(&dyn Fn(Event)) -> Result<()>,
) -> Result<()> {
    let (queue, queued) = mpsc::sync_channel(QUEUED_EVENTS);
    let waiting = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let display = scope.spawn(move || {
            queued.into_iter().try_for_each(|event| {
                waiting.fetch_sub(1, Ordering::Relaxed);
                show(event)
            })
        });
        let end = job(&move |event| {
            let is_droppable = matches!(event, Event::Progress { .. } | Event::Idle);
            if !(is_droppable && waiting.load(Ordering::Relaxed) > 0) {
                waiting.fetch_add(1, Ordering::Relaxed);
                if queue.try_send(event).is_err() {
                    waiting.fetch_sub(1, Ordering::Relaxed);
                }
            }
        });
        end.and(display.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
