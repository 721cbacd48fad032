//! A job finishes, with the bits of an unbroken one, whatever happens to its processes.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{
    ENDLESS, PROGRAM, Running, Sandbox, descendants, free_port, is_alive, signal, wait_for,
};

const JOB: [&str; 4] = [
    "data.source=ratings.csv",
    "train={epochs: 3, batch_size: 50, threads: 1, schedule: linear}",
    "model={factors: 4, layers: [8, 4]}",
    "cluster={servers: 2, workers: 2, consistency: bsp}",
];
/// Only for a job that is to be frozen, since it also limits how long the processes may take to start.
const SHORT_TIMEOUT: &str = "cluster.timeout=3s";

fn start(sandbox: &Sandbox, run: &str, settings: &[&str]) -> Running {
    sandbox.start(&["train", "--out", run, "--resume"], &[&JOB, settings].concat())
}

/// With the run `unbroken`, whose epochs have about 250 steps.
fn sandbox(settings: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[50; 100], 300);
    start(&sandbox, "unbroken", &[settings, &["checkpoint.every=never"]].concat())
        .finish()
        .succeeded();
    sandbox
}

fn after_a_checkpoint(sandbox: &Sandbox, run: &str) -> BTreeMap<String, u32> {
    wait_for("a checkpoint", || sandbox.checkpoints(run).pop());
    sandbox.processes(run)
}

/// Freezes the process at a moment when that leaves a checkpoint half written, or none begun.
fn freeze(sandbox: &Sandbox, run: &str, pid: u32, within_a_checkpoint: bool) {
    loop {
        signal(pid, Signal::STOP);
        std::thread::sleep(Duration::from_millis(60));
        if sandbox.drafts(run).is_empty() != within_a_checkpoint {
            return;
        }
        let drafts = sandbox.drafts(run);
        signal(pid, Signal::CONT);
        while sandbox.drafts(run) == drafts {
            assert!(is_alive(pid), "the job ended first");
        }
    }
}

fn kill_or_freeze_each_role(kills: bool, within_a_checkpoint: bool) {
    let sandbox = sandbox(&[]);
    for (victim, name) in
        [("worker 1", "worker 1"), ("server 0", "server 0"), ("scheduler 0", "the scheduler")]
    {
        let mut settings = vec!["checkpoint.every=15 steps"];
        settings.extend((!kills).then_some(SHORT_TIMEOUT));
        let train = start(&sandbox, victim, &settings);
        let processes = after_a_checkpoint(&sandbox, victim);
        freeze(&sandbox, victim, processes[victim], within_a_checkpoint);
        if kills {
            signal(processes[victim], Signal::KILL);
        }
        let said = train.finish().succeeded().stderr;
        let warning = said.lines().find(|line| line.starts_with("warning: ")).unwrap_or_default();
        assert!(
            warning.contains(name) && warning.contains(if kills { "killed" } else { "silent" }),
            "{said}"
        );
        assert!(
            said.contains("Restarting the job (1 of 3)") && said.contains("Resuming from"),
            "{said}"
        );
        assert!(kills || said.contains(&format!("waiting for {name}")), "{said}");
        sandbox.assert_same_run([victim, "unbroken"]);
        assert!(processes.values().all(|&pid| !is_alive(pid)) && sandbox.drafts(victim).is_empty());
    }
}

#[test]
fn any_role_may_be_killed_within_an_epoch() {
    kill_or_freeze_each_role(true, false);
}

#[test]
fn any_role_may_be_killed_within_a_checkpoint() {
    kill_or_freeze_each_role(true, true);
}

#[test]
fn any_role_may_freeze_within_an_epoch() {
    kill_or_freeze_each_role(false, false);
}

#[test]
fn any_role_may_freeze_within_a_checkpoint() {
    kill_or_freeze_each_role(false, true);
}

