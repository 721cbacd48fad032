//! `cluster.on_failure: replace`.

use std::collections::BTreeMap;

use rustix::process::Signal;

use super::{COUNTING, EVERY_ROW, own_keys, wait_to_hear};
use crate::harness::{ENDLESS, Running, Sandbox, free_port, is_alive, number, signal, wait_for};

const ROWS: u64 = 60_000;
const CLUSTER: &str =
    "cluster={servers: 2, workers: 2, on_failure: replace, timeout: 4s, max_restarts: 9}";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("log.csv", own_keys(0..ROWS));
    sandbox
}

fn job<'a>(more: &[&'a str]) -> Vec<&'a str> {
    [&COUNTING[..], &["data.source=log.csv", EVERY_ROW, "train.epochs=1", CLUSTER], more].concat()
}

fn wait_until_trained(sandbox: &Sandbox, run: &str, share: f64) {
    wait_for("some steps", || {
        let status = sandbox.run(&["status", run, "--json"], &[]).stdout;
        let status: serde_json::Value = serde_json::from_str(&status).ok()?;
        (status["progress"]["share_done"].as_f64()? >= share).then_some(())
    });
}

/// Sends the signal, and checks that only that process is started again.
fn strike(sandbox: &Sandbox, (run, job): (&str, &Running), victim: &str, sent: Signal) {
    let (mut before, phrase) = (sandbox.processes(run), format!("{victim} has been replaced"));
    let times = job.stderr().matches(&phrase).count();
    signal(before[victim], sent);
    wait_to_hear(job, &phrase, times + 1);
    let mut after = sandbox.processes(run);
    assert!(!is_alive(before[victim]) && before.remove(victim) != after.remove(victim));
    assert_eq!(before, after);
}

fn lost_updates(said: &str) -> usize {
    let counts = said
        .split(" updates were lost")
        .filter_map(|it| it.rsplit(' ').next()?.parse::<usize>().ok());
    counts.sum()
}

#[test]
fn the_rows_of_a_dead_or_frozen_worker_are_still_trained() {
    let sandbox = sandbox();
    for (run, sent) in [("asp", Signal::KILL), ("ssp", Signal::STOP)] {
        let running =
            sandbox.start(&["train", "--out", run], &job(&[&format!("cluster.consistency={run}")]));
        wait_until_trained(&sandbox, run, 0.05);
        strike(&sandbox, (run, &running), "worker 1", sent);
        assert!(!running.finish().succeeded().stderr.contains("Restarting"));
        let times = sandbox.times_trained(run, 0..ROWS);
        let again = times.iter().filter(|&&times| times > 1).count();
        assert!(
            times.iter().all(|times| (1..=2).contains(times)) && again < ROWS as usize / 10,
            "{again}"
        );
        assert_eq!(sandbox.metrics(run)[0]["samples"], ROWS);
    }
}

#[test]
fn a_server_goes_back_to_its_checkpoint_and_the_job_says_what_that_cost() {
    let sandbox = sandbox();
    for (run, sent) in [("asp", Signal::STOP), ("ssp", Signal::KILL)] {
        let consistency = format!("cluster={{consistency: {run}, servers: 1}}");
        let running = sandbox
            .start(&["train", "--out", run], &job(&[&consistency, "checkpoint.every=2000 steps"]));
        sandbox.wait_for_checkpoints(run, 2);
        wait_until_trained(&sandbox, run, 0.1);
        strike(&sandbox, (run, &running), "server 0", sent);
        let (said, times) =
            (running.finish().succeeded().stderr, sandbox.times_trained(run, 0..ROWS));
        let untrained = times.iter().filter(|&&times| times == 0).count();
        // The step that each worker had in flight is sent again.
        assert!(
            untrained.abs_diff(lost_updates(&said)) <= 4 && !said.contains("Restarting"),
            "{untrained} {said}"
        );
        assert!(untrained <= 8000 && times.iter().all(|&times| times <= 1));
    }
}

#[test]
fn daemons_that_are_started_again_take_their_places() {
    let (sandbox, address) = (sandbox(), format!("cluster.scheduler=127.0.0.1:{}", free_port()));
    let (settings, port) = (
        job(&[&address, "cluster.consistency=asp"]),
        format!("--listen=127.0.0.1:{}", free_port()),
    );
    let start = |args: &[&str]| sandbox.start(&[args, &["--out=run"]].concat(), &settings);
    let commands: [&[&str]; 5] = [
        &["scheduler"],
        &["server", "--rank=0", &port],
        &["server"],
        &["worker", "--rank=0"],
        &["worker"],
    ];
    let mut running = BTreeMap::from_iter(commands.iter().map(|args| start(args)).enumerate());
    wait_until_trained(&sandbox, "run", 0.02);
    // A server comes back at its old address, and a worker with no rank takes the one that is free.
    for (at, name) in [(1, "server 0"), (4, "worker 1")] {
        running.remove(&at);
        running.insert(at, start(commands[at]));
        wait_to_hear(&running[&0], &format!("{name} has been replaced"), 1);
    }
    // One that comes while its forerunner is only frozen waits, and the forerunner is then shut out.
    signal(running[&3].pid(), Signal::STOP);
    let frozen = running.insert(3, start(commands[3])).unwrap();
    wait_to_hear(&running[&0], "worker 0 has been replaced", 1);
    signal(frozen.pid(), Signal::CONT);
    assert_eq!(frozen.finish().status, Some(1));
    running.into_values().for_each(|process| drop(process.finish().succeeded()));
    assert_eq!(sandbox.metrics("run")[0]["samples"], ROWS);
}

#[test]
fn a_recommender_with_a_cache_outlasts_losses_until_the_restarts_are_used_up() {
    let sandbox = Sandbox::new();
    let settings =
        [CLUSTER, "cluster={cache: {policy: lru}, max_restarts: 2}", ENDLESS, "train.lr=0.003"];
    let running = sandbox.start(&["train", "--data=demo", "--out=run"], &settings);
    sandbox.training_cluster("run");
    for victim in ["worker 0", "server 1"] {
        strike(&sandbox, ("run", &running), victim, Signal::KILL);
    }
    let epochs = sandbox.metrics("run").len() + 3;
    let last = wait_for("more epochs", || sandbox.metrics("run").get(epochs).cloned());
    assert!(number(&last["hr"]) > 1.5 * number(&last["popularity_hr"]), "{last}");
    signal(sandbox.processes("run")["worker 1"], Signal::KILL);
    running.finish().failed(1, &["worker 1", "used up cluster.max_restarts"]);
}
