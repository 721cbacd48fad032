//! The sequence model, through the commands.

use serde_json::Value;
use sparsemill_core::random::Stream;

use crate::harness::{DEADLINE, Sandbox, number, project_file, python};
use crate::real_data::real;

const ITEMS: u32 = 60;
/// A block's weights are 7 rows, which neither 2 nor 3 ranks divide. Adam's `eps` is large, so that
/// rounding does not grow.
const JOB: [&str; 3] = [
    "model={kind: sasrec, factors: 10, heads: 2, blocks: 3, max_length: 12, expansion: 2, temperature: 0.2}",
    "train={epochs: 2, batch_size: 40, eps: 1e-3, threads: 2, refit: false}",
    "data={negatives: 16, validation: last}",
];

/// An item mostly follows from the one before it, but some are repeats. The last user has so many
/// that workers get unequal numbers of steps.
fn log(users: u32) -> String {
    let mut text = String::from("user,item\n");
    for user in 0..users {
        let draws = Stream::new(user.into(), "sequences");
        let mut items = vec![draws.below(0, ITEMS)];
        for at in 1..if user + 1 == users { 50 } else { 1 + u64::from(user * 7 % 29) } {
            let next = (items[items.len() - 1] + 7) % ITEMS;
            items.push(if draws.below(at, 12) == 0 { items[items.len() / 2] } else { next });
        }
        text.extend(items.iter().map(|item| format!("u{user},i{item}\n")));
    }
    text
}

fn with_log(sandbox: Sandbox, users: u32) -> Sandbox {
    sandbox.write("log.csv", log(users));
    sandbox
}

#[track_caller]
fn train(sandbox: &Sandbox, run: &str, settings: &[&str]) -> Vec<Value> {
    sandbox.train(run, "log.csv", &[&JOB[..], settings].concat())
}

fn answers(sandbox: &Sandbox, args: &[&str]) -> Value {
    sandbox.run(&[args, &["--format", "json"]].concat(), &[]).json()["items"].take()
}

#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn scores_and_gradients_agree_with_the_docs_and_with_pytorch() {
    let sandbox = with_log(Sandbox::with_own_defaults(), 20);
    train(&sandbox, "run", &[]);
    sandbox.run(&["recommend", "run", "--all", "--out", "answers.jsonl"], &[]).succeeded();
    let whole = [
        "data={holdout: none, validation: none, negatives: all}",
        "model={max_length: 50, dropout: 0}",
        "train={optimizer: sgd, eps: null, lr: 1, schedule: constant, batch_size: 999, threads: 3}",
    ];
    for run in ["1", "2"] {
        train(&sandbox, run, &[&whole[..], &[&format!("train.epochs={run}")]].concat());
    }
    python(&sandbox, "tests/sequence_model.py", &["log.csv"]).succeeded();
}

