//! A random table in a random dialect reads back as what was written.

use std::collections::BTreeSet;

use encoding_rs::{Encoding, SHIFT_JIS, UTF_8, UTF_16LE, WINDOWS_1251, WINDOWS_1252};
use sparsemill_core::random::Stream;

use super::fuzz::{cases, pick};
use super::*;

const WORDS: [(&[&str], &Encoding); 5] = [
    (&["Café crème", "Thé vert", "Pâté", "Größe", "£5 card"], WINDOWS_1252),
    (&["Чай зелёный", "Кофе", "Молоко", "Хлеб", "Сыр"], WINDOWS_1251),
    (&["緑茶", "コーヒー", "牛乳パン", "ソース表", "チーズ"], SHIFT_JIS),
    (&["a,b", "12\" disc", "x;y|z", "p::q", "Zoë 緑"], UTF_8),
    (&["7", "007", "9007199254740993", "1234567", "12345678"], UTF_16LE),
];
const NOTES: [&str; 6] = ["", "fine", "one, two", "say \"hi\"", "two\nlines", "a\r\n\r\nb; c"];

/// A user, an item, a rating, a time and a note.
type Row = [String; 5];

fn table(stream: Stream, items: &[&str], rows: u64) -> Vec<Row> {
    let prefix = pick(&["", "u", "ann lee "], stream, 0);
    let row = |at: u64| {
        let draws = stream.fork(at);
        let user = format!("{prefix}{}", draws.below(0, 2 + rows as u32 / 3));
        let item = if at < 5 { items[at as usize] } else { pick(items, draws, 1) };
        let (rating, note) = (*pick(&["3", "4.5", "5", ""], draws, 2), *pick(&NOTES, draws, 3));
        [user, item.into(), rating.into(), (1_700_000_000 + 60 * at).to_string(), note.into()]
    };
    (0..rows).map(row).collect()
}

/// Returns the text and its number of lines.
fn written(rows: &[Row], stream: Stream) -> (String, u64) {
    let separator = *pick(&[",", ";", "\t", "|", "::", " "], stream, 0);
    let end = *pick(&["\n", "\r\n", "\r"], stream, 1);
    let (quotes_all, escape) =
        (stream.below(2, 3) == 0, *pick(&["\"\"", "\"\"", "\\\""], stream, 3));
    let cell = |text: &String| {
        let is_plain = !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || c == '.');
        if is_plain && !quotes_all {
            text.clone()
        } else {
            format!("\"{}\"", text.replace('"', escape))
        }
    };
    let first = stream.below(4, 5) as usize;
    let line = |row: &Row| {
        Vec::from_iter((0..5).map(|at| cell(&row[(first + at) % 5]))).join(separator) + end
    };
    let header = line(&["user", "item", "rating", "time", "note"].map(String::from));
    let mut text = pick(&["", "# Exported today\n"], stream, 5).replace('\n', end) + &header;
    for (at, row) in (6..).zip(rows) {
        text += &line(row);
        text += match stream.below(at, 30) {
            0 => end,
            1 => &header,
            _ => "",
        };
    }
    let lines = text.replace("\r\n", "\n").matches(['\r', '\n']).count() as u64;
    (text, lines)
}

fn stored(text: &str, encoding: &'static Encoding, stream: Stream) -> Vec<u8> {
    let bytes = match encoding == UTF_16LE {
        true => utf16(&format!("\u{feff}{text}"), u16::to_le_bytes),
        false => encoding.encode(text).0.into_owned(),
    };
    match stream.below(0, 6) {
        0 => gzip(bytes),
        1 => zstd(bytes),
        2 => bzip2(bytes),
        3 => gzip(tar("export/a.csv", &bytes)),
        _ => bytes,
    }
}

/// Each pair with the time of its first row, from which the whole dataset follows.
fn assert_holds(data: &Dataset, rows: &[Row], context: &str) {
    let (mut seen, mut expected) = (BTreeSet::new(), Vec::new());
    expected.extend(rows.iter().map(|row| (&*row[0], &*row[1])).filter(|&pair| seen.insert(pair)));
    expected.sort_by_key(|&(user, _)| user);
    let pairs = |user| {
        data.positives_of(user).iter().map(move |&item| (data.user_id(user), data.item_id(item)))
    };
    let mut found = Vec::from_iter((0..data.users()).flat_map(pairs));
    found.sort_by_key(|&(user, _)| user);
    assert!(found == expected && data.summary().rows_read == rows.len() as u64, "{context}");
    assert_accounted(data);
}

