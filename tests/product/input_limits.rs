//! Input past a limit, and text that must stay text.

use std::fs;

use crate::harness::{CLUSTER, ENDLESS, Outcome, PROGRAM, Running, Sandbox, free_port, wait_for};

const JOB: [&str; 2] = ["data.source=ratings.csv", "train.epochs=1"];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[10; 20], 50);
    sandbox
}

/// Starts `sparsemill` through `launcher`, which is a program and its flags.
fn start_under(sandbox: &Sandbox, launcher: &[&str], args: &[&str], settings: &[&str]) -> Running {
    sandbox.start_as(sandbox.command(launcher[0]).args(&launcher[1..]).arg(PROGRAM), args, settings)
}

fn run_limited(sandbox: &Sandbox, limit: &str, args: &[&str], settings: &[&str]) -> Outcome {
    start_under(sandbox, &["prlimit", limit], args, settings).finish()
}

#[test]
fn the_parts_of_a_folder_share_one_limit_on_expansion() {
    let sandbox = Sandbox::new();
    let pack = "mkdir parts && yes 1,1 | head -c 40M | gzip >parts/0.csv.gz";
    sandbox.spawn(sandbox.command("sh").args(["-c", pack])).finish().succeeded();
    let part = fs::read(sandbox.path("parts/0.csv.gz")).unwrap();
    (1..16).for_each(|number| sandbox.write(&format!("parts/{number}.csv.gz"), &part));
    // There is not room to parse even one part.
    run_limited(&sandbox, "--data=100000000", &["data", "inspect", "parts"], &[])
        .failed(2, &["expands to more than 200 times"]);
    run_limited(&sandbox, "--data=100000000", &["data", "inspect", "parts/0.csv.gz"], &[])
        .failed(1, &["does not fit in memory"]);
}

#[test]
fn a_model_beyond_a_limit_on_memory_is_refused() {
    let sandbox = sandbox();
    let huge = [JOB[0], "model.layers=[16384,16384]"];
    for limit in ["--as=2000000000", "--data=2000000000"] {
        for mode in ["cluster=null", CLUSTER[1]] {
            run_limited(&sandbox, limit, &["train"], &[huge[0], huge[1], mode])
                .failed(2, &["does not fit in memory"]);
        }
    }
    let cluster = format!("cluster={{workers: 1, scheduler: '127.0.0.1:{}'}}", free_port());
    let job = [huge[0], huge[1], &cluster];
    let _others = ["scheduler", "server"].map(|role| sandbox.start(&[role, "--out=apart"], &job));
    run_limited(&sandbox, "--data=2000000000", &["worker", "--out=apart"], &job)
        .failed(2, &["does not fit in memory"]);

    let wide =
        [JOB[0], JOB[1], "model.layers=[2048,2048]", "checkpoint.every=never", "eval.negatives=1"];
    sandbox.run(&["train", "--out=wide"], &wide).succeeded();
    for command in [&["eval", "wide"][..], &["recommend", "wide", "--all"]] {
        run_limited(&sandbox, "--data=50000000", command, &[])
            .failed(2, &["does not fit in memory"]);
    }
}

#[test]
fn a_job_file_that_nests_deeply_is_refused_before_it_is_parsed() {
    let sandbox = Sandbox::new();
    // A bracket within quotes closes nothing.
    for opening in ["[", "[']',", "{a: "] {
        sandbox.write("job.yaml", opening.repeat(9999) + &"1,".repeat(480_000));
        sandbox.run(&["train", "-c", "job.yaml"], &[]).failed(2, &["job.yaml", "nests over 32"]);
    }
    sandbox.write("job.yaml", format!("# {}\ntrain: {{epochs: 1}}", "[".repeat(20_000)));
    sandbox.run(&["train", "-c", "job.yaml", "--dry-run"], &[]).succeeded();
}

