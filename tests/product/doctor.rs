//! `doctor --gpu --full`.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;
use sparsemill_cuda::check::difference;

use crate::harness::{
    Outcome, PROGRAM, Running, Sandbox, descendants, is_alive, number, project_file, signal,
    wait_for,
};

/// These are quick, and the first three each have kernels of their own.
const SMALL_CHECKS: [&str; 4] = [
    "--only=kernels/cache",
    "--only=kernels/shared-gradients",
    "--only=kernels/ranking",
    "--only=kernels/sampling",
];

fn start(sandbox: &Sandbox, args: &[&str]) -> Running {
    sandbox.start(&[&["doctor", "--gpu", "--out=report.json"], args].concat(), &[])
}

fn run(sandbox: &Sandbox, args: &[&str]) -> (Outcome, Value) {
    (start(sandbox, args).finish(), sandbox.json("report.json"))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn statuses(report: &Value) -> Vec<&str> {
    list(&report["checks"]).iter().map(|check| check["status"].as_str().unwrap()).collect()
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    list(&report["checks"]).iter().find(|check| check["name"] == name).unwrap()
}

#[track_caller]
fn assert_has(value: &Value, phrase: &str) {
    assert!(value.to_string().contains(phrase), "{phrase} in {value:#}");
}

/// Had any task used up its deadline, each later one would still have had its part of the limit.
#[track_caller]
fn assert_deadlines_add_up(report: &Value) {
    let tasks = [list(&report["machine"]), list(&report["checks"])].concat();
    let mut left = number(&report["time_limit_seconds"]);
    let part = left / 2.0 / tasks.len() as f64;
    for (task, later) in tasks.iter().zip((0..tasks.len()).rev()) {
        let deadline = number(&task["deadline_seconds"]);
        assert!(deadline >= part && deadline + later as f64 * part <= left, "{report:#}");
        left -= number(&task["seconds"]);
    }
}

/// The sandbox is the `TMPDIR` too.
fn scratch_folders(sandbox: &Sandbox) -> usize {
    let names = fs::read_dir(sandbox.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().starts_with(".tmp")).count()
}

#[test]
fn one_copied_binary_passes_every_check_and_leaves_only_its_report() {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set_variable("STAND_IN_GPUS", "2");
    // A job that the shell belongs to must not draw the checks' jobs in.
    sandbox.set_variable("DMLC_ROLE", "worker");
    sandbox.copy(PROGRAM, "alone");
    let mut doctor = sandbox.command(sandbox.path("alone"));
    let doctor = sandbox.spawn(doctor.args(["doctor", "--gpu", "--full", "--out", "report.json"]));
    let printed = doctor.finish_within(std::time::Duration::from_secs(480)).succeeded().stdout;

    let report = sandbox.json("report.json");
    assert!(report["passed"] == true && statuses(&report).iter().all(|&status| status == "ok"));
    assert!(number(&report["time_limit_seconds"]) < 480.0);
    assert_deadlines_add_up(&report);
    for job in ["local", "auto", "wide", "ps", "cached", "pipeline", "resume"] {
        let name = format!("jobs/{job}");
        let against_cpu = list(&check(&report, &name)["findings"]).last().unwrap();
        // Rounding shows that two devices were compared.
        assert!(number(&against_cpu["differences"]["losses"]) > 0.0, "{against_cpu}");
        assert!(printed.contains(&format!("ok      {name}")), "{printed}");
    }
    assert_eq!(check(&report, "nccl")["findings"][0]["ranks"], 2);
    for (model, kernels) in [("speed/default", "fused"), ("speed/wide", "cuBLAS")] {
        let [_limits, trial, batches @ ..] = list(&check(&report, model)["findings"]) else {
            panic!("{report:#}")
        };
        assert!(number(&trial["samples_per_second"]) > 0.0 && batches.len() == 3, "{report:#}");
        assert_has(&trial["text"], kernels);
    }
    assert!(scratch_folders(&sandbox) == 0 && !sandbox.path("cache").exists());
}

/// A kernel that is added with no check fails here.
#[test]
fn some_check_fails_without_each_kernel() {
    let folders = ["kernels/cuda/device", "models/ncf/device"];
    let files = folders.into_iter().flat_map(|folder| fs::read_dir(project_file(folder)).unwrap());
    let source =
        String::from_iter(files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()));
    let kernels = Vec::from_iter(source.split("__global__").skip(1).map(|definition| {
        let head = definition.split_once('{').unwrap().0;
        head.rsplit_once('(').unwrap().0.split_whitespace().last().unwrap()
    }));
    assert!(kernels.contains(&"renew_rows") && kernels.contains(&"wide_loss"), "{kernels:?}");

    // The quick checks come first, and the last group has them all.
    let groups = [
        &SMALL_CHECKS[..3],
        &["--only=kernels/wide-mlp"],
        &["--only=kernels/fused-mf"],
        &SMALL_CHECKS[3..],
        &["--only=kernels"],
    ];
    let mut sandbox = Sandbox::with_gpu();
    for kernel in kernels {
        sandbox.set_variable("STAND_IN_SKIP", kernel);
        let notices = |only: &&[&str]| statuses(&run(&sandbox, only).1).contains(&"failed");
        assert!(groups.iter().any(notices), "no check of `doctor --gpu` needs the kernel {kernel}");
    }
    sandbox.set_variable("STAND_IN_SKIP", "no_such_kernel");
    run(&sandbox, &groups[..4].concat()).0.succeeded();
}

