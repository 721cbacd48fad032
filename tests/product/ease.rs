//! `ease`, from training to recommendations.

use crate::harness::{Sandbox, number};
use crate::pooled::{assert_knows_the_groups, shop};

const EASE: &str = "model.kind=ease";

/// With two items, EASE's weight from one to the other is their common users over the first's
/// users plus the penalty.
#[test]
fn scores_are_those_of_the_closed_form() {
    let sandbox = Sandbox::new();
    sandbox.write("pairs.csv", "user,item\n1,a\n1,b\n2,a\n2,b\n3,a\n4,a\n5,a\n6,b\n");
    sandbox.train("run", "pairs.csv", &[EASE, "model.l2=3", "data.holdout=none"]);
    for (history, expected) in [("a", 2.0 / 8.0), ("b", 2.0 / 6.0)] {
        let answer = sandbox.run(&["recommend", "run", "--history", history], &[]).json();
        assert!((number(&answer["items"][0]["score"]) - expected).abs() < 1e-5, "{answer}");
    }
}

#[test]
fn a_low_rank_learns_the_groups_and_resumes_to_the_same_bits() {
    let (sandbox, job) = (shop(false), [EASE, "model.factors=12", "data.holdout=last"]);
    let epochs = sandbox.train("whole", "shop.csv", &job);
    assert_knows_the_groups("ease", &epochs[3]);
    assert!(epochs.windows(2).all(|pair| number(&pair[1]["loss"]) < number(&pair[0]["loss"])));
    assert_eq!(sandbox.run(&["eval", "whole", "--json"], &[]).json()["ndcg"], epochs[3]["ndcg"]);
    sandbox.train("parts", "shop.csv", &[&job[..], &["train={epochs: 2, threads: 3}"]].concat());
    sandbox.run(&["train", "--resume", "--out", "parts"], &["train.epochs=4"]).succeeded();
    assert!(sandbox.weights_file("whole") == sandbox.weights_file("parts"));
    sandbox.train("next", "shop.csv", &["train.init_from=whole"]);
    assert_eq!(sandbox.tensors("next")["item.weight"].0, [200, 12]);
}

#[test]
fn what_a_solver_cannot_do_is_refused() {
    let sandbox = shop(false);
    for (setting, phrase) in [
        ("train.lr=0.1", "no gradient steps"),
        ("cluster.workers=2", "solved in one process"),
        ("debug.print=[loss]", "some of item.weight"),
        ("train.device=cuda", "cpu or auto"),
    ] {
        sandbox.run(&["train", "--data", "shop.csv"], &[EASE, setting]).failed(2, &[phrase]);
    }
}

#[test]
fn it_prints_its_rows_at_each_epoch_and_names_no_batch() {
    let job = [EASE, "model.factors=4", "data.holdout=none", "debug.print=[item.weight]"];
    let said = shop(false).run(&["train", "--data=shop.csv", "--out=run"], &job).succeeded();
    assert_eq!((said.stdout.clone() + &said.stderr).matches("item.weight mean").count(), 4);
    assert!(!said.stderr.contains("batch size"), "{said:#?}");
}
