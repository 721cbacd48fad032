//! Cuts a block of separated text into rows and cells.
//!
//! csv-core reads each quoted cell. The separators between cells are found here, because no library
//! splits at `::` or at runs of blanks, or tells when a stray quote has swallowed lines.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use sparsemill_core::settings::Quoting;

use crate::batch::{Batch, Kind, MAX_ROW_BYTES, Span};
use crate::error::shown;
use crate::text::{BYTE_ORDER_MARK, Block};

/// As a separator, any run of spaces and tabs.
pub(crate) const BLANKS: &str = " ";
/// Some old programs end a file with Ctrl-Z.
const END_MARK: &[u8] = b"\x1a";
const UNCLOSED: &str = "a quote is opened and not closed; close or remove it. If the file has no \
                        quoted cells, use --set data.quoting=none";
const SWALLOWING: &str = "a quoted cell runs over lines that look like rows; use --set \
                          data.quoting=csv if it is one cell, or --set data.quoting=none if the \
                          quote marks are plain characters";

#[derive(Clone, Default)]
pub(crate) struct Dialect {
    pub separator: String,
    pub quoting: Quoting,
    /// A row has at least this many cells. It is 0 if rows may have any number.
    pub fewest_cells: usize,
    /// Those beyond the fewest must be empty.
    pub most_cells: usize,
    /// As in a header, of which joined files have copies.
    pub names: Vec<String>,
    pub keeps_empty_rows: bool,
}

/// A block's rows. The batch has all its text, and then the cells that were unquoted.
pub(crate) struct Split {
    pub batch: Batch,
    /// The text that was not read, because of a limit or since a quoted cell goes on.
    pub rest: std::ops::Range<usize>,
    /// What is wrong at the batch's last line, if it stops all reading.
    pub fault: Option<String>,
}

pub(crate) fn too_long() -> String {
    format!("the row is longer than {MAX_ROW_BYTES} bytes; look for a missing line end or quote")
}

impl Dialect {
    /// Reads at most `max_rows` rows that are not empty.
    pub fn split(&self, block: Block, max_rows: usize) -> Split {
        let text = &block.text[..];
        let mut scanner = Scanner::new(self, text);
        let (mut start, mut fault) = (0, None);
        while start < text.len() && scanner.batch.rows() < max_rows {
            if max_rows == usize::MAX && self.separator.len() == 1 && self.separator != BLANKS {
                start = scanner.plain_rows(start);
                if start >= text.len() {
                    break;
                }
            }
            match scanner.row(start, block.is_last) {
                Ok(end) => start = end + 1 + usize::from(text[end..].starts_with(b"\r\n")),
                Err(problem) => {
                    fault = problem;
                    break;
                }
            }
        }
        let (rest, Scanner { batch, unquoted, .. }) = (start.min(text.len())..text.len(), scanner);
        let mut bytes = block.text;
        bytes.extend(unquoted);
        Split { batch: Batch { bytes, ..batch }, rest, fault }
    }

    /// Makes rows with fewer than `cells` bad, unless rows may have any number.
    pub fn require(&mut self, cells: usize) {
        // Where the last column is not read, a cell too many may come from a stray separator.
        if self.fewest_cells > 0 && cells >= self.fewest_cells {
            (self.fewest_cells, self.most_cells) = (cells, usize::MAX);
        }
    }

    fn reading(&self) -> Reading {
        if self.quoting == Quoting::Backslash { Reading::Backslash } else { Reading::Doubled }
    }
}

/// One way to read a row that has quote marks.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    Doubled,
    Backslash,
    /// A cell that is not properly quoted within its line is taken as it stands.
    Lenient,
}

/// The worst of a row's cells stands for it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Quotes {
    None,
    Sound,
    /// Text follows a closing quote.
    Faulty,
    Unclosed,
}

struct Scanner<'a> {
    dialect: &'a Dialect,
    text: &'a [u8],
    /// The bytes that may end a cell, and the quote mark.
    marks: [u8; 5],
    /// A bit for each mark in the 64 bytes from `window`, and for each that is still to come.
    window_bits: u64,
    bits: u64,
    window: usize,
    /// For doubled quotes, and for those after a backslash.
    readers: [Option<Reader>; 2],
    unquoted: Vec<u8>,
    batch: Batch,
}

impl<'a> Scanner<'a> {
    fn new(dialect: &'a Dialect, text: &'a [u8]) -> Self {
        let lead = dialect.separator.as_bytes()[0];
        let tab = if dialect.separator == BLANKS { b'\t' } else { lead };
        let quote = if dialect.quoting == Quoting::None { lead } else { b'"' };
        let (marks, unquoted) = ([lead, tab, quote, b'\r', b'\n'], Vec::new());
        let (cells, rows) =
            (Vec::with_capacity(text.len() / 6), Vec::with_capacity(text.len() / 24));
        let (readers, batch) = ([None, None], Batch { cells, rows, ..Batch::default() });
        let (window, window_bits, bits) = (usize::MAX, 0, 0);
        Self { dialect, text, marks, window_bits, bits, window, readers, unquoted, batch }
    }

