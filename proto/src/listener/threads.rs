//! Threads that each serve some connections from start to end. In a runtime whose threads share their
//! tasks, every request wakes a second thread, which costs as much as reading the request.

use std::sync::Arc;

use tokio::runtime::{Handle, Runtime};

use crate::transport;

/// So that a passing connection, such as a health check, does not make two lasting ones share a thread.
const SPARE_THREADS: usize = 2;

/// They are started as connections come, and end when this is dropped.
pub struct ConnectionThreads {
    most: usize,
    /// Each with a value that its connections share, and so count themselves by.
    started: Vec<(Runtime, Arc<()>)>,
}

impl ConnectionThreads {
    /// With fewer than 2, connections are served by the caller's runtime.
    pub fn new(most: usize) -> Self {
        Self { most: if most < 2 { 0 } else { most + SPARE_THREADS }, started: Vec::new() }
    }

    /// The thread with the fewest connections. The new one counts for as long as it keeps the `Arc`.
    pub fn choose(&mut self) -> (Handle, Arc<()>) {
        let are_all_busy = self.started.iter().all(|(_, users)| Arc::strong_count(users) > 1);
        if are_all_busy && self.started.len() < self.most {
            // If it cannot be started, the others do its work.
            self.started
                .extend(transport::runtime("server", 1).map(|runtime| (runtime, Arc::default())));
        }
        match self.started.iter().min_by_key(|(_, users)| Arc::strong_count(users)) {
            Some((runtime, users)) => (runtime.handle().clone(), Arc::clone(users)),
            None => (Handle::current(), Arc::default()),
        }
    }
}

impl Drop for ConnectionThreads {
    fn drop(&mut self) {
        self.started.drain(..).for_each(|(runtime, _)| runtime.shutdown_background());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_goes_to_the_thread_that_has_the_fewest() {
        let mut threads = ConnectionThreads::new(2);
        let mut open = |count| {
            let connections = Vec::from_iter((0..count).map(|_| threads.choose().1));
            let counts = threads.started.iter().map(|(_, users)| Arc::strong_count(users) - 1);
            (Vec::from_iter(counts), connections)
        };
        for _ in 0..2 {
            assert_eq!(open(1).0, [1]);
        }
        let (counts, _kept) = open(6);
        assert_eq!((counts, open(1).0), (vec![2, 2, 1, 1], vec![2, 2, 2, 1]));
    }
}
