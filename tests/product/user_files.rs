//! What a run may do to a user's files.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{
    CLUSTER, ENDLESS, PROGRAM, Running, Sandbox, free_port, is_alive, signal, wait_for,
};

const JOB: [&str; 2] = ["data.source=ratings.csv", "train={epochs: 1, threads: 1}"];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[10; 20], 50);
    sandbox
}

fn resume(sandbox: &Sandbox, run: &str, settings: &[&str]) -> Running {
    sandbox.start(&["train", "--out", run, "--resume"], &[&JOB, settings].concat())
}

/// Runs a line of the shell in which `$TRAIN` is the command of `JOB`.
fn shell(sandbox: &Sandbox, line: &str) -> Running {
    let train = format!(
        "{PROGRAM} train --data=ratings.csv --set=train.threads=1 --set=model.kind=neumf --set=data.holdout=last"
    );
    sandbox.spawn(sandbox.command("sh").env("TRAIN", train).args(["-c", line]))
}

/// Every file at or below `path`, with its contents.
fn files_under(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => [(path.into(), fs::read(path).unwrap())].into(),
    }
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_folder_of_someone_elses_is_refused_and_left_as_it_is() {
    let sandbox = sandbox();
    let cluster = format!("cluster={{workers: 1, scheduler: '127.0.0.1:{}'}}", free_port());
    let folders: [&[&str]; 8] = [
        &["profile/orders.csv"],
        &["trace.json", "report.html", "progress.json", "token"],
        &["cluster.json"],
        &["model.partial/model.json", "model.removed/notes.txt"],
        &["metrics.jsonl", "config.yaml", "logs/train.log"],
        &["logs/server.log"],
        &["checkpoints/1/manifest.json"],
        &[".hidden"],
    ];
    for (number, names) in folders.into_iter().enumerate() {
        let run = format!("theirs{number}");
        names.iter().for_each(|name| sandbox.write(&format!("{run}/{name}"), "{\"epoch\": 1}\n"));
        let before = files_under(&sandbox.path(&run));
        for (command, flags) in [
            ("train", &[][..]),
            ("train", &["--resume"]),
            ("train", &["--set", &cluster, "--set=cluster.launch.workers=1"]),
            ("scheduler", &["--set", &cluster, "--resume"]),
            ("server", &["--set", &cluster]),
            ("worker", &["--set", &cluster]),
        ] {
            let refusal = sandbox.run(&[&[command, "--out", &run], flags].concat(), &JOB);
            refusal.failed(2, &["is not a sparsemill run", "--out"]);
            assert!(!refusal.stderr.contains("--resume"), "{refusal:?}");
        }
        assert_eq!(files_under(&sandbox.path(&run)), before);
    }
    resume(&sandbox, "theirs0/new/..", &[]).finish().failed(2, &["is not a sparsemill run"]);
    sandbox.write("secret/token", "mine");
    resume(&sandbox, "secret", &CLUSTER).finish().failed(2, &["it holds token"]);
    sandbox
        .run(&["server", "--out=unused"], &["cluster.workers=1"])
        .failed(2, &["port other than 0"]);
    assert!(!sandbox.path("unused").exists());
    fs::create_dir_all(sandbox.path("volume/lost+found")).unwrap();
    resume(&sandbox, "volume", &[]).finish().succeeded();
}

#[test]
fn a_run_with_no_marker_is_known_by_its_contents() {
    let sandbox = sandbox();
    resume(&sandbox, "unsaved", &["checkpoint.every=never"]).finish().succeeded();
    resume(&sandbox, "failed", &["train={optimizer: sgd, lr: 1e30, batch_size: 50}"])
        .finish()
        .failed(1, &["diverged"]);
    fs::remove_file(sandbox.path("failed/logs/sparsemill.run")).unwrap();
    for run in ["unsaved", "failed"] {
        assert!(!sandbox.path(run).join("logs/sparsemill.run").exists());
        resume(&sandbox, run, &[]).finish().succeeded();
    }
    sandbox.write("member/logs/worker-0.log", "");
    sandbox.write("member/logs/train-node1-pid7.yaml", "");
    resume(&sandbox, "member", &[]).finish().succeeded();
}

#[test]
fn files_that_are_added_to_a_run_stay_when_it_goes_on() {
    let sandbox = sandbox();
    let job = ["checkpoint={every: 1 epoch, keep: 1}", "debug.profile=true"];
    resume(&sandbox, "run", &job).finish().succeeded();
    let added = [
        "model/README.md",
        "model/export/model.onnx",
        "model/titles.json",
        "model.removed/notes.txt",
        "model.earlier/notes.txt",
        "profile/orders.json",
        "checkpoints/000001/notes.txt",
        "checkpoints/partial-results/notes.txt",
    ];
    added.iter().for_each(|name| sandbox.write(&format!("run/{name}"), "mine"));
    let weights = sandbox.weights_file("run");
    resume(&sandbox, "run", &[job[0], "train.epochs=3"]).finish().succeeded();
    added.iter().for_each(|name| assert_eq!(sandbox.read(&format!("run/{name}")), "mine"));
    assert!(sandbox.weights_file("run") != weights);
    for own in ["trace.json", "profile/worker-0.json", "model.partial", "checkpoints/000002"] {
        assert!(!sandbox.path("run").join(own).exists(), "{own}");
    }
}

