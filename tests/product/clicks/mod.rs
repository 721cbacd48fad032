//! Click models, through the commands.

mod cluster;
mod gpu;
mod reading;

use std::fmt::Write;

use serde_json::Value;
use sparsemill_core::random::Stream;

use crate::harness::{Sandbox, number, project_file, python};

const KINDS: [&str; 6] = ["lr", "fm", "wdl", "deepfm", "dcn", "dlrm"];
const HEADER: &str = "label,site,advert,price,count,tags";
const EVERY_ROW: &str = "data.holdout=none";

/// The label follows the site, the log of the price, and whether the site and the advert match.
fn row(number: u64) -> String {
    let draws = Stream::new(number, "clicks");
    let (site, advert, size) = (draws.below(0, 12), draws.below(1, 30), draws.normal_pair(2)[0]);
    let logit = f64::from(site % 3) - 1.5 + f64::from(size) + f64::from(site % 2 == advert % 2);
    let label = u8::from(draws.unit(3) * (1.0 + (-1.5 * logit).exp()) < 1.0);
    let count = [String::new(), (draws.below(4, 40) as i32 - 3).to_string()];
    let (count, tags) = (
        &count[draws.below(5, 4).min(1) as usize],
        ["a", "a|b", "", "b|c|d"][draws.below(6, 4) as usize],
    );
    // Some adverts come only once.
    let advert = if draws.below(7, 20) == 0 { 100 + number } else { advert.into() };
    format!("{label},s{site},a{advert},{:.4},{count},{tags}", 1e3 * (3.0 * size).exp())
}

pub fn log(rows: std::ops::Range<u64>) -> String {
    rows.fold(format!("{HEADER}\n"), |text, number| text + &row(number) + "\n")
}

fn sandbox(rows: u64) -> Sandbox {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("log.csv", log(0..rows));
    sandbox.write("later.csv", log(1_000_000..1_000_300));
    sandbox
}

fn predict(sandbox: &Sandbox, run: &str, data: &str) -> Vec<f64> {
    let text = sandbox.run(&["predict", run, "--data", data], &[]).succeeded().stdout;
    let values = text.strip_prefix("probability\n").unwrap().lines();
    values.map(|line| line.parse().unwrap()).collect()
}

fn kept_line(sandbox: &Sandbox, run: &str) -> Value {
    let epoch = &sandbox.json(&format!("{run}/model/model.json"))["kept_epoch"];
    sandbox.metrics(run).into_iter().find(|line| line["epoch"] == *epoch).unwrap()
}

#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn outputs_gradients_and_figures_agree_with_the_docs_pytorch_and_scikit_learn() {
    let sandbox = sandbox(400);
    for kind in KINDS {
        let (model, step) = (format!("model.kind={kind}"), format!("{kind}-step"));
        let job =
            [&model, "data={test: later.csv, validation: none}", "train={lr: 0.01, threads: 3}"];
        sandbox.train(kind, "log.csv", &job);
        let out = format!("{kind}.csv");
        sandbox.run(&["predict", kind, "--data", "later.csv", "--out", &out], &[]).succeeded();
        let sgd = "train={optimizer: sgd, lr: 1, epochs: 1, batch_size: 400, embedding_l2: 0, schedule: constant}";
        let dropout = if kind.len() > 2 { "model.dropout=0" } else { EVERY_ROW };
        sandbox.train(
            &step,
            "log.csv",
            &[&format!("train.init_from={kind}"), EVERY_ROW, sgd, dropout],
        );
    }
    python(&sandbox, "tests/click_models.py", &[&["log.csv", "later.csv"], &KINDS[..]].concat())
        .succeeded();
}