#[test]
fn a_wrong_kernel_a_hang_and_a_crash_each_fail_their_own_check_and_hide_no_other() {
    let mut sandbox = Sandbox::with_gpu();
    // The stand-in compiles now, and not within the short limit below.
    run(&sandbox, &SMALL_CHECKS).0.succeeded();
    sandbox.set_variable("STAND_IN_SKIP", "renew_rows");
    sandbox.set_variable("STAND_IN_HANG_IN", "apply_gradients");
    sandbox.set_variable("STAND_IN_CRASH_IN", "rank_first");
    let (outcome, report) = run(&sandbox, &[&SMALL_CHECKS[..], &["--time-limit=30s"]].concat());
    outcome.failed(1, &["kernels/cache, kernels/shared-gradients, kernels/ranking"]);
    assert_eq!(statuses(&report), ["failed", "failed", "failed", "ok"]);
    let causes = ["differ from the CPU's", "did not finish in", "crashed (signal: 6"];
    for (check, cause) in list(&report["checks"]).iter().zip(causes) {
        assert_has(&check["cause"], cause);
        assert!(outcome.stdout.contains(cause), "{outcome:#?}");
    }
    assert_deadlines_add_up(&report);
    assert_eq!(report["passed"], false);
}

#[test]
fn a_job_that_strays_from_the_cpus_fails_and_one_that_crashes_leaves_its_logs() {
    let mut sandbox = Sandbox::with_gpu();
    // A job's own start-up check does not use this kernel.
    sandbox.set_variable("STAND_IN_SKIP", "admit_rows");
    let (_, report) = run(&sandbox, &["--only=jobs/cached"]);
    assert_has(&report["checks"][0]["cause"], "the losses differ from those of the CPU's run");

    sandbox.set_variable("STAND_IN_CRASH_IN", "claim_rows");
    let (_, report) = run(&sandbox, &["--only=jobs/auto", "--only=jobs/ps"]);
    assert_has(
        &check(&report, "jobs/auto")["cause"],
        "did not use the GPU: its start-up check crashed",
    );
    assert_has(&check(&report, "jobs/ps")["cause"], "SIGABRT");
    assert_has(&check(&report, "jobs/ps")["output"], "worker-0.log: ");
}

#[test]
fn a_job_that_hangs_leaves_its_logs() {
    let mut sandbox = Sandbox::with_gpu();
    // The stand-in compiles now, and not within the short limit below.
    run(&sandbox, &["--only=jobs/cached"]).0.succeeded();
    sandbox.set_variable("STAND_IN_HANG_IN", "admit_rows");
    let (_, report) = run(&sandbox, &["--only=jobs/cached", "--time-limit=30s"]);
    assert_has(&report["checks"][0]["cause"], "did not finish in");
    assert_has(&report["checks"][0]["output"], "worker-0.log: ");
}

#[test]
fn kernels_that_compute_wrongly_are_not_timed() {
    let mut sandbox = Sandbox::with_gpu();
    sandbox.set_variable("STAND_IN_WRONG_EXP", "1");
    let (outcome, report) = run(&sandbox, &["--only=speed/default"]);
    outcome.failed(1, &["speed/default"]);
    assert_has(&report["checks"][0]["findings"], "copy_bytes_per_second");
    assert!(!outcome.stdout.contains("samples/s"), "{outcome:#?}");
}

