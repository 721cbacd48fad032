//! What cannot be read is refused, with its cause.

use sparsemill_core::settings::OnBadRow;

use super::*;

fn skipping() -> Sandbox {
    Sandbox::with(DataSettings { on_bad_row: OnBadRow::Skip, ..Default::default() })
}

#[test]
fn a_bad_row_is_reported_with_its_line_and_value_or_else_skipped() {
    let long_id = format!("{},3,4,5", "x".repeat(1025));
    for (row, problem) in [
        (&b"9,3,4"[..], "expected 4 fields, found 3 in \"9,3,4\""),
        (b"9,3,4,5,6", "expected 4 fields, found 5"),
        (b"9,3,good,5", "the rating \"good\" is not a finite number"),
        (b"9,3,1e999,5", "the rating \"1e999\""),
        (b"9,3,4,2020-01-01", "the time \"2020-01-01\""),
        (b"9,3,4,99999999999999999999", "the time \"99999999999999999999\""),
        (b"\xc3\xa9,caf\xe9,4,5", "the item id \"caf\u{fffd}\" is not in the encoding"),
        (b"\x1b[2J,3,4,5", "the user id \"\\u{1b}[2J\" holds a control character"),
        (b"\"9\"9,3,4", "text follows a closing quote"),
        (long_id.as_bytes(), "the user id \"xxx"),
    ] {
        let text = [b"1,2,3,4\n\n", row, b"\n1,5,3,6\n"].concat();
        assert_refused(Sandbox::new().read(&text), &format!("input.txt, line 3: {problem}"));
        let data = skipping().read(&text).unwrap();
        assert_eq!(listing(&data), ["1: 2 | 5"]);
        assert_eq!((data.items(), data.summary().rows_skipped), (2, 1));
    }
}

#[test]
fn a_bad_first_row_can_be_skipped() {
    assert_eq!(listing(&skipping().read("oops\n1,2,3,4\n1,5,3,6\n").unwrap()), ["1: 2 | 5"]);
}

#[test]
fn an_unusable_file_is_refused_even_when_rows_may_be_skipped() {
    let long_line = format!("1,2\n1,{}\n", "3".repeat(3 << 20));
    for (text, problem) in [
        (&b""[..], "is empty"),
        (b"\xef\xbb\xbf\n \r\n", "is empty"),
        (b"user,item\n", "a header and no rows"),
        (b"user,item,rating\n1,2,x\n", "only bad rows, the first at line 2"),
        (b"\xff\xfe\0\x001\0\0\0", "is UTF-32"),
        (b"PAR1\x15\0,\x04", "cannot be read as Parquet"),
        (b"\x89PNG\r\n\0\0\0\0", "binary"),
        (b"[\n{\"user\": 1, \"item\": 2},", "cut short or damaged"),
        (b"{\"user\": {\"0\": 1}, \"item\": {\"0\": 2}}", "orient=\"records\""),
        (b"[{'user': 1, 'item': 2}]", "Python dicts"),
        (b"\n<!DOCTYPE html>\n<p>Not found</p>", "is a web page"),
        (b"\"1,2\"\n\"1,3\"\n", "each whole row is in one cell"),
        (
            b"%%MatrixMarket matrix coordinate pattern general\n2 2 2\n1 2\n",
            "has 1 entries, but says 2",
        ),
        (
            b"%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n2 1 5\n",
            "symmetry=\"general\"",
        ),
        (b"1\n2\n", "has only one field"),
        (b"a,b;c\n", "could be split at"),
        (b"1,2,3,4,5\n", "has 5 columns and no names"),
        (b"movieId,title\n1,Up\n", "has no user column"),
        (b"user,item,movie\n1,2,3\n", "several item columns"),
        (b"3,4\nitem,user\n1,2\n", "rows of data above its header"),
        (b"user,item\n1,2\nitem,user\n3,4\n", "line 3: a second header has other columns"),
        (b"1,2\n1,\"3\n1,4\n", "line 2: a quote is opened and not closed"),
        (b"1,2\n1,\"3\n1,\"4\"\n", "line 2: a quote is opened and not closed"),
        (long_line.as_bytes(), "line 2: the row is longer than"),
        (&long_line.as_bytes()[4..], "line 1: the row is longer than"),
    ] {
        assert_refused(skipping().read(text), problem);
    }
}

#[test]
fn min_rating_needs_ratings_and_must_leave_a_row() {
    let sandbox =
        Sandbox::with(DataSettings { min_rating: MinRating::AtLeast(4.0), ..Default::default() });
    assert_refused(sandbox.read("1,2\n"), "has no rating column");
    assert_refused(sandbox.read("1,2,3\n1,3,3.9\n"), "all 2 are below data.min_rating");
    assert_refused(sandbox.loader.open(&sandbox.settings, &sandbox.log), "has no ratings");
}