#[test]
fn with_no_settings_it_learns_the_order_refits_answers_and_starts_a_later_job() {
    let sandbox = with_log(Sandbox::with_own_defaults(), 200);
    let said = sandbox
        .run(&["train", "--data", "log.csv", "--out", "run"], &["model.kind=sasrec"])
        .succeeded()
        .stderr;
    assert!(
        said.contains("the order of the rows is taken") && said.contains("Refitting"),
        "{said}"
    );
    let last = sandbox.metrics("run").pop().unwrap();
    assert!(number(&last["ndcg"]) > 0.85 && number(&last["popularity_ndcg"]) < 0.3, "{last}");
    assert_eq!(sandbox.run(&["eval", "run", "--json"], &[]).json()["ndcg"], last["ndcg"]);

    let visitor = |history: &[&str]| {
        answers(&sandbox, &[&["recommend", "run", "--history"], history].concat())
    };
    assert_eq!(visitor(&["i3"])[0]["item"], "i10");
    assert_eq!(visitor(&["i56", "i3"])[0]["item"], "i10");
    assert_ne!(visitor(&["i3", "i56"]), visitor(&["i56", "i3"]));
    assert_eq!(visitor(&["unknown"]).as_array().unwrap().len(), 10);
    let log = log(200);
    let own = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("u199,")));
    assert_eq!(visitor(&own), answers(&sandbox, &["recommend", "run", "--user", "u199"]));
    assert_ne!(visitor(&["i3", "i20", "i3"]), visitor(&["i20", "i3"]));
    assert_eq!(
        answers(&sandbox, &["similar", "run", "--item", "i3"]).as_array().unwrap().len(),
        10
    );

    assert!(log.starts_with("user,item\nu0,i37\nu1,"));
    sandbox.write("later.csv", "user,item\nu0,i44\nu0,i51\nnew,i23\nnew,i30\nother,fresh\n");
    assert!(
        number(
            &sandbox.run(&["eval", "run", "--data", "later.csv", "--json"], &[]).json()["new_rows"]
        ) > 0.0
    );
    sandbox.train("warm", "later.csv", &["train.init_from=run"]);
    for (user, next) in [("u0", "i58"), ("new", "i37")] {
        assert_eq!(answers(&sandbox, &["recommend", "warm", "--user", user])[0]["item"], next);
    }
    let args = ["train", "--data", "later.csv", "--dry-run"];
    sandbox.run(&args, &["train.init_from=run", "model.blocks=1"]).failed(2, &["model.blocks"]);
}

#[test]
fn a_held_out_item_is_never_an_input_and_every_other_event_is_predicted_once() {
    let sandbox = Sandbox::with_own_defaults();
    // Only the last event differs, and it is each user's second new item from the end.
    for (run, last) in [("first", "x"), ("second", "y")] {
        let rows = (0..9).flat_map(|user| {
            ["a", "b", "a", "a", "c", last].map(|item| format!("{user},{item}\n"))
        });
        sandbox.write(
            "log.csv",
            format!("user,item\nother,x\nanother,y\n{}", String::from_iter(rows)),
        );
        let lines = train(&sandbox, run, &["model.max_length=2"]);
        assert!(lines.iter().all(|line| line["samples"] == 9 * 3));
        let again = sandbox.run(&["eval", run, "--json"], &[]).json();
        assert!(lines.iter().any(|line| line["ndcg"] == again["ndcg"]));
    }
    assert_eq!(sandbox.weights_file("first"), sandbox.weights_file("second"));
}

#[test]
fn data_with_no_order_and_settings_that_do_not_fit_are_refused() {
    let sandbox = with_log(Sandbox::with_own_defaults(), 20);
    sandbox.write(
        "tied.csv",
        log(20).replace('\n', ",1700000000\n").replacen("1700000000", "time", 1),
    );
    for (data, setting, phrase) in [
        ("tied.csv", "train.epochs=1", "times all tie"),
        ("log.csv", "data.order=none", "no order"),
        ("log.csv", "model.heads=3", "divides"),
        ("log.csv", "train.loss=bpr", "softmax"),
    ] {
        sandbox
            .run(&["train", "--data", data, "--dry-run"], &["model.kind=sasrec", setting])
            .failed(2, &[phrase]);
    }
    sandbox
        .run(
            &["train", "--data", "tied.csv", "--dry-run"],
            &["model.kind=sasrec", "data.order=rows"],
        )
        .succeeded();
}

