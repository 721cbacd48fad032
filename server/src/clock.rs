//! Which step each worker has reached. Nothing here does I/O, or knows what a step holds.

const UNHEARD: u64 = u64::MAX;

/// The latest step of each worker that has been applied.
pub struct Progress {
    steps: Vec<u64>,
    slowest: u64,
}

impl Progress {
    pub fn new(workers: u32) -> Self {
        Self { steps: vec![0; workers as usize], slowest: 0 }
    }

    /// For a server that replaces a lost one. A worker that has ended its steps sends it none, so
    /// nobody waits for a worker before it has been heard.
    pub fn unknown(workers: u32) -> Self {
        Self { steps: vec![UNHEARD; workers as usize], slowest: 0 }
    }

    pub fn slowest(&self) -> u64 {
        self.slowest
    }

    /// Returns whether that moved the slowest step.
    pub fn advance(&mut self, rank: u32, step: u64) -> bool {
        let (Some(latest), before) = (self.steps.get_mut(rank as usize), self.slowest) else {
            return false;
        };
        let is_first = *latest == UNHEARD;
        if std::mem::replace(latest, if is_first { step } else { step.max(*latest) }) == before
            || is_first
        {
            self.slowest = self.steps.iter().copied().min().unwrap_or(before);
        }
        self.slowest != before
    }
}

/// The barrier of bulk-synchronous steps: collects one `T` from each worker for the current step.
pub struct StepClock<T> {
    step: u64,
    arrived: Vec<Option<T>>,
    count: usize,
}

impl<T> StepClock<T> {
    pub fn new(workers: u32) -> Self {
        Self { step: 0, arrived: (0..workers).map(|_| None).collect(), count: 0 }
    }

    pub fn check_order(&self, rank: u32, step: u64) -> Result<(), String> {
        let (workers, current) = (self.arrived.len(), self.step);
        let Some(place) = self.arrived.get(rank as usize) else {
            return Err(format!("rank {rank} is not below the job's {workers} workers"));
        };
        let is_due = if self.count == 0 { step > current } else { step == current };
        if !is_due || place.is_some() {
            return Err(format!(
                "worker {rank} sent step {step} out of turn; the latest is {current}"
            ));
        }
        Ok(())
    }

    /// Returns every worker's part, in rank order, if this was the last one.
    pub fn arrive(&mut self, rank: u32, step: u64, part: T) -> Result<Option<Vec<T>>, String> {
        self.check_order(rank, step)?;
        (self.arrived[rank as usize], self.step) = (Some(part), step);
        self.count = (self.count + 1) % self.arrived.len();
        Ok((self.count == 0).then(|| self.arrived.iter_mut().filter_map(Option::take).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slowest_step_moves_only_with_the_slowest_worker() {
        let mut progress = Progress::new(2);
        let moves = [(0, 3), (1, 2), (1, 1), (1, 9), (1, 10)]
            .map(|(rank, step)| (progress.advance(rank, step), progress.slowest()));
        assert_eq!(moves, [(false, 0), (true, 2), (false, 2), (true, 3), (false, 3)]);
    }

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
