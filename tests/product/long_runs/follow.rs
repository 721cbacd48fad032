//! `data.follow`.

use std::fs::{self, File};
use std::io::Write;

use rustix::process::Signal;

use super::{COUNTING, own_keys, own_rows, wait_to_hear};
use crate::clicks::log;
use crate::harness::{Running, Sandbox, is_alive, number, project_file, signal, wait_for};

fn follow(sandbox: &Sandbox, settings: &[&str]) -> Running {
    fs::create_dir_all(sandbox.path("logs")).unwrap();
    sandbox.start(
        &["train", "--data=logs", "--out=run", "--resume"],
        &[&["data.follow=true"], settings].concat(),
    )
}

fn stop(job: Running) {
    signal(job.pid(), Signal::TERM);
    job.finish().failed(143, &["--resume"]);
}

fn wait_for_rows(sandbox: &Sandbox, rows: u64) {
    let trained =
        || sandbox.metrics("run").iter().map(|line| number(&line["samples"]) as u64).sum::<u64>();
    wait_for("the rows", || (trained() >= rows).then_some(()));
    assert_eq!(trained(), rows);
}

fn append(sandbox: &Sandbox, name: &str, text: impl AsRef<[u8]>) {
    File::options()
        .append(true)
        .open(sandbox.path(name))
        .unwrap()
        .write_all(text.as_ref())
        .unwrap();
}

#[test]
fn each_row_is_trained_once_through_stops_kills_and_other_workers() {
    let sandbox = Sandbox::with_own_defaults();
    let start =
        |place| follow(&sandbox, &[&COUNTING[..], &[place, "checkpoint.every=200 steps"]].concat());
    let job = start("cluster=null");
    wait_to_hear(&job, "Waiting for the first file", 1);
    sandbox.write("logs/first.csv", own_keys(0..300));
    wait_for_rows(&sandbox, 300);
    stop(job);

    // The columns are known without the first file.
    fs::remove_file(sandbox.path("logs/first.csv")).unwrap();
    sandbox.write("logs/day=2/long.csv", own_keys(300..30_000));
    let job = start("cluster={workers: 2, servers: 2, consistency: asp}");
    sandbox.wait_for_checkpoints("run", 2);
    stop(job);
    append(&sandbox, "logs/day=2/long.csv", own_rows(30_000..30_100));
    let job = start("cluster={workers: 3, consistency: asp, cache: {policy: lru}}");
    sandbox.wait_for_checkpoints("run", 2);
    let processes = sandbox.processes("run");
    drop(job);
    wait_for("the children to exit", || processes.values().all(|&it| !is_alive(it)).then_some(()));

    let job = start("cluster=null");
    wait_for_rows(&sandbox, 30_100);
    // As a log is rotated.
    append(&sandbox, "logs/day=2/long.csv", own_rows(30_100..30_150));
    fs::rename(sandbox.path("logs/day=2/long.csv"), sandbox.path("logs/day=2/long.1.csv")).unwrap();
    sandbox.write("logs/day=2/long.csv", own_keys(30_150..30_200));
    wait_for_rows(&sandbox, 30_200);
    stop(job);
    assert!(sandbox.times_trained("run", 0..30_200).iter().all(|&times| times == 1));
}

#[test]
fn a_half_written_file_waits_and_a_bad_one_is_set_aside_until_it_is_mended() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("logs/0.csv", own_keys(0..100));
    let half = own_keys(100..200);
    sandbox.write("logs/1.csv", &half[..half.len() - 2]);
    sandbox.write("logs/2.csv.tmp", own_keys(200..300));
    sandbox.write("logs/3.csv", own_keys(300..350) + "maybe,k1\n");
    sandbox.write("logs/4.csv", "other,columns\n1,2\n");
    sandbox.write("whole.csv", own_keys(400..500));
    sandbox.spawn(sandbox.command("gzip").arg("whole.csv")).finish().succeeded();
    let packed = fs::read(sandbox.path("whole.csv.gz")).unwrap();
    sandbox.write("logs/5.csv.gz", &packed[..packed.len() - 30]);
    let job =
        follow(&sandbox, &[&COUNTING[..], &["cluster={workers: 2, consistency: asp}"]].concat());
    wait_to_hear(&job, "is set aside", 3);
    assert!(
        ["3.csv is set aside", "line 52", "4.csv is set aside"]
            .iter()
            .all(|it| job.stderr().contains(it))
    );
    wait_for_rows(&sandbox, 100);
    append(&sandbox, "logs/1.csv", &half[half.len() - 2..]);
    fs::rename(sandbox.path("logs/2.csv.tmp"), sandbox.path("logs/2.csv")).unwrap();
    sandbox.write("logs/3.csv", own_keys(300..400));
    append(&sandbox, "logs/5.csv.gz", &packed[packed.len() - 30..]);
    wait_for_rows(&sandbox, 500);
    stop(job);
    assert_eq!(
        (sandbox.times_trained("run", 0..500), sandbox.rows("run").len()),
        (vec![1; 500], 500)
    );
    assert_eq!(sandbox.read("logs/4.csv"), "other,columns\n1,2\n");
}

