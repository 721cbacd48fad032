//! GraphSAGE, through the commands.

mod cluster;
mod service;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::Value;
use sparsemill_core::random::Stream;

use crate::harness::{Sandbox, number, project_file, python};

const NODES: u32 = 300;
const JOB: [&str; 2] = [
    "model={kind: sage, layers: [12, 7], fanout: [4, 3, 2], dropout: 0.2}",
    "train={epochs: 3, batch_size: 32, lr: 0.02, threads: 1}",
];

/// A node's features show its class faintly, and one of them has a wild scale. Every tenth has no label.
fn nodes(test_label: fn(u32) -> u32, has_features: bool) -> String {
    let row = |node: u32| {
        let split = ["train", "train", "valid", "test"][node as usize % 4];
        let class = if split == "test" { test_label(node) } else { node % 3 };
        let label = if node % 10 == 9 { String::new() } else { format!("c{class}") };
        let [first, second] = Stream::new(node.into(), "features").normal_pair(0);
        let (first, second) = (
            first + f32::from(node.is_multiple_of(3)),
            5e4 + 1e3 * (second + f32::from(node % 3 == 1)),
        );
        let features =
            if has_features { format!(",{first:.3},{second:.0}") } else { String::new() };
        format!("n{node},{label},{split}{features}\n")
    };
    format!("node,label,split{}\n", if has_features { ",first,second" } else { "" })
        + &String::from_iter((0..NODES).map(row))
}

/// Most join two nodes of one class. The last nodes have none.
fn edges() -> String {
    let row = |edge: u32| {
        let (draws, count) = (Stream::new(edge.into(), "edges"), NODES - 6);
        let step = 3 * draws.below(0, count / 3) + u32::from(draws.below(1, 12) == 0);
        format!("n{},n{}\n", edge % count, (edge + step) % count)
    };
    "source,target\n".to_owned() + &String::from_iter((0..4 * NODES).map(row))
}

/// With the graphs `graph`, and `plain`, which has no features.
fn with_graphs(sandbox: Sandbox) -> Sandbox {
    for (name, has_features) in [("graph", true), ("plain", false)] {
        sandbox.write(&format!("{name}/nodes.csv"), nodes(|node| node % 3, has_features));
        sandbox.write(&format!("{name}/edges.csv"), edges());
    }
    sandbox
}

fn sandbox() -> Sandbox {
    with_graphs(Sandbox::with_own_defaults())
}

#[track_caller]
fn train(sandbox: &Sandbox, run: &str, data: &str, settings: &[&str]) -> Vec<Value> {
    sandbox.train(run, data, &[&JOB[..], settings].concat())
}

fn kept_line(sandbox: &Sandbox, run: &str) -> Value {
    let epoch = &sandbox.json(&format!("{run}/model/model.json"))["kept_epoch"];
    sandbox.metrics(run).into_iter().find(|line| line["epoch"] == *epoch).unwrap()
}

#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn labels_and_gradients_agree_with_the_docs_and_with_pytorch() {
    let sandbox = sandbox();
    let whole = [
        "model={fanout: [99, 99, 99], dropout: 0}",
        "train={optimizer: sgd, lr: 1, batch_size: 300, threads: 3}",
        "eval.every=3",
    ];
    for graph in ["graph", "plain"] {
        train(&sandbox, &format!("{graph}-run"), graph, &[]);
        sandbox
            .run(
                &["predict", &format!("{graph}-run"), "--out", &format!("{graph}-labels.csv")],
                &[],
            )
            .succeeded();
        for epochs in [1, 2] {
            let length = format!("train.epochs={epochs}");
            train(
                &sandbox,
                &format!("{graph}-{epochs}"),
                graph,
                &[&whole[..], &[&length]].concat(),
            );
        }
    }
    python(&sandbox, "tests/graph_model.py", &["graph", "plain"]).succeeded();
}

