//! Whatever goes wrong that is not mended by a restart, the run ends with one message and leaves no process behind.

use std::collections::BTreeMap;
use std::net::TcpListener;

use rustix::process::Signal;

use crate::harness::{CLUSTER, ENDLESS, Running, Sandbox, is_alive, signal, wait_for};

fn endless_cluster(settings: &[&str]) -> (Sandbox, Running, BTreeMap<String, u32>) {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[50; 200], 300);
    let settings = [&CLUSTER[..], &[ENDLESS, "cluster.max_restarts=0"], settings].concat();
    let train = sandbox.start(&["train", "--data", "ratings.csv", "--out", "run"], &settings);
    let processes = sandbox.training_cluster("run");
    assert_eq!(
        Vec::from_iter(processes.keys()),
        ["scheduler 0", "server 0", "server 1", "worker 0", "worker 1"]
    );
    assert!(processes.values().all(|&pid| is_alive(pid) && pid != train.pid()));
    (sandbox, train, processes)
}

#[track_caller]
fn assert_nothing_left(sandbox: &Sandbox, processes: &BTreeMap<String, u32>) {
    assert!(processes.values().all(|&pid| !is_alive(pid)), "{processes:?}");
    assert!(!sandbox.path("run/cluster.json").exists() && !sandbox.path("run/model").exists());
}

#[test]
fn bad_data_is_named_before_anything_starts() {
    let sandbox = Sandbox::new();
    sandbox.write("empty.csv", "");
    sandbox.write("bad.csv", "userId,movieId,rating,timestamp\n1,2,3.0,4\n1,3,high,5\n");
    sandbox.write("joined.csv", "user,item\n1,10\nitem,user\n2,10\n");
    sandbox.run(&["train", "--data", "joined.csv"], &[]).failed(2, &["line 3", "second header"]);
    for (file, phrase) in
        [("absent.csv", "absent.csv"), ("empty.csv", "empty"), ("bad.csv", "line 3")]
    {
        sandbox.run(&["train", "--data", file], &CLUSTER).failed(2, &[file, phrase]);
    }
    assert!(!sandbox.path("runs").exists());
}

#[test]
fn bad_settings_are_named_with_their_line() {
    let sandbox = Sandbox::new();
    sandbox.write("job.yaml", "train:\n  epochs: 2\n  optimiser: sgd\n");
    sandbox
        .run(&["train", "-c", "job.yaml"], &[])
        .failed(2, &["job.yaml, line 3", "train.optimizer"]);
    sandbox.run(&["train", "-c", "absent.yaml"], &[]).failed(2, &["absent.yaml"]);
    sandbox.run(&["train"], &["train.lr=-1"]).failed(2, &["train.lr is -1"]);
    sandbox.run(&["train", "--out", "job.yaml"], &[]).failed(2, &["job.yaml", "--out"]);
    sandbox
        .run(&["train", "--data", "demo"], &["data.source=demo"])
        .failed(2, &["--data and --set"]);
    sandbox.run(&["train", "--frobnicate"], &[]).failed(2, &["--frobnicate"]);
}

#[test]
fn a_busy_port_is_named_and_the_folder_can_be_used_again() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[10; 20], 50);
    let occupant = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = occupant.local_addr().unwrap().to_string();
    let (args, busy) = (
        ["train", "--data", "ratings.csv", "--out", "run"],
        format!("cluster.scheduler={address}"),
    );
    sandbox.run(&args, &[CLUSTER[0], &busy]).failed(1, &[&address, "in use", "cluster.scheduler"]);
    sandbox.run(&args, &CLUSTER).succeeded();
}

#[test]
fn a_loss_that_turns_nan_ends_the_run_without_a_model() {
    let sandbox = Sandbox::new();
    let modes: [&[&str]; 3] = [&[], &CLUSTER, &[CLUSTER[1], "cluster.consistency=bsp"]];
    for (index, mode) in modes.into_iter().enumerate() {
        let (run, settings) =
            (format!("run{index}"), [mode, &["train.optimizer=sgd", "train.lr=1e30"]].concat());
        sandbox.run(&["train", "--out", &run], &settings).failed(1, &["NaN", "train.lr"]);
        assert!(!sandbox.path(&run).join("model").exists());
    }
}