#[test]
fn a_folder_that_cannot_be_locked_is_refused() {
    let sandbox = sandbox();
    let no_locks =
        "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }";
    sandbox.write("no_locks.c", no_locks);
    shell(&sandbox, "cc -shared -fPIC -o no_locks.so no_locks.c").finish().succeeded();
    shell(&sandbox, "LD_PRELOAD=$PWD/no_locks.so $TRAIN --out run")
        .finish()
        .failed(2, &["cannot lock run", "file system with locks"]);
    assert!(sandbox.metrics("run").is_empty());
}

#[test]
fn a_run_is_no_more_open_than_its_input() {
    let sandbox = sandbox();
    for (input, allowed) in [(0o644, 0o755), (0o640, 0o750), (0o600, 0o700)] {
        set_mode(&sandbox.path("ratings.csv"), input);
        let line =
            format!("umask 22 && $TRAIN --out {input:o} --set=train.epochs=1 --set={}", CLUSTER[1]);
        shell(&sandbox, &line).finish().succeeded();
        let run = sandbox.path(&format!("{input:o}"));
        assert_eq!((mode(&run), mode(&run.join("model/users.json"))), (allowed, input));
        assert!(files_under(&run).keys().all(|file| mode(file) & !input == 0));
    }

    set_mode(&sandbox.path("ratings.csv"), 0o644);
    set_mode(&sandbox.path("644/model/users.json"), 0o600);
    let line = "umask 22 && $TRAIN --out warm --set=train.epochs=1 --set=train.init_from=644";
    shell(&sandbox, line).finish().succeeded();
    assert_eq!(mode(&sandbox.path("warm/model/users.json")), 0o600);

    sandbox.write("closed/ratings.csv", sandbox.read("ratings.csv"));
    set_mode(&sandbox.path("closed"), 0o700);
    let cluster = format!("cluster={{workers: 1, scheduler: '127.0.0.1:{}'}}", free_port());
    let job = [JOB[1], "data.source=closed/ratings.csv", &cluster];
    let daemons =
        ["worker", "server", "scheduler"].map(|role| sandbox.start(&[role, "--out=apart"], &job));
    daemons.into_iter().for_each(|daemon| drop(daemon.finish().succeeded()));
    assert_eq!(mode(&sandbox.path("apart")), 0o700);
}

#[test]
fn the_parse_cache_is_private_and_drops_what_has_lost_its_source() {
    let (sandbox, left) = (sandbox(), "cache/parsed/0123456789abcdef");
    sandbox.write(
        "people.csv",
        "email,item\nann@example.com,1\nann@example.com,2\nann@example.com,3\nann@example.com,4\n",
    );
    // An entry of another format, and the draft of a process that was killed.
    for ending in ["-0123456789abcdef-0123456789abcdef.bin", ".partial", ".lock"] {
        sandbox.write(&format!("{left}{ending}"), "ann@example.com");
    }
    let with_address = || {
        let mut files = files_under(&sandbox.path("cache"));
        files.retain(|_, bytes| String::from_utf8_lossy(bytes).contains("ann@example.com"));
        Vec::from_iter(files.keys().map(|file| mode(file)))
    };
    sandbox.run(&["data", "inspect", "people.csv"], &[]).succeeded();
    assert_eq!((mode(&sandbox.path("cache/parsed")), with_address()), (0o700, vec![0o600]));
    fs::remove_file(sandbox.path("people.csv")).unwrap();
    sandbox.run(&["data", "inspect", "ratings.csv"], &[]).succeeded();
    assert!(with_address().is_empty());
}

#[test]
fn a_reader_sees_one_whole_model_while_a_link_is_switched() {
    let sandbox = sandbox();
    resume(&sandbox, "a", &[]).finish().succeeded();
    sandbox.write_ratings(&[8; 30], 70);
    resume(&sandbox, "b", &["model.factors=4"]).finish().succeeded();
    let recommend = |model| sandbox.run(&["recommend", model, "--user=1"], &[]);
    let answers = ["a", "b"].map(|model| recommend(model).succeeded().stdout);
    symlink("a", sandbox.path("current")).unwrap();
    let is_done = AtomicBool::new(false);
    let outcomes = std::thread::scope(|scope| {
        scope.spawn(|| {
            for model in ["b", "a"].iter().cycle().take_while(|_| !is_done.load(Ordering::Relaxed))
            {
                symlink(model, sandbox.path("next")).unwrap();
                fs::rename(sandbox.path("next"), sandbox.path("current")).unwrap();
                std::thread::sleep(Duration::from_micros(50));
            }
        });
        let outcomes = Vec::from_iter((0..60).map(|_| recommend("current")));
        is_done.store(true, Ordering::Relaxed);
        outcomes
    });
    outcomes.into_iter().for_each(|outcome| assert!(answers.contains(&outcome.succeeded().stdout)));
}

