//! How a click log's columns and rows are read.

use serde_json::{Value, json};

use super::{EVERY_ROW, HEADER, kept_line, log, predict, row, sandbox};
use crate::harness::{Outcome, PROGRAM, Sandbox, number};
use crate::real_data::real;

const FM: &str = "model.kind=fm";

fn inspect(sandbox: &Sandbox, data: &str, settings: &[&str]) -> Outcome {
    sandbox.run(&["data", "inspect", data, "--json"], &[&[FM], settings].concat())
}

fn numeric(summary: &Value) -> Value {
    summary["numeric"].as_array().unwrap().iter().map(|it| it["column"].clone()).collect()
}

/// The log, with each label replaced.
fn relabelled(classes: [&str; 2]) -> String {
    let rows = (0..400)
        .map(row)
        .map(|it| format!("{}{}\n", classes[usize::from(it.starts_with('1'))], &it[1..]));
    format!("{HEADER}\n{}", String::from_iter(rows))
}

#[test]
fn a_log_gives_the_same_model_however_it_is_saved() {
    let sandbox = sandbox(400);
    let (plain, job) = (sandbox.read("log.csv"), [FM, "train.epochs=1"]);
    sandbox.train("plain", "log.csv", &job);
    let classes = [
        ["-1", "+1"],
        ["FALSE", "TRUE"],
        ["no_click", "Click"],
        ["<=50K", ">50K."],
        ["1.0", "2.0"],
    ];
    let mut files = Vec::from(classes.map(relabelled));
    files.push(format!(
        "Export of clicks\r\n\r\n{}",
        plain.replace(',', ";").replace('.', ",").replace('\n', "\r\n\r\n")
    ));
    files.push(plain.replace(',', "\t").replace("\t\t", "\tNULL\t"));
    for (at, text) in files.iter().enumerate() {
        sandbox.write("other.txt", text);
        sandbox.train(&at.to_string(), "other.txt", &job);
        assert!(
            sandbox.weights_file("plain") == sandbox.weights_file(&at.to_string()),
            "{}",
            &text[..200]
        );
    }
    sandbox.write("parts/0.csv", log(0..150));
    sandbox.write("parts/1.csv", &log(150..400)[HEADER.len() + 1..]);
    sandbox.train("folder", "parts", &job);
    let piped =
        format!("cat log.csv | {PROGRAM} train --data - --out piped --set {}", job.join(" --set "));
    sandbox.spawn(sandbox.command("sh").args(["-c", &piped])).finish().succeeded();
    assert!(
        ["folder", "piped"]
            .iter()
            .all(|run| sandbox.weights_file(run) == sandbox.weights_file("plain"))
    );
}

#[test]
fn columns_are_detected_unless_they_are_listed() {
    let sandbox = Sandbox::with_own_defaults();
    let row = |n: u32| {
        let (age, zip, mystery) = (18 + n * 7 % 60, 1000 + n % 40, n * 11 % 17);
        format!(
            "r{},{age},0{zip},{mystery},{}.5,c{},{},{}\n",
            n * 7919 % 1009,
            n % 90,
            n % 5,
            ["a|b", "b"][n as usize % 2],
            u8::from(n.is_multiple_of(3))
        )
    };
    sandbox.write(
        "t.csv",
        format!(
            "row_id,age,post,mystery,x,colour,tags,clicked\n{}",
            String::from_iter((0..600).map(row))
        ),
    );
    let found = inspect(&sandbox, "t.csv", &[]).json();
    assert_eq!(found["categorical"], json!(["post", "mystery", "colour"]));
    assert_eq!(numeric(&found), json!(["age", "mystery", "x"]));
    assert!(
        found["multi"][0]["separator"] == "|"
            && found["ignored"][0][0] == "row_id"
            && found["positives"] == 200
    );

    let listed =
        inspect(&sandbox, "t.csv", &["data.features={categorical: [Age, 4, tags], ignore: [x]}"])
            .json();
    assert_eq!(listed["categorical"], json!(["age", "post", "mystery", "colour", "tags"]));
    assert_eq!(numeric(&listed), json!([]));
    for (setting, phrase) in [
        ("data.features.numeric=[colour]", "t.csv, line 2"),
        ("data.features.numeric=[weight]", "no column \"weight\""),
        ("data.features.ignore=[clicked]", "as its label"),
        ("data.columns.label=colour", "data.keep.colour="),
    ] {
        inspect(&sandbox, "t.csv", &[setting]).failed(2, &[phrase]);
    }
    let events =
        ["data={columns: {label: colour}, keep: {colour: [c1, c2]}, drop: {clicked: [1]}}"];
    let kept = inspect(&sandbox, "t.csv", &events).json();
    assert!(
        kept["rows"] == 400 && kept["positives"] == 160 && kept["rows_left_out"] == 200,
        "{kept}"
    );
}