    /// The fast path, for rows with no quotes and the usual number of cells. Returns where it stopped.
    #[inline(never)]
    fn plain_rows(&mut self, mut start: usize) -> usize {
        let (text, lead, width) = (self.text, self.marks[0], self.dialect.fewest_cells);
        let header = self.dialect.names.first().map(|name| (name.bytes().next(), name.len()));
        let Batch { cells, rows, lines, .. } = &mut self.batch;
        let (mut window, mut cell, mut first) = (start / 64 * 64, start, cells.len());
        let mut bits = marks_in(text, window, self.marks) & (u64::MAX << (start % 64));
        loop {
            while bits == 0 {
                window += 64;
                bits = marks_in(text, window, self.marks);
            }
            let at = window + bits.trailing_zeros() as usize;
            bits &= bits - 1;
            let Some(&byte) = text.get(at) else { break };
            cells.push(Span::new(cell, at, Kind::Bare));
            cell = at + 1;
            if byte == lead || byte == b'\r' && text.get(cell) == Some(&b'\n') {
                continue;
            }
            // The line feed after a carriage return has made a cell of its own.
            if byte == b'\n' && at > start && text[at - 1] == b'\r' {
                cells.pop();
            }
            let is_plain =
                byte != b'"' && cells.len() - first == width && at - start <= MAX_ROW_BYTES;
            let may_be_header =
                || header == Some((Some(text[start]), cells[first].end as usize - start));
            if !is_plain || !text[start].is_ascii_alphanumeric() || may_be_header() {
                break;
            }
            rows.push([first as u32, cells.len() as u32, *lines]);
            (start, first, *lines) = (cell, cells.len(), *lines + 1);
        }
        cells.truncate(first);
        start
    }

    /// Returns where the row's last line ends. The error is `None` if the next block is needed.
    #[inline]
    fn row(&mut self, mut start: usize, is_last: bool) -> Result<usize, Option<String>> {
        // Files that were joined keep their marks.
        if self.text[start..].starts_with(BYTE_ORDER_MARK) {
            start += BYTE_ORDER_MARK.len();
        }
        let (first, mut lines) = (self.batch.cells.len(), 1);
        let (mut end, mut quotes) = self.cells(start, self.dialect.reading());
        if quotes != Quotes::None {
            (end, quotes, lines) = self.settle_quotes(start, first, (end, quotes), is_last)?;
        }
        let line = &self.text[start..end];
        if line.len() > MAX_ROW_BYTES {
            return Err(Some(too_long()));
        }
        if self.judge(line, first, quotes) {
            self.batch.end_row(first);
        } else {
            self.batch.cells.truncate(first);
        }
        self.batch.passed_over.continued += u64::from(lines - 1);
        self.batch.lines += lines;
        Ok(end)
    }

    /// Whether the cells from `first` on are a row. If not, it counts the line as what it is.
    fn judge(&mut self, line: &[u8], first: usize, quotes: Quotes) -> bool {
        let (Dialect { names, fewest_cells, .. }, found) =
            (self.dialect, self.batch.cells.len() - first);
        let cells = || (first..first + found).map(|at| self.cell(at).trim_ascii());
        let is_note = line.starts_with(b"# ") || found == 1 && matches!(line, [b'#' | b'(', ..]);
        let problem = if quotes == Quotes::Faulty {
            format!("text follows a closing quote in {}", shown(line))
        } else if cells().all(<[u8]>::is_empty) || line == END_MARK {
            let is_whole = (found > 1 || *fewest_cells == 1) && self.fits(first);
            if self.dialect.keeps_empty_rows && is_whole {
                return true;
            }
            self.batch.passed_over.empty += 1;
            return false;
        } else if !names.is_empty() && cells().eq(names.iter().map(String::as_bytes)) {
            self.batch.passed_over.headers += 1;
            return false;
        } else if self.fits(first) {
            return true;
        } else if is_note {
            self.batch.passed_over.notes += 1;
            return false;
        } else {
            format!("expected {fewest_cells} fields, found {found} in {}", shown(line))
        };
        self.batch.bad_rows.push((self.batch.lines, problem));
        false
    }

    fn fits(&self, first: usize) -> bool {
        let (Dialect { fewest_cells, most_cells, .. }, end) =
            (self.dialect, self.batch.cells.len());
        *fewest_cells == 0
            || (*fewest_cells..=*most_cells.max(fewest_cells).max(&self.dialect.names.len()))
                .contains(&(end - first))
                && (first + fewest_cells..end).all(|at| self.cell(at).trim_ascii().is_empty())
    }

