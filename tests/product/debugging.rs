//! `--profile`, and printing and dumping values, in every mode.

use std::collections::BTreeMap;
use std::fs;

use safetensors::SafeTensors;

use crate::harness::{Sandbox, number, values};

const JOB: [&str; 3] = [
    "data.source=ratings.csv",
    "model={factors: 2, layers: [8, 6, 4], init_std: 0.5}",
    "train={epochs: 2, threads: 1, batch_size: 100}",
];

/// Each with its workers, and the rows of its profile.
fn modes() -> Vec<(&'static str, usize, &'static [&'static str])> {
    let mut modes = vec![
        ("train.device=cpu", 1, &["workers"][..]),
        ("train.device=cuda", 1, &["workers"]),
        ("cluster={workers: 2, consistency: bsp}", 2, &["workers"]),
        (
            "cluster={mode: pipeline, workers: 2, consistency: bsp, stages: [{}, {}]}",
            2,
            &["stage 1", "stage 2", "stage 3"],
        ),
    ];
    modes.extend(cfg!(feature = "mpi").then_some((
        "cluster={mode: allreduce, workers: 2}",
        2,
        &["workers"][..],
    )));
    modes
}

fn train(
    sandbox: &Sandbox,
    run: &str,
    flags: &[&str],
    settings: &[&str],
) -> crate::harness::Outcome {
    sandbox
        .run(
            &[&["train", "--out", run], flags].concat(),
            &[&JOB[..], &["train.device=cpu"], settings].concat(),
        )
        .succeeded()
}

#[test]
fn a_profile_accounts_for_the_training_time_of_each_stage() {
    for (mode, _, stages) in modes() {
        let sandbox = Sandbox::with_gpu();
        sandbox.write_ratings(&[21; 12], 60);
        let printed = train(&sandbox, "run", &["--profile"], &[mode]).stdout;
        let (lines, trace) = (sandbox.metrics("run"), sandbox.json("run/trace.json"));
        let total = |field| lines.iter().map(|line| number(&line[field])).sum::<f64>();
        let mut samples = BTreeMap::<String, f64>::new();
        for file in fs::read_dir(sandbox.path("run/profile")).unwrap() {
            let profile = sandbox.json(file.unwrap().path().to_str().unwrap());
            let seconds = Vec::from_iter(profile["seconds"].as_array().unwrap().iter().map(number));
            assert!(
                seconds[3] > 0.0 && seconds.iter().sum::<f64>() <= total("train_seconds"),
                "{mode}: {seconds:?}"
            );
            *samples.entry(profile["node"]["role"].to_string()).or_default() +=
                number(&profile["samples"]);
        }
        assert_eq!(
            Vec::from_iter(samples.into_values()),
            vec![total("samples"); stages.len()],
            "{mode}"
        );
        for stage in stages {
            let row = printed.lines().find_map(|line| line.strip_prefix(stage)).unwrap();
            let figures = row
                .split_whitespace()
                .map(|cell| cell.trim_end_matches('%').parse::<f64>().unwrap());
            assert_eq!(figures.filter(|figure| figure.is_finite()).count(), 8, "{printed}");
        }
        let mut ends = BTreeMap::new();
        for span in
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X")
        {
            let before =
                ends.insert(span["pid"].to_string(), number(&span["ts"]) + number(&span["dur"]));
            assert!(
                before.is_none_or(|end| end <= number(&span["ts"])) && span["name"].is_string()
            );
        }
        assert!(ends.len() >= stages.len());
    }
}

/// With one step an epoch, a step's dump must give that epoch's loss, and the weights of the epoch before.
#[test]
fn printed_and_dumped_values_are_those_that_the_step_sees() {
    for (mode, workers, _) in modes() {
        let sandbox = Sandbox::with_gpu();
        sandbox.write_ratings(&[4; 6], 60);
        let debug = "debug={print: [loss, label, head.weight], print_every: 2, dump_every: 2, \
                     dump: [user, item, label, prediction, user.weight, mlp.1.weight]}";
        let said = train(&sandbox, "run", &[], &[mode, debug]).stderr;
        train(&sandbox, "first", &[], &[mode, "train.epochs=1"]);
        let (ratings, first, mut losses, mut dumped) = (
            sandbox.read("ratings.csv"),
            sandbox.tensors("first"),
            Vec::new(),
            BTreeMap::<_, Vec<_>>::new(),
        );
        assert_eq!(fs::read_dir(sandbox.path("run/dump")).unwrap().count(), 2 * workers);
        for worker in 0..workers {
            let (name, before) = (format!("run/dump/step-000000002.worker-{worker}"), losses.len());
            for line in sandbox.read(&format!("{name}.csv")).lines().skip(1) {
                let [user, item, label, prediction] = Vec::from_iter(line.split(','))[..] else {
                    panic!("{line}")
                };
                let prediction: f64 = prediction.parse().unwrap();
                assert!(label == "0" || ratings.contains(&format!("\n{user},{item},")));
                losses.push(-if label == "1" { prediction } else { 1.0 - prediction }.ln());
            }
            let printed = said.split(&format!("step 2, worker {worker}: loss ")).nth(1).unwrap();
            let own = losses[before..].iter().sum::<f64>() / (losses.len() - before) as f64;
            assert!(
                (printed[..8].parse::<f64>().unwrap() - own).abs() < 1e-5
                    && printed.contains("label [1, 0, 0, 0, 0]"),
                "{said}"
            );
            let bytes = fs::read(sandbox.path(&format!("{name}.safetensors"))).unwrap();
            for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
                dumped.entry(name).or_default().extend(values(view.data(), f32::from_le_bytes));
            }
        }
        let mean = losses.iter().sum::<f64>() / losses.len() as f64;
        assert!((mean - number(&sandbox.metrics("run")[1]["loss"])).abs() < 1e-5, "{mode}");
        assert!(
            dumped.len() == 2 && dumped.iter().all(|(name, values)| first[name].1 == *values),
            "{mode}"
        );
        let largest =
            first["head.weight"].1.iter().fold(0f32, |largest, weight| largest.max(weight.abs()));
        assert!(
            said.contains(&format!("largest {largest:.4e}")) && !said.contains("step 1,"),
            "{said}"
        );
    }
}

#[test]
fn looking_changes_no_bit() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[21; 12], 60);
    for (at, (mode, ..)) in
        modes().into_iter().enumerate().filter(|(_, (mode, ..))| !mode.contains("cuda"))
    {
        let [plain, watched] = ["plain", "watched"].map(|kind| format!("{kind}-{at}"));
        train(&sandbox, &plain, &[], &[mode]);
        let said = train(
            &sandbox,
            &watched,
            &["--profile"],
            &[mode, "debug={print: [lr], print_every: 5}"],
        )
        .stderr;
        assert!(
            said.contains("step 5, worker 0: lr 0.001\n") && said.contains("step 10, worker 0"),
            "{said}"
        );
        sandbox.assert_same_run([&plain, &watched]);
        assert!(!sandbox.path(&plain).join("profile").exists());
    }
    sandbox
        .run(&["train"], &["debug.dump=[mlp.7.weight]"])
        .failed(2, &["prediction", "mlp.2.weight"]);
}