#[test]
fn with_no_settings_it_learns_keeps_the_best_epoch_and_is_measured_again() {
    let sandbox = sandbox();
    for graph in ["graph", "plain"] {
        let run = &format!("{graph}-run");
        let (lines, kept) =
            (sandbox.train(run, graph, &["checkpoint.every=never"]), kept_line(&sandbox, run));
        assert!(lines.iter().all(
            |line| number(&line["validation_accuracy"]) <= number(&kept["validation_accuracy"])
        ));
        assert!(
            number(&kept["accuracy"]) > 0.8 && number(&kept["majority_accuracy"]) < 0.4,
            "{kept}"
        );
        assert_eq!(
            ["samples", "validation_nodes", "nodes"].map(|field| number(&kept[field])),
            [135.0, 75.0, 60.0]
        );
        let again = sandbox.run(&["eval", run, "--json"], &[]).json();
        assert!(
            ["accuracy", "validation_accuracy"].iter().all(|field| again[field] == kept[field]),
            "{again} {kept}"
        );
    }
    assert!(sandbox.read("graph-run/report.html").contains("accuracy"));
    let inspected = sandbox.run(&["data", "inspect", "graph", "--json"], &[]).json();
    assert!(inspected["nodes"] == NODES && inspected["isolated_nodes"] == 6, "{inspected}");
}

#[test]
fn test_labels_never_reach_training() {
    let sandbox = sandbox();
    sandbox.write("other.csv", nodes(|node| 7 + node % 5, true));
    train(&sandbox, "true", "graph", &[]);
    let tables = "data={edges: graph/edges.csv, nodes: other.csv}";
    sandbox.run(&["train", "--out", "false"], &[JOB[0], JOB[1], tables]).succeeded();
    assert_eq!(sandbox.weights_file("true"), sandbox.weights_file("false"));
    assert_eq!(kept_line(&sandbox, "false")["accuracy"], 0.0);
    let predict = |run, data: &[&str]| {
        sandbox.run(&[&["predict", run], data].concat(), &[]).succeeded().stdout
    };
    for data in
        [&[][..], &["--data", "graph"], &["--data", "graph/edges.csv"], &["--data", "other.csv"]]
    {
        assert_eq!(predict("false", data), predict("true", &[]));
    }
}

#[test]
fn a_model_labels_a_grown_graph_in_any_format_and_starts_a_later_job() {
    let sandbox = sandbox();
    train(&sandbox, "run", "graph", &[]);
    // The splits move on by one, so nodes that were trained on are now held out.
    let moved = sandbox
        .read("graph/nodes.csv")
        .replace("valid", "dev")
        .replace("train", "valid")
        .replace("test", "train");
    sandbox.write("grown/nodes.csv", moved + "=1+1,c9,train,0.1,50000\n");
    sandbox.write("grown/edges.csv", edges() + "=1+1,n0\n");
    let predict = |more: &[&str]| {
        sandbox
            .run(&[&["predict", "run", "--data", "grown"], more].concat(), &[])
            .succeeded()
            .stdout
    };
    assert!(predict(&[]).starts_with("node,label\n'=1+1,c"));
    let lines = predict(&["--format", "json"]);
    assert!(lines.starts_with("{\"node\":\"=1+1\",\"label\":\"c") && lines.lines().count() == 301);
    predict(&["--out", "labels.parquet"]);
    let file =
        SerializedFileReader::new(std::fs::File::open(sandbox.path("labels.parquet")).unwrap());
    assert_eq!(file.unwrap().get_row_iter(None).unwrap().count(), 301);
    assert_eq!(
        sandbox.run(&["eval", "run", "--data", "grown", "--json"], &[]).json()["nodes"],
        136
    );

    let lines = sandbox.train("warm", "grown", &["train={init_from: run, epochs: 1, lr: 1e-9}"]);
    assert_eq!(lines[0]["validation_nodes"], 75);
    assert_eq!(
        sandbox.json("warm/model/classes.json"),
        serde_json::json!(["c0", "c1", "c2", "c9"])
    );
    let [before, after] =
        ["run", "warm"].map(|run| sandbox.tensors(run).remove("layer.2.weight").unwrap().1);
    assert!(
        after.len() > before.len()
            && before.iter().zip(after).all(|(old, new)| (old - new).abs() < 1e-6)
    );
    sandbox
        .run(&["predict", "run", "--data", "plain"], &[])
        .failed(2, &["0 features, but the model has 2"]);
    sandbox.run(&["recommend", "run", "--user", "n1"], &[]).failed(2, &["predict"]);
}

