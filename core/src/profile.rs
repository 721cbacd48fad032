//! Where one process's training time goes.

use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::node::NodeId;

/// Within the run folder, with a file for each process.
pub const FOLDER: &str = "profile";
/// Beside that folder, the timeline that is put together from it.
pub const TRACE_FILE: &str = "trace.json";
/// The trace has a process's first spans, and the totals all of them.
const MAX_SPANS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Read,
    Sample,
    Pull,
    Compute,
    Push,
    Wait,
}

pub const PHASE_NAMES: [&str; 6] = ["read", "sample", "pull", "compute", "push", "wait"];

#[derive(Serialize, Deserialize)]
pub struct Profile {
    pub node: NodeId,
    pub steps: u64,
    pub samples: u64,
    /// By phase.
    pub seconds: [f64; PHASE_NAMES.len()],
    /// Unix time.
    pub origin_micros: u64,
    /// With the start, from the origin, and the length, in nanoseconds.
    pub spans: Vec<(Phase, u64, u64)>,
}

struct Recording {
    profile: Profile,
    origin: Instant,
    /// When the last lap ended.
    mark: Instant,
}

/// A stopwatch. One that is off never reads the clock.
pub struct Profiler(Option<Box<Recording>>);

impl Profiler {
    pub fn new(node: NodeId, is_on: bool) -> Self {
        Self(is_on.then(|| {
            let (origin, since_1970) =
                (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
            let (steps, samples, seconds, spans) = Default::default();
            let profile = Profile {
                node,
                steps,
                samples,
                seconds,
                origin_micros: since_1970.as_micros() as u64,
                spans,
            };
            Box::new(Recording { profile, origin, mark: origin })
        }))
    }

    pub fn profile(&self) -> Option<&Profile> {
        self.0.as_ref().map(|recording| &recording.profile)
    }

    /// The time since the last lap was not training.
    pub fn resume(&mut self) {
        self.0.iter_mut().for_each(|recording| recording.mark = Instant::now());
    }

    /// The time since the last lap went to `phase`.
    #[inline]
    pub fn lap(&mut self, phase: Phase) {
        self.lap_after_wait(phase, 0.0);
    }

    /// As `lap`, but that it began with a wait.
    #[inline]
    pub fn lap_after_wait(&mut self, phase: Phase, wait_seconds: f64) {
        let Some(recording) = &mut self.0 else { return };
        let now = Instant::now();
        if wait_seconds > 0.0 {
            recording
                .add(Phase::Wait, now.min(recording.mark + Duration::from_secs_f64(wait_seconds)));
        }
        recording.add(phase, now);
    }

    pub fn count(&mut self, steps: u64, samples: u64) {
        if let Some(recording) = &mut self.0 {
            recording.profile.steps += steps;
            recording.profile.samples += samples;
        }
    }
}

impl Recording {
    fn add(&mut self, phase: Phase, end: Instant) {
        let (start, length) = (self.mark - self.origin, end - self.mark);
        self.mark = end;
        self.profile.seconds[phase as usize] += length.as_secs_f64();
        if self.profile.spans.len() < MAX_SPANS {
            self.profile.spans.push((phase, start.as_nanos() as u64, length.as_nanos() as u64));
        }
    }
}
