//! Whole jobs in simulated time, under delay, loss, partition, freezes, crashes and signals.
//!
//! The scheduler's `Job`, each member's `Membership` and the `Server` are the real ones. The
//! network, the disk, the worker's arithmetic and the supervisor are stand-ins. A seed replays a
//! run; `SPARSEMILL_TEST_SEEDS=10000` runs more of them.

mod attempt;
mod disk;
mod network;
mod worker;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use sparsemill_core::random::Stream;
use sparsemill_core::settings::{RawSettings, Settings};
use sparsemill_core::{Failure, FailureKind};
use sparsemill_ncf::settings::SCHEMA;

use self::attempt::Attempt;
use self::disk::Disk;

const TIMEOUT: Duration = Duration::from_secs(4);
const EPOCHS: u32 = 3;
const STEPS_PER_EPOCH: u64 = 12;
/// After this many restarts, only faults that a job must survive are left.
const RESTARTS_WITH_GRAVE_FAULTS: u32 = 3;

struct Dice(Stream, Cell<u64>);

impl Dice {
    fn below(&self, bound: usize) -> usize {
        self.0.below(self.1.replace(self.1.get() + 1), bound as u32) as usize
    }

    fn one_in(&self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn up_to(&self, most: Duration) -> Duration {
        most * self.below(1001) as u32 / 1000
    }
}

fn draw_settings(dice: &Dice) -> Settings {
    let mut raw = RawSettings::new(&[SCHEMA]);
    for setting in [
        format!("cluster.servers={}", 1 + dice.below(3)),
        format!("cluster.workers={}", 1 + dice.below(4)),
        format!("cluster.consistency={}", dice.pick(&["bsp", "bsp", "ssp", "asp"])),
        format!("cluster.timeout={}", TIMEOUT.as_secs()),
        format!("train.epochs={EPOCHS}"),
        format!("eval.every={}", dice.below(3)),
        format!(
            "checkpoint.every={}",
            dice.pick(&["1 epoch", "2 epochs", "5 steps", "1s", "never"])
        ),
    ] {
        raw.set(&setting).unwrap();
    }
    raw.resolve().unwrap()
}

/// Starts the job again and again, as `train` and a script that resumes it would.
fn run(seed: u64, seen: &mut BTreeMap<&'static str, u32>) {
    let dice = Dice(Stream::new(seed, "simulation"), Cell::new(0));
    let (settings, mut disk, mut restarts) = (draw_settings(&dice), Disk::default(), 0);
    let mut count = |what| *seen.entry(what).or_default() += 1;
    for incarnation in 1.. {
        let has_grave_faults = restarts < RESTARTS_WITH_GRAVE_FAULTS;
        let end = Attempt::new(&settings, &dice, &mut disk, incarnation).run(has_grave_faults);
        if disk.checkpoint.as_ref().is_some_and(|(manifest, _)| manifest.position.most_steps() > 0)
        {
            count("checkpoints within an epoch");
        }
        match end {
            Ok(()) => break,
            Err(Failure { kind: FailureKind::Stopped(_), .. }) => count("stops"),
            Err(failure) if !has_grave_faults => panic!("with no grave fault: {failure}"),
            Err(_) => {
                restarts += 1;
                count("restarts");
            }
        }
    }
    assert_eq!(disk.model, Some(worker::expected_rows(&settings)));
    let samples = STEPS_PER_EPOCH * u64::from(settings.workers());
    assert_eq!(disk.metrics, Vec::from_iter((1..=EPOCHS).map(|epoch| (epoch, samples))));
}

#[test]
fn every_failure_is_named_and_every_job_ends_in_the_right_result() {
    let seeds = std::env::var("SPARSEMILL_TEST_SEEDS").map_or(500, |count| count.parse().unwrap());
    let mut seen = BTreeMap::new();
    for seed in 0..seeds {
        let end = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(seed, &mut seen)));
        end.unwrap_or_else(|_| panic!("seed {seed} went wrong"));
    }
    println!("{seeds} seeds: {seen:?}");
    assert!(seen.keys().eq(&["checkpoints within an epoch", "restarts", "stops"]), "{seen:?}");
}