    /// Keeps CSV's own reading of a row if that is sound, and otherwise tries the others. Also
    /// returns the number of lines.
    fn settle_quotes(
        &mut self,
        start: usize,
        first: usize,
        (end, quotes): (usize, Quotes),
        is_last: bool,
    ) -> Result<(usize, Quotes, u32), Option<String>> {
        let (text, is_open) = (self.text, self.dialect.quoting == Quoting::Auto);
        let may_go_on = !is_last && text.len() - start <= MAX_ROW_BYTES;
        let lines = count_lines(&text[start..end]);
        let is_swallowing =
            is_open && lines > 1 && self.dialect.separator != BLANKS && self.looks_like_rows(first);
        match quotes {
            Quotes::Unclosed if may_go_on => return Err(None),
            Quotes::Sound if !is_swallowing && self.fits(first) => return Ok((end, quotes, lines)),
            _ => {}
        }
        // Files with tabs or bars mostly have no quoting, while CSV has rules for it.
        let is_lenient = !matches!(&*self.dialect.separator, "," | ";")
            || lines == 1 && quotes == Quotes::Faulty;
        let has_escape = memchr::memmem::find(&text[start..end], b"\\\"").is_some();
        for (reading, applies) in [(Reading::Backslash, has_escape), (Reading::Lenient, is_lenient)]
        {
            if is_open && applies {
                self.batch.cells.truncate(first);
                match self.cells(start, reading) {
                    (_, Quotes::Unclosed) if may_go_on => return Err(None),
                    (end, Quotes::Sound) if self.fits(first) => {
                        self.batch.passed_over.stray_quotes +=
                            u64::from(reading == Reading::Lenient);
                        return Ok((end, Quotes::Sound, count_lines(&text[start..end])));
                    }
                    _ => {}
                }
            }
        }
        // These are no rows to skip, since there is no telling how many the quote has swallowed.
        match quotes {
            Quotes::Sound if is_swallowing => Err(Some(SWALLOWING.into())),
            _ if lines > 1 || quotes == Quotes::Unclosed => Err(Some(UNCLOSED.into())),
            _ => {
                self.batch.cells.truncate(first);
                Ok((self.cells(start, self.dialect.reading()).0, quotes, 1))
            }
        }
    }

    /// Whether the lines of a record would each be a row if its quote marks meant nothing.
    fn looks_like_rows(&self, first: usize) -> bool {
        let separator = &*self.dialect.separator;
        // Cells that are properly quoted within one line stay whole.
        let cell = |at: usize| match String::from_utf8_lossy(self.cell(at)) {
            cell if cell.contains(['\r', '\n']) => cell.into_owned(),
            cell => cell.replace(separator, "").trim().into(),
        };
        let text = Vec::from_iter((first..self.batch.cells.len()).map(cell)).join(separator);
        // Prose has commas too, but with spaces after them.
        let is_prose = |cell: &str| matches!(separator, "," | ";") && cell.starts_with(' ');
        let shape = |line: &str| {
            let has_digit = line.split(separator).take(1).any(|id| id.contains(char::is_numeric));
            (
                line.split(separator).filter(|cell| !is_prose(cell)).count(),
                has_digit || separator == "\t",
            )
        };
        let shapes =
            Vec::from_iter(text.split(['\r', '\n']).filter(|line| !line.is_empty()).map(shape));
        let alike = shapes.iter().skip(1).filter(|&other| *other == shapes[0]).count();
        shapes[0].0 >= (self.batch.cells.len() - first).max(2) && 2 * alike >= shapes.len()
    }

    /// Adds the cells of the record at `start`, and returns where its last line ends.
    #[inline(always)]
    fn cells(&mut self, start: usize, reading: Reading) -> (usize, Quotes) {
        let (text, separator) = (self.text, self.dialect.separator.as_bytes());
        let skips_empty = separator == BLANKS.as_bytes();
        let (mut cell, mut quoted, mut quotes) = (start, None, Quotes::None);
        self.seek(start);
        loop {
            let at = self.next_mark();
            let byte = text.get(at).copied().unwrap_or(b'\n');
            let ends_line = matches!(byte, b'\r' | b'\n');
            if byte == b'"' {
                if quoted.is_none()
                    && text[cell..at].iter().all(|byte| matches!(byte, b' ' | b'\t'))
                {
                    let (span, end, found) = self.quoted_cell(at, reading);
                    if found == Quotes::Sound || reading != Reading::Lenient {
                        quoted = Some(span);
                        self.seek(end);
                    }
                    quotes = quotes.max(if quoted.is_some() { found } else { Quotes::Sound });
                }
            } else if ends_line
                || separator.len() == 1
                || at >= cell && text[at..].starts_with(separator)
            {
                if at > cell || !skips_empty {
                    self.batch.cells.push(quoted.take().unwrap_or(Span::new(cell, at, Kind::Bare)));
                }
                if ends_line {
                    return (at, quotes);
                }
                cell = at + separator.len();
            }
        }
    }

