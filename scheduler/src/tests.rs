//! The scheduler's decisions, on a clock that the tests move.

use std::time::{Duration, Instant};

use sparsemill_core::metrics::MetricSet;
use sparsemill_core::node::Role;
use sparsemill_core::orders::{DataIdentity, EpochStats, Order, Report, Saved};
use sparsemill_core::random::unique_number;
use sparsemill_core::settings::{Settings, for_tests};
use sparsemill_core::{Failure, FailureKind, Signal};
use sparsemill_proto::wire::{self, member_message, scheduler_message};
use sparsemill_proto::{JOB_PROTOCOL_VERSION, Wakeup};

use sparsemill_store::checkpoint::Committed;

use crate::{Action, Event, FolderTask, Input, Job, TaskResult};

fn settings(flags: &[&str]) -> Settings {
    for_tests(&[&["cluster.workers=2", "eval.every=0"], flags].concat()).unwrap()
}

fn request(role: Role, rank: Option<u32>, settings: &Settings) -> wire::Join {
    wire::Join {
        protocol_version: JOB_PROTOCOL_VERSION,
        role: i32::from(role == Role::Server),
        rank,
        pid: 7,
        address: "server:1".into(),
        settings: settings.shared(),
        identity: unique_number(),
        attempt: 1,
        incarnation: 0,
        stage: None,
    }
}

fn ready(fingerprint: &str) -> Report {
    let data = DataIdentity::new(fingerprint, "3 rows");
    Report::Ready { data, samples: 10, steps_per_epoch: 4, on_servers: Vec::new() }
}

fn notes(actions: Vec<Action>) -> Vec<String> {
    let note = |action| {
        if let Action::Announce(Event::Note(note)) = action { Some(note.to_string()) } else { None }
    };
    actions.into_iter().filter_map(note).collect()
}

struct Bench<'a> {
    job: Job<'a>,
    now: Instant,
    /// The latest that was sent.
    order: (u64, Option<Order>),
}

impl<'a> Bench<'a> {
    fn new(settings: &'a Settings) -> Self {
        let now = Instant::now();
        Self {
            job: Job::new((settings, &MetricSet::NONE), settings.cluster.as_ref().unwrap(), 1, now),
            now,
            order: (0, None),
        }
    }

    /// Connections 0 and 1 are the workers, and 2 is the server.
    fn assembled(settings: &'a Settings) -> Self {
        let mut bench = Self::new(settings);
        for (connection, role) in (0..).zip([Role::Worker, Role::Worker, Role::Server]) {
            bench.join(connection, request(role, None, settings));
        }
        bench
    }

    fn handle(&mut self, input: Input) -> Result<Vec<Action>, Failure> {
        self.job.handle(input, self.now);
        for action in &self.job.actions {
            if let Action::Send(_, scheduler_message::Body::Order(order)) = action {
                self.order = (order.number, order.read().ok());
            }
        }
        self.job.end.clone().unwrap_or(Ok(())).map(|()| std::mem::take(&mut self.job.actions))
    }

    fn say(&mut self, connection: u64, body: member_message::Body) -> Result<Vec<Action>, Failure> {
        self.handle(Input::Message(connection, ([127, 0, 0, 1], 9).into(), body))
    }

    fn join(&mut self, connection: u64, join: wire::Join) -> Vec<Action> {
        self.say(connection, member_message::Body::Join(join)).unwrap()
    }

    fn report(&mut self, connection: u64, report: Report) -> Result<Vec<Action>, Failure> {
        self.say(
            connection,
            member_message::Body::Report(wire::Numbered::new(self.order.0, &report)),
        )
    }

    fn wait(&mut self, seconds: u64, heard_from: &[u64]) -> Result<Vec<Action>, Failure> {
        self.now += Duration::from_secs(seconds);
        for &connection in heard_from {
            self.say(connection, member_message::Body::Heartbeat(wire::Heartbeat::default()))?;
        }
        self.handle(Input::Tick(Wakeup::OnTime))
    }
}