#[test]
fn with_no_checkpoint_the_job_starts_again_until_its_restarts_are_used_up() {
    let sandbox = sandbox(&[]);
    let train = start(&sandbox, "run", &["checkpoint.every=never", "cluster.max_restarts=1"]);
    let first = sandbox.training_cluster("run")["worker 0"];
    signal(first, Signal::KILL);
    let second = wait_for("a restart", || {
        train
            .stderr()
            .contains("starts from the beginning")
            .then(|| sandbox.processes("run")["worker 0"])
    });
    signal(second, Signal::KILL);
    train.finish().failed(1, &[&format!("worker 0 (pid {second})"), "cluster.max_restarts"]);
    start(&sandbox, "run", &[]).finish().succeeded();
    sandbox.assert_same_run(["run", "unbroken"]);
}

/// Signals `train` alone, one worker alone, and every process together.
fn stop_and_resume(mode: &str) {
    let sandbox = sandbox(&[mode]);
    for (run, sent, status) in
        [("train", Signal::INT, 130), ("worker", Signal::TERM, 143), ("all", Signal::TERM, 143)]
    {
        let train = start(&sandbox, run, &[mode, "checkpoint.every=never"]);
        let processes = sandbox.training_cluster(run);
        let pids = match run {
            "train" => vec![train.pid()],
            "worker" => vec![processes["worker 1"]],
            _ => descendants(train.pid()),
        };
        pids.iter().for_each(|&pid| signal(pid, sent));
        train.finish().failed(status, &["a checkpoint at", "is saved"]);
        assert!(pids.iter().chain(processes.values()).all(|&pid| !is_alive(pid)));
        assert!(
            start(&sandbox, run, &[mode]).finish().succeeded().stderr.contains("Resuming from")
        );
        sandbox.assert_same_run([run, "unbroken"]);
    }
}

#[test]
fn a_signal_to_any_or_every_process_saves_and_stops() {
    stop_and_resume("cluster.mode=ps");
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn a_signal_saves_and_stops_ranks_under_mpirun() {
    stop_and_resume("cluster.mode=hybrid");
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn a_job_of_ranks_is_restarted() {
    let sandbox = sandbox(&["cluster.mode=hybrid"]);
    let train = start(&sandbox, "run", &["cluster.mode=hybrid", "checkpoint.every=40 steps"]);
    signal(after_a_checkpoint(&sandbox, "run")["worker 1"], Signal::KILL);
    let said = train.finish().succeeded().stderr;
    assert!(said.contains("warning: worker 1 (pid") && said.contains("Resuming from"), "{said}");
    sandbox.assert_same_run(["run", "unbroken"]);
}

#[test]
fn workers_that_do_not_keep_together_each_go_on_from_their_own_step() {
    let sandbox = sandbox(&[]);
    for (run, mode) in [
        ("asp", "cluster={consistency: asp, cache: {policy: lookahead, capacity: 20%}}"),
        ("ssp", "cluster={consistency: ssp, staleness: 2}"),
    ] {
        let train = start(&sandbox, run, &[mode, ENDLESS, "checkpoint.every=30ms"]);
        sandbox.training_cluster(run);
        signal(train.pid(), Signal::TERM);
        train.finish().failed(143, &["is saved"]);
        let epochs = sandbox.metrics(run).len() + 2;
        let said = start(&sandbox, run, &[mode, &format!("train.epochs={epochs}")])
            .finish()
            .succeeded()
            .stderr;
        let (lines, samples) = (sandbox.metrics(run), &sandbox.metrics("unbroken")[0]["samples"]);
        assert!(lines.len() == epochs && lines.iter().all(|line| line["samples"] == *samples));
        assert!(said.contains("Resuming from") && !said.contains("restarts"), "{said}");
    }
}

#[test]
fn a_second_signal_stops_at_once() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[50; 100], 300);
    let train = start(&sandbox, "run", &[ENDLESS, "cluster.timeout=1h"]);
    let processes = sandbox.training_cluster("run");
    signal(processes["server 1"], Signal::STOP);
    std::thread::sleep(Duration::from_millis(200));
    signal(train.pid(), Signal::INT);
    wait_for("the first to be heard", || train.stderr().contains("a second signal").then_some(()));
    std::thread::sleep(Duration::from_millis(100));
    signal(train.pid(), Signal::INT);
    train.finish().failed(130, &["a second time"]);
    assert!(processes.values().all(|&pid| !is_alive(pid)));
}

