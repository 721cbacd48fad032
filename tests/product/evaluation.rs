//! Figures for many test items and cut-offs, for samples of users, and for data that came later.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::harness::{Sandbox, number};

const MF: [&str; 2] =
    ["model={kind: mf, factors: 8}", "train={epochs: 2, lr: 0.05, device: cpu, refit: false}"];
const MEASURED: &str = "data={holdout: last, validation: none, min_rating: none}";
const ALL: &str = "eval.negatives=all";

/// User `n` has item `(n * 7 + time * 13) % 601` at each of `times`.
fn log(users: std::ops::Range<u32>, times: std::ops::Range<u32>) -> String {
    let mut text = String::new();
    for (user, time) in users.flat_map(|user| times.clone().map(move |time| (user, time))) {
        writeln!(text, "u{user},i{},{time}", (user * 7 + time * 13) % 601).unwrap();
    }
    text
}

fn write_log(sandbox: &Sandbox, name: &str, rows: &str) {
    sandbox.write(name, format!("user,item,time\n{rows}"));
}

fn eval(sandbox: &Sandbox, args: &[&str], settings: &[&str]) -> Value {
    sandbox.run(&[&["eval", "--json"], args].concat(), settings).json()
}

#[test]
fn many_test_items_and_cutoffs_give_the_figures_that_the_recommendations_imply() {
    let sandbox = Sandbox::with_gpu();
    write_log(&sandbox, "train.csv", &log(0..120, 0..12));
    // A user has from none to four test items.
    let tested = |user: u32| log(user..user + 1, 12..12 + user % 5);
    write_log(&sandbox, "test.csv", &String::from_iter((0..120).map(tested)));
    for kind in ["model.kind=mf", "model.kind=neumf"] {
        let job = [
            kind,
            MF[1],
            "data.test=test.csv",
            "eval={k: [2, 200], negatives: all}",
            "cluster.workers=2",
        ];
        let line = sandbox.train(kind, "train.csv", &job).remove(1);
        let listed = sandbox
            .run(&["recommend", kind, "--all", "-k300", "--include-seen", "--format=json"], &[]);
        let mut sums = [[0.0; 3]; 2];
        for (text, user) in listed.succeeded().stdout.lines().map(|text| {
            let answer: Value = serde_json::from_str(text).unwrap();
            let user: u32 = answer["user"].as_str().unwrap()[1..].parse().unwrap();
            (answer, user)
        }) {
            let items = text["items"]
                .as_array()
                .unwrap()
                .iter()
                .map(|item| format!(",{},", item["item"].as_str().unwrap()));
            let (trained, test) = (log(user..user + 1, 0..12), tested(user));
            let top = Vec::from_iter(items.filter(|item| !trained.contains(item)));
            let (wanted, gain) =
                (user as usize % 5, |rank: usize| 1.0 / (rank as f64 + 2.0).log2());
            for (sums, k) in sums.iter_mut().zip([2, 200]).filter(|_| wanted > 0) {
                let hits = Vec::from_iter((0..k).filter(|&rank| test.contains(&top[rank])));
                sums[0] += hits.len().min(1) as f64;
                sums[1] += hits.iter().copied().map(gain).sum::<f64>()
                    / (0..k.min(wanted)).map(gain).sum::<f64>();
                sums[2] += hits.len() as f64 / wanted as f64;
            }
        }
        assert!(sums[1][2] > 1.0, "{sums:?}");
        let again = ["train.device=cpu", "train.device=cuda"]
            .map(|device| eval(&sandbox, &[kind], &[device]));
        for found in again.iter().chain([&line]) {
            assert_eq!((&found["k"], &found["users"]), (&json!(2), &json!(96)));
            for (sums, suffix) in sums.iter().zip(["", "@200"]) {
                for (sum, name) in sums.iter().zip(["hr", "ndcg", "recall"]) {
                    assert!(
                        (number(&found[format!("{name}{suffix}")]) - sum / 96.0).abs() < 1e-12,
                        "{name}{suffix} {sums:?} {found}"
                    );
                    let baseline = format!("popularity_{name}{suffix}");
                    assert_eq!(number(&found[&baseline]), number(&line[&baseline]));
                }
            }
        }
        assert!(
            sandbox
                .run(&["eval", kind], &["train.device=cpu"])
                .succeeded()
                .stdout
                .contains("Recall@200")
        );
        assert!(sandbox.read(&format!("{kind}/report.html")).contains("Recall@200"));
    }
    sandbox.run(&["train"], &["eval.k=[5, 5]"]).failed(2, &["different"]);
}

