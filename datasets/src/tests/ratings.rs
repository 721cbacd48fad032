//! Low ratings, counts and weights.

use super::*;

/// One user's rows, with these values in the column `name`.
fn column(name: &str, values: &str) -> String {
    let rows = values.split(' ').enumerate().map(|(item, value)| format!("a,{item},{value}\n"));
    format!("user,item,{name}\n{}", String::from_iter(rows))
}

#[test]
fn auto_finds_the_scale_and_never_filters_counts() {
    for (name, values, lowest, dislikes) in [
        ("rating", "1 2 3 4 5 4", Some(3.0), 2),
        ("rating", "0.5 2.5 3 4", Some(3.0), 2),
        ("rating", "1 1 1 1 2 5 5", Some(3.0), 5),
        ("rating", "1 4 5 7 8", Some(5.0), 2),
        ("score", "20 49.5 50 85 90", Some(50.0), 2),
        ("stars", "1 1 1 1 1 2 2 3 5", Some(3.0), 7),
        ("rating", "0 1 1 0 0", Some(1.0), 3),
        ("rating", "-1 1 1", Some(1.0), 1),
        ("rating", "-7.5 -1 0.5 9", Some(0.0), 2),
        ("liked", "TRUE false yes No ?", Some(1.0), 2),
        ("like", "0 3 250", None, 0),
        ("rating", "1 1 1", None, 0),
        ("score", "0.2 0.9 0.4", None, 0),
        ("rating", "1 1 1 2", None, 0),
        ("rating", "1 1 1 1 1 2 2 3 5", None, 0),
        ("rating", "1 2 1 3 95 1 7 2 1", None, 0),
        ("rating", "60 70 80 300", None, 0),
        ("play_count", "1 4 5 5", None, 0),
    ] {
        let chosen = if name == "play_count" { "3" } else { "auto" };
        let sandbox = Sandbox::set(&format!("min_rating: auto, columns: {{rating: {chosen}}}"));
        let data = sandbox.read(column(name, values)).unwrap();
        let summary = data.summary();
        assert_eq!((summary.min_rating, summary.rows_filtered), (lowest, dislikes), "{values}");
        assert_eq!(summary.interactions + summary.dislikes, values.split(' ').count() as u64);
        assert_says(&data, if lowest.is_some() { "are dislikes" } else { "none is too low" });
    }
    let auto = Sandbox::set("min_rating: auto");
    let json = "{\"user\":1,\"item\":2,\"liked\":true}\n{\"user\":1,\"item\":3,\"liked\":false}\n";
    assert_eq!(auto.read(json).unwrap().summary().dislikes, 1);
    assert_eq!(auto.read("1,2\n").unwrap().summary().rating_rule, None);
    assert_refused(auto.read(column("rating", "1 2 2")), "all 3 are below data.min_rating");
}

#[test]
fn counts_get_the_advice_to_use_them_as_weights() {
    let text = column("rating", "1 2 1 3 95 1 7 2 1");
    for settings in ["min_rating: auto", "min_rating: none"] {
        let warnings = Sandbox::set(settings).read(&text).unwrap().summary().warnings.clone();
        assert!(warnings.len() == 1 && warnings[0].contains("data.columns.weight to rating"));
    }
    let weighted = Sandbox::set("min_rating: auto, columns: {weight: rating}").read(&text).unwrap();
    assert_eq!((weighted.summary().interactions, weighted.summary().warnings.len()), (9, 0));
}

#[test]
fn the_latest_rating_decides_and_only_positives_are_numbered() {
    let text = "1,10,5,1\n1,9,5,2\n1,10,1,3\n1,8,1,1\n1,8,4,4\n1,x,2,5\n2,10,5,1\n2,9,5,7\n2,9,1,7\n\
                z,9,1,1\n";
    for lowest in ["auto", "4"] {
        let sandbox = Sandbox::set(&format!("min_rating: {lowest}, holdout: none"));
        sandbox.write("r.csv", text);
        let data = sandbox.open("r.csv").unwrap();
        assert_eq!(splits(&data), ["1: 9 8///10", "2: 10///9"]);
        assert_eq!([0, 1, 2].map(|item| data.item_id(item)), ["8", "9", "10"]);
        assert_eq!(
            data.unlisted_dislikes(),
            [("1", "x"), ("z", "9")].map(|(u, i)| (u.into(), i.into()))
        );
        assert_says(&data, "5 rows below data.min_rating; 2 pairs liked and then rated low");
        let positives = Sandbox::set("holdout: none").read("1,9\n1,8\n2,10\n").unwrap();
        assert_eq!(data.fingerprint(), positives.fingerprint());
        assert_refused(sandbox.read("1,2,5,1\n1,2,1,2\n"), "each pair's latest rating is below");
    }
}

#[test]
fn weights_add_up_and_a_row_of_weight_0_is_no_positive() {
    let text = "user,item,time,n\na,2,1,1.5\na,1,2,2\na,2,3,3\na,3,4,0\na,4,5,7\nb,1,1,0\n";
    let sandbox = Sandbox::set("columns: {weight: n}");
    sandbox.write("r.csv", text);
    let data = sandbox.open("r.csv").unwrap();
    assert_eq!(
        (splits(&data), data.weights_of(0)),
        (vec!["a: 2 1//4/".into()], Some(&[4.5, 2.0][..]))
    );
    assert_says(&data, "2 rows of weight 0 left out");
    assert_ne!(data.fingerprint(), sandbox.read(text.replace("1.5", "2")).unwrap().fingerprint());
    assert_eq!(Sandbox::new().read(text).unwrap().weights_of(0), None);
    for weight in ["-1", "NaN", "1e39", "", "\"1,234\""] {
        assert_refused(sandbox.read(text.replace("1.5", weight)), "line 2: the weight");
    }
    assert_refused(sandbox.read("user,item,n\na,1,0\n"), "every weight is 0");
}

#[test]
fn ratings_that_are_weights_are_still_ratings() {
    let sandbox = Sandbox::set("columns: {weight: 3}, min_rating: auto, holdout: none");
    let data = sandbox.read("1,2,1,1\n1,3,5,2\n1,4,1,3\n1,2,4,4\n").unwrap();
    assert_eq!(
        (splits(&data), data.weights_of(0)),
        (vec!["1: 3 2///".into()], Some(&[5.0, 4.0][..]))
    );
}
