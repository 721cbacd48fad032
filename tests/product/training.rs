//! `train`, when all goes well.

use std::fs;

use crate::harness::{CLUSTER, Sandbox, number, project_file};

fn names_in(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path(folder)).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn the_quickstart_learns_what_popularity_cannot() {
    let sandbox = Sandbox::new();
    let outcome =
        sandbox.run(&["train", "-c", &project_file("configs/quickstart.yaml")], &[]).succeeded();
    assert!(
        outcome.stderr.contains("synthetic") && outcome.stderr.contains("global batch size: 2,040")
    );
    let run = format!("runs/{}", names_in(&sandbox, "runs").concat());
    assert_eq!(
        names_in(&sandbox, &run),
        [
            "checkpoints",
            "config.yaml",
            "logs",
            "metrics.jsonl",
            "model",
            "report.html",
            "tensorboard",
            "token"
        ]
    );
    let logs = ["scheduler", "server-0", "server-1", "train", "worker-0", "worker-1"];
    assert_eq!(names_in(&sandbox, &format!("{run}/logs")), logs.map(|name| format!("{name}.log")));

    let metrics = sandbox.metrics(&run);
    assert_eq!(metrics.len(), 5);
    for (epoch, (line, printed)) in (1..).zip(metrics.iter().zip(outcome.stdout.lines())) {
        assert!(
            line["epoch"] == epoch
                && line["k"] == 10
                && line["eval_negatives"] == 99
                && line["users"] == 3000
        );
        assert!(number(&line["network_bytes"]) > 0.0);
        let speed = number(&line["samples"]) / number(&line["train_seconds"]);
        assert_eq!(number(&line["samples_per_second"]), speed);
        for field in ["loss", "hr", "ndcg", "popularity_hr"] {
            assert!(
                printed.contains(&format!("{:.4}", number(&line[field]))),
                "{field} in {printed}"
            );
        }
    }
    assert!(number(&metrics[4]["hr"]) > 0.7 && number(&metrics[4]["popularity_hr"]) < 0.25);
}

#[test]
fn every_example_job_runs() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[30; 40], 200);
    for (index, entry) in fs::read_dir(project_file("configs")).unwrap().enumerate() {
        let (job, run) = (entry.unwrap().path(), format!("run{index}"));
        if !cfg!(feature = "mpi") && job.ends_with("hybrid.yaml") {
            eprintln!("skipped {job:?}, which needs the feature mpi");
            continue;
        }
        // The tests of click and graph models run these.
        if [
            "criteo.yaml",
            "follow.yaml",
            "frappe.yaml",
            "cora.yaml",
            "pubmed.yaml",
            "ogbn-products.yaml",
        ]
        .iter()
        .any(|name| job.ends_with(name))
        {
            continue;
        }
        let args = ["train", "-c", job.to_str().unwrap(), "--data", "ratings.csv", "--out", &run];
        sandbox
            .run(&args, &["train.epochs=2", "cluster.scheduler=null", "data.layout=null"])
            .succeeded();
        assert_eq!(sandbox.metrics(&run).len(), 2, "{job:?}");
    }
}

#[test]
fn every_model_optimizer_and_schedule_learns() {
    let jobs: [&[&str]; 4] = [
        &[
            "model.kind=mf",
            "model.factors=19",
            "train.optimizer=sgd",
            "train.lr=60",
            "model.bias=false",
            "train.embedding_l2=0.001",
        ],
        &["model.kind=gmf", "train.optimizer=adagrad", "train.lr=0.1", "train.schedule=linear"],
        &[
            "model.kind=mlp",
            "model.layers=[34,21]",
            "train.lr=0.02",
            "train.schedule=onecycle",
            "model.dropout=0.1",
        ],
        &[
            "train.optimizer=momentum",
            "train.lr=3",
            "model.kind=mf",
            "train.schedule=cosine",
            "train.weight_decay=1e-6",
            "train.batch_size=100",
        ],
    ];
    let sandbox = Sandbox::new();
    for (index, job) in jobs.into_iter().enumerate() {
        let metrics = sandbox.train(
            &format!("run{index}"),
            "demo",
            &[job, &["train.epochs=3", "train.threads=1"]].concat(),
        );
        assert!(number(&metrics[2]["hr"]) > 0.6, "{job:?}: {}", metrics[2]);
    }
}

#[test]
fn workers_with_10_11_and_0_batches_finish_and_use_every_sample_once() {
    let sandbox = Sandbox::new();
    // One item of each user is held out, and a batch is two positives with their negatives.
    sandbox.write_ratings(&[21, 22], 60);
    for consistency in ["asp", "bsp"] {
        let mode = format!("cluster.consistency={consistency}");
        let settings = [
            "cluster.workers=3",
            "cluster.servers=2",
            "train.batch_size=10",
            "train.epochs=2",
            &mode,
        ];
        let metrics = sandbox.train(consistency, "ratings.csv", &settings);
        assert_eq!(metrics.len(), 2);
        assert!(metrics.iter().all(|epoch| epoch["samples"] == 41 * 5 && epoch["users"] == 2));
        for (worker, batches) in [10, 11, 0].into_iter().enumerate() {
            let log = fs::read_to_string(
                sandbox.path(&format!("{consistency}/logs/worker-{worker}.log")),
            )
            .unwrap();
            assert!(log.contains(&format!(" {batches} batches an epoch")), "{log}");
        }
    }
}

#[test]
fn evaluation_follows_its_settings() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[10; 20], 50);
    let evaluated = |run, setting| -> Vec<bool> {
        let metrics = sandbox.train(
            run,
            "ratings.csv",
            &[&CLUSTER[..], &["train.epochs=3", setting]].concat(),
        );
        metrics.iter().map(|epoch| epoch.get("hr").is_some()).collect()
    };
    assert_eq!(evaluated("some", "eval.every=2"), [false, true, true]);
    assert_eq!(evaluated("never", "eval.every=0"), [false; 3]);
    assert_eq!(evaluated("all-data", "data.holdout=none"), [false; 3]);
    assert_eq!(sandbox.metrics("all-data")[0]["samples"], 200 * 5);
}

#[test]
fn degenerate_data_ends_with_an_outcome() {
    let sandbox = Sandbox::new();
    sandbox.write("one-each.csv", "1,1\n2,2\n3,3\n");
    assert!(sandbox.train("a", "one-each.csv", &CLUSTER)[6].get("hr").is_none());
    sandbox.write("one-item.csv", "1,1\n2,1\n");
    assert_eq!(
        sandbox.train("b", "one-item.csv", &[])[6]["samples"],
        2,
        "there are no negatives to draw"
    );
}

#[test]
fn an_earlier_run_is_never_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[10; 20], 50);
    let metrics = sandbox.train("run", "ratings.csv", &[]);
    sandbox.run(&["train", "--out", "run"], &[]).failed(2, &["earlier run", "--out"]);
    assert_eq!(sandbox.metrics("run"), metrics);
}
