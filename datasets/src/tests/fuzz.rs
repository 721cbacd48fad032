//! Seeded noise for the parsers. `SPARSEMILL_FUZZ_CASES` makes a longer run.

use ::parquet::basic::Compression;
use sparsemill_core::random::Stream;

use super::*;

const SAMPLES: [&str; 6] = [
    "userId,movieId,rating,timestamp\n1,10,4.0,1706711400\n1,20,3.5,1706711400000\n2,10,5,1.7e9\n",
    "sep=;\r\nOrders\r\nEmail;SKU;Title;Stars;Date;Time\r\né;\"a;\"\"\";\"x\ny\";4,5;31.01.24;9:30 PM\r\n",
    "1::10::4::2024-01-31T14:30:00.5+02:00\n1::20::3::Jan 5th, 2024 2:30 p.m.\n",
    " a \"b c\" 1 01/02/2024\r a d 2 01/13/2024\r",
    "{\"user\":1,\"item\":\"\\u00e9\",\"rating\":1.5,\"ts\":\"20240131T1430Z\"}\n{\"item\":2,\"user\":1}\n",
    "a\tb\nc\td\n",
];
const NOISE: [&[u8]; 30] = [
    b",",
    b";",
    b"\t",
    b"::",
    b":",
    b"|",
    b" ",
    b"\"",
    b"\n",
    b"\r",
    b"0",
    b"99999999999",
    b"-",
    b"+",
    b".",
    b"/",
    b"e",
    b"{",
    b"}",
    b"\\",
    b"#",
    b"\0",
    b"\x1b",
    b"\xe9",
    b"\xc2\x9b",
    b"\xef\xbb\xbf",
    b"\xe2\x88\x92",
    b"user,item\n",
    b"pm",
    b"\xff\xfe",
];

pub(super) fn cases() -> u64 {
    std::env::var("SPARSEMILL_FUZZ_CASES").map_or(4_000, |cases| cases.parse().unwrap())
}

pub(super) fn pick<T>(choices: &[T], stream: Stream, at: u64) -> &T {
    &choices[stream.below(at, choices.len() as u32) as usize]
}

fn mutated(sample: &[u8], stream: Stream) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for step in 0..=stream.below(0, 5) {
        let draw = stream.fork(step.into());
        let start = draw.below(0, bytes.len() as u32 + 1) as usize;
        let end = bytes.len().min(start + *pick(&[0, 0, 1, 1, 2, 9], draw, 1));
        let random = [draw.bits(2) as u8];
        let choices = [*pick(&NOISE, draw, 3), *pick(&NOISE, draw, 4), &random, &[]];
        bytes.splice(start..end, pick(&choices, draw, 5).iter().copied());
    }
    bytes
}

#[test]
fn a_mutated_file_gives_sound_data_or_a_printable_error() {
    let mut samples = Vec::from(SAMPLES.map(|sample| sample.as_bytes().to_vec()));
    let columns = ["int64 user", "binary item", "int96 time"];
    samples.push(super::parquet::file(&columns, "1,a,1\n1,b,2\n2,,3", Compression::UNCOMPRESSED));
    samples.push(utf16(&format!("\u{feff}{}", SAMPLES[1]), u16::to_le_bytes));
    samples.push(zip(&[("a.csv", SAMPLES[0]), ("movies.dat", "10::Up\n")]));
    let sandboxes =
        ["", "on_bad_row: skip", "on_bad_row: skip, time_format: ymd, validation: last"]
            .map(Sandbox::set);
    let mut accepted = 0;
    for seed in 0..cases() {
        let stream = Stream::new(seed, "mutations");
        let sample = pick(&samples, stream, 1);
        let bytes = mutated(sample, stream);
        let said = match pick(&sandboxes, stream, 2).read(&bytes) {
            Ok(data) => {
                assert!(!data.train_items().is_empty(), "seed {seed}");
                assert!(
                    (0..data.items()).all(|item| !data.item_id(item).is_empty()),
                    "seed {seed}"
                );
                assert_accounted(&data);
                accepted += 1;
                listing(&data).concat() + &data.summary().to_string().replace('\n', " ")
            }
            Err(error) => error.to_string(),
        };
        assert!(!said.contains(char::is_control), "seed {seed}: {said:?}");
    }
    assert!(accepted > cases() / 10, "{accepted}");
}

#[test]
fn any_ids_survive_quoting_and_json() {
    const LETTERS: [&str; 12] = ["a", "0", "7", " ", ",", ";", ":", "|", "\"", "'", "é", "\\"];
    let sandbox = Sandbox::new();
    for seed in 0..cases() / 8 {
        let stream = Stream::new(seed, "ids");
        let id = |at: u64| {
            let letter = |place| *pick(&LETTERS, stream.fork(at), place);
            [letter(0), letter(1), "x", letter(2), letter(3)].concat()
        };
        let separator = pick(&[",", ";", "\t", "::", "|", " "], stream, 0);
        let end = pick(&["\n", "\r\n", "\r"], stream, 1);
        let (mut text, mut json) = (format!("user{separator}item{end}"), String::new());
        for [user, item] in (0..4).map(|row| [id(row / 2), id(10 + row)]) {
            json += &format!("{}{end}", serde_json::json!({"user": user, "item": item}));
            let quoted = [user, item].map(|id| format!("\"{}\"", id.replace('"', "\"\"")));
            text += &(quoted.join(separator) + end);
        }
        let [from_text, from_json] = [&text, &json].map(|form| sandbox.read(form).unwrap());
        assert_eq!(from_text.fingerprint(), from_json.fingerprint(), "{text:?}");
        assert!((0..from_text.users()).any(|user| from_text.user_id(user) == id(0)), "{text:?}");
    }
}