#[test]
fn a_hangup_saves_a_checkpoint_unless_it_is_ignored() {
    let sandbox = sandbox();
    let never = "checkpoint.every=never";
    for (run, victim) in [("local", None), ("train", None), ("worker", Some("worker 1"))] {
        let mode = if run == "local" { "cluster=null" } else { CLUSTER[1] };
        let train = resume(&sandbox, run, &[ENDLESS, never, mode]);
        wait_for("an epoch", || sandbox.metrics(run).pop());
        signal(victim.map_or(train.pid(), |name| sandbox.processes(run)[name]), Signal::HUP);
        train.finish().failed(129, &["SIGHUP", "a checkpoint at", "--resume"]);
        assert_eq!(sandbox.checkpoints(run).len(), 1);
    }

    let train = shell(&sandbox, &format!("exec nohup $TRAIN --out nohup --set={ENDLESS}"));
    wait_for("an epoch", || sandbox.metrics("nohup").pop());
    // Of two signals that are both pending, the system delivers SIGHUP first.
    [Signal::HUP, Signal::TERM].into_iter().for_each(|sent| signal(train.pid(), sent));
    train.finish().failed(143, &["a checkpoint at"]);
}

#[test]
fn a_job_whose_terminal_closes_saves_and_says_so_in_its_log() {
    let sandbox = sandbox();
    // Each epoch prints a line, which fails once the terminal is gone.
    let job = format!("--set={ENDLESS} --set=checkpoint.every=never --set={}", CLUSTER[1]);
    let line = format!("SHELL=/bin/sh exec script -qc \"exec $TRAIN --out run {job}\" /dev/null");
    let terminal = shell(&sandbox, &line);
    let processes = sandbox.training_cluster("run");
    drop(terminal);
    let log = wait_for("the job's end", || {
        Some(sandbox.read("run/logs/train.log")).filter(|log| log.contains("ERROR"))
    });
    assert!(log.contains("stopped by SIGHUP; a checkpoint at"), "{log}");
    assert!(sandbox.checkpoints("run").len() == 1 && !processes.values().any(|&pid| is_alive(pid)));
}

#[test]
fn a_restart_goes_on_with_the_data_that_the_job_began_with() {
    for has_cache in [true, false] {
        let sandbox = sandbox();
        if !has_cache {
            sandbox.write("cache", "a file where the folder should be");
        }
        let train = resume(&sandbox, "run", &[CLUSTER[1], ENDLESS, "checkpoint.every=1 epoch"]);
        let before = sandbox.training_cluster("run");
        wait_for("a checkpoint", || sandbox.checkpoints("run").pop());
        let mut source = File::options().append(true).open(sandbox.path("ratings.csv")).unwrap();
        source.write_all(b"999,1,4.0,0\n").unwrap();
        // This drops the cache's entry of the data as it was.
        sandbox.run(&["data", "inspect", "ratings.csv"], &[]).succeeded();
        signal(before["worker 1"], Signal::KILL);
        wait_for("the restart", || {
            let said = train.stderr();
            assert!(!said.contains("error: "), "{said}");
            said.contains("Resuming from").then_some(())
        });
        let epochs = sandbox.metrics("run").len();
        wait_for("another epoch", || sandbox.metrics("run").get(epochs).cloned());
        signal(train.pid(), Signal::TERM);
        train.finish().failed(143, &["a checkpoint at"]);
        let lines = sandbox.metrics("run");
        assert!(lines.iter().all(|line| line["samples"] == lines[0]["samples"]));
        assert!(!sandbox.path("run/config.dataset").exists());
    }
}

#[test]
fn answers_replace_no_data_of_the_model_and_no_file_of_a_run() {
    let sandbox = crate::defaults::shop();
    sandbox.write("parts/shop.csv", sandbox.read("shop.csv"));
    sandbox.write("valid.csv", "user,item,rating,time\nu0,i50,5,9\n");
    sandbox.write("test.csv", "user,item,rating,time\nu0,i60,5,10\n");
    let job = ["data={validation: valid.csv, test: test.csv}", "train.epochs=1"];
    for (run, refit) in [("plain", "train.refit=false"), ("refitted", "train.refit=true")] {
        sandbox.train(run, "parts", &[&job[..], &[refit]].concat());
    }
    let data = ["parts/shop.csv", "valid.csv", "test.csv"];
    let of_runs = ["plain/metrics.jsonl", "refitted/config.yaml", "plain/model/items.json"];
    let not_yet_there = ["plain/model/titles.json", "refitted/logs/../trace.json"];
    for (command, model) in [("recommend", "plain"), ("similar", "refitted/model")] {
        let answer = |out| sandbox.run(&[command, model, "--all", "--out", out], &[]);
        for out in [&data[..], &of_runs, &not_yet_there].concat() {
            let before = std::fs::read(sandbox.path(out)).ok();
            answer(out).failed(2, &["name another file"]);
            assert_eq!(std::fs::read(sandbox.path(out)).ok(), before, "{out}");
        }
        for out in ["plain/answers.csv", "metrics.jsonl"] {
            answer(out).succeeded();
        }
    }
}