#[test]
fn a_sample_of_users_is_named_and_is_the_same_for_any_workers() {
    let sandbox = Sandbox::new();
    write_log(&sandbox, "log.csv", &log(0..150, 0..8));
    let job = [
        MF[0],
        MF[1],
        MEASURED,
        "data.validation=last",
        // The held-out items are rare, so popularity reaches them only at the end of the catalogue.
        "eval={k: 601, negatives: all, users: 40}",
    ];
    let said = sandbox.run(&["train", "--data=log.csv", "--out=one"], &job).succeeded();
    assert!(said.stdout.contains("a sample of 40 of 150 users"), "{said:?}");
    let three = sandbox.train("three", "log.csv", &[&job[..], &["cluster.workers=3"]].concat());
    let one = sandbox.metrics("one");
    for split in ["", "validation_"] {
        let fields = |line: &Value| {
            ["users", "users_sampled_from", "popularity_ndcg"]
                .map(|name| number(&line[format!("{split}{name}")]))
        };
        assert_eq!(fields(&one[0]), fields(&three[1]));
        assert!(matches!(fields(&one[0]), [40.0, 150.0, ndcg] if ndcg > 0.0));
    }
    let whole = eval(&sandbox, &["one"], &["eval.users=all"]);
    assert_eq!((&whole["users"], whole.get("users_sampled_from")), (&json!(150), None));
}

#[test]
fn any_job_may_skip_evaluation_and_then_keeps_its_last_epoch() {
    let sandbox = Sandbox::new();
    write_log(&sandbox, "log.csv", &log(0..30, 0..8));
    for split in ["data.validation=last", "data.holdout=none"] {
        let lines =
            sandbox.train(split, "log.csv", &[MF[0], MF[1], MEASURED, split, "eval.every=0"]);
        assert!(lines.iter().all(|line| line.get("eval_seconds").is_none()));
        assert_eq!(sandbox.json(&format!("{split}/model/model.json"))["kept_epoch"], 2);
    }
}

#[test]
fn later_data_is_scored_on_its_new_rows_and_unknown_ids_are_counted() {
    let sandbox = Sandbox::new();
    let earlier = log(0..300, 0..10);
    write_log(&sandbox, "monday.csv", &earlier);
    let new = log(0..20, 10..12);
    write_log(&sandbox, "new.csv", &new);
    write_log(
        &sandbox,
        "tuesday.csv",
        &(earlier + &new + &log(300..303, 0..2) + "u1,novelty,20\n"),
    );
    let line = sandbox
        .train("run", "monday.csv", &[MF[0], MF[1], MEASURED, "eval={k: 300, negatives: all}"])
        .remove(1);
    sandbox.train("whole", "monday.csv", &[MF[0], MF[1], MEASURED, "data.holdout=none"]);
    fs::rename(sandbox.path("monday.csv"), sandbox.path("moved.csv")).unwrap();
    let own = eval(&sandbox, &["run", "--data=moved.csv"], &[]);
    assert_eq!((&own["ndcg"], own.get("new_rows")), (&line["ndcg"], None));
    for run in ["run", "whole"] {
        let [later, only_new] = ["--data=tuesday.csv", "--data=new.csv"]
            .map(|data| eval(&sandbox, &[run, data], &["eval.k=300", ALL]));
        let counts = [
            "users",
            "new_rows",
            "seen_rows",
            "unknown_users",
            "unknown_user_rows",
            "unknown_items",
        ];
        assert_eq!(counts.map(|field| number(&later[field])), [20.0, 40.0, 3000.0, 3.0, 6.0, 1.0]);
        assert!(
            number(&later["ndcg"]) > 0.0 && later["ndcg"] == only_new["ndcg"],
            "{later} {only_new}"
        );
    }
    let text = sandbox.run(&["eval", "run", "--data=tuesday.csv"], &[]).succeeded().stdout;
    assert!(text.contains("3 unknown users") && text.contains("1 unknown item"), "{text}");
    write_log(&sandbox, "part.csv", &log(0..20, 0..5));
    sandbox.run(&["eval", "run", "--data=part.csv"], &[]).failed(2, &["no new row"]);
    sandbox.run(&["eval", "whole", "--data=moved.csv"], &[]).failed(2, &["nothing is held out"]);
}

