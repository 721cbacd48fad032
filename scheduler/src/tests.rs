//! The scheduler's decisions, on a clock that the tests move.

use std::time::{Duration, Instant};

use sparsemill_core::Failure;
use sparsemill_core::job::{EpochWork, Report, Role};
use sparsemill_core::settings::{RawSettings, Settings};
use sparsemill_proto::PROTOCOL_VERSION;
use sparsemill_proto::wire::{self, member_message, scheduler_message};

use crate::Event;
use crate::job::{Action, Input, Job};

fn settings(flags: &[&str]) -> Settings {
    let mut raw = RawSettings::default();
    ["cluster.workers=2", "eval.every=0"]
        .iter()
        .chain(flags)
        .for_each(|flag| raw.set(flag).unwrap());
    raw.resolve().unwrap()
}

fn application(role: Role, rank: Option<u32>, settings: &Settings) -> wire::Join {
    wire::Join {
        protocol_version: PROTOCOL_VERSION,
        role: i32::from(role == Role::Server),
        rank,
        pid: 7,
        address: "server:1".into(),
        settings: settings
            .shared()
            .into_iter()
            .map(|(key, value)| wire::Setting { key, value })
            .collect(),
    }
}

struct Bench<'a> {
    job: Job<'a>,
    now: Instant,
}

impl<'a> Bench<'a> {
    fn new(settings: &'a Settings) -> Self {
        let now = Instant::now();
        Self { job: Job::new(settings, settings.cluster.as_ref().unwrap(), 1, now), now }
    }

    /// Connections 0 and 1 are the workers, and 2 is the server.
    fn assembled(settings: &'a Settings) -> Self {
        let mut bench = Self::new(settings);
        for (connection, role) in (0..).zip([Role::Worker, Role::Worker, Role::Server]) {
            bench.join(connection, application(role, None, settings));
        }
        bench
    }

    fn handle(&mut self, input: Input) -> Result<Vec<Action>, Failure> {
        self.job.handle(input, self.now).map(|()| std::mem::take(&mut self.job.actions))
    }

    fn say(&mut self, connection: u64, body: member_message::Body) -> Result<Vec<Action>, Failure> {
        self.handle(Input::Message(connection, ([127, 0, 0, 1], 9).into(), body))
    }

    fn join(&mut self, connection: u64, join: wire::Join) -> Vec<Action> {
        self.say(connection, member_message::Body::Join(join)).unwrap()
    }

    fn report(&mut self, connection: u64, report: Report) -> Result<Vec<Action>, Failure> {
        self.say(connection, member_message::Body::Report(report.into()))
    }

    fn wait(&mut self, seconds: u64, heard_from: &[u64]) -> Result<Vec<Action>, Failure> {
        self.now += Duration::from_secs(seconds);
        for &connection in heard_from {
            self.say(connection, member_message::Body::Heartbeat(wire::Heartbeat::default()))?;
        }
        self.handle(Input::Tick)
    }
}

#[test]
fn a_rank_asked_for_late_is_still_free() {
    let settings = settings(&[]);
    let mut bench = Bench::new(&settings);
    assert_eq!(bench.join(0, application(Role::Worker, None, &settings)), []);
    assert_eq!(bench.join(1, application(Role::Worker, Some(0), &settings)), []);
    let ranks = bench.join(2, application(Role::Server, None, &settings)).into_iter().filter_map(
        |action| {
            let Action::Send(connection, scheduler_message::Body::Welcome(welcome)) = action else {
                return None;
            };
            assert_eq!(
                (&welcome.servers[..], welcome.workers_on_host),
                (&["server:1".into()][..], 2)
            );
            Some((connection, welcome.rank))
        },
    );
    assert_eq!(ranks.collect::<Vec<_>>(), [(0, 1), (1, 0), (2, 0)]);
}

