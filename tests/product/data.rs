//! `sparsemill data`.

use crate::harness::Sandbox;

#[test]
fn inspect_counts_distinct_pairs_and_says_how_the_file_was_read() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "ratings.dat",
        "1::10::5::1\n1::10::4::2\n1::20::2::3\n007::20::5::4\n7::30::1::5\n",
    );
    let summary = sandbox.run(&["data", "inspect", "ratings.dat", "--json"], &[]).json();
    assert!(
        summary["users"] == 3 && summary["items"] == 3 && summary["interactions"] == 4,
        "{summary}"
    );
    assert_eq!(summary["read_as"]["separator"], "::");
    let liked =
        sandbox.run(&["data", "inspect", "ratings.dat", "--json"], &["data.min_rating=4"]).json();
    assert_eq!(liked["interactions"], 2);
    sandbox
        .run(&["data", "inspect", "demo"], &["train.lr=1"])
        .failed(2, &["train.lr does not apply"]);
}

#[test]
fn with_no_network_it_says_where_to_put_the_zip() {
    let sandbox = Sandbox::new();
    let cache = sandbox.path("cache").display().to_string();
    sandbox.run(&["train", "--data", "ml-25m"], &[]).failed(1, &[&cache, "ml-25m.zip"]);
    sandbox.run(&["data", "fetch", "ml-1m"], &[]).failed(1, &[&cache, "ml-1m.zip"]);
    sandbox.run(&["data", "fetch", "ml-2m"], &[]).failed(2, &["ml-25m"]);
}

#[test]
fn synth_overwrites_nothing_and_knows_its_shapes() {
    let sandbox = Sandbox::new();
    sandbox.write("mine.csv", "precious");
    sandbox.run(&["data", "synth", "ml-25m", "--out", "mine.csv"], &[]).failed(2, &["mine.csv"]);
    assert_eq!(std::fs::read_to_string(sandbox.path("mine.csv")).unwrap(), "precious");
    sandbox.run(&["data", "synth", "ml-2m", "--out", "new.csv"], &[]).failed(2, &["ml-25m"]);
}