#[test]
fn a_rank_asked_for_late_is_still_free() {
    let settings = settings(&[]);
    let mut bench = Bench::new(&settings);
    assert_eq!(bench.join(0, request(Role::Worker, None, &settings)), []);
    assert_eq!(bench.join(1, request(Role::Worker, Some(0), &settings)), []);
    let ranks =
        bench.join(2, request(Role::Server, None, &settings)).into_iter().filter_map(|action| {
            let Action::Send(connection, scheduler_message::Body::Welcome(welcome)) = action else {
                return None;
            };
            assert_eq!(
                (&welcome.servers[..], welcome.workers_on_host),
                (&["server:1".into()][..], 2)
            );
            Some((connection, welcome.rank))
        });
    assert_eq!(ranks.collect::<Vec<_>>(), [(0, 1), (1, 0), (2, 0)]);
}

#[test]
fn misfits_are_refused_with_the_reason_and_the_job_goes_on() {
    let (ours, other) = (settings(&[]), settings(&["train.lr=0.5"]));
    let mut bench = Bench::assembled(&ours);
    let misfits = [
        (request(Role::Worker, None, &other), "its train.lr is 0.5, but the scheduler's is 0.001"),
        (request(Role::Worker, Some(2), &ours), "not below cluster.workers"),
        (request(Role::Worker, Some(1), &ours), "worker 1 has joined already"),
        (request(Role::Server, None, &ours), "has all the servers"),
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
    bench.join(0, request(Role::Worker, None, &settings));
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
fn whom_the_job_waits_for_is_said() {
    let settings = settings(&[]);
    let mut bench = Bench::assembled(&settings);
    bench.report(0, ready("a")).unwrap();
    assert_eq!(
        notes(bench.wait(10, &[0, 1, 2]).unwrap()),
        ["waiting for worker 1 to load the data"]
    );
    assert_eq!(
        notes(bench.wait(6, &[0, 1]).unwrap()),
        ["waiting for server 0 (pid 7 on 127.0.0.1), which is silent"]
    );
    assert!(notes(bench.wait(1, &[0, 1]).unwrap()).is_empty());
}

#[test]
fn a_member_that_hangs_up_has_half_the_timeout_and_no_successor() {
    let settings = settings(&[]);
    let [mut waited, mut replaced] = [(); 2].map(|()| Bench::assembled(&settings));
    for bench in [&mut waited, &mut replaced] {
        bench.handle(Input::Closed(1)).unwrap();
        bench.wait(14, &[0, 2]).unwrap();
    }
    let successor = member_message::Body::Join(request(Role::Worker, Some(1), &settings));
    for failure in [waited.wait(2, &[0, 2]), replaced.say(9, successor)].map(Result::unwrap_err) {
        assert_eq!(failure.kind, FailureKind::Peer);
        assert!(failure.message.starts_with("worker 1 (pid 7 on 127.0.0.1) died"), "{failure}");
    }
}

#[test]
fn an_epoch_is_recorded_once_for_the_whole_job() {
    let settings = settings(&["train.epochs=1", "checkpoint.every=never"]);
    let mut bench = Bench::assembled(&settings);
    let both = |bench: &mut Bench, report: Report| {
        [1, 0].into_iter().for_each(|worker| drop(bench.report(worker, report.clone()).unwrap()));
    };
    both(&mut bench, ready("a"));
    bench
        .handle(Input::TaskResult(Ok(TaskResult::Opened { checkpoint: None, notes: vec![] })))
        .unwrap();
    both(&mut bench, Report::Done);
    let trained = |loss_sum, samples| {
        Report::Trained(EpochStats { steps: 4, samples, loss_sum, ..EpochStats::default() })
    };
    for _ in 0..2 {
        assert_eq!(bench.report(0, trained(1.0, 5)), Ok(vec![]));
    }
    bench.wait(4, &[]).unwrap();
    let actions = bench.report(1, trained(9.0, 15)).unwrap();
    let [Action::Do(FolderTask::Record(summary))] = &actions[..] else { panic!("{actions:?}") };
    assert_eq!((summary.epoch, summary.loss(), summary.samples_per_second()), (1, 0.5, 5.0));
    bench.handle(Input::TaskResult(Ok(TaskResult::Done))).unwrap();
    for order in [Order::PushHeldRows, Order::WriteModel { epoch: 1 }] {
        assert_eq!((&bench.order.1, &bench.job.end), (&Some(order), &None));
        both(&mut bench, Report::Done);
    }
    bench.handle(Input::TaskResult(Ok(TaskResult::Done))).unwrap();
    assert_eq!(bench.job.end, Some(Ok(())));
}

#[test]
fn a_signal_during_a_commit_still_has_the_run_folder_brought_up_to_date() {
    let settings = settings(&["train.epochs=2"]);
    let mut bench = Bench::assembled(&settings);
    let both = |bench: &mut Bench, report: Report| {
        [1, 0].map(|worker| bench.report(worker, report.clone()).unwrap())
    };
    let finish = |bench: &mut Bench, result| bench.handle(Input::TaskResult(Ok(result)));
    both(&mut bench, ready("a"));
    finish(&mut bench, TaskResult::Opened { checkpoint: None, notes: vec![] }).unwrap();
    both(&mut bench, Report::Done);
    both(&mut bench, Report::Trained(EpochStats { steps: 4, samples: 10, ..Default::default() }));
    finish(&mut bench, TaskResult::Done).unwrap();
    both(&mut bench, Report::Done);
    both(&mut bench, Report::Saved(Saved::default()));
    let persisted = bench.order.0;
    bench.report(2, Report::Saved(Saved::default())).unwrap();
    assert!(matches!(bench.order.1, Some(Order::Train(_))), "training goes on before the commit");
    let commits = [0, 1, 2].map(|member| {
        let heartbeat = wire::Heartbeat { persisted, ..Default::default() };
        let actions = bench.say(member, member_message::Body::Heartbeat(heartbeat)).unwrap();
        matches!(actions[..], [Action::Do(FolderTask::Commit { .. })])
    });
    assert_eq!(commits, [false, false, true]);
    bench.handle(Input::Signal(Signal::Terminate)).unwrap();
    both(&mut bench, Report::Trained(EpochStats::default()));
    let committed = Committed { name: "000001".into(), needs_whole: false };
    let actions = finish(&mut bench, TaskResult::Committed(committed)).unwrap();
    assert_eq!(actions, [Action::Do(FolderTask::Stop)]);
    assert!(finish(&mut bench, TaskResult::Done).unwrap_err().message.contains("--resume"));
}

#[test]
fn workers_with_different_data_end_the_job() {
    let settings = settings(&[]);
    let mut bench = Bench::assembled(&settings);
    bench.report(0, ready("a")).unwrap();
    let failure = bench.report(1, ready("b")).unwrap_err();
    assert!(failure.message.contains("worker 1 has other data than worker 0: both have 3 rows"));
}

#[test]
fn a_server_on_loopback_is_refused_if_a_worker_is_on_another_host() {
    let settings = settings(&["cluster.workers=1"]);
    for (address, is_refused) in [("127.0.0.1:5", true), ("localhost:5", true), ("server:5", false)]
    {
        let mut bench = Bench::new(&settings);
        bench.join(
            0,
            wire::Join { address: address.into(), ..request(Role::Server, None, &settings) },
        );
        let worker = member_message::Body::Join(request(Role::Worker, None, &settings));
        let outcome = bench.handle(Input::Message(1, ([192, 0, 2, 1], 9).into(), worker));
        assert_eq!(
            outcome.is_err_and(|failure| failure.message.contains("--advertise")),
            is_refused
        );
    }
}
