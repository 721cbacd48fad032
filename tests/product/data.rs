//! `sparsemill data`.

use crate::harness::Sandbox;

#[test]
fn inspect_counts_distinct_pairs_and_says_how_the_file_was_read() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "ratings.dat",
        "1::10::5::1\n1::10::4::2\n1::20::2::3\n007::20::5::4\n7::30::1::5\n",
    );
    let summary = sandbox
        .run(&["data", "inspect", "ratings.dat", "--json"], &["data.min_rating=none"])
        .json();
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
fn an_export_that_needs_settings_names_them_and_its_run_reads_back() {
    let sandbox = Sandbox::new();
    let row = |n: u32| format!("0{}.03.2024;k{};P{};0{};2,5\r\n", 1 + n % 9, n / 6, n % 17, n % 19);
    let rows: String = (0..120).map(row).collect();
    sandbox.write("orders.csv", format!("Orders\r\nDate;Email;SKU;Product ID;Stars\r\n{rows}"));
    let inspect = ["data", "inspect", "orders.csv", "--json"];
    let settings = ["data.columns.item=SKU", "data.time_format=dmy", "train.epochs=1"];
    sandbox.run(&inspect, &[]).failed(2, &["several item columns", "data.columns.item"]);
    sandbox.run(&inspect, &settings[..1]).failed(2, &["01.03.2024", "data.time_format"]);
    let summary = sandbox.run(&inspect, &settings[..2]).json();
    assert!(summary["users"] == 20 && summary["items"] == 17, "{summary}");
    assert_eq!(summary["read_as"]["time_format"], "day-month-year");
    assert!(summary["title_rows"] == 1 && summary["read_as"]["decimal_commas"] == true);

    sandbox.run(&["train", "--data", "orders.csv", "--out", "first"], &settings).succeeded();
    sandbox.run(&["train", "-c", "first/config.yaml", "--out", "second"], &[]).succeeded();
    assert!(sandbox.weights_file("first") == sandbox.weights_file("second"));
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
