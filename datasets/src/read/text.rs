//! A file as a stream of UTF-8 text, whatever it is packed in. Content decides, not the name.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use zip::ZipArchive;

use super::locate::{file_name, is_ratings_name};
use super::records::{MAX_ROW_BYTES, Records, Separator};
use crate::DataError;

const ZIP_MAGICS: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";
const UTF16_BOMS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

pub(super) struct Text<'a> {
    /// The file's path, for messages.
    pub place: String,
    /// Its short name, for the summary.
    pub name: String,
    /// The start of the text, enough to hold any one row.
    pub head: Vec<u8>,
    rest: Box<dyn Read + 'a>,
}

/// Takes a closure because a zip's entry borrows from the open zip.
pub(super) fn with_text<T>(
    path: &Path,
    read: impl FnOnce(Text<'_>) -> Result<T, DataError>,
) -> Result<T, DataError> {
    let open = || File::open(path).map_err(|cause| DataError::unreadable(path, &cause));
    let place = path.display().to_string();
    let file = Text::new(place.clone(), file_name(path), open()?)?;
    if !ZIP_MAGICS.iter().any(|magic| file.head.starts_with(magic)) {
        return read(file.decoded()?);
    }
    let bad_zip = |cause| {
        let problem = format!("cannot be read as a zip: {cause}; get it again, or unpack it");
        DataError::unusable(&place, problem)
    };
    let mut zip = ZipArchive::new(BufReader::new(open()?)).map_err(bad_zip)?;
    let names: Result<Vec<String>, _> =
        zip.file_names().map(|name| name.map(|name| name.into_owned())).collect();
    let name = ratings_entry(names.map_err(bad_zip)?, &place)?;
    let entry = zip.by_name(&name).map_err(bad_zip)?;
    let name = name.escape_debug().to_string();
    read(Text::new(format!("{name} in {place}"), name, entry)?.decoded()?)
}

/// The one entry with a ratings file's name, or else the only file.
fn ratings_entry(mut names: Vec<String>, place: &str) -> Result<String, DataError> {
    fn last_part(name: &str) -> &str {
        name.rsplit('/').next().unwrap_or(name)
    }
    names.retain(|name| !name.ends_with('/') && !last_part(name).starts_with('.'));
    if names.len() > 1 {
        names.retain(|name| is_ratings_name(last_part(name)));
    }
    let count = if names.is_empty() { "no" } else { "more than one" };
    let [only] = <[String; 1]>::try_from(names).map_err(|_| {
        let problem =
            format!("holds {count} ratings.csv, ratings.dat or u.data; unpack it and pass a path");
        DataError::unusable(place, problem)
    })?;
    Ok(only)
}

impl<'a> Text<'a> {
    fn new(place: String, name: String, mut reader: impl Read + 'a) -> Result<Self, DataError> {
        let mut head = Vec::new();
        let read = reader.by_ref().take(2 * MAX_ROW_BYTES as u64).read_to_end(&mut head);
        read.map_err(|cause| damaged(&place, &cause))?;
        Ok(Self { place, name, head, rest: Box::new(reader) })
    }

    fn decoded(mut self) -> Result<Self, DataError> {
        if self.head.starts_with(GZIP_MAGIC) {
            let packed = Cursor::new(self.head).chain(self.rest);
            self = Self::new(self.place, self.name, MultiGzDecoder::new(packed))?;
        }
        if self.head.starts_with(UTF8_BOM) {
            self.head.drain(..UTF8_BOM.len());
        }
        match unreadable_form(&self.head) {
            Some(problem) => Err(DataError::unusable(self.place, problem)),
            None => Ok(self),
        }
    }

    pub fn into_records(self, separator: Separator) -> Records<Box<dyn Read + 'a>> {
        Records::new(self.place, Box::new(Cursor::new(self.head).chain(self.rest)), separator)
    }
}

fn unreadable_form(head: &[u8]) -> Option<&'static str> {
    let first_line = head.split(|&byte| byte == b'\n').next().unwrap_or(head);
    if UTF16_BOMS.iter().any(|bom| head.starts_with(bom)) {
        Some("is UTF-16; save it as UTF-8")
    } else if head.contains(&0) {
        Some("holds zero bytes, so it is binary, UTF-16 or damaged; export it as UTF-8 CSV")
    } else if first_line.trim_ascii().contains(&b'\r') {
        Some("ends its lines with a lone carriage return; save it with LF or CRLF line ends")
    } else {
        None
    }
}

pub(super) fn damaged(place: &str, cause: &io::Error) -> DataError {
    let problem =
        format!("cannot be read to its end: {cause}; it is cut short or damaged, so get it again");
    DataError::unusable(place, problem)
}