#[test]
fn misfits_are_refused_with_the_reason_and_the_job_goes_on() {
    let (ours, other) = (settings(&[]), settings(&["train.lr=0.5"]));
    let mut bench = Bench::assembled(&ours);
    let misfits = [
        (
            application(Role::Worker, None, &other),
            "its train.lr is 0.5, but the scheduler's is 0.001",
        ),
        (application(Role::Worker, Some(2), &ours), "not below cluster.workers"),
        (application(Role::Worker, Some(1), &ours), "worker 1 has joined already"),
        (application(Role::Server, None, &ours), "has all the servers"),
        (wire::Join { protocol_version: 99, ..wire::Join::default() }, "protocol version 99"),
    ];
    for (join, reason) in misfits {
        let [Action::Send(9, scheduler_message::Body::Stop(stop))] = &bench.join(9, join)[..]
        else {
            panic!("not refused: {reason}")
        };
        assert!(stop.failure.as_ref().unwrap().message.contains(reason), "{stop:?}");
        bench.handle(Input::Closed(9)).unwrap();
    }
}

#[test]
fn the_missing_and_the_silent_are_named_after_the_timeout() {
    let settings = settings(&[]);
    let mut bench = Bench::new(&settings);
    bench.join(0, application(Role::Worker, None, &settings));
    bench.wait(29, &[0]).unwrap();
    let failure = bench.wait(2, &[0]).unwrap_err();
    assert!(
        failure.message.starts_with("1 of 1 servers and 1 of 2 workers did not join within 30s")
    );

    let mut bench = Bench::assembled(&settings);
    bench.wait(3600, &[0, 1, 2]).expect("slow members that still speak are alive");
    bench.wait(29, &[0, 2]).unwrap();
    let failure = bench.wait(2, &[0, 2]).unwrap_err();
    assert!(
        failure.message.starts_with("worker 1 (pid 7 on 127.0.0.1) has been silent"),
        "{failure}"
    );
}

#[test]
fn an_epoch_is_reported_once_for_the_whole_job() {
    let settings = settings(&["train.epochs=1"]);
    let mut bench = Bench::assembled(&settings);
    for worker in [1, 0] {
        bench
            .report(
                worker,
                Report::Ready { data_fingerprint: 5, data: "3 users".into(), samples: 10 },
            )
            .unwrap();
    }
    let trained = |loss_sum, samples| {
        Report::Trained(EpochWork { loss_sum, samples, ..EpochWork::default() })
    };
    assert_eq!(bench.report(0, trained(1.0, 5)), Ok(vec![]));
    bench.wait(4, &[]).unwrap();
    let actions = bench.report(1, trained(9.0, 15)).unwrap();
    let [Action::Announce(Event::Epoch(summary)), Action::Send(0, _), Action::Send(1, _)] =
        &actions[..]
    else {
        panic!("{actions:?}")
    };
    assert_eq!((summary.epoch, summary.loss(), summary.samples_per_second()), (1, 0.5, 5.0));
    for worker in [1, 0] {
        assert!(!bench.job.is_finished());
        bench.report(worker, Report::Finished).unwrap();
    }
    assert!(bench.job.is_finished());
}

#[test]
fn workers_with_different_data_end_the_job() {
    let settings = settings(&[]);
    let mut bench = Bench::assembled(&settings);
    bench
        .report(0, Report::Ready { data_fingerprint: 5, data: "3 users".into(), samples: 10 })
        .unwrap();
    let failure = bench
        .report(1, Report::Ready { data_fingerprint: 6, data: "3 users".into(), samples: 10 })
        .unwrap_err();
    assert!(failure.message.contains("worker 1 has other data than worker 0: both have 3 users"));
}

#[test]
fn a_server_on_loopback_is_refused_if_a_worker_is_on_another_host() {
    let settings = settings(&["cluster.workers=1"]);
    for (address, is_refused) in [("127.0.0.1:5", true), ("localhost:5", true), ("server:5", false)]
    {
        let mut bench = Bench::new(&settings);
        bench.join(
            0,
            wire::Join { address: address.into(), ..application(Role::Server, None, &settings) },
        );
        let worker = member_message::Body::Join(application(Role::Worker, None, &settings));
        let outcome = bench.handle(Input::Message(1, ([192, 0, 2, 1], 9).into(), worker));
        assert_eq!(
            outcome.is_err_and(|failure| failure.message.contains("--advertise")),
            is_refused
        );
    }
}
