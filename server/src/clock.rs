//! The barrier of bulk-synchronous steps. It does no I/O, and knows nothing of what a step holds.

/// Collects one `T` from each worker for the current step.
pub struct StepClock<T> {
    step: u64,
    arrived: Vec<Option<T>>,
    count: usize,
}

impl<T> StepClock<T> {
    pub fn new(workers: u32) -> Self {
        Self { step: 0, arrived: (0..workers).map(|_| None).collect(), count: 0 }
    }

    /// Returns every worker's part, in rank order, if this was the last one.
    pub fn arrive(&mut self, rank: u32, step: u64, part: T) -> Result<Option<Vec<T>>, String> {
        let (workers, current) = (self.arrived.len(), self.step);
        let Some(place) = self.arrived.get_mut(rank as usize) else {
            return Err(format!("rank {rank} is not below the job's {workers} workers"));
        };
        let is_due = if self.count == 0 { step > current } else { step == current };
        if !is_due || place.is_some() {
            return Err(format!(
                "worker {rank} sent step {step} out of turn; the latest is {current}"
            ));
        }
        (*place, self.step) = (Some(part), step);
        self.count = (self.count + 1) % workers;
        Ok((self.count == 0).then(|| self.arrived.iter_mut().filter_map(Option::take).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_completes_once_in_rank_order() {
        let mut clock = StepClock::new(3);
        for step in 1..3 {
            assert_eq!(clock.arrive(2, step, 'c'), Ok(None));
            assert_eq!(clock.arrive(0, step, 'a'), Ok(None));
            assert!(clock.arrive(0, step, 'x').is_err(), "a repeat");
            assert!(clock.arrive(1, step + 1, 'x').is_err(), "a later step");
            assert!(clock.arrive(3, step, 'x').is_err(), "a stranger");
            assert_eq!(clock.arrive(1, step, 'b'), Ok(Some(vec!['a', 'b', 'c'])));
            assert!(clock.arrive(1, step, 'x').is_err(), "an applied step");
        }
    }
}