#[test]
fn a_packed_file_that_is_cut_or_damaged_is_refused() {
    // Longer than the part that is read ahead to detect the layout.
    let text: String = (0..250_000).map(|row| format!("1,2,3,{row}\n")).collect();
    let (gz, zip) = (gzip(&text), zip(&[("u.data", &text)]));
    for cut in [5, gz.len() / 2, gz.len() - 4] {
        assert_refused(skipping().read(&gz[..cut]), "cut short or damaged");
    }
    assert_refused(skipping().read(&zip[..zip.len() / 2]), "cannot be read as a zip");
    let mut damaged = zip.clone();
    damaged[zip.len() / 2] ^= 0x10;
    assert!(skipping().read(damaged).unwrap_err().is_bad_input());
}

#[test]
fn a_path_must_lead_to_exactly_one_regular_file() {
    let sandbox = Sandbox::new();
    sandbox.write("none/notes.pdf", "1,2\n");
    sandbox.write("none/plan.pdf", "1,2\n");
    sandbox.write("two/a/u.data", "1,2\n");
    sandbox.write("two/b/ratings.csv", "1,2\n");
    sandbox.write("none.zip", zip(&[("a.pdf", "1,2\n"), ("b.pdf", "1,2\n")]));
    sandbox.write("piped/b.csv", "1,2\n");
    let made =
        std::process::Command::new("mkfifo").arg(sandbox.path("piped/a.csv")).status().unwrap();
    assert!(made.success());
    assert_refused(sandbox.open("missing"), "no such file or folder");
    assert_refused(sandbox.open("none"), "holds no table");
    assert_refused(sandbox.open("none.zip"), "holds no table");
    assert_refused(sandbox.open("two"), "several datasets (a/u.data, b/ratings.csv)");
    assert_refused(sandbox.open("piped"), "is not a regular file");
}

#[test]
fn an_archive_that_swells_is_refused() {
    let rows = format!("1,2,{}\n", " ".repeat(1000)).repeat(1000);
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packer.write_all(rows.as_bytes()).unwrap();
    let swelling = packer.finish().unwrap().repeat(10_000);
    assert_refused(skipping().read(swelling), "expands to more than 200 times");
    let swelling = zip(&[("a.csv", &"\n".repeat(100 << 20))]);
    assert_refused(skipping().read(swelling), "expands to more than 200 times");
}

#[test]
fn a_bad_line_of_json_is_reported_or_else_skipped() {
    for (row, problem) in [
        (r#"{"user": 1, "item": 3"#, "is not a JSON object"),
        (r#"{"user": 1, "item": [3]}"#, "the item id holds neither"),
        (r#"{"user": 1, "item": 3, "item": 4}"#, "is there twice"),
    ] {
        let text = format!("{{\"user\": 1, \"item\": 2}}\n\n{row}\n");
        assert_refused(Sandbox::new().read(&text), "line 3: ");
        assert_refused(Sandbox::new().read(&text), problem);
        assert_eq!(listing(&skipping().read(&text).unwrap()), ["1: 2"]);
    }
}

#[test]
fn what_would_mislead_is_warned_of() {
    for (text, warning) in [
        ("1,2,5\n1,3,1\n", "low ratings count as likes (1 row rated below 3 of 5)"),
        ("1,2,1\n1,3,0\n", "(1 row rated 0 or less)"),
        ("1,'a'\n1,b\"\n", "2 item ids, such as \"'a'\", have stray quotes"),
        ("1,1.23E+15\n1,3\n", "\"1.23E+15\" has the form that a spreadsheet gives"),
        ("17850.0,2\n17850.0,3\n", "7.0 is not 7"),
        ("nULL,2\nnULL,3\n", "the look of a missing value"),
        ("1,007\n1,7\n", "such as \"007\" and \"7\""),
        ("1,2,5,1.7E+09\n1,3,5,1.6E+09\n", "have been rounded by a spreadsheet"),
        ("1,2\n2,2\n", "no user can be evaluated"),
        ("1,2\n1,3\n2,2\n3,2\n", "covers only 1 user of 3 users"),
        ("user,item,shipped\n1,2,2024-01-01\n1,3,\n", "set data.columns.time to 3"),
    ] {
        let summary = Sandbox::new().read(text).unwrap().summary().clone();
        assert!(summary.warnings.len() == 1 && summary.warnings[0].contains(warning), "{summary}");
        assert_eq!(
            summary.notices().pop(),
            Some(sparsemill_core::Notice::warning(&summary.warnings[0]))
        );
    }
    let quiet = Sandbox::set("min_rating: 2, holdout: none").read("1,12\" disc,2\n2,3,1\n3,3,5\n");
    assert_eq!(quiet.unwrap().summary().warnings, [""; 0]);
}
