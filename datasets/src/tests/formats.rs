//! Every form of the same table gives the same dataset.

use super::*;

const CSV: &str = "userId,movieId,rating,timestamp\n1,10,4.0,300\n1,20,3.5,100\n2,10,5,50\n";
const EXPECTED: [&str; 2] = ["1: 20 | 10", "2: 10"];

#[test]
fn separators_headers_line_ends_and_quotes_make_no_difference() {
    for text in [
        CSV,
        "1\t10\t4\t300\n1\t20\t3\t100\n2\t10\t5\t50\n",
        "1::10::4::300\n1::20::3::100\n2::10::5::50",
        "1;10;4;300\r\n\r\n;;;\r\n1;20;3;100\r\n  \r\n2;10;5;50\r\n",
        "\u{feff}Time,Item ID,user_id\n300.0,10,1\n-100,20,1\n 50 ,10,2\n",
        "\n\"user\",\"item\",\"time\"\n\"1\",\"10\",\"300\"\n1,\"20\",100\n2,10,50\n",
        "user,note,item,ts\n1,\"a, \"\"b\"\"\r\n\r\nc\",10,300\n1,,20,100\n2,12\" disc,10,50\n",
        "user;item;price;time\n1;10;1,5;300\n1;20;2,5;100\n2;10;1,5;50\n",
    ] {
        assert_eq!(listing(&Sandbox::new().read(text).unwrap()), EXPECTED, "{text:?}");
    }
}

#[test]
fn packed_files_and_folders_are_found_and_read() {
    let sandbox = Sandbox::new();
    let movielens = [("ml/movies.csv", "x"), ("ml/ratings.csv", CSV), ("mac/._ratings.csv", "x")];
    sandbox.write("archive.zip", zip(&movielens));
    sandbox.write("single.zip", zip(&[("orders.txt", CSV)]));
    sandbox.write("members.gz", [gzip(&CSV[..40]), gzip(&CSV[40..])].concat());
    sandbox.write("flat/ratings.dat.gz", gzip(CSV));
    sandbox.write("nested/ml-100k/u.data", CSV);
    sandbox.write("nested/ml-100k/u.item", "x");
    for name in ["archive.zip", "single.zip", "members.gz", "flat", "nested"] {
        assert_eq!(listing(&sandbox.open(name).unwrap()), EXPECTED, "{name}");
    }
}

#[test]
fn ids_are_kept_exactly_and_sorted_by_value_only_when_all_are_digits() {
    let text = "10,b\n7,10\n007,\"a,\"\"é\"\n9007199254740993,9\n9007199254740992,9\n0,9\n";
    assert_eq!(
        listing(&Sandbox::new().read(text).unwrap()),
        ["0: 9", "007: a,\"é", "7: 10", "10: b", "9007199254740992: 9", "9007199254740993: 9"]
    );
    let data = Sandbox::new().read(text).unwrap();
    assert_eq!([0, 1, 2, 3].map(|item| data.item_id(item)), ["10", "9", "a,\"é", "b"]);
}

#[test]
fn a_tab_wins_over_commas_in_ids() {
    let data = Sandbox::new().read("Doe, J, Jr\ttea\nRoe, R, Sr\tjam\n").unwrap();
    assert_eq!(listing(&data), ["Doe, J, Jr: tea", "Roe, R, Sr: jam"]);
}

#[test]
fn the_summary_says_how_the_file_was_read() {
    let sandbox = Sandbox::with(DataSettings { min_rating: Some(3.5), ..Default::default() });
    sandbox.write("r.csv", "item;shop;user;stars\na;x;1;4\na;y;1;5\nb;x;1;3.5\nc;x;2;3.4\n");
    let summary = sandbox.open("r.csv").unwrap().summary().clone();
    let expected = format!(
        "{}: 1 user, 2 items, 2 interactions\n\
         Read r.csv as item, ignored, user, rating, separated by \";\", with a header\n\
         With no time column, a random item is held out for 1 user; 1 repeated row merged; \
         1 row below data.min_rating",
        sandbox.path("r.csv").display()
    );
    assert_eq!(summary.to_string(), expected);
    let json = serde_json::to_value(summary).unwrap();
    assert_eq!([&json["users"], &json["items"], &json["interactions"]], [1, 2, 2]);
    assert_eq!(json["synthetic"], false);
}
