//! A part as blocks of whole lines in UTF-8, whatever its encoding.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::sync::OnceLock;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::batch::MAX_ROW_BYTES;
use crate::bytes::{Bytes, peek};
use crate::{Error, Part};

/// Enough to hold any one row.
pub(crate) const HEAD_BYTES: usize = 2 * MAX_ROW_BYTES;
/// A block and its cells stay in a core's cache.
const BLOCK_BYTES: usize = 192 << 10;
pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Decodes text whose encoding is set by `label`, or shows in its first bytes, and notes it in
/// `encoding`. Any other text is left as it is.
pub(crate) fn decoded<'a>(
    part: &Part,
    bytes: Bytes<'a>,
    label: Option<&str>,
    encoding: &OnceLock<&'static Encoding>,
) -> Result<Bytes<'a>, Error> {
    let (start, mut bytes) = part.checked(peek(bytes, 4096))?;
    let chosen = label.map(|label| named(label, part)).transpose()?;
    let (marked, mark_bytes) = Encoding::for_bom(&start).unzip();
    part.checked(bytes.read_exact(&mut [0; 3][..mark_bytes.unwrap_or(0)]))?;
    // UTF-16 with no mark shows in every other byte being 0.
    let zeros_from = |first| start.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count();
    let is_wide = |high| zeros_from(high) > (start.len() / 8).max(8 * zeros_from(1 - high));
    let unmarked = is_wide(1).then_some(UTF_16LE).or(is_wide(0).then_some(UTF_16BE));
    let Some(known) = marked.or(chosen).or(unmarked) else { return Ok(bytes) };
    if *encoding.get_or_init(|| known) == UTF_8 {
        return Ok(bytes);
    }
    Ok(Box::new(DecodeReaderBytesBuilder::new().encoding(Some(known)).build(bytes)))
}

fn named(label: &str, part: &Part) -> Result<&'static Encoding, Error> {
    // Python spells some labels with other dashes.
    let spellings = [label.into(), label.replace('_', "-"), label.replace(['-', '_'], "")];
    let find = |label: &String| Encoding::for_label_no_replacement(label.as_bytes());
    spellings.iter().find_map(find).ok_or_else(|| {
        let known = "utf-8, utf-16le, windows-1252, shift_jis or another of the Encoding Standard";
        Error::unusable(&part.place, format!("data.encoding is {label:?}; set it to {known}"))
    })
}

/// Shows the detector the different cells beyond ASCII, which may be few and far apart.
fn detect(part: &Part, legacy: Option<&'static Encoding>) -> Result<&'static Encoding, Error> {
    const ENOUGH_CELLS: usize = 2000;
    let mut cells = BTreeSet::new();
    part.with_bytes(|bytes| {
        let undecoded = OnceLock::from(UTF_8);
        for block in Blocks::new(part, bytes, &undecoded) {
            let text = block?.text;
            let lines = text.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_ascii());
            let all = lines.flat_map(|line| line.split(|byte| b",;\t\"".contains(byte)));
            cells.extend(all.filter(|cell| !cell.is_ascii()).map(<[u8]>::to_vec));
            if cells.len() >= ENOUGH_CELLS {
                break;
            }
        }
        Ok::<_, Error>(())
    })?;
    // The detector would rule out UTF-8 for one cell that was cut in the middle of a character.
    let valid = cells.iter().filter(|cell| str::from_utf8(cell).is_ok()).count();
    if 2 * valid >= cells.len() {
        return Ok(UTF_8);
    }
    let (text, mut detector) =
        (Vec::from_iter(cells).join(&b'\n'), EncodingDetector::new(Iso2022JpDetection::Deny));
    // A lone sign such as £ is a letter in other encodings, so with so little the West is favoured.
    let is_thin = BTreeSet::from_iter(text.iter().filter(|byte| !byte.is_ascii())).len() < 4;
    detector.feed(&text, false);
    detector.feed(b"\n", true);
    Ok(legacy.unwrap_or(detector.guess(is_thin.then_some(b"uk"), Utf8Detection::Deny)))
}

#[derive(Clone, Default)]
pub(crate) struct Block {
    pub text: Vec<u8>,
    pub is_last: bool,
}

/// The first block is larger, since the dialect and the sample come from it.
pub(crate) struct Blocks<'a> {
    part: &'a Part,
    /// `None` at the end.
    bytes: Option<Bytes<'a>>,
    /// The start of a line that the block before did not end.
    rest: Vec<u8>,
    block_bytes: usize,
    /// Whether `bytes` are decoded already.
    is_decoded: bool,
    pub legacy_encoding: Option<&'static Encoding>,
    encoding: &'a OnceLock<&'static Encoding>,
}

impl<'a> Blocks<'a> {
    pub fn new(
        part: &'a Part,
        bytes: Bytes<'a>,
        encoding: &'a OnceLock<&'static Encoding>,
    ) -> Self {
        let (bytes, is_decoded) = (Some(bytes), encoding.get().is_some());
        Self {
            part,
            bytes,
            rest: Vec::new(),
            block_bytes: HEAD_BYTES,
            is_decoded,
            legacy_encoding: None,
            encoding,
        }
    }

    fn read(&mut self, mut bytes: Bytes<'a>) -> io::Result<Block> {
        let (mut text, size) = (std::mem::take(&mut self.rest), self.block_bytes);
        self.block_bytes = BLOCK_BYTES;
        let end = loop {
            text.reserve(BLOCK_BYTES);
            if bytes.by_ref().take(size as u64).read_to_end(&mut text)? < size {
                return Ok(Block { text, is_last: true });
            }
            // The last byte is left out, because a CR there may have an LF after it.
            match memchr::memrchr2(b'\n', b'\r', &text[..text.len() - 1]) {
                Some(at) => break at + 1 + usize::from(text[at..].starts_with(b"\r\n")),
                // The row is too long, which is reported with its line number.
                None if text.len() > HEAD_BYTES => break text.len(),
                None => {}
            }
        };
        (self.rest, self.bytes) = (text.split_off(end), Some(bytes));
        Ok(Block { text, is_last: false })
    }
}

impl Iterator for Blocks<'_> {
    type Item = Result<Block, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let bytes = self.bytes.take()?;
        Some(self.part.checked(self.read(bytes)).and_then(|mut block| {
            // ASCII is the same in every encoding that can be detected, so it is not asked for.
            if !self.is_decoded && !block.text.is_ascii() {
                let encoding = self
                    .encoding
                    .get()
                    .map_or_else(|| detect(self.part, self.legacy_encoding), |&it| Ok(it))?;
                if *self.encoding.get_or_init(|| encoding) != UTF_8 {
                    block.text =
                        encoding.decode_without_bom_handling(&block.text).0.as_bytes().into();
                }
            }
            Ok(block)
        }))
    }
}
