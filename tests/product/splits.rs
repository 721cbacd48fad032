//! Lists, test files and dislikes, through the command line.

use crate::harness::Sandbox;

#[test]
fn lists_with_a_test_file_are_inspected_and_trained_on_by_a_cluster() {
    let sandbox = Sandbox::new();
    sandbox.write("train.txt", "a 1 2 3\nb 2 3 4 5\nc 5 1\n");
    sandbox.write("test.txt", "a 4 5 3\nc 2\n");
    sandbox.run(&["data", "inspect", "train.txt"], &[]).failed(2, &["data.layout: lists"]);
    let data = ["data.layout=lists", "data.test=test.txt"];
    let summary = sandbox.run(&["data", "inspect", "train.txt", "--json"], &data).json();
    let counts = ["interactions", "test_items", "evaluated_users", "held_out_in_training"];
    assert_eq!(counts.map(|count| summary[count].as_u64()), [12, 4, 2, 1].map(Some));
    let job = ["model.kind=mf", "train.epochs=1", "cluster.workers=2"];
    sandbox.train("run", "train.txt", &[&data[..], &job].concat());
    assert!(sandbox.run(&["eval", "run", "--json"], &[]).json()["ndcg"].is_f64());
}

#[test]
fn a_date_and_the_scale_of_the_ratings_decide_the_split() {
    let sandbox = Sandbox::new();
    let rows = "a,1,9,2024-01-01\na,2,4,2024-02-01\na,3,7,2024-06-02\nb,2,8,2024-03-01\n";
    sandbox.write("ratings.csv", format!("user,item,rating,date\n{rows}"));
    let data = ["data.holdout.after=2024-06-01", "data.min_rating=auto"];
    let summary = sandbox.run(&["data", "inspect", "ratings.csv", "--json"], &data).json();
    let counts = ["min_rating", "interactions", "dislikes", "test_items"];
    assert_eq!(counts.map(|count| summary[count].as_f64()), [5.0, 3.0, 1.0, 1.0].map(Some));
}