#[test]
fn one_train_on_each_machine_restarts_together_when_a_lone_child_freezes_or_dies() {
    let sandbox = sandbox(&[]);
    for (run, sent) in [("frozen", Signal::STOP), ("killed", Signal::KILL)] {
        let address = format!("cluster={{scheduler: '127.0.0.1:{}', timeout: 8s}}", free_port());
        let trains =
            ["scheduler: true, servers: 2", "scheduler: false, servers: 0"].map(|launch| {
                let launch = format!("cluster.launch={{{launch}, workers: 1}}");
                start(&sandbox, run, &[&address, &launch, "checkpoint.every=15 steps"])
            });
        signal(after_a_checkpoint(&sandbox, run)["worker 1"], sent);
        for train in trains {
            assert!(train.finish().succeeded().stderr.contains("Restarting"));
        }
        sandbox.assert_same_run([run, "unbroken"]);
    }
}

#[test]
fn a_job_is_restarted_after_its_program_has_been_replaced() {
    let sandbox = sandbox(&[]);
    let install = || {
        sandbox.copy(PROGRAM, "new");
        std::fs::rename(sandbox.path("new"), sandbox.path("program")).unwrap();
    };
    install();
    let mut command = sandbox.command(sandbox.path("program"));
    let settings = [&JOB[..], &[SHORT_TIMEOUT]].concat();
    let train = sandbox.start_as(&mut command, &["train", "--out=run"], &settings);
    let worker = sandbox.training_cluster("run")["worker 0"];
    signal(worker, Signal::STOP);
    install();
    assert!(train.finish().succeeded().stderr.contains("Restarting"));
}

/// Passes connections on to `port`, and breaks each once it has carried `bytes` either way. Returns
/// its own port, and how many it has broken.
pub fn unreliable_proxy(port: u16, bytes: usize) -> (u16, Arc<AtomicU64>) {
    let (listener, broken) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicU64::new(0)));
    let result = (listener.local_addr().unwrap().port(), Arc::clone(&broken));
    std::thread::spawn(move || {
        for (near, count) in listener.incoming().flatten().zip(0..) {
            let Ok(far) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            let limits = if count % 2 == 0 { [bytes, usize::MAX] } else { [usize::MAX, bytes] };
            for (ends, mut left) in [[&near, &far], [&far, &near]].into_iter().zip(limits) {
                let ([mut from, mut to], broken) =
                    (ends.map(|end| end.try_clone().unwrap()), Arc::clone(&broken));
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || {
                    let mut buffer = vec![0; 1 << 16];
                    while let Ok(len @ 1..) = from.read(&mut buffer[..left.min(1 << 16)]) {
                        left -= len;
                        if left == 0 || to.write_all(&buffer[..len]).is_err() {
                            break;
                        }
                    }
                    broken.fetch_add((left == 0).into(), Ordering::Relaxed);
                    [from, to].iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
                });
            }
        }
    });
    result
}

#[test]
fn dropped_connections_are_made_again_and_each_push_is_applied_once() {
    for mode in
        ["cluster={servers: 1, workers: 2}", "cluster={servers: 1, workers: 1, consistency: asp}"]
    {
        let (sandbox, ports) = (sandbox(&[mode]), [free_port(), free_port()]);
        let proxies = [unreliable_proxy(ports[0], 2500), unreliable_proxy(ports[1], 100_000)];
        let [scheduler, server] = ports.map(|port| format!("--listen=127.0.0.1:{port}"));
        let (address, advertise) = (
            format!("cluster={{scheduler: '127.0.0.1:{}', timeout: 30s}}", proxies[0].0),
            format!("--advertise=127.0.0.1:{}", proxies[1].0),
        );
        let settings = [&JOB[..], &[mode, &address, "checkpoint.every=20 steps"]].concat();
        let daemon = |args: &[&str]| sandbox.start(&[args, &["--out", "run"]].concat(), &settings);
        let mut members = vec![daemon(&["server", &server, &advertise]), daemon(&["worker"])];
        members.extend(mode.contains("workers: 2").then(|| daemon(&["worker"])));
        daemon(&["scheduler", &scheduler]).finish().succeeded();
        sandbox.assert_same_run(["run", "unbroken"]);
        assert!(
            proxies.iter().all(|(_, broken)| broken.load(Ordering::Relaxed) >= 10),
            "{proxies:?}"
        );
    }
}