#[test]
fn with_no_settings_it_learns_stops_on_validation_and_is_measured_again() {
    let sandbox = sandbox(6000);
    let lines = sandbox.train("run", "log.csv", &["model.kind=deepfm"]);
    let (kept, best) = (kept_line(&sandbox, "run"), |line: &Value| number(&line["validation_auc"]));
    assert!(lines.len() < 100 && lines.iter().all(|line| best(line) <= best(&kept)));
    assert!(number(&kept["auc"]) > 0.85, "{kept}");
    assert!(number(&kept["log_loss"]) < 0.7 * number(&kept["constant_log_loss"]));
    let counts = ["samples", "rows", "validation_rows"].map(|field| number(&kept[field]));
    assert!(counts.iter().sum::<f64>() == 6000.0 && (counts[1] - 600.0).abs() <= 3.0);

    sandbox.write("moved.csv", sandbox.read("log.csv"));
    for data in [&[][..], &["--data", "moved.csv"]] {
        let again = sandbox.run(&[&["eval", "run", "--json"], data].concat(), &[]).json();
        assert!(
            ["auc", "log_loss", "validation_auc"].iter().all(|it| again[it] == kept[it]),
            "{again}"
        );
    }
    let later = sandbox.run(&["eval", "run", "--json", "--data", "later.csv"], &[]).json();
    assert!(
        later["rows"] == 300 && number(&later["auc"]) > 0.8 && later["validation_auc"].is_null()
    );
    assert!(sandbox.read("run/report.html").contains("AUC"));
    assert!(sandbox.run(&["status", "run"], &[]).succeeded().stdout.contains("AUC"));
    sandbox.run(&["recommend", "run", "--user", "1"], &[]).failed(2, &["sparsemill predict"]);
}

#[test]
fn a_model_of_every_row_is_never_scored_on_those_rows() {
    let sandbox = sandbox(300);
    assert_eq!(sandbox.train("run", "log.csv", &["model.kind=fm", EVERY_ROW])[0]["samples"], 300);
    sandbox.run(&["eval", "run"], &[]).failed(2, &["trained on these rows"]);
    let warm = ["train", "--data", "log.csv", "--out", "warm"];
    sandbox.run(&warm, &["train.init_from=run"]).failed(2, &["rows that this job holds out"]);
    sandbox.run(&warm, &["train.init_from=run", "model.factors=3"]).failed(2, &["model.factors"]);
}

#[test]
fn a_warm_start_keeps_the_rows_that_its_file_lacks() {
    let sandbox = sandbox(500);
    sandbox.train("first", "log.csv", &["model.kind=fm", EVERY_ROW]);
    let cluster = "cluster={servers: 2, workers: 2}";
    sandbox.train(
        "second",
        "later.csv",
        &["train={init_from: first, lr: 1e-9}", EVERY_ROW, cluster],
    );
    let [first, second] = ["first", "second"].map(|run| predict(&sandbox, run, "log.csv"));
    assert!(first.iter().zip(second).all(|(first, second)| (first - second).abs() < 1e-5));
    let keys = |run: &str| number(&sandbox.json(&format!("{run}/model/model.json"))["keys"]);
    assert!(keys("second") > keys("first"));
}

#[test]
fn a_prediction_depends_on_its_row_alone_and_an_unseen_value_adds_nothing() {
    let sandbox = sandbox(500);
    sandbox.train("run", "log.csv", &["model.kind=dcn", EVERY_ROW]);
    // Enough for several batches, backwards, with other columns and no label.
    let mut text = String::from("note;Tags;COUNT;price;advert;site\n");
    for line in log(0..70_000).lines().skip(1).collect::<Vec<_>>().into_iter().rev() {
        let cells = Vec::from_iter(line.split(',').skip(1).map(|cell| cell.replace('.', ",")));
        writeln!(text, "x;{}", Vec::from_iter(cells.into_iter().rev()).join(";")).unwrap();
    }
    sandbox.write("other.csv", text);
    let (plain, other) =
        (predict(&sandbox, "run", "log.csv"), predict(&sandbox, "run", "other.csv"));
    assert!(other.len() == 70_000 && other.iter().rev().take(500).eq(&plain));

    sandbox.write("new.csv", format!("{HEADER}\n1,new,a1,5,,a\n0,newer,a1,5,,a\n0,s1,a1,5,,a\n"));
    let new = predict(&sandbox, "run", "new.csv");
    assert!(new[0] == new[1] && new[0] != new[2], "{new:?}");
    let run = |more: &[&str]| {
        sandbox.run(&[&["predict", "run", "--data", "new.csv"], more].concat(), &[])
    };
    let json = run(&["--format", "json"]).succeeded().stdout;
    assert_eq!(
        serde_json::from_str::<Value>(json.lines().next().unwrap()).unwrap()["probability"],
        new[0]
    );
    run(&["--out", "new.parquet"]).succeeded();
    let bytes = std::fs::read(sandbox.path("new.parquet")).unwrap();
    assert!(bytes.starts_with(b"PAR1") && bytes.windows(8).any(|it| it == new[2].to_le_bytes()));
    run(&["--out", "new.csv"]).failed(2, &["one of the inputs"]);

    sandbox.write("new.csv", format!("{HEADER}\n1,s1,a1,5,,a\n1,s1,a1,five,,a\n"));
    run(&["--out", "out.csv"]).failed(2, &["new.csv, line 3", "five"]);
    assert!(!sandbox.path("out.csv").exists());
    sandbox.write("new.csv", "site,advert\ns1,a1\n");
    run(&[]).failed(2, &["lacks the column \"price\""]);
}

