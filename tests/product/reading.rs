//! The files that people really have. `tests/files/exports` has small made-up ones in the shapes
//! of real exports, each with 6 users, 5 items and 18 pairs unless a test says otherwise.

use serde_json::Value;

use crate::harness::{CLUSTER, Outcome, Sandbox, project_file};

const WHOLE: [u64; 3] = [6, 5, 18];

fn export(name: &str) -> String {
    project_file(&format!("tests/files/exports/{name}"))
}

fn inspect(sandbox: &Sandbox, path: &str, settings: &[&str]) -> Outcome {
    sandbox.run(&["data", "inspect", path, "--json"], settings)
}

fn counts(summary: &Value) -> [u64; 3] {
    ["users", "items", "interactions"].map(|count| summary[count].as_u64().unwrap())
}

#[test]
fn each_export_gives_its_result_and_says_what_it_left_out() {
    let sandbox = Sandbox::with_own_defaults();
    for (name, expected, said) in [
        ("backslash-quote.csv", WHOLE, "9031"),
        ("empty-sku.csv", [6, 4, 15], "3 rows with a missing user or item left out"),
        ("event-first.csv", WHOLE, "ignored, user, item, time"),
        ("guest-zero.csv", [7, 5, 23], "the user \"0\" has 40 rows"),
        ("header-respelled.csv", WHOLE, "1 repeated header"),
        ("line-number.csv", WHOLE, "ignored: \"Order Number\", \"Item #\""),
        ("lost-zeros.csv", [6, 10, 18], "\"0412300001\" and \"412300001\""),
        ("low-rated.csv", WHOLE, "6 rows below data.min_rating"),
        ("matrix-market.mtx", WHOLE, "Matrix Market"),
        ("numbered-header.csv", WHOLE, "with a header"),
        ("other-id-names.csv", WHOLE, "item \"business_id\""),
        ("pandas-index.csv", WHOLE, "user \"0\", item \"1\""),
        ("pandas-na.csv", WHOLE, "4 rows with a missing user or item left out"),
        ("partitioned", WHOLE, "The latest item is held out"),
        ("play-counts.tsv", WHOLE, "data.columns.weight"),
        ("rerated.csv", [6, 5, 12], "6 pairs liked and then rated low"),
        ("returns.csv", WHOLE, "6 rows left out as returns"),
        ("review-title.jsonl", WHOLE, "ignored: \"title\""),
        ("same-time.csv", WHOLE, "With no order"),
        ("stray-quotes.tsv", WHOLE, "a quote mark as a plain character"),
        ("time-second.csv", WHOLE, "user, time (ISO 8601), item"),
        ("time-then-rating.csv", WHOLE, "time (Unix seconds), rating"),
        ("totals.csv", WHOLE, "1 row of totals left out"),
        ("two-spellings.csv", WHOLE, "item \"product\""),
        ("unrated.csv", WHOLE, "6 rows with no rating"),
        ("zero-label.csv", [6, 5, 12], "6 rows left out, as a label of 0"),
        ("zone-before-year.jsonl", WHOLE, "The latest item is held out"),
    ] {
        assert_eq!(counts(&inspect(&sandbox, &export(name), &[]).json()), expected, "{name}");
        let text = sandbox.run(&["data", "inspect", &export(name)], &[]).succeeded();
        assert!((text.stdout.clone() + &text.stderr).contains(said), "{text:?}");
    }
    assert_eq!(inspect(&sandbox, &export("review-title.jsonl"), &[]).json()["titled_items"], 0);
}

#[test]
fn a_refusal_says_what_the_file_is_or_gives_the_setting_that_reads_it() {
    let sandbox = Sandbox::with_own_defaults();
    inspect(&sandbox, &export("lfs-pointer.csv"), &[]).failed(2, &["Git LFS pointer"]);
    inspect(&sandbox, &export("python-dicts.json"), &[]).failed(2, &["Python dicts"]);
    let test = format!("data.test={}", export("own-split/test.csv"));
    for (name, setting, data, expected) in [
        ("dislikes.csv", "data.keep.feedback_type=[like]", "dislikes.csv", WHOLE),
        ("item-lists.txt", "data.layout=lists", "item-lists.txt", [6, 9, 27]),
        ("own-split", &test, "own-split/train.csv", WHOLE),
    ] {
        inspect(&sandbox, &export(name), &[]).failed(2, &[setting]);
        assert_eq!(counts(&inspect(&sandbox, &export(data), &[setting]).json()), expected);
    }
    let setting = "data.drop.customer_id=[0]";
    let warned = inspect(&sandbox, &export("guest-zero.csv"), &[]).json();
    assert!(warned["warnings"][0].as_str().unwrap().contains(setting), "{warned}");
    assert_eq!(counts(&inspect(&sandbox, &export("guest-zero.csv"), &[setting]).json()), WHOLE);
}

