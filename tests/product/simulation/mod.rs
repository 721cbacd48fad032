//! Whole jobs in simulated time, under delay, loss, partition, freezes, crashes and signals.
//!
//! The scheduler's `Job`, each member's `Membership`, the `Server`, the `Worker` and the checkpoints
//! are the real ones. The network, the disk, the model and the supervisor are stand-ins. A seed replays
//! a run; `SPARSEMILL_TEST_SEEDS=10000` runs more of them, and `=500..600` some others.

mod attempt;
mod disk;
mod member;
mod model;
mod network;
mod worker;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use sparsemill_core::random::Stream;
use sparsemill_core::settings::{Settings, for_tests};
use sparsemill_core::{Failure, FailureKind};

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

/// What replacements have cost a job, in all its starts.
#[derive(Default)]
struct Losses {
    workers: u32,
    servers: u32,
    /// The samples that only a lost server had.
    samples: BTreeSet<u64>,
}

fn draw_settings(dice: &Dice) -> Settings {
    let (on_failure, consistency) = match dice.one_in(2) {
        true => ("replace", dice.pick(&["ssp, staleness: 0", "ssp", "asp"])),
        false => ("restart", dice.pick(&["bsp", "bsp", "ssp", "asp"])),
    };
    let intervals = ["1 epoch", "2 epochs", "5 steps", "1s", "never"];
    let settings = [
        format!("cluster={{servers: {}, workers: {}}}", 1 + dice.below(3), 1 + dice.below(4)),
        format!("cluster={{on_failure: {on_failure}, consistency: {consistency}}}"),
        format!("cluster.cache={}", if dice.one_in(5) { "{policy: lru}" } else { "null" }),
        format!("cluster.timeout={}", TIMEOUT.as_secs()),
        format!("train={{epochs: {EPOCHS}, batch_size: 1, optimizer: sgd, lr: 1, threads: 1}}"),
        format!("eval.every={}", dice.below(3)),
        format!(
            "checkpoint.every={}",
            dice.pick(&intervals[..if on_failure == "replace" { 4 } else { 5 }])
        ),
        "checkpoint.url=s3://simulated".into(),
        "data.negatives=0".into(),
    ];
    for_tests(&settings.each_ref().map(String::as_str)).unwrap()
}

/// Starts the job again and again, as `train` and a script that resumes it would.
fn run(seed: u64, seen: &mut BTreeMap<&'static str, u32>) {
    let dice = Dice(Stream::new(seed, "simulation"), Cell::new(0));
    let (settings, mut disk, mut restarts) = (Rc::new(draw_settings(&dice)), Disk::default(), 0);
    let (mut count, mut losses) =
        (|what, times| *seen.entry(what).or_default() += times, Losses::default());
    for incarnation in 1.. {
        let has_grave_faults = restarts < RESTARTS_WITH_GRAVE_FAULTS;
        let end = Attempt::new(&settings, &dice, &mut disk, incarnation)
            .run(has_grave_faults, &mut losses);
        count(
            "checkpoints within an epoch",
            u32::from(disk.newest.as_ref().is_some_and(|it| it.1 > 0)),
        );
        match end {
            Ok(()) => break,
            Err(Failure { kind: FailureKind::Stopped(_), .. }) => count("stops", 1),
            Err(failure) if !has_grave_faults => panic!("with no grave fault: {failure}"),
            Err(_) => {
                restarts += 1;
                count("restarts", 1);
            }
        }
    }
    count("replaced servers", losses.servers);
    count("replaced workers", losses.workers);
    check_model(&settings, disk.model.take().unwrap(), &losses);
    let samples = STEPS_PER_EPOCH * u64::from(settings.workers());
    assert_eq!(disk.metrics, Vec::from_iter((1..=EPOCHS).map(|epoch| (epoch, samples))));
}

fn check_model(settings: &Settings, weights: model::Weights, losses: &Losses) {
    if losses.workers + losses.servers == 0 {
        return assert_eq!(weights, model::expected(settings));
    }
    // A lost worker's last steps are taken again, and its cache's last changes are gone.
    let has_lost_cache = losses.workers > 0 && settings.cluster.as_ref().unwrap().cache.is_some();
    for (sample, &times) in (0..).zip(&weights[0]) {
        let least = f32::from(!has_lost_cache && !losses.samples.contains(&sample));
        assert!((least..=1.0 + losses.workers as f32).contains(&times), "{sample}: {weights:?}");
    }
    assert!(weights[2][0] >= model::FIRST_COMMON, "{weights:?}");
}

#[test]
fn every_failure_is_named_and_every_job_ends_in_the_right_result() {
    let seeds = std::env::var("SPARSEMILL_TEST_SEEDS").unwrap_or("500".into());
    let [first, end] = <[_; 2]>::from(seeds.split_once("..").unwrap_or(("0", &seeds)))
        .map(|it| it.parse().unwrap());
    let mut seen = BTreeMap::new();
    for seed in first..end {
        let end = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(seed, &mut seen)));
        end.unwrap_or_else(|_| panic!("seed {seed} went wrong"));
    }
    println!("seeds {first}..{end}: {seen:?}");
    assert!(seen.len() == 5 && seen.values().all(|&count| count > 0), "{seen:?}");
}