#[test]
fn weights_that_overflow_in_the_last_step_are_not_saved() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[10; 5], 50);
    let settings = ["train.epochs=1", "train.optimizer=sgd", "train.lr=1e38", "model.init_std=10"];
    sandbox
        .run(&["train", "--data", "ratings.csv", "--out", "run"], &settings)
        .failed(1, &["holds NaN or infinity"]);
    assert!(!sandbox.path("run/model").exists() && !sandbox.path("run/model.partial").exists());
}

#[test]
fn a_dead_child_is_named() {
    for (victim, name) in
        [("worker 1", "worker 1"), ("server 0", "server 0"), ("scheduler 0", "the scheduler")]
    {
        let (sandbox, train, processes) = endless_cluster(&["cluster.consistency=bsp"]);
        signal(processes[victim], Signal::KILL);
        train.finish().failed(1, &[&format!("{name} (pid {}) was killed", processes[victim])]);
        assert_nothing_left(&sandbox, &processes);
    }
}

#[test]
fn a_frozen_child_is_named_after_the_timeout() {
    for (victim, name) in
        [("worker 0", "worker 0"), ("server 1", "server 1"), ("scheduler 0", "the scheduler")]
    {
        let (sandbox, train, processes) = endless_cluster(&["cluster.timeout=3s"]);
        signal(processes[victim], Signal::STOP);
        train.finish().failed(1, &[name, "silent for 3s"]);
        assert_nothing_left(&sandbox, &processes);
    }
}

#[test]
fn train_gives_up_when_all_its_children_freeze() {
    let (sandbox, train, processes) = endless_cluster(&["cluster.timeout=2s"]);
    processes.values().for_each(|&pid| signal(pid, Signal::STOP));
    train.finish().failed(1, &["silent", "cluster.timeout"]);
    assert_nothing_left(&sandbox, &processes);
}

#[test]
fn a_job_survives_being_suspended() {
    // Epochs so short that their events soon fill the pipe to a suspended `train`.
    let (sandbox, train, processes) = endless_cluster(&[
        "cluster.timeout=2s",
        "data.negatives=0",
        "model.kind=mf",
        "eval.negatives=1",
    ]);
    let more_epochs = |count: usize| {
        let epochs = || sandbox.read("run/metrics.jsonl").lines().count();
        let done = epochs();
        wait_for("more epochs", || {
            assert!(processes.values().all(|&pid| is_alive(pid)), "{}", train.stderr());
            (epochs() > done + count).then_some(())
        });
    };
    signal(train.pid(), Signal::STOP);
    more_epochs(300);
    processes.values().for_each(|&pid| signal(pid, Signal::STOP));
    std::thread::sleep(std::time::Duration::from_secs(6));
    processes.values().chain([&train.pid()]).for_each(|&pid| signal(pid, Signal::CONT));
    more_epochs(300);
}

#[test]
fn children_do_not_outlive_a_killed_train() {
    let (sandbox, train, processes) = endless_cluster(&[]);
    signal(train.pid(), Signal::KILL);
    assert_eq!(train.finish().status, None);
    wait_for("the children to exit", || {
        processes.values().all(|&pid| !is_alive(pid)).then_some(())
    });
    assert_nothing_left(&sandbox, &processes);
}

#[test]
fn tables_beyond_a_servers_memory_name_the_setting() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[50; 200], 300);
    let settings = [&CLUSTER[..], &["cluster.server_memory=50KiB"]].concat();
    let train = sandbox.run(&["train", "--data", "ratings.csv", "--out", "run"], &settings);
    train.failed(1, &["add servers", "cluster.server_memory"]);
}