#[test]
fn a_bad_label_or_number_is_named_with_its_line() {
    let sandbox = sandbox(0);
    for (bad, phrase) in [
        ("2,s1,a1,5,1,a", "the label \"2\""),
        ("maybe,s1,a1,5,1,a", "the label \"maybe\""),
        (",s1,a1,5,1,a", "the label is missing"),
        ("1,s1,a1,inf,1,a", "\"inf\" is not a finite number"),
        ("1,s1,a1,5,12abc,a", "\"count\""),
    ] {
        for before in [40, 70_000] {
            sandbox.write("bad.csv", format!("{}{bad}\n{}\n", log(0..before), row(1)));
            inspect(&sandbox, "bad.csv", &[])
                .failed(2, &[&format!("bad.csv, line {}", before + 2), phrase]);
        }
    }
    let skipped = inspect(&sandbox, "bad.csv", &["data.on_bad_row=skip"]).json();
    assert!(skipped["rows"] == 70_001 && skipped["rows_skipped"] == 1);
}

#[test]
fn one_class_only_and_a_label_in_disguise_are_named() {
    let sandbox = sandbox(400);
    assert_eq!(inspect(&sandbox, "log.csv", &[]).json()["warnings"], json!([]));
    sandbox.write("one.csv", relabelled(["1", "1"]));
    inspect(&sandbox, "one.csv", &[]).failed(2, &["only one class", "\"1\""]);
    let disguises: [fn(bool, usize) -> String; 3] = [
        |clicked, _| (if clicked { "landed" } else { "left" }).into(),
        |clicked, at| if clicked { format!("{}.5", 1 + at) } else { "0".into() },
        |clicked, at| if clicked { format!("visit{at}") } else { String::new() },
    ];
    for disguise in disguises {
        let rows = (0..400)
            .map(row)
            .enumerate()
            .map(|(at, it)| format!("{it},{}\n", disguise(it.starts_with('1'), at)));
        sandbox.write("leak.csv", format!("{HEADER},after\n{}", String::from_iter(rows)));
        let warnings = inspect(&sandbox, "leak.csv", &[]).json()["warnings"].to_string();
        assert!(warnings.contains("data.features.ignore=[after]"), "{warnings}");
    }
}

/// It has several windows of the shuffle, and its sample shows only one class.
#[test]
fn a_log_that_is_sorted_by_its_label_trains_as_well_in_one_pass() {
    let sandbox = sandbox(100_000);
    let mut rows = Vec::from_iter((0..100_000).map(row));
    rows.sort_by_key(|row| row.starts_with('1'));
    sandbox.write("sorted.csv", format!("{HEADER}\n{}\n", rows.join("\n")));
    let [mixed, sorted] = ["log", "sorted"].map(|name| {
        let job = [FM, EVERY_ROW, "data.test=later.csv", "train={epochs: 1, batch_size: 256}"];
        sandbox.train(name, &format!("{name}.csv"), &job);
        kept_line(&sandbox, name)
    });
    for field in ["loss", "log_loss", "auc"] {
        assert!((number(&mixed[field]) - number(&sorted[field])).abs() < 0.015, "{mixed} {sorted}");
    }
}