fn lines_accounted_for(data: &Dataset) -> u64 {
    let it = data.summary();
    1 + it.rows_read + it.title_rows + it.rows_empty + it.headers_repeated + it.lines_continued
}

#[test]
fn a_random_table_in_a_random_dialect_reads_back() {
    let sandbox = Sandbox::new();
    for seed in 0..cases() / 10 {
        let stream = Stream::new(seed, "dialects");
        let (items, encoding) = *pick(&WORDS, stream, 0);
        let rows = table(stream.fork(1), items, 5 + u64::from(stream.below(1, 60)));
        let (text, lines) = written(&rows, stream.fork(2));
        let context = format!("seed {seed}: {text:?}");
        let data = sandbox.read(stored(&text, encoding, stream.fork(3))).expect(&context);
        assert_holds(&data, &rows, &context);
        assert_eq!(lines_accounted_for(&data), lines, "{context}");
    }
}

#[test]
fn quoted_cells_and_line_numbers_hold_across_the_blocks_of_a_large_file() {
    for seed in 0..3 {
        let (stream, (items, _)) = (Stream::new(seed, "blocks"), WORDS[3 + seed as usize % 2]);
        let rows = table(stream.fork(1), items, 90_000);
        let (text, lines) = written(&rows, stream.fork(2));
        let data = Sandbox::new().read(&text).unwrap();
        assert_holds(&data, &rows, &format!("seed {seed}"));
        assert_eq!(lines_accounted_for(&data), lines);
        assert_refused(
            Sandbox::new().read(text + "cut"),
            &format!("line {}: expected 5", lines + 1),
        );
    }
}

#[test]
fn the_fast_path_for_numbers_gives_what_the_general_one_does() {
    let stream = Stream::new(0, "numbers");
    let row = |at: u64| {
        let (draws, unit) = (stream.fork(at), *pick(&[1, 1, 1, 1000], stream, at));
        let id = |at| {
            format!(
                "{}{}",
                pick(&["", "", "", "0"], draws, at),
                draws.bits(at + 1) % 10u64.pow(1 + draws.below(at + 2, 9))
            )
        };
        let rating = pick(&["1", "2.5", "4", "5.0", "4.25", ""], draws, 6);
        [
            id(0),
            id(3),
            rating.to_string(),
            (unit * (1_000_000_000 + draws.bits(7) % 999)).to_string(),
        ]
    };
    let rows = Vec::from_iter((0..20_000).map(row));
    let read = |end: &str| {
        let text = String::from_iter(rows.iter().map(|row| row.join(",") + end));
        Sandbox::set("min_rating: auto, holdout: 30%")
            .read(format!("user,item,rating,time{}{text}", end.replace('1', "label")))
            .unwrap()
    };
    let [fast, crlf, general] = ["\n", "\r\n", ",1\n"].map(read);
    assert!(splits(&fast) == splits(&general) && splits(&crlf) == splits(&general));
    assert_eq!(fast.summary().rows_filtered, general.summary().rows_filtered);
}

#[test]
fn a_stray_quote_never_swallows_lines() {
    let rows =
        "u1,i1,\"Night Ferry\nu1,i2,Tide\nu2,i1,Moon 12\"\nu2,i3,\"Weird\" Al\nu3,i3,\"Open\n";
    let text = format!("user,item,title\n{rows}");
    for separator in ["\t", "|", "::"] {
        let data = Sandbox::new().read(text.replace(',', separator)).unwrap();
        assert_eq!((data.summary().interactions, data.summary().rows_with_stray_quotes), (5, 3));
    }
    assert_refused(
        Sandbox::set("on_bad_row: skip").read(&text),
        "line 2: a quoted cell runs over lines",
    );
    assert_eq!(Sandbox::set("quoting: none").read(&text).unwrap().summary().interactions, 5);
    let one_cell = text.split("u2,i3").next().unwrap();
    assert_says(&Sandbox::set("quoting: csv").read(one_cell).unwrap(), "2 lines continued");
}

#[test]
fn a_numbered_header_is_told_from_a_row() {
    let users = |text: &str| Sandbox::new().read(text).map(|data| data.users());
    assert_eq!(users("0,1\n0,2\n1,2\n").unwrap(), 2);
    assert_eq!(users("0,1\na,b\n0,1\na,c\n").unwrap(), 1);
    assert_eq!(users("0,1,2,3\n0,5,4,1700000000\n").unwrap(), 1);
    assert_refused(
        users("0,1,2\n0,5,4\n1,5,3\n"),
        "--set data.header=true or --set data.header=false",
    );
}