#[test]
fn threads_and_servers_change_only_the_rounding() {
    let sandbox = with_log(Sandbox::with_own_defaults(), 20);
    train(&sandbox, "local", &["train.threads=1"]);
    for (run, change) in
        [("threads", "train.threads=7"), ("servers", "cluster={servers: 2, sharding: column}")]
    {
        train(&sandbox, run, &[change]);
        sandbox.assert_runs_agree(["local", run], 1e-5);
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs the feature mpi")]
fn sharded_ranks_agree_with_replicated_ones_and_resume_at_any_size() {
    let sandbox = with_log(Sandbox::with_own_defaults(), 20);
    let printed = "debug={print: [loss, block.1.up.bias], print_every: 5}";
    for (ranks, mode) in [(2, "allreduce"), (3, "hybrid")] {
        let runs = ["replicated", "sharded"].map(|dense| {
            let (run, cluster) = (
                format!("{dense}{ranks}"),
                format!("cluster={{mode: {mode}, workers: {ranks}, dense: {dense}}}"),
            );
            train(&sandbox, &run, &[&cluster, printed]);
            run
        });
        sandbox.assert_runs_agree([&runs[0], &runs[1]], 1e-5);
        assert!(sandbox.read(&format!("{}/logs/worker-1.log", runs[1])).contains("gathered while"));
    }
    // With no rate, each size has to hand on the weights that it was given.
    let whole = [
        "data.validation=none",
        "train.schedule=constant",
        "cluster={mode: allreduce, dense: sharded, workers: 3}",
    ];
    train(&sandbox, "run", &whole);
    let weights = sandbox.weights_file("run");
    for (epochs, cluster) in [(3, "{workers: 2}"), (4, "{workers: 9}"), (5, "null")] {
        let changes =
            [format!("train={{epochs: {epochs}, lr: 1e-30}}"), format!("cluster={cluster}")];
        sandbox
            .run(&["train", "--out", "run", "--resume"], &[&changes[0], &changes[1]])
            .succeeded();
        assert!(sandbox.metrics("run").len() == epochs && sandbox.weights_file("run") == weights);
    }
}

#[test]
fn jobs_on_gpus_follow_the_cpu() {
    let mut sandbox = with_log(Sandbox::with_gpu(), 4);
    sandbox.set_variable("STAND_IN_GPUS", "2");
    let sharded =
        cfg!(feature = "mpi").then_some("cluster={mode: hybrid, workers: 2, dense: sharded}");
    for (at, cluster) in ["cluster=null"].into_iter().chain(sharded).enumerate() {
        let runs = ["cpu", "cuda"].map(|device| {
            let (run, device) = (
                format!("{device}{at}"),
                format!("train={{device: {device}, epochs: 1, batch_size: 20}}"),
            );
            train(
                &sandbox,
                &run,
                &["model={blocks: 2, max_length: 4}", "eval.negatives=all", cluster, &device],
            );
            run
        });
        sandbox.assert_runs_agree([&runs[0], &runs[1]], 1e-4);
        assert!(
            sandbox.take_gpu_traces().iter().any(|trace| number(&trace["kernel_launches"]) > 100.0)
        );
    }
}

#[test]
fn tune_tries_it_only_on_data_with_an_order() {
    let sandbox = with_log(Sandbox::with_own_defaults(), 60);
    for (order, is_tried) in [("rows", true), ("none", false)] {
        let args = ["tune", "--data", "log.csv", "--out", order, "--budget", "10m"];
        let search = sandbox
            .start(&args, &[&format!("data.order={order}"), "train={epochs: 2, threads: 1}"]);
        // NCF's kinds come after it.
        let trials =
            || std::fs::read_to_string(sandbox.path(&format!("{order}/trials.jsonl"))).ok();
        let trials = crate::harness::wait_for("a trial of mf", || {
            trials().filter(|it| it.contains("\"mf\""))
        });
        drop(search);
        assert_eq!(trials.contains("sasrec"), is_tried, "{trials}");
    }
}

/// The shipped job, made smaller, already beats the best of the classic methods, whose NDCG@10 is 0.045.
#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn beauty_reaches_its_mark() {
    let (sandbox, config) =
        (Sandbox::with_own_defaults(), project_file("configs/beauty-sasrec.yaml"));
    let args = ["train", "-c", &config, "--data", &real("beauty/beauty.txt.gz"), "--out", "run"];
    let settings = ["data={layout: lists, negatives: 256}", "model.factors=64", "train.threads=1"];
    sandbox.start(&args, &settings).finish_within(4 * DEADLINE).succeeded();
    let last = sandbox.metrics("run").pop().unwrap();
    assert!(number(&last["ndcg"]) >= 0.045, "{last}");
}
