//! The defaults of a benchmark, of one's own table, of a resumed run and of a warm start.

use std::fmt::Write;

use serde_json::{Value, json};
use sparsemill_core::random::Stream;

use crate::harness::{Sandbox, free_port, project_file};

pub const SHOP: &str = "--data=shop.csv";
pub const SHOP_USERS: u64 = 120;
pub const SHOP_ROWS: u64 = SHOP_USERS * 8;

/// Each user of `shop.csv` likes 8 of the 15 items of one of 6 groups, and dislikes another item.
pub fn shop() -> Sandbox {
    let (sandbox, mut text) =
        (Sandbox::with_own_defaults(), String::from("user,item,rating,time\n"));
    for user in 0..SHOP_USERS {
        let mut items = Vec::from_iter((0..15).map(|item| user % 6 * 15 + item));
        items.sort_by_key(|&item| Stream::new(user, "shop").bits(item));
        writeln!(text, "u{user},i{},1,0", (items[0] + 15) % 90).unwrap();
        (1..)
            .zip(&items[..8])
            .for_each(|(time, item)| writeln!(text, "u{user},i{item},5,{time}").unwrap());
    }
    sandbox.write("shop.csv", text);
    sandbox
}

/// The value of each of `keys`, as the job's resolved settings spell it.
pub fn values_in(yaml: &str, keys: &[&str]) -> String {
    let value = |key: &&str| {
        let (section, name) = key.split_once('.').unwrap();
        let lines = yaml.lines().skip_while(|line| *line != format!("{section}:")).skip(1);
        let mut lines = lines.take_while(|line| line.starts_with(' '));
        lines.find_map(|line| line.strip_prefix(&format!("  {name}: "))).unwrap_or("-")
    };
    Vec::from_iter(keys.iter().map(value)).join(" ")
}

pub fn dry_run(sandbox: &Sandbox, data: &str, settings: &[&str], keys: &[&str]) -> String {
    let outcome = sandbox.run(&["train", data, "--dry-run"], settings).succeeded();
    assert_eq!(outcome.stderr.matches("Defaults: ").count(), 1, "{outcome:#?}");
    values_in(&outcome.stdout, keys)
}

#[test]
fn a_benchmark_keeps_its_protocol_and_a_table_gets_defaults_for_use() {
    let sandbox = shop();
    let keys =
        ["data.min_rating", "eval.negatives", "data.validation", "eval.patience", "train.refit"];
    let released =
        ["model.kind=neumf", "data={holdout: last, min_rating: none}", "eval.negatives=99"];
    sandbox.write("test.csv", "user,item,rating,time\nu0,i50,5,9\n");
    for (data, settings, expected) in [
        ("--data=demo", &[][..], "none 99 none - false"),
        ("--data=demo", &["data.min_rating=auto", "model.kind=auto"], "none 99 none - false"),
        ("--data=demo", &["data={holdout: none, validation: last}"], "none 99 last null true"),
        (SHOP, &[], "auto all last 3 true"),
        (SHOP, &["model.kind=auto", "train.refit=auto"], "auto all last 3 true"),
        (SHOP, &["train.epochs=3"], "auto all none - true"),
        (SHOP, &["model.kind=mf"], "auto all none - true"),
        (SHOP, &["eval.every=0"], "auto - none - false"),
        (SHOP, &["data.holdout=10%"], "auto all last 3 false"),
        (SHOP, &["data.test=test.csv"], "auto all last 3 false"),
        (SHOP, &["data.holdout=none"], "auto all last 3 true"),
        (SHOP, &["data.holdout=none", "train.refit=false"], "auto - none - false"),
        (SHOP, &["data={holdout: none, validation: none}"], "auto - none - false"),
        (SHOP, &released, "none 99 none - false"),
    ] {
        assert_eq!(dry_run(&sandbox, data, settings, &keys), expected, "{data} {settings:?}");
    }
    let kind = |data, settings| dry_run(&sandbox, data, settings, &["model.kind"]);
    assert_eq!([kind(SHOP, &[]), kind("--data=demo", &[])], ["pooled", "neumf"]);
    assert_eq!(
        [kind(SHOP, &["model.layers=[8,4]"]), kind(SHOP, &["cluster.mode=pipeline"])],
        ["neumf"; 2]
    );
    assert_eq!(dry_run(&sandbox, SHOP, &released, &["train.epochs", "train.batch_size"]), "7 1024");
    let summary = sandbox.run(&["data", "inspect", "shop.csv", "--json"], &[]).json();
    assert_eq!([&summary["interactions"], &summary["validated_users"]], [SHOP_ROWS, SHOP_USERS]);
}