#[test]
fn threads_beyond_the_cores_fix_the_bits_but_are_not_started() {
    let sandbox = sandbox();
    let job = [JOB[0], "train={epochs: 2, threads: 64}"];
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.split_once("Cpus_allowed_list:").unwrap().1.trim_start();
    let one_core = ["taskset", "-c", allowed.split(['-', ',', '\n']).next().unwrap()];
    start_under(&sandbox, &one_core, &["train", "--out=one"], &job).finish().succeeded();
    sandbox.run(&["train", "--out=all"], &job).succeeded();
    sandbox.assert_same_run(["one", "all"]);
    sandbox.run(&["train", "--out=unsliced"], &[job[0], job[1], "train.threads=1"]).succeeded();
    assert!(sandbox.weights_file("unsliced") != sandbox.weights_file("all"));

    let train =
        start_under(&sandbox, &one_core, &["train", "--out=run"], &[job[0], job[1], ENDLESS]);
    wait_for("an epoch", || sandbox.metrics("run").pop());
    let threads = fs::read_dir(format!("/proc/{}/task", train.pid())).unwrap().count();
    assert!(threads < 8, "{threads}");
}

#[test]
fn a_job_says_whom_it_awaits_and_where() {
    let sandbox = sandbox();
    for (run, launch, awaited) in [
        (
            "head",
            "{scheduler: true, servers: 1, workers: 1}",
            "1 of 2 workers to join the scheduler",
        ),
        ("member", "{workers: 1}", "the scheduler"),
    ] {
        let address = format!("127.0.0.1:{}", free_port());
        let cluster = format!(
            "cluster={{workers: 2, scheduler: '{address}', timeout: 4m, launch: {launch}}}"
        );
        let train = sandbox.start(&["train", "--out", run], &[JOB[0], &cluster]);
        let line = format!("waiting for {awaited} at {address}");
        wait_for("the line", || train.stderr().contains(&line).then_some(()));
        let status = sandbox.run(&["status", run], &[]).succeeded().stdout;
        assert!(status.contains("running") && status.contains(&line), "{status}");
    }
}

#[test]
fn control_characters_in_names_and_arguments_stay_text() {
    const NAME: &str = "a\nforged\u{1b}[2J\u{9b}\u{202e}";
    for format in ["text", "json"] {
        let mut sandbox = sandbox();
        sandbox.set_variable("SPARSEMILL_LOG_FORMAT", format);
        let [data, run, flag, absent] =
            [format!("{NAME}.csv"), format!("run{NAME}"), format!("--{NAME}"), format!("no{NAME}")];
        sandbox.write(&data, sandbox.read("ratings.csv"));
        let train = ["train", "--data", &data, "--out", &run, "--profile"];
        let outcomes = [
            sandbox.run(&train, &[JOB[1], CLUSTER[1]]).succeeded(),
            sandbox.run(&["status", &run], &[]).succeeded(),
            sandbox.run(&["eval", &run], &[]).succeeded(),
            sandbox.run(&["data", "inspect", &data], &[]).succeeded(),
            sandbox.run(&train, &[]),
            sandbox.run(&["train", "-c", &absent], &[]),
            sandbox.run(&["train"], &[&format!("{NAME}=1")]),
            sandbox.run(&[NAME], &[]),
            sandbox.run(&["status", &flag], &[]),
            sandbox.run(&["recommend", "run", "--all", "-k", NAME], &[]),
            sandbox.run(&["serve", "--listen", NAME], &[]),
        ];
        let logs = ["train", "worker-0"].map(|log| sandbox.read(&format!("{run}/logs/{log}.log")));
        let texts = outcomes.into_iter().map(|outcome| outcome.stdout + &outcome.stderr);
        for text in texts.chain(logs) {
            let acts = text.contains(['\u{1b}', '\u{9b}', '\u{202e}']) || text.contains("\nforged");
            assert!(text.contains("\\nforged") && !acts, "{text:?}");
        }
    }
}