#[test]
fn rows_are_scored_before_they_are_trained_on_and_models_are_published_meanwhile() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("logs/0.csv", log(0..6000));
    let job = follow(
        &sandbox,
        &["model={kind: deepfm, dropout: 0.3}", "train={batch_size: 100, lr: 0.01}"],
    );
    let published = |epoch: u64| {
        let text = fs::read(sandbox.path("run/model/model.json")).ok()?;
        (serde_json::from_slice::<serde_json::Value>(&text).ok()?["kept_epoch"] == epoch)
            .then_some(())
    };
    wait_for("a model", || published(1));
    // It is one step, so the published model is the one that scores all of it.
    sandbox.write("next.csv", log(6000..6100));
    let before = sandbox.run(&["eval", "run", "--data=next.csv", "--json"], &[]).json();
    fs::rename(sandbox.path("next.csv"), sandbox.path("logs/1.csv")).unwrap();
    wait_for("another model", || published(2));
    let line = &sandbox.metrics("run")[1];
    assert!(
        line["file"] == "1.csv" && line["rows"] == 100 && number(&line["auc"]) > 0.75,
        "{line}"
    );
    assert!(
        ["auc", "log_loss"].iter().all(|it| (number(&line[it]) - number(&before[it])).abs() < 1e-5),
        "{line} {before}"
    );
    sandbox.run(&["eval", "run"], &[]).failed(2, &["was trained on these rows"]);
    assert!(
        sandbox
            .run(&["status", "run"], &[])
            .succeeded()
            .stdout
            .contains("running, with 2 files done")
    );
    stop(job);
    sandbox.write("later.csv", log(7000..7300));
    sandbox.run(&["predict", "run", "--data=later.csv"], &[]).succeeded();
    sandbox.train("warm", "later.csv", &["train={init_from: run, epochs: 1}"]);
}

#[test]
fn a_worker_that_replaces_another_reads_the_current_file() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("logs/0.csv", own_keys(0..100));
    sandbox.write("logs/1.csv", own_keys(100..30_000));
    let cluster = "cluster={workers: 2, consistency: ssp, on_failure: replace}";
    let job = follow(&sandbox, &[&COUNTING[..], &[cluster, "checkpoint.every=500 steps"]].concat());
    sandbox.wait_for_checkpoints("run", 3);
    signal(sandbox.processes("run")["worker 0"], Signal::KILL);
    wait_to_hear(&job, "worker 0 has been replaced", 1);
    wait_for_rows(&sandbox, 30_000);
    stop(job);
    assert!(sandbox.times_trained("run", 0..30_000).iter().all(|times| (1..=2).contains(times)));
}

#[test]
fn the_shipped_job_follows_a_synthetic_log() {
    let (sandbox, job) = (Sandbox::new(), project_file("configs/follow.yaml"));
    fs::create_dir(sandbox.path("logs")).unwrap();
    sandbox
        .run(&["data", "synth", "criteo", "--scale=0.0002", "--out=logs/first.tsv"], &[])
        .succeeded();
    let job = sandbox.start(&["train", "-c", &job, "--data=logs", "--out=run", "--resume"], &[]);
    wait_for("the model", || sandbox.path("run/model").exists().then_some(()));
    stop(job);
    sandbox.run(&["predict", "run", "--data=logs/first.tsv"], &[]).succeeded();
}

#[test]
fn a_file_is_known_again_however_it_is_moved_or_mended() {
    let (sandbox, mut rows) = (Sandbox::with_own_defaults(), 30_000);
    let start = || follow(&sandbox, &[&COUNTING[..], &["checkpoint.every=200 steps"]].concat());
    let shell = |script: &str| {
        sandbox.spawn(sandbox.command("sh").args(["-ec", script])).finish().succeeded();
    };
    sandbox.write("logs/a.csv", own_keys(0..rows));
    let job = start();
    sandbox.wait_for_checkpoints("run", 2);
    stop(job);
    assert!(sandbox.metrics("run").is_empty(), "the file is to be half trained");
    shell("mv logs/a.csv logs/moved.csv");
    let job = start();
    wait_for_rows(&sandbox, rows);
    // Each moves a file that has just been trained, and adds the rows of `more`.
    for (at, script) in [
        "cat more >>F; mv F F-done",
        "mv F F.1; (echo label,id; cat more) >F; sleep 0.6; echo >>F.1",
        "cp F F.1; (echo label,id; cat more) >F",
        "mkdir logs/old; cp -p F logs/old; rm F; (echo label,id; cat more) >F.next",
        "mv logs away; sleep 0.5; mv away logs; cat more >>F",
        "sed s/^0/x/ more >>F",
    ]
    .into_iter()
    .enumerate()
    {
        let file = format!("logs/{at}.csv");
        sandbox.write(&file, own_keys(rows..rows + 100));
        wait_for_rows(&sandbox, rows + 100);
        sandbox.write("more", own_rows(rows + 100..rows + 110));
        shell(&script.replace('F', &file));
        if script.contains("sed") {
            wait_to_hear(&job, "is set aside", 1);
            shell(&format!("sed -i s/^x/0/ {file}"));
        }
        rows += 110;
        wait_for_rows(&sandbox, rows);
    }
    sandbox.write("logs/z.csv", own_keys(rows..rows + 10));
    wait_for_rows(&sandbox, rows + 10);
    stop(job);
    assert!(sandbox.times_trained("run", 0..rows + 10).iter().all(|&times| times == 1));
}