#[test]
fn a_table_with_too_few_rows_to_validate_or_to_test_still_trains() {
    let sandbox = Sandbox::with_own_defaults();
    for (rows, expected) in
        [(3, "pooled none true"), (2, "pooled none false"), (1, "mf none false")]
    {
        sandbox.write_ratings(&[rows; 30], 12);
        let run = format!("run{rows}");
        assert!(!sandbox.train(&run, "ratings.csv", &[]).is_empty());
        let config = sandbox.read(&format!("{run}/config.yaml"));
        assert_eq!(values_in(&config, &["model.kind", "data.validation", "train.refit"]), expected);
        sandbox.run(&["recommend", &run, "--user", "1"], &[]).succeeded();
    }
}

#[test]
fn a_run_of_the_first_release_resumes_with_its_meaning_however_it_is_named() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.copy(project_file("tests/fixtures/format-1"), "old");
    // As that release wrote it, with no word of a refit.
    let config = "data: {source: ../old/ratings.csv, negatives: 1, min_rating: null, holdout: last, validation: none}\n\
        model: {kind: neumf, factors: 2, layers: [4, 2]}\ntrain: {epochs: 2, batch_size: 6, lr: 0.05}\n\
        eval: {k: 2, negatives: 4, every: 1}\ncheckpoint: {every: 8 steps}\n";
    for (run, naming) in
        [("a", &[][..]), ("b", &["--data=old/ratings.csv"]), ("c", &["-c", "old/job.yaml"])]
    {
        sandbox.copy(sandbox.path("old/run"), run);
        sandbox.write(&format!("{run}/config.yaml"), config);
        let args = [&["train", "--resume", "--out", run], naming].concat();
        let said = sandbox.run(&args, &["train.epochs=3"]).succeeded().stderr;
        let changes = said.lines().find(|line| line.starts_with("Changed since")).unwrap();
        assert!(
            changes.contains("train.epochs")
                && !changes.contains("data.")
                && !changes.contains("eval."),
            "{said}"
        );
        let model = sandbox.json(&format!("{run}/model/model.json"));
        assert_eq!((&model["model"]["kind"], model.get("refit")), (&json!("neumf"), None));
        assert_eq!(sandbox.metrics(run)[2]["eval_negatives"], 4);
    }
}

#[test]
fn a_warm_start_takes_its_defaults_from_the_saved_model() {
    let sandbox = shop();
    let first = [
        "model={kind: gmf, factors: 5}",
        "train={lr: 0.02, epochs: 1}",
        "data={min_rating: none, negatives: 2}",
        "eval.k=4",
    ];
    sandbox.train("monday", "shop.csv", &first);
    let keys = [
        "model.kind",
        "model.factors",
        "train.lr",
        "data.negatives",
        "data.min_rating",
        "eval.k",
        "data.validation",
    ];
    let warm = "train.init_from=monday";
    assert_eq!(dry_run(&sandbox, SHOP, &[warm], &keys), "gmf 5 0.02 2 none 4 none");
    assert_eq!(dry_run(&sandbox, SHOP, &[warm, "train.lr=0.5"], &keys[..3]), "gmf 5 0.5");
    let lines = sandbox.train("tuesday", "shop.csv", &[warm, "data.holdout=none"]);
    assert!((2..7).contains(&lines.len()) && lines.iter().all(|line| line.get("hr").is_none()));
}

#[test]
fn processes_that_are_started_apart_do_not_refit_and_say_so() {
    let sandbox = shop();
    let cluster = format!("cluster={{servers: 1, scheduler: \"127.0.0.1:{}\"}}", free_port());
    let start = |role, refit| {
        sandbox.start(&[role, SHOP, "--out=run"], &[&cluster, "train.epochs=2", refit])
    };
    start("scheduler", "train.refit=true")
        .finish()
        .failed(2, &["cannot refit", "data.holdout none"]);
    let all = ["scheduler", "server", "worker"].map(|role| start(role, "train.refit=auto"));
    let [scheduler, ..] = all.map(|daemon| daemon.finish().succeeded());
    assert!(scheduler.stderr.contains("cannot refit"), "{scheduler:#?}");
    assert_eq!(sandbox.json("run/model/model.json")["refit"], Value::Null);
    assert_eq!(sandbox.run(&["status", "run", "--json"], &[]).json()["state"], "finished");
}
