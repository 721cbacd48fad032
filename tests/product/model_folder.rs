//! The saved model, and `sparsemill eval`.

use std::fmt::Write;
use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::harness::{CLUSTER, Sandbox, number, python, values};

const KINDS: [&str; 4] = ["neumf", "gmf", "mlp", "mf"];

fn trained(settings: &[&str]) -> (Sandbox, Value) {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[12; 30], 150);
    let last = sandbox.train("run", "ratings.csv", settings).pop().unwrap();
    (sandbox, last)
}

fn edit_weights(sandbox: &Sandbox, edit: impl Fn(&str, &mut Vec<f32>)) {
    let mut tensors = sandbox.tensors("run");
    tensors.iter_mut().for_each(|(name, (_, values))| edit(name, values));
    let views = tensors.iter().map(|(name, (shape, values))| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    sandbox.write("run/model/model.safetensors", safetensors::serialize(views, None).unwrap());
}

#[test]
fn each_model_has_its_tensors_and_eval_repeats_its_figures() {
    let tower = "mlp.0.bias [32], mlp.0.weight [32, 64], mlp.1.bias [16], mlp.1.weight [16, 32], \
                 mlp.2.bias [8], mlp.2.weight [8, 16]";
    let layouts = [
        format!(
            "head.bias [1], head.weight [1, 16], item.weight [N, 40], {tower}, user.weight [30, 40]"
        ),
        "head.bias [1], head.weight [1, 8], item.weight [N, 8], user.weight [30, 8]".into(),
        format!(
            "head.bias [1], head.weight [1, 8], item.weight [N, 32], {tower}, user.weight [30, 32]"
        ),
        "head.bias [1], item.bias [N], item.weight [N, 8], user.bias [30], user.weight [30, 8]"
            .into(),
    ];
    for (kind, layout) in KINDS.into_iter().zip(layouts) {
        let (sandbox, last) =
            trained(&[CLUSTER[0], CLUSTER[1], &format!("model.kind={kind}"), "eval.k=20"]);
        let items = sandbox.json("run/model/items.json").as_array().unwrap().len();
        let found = sandbox
            .tensors("run")
            .into_iter()
            .map(|(name, (shape, _))| format!("{name} {shape:?}"));
        assert_eq!(Vec::from_iter(found).join(", "), layout.replace('N', &items.to_string()));
        for model in ["run", "run/model"] {
            let figures = sandbox.run(&["eval", model, "--json"], &[]).json();
            for field in ["hr", "ndcg", "k", "eval_negatives", "users"] {
                assert_eq!(number(&figures[field]), number(&last[field]), "{kind}: {field}");
            }
        }
    }
}

#[test]
#[cfg_attr(not(python), ignore = "SPARSEMILL_TEST_PYTHON is not set")]
fn numpy_gives_the_same_figures_from_the_documented_layout() {
    let sandbox = Sandbox::new();
    let mut files = [String::new(), String::new(), String::new()];
    for user in 0..200 {
        let item = |n: u32| (user * 7 + n * 13) % 101;
        (1..15).for_each(|n| writeln!(files[0], "{user}\t{}\t5\t0", item(n)).unwrap());
        writeln!(files[1], "{user}\t{}\t5\t0", item(0)).unwrap();
        // The last is the held-out item again, which must be skipped.
        let negatives: Vec<String> = (72..=101).map(|n| item(n).to_string()).collect();
        writeln!(files[2], "({user},{})\t{}", item(0), negatives.join("\t")).unwrap();
    }
    for (name, text) in ["train.rating", "test.rating", "test.negative"].into_iter().zip(files) {
        sandbox.write(&format!("split/x.{name}"), text);
    }
    sandbox.train("unsplit", "split/x.train.rating", &["train.epochs=1"]);
    assert_eq!(
        sandbox.run(&["eval", "unsplit", "--data", "split", "--json"], &[]).json()["eval_negatives"],
        30
    );
    for kind in KINDS {
        let ours = sandbox
            .train(kind, "split", &[&format!("model.kind={kind}"), "train.lr=0.01"])
            .pop()
            .unwrap();
        assert_eq!(ours["eval_negatives"], 30);
        let theirs = python(
            &sandbox,
            "tests/numpy_eval.py",
            &[&format!("{kind}/model"), "split/x.test.negative"],
        )
        .json();
        for field in ["hr", "ndcg"] {
            assert!(
                (number(&ours[field]) - number(&theirs[field])).abs() < 1e-9,
                "{kind}: {ours} {theirs}"
            );
        }
    }
}

#[test]
fn seen_items_include_the_held_out_ones() {
    let sandbox = Sandbox::new();
    sandbox.write("ratings.csv", "b,10,5,1\nb,9,5,2\nb,100,5,0\na,100,5,0\n");
    sandbox.train("run", "ratings.csv", &[]);
    assert_eq!(sandbox.json("run/model/users.json"), json!(["a", "b"]));
    assert_eq!(sandbox.json("run/model/items.json"), json!(["9", "10", "100"]));
    let bytes = fs::read(sandbox.path("run/model/seen.safetensors")).unwrap();
    let seen = SafeTensors::deserialize(&bytes).unwrap();
    let tensor = |name| seen.tensor(name).unwrap().data();
    assert_eq!(values(tensor("offsets"), i64::from_le_bytes), [0, 1, 4]);
    assert_eq!(values(tensor("items"), i32::from_le_bytes), [2, 0, 1, 2]);
    assert_eq!(values(tensor("item_counts"), i64::from_le_bytes), [1, 1, 2]);
}

#[test]
fn a_constant_or_nan_model_scores_nothing() {
    let (sandbox, _) = trained(&[]);
    for value in [0.5, f32::NAN] {
        edit_weights(&sandbox, |_, values| values.fill(value));
        let figures = sandbox.run(&["eval", "run", "--json"], &[]).json();
        assert_eq!((number(&figures["hr"]), number(&figures["ndcg"])), (0.0, 0.0));
    }
}

#[test]
fn rows_are_found_by_their_original_ids() {
    let (sandbox, last) = trained(&[]);
    edit_weights(&sandbox, |name, values| {
        values.rotate_left(if name == "item.weight" { 40 } else { 0 })
    });
    let mut items = sandbox.json("run/model/items.json");
    items.as_array_mut().unwrap().rotate_left(1);
    sandbox.write("run/model/items.json", items.to_string());
    assert_eq!(sandbox.run(&["eval", "run", "--json"], &[]).json()["ndcg"], last["ndcg"]);
    assert!(
        sandbox
            .run(&["eval", "run"], &["data.seed=1", "data.min_rating=1"])
            .succeeded()
            .stdout
            .contains("HR@10")
    );
    assert!(
        sandbox.run(&["eval", "run", "--data", "demo", "--json"], &[]).json()["unknown_users"]
            .as_u64()
            .unwrap()
            > 0
    );
}

#[test]
fn a_damaged_model_is_named() {
    let (sandbox, _) = trained(&[]);
    let description = sandbox.json("run/model/model.json");
    let changed = |pointer: &str, value: Value| {
        let mut description = description.clone();
        *description.pointer_mut(pointer).unwrap() = value;
        description.to_string().into_bytes()
    };
    let weights = sandbox.weights_file("run");
    for (file, contents, phrase) in [
        ("model.json", changed("/format_version", 99.into()), "newer sparsemill"),
        ("model.json", changed("/model/factors", 9.into()), "user.weight is F32 [30, 40]"),
        ("model.json", changed("/model/bias", false.into()), "no tensor"),
        ("model.json", b"{".into(), "model.json"),
        ("users.json", br#"["1", "1"]"#.into(), "listed twice"),
        ("model.safetensors", weights[..weights.len() - 1].into(), "model.safetensors"),
    ] {
        let path = format!("run/model/{file}");
        let original = fs::read(sandbox.path(&path)).unwrap();
        sandbox.write(&path, contents);
        sandbox.run(&["eval", "run"], &[]).failed(2, &[phrase]);
        sandbox.write(&path, original);
    }
    sandbox.run(&["eval", "absent"], &[]).failed(2, &["holds no model"]);
    sandbox.run(&["eval", "run"], &["model.factors=4"]).failed(2, &["does not apply"]);
}