#[test]
fn nccl_is_checked_on_one_gpu_and_a_rank_that_crashes_is_named() {
    let mut sandbox = Sandbox::with_gpu();
    let (outcome, report) = run(&sandbox, &["--only=nccl"]);
    outcome.succeeded();
    assert_eq!(report["checks"][0]["findings"][0]["ranks"], 1);
    sandbox.set_variable("STAND_IN_CRASH_IN", "ncclCommInitRank");
    assert_has(&run(&sandbox, &["--only=nccl"]).1["checks"][0]["cause"], "rank 0: crashed");
}

#[test]
fn a_check_whose_library_is_missing_is_skipped_with_the_fix() {
    let (mut sandbox, [driver, nvrtc, _]) = (Sandbox::with_gpu(), sparsemill_stand_in::folders());
    sandbox.set_variable("LD_LIBRARY_PATH", std::env::join_paths([driver, nvrtc]).unwrap());
    let (outcome, report) = run(&sandbox, &["--only=kernels/wide-m", "--only=nccl"]);
    assert_eq!(statuses(&report), ["ok", "skipped", "skipped"]);
    assert_has(&check(&report, "kernels/wide-mlp")["cause"], "nvidia-cublas");
    assert_has(&check(&report, "nccl")["cause"], "nvidia-nccl");
    assert!(outcome.succeeded().stdout.contains("1 passed, 0 failed, 2 skipped"));
}

#[test]
fn a_driver_that_is_missing_or_crashes_is_in_the_report() {
    let mut crashing = Sandbox::with_gpu();
    crashing.set_variable("STAND_IN_CRASH_IN", "cuInit");
    for (sandbox, status, phrase) in [(Sandbox::new(), 2, "driver"), (crashing, 1, "crashed")] {
        let (outcome, report) = run(&sandbox, &["--only=nccl"]);
        outcome.failed(status, &[phrase]);
        assert_has(&report["machine"], phrase);
        assert!(report["passed"] == false && statuses(&report) == ["not_run"], "{report:#}");
    }
}

#[test]
fn a_run_that_is_interrupted_or_killed_leaves_its_report_and_no_process() {
    for sent in [Signal::INT, Signal::KILL] {
        let mut sandbox = Sandbox::with_gpu();
        sandbox.set_variable("STAND_IN_HANG_IN", "apply_gradients");
        let doctor = start(&sandbox, &SMALL_CHECKS);
        wait_for("the second check", || {
            let report =
                sandbox.path("report.json").exists().then(|| sandbox.json("report.json"))?;
            (statuses(&report)[1] == "unfinished").then_some(())
        });
        let child = wait_for("its process", || descendants(doctor.pid()).get(1).copied());
        signal(doctor.pid(), sent);
        let outcome = doctor.finish();
        wait_for("the check to end", || (!is_alive(child)).then_some(()));
        let report = sandbox.json("report.json");
        assert_eq!(statuses(&report), ["ok", "unfinished", "not_run", "not_run"]);
        assert_eq!(report["passed"], false);
        if sent == Signal::INT {
            outcome.failed(130, &["SIGINT during kernels/shared-gradients"]);
            assert_eq!(scratch_folders(&sandbox), 0);
        }
    }
}

#[test]
fn bad_flags_are_refused_before_any_check_and_lose_no_file() {
    let sandbox = Sandbox::with_gpu();
    sandbox.write("mine.json", "{\"checks\": []}");
    for (flag, phrase) in [
        ("--out=mine.json", "not an earlier report"),
        ("--out=traces", "not an earlier report"),
        ("--out=absent/report.json", "choose another --out"),
        ("--only=job/ps", "jobs/ps"),
    ] {
        let outcome = sandbox.run(&["doctor", "--gpu", flag], &[]);
        outcome.failed(2, &[phrase]);
        assert_eq!(outcome.stdout, "");
    }
    assert_eq!(sandbox.read("mine.json"), "{\"checks\": []}");
}

#[test]
fn nan_and_missing_values_are_within_no_tolerance() {
    assert_eq!([difference(&[], &[]), difference(&[2.0], &[2.0])], [0.0; 2]);
    assert!((difference(&[3000.0, 4500.0], &[3000.0, 4000.0]) - 0.1).abs() < 1e-6);
    let pairs: [[&[f64]; 2]; 2] = [[&[1.0, f64::NAN], &[1.0, 2.0]], [&[1.0], &[1.0, 2.0]]];
    assert!(pairs.iter().all(|&[a, b]| difference(a, b).is_nan() && difference(b, a).is_nan()));
}