#[test]
fn dislikes_and_earlier_nights_are_never_offered() {
    let sandbox = Sandbox::with_own_defaults();
    let offered = |run: &str, user: &str| {
        let answer = sandbox.run(&["recommend", run, "--user", user, "--format=json"], &[]).json();
        Vec::from_iter(answer["items"].as_array().unwrap().iter().map(|it| it["item"].clone()))
    };
    sandbox.train("rated", &export("low-rated.csv"), &["data.min_rating=4", "train.epochs=1"]);
    assert_eq!(offered("rated", "101"), ["505"]);
    sandbox.train("one", &export("nightly/day1.csv"), &["train.epochs=1"]);
    sandbox.train(
        "two",
        &export("nightly/day2-new-only.csv"),
        &["train.epochs=1", "train.init_from=one"],
    );
    assert!(offered("two", "101") == ["505"] && offered("two", "106").len() == 2);
}

#[test]
fn other_formats_and_pipes_give_the_same_model() {
    let sandbox = Sandbox::with_own_defaults();
    let file = |name: &str| project_file(&format!("tests/files/formats/{name}"));
    let job = ["train.epochs=2", "train.threads=1"];
    sandbox.train("plain", &file("pandas.csv"), &job);
    let train =
        format!("{} train --set {} --set {}", env!("CARGO_BIN_EXE_sparsemill"), job[0], job[1]);
    for (run, line) in [
        ("sheets", format!("{train} --data {}", file("pandas.xlsx"))),
        ("piped", format!("cat {} | {train} --data -", file("pandas.csv.zst"))),
        ("redirected", format!("< {} {train} --data -", file("pandas.json"))),
        ("named", format!("mkfifo p; cat {} >p & {train} --data p", file("duckdb.parquet"))),
    ] {
        let line = format!("{line} --out {run}");
        sandbox.spawn(sandbox.command("sh").args(["-c", &line])).finish().succeeded();
        assert!(sandbox.weights_file(run) == sandbox.weights_file("plain"), "{run}");
    }
    let cluster =
        format!("cat {} | {train} --data - --set {} --out cluster", file("pandas.csv"), CLUSTER[1]);
    sandbox.spawn(sandbox.command("sh").args(["-c", &cluster])).finish().succeeded();
    let endless = format!("yes | tr -d '\\n' | {train} --data -");
    sandbox
        .spawn(sandbox.command("sh").args(["-c", &endless]))
        .finish()
        .failed(2, &["longer than"]);
}

#[test]
fn a_run_remembers_its_filters_and_its_label() {
    let sandbox = Sandbox::with_own_defaults();
    for (run, name, settings) in [
        ("kept", "dislikes.csv", &["train.epochs=1", "data.keep.feedback_type=[like]"][..]),
        ("labelled", "zero-label.csv", &["train.epochs=1", "data.holdout=last"]),
    ] {
        sandbox.train(run, &export(name), settings);
        sandbox.run(&["eval", run], &[]).succeeded();
        sandbox.run(&["train", "--out", run, "--resume"], &["train.epochs=2"]).succeeded();
    }
    let pairs =
        |run: &str| sandbox.json(&format!("{run}/model/model.json"))["interactions"].clone();
    assert!(pairs("kept") == 18 && pairs("labelled") == 12);
}

#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn real_sets_give_their_published_counts() {
    let folder = std::path::absolute(std::env::var_os("SPARSEMILL_TEST_DATA").unwrap()).unwrap();
    let (sandbox, real) =
        (Sandbox::with_own_defaults(), |name: &str| folder.join(name).display().to_string());
    let (all, lists) = ("data.min_rating=none", "data.layout=lists");
    let test = format!("data.test={}", real("gowalla/test.txt.gz"));
    for (name, settings, expected) in [
        ("ml-100k", &[all][..], [943, 1682, 100_000]),
        ("ml-latest-small", &[all], [610, 9724, 100_836]),
        ("ml-1m-half", &[all], [2999, 3615, 487_650]),
        ("ml-1m-seq", &[], [6040, 3416, 999_611]),
        ("ncf-ml-1m", &[], [6040, 3706, 1_000_209]),
        ("beauty", &[lists], [22_363, 12_101, 198_502]),
        ("gowalla/train.txt.gz", &[lists, &test], [29_858, 40_981, 1_027_370]),
        ("frappe/train.csv.gz", &[], [924, 3620, 15_714]),
    ] {
        assert_eq!(counts(&inspect(&sandbox, &real(name), settings).json()), expected, "{name}");
    }
    inspect(&sandbox, &real("beauty"), &["data.on_bad_row=skip"]).failed(2, &[lists]);
    inspect(&sandbox, &real("frappe"), &[]).failed(2, &["data.test=", "data.validation="]);
    for clicks in ["criteo-sample", "avazu-sample"] {
        inspect(&sandbox, &real(clicks), &[]).failed(2, &["--set data.columns.user="]);
    }
}
