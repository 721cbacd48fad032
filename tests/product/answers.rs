//! Visitors, similar items, dislikes, and answers that go to a file.

use std::fs::{self, File};

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::Value;

use crate::harness::{Sandbox, number};

const JOB: [&str; 3] =
    ["model={kind: gmf, factors: 6}", "train={epochs: 2, lr: 0.05}", "data.holdout=last"];

fn lines(sandbox: &Sandbox, args: &[&str]) -> Vec<Value> {
    let printed = sandbox.run(args, &[]).succeeded().stdout;
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn scored(line: &Value) -> Vec<(&str, f64)> {
    let items = line["items"].as_array().unwrap().iter();
    items.map(|item| (item["item"].as_str().unwrap(), number(&item["score"]))).collect()
}

fn trained() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[9; 40], 30);
    sandbox.train("run", "ratings.csv", &JOB);
    sandbox
}

#[test]
fn similar_items_and_a_visitors_go_by_the_cosine_of_the_items_rows() {
    let sandbox = trained();
    let ids: Vec<String> = serde_json::from_value(sandbox.json("run/model/items.json")).unwrap();
    let weights = &sandbox.tensors("run")["item.weight"].1;
    let unit = |row: Vec<f64>| {
        let length = row.iter().map(|value| value * value).sum::<f64>().sqrt();
        Vec::from_iter(row.iter().map(|value| value / length))
    };
    let rows = Vec::from_iter(
        weights.chunks(6).map(|row| unit(row.iter().map(|&value| value.into()).collect())),
    );
    let assert_nearest = |line: &Value, own: &[usize]| {
        let query =
            unit((0..6).map(|column| own.iter().map(|&item| rows[item][column]).sum()).collect());
        let cosine = |item: usize| rows[item].iter().zip(&query).map(|(a, b)| a * b).sum::<f64>();
        let mut best = Vec::from_iter((0..ids.len()).filter(|item| !own.contains(item)));
        best.sort_by(|&a, &b| cosine(b).total_cmp(&cosine(a)));
        assert_eq!(scored(line).len(), 4);
        for ((id, score), item) in scored(line).into_iter().zip(best) {
            assert!(id == ids[item] && (score - cosine(item)).abs() < 1e-5, "{line}");
        }
    };
    let all = lines(&sandbox, &["similar", "run", "--all", "-k4"]);
    assert_eq!(all.len(), ids.len());
    all.iter().enumerate().for_each(|(item, line)| assert_nearest(line, &[item]));
    let some = lines(&sandbox, &["similar", "run", "-k4", "--item", "absent", &ids[5]]);
    assert_eq!((&some[0]["known"], scored(&some[0]).len(), &some[1]), (&false.into(), 0, &all[5]));
    sandbox.run(&["similar", "run", "--item=absent"], &[]).failed(2, &["\"absent\""]);

    let said = sandbox
        .run(&["recommend", "run", "-k4", "--history", &ids[2], "absent", &ids[7], &ids[2]], &[]);
    assert!(said.stderr.contains("\"absent\""), "{said:?}");
    assert_nearest(&said.json(), &[2, 7]);
    let [stranger, unknown] = ["--history=absent", "--user=absent"]
        .map(|whom| lines(&sandbox, &["recommend", "run", whom, "--format=json"]).remove(0));
    assert_eq!((&stranger["known"], scored(&stranger)), (&false.into(), scored(&unknown)));
}

#[test]
fn what_a_user_disliked_is_never_offered_even_after_a_warm_start() {
    let sandbox = Sandbox::new();
    let header = "user,item,rating,time\n";
    let liked = "ann,a,5,1\nann,b,5,2\nbob,a,5,1\nbob,c,5,2\nbob,d,5,3\n";
    sandbox.write("first.csv", format!("{header}{liked}ann,c,1,3\ncat,a,1,1\nann,e,1,4\n"));
    sandbox.write("next.csv", format!("{header}bob,e,5,5\n"));
    let job = [JOB[0], JOB[1], JOB[2], "data.min_rating=3", "eval={k: 2, negatives: all}"];
    let line = sandbox.train("first", "first.csv", &job).remove(0);
    // Without her dislike, Ann's test item has one rival, as has Bob's.
    assert_eq!([&line["hr"], &line["popularity_hr"]], [1.0, 1.0]);
    sandbox.train("next", "next.csv", &[&job[..], &["train.init_from=[first]"]].concat());
    for (run, expected) in [("first", ["abd", "bcd"]), ("next", ["abd", "bcde"])] {
        let answers = lines(
            &sandbox,
            &["recommend", run, "--user", "ann", "cat", "--include-seen", "--format=json"],
        );
        let offered = answers.iter().map(|line| {
            let mut items = Vec::from_iter(scored(line).into_iter().map(|(item, _)| item));
            items.sort_unstable();
            items.concat()
        });
        assert_eq!(Vec::from_iter(offered), expected);
    }
}

#[test]
fn a_file_has_what_would_be_printed_and_never_replaces_an_input() {
    let sandbox = trained();
    let whom = ["recommend", "run", "-k3", "--user", "7", "absent", "2"];
    let run = |flags: &[&str]| sandbox.run(&[&whom, flags].concat(), &[]);
    let csv = run(&["--format=csv"]).succeeded().stdout;
    assert_eq!(
        (run(&["--out=best.csv"]).succeeded().stdout, sandbox.read("best.csv")),
        (String::new(), csv.clone())
    );
    run(&["--format=parquet", "--out=best"]).succeeded();
    let table = SerializedFileReader::new(File::open(sandbox.path("best")).unwrap()).unwrap();
    let rows = table.get_row_iter(None).unwrap().map(|row| {
        let cells = row.unwrap().into_columns().into_iter().map(|(_, cell)| match cell {
            Field::Str(text) => text,
            Field::Float(score) => score.to_string(),
            Field::Null => String::new(),
            rank => rank.to_string(),
        });
        Vec::from_iter(cells).join(",")
    });
    assert_eq!(Vec::from_iter(rows), Vec::from_iter(csv.lines().skip(1)));

    sandbox.write("allow", "1\n4\n");
    for input in ["allow", "ratings.csv", "run/model/items.json"] {
        let before = sandbox.read(input);
        run(&["--allow=allow", "--out", input]).failed(2, &["name another file"]);
        assert_eq!(sandbox.read(input), before);
    }
    run(&["--format=parquet"]).failed(2, &["--out"]);
    run(&["--out=run"]).failed(2, &["not a plain file"]);
    // The last user's items are damaged, which shows only once the header is written.
    let mut seen = fs::read(sandbox.path("run/model/seen.safetensors")).unwrap();
    let last_item = seen.len() - 40 * 9 - 4;
    seen[last_item..][..4].fill(0x7f);
    sandbox.write("run/model/seen.safetensors", seen);
    let files = || {
        fs::read_dir(sandbox.path(""))
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().extension().is_some_and(|end| end == "partial"))
            .count()
    };
    sandbox
        .run(&["recommend", "run", "--all", "--out=best.csv"], &[])
        .failed(2, &["beyond the last"]);
    assert_eq!((sandbox.read("best.csv"), files()), (csv, 0));
}