#[test]
fn keys_of_another_task_or_kind_are_refused() {
    let sandbox = sandbox(50);
    for (settings, phrase) in [
        (["model.kind=fm", "eval.k=5"], "does not apply to model.kind fm"),
        (["model.kind=fm", "model.layers=[8]"], "does not apply to model.kind fm"),
        (["model.kind=dcn", "train.refit=true"], "does not apply to model.kind dcn"),
        (["model.kind=lr", "data.holdout=last"], "none or a share"),
        (["model.kind=lr", "cluster.mode=allreduce"], "local, ps or hybrid"),
        (["model.kind=mf", "data.features.numeric=[price]"], "only click models"),
    ] {
        sandbox.run(&["train", "--data", "log.csv", "--dry-run"], &settings).failed(2, &[phrase]);
    }
    let plan = sandbox.run(&["train", "--data", "log.csv", "--dry-run"], &["model.kind=dlrm"]);
    let plan = plan.succeeded().stdout;
    assert!(plan.contains("held by key") && !plan.contains("negatives"), "{plan}");
    sandbox.write("job.yaml", plan);
    sandbox
        .run(
            &["train", "-c", "job.yaml", "--profile"],
            &["debug={print: [loss, head.bias], print_every: 2}"],
        )
        .succeeded();
}

#[test]
fn tune_searches_one_kind_and_leaves_a_job() {
    let sandbox = sandbox(1500);
    let fixed = ["model={kind: fm, factors: 4}", "train={schedule: constant, embedding_l2: 0}"];
    sandbox.run(&["tune", "--data", "log.csv", "--out", "run"], &fixed).succeeded();
    assert!(sandbox.read("run/trials.jsonl").lines().count() > 3);
    assert!(number(&kept_line(&sandbox, "run")["auc"]) > 0.8);
    sandbox.run(&["train", "-c", "run/best.yaml", "--out", "again"], &[]).succeeded();
    assert!(sandbox.weights_file("run") == sandbox.weights_file("again"));
    assert!(sandbox.run(&["compare", "run", "again"], &[]).succeeded().stdout.contains("AUC"));
}

#[test]
fn the_shipped_jobs_run_and_a_synthetic_log_says_so() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox
        .run(&["data", "synth", "criteo", "--scale", "0.00005", "--out", "log.tsv"], &[])
        .succeeded();
    let rows = (0..300).map(|row| format!("{}{}\n", row % 2, format!(",{}", row % 7).repeat(10)));
    sandbox.write("apps.csv", format!("label,a,b,c,d,e,f,g,h,i,j\n{}", String::from_iter(rows)));
    for (job, data) in [("criteo", "log.tsv"), ("frappe", "apps.csv")] {
        let config = project_file(&format!("configs/{job}.yaml"));
        let outcome = sandbox
            .run(&["train", "-c", &config, "--data", data, "--out", job], &["train.epochs=1"]);
        assert_eq!(outcome.succeeded().stderr.contains("(synthetic data)"), job == "criteo");
    }
    let features = &sandbox.json("criteo/model/model.json")["features"];
    assert_eq!(
        ["numeric", "categorical"].map(|it| features[it].as_array().unwrap().len()),
        [13, 26]
    );
    // Criteo's test file has no label.
    let text = sandbox.read("log.tsv");
    sandbox
        .write("test.tsv", String::from_iter(text.lines().map(|line| format!("{}\n", &line[2..]))));
    assert!(predict(&sandbox, "criteo", "test.tsv") == predict(&sandbox, "criteo", "log.tsv"));
}