#[test]
#[cfg_attr(not(real_data), ignore = "SPARSEMILL_TEST_DATA is not set")]
fn real_logs_work_as_they_come() {
    let sandbox = Sandbox::with_own_defaults();
    for (name, rows, numbers, codes, least_auc) in
        [("criteo-sample", 7200, 13, 26, 0.7), ("avazu-sample", 9999, 0, 22, 0.66)]
    {
        let found = inspect(&sandbox, &real(name), &[]).json();
        let counts = ["numeric", "categorical"].map(|it| found[it].as_array().unwrap().len());
        assert!(found["rows"] == rows && counts[0] >= numbers && counts[1] == codes, "{found}");
        sandbox.train(name, &real(name), &["model.kind=deepfm"]);
        assert!(number(&kept_line(&sandbox, name)["auc"]) > least_auc, "{name}");
    }
    inspect(&sandbox, &real("frappe"), &[]).failed(2, &["data.test=", "data.validation="]);
}

#[test]
fn doubtful_labels_and_columns_are_read_rightly_or_named() {
    let sandbox = Sandbox::with_own_defaults();
    let write = |header: &str, rows: u64, row: &dyn Fn(u64) -> String| {
        let rows = (0..rows).map(|at| row(at) + "\n");
        sandbox.write("t.csv", format!("{header}\n{}", String::from_iter(rows)));
    };
    let read = || inspect(&sandbox, "t.csv", &[]);
    for [common, rare, positive] in [["healthy", "disease", "disease"], ["paid", "unpaid", "paid"]]
    {
        write("label,site", 90, &|at| {
            format!("{},s{}", if at % 3 == 0 { rare } else { common }, at % 7)
        });
        assert_eq!(read().json()["label"]["positive"], positive);
    }
    // One column begins late, and the other is only a trailing separator.
    let late = |at| if at < 20_000 { String::new() } else { format!("{at}.5") };
    write("label,site,heat,", 21_000, &|at| format!("{},s{},{},", at % 2, at % 7, late(at)));
    let found = read().json();
    assert!(
        numeric(&found) == json!(["heat"]) && found["categorical"] == json!(["site"]),
        "{found}"
    );
    write("label;price", 90, &|at| format!("{};{},640", at % 2, 10 + at % 9));
    assert!(number(&read().json()["numeric"][0]["from"][1]) < 100.0);
    write("target,clicked,site", 90, &|at| {
        format!("{},{},s{at}", ["phone", "desk"][at as usize / 45], at % 2)
    });
    read().failed(2, &["label=target", "label=clicked"]);
    let sorted = |at| {
        if at == 9 {
            "veiw"
        } else if at < 20_000 {
            "view"
        } else {
            "click"
        }
    };
    write("label,site", 21_000, &|at| format!("{},s{}", sorted(at), at % 7));
    read().failed(2, &["1 row before it had \"veiw\""]);
    inspect(&sandbox, "t.csv", &["data.on_bad_row=skip"]).failed(2, &["\"veiw\", and more"]);
}

#[test]
fn each_row_gets_its_own_probability_and_odd_rows_are_named() {
    let sandbox = sandbox(400);
    sandbox.train("run", "log.csv", &[FM, "train.epochs=1"]);
    let expected = predict(&sandbox, "run", "log.csv");
    sandbox.write("gap.csv", format!("{}\n,,,,,\n{}\n", log(0..20), row(20)));
    assert_eq!(predict(&sandbox, "run", "gap.csv")[21..], expected[20..21]);
    (0..12).for_each(|at| sandbox.write(&format!("parts/{at}.csv"), log(at * 5..at * 5 + 5)));
    assert_eq!(predict(&sandbox, "run", "parts"), expected[..60]);
    sandbox.write("upper.csv", log(0..30).to_uppercase());
    let warnings = sandbox.run(&["predict", "run", "--data", "upper.csv"], &[]).succeeded().stderr;
    assert!(warnings.contains("\"site\" is new to the model"), "{warnings}");
    sandbox.write("ones.csv", log(500..530).replace("\n0,", "\n1,"));
    let figures = sandbox.run(&["eval", "run", "--data", "ones.csv"], &[]).succeeded().stdout;
    assert!(figures.contains("only one class"), "{figures}");
    for (settings, cause) in [
        (["train.init_from=run", "data.features.ignore=[price]"], "data.features is not that of"),
        ([FM, "data.test=log.csv"], "both trained on and held out"),
    ] {
        sandbox.run(&["train", "--data", "log.csv"], &settings).failed(2, &[cause]);
    }
}
