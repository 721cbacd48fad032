//! Test and validation rows from a file, a share or a date, and what gives the order.

use super::*;

const SOURCE: &str = "user,item,date\na,1,2024-01-05\na,2,2024-01-01\na,3,2024-06-01\nb,1,2024-02-01\n\
                      b,4,2024-07-01\nb,1,2024-08-01\nc,2,2024-09-01\n";

fn with_files(settings: &str, test: &str, validation: Option<&str>) -> Sandbox {
    let mut sandbox = Sandbox::set(settings);
    sandbox.write("test.csv", test);
    sandbox.settings.holdout = Holdout::File(sandbox.path("test.csv"));
    if let Some(rows) = validation {
        sandbox.write("valid.csv", rows);
        sandbox.settings.validation = Holdout::File(sandbox.path("valid.csv"));
    }
    sandbox.write("r.csv", SOURCE);
    sandbox
}

#[test]
fn pairs_of_a_test_or_validation_file_are_never_trained_on() {
    let test = "item;user;date\n5;a;2025-02-01\n3;a;2025-01-01\n5;a;2025-03-01\n1;d;2025-01-01\n";
    let sandbox = with_files("seed: 0", test, Some("b,4\na,5\n"));
    let data = sandbox.open("r.csv").unwrap();
    assert_eq!(splits(&data), ["a: 2 1//3 5/", "b: 1/4//", "c: 2///", "d: //1/"]);
    assert_eq!((data.summary().interactions, data.summary().held_out_in_training), (8, 2));
    assert_says(&data, "The test is 3 items of 2 users, from test.csv; 1 tested user with nothing");
    assert_eq!(data.source_files().len(), 3);
    sandbox.write("test.csv", "c,9\n");
    assert_eq!(splits(&sandbox.open("r.csv").unwrap())[2], "c: 2//9/");
}

#[test]
fn a_test_file_may_lack_the_weights_and_shares_the_order_of_dates() {
    let test = "user,item,date\na,8,01/03/2024\na,9,02/02/2024\n";
    let sandbox = with_files("columns: {weight: n}, validation: last", test, None);
    sandbox.write("r.csv", "user,item,date,n\na,1,31/01/2024,2\na,2,01/01/2024,3\n");
    let data = sandbox.open("r.csv").unwrap();
    assert_eq!(splits(&data), ["a: 2/1/9 8/"]);
    assert_eq!(data.positive_weights(0), Some(&[3.0, 2.0, 1.0, 1.0][..]));
}

#[test]
fn a_test_file_that_leaves_a_side_empty_is_refused() {
    for (test, problem) in [
        ("", "test.csv: is empty"),
        ("user,item\n", "test.csv: has a header and no rows"),
        (SOURCE, "has no pair to train on"),
        ("user,item,stars\na,9,1\n", "test.csv: has no row left: all 1 are below"),
    ] {
        assert_refused(with_files("min_rating: auto", test, None).open("r.csv"), problem);
    }
    let sandbox = with_files("validation: lats", "a,9\n", None);
    assert_refused(sandbox.open("r.csv"), "data.validation is none, last, a share or a table");
    let strangers = with_files("seed: 0", "x,1\ny,1\n", None).open("r.csv").unwrap();
    assert_says(&strangers, "have nothing to train on");
}

#[test]
fn a_date_holds_out_the_pairs_that_first_occur_from_then_on() {
    let after = |time: &str| Sandbox::set(&format!("holdout: {{after: {time}}}, validation: last"));
    for time in ["2024-06-01", "2024-05-31T23:00:00-01:00", "1717200000"] {
        let data = after(time).read(SOURCE).unwrap();
        assert_eq!(splits(&data), ["a: 2/1/3/", "b: 1//4/", "c: //2/"]);
    }
    assert_eq!(splits(&after("20").read("1,2,5,10\n1,3,5,20\n").unwrap()), ["1: 2//3/"]);
    for (time, text, problem) in [
        ("2023-01-01", SOURCE, "no row before 2023-01-01"),
        ("2025-01-01", SOURCE, "no new pair from 2025-01-01 on"),
        ("2024-13-45", SOURCE, "cannot be split at 2024-13-45"),
        ("2024-06-01", "1,2\n1,3\n", "has no time column"),
        ("2024-06-01", "1,2,5,10\n1,3,5,20\n", "plain numbers"),
    ] {
        assert_refused(after(time).read(text), problem);
    }
}

#[test]
fn a_share_is_the_latest_items_and_is_the_same_on_average_for_short_histories() {
    const USERS: u32 = 4000;
    let settings = Sandbox::set("holdout: 10%, validation: 20%").settings;
    for length in [1, 2, 3, 7, 10] {
        let pairs = (0..USERS).flat_map(|user| (0..length).map(move |item| (user, item)));
        let data = Dataset::from_pairs_with(&Vec::from_iter(pairs), &settings);
        for user in 0..USERS {
            assert!(data.positives_of(user).is_sorted() && !data.history_of(user).is_empty());
        }
        let share = |items: u64| items as f64 / f64::from(USERS * length);
        let [test, validation] = if length == 1 { [0.0; 2] } else { [0.1, 0.2] };
        assert!((share(data.summary().test_items) - test).abs() < 0.01, "{length}");
        // Of two items, one that is tested leaves none for validation.
        let validation = if length == 2 { validation * 0.8 } else { validation };
        assert!((share(data.summary().validation_items) - validation).abs() < 0.01, "{length}");
    }
}

#[test]
fn with_no_order_a_share_is_random_whatever_the_ids() {
    let text: String = (0..4000).map(|at| format!("{},{}\n", at / 10, at % 10)).collect();
    let data = Sandbox::set("holdout: 30%").read(text).unwrap();
    assert!(!data.has_order() && data.item_counts().iter().all(|count| (245..315).contains(count)));
    assert_says(&data, "The test is 1,200 items of 400 users, a random 30% of each history");
}

#[test]
fn the_order_is_that_of_the_times_or_of_the_rows() {
    let read =
        |order: &str, text| Sandbox::set(&format!("holdout: none, order: {order}")).read(text);
    assert_eq!(splits(&read("time", SOURCE).unwrap())[0], "a: 2 1 3///");
    assert_eq!(splits(&read("rows", SOURCE).unwrap())[0], "a: 1 2 3///");
    let pairs = "a,3\nb,1\na,1\na,2\n";
    assert_eq!(splits(&read("rows", pairs).unwrap())[0], "a: 3 1 2///");
    assert_refused(read("time", pairs), "has no time column");
    for (order, text, expected) in [
        ("rows", pairs, true),
        ("auto", pairs, false),
        ("none", SOURCE, false),
        ("auto", "1,2,5,9\n1,3,5,9\n", false),
    ] {
        assert_eq!(read(order, text).unwrap().has_order(), expected);
    }
}
