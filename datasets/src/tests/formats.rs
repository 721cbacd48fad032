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
        "1|10|4|300\r1|20|3|100\r\r2|10|5|50\r\x1a",
        " 1   10 4,5 300\n 1 \t20 3,5 100 \n 2 \"10\" 5,0  50\n",
        "user, item, time\n1, \"10\" , 300\n1 , 20, 100\n2, 10, 50\n",
        "sep=;\nOrders by user, item;;\nExported;2024-01-05;\n;;\nuser;item;time\n1;10;300\n1;20;100\n2;10;50\n",
        "Orders of May\t\t\t\n1\t10\t4\t300\n1\t20\t3\t100\n2\t10\t5\t50\n",
        "# made by hand\n1,10,4,300,\n1,20,3,100,\n2,10,5,50,\n",
        "user,item,time\n1,10,300\n\u{feff}user,item,time\n1,20,100\n2,10,50\n",
        "1,10,2024-03-01\n1,20,2024-02-01\n2,10,2024-01-01\n",
        "{\"user\":1,\"item\":\"10\",\"ts\":300,\"x\":[{}]}\r\n\n{\"ts\":100,\"item\":20,\"user\":\"\\u0031\"}\n{\"user\":2,\"item\":10,\"ts\":5e1}",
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
fn json_keeps_the_digits_of_an_id() {
    let text =
        "{\"user\":9007199254740993,\"item\":\"007\"}\n{\"user\":9007199254740992,\"item\":7}";
    let data = Sandbox::new().read(text).unwrap();
    assert_eq!(listing(&data), ["9007199254740992: 7", "9007199254740993: 007"]);
}

#[test]
fn spaces_around_an_id_count_only_inside_quotes() {
    let data = Sandbox::new().read("ann lee, tea\n\" ann lee\",tea\u{a0}\n").unwrap();
    assert_eq!(listing(&data), [" ann lee: tea", "ann lee: tea"]);
    assert!(data.summary().to_string().contains("2 unquoted ids trimmed of spaces"));
}

#[test]
fn every_encoding_gives_the_same_ids_however_late_it_shows() {
    let text =
        format!("user,item\r\n{}Zoë,€ café\r\n", format!("a,{}\r\n", "b".repeat(999)).repeat(2500));
    let (marked, expected) = (format!("\u{feff}{text}"), Sandbox::new().read(&text).unwrap());
    assert_eq!(listing(&expected)[0], "Zoë: € café");
    let legacy = encoding_rs::WINDOWS_1252.encode(&text).0.into_owned();
    for (bytes, encoding) in [
        (marked.clone().into_bytes(), "UTF-8"),
        (utf16(&marked, u16::to_le_bytes), "UTF-16LE"),
        (utf16(&marked, u16::to_be_bytes), "UTF-16BE"),
        (utf16(&text, u16::to_le_bytes), "UTF-16LE"),
        (utf16(&text, u16::to_be_bytes), "UTF-16BE"),
        (gzip(&legacy), "windows-1252"),
        (legacy, "windows-1252"),
    ] {
        let data = Sandbox::new().read(bytes).unwrap();
        assert_eq!(data.fingerprint(), expected.fingerprint(), "{encoding}");
        assert_eq!(data.summary().read_as.clone().unwrap().encoding.unwrap(), encoding);
    }
    // In Windows-1252, the last two letters of the first item are also one UTF-8 character.
    let by_chance = encoding_rs::WINDOWS_1252.encode("user,item\nZoë,„Fuß“\n").0.into_owned();
    assert_eq!(listing(&Sandbox::new().read(by_chance).unwrap()), ["Zoë: „Fuß“"]);
}

#[test]
fn settings_overrule_detection() {
    let read = |settings, text: &[u8]| listing(&Sandbox::set(settings).read(text).unwrap());
    assert_eq!(read("separator: semicolon", b"a,b;c\n"), ["a,b: c"]);
    assert_eq!(read("header: false", b"user,item\n"), ["user: item"]);
    assert_eq!(read("header: true, columns: {user: 2, item: 1}", b"x,y\na,b\n"), ["b: a"]);
    assert_eq!(read("encoding: windows-1251", b"\xff,1\n"), ["я: 1"]);
    assert_refused(Sandbox::set("encoding: klingon").read(CSV), "data.encoding");
}

#[test]
fn decimal_commas_are_read_unless_they_may_be_thousands() {
    let sandbox = Sandbox::set("min_rating: 3.5");
    let data = sandbox.read("1;a;3,5\n2;b;3,49\n3;c;1.234,5\n").unwrap();
    assert_eq!(listing(&data), ["1: a", "3: c"]);
    assert!(data.summary().to_string().contains("rating (decimal commas)"));
    assert_refused(sandbox.read("1;a;1,234\n"), "could be 1.234 or 1234");
}

#[test]
fn a_tab_wins_over_commas_and_spaces_in_ids() {
    let data = Sandbox::new().read("Doe, J, Jr\ttea\nRoe, R, Sr\tjam\n").unwrap();
    assert_eq!(listing(&data), ["Doe, J, Jr: tea", "Roe, R, Sr: jam"]);
    assert_eq!(listing(&Sandbox::new().read("ann lee\t10\n").unwrap()), ["ann lee: 10"]);
}

#[test]
fn the_summary_says_how_the_file_was_read() {
    let sandbox =
        Sandbox::with(DataSettings { min_rating: MinRating::AtLeast(3.5), ..Default::default() });
    sandbox.write("r.csv", "item;shop;user;stars\na;x;1;4\na;y;1;5\nb;x;1;3.5\nc;x;2;3.4\n");
    let summary = sandbox.open("r.csv").unwrap().summary().clone();
    let expected = format!(
        "{}: 1 user, 2 items, 2 interactions\n\
         Read r.csv as UTF-8 text separated by \";\", with a header: item, user, rating \"stars\"; \
         1 other column ignored: \"shop\"\n\
         With no time column, a random item is held out for 1 user; 1 repeated row merged; \
         1 row below data.min_rating",
        sandbox.path("r.csv").display()
    );
    assert_eq!(summary.to_string(), expected);
    let json = serde_json::to_value(summary).unwrap();
    assert_eq!([&json["users"], &json["items"], &json["interactions"]], [1, 2, 2]);
    assert_eq!(json["synthetic"], false);
}
