//! What cannot be read is refused, with its cause.

use sparsemill_core::random::Stream;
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
        (b"9,3,NaN,5", "the rating \"NaN\" is not a finite number"),
        (b"9,3,1e999,5", "the rating \"1e999\""),
        (b"9,3,4,2020-01-01", "the time \"2020-01-01\""),
        (b"9,3,4,99999999999999999999", "the time \"99999999999999999999\""),
        (b"9,,4,5", "the item id \"\" is empty"),
        (b"9,caf\xe9,4,5", "the item id \"caf\u{fffd}\" is not UTF-8"),
        (b"\x1b[2J,3,4,5", "the user id \"\\u{1b}[2J\" holds a control character"),
        (b"\"9\"9,3,4,5", "text follows a closing quote"),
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
        (b"\xff\xfe1\0,\x002\0", "is UTF-16"),
        (b"PAR1\0\x15,\x04", "binary"),
        (b"1,2\r1,3\r", "lone carriage return"),
        (b"1 2 3\n", "has no tab, comma"),
        (b"a,b;c\n", "could be split at"),
        (b"1,2,3,4,5\n", "has 5 columns and no names"),
        (b"who,what\n1,2\n", "has no user column"),
        (b"movieId,title\n1,Up\n", "has no user column"),
        (b"user,item,movie\n1,2,3\n", "several item columns"),
        (b"Orders\nitem,user\n1,2\n", "rows above its header"),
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
    let sandbox = Sandbox::with(DataSettings { min_rating: Some(4.0), ..Default::default() });
    assert_refused(sandbox.read("1,2\n"), "has no rating column");
    assert_refused(sandbox.read("1,2,3\n1,3,3.9\n"), "all 2 are below data.min_rating");
    assert_refused(sandbox.library.open(&sandbox.settings, &sandbox.log), "has no ratings");
}

#[test]
fn a_packed_file_that_is_cut_or_damaged_is_refused() {
    // Longer than the part that is read ahead to detect the layout.
    let text = "1,2,3,4\n".repeat(300_000);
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
    sandbox.write("none/notes.txt", "1,2\n");
    sandbox.write("two/a/u.data", "1,2\n");
    sandbox.write("two/b/ratings.csv", "1,2\n");
    sandbox.write("none.zip", zip(&[("a.txt", "1,2\n"), ("b.txt", "1,2\n")]));
    let made = std::process::Command::new("mkfifo").arg(sandbox.path("pipe")).status().unwrap();
    assert!(made.success());
    assert_refused(sandbox.open("missing"), "no such file or folder");
    assert_refused(sandbox.open("none"), "holds no ratings.csv");
    assert_refused(sandbox.open("none.zip"), "holds no ratings.csv");
    assert_refused(sandbox.open("two"), "several datasets (a/u.data, b/ratings.csv)");
    assert_refused(sandbox.open("pipe"), "is not a regular file");
}

#[test]
fn random_text_gives_sound_data_or_a_printable_error() {
    const PIECES: [&str; 14] =
        ["1", "07", "a", ",", ",", "\t", "::", ":", ";", "\"", "\n", "\r\n", "\r", "user,item\n"];
    let (sandbox, mut accepted) = (skipping(), 0);
    for seed in 0..2_000 {
        let stream = Stream::new(seed, "noise");
        let piece = |at| PIECES[stream.below(at, PIECES.len() as u32) as usize];
        let text: String = (0..seed % 24).map(piece).collect();
        match sandbox.read(&text) {
            Ok(data) => {
                assert!(!data.train_items().is_empty(), "{text:?}");
                assert!((0..data.items()).all(|item| !data.item_id(item).is_empty()), "{text:?}");
                accepted += 1;
            }
            Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        }
    }
    assert!(accepted > 20, "{accepted}");
}