#[test]
fn settings_that_a_graph_has_no_use_for_are_refused() {
    let sandbox = sandbox();
    for (setting, phrase) in [
        ("model.fanout=[5, 5]", "3 numbers"),
        ("model.factors=8", "no features"),
        ("data.holdout=30%", "its own split"),
        ("data.negatives=3", "graph model"),
        ("data.edges=graph/edges.csv", "data.nodes"),
        ("cluster={mode: allreduce, workers: 2}", "hybrid"),
        ("cluster={workers: 1, cache: {policy: lookahead}}", "lfu"),
        ("data.columns.label=none", "data.features.ignore"),
    ] {
        sandbox.run(&["train", "--data", "graph", "--dry-run"], &[setting]).failed(2, &[phrase]);
    }
    sandbox
        .run(&["train", "--data", "graph/edges.csv"], &["model.kind=sage"])
        .failed(2, &["not a graph"]);
    sandbox.run(&["train", "--data", "ogbn-products"], &["model.kind=mf"]).failed(2, &["sage"]);
}

#[test]
#[cfg_attr(not(python), ignore = "needs SPARSEMILL_TEST_PYTHON")]
fn the_products_job_downloads_its_zip_once_and_keeps_no_other_answer() {
    let mut sandbox = Sandbox::with_own_defaults();
    sandbox
        .run(&["data", "synth", "products", "--scale", "0.0002", "--out", "products"], &[])
        .succeeded();
    let mut zip = sandbox.command(std::env::var_os("SPARSEMILL_TEST_PYTHON").unwrap());
    sandbox
        .spawn(zip.args(["-m", "zipfile", "-c", "products.zip", "products"]))
        .finish()
        .succeeded();
    let (listener, zip) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        std::fs::read(sandbox.path("products.zip")).unwrap(),
    );
    sandbox
        .set_variable("SPARSEMILL_OGB_URL", format!("http://{}", listener.local_addr().unwrap()));
    let mirror = std::thread::spawn(move || {
        for (body, stream) in
            [&b"<html>Sign in</html>"[..], &zip].into_iter().zip(listener.incoming())
        {
            let mut stream = stream.unwrap();
            let request = Vec::from_iter(
                BufReader::new(&stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()),
            );
            assert!(request[0].starts_with("GET /products.zip "));
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len())
                .and_then(|()| stream.write_all(body))
                .unwrap();
        }
    });
    sandbox.run(&["data", "fetch", "ogbn-products"], &[]).failed(1, &["no zip with a graph"]);
    let job = ["train", "-c", &project_file("configs/ogbn-products.yaml"), "--out"];
    for run in ["first", "second"] {
        let said =
            sandbox.run(&[&job[..], &[run]].concat(), &["train.epochs=1"]).succeeded().stderr;
        assert_eq!(said.contains("Downloading"), run == "first");
    }
    mirror.join().unwrap();
    sandbox
        .run(&[&job[..], &["folder", "--data", "products"]].concat(), &["train.epochs=1"])
        .succeeded();
    assert_eq!(sandbox.weights_file("first"), sandbox.weights_file("folder"));
}

#[test]
fn jobs_on_a_gpu_follow_the_cpu() {
    let sandbox = with_graphs(Sandbox::with_gpu());
    for (graph, cluster) in [("graph", "cluster={servers: 2}"), ("plain", "cluster=null")] {
        let runs = ["cpu", "cuda"].map(|device| {
            let (run, device) = (
                format!("{graph}-{device}"),
                format!("train={{device: {device}, eps: 1e-3, epochs: 1}}"),
            );
            let factors = if graph == "plain" { "model.factors=4" } else { cluster };
            train(&sandbox, &run, graph, &[cluster, &device, factors]);
            run
        });
        sandbox.assert_runs_agree([&runs[0], &runs[1]], 1e-4);
        assert!(
            sandbox.take_gpu_traces().iter().any(|trace| number(&trace["kernel_launches"]) > 100.0)
        );
    }
}