#[test]
fn a_warm_start_keeps_earlier_history_and_never_measures_what_was_trained_on() {
    let sandbox = Sandbox::new();
    write_log(&sandbox, "monday.csv", &log(0..100, 0..10));
    // Ten users have a new item, and ten more have only rows that were trained on.
    write_log(&sandbox, "recent.csv", &(log(0..10, 8..11) + &log(10..20, 8..10)));
    let job = [MF[0], MF[1], MEASURED];
    sandbox.train("monday", "monday.csv", &[&job[..], &["data.holdout=none"]].concat());
    let warm = [&job[..], &["train.init_from=[monday]", "eval={k: 300, negatives: all}"]].concat();
    let line = sandbox.train("tuesday", "recent.csv", &warm).remove(1);
    assert_eq!(line["users"], 10);
    assert_eq!(eval(&sandbox, &["tuesday"], &[])["ndcg"], line["ndcg"]);
    for user in [3, 99] {
        let args = ["recommend", "tuesday", &format!("--user=u{user}"), "-k999", "--format=json"];
        let (answer, history) = (sandbox.run(&args, &[]).json(), log(user..user + 1, 0..10));
        let offered =
            answer["items"].as_array().unwrap().iter().map(|item| item["item"].as_str().unwrap());
        let (offered, seen) = (
            BTreeSet::from_iter(offered),
            history.lines().map(|row| row.split(',').nth(1).unwrap()),
        );
        assert!(
            answer["known"] == true && offered.len() > 100 && offered.is_disjoint(&seen.collect())
        );
    }

    let said = sandbox.run(&["train", "--data=monday.csv", "--out=again"], &warm).succeeded();
    assert!(said.stderr.contains("no figures"), "{said:?}");
    assert!(sandbox.metrics("again").iter().all(|line| line.get("hr").is_none()));

    let other_family = [&warm[3..], &["model.kind=pooled"]].concat();
    sandbox
        .run(&["train", "--data=recent.csv"], &other_family)
        .failed(2, &["model.kind is mf", "pooled"]);

    fs::remove_dir_all(sandbox.path("monday")).unwrap();
    sandbox.run(&["train", "--out=tuesday", "--resume"], &["train.epochs=3"]).succeeded();
    assert_eq!(sandbox.metrics("tuesday")[2]["users"], 10);
}

#[test]
fn a_refitted_model_gives_its_earlier_figures_and_no_others_on_its_own_data() {
    let sandbox = Sandbox::new();
    write_log(&sandbox, "log.csv", &log(0..100, 0..10));
    write_log(&sandbox, "later.csv", &log(0..100, 0..11));
    let job = [
        "model={kind: pooled, factors: 8}",
        "train={epochs: 2, refit: true}",
        MEASURED,
        "eval.k=300",
    ];
    let line = sandbox.train("run", "log.csv", &job).remove(1);
    let found = eval(&sandbox, &["run"], &[]);
    assert_eq!(
        (&found["ndcg"], &found["before_refit"], found.get("loss")),
        (&line["ndcg"], &json!(true), None)
    );
    assert!(sandbox.run(&["eval", "run"], &[]).succeeded().stdout.contains("before the refit"));
    sandbox.run(&["eval", "run"], &["eval.k=5"]).failed(2, &["refitted", "eval.k"]);
    let later = eval(&sandbox, &["run", "--data=later.csv"], &["eval.k=5"]);
    assert_eq!(
        (&later["seen_rows"], &later["k"], later.get("before_refit")),
        (&json!(1000), &json!(5), None)
    );
}

#[test]
fn a_model_that_loses_to_popularity_on_validation_alone_says_so_in_its_report() {
    let sandbox = Sandbox::new();
    let job =
        ["model.kind=mf", "train={epochs: 1, lr: 1e-9}", "data={holdout: none, validation: last}"];
    let line = sandbox.train("run", "demo", &job).remove(0);
    assert!(number(&line["validation_ndcg"]) < number(&line["validation_popularity_ndcg"]));
    assert_eq!(line["validation_recall"], line["validation_hr"]);
    assert!(sandbox.read("run/report.html").contains("no better than popularity"));
}