    /// The cell whose quote opens at `start`, and where its text ends.
    fn quoted_cell(&mut self, start: usize, reading: Reading) -> (Span, usize, Quotes) {
        let (mut input, is_escaped) = (&self.text[start..], reading == Reading::Backslash);
        if reading == Reading::Lenient {
            input = &input[..memchr::memchr2(b'\r', b'\n', input).unwrap_or(input.len())];
        }
        let reader = self.readers[usize::from(is_escaped)].get_or_insert_with(|| {
            let mut builder = ReaderBuilder::new();
            builder.delimiter(self.marks[0]).escape(is_escaped.then_some(b'\\'));
            builder.double_quote(!is_escaped).build()
        });
        reader.reset();
        let (first, mut taken, mut piece) = (self.unquoted.len(), 0, [0; 128]);
        let mut result = ReadFieldResult::OutputFull;
        while result == ReadFieldResult::OutputFull {
            let (read, written);
            (result, read, written) = reader.read_field(&input[taken..], &mut piece);
            self.unquoted.extend_from_slice(&piece[..written]);
            taken += read;
        }
        let is_ended = result != ReadFieldResult::InputEmpty;
        let raw = &input[..taken - usize::from(is_ended)];
        let closed = raw.trim_ascii_end();
        let last = self.unquoted.len().saturating_sub(raw.len() - closed.len()).max(first);
        // The library reads past a closing quote, which shows in marks that were not escaped.
        let marks = |text: &[u8]| text.iter().filter(|&&byte| byte == b'"').count();
        let inner = marks(&self.unquoted[first..last]);
        let are_escaped = match is_escaped {
            true => {
                marks(closed) == inner + 2
                    && memchr::memmem::find_iter(closed, b"\\\"").count() >= inner
            }
            false => marks(closed) == 2 * inner + 2,
        };
        let end = start + raw.len();
        let is_cut = self.text[end..].starts_with(&self.marks[..1])
            && !self.text[end..].starts_with(self.dialect.separator.as_bytes());
        let quotes = match are_escaped && closed.ends_with(b"\"") && !is_cut {
            true => Quotes::Sound,
            false if is_ended => Quotes::Faulty,
            false => Quotes::Unclosed,
        };
        (Span::new(self.text.len() + first, self.text.len() + last, Kind::Text), end, quotes)
    }

    #[inline]
    fn cell(&self, index: usize) -> &[u8] {
        let Some(span) = self.batch.cells.get(index) else { return &[] };
        let (start, end) = (span.start as usize, span.end as usize);
        match span.kind {
            Kind::Bare => &self.text[start..end],
            _ => &self.unquoted[start - self.text.len()..end - self.text.len()],
        }
    }

    /// Makes the next mark the first from `at` on.
    #[inline]
    fn seek(&mut self, at: usize) {
        if at / 64 * 64 != self.window {
            self.load(at / 64 * 64);
        }
        self.bits = self.window_bits & (u64::MAX << (at % 64));
    }

    /// The end of the text counts as a mark.
    #[inline]
    fn next_mark(&mut self) -> usize {
        while self.bits == 0 {
            self.load(self.window + 64);
        }
        let at = self.window + self.bits.trailing_zeros() as usize;
        self.bits &= self.bits - 1;
        at
    }

    fn load(&mut self, window: usize) {
        self.bits = marks_in(self.text, window, self.marks);
        (self.window, self.window_bits) = (window, self.bits);
    }
}

/// A bit for each mark in the 64 bytes from `window`. Cells are short, so this is several times as
/// fast as a search for each.
#[inline(always)]
fn marks_in(text: &[u8], window: usize, [a, b, c, d, e]: [u8; 5]) -> u64 {
    let (rest, mut bytes) = (&text[window.min(text.len())..], [b'\n'; 64]);
    match rest.first_chunk() {
        Some(whole) => bytes = *whole,
        None => bytes[..rest.len()].copy_from_slice(rest),
    }
    for byte in &mut bytes {
        *byte = u8::from((*byte == a) | (*byte == b) | (*byte == c) | (*byte == d) | (*byte == e));
    }
    // The product gathers the lowest bit of each of eight bytes.
    let gather =
        |word: &[u8; 8]| u64::from_le_bytes(*word).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    bytes.as_chunks().0.iter().rev().fold(0, |bits, word| bits << 8 | gather(word))
}

fn count_lines(text: &[u8]) -> u32 {
    let ends = memchr::memchr2_iter(b'\r', b'\n', text);
    1 + ends.filter(|&at| !text[at..].starts_with(b"\r\n")).count() as u32
}
