//! Works out a text table's separator, title rows and header from its first rows.

use std::cmp::Reverse;
use std::collections::HashSet;

use encoding_rs::Encoding;
use sparsemill_core::settings::Quoting;

use crate::error::{listed, shown};
use crate::numbers::is_value;
use crate::records::{BLANKS, Dialect};
use crate::text::Block;

/// Each with the name that `data.separator` has for it.
const SEPARATORS: [(&str, &str); 6] = [
    ("\t", "tab"),
    (",", "comma"),
    ("::", "colons"),
    (";", "semicolon"),
    ("|", "pipe"),
    (BLANKS, "space"),
];
const SAMPLE_ROWS: usize = 100;
/// A ragged table's header that is further down than this is taken for a row.
const MAX_RAGGED_TITLE_ROWS: usize = 5;

/// What is `None` is detected.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    pub separator: Option<&'a str>,
    pub header: Option<bool>,
    pub encoding: Option<&'a str>,
    /// What text that turns out not to be UTF-8 is in.
    pub legacy_encoding: Option<&'static Encoding>,
    pub quoting: Quoting,
    /// Whether each line is a key and then a list of any length.
    pub is_ragged: bool,
    /// The width of the part before, from which one with no header may have been cut.
    pub earlier_width: Option<usize>,
    /// Whether a first row of words is a header, even with nothing else to show it.
    pub expects_header: bool,
    /// Whether a first row may be a header for its form alone, as `0,1,2` or words above codes are.
    pub guesses_header: bool,
    /// Whether a line of nothing but separators is a row of missing values. In a table of one column,
    /// so is an empty line.
    pub keeps_empty_rows: bool,
    /// Whether lines that no separator splits are a table of one column.
    pub allows_one_column: bool,
    pub hints: Option<&'a dyn HeaderHints>,
    /// What to advise for lines of many lengths, which are refused if there is such advice.
    pub ragged_fix: Option<&'a str>,
}

/// What the caller knows of the names that it expects.
pub trait HeaderHints {
    /// Whether the row is surely the header.
    fn is_header(&self, row: &[String]) -> bool;

    /// Whether the cell would be a column's name.
    fn is_name(&self, cell: &str) -> bool;
}

#[derive(Default)]
pub(crate) struct Layout {
    pub dialect: Dialect,
    /// Rows above the table that are not empty.
    pub title_rows: usize,
    pub has_header: bool,
    pub width: usize,
    /// The number of rows that the file says it has.
    pub declared_rows: Option<u64>,
}

/// `None` if the text has no rows. The error completes a sentence about the file.
pub(crate) fn detect(head: &mut Block, options: &Options<'_>) -> Result<Option<Layout>, String> {
    let declared = take_declared_separator(&mut head.text);
    let candidates = match options.separator.or(declared.as_deref()) {
        Some(separator) => vec![separator],
        None => SEPARATORS.map(|(separator, _)| separator).into(),
    };
    let take = |separator| Sample::take(head, separator, options);
    let mut samples: Vec<Sample> = candidates.into_iter().map(take).collect();
    if samples.iter().any(|sample| sample.rows.is_empty() && !sample.has_fault) {
        return if head.is_last {
            Ok(None)
        } else {
            Err("starts with megabytes of empty rows; delete them".into())
        };
    }
    if options.is_ragged {
        return ragged(samples, options).map(Some);
    }
    // Split at its tab alone, a key with a tab and a list of numbers would pass for a row.
    let has_number_lists = samples.iter().any(|sample| {
        sample.is_ragged() && sample.rows.iter().flatten().all(|id| id.parse::<u64>().is_ok())
    });
    // Tabs are blanks too, but where they separate, spaces do not.
    if samples.iter().any(|sample| sample.separator == "\t" && sample.fit().splits_most_rows) {
        samples.retain(|sample| sample.separator != BLANKS);
    }
    samples.sort_by_cached_key(|sample| Reverse(sample.fit()));
    let best = samples.remove(0);
    if let Some(fix) = options.ragged_fix.filter(|_| has_number_lists || best.is_ragged()) {
        return Err(format!("has lines of many different lengths; {fix}"));
    }
    let first = best.rows.first().map(|row| row.join(best.separator)).unwrap_or_default();
    match samples.first() {
        // Reading it reports the fault, with its line.
        _ if best.agreeing == 0 && best.has_fault => Ok(Some(best.plain_layout(options, None))),
        _ if best.agreeing == 0 && options.allows_one_column => Ok(Some(best.one_column(options))),
        _ if best.agreeing == 0 => {
            let fix = match holds_separator(std::slice::from_ref(&first))
                && options.separator.is_none()
            {
                true => {
                    "each whole row is in one cell, so split the text into columns and save it again"
                }
                false => "set data.separator to what is between the columns",
            };
            Err(format!("has only one field in {}; {fix}", shown(first.as_bytes())))
        }
        Some(second) if second.fit() == best.fit() => {
            let name = |of| SEPARATORS.iter().find(|it| it.0 == of).map_or("", |it| it.1);
            let (first, one, other) = (shown(first.as_bytes()), best.separator, second.separator);
            Err(format!(
                "could be split at {one:?} or {other:?}, as in {first}; use --set \
                 data.separator={} or --set data.separator={}",
                name(one),
                name(other)
            ))
        }
        _ => best.layout(options).map(Some),
    }
}

/// SciPy's sparse matrices: a banner, comments, the sizes, and then a line for each entry.
pub(crate) fn matrix_market(head: &Block) -> Result<Layout, String> {
    let text = String::from_utf8_lossy(&head.text).to_lowercase();
    let lines = Vec::from_iter(text.lines().filter(|line| !line.trim().is_empty()));
    let width = match Vec::from_iter(lines[0].split_whitespace())[1..] {
        ["matrix", "coordinate", "pattern", "general"] => 2,
        ["matrix", "coordinate", "real" | "double" | "integer" | "unsigned-integer", "general"] => 3,
        _ => return Err("is a dense, symmetric or complex Matrix Market file; write it as a sparse matrix with symmetry=\"general\"".into()),
    };
    let comments = lines.iter().take_while(|line| line.starts_with('%')).count();
    let entries =
        lines.get(comments).and_then(|sizes| sizes.split_whitespace().nth(2)?.parse().ok());
    let declared_rows =
        Some(entries.ok_or("is a Matrix Market file with no line of sizes; get it again")?);
    let dialect =
        Dialect { separator: BLANKS.into(), quoting: Quoting::None, ..Dialect::default() };
    Ok(Layout { dialect, title_rows: comments + 1, has_header: false, width, declared_rows })
}

/// Excel's `sep=;` on the first line. The line is left empty, so that line numbers hold.
fn take_declared_separator(head: &mut Vec<u8>) -> Option<String> {
    let end = memchr::memchr2(b'\r', b'\n', head)?;
    let line = str::from_utf8(&head[..end]).ok()?.trim_matches('"');
    let (word, marks) = line.split_once('=')?;
    let mark = marks.chars().next().filter(|&mark| !mark.is_alphanumeric() && mark != '"')?;
    word.eq_ignore_ascii_case("sep").then(|| mark.to_string()).inspect(|_| drop(head.drain(..end)))
}

fn ragged(mut samples: Vec<Sample<'_>>, options: &Options<'_>) -> Result<Layout, String> {
    let is_chosen = samples.len() == 1;
    samples.iter_mut().flat_map(|it| &mut it.rows).for_each(|row| row.retain(|id| !id.is_empty()));
    // Ids may hold spaces, so a mark comes first if it is also found within the lists.
    let fit = |Sample { separator, rows, .. }: &&Sample<'_>| {
        let wider_than = |width| rows.iter().filter(|row| row.len() > width).count();
        let is_mark = *separator != BLANKS;
        let splits_lists = 2 * wider_than(1) > rows.len() && wider_than(2) > 0;
        (splits_lists && is_mark, rows.iter().map(Vec::len).sum::<usize>(), is_mark)
    };
    let best = samples.iter().max_by_key(fit).unwrap_or(&samples[0]);
    for (other, _) in SEPARATORS[..5].iter().filter(|it| !is_chosen && it.0 != best.separator) {
        let mixed = best.rows.iter().filter(|row| row.iter().any(|id| id.contains(other)));
        if 2 * mixed.count() > best.rows.len() {
            return Err(format!(
                "has both {:?} and {other:?} in its lines; put the same separator between all the \
                 fields, or set data.separator if the other is part of the ids",
                best.separator
            ));
        }
    }
    let named = best.named_header.filter(|&at| at < MAX_RAGGED_TITLE_ROWS);
    let header = options.header.map_or(named, |has| has.then(|| named.unwrap_or(0)));
    Ok(best.plain_layout(options, header))
}

/// The first rows, as one separator splits them.
struct Sample<'a> {
    separator: &'a str,
    rows: Vec<Vec<String>>,
    /// The commonest number of fields above one, and how many rows have it.
    width: usize,
    agreeing: usize,
    /// The row that the hints take for the header.
    named_header: Option<usize>,
    /// Whether a fault ended the sample early.
    has_fault: bool,
}

/// Greater is better, in the order of the fields.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    splits_something: bool,
    has_named_header: bool,
    splits_most_rows: bool,
    has_values_after_ids: bool,
    /// Ids and titles often hold spaces.
    is_not_blanks: bool,
    agreeing: usize,
    /// Ids often hold the other separators, and never a tab.
    is_tab: bool,
    width: usize,
}

impl<'a> Sample<'a> {
    fn take(head: &Block, separator: &'a str, options: &Options<'_>) -> Self {
        let dialect =
            Dialect { separator: separator.into(), quoting: options.quoting, ..Dialect::default() };
        let split = dialect.split(head.clone(), SAMPLE_ROWS);
        let has_fault = split.fault.is_some() || !split.batch.bad_rows.is_empty();
        let rows = split.batch.plain_rows();
        let count = |width| rows.iter().filter(|row| row.len() == width).count();
        // Reversed so that a tie goes to the earlier row, and the later one is reported as bad.
        let widths = rows.iter().rev().map(Vec::len).filter(|&width| width > 1);
        let width = widths.max_by_key(|&width| count(width)).unwrap_or(0);
        // Split at blanks, a title or a name may have the words of a header in it.
        let is_prose = |row: &[String]| {
            separator == BLANKS
                && !options.is_ragged
                && (row.len() != width || holds_separator(row))
        };
        let hints = options.hints.filter(|_| options.header != Some(false));
        let is_header = |row: &[String]| {
            row.len() > 1 && !is_prose(row) && hints.is_some_and(|it| it.is_header(row))
        };
        let headers = (0..rows.len()).filter(|&at| is_header(&rows[at]));
        let named_header = headers.min_by_key(|&at| rows[at].len() != width && !options.is_ragged);
        Self { separator, width, agreeing: count(width), rows, named_header, has_fault }
    }

    /// Whether the rows differ in length too much for a table, and each starts with another key.
    fn is_ragged(&self) -> bool {
        let has_column_names = self.named_header.is_some_and(|at| self.rows[at].len() > 2);
        let rows = Vec::from_iter(self.rows.iter().filter(|row| !is_remark(row)));
        let widths = HashSet::<usize>::from_iter(rows.iter().map(|row| filled_width(row)));
        let keys = HashSet::<&String>::from_iter(rows.iter().map(|row| &row[0]));
        let uneven = rows.iter().filter(|row| row.len() != self.width).count();
        // A spreadsheet pads the shorter lines with empty fields.
        let has_gap = |row: &&Vec<String>| row[..filled_width(row)].iter().any(String::is_empty);
        let is_padded = widths.len() > 3
            && self.named_header.is_none()
            && !rows.iter().any(has_gap)
            && rows.iter().all(|row| row[0].contains(char::is_numeric));
        !has_column_names
            && keys.len() == rows.len()
            && widths.len() > 2
            && (4 * uneven > rows.len() || is_padded)
    }

    fn fit(&self) -> Fit {
        let is_blanks = self.separator == BLANKS;
        let has_value = |row: &&Vec<String>| {
            row.get(2).is_some_and(|cell| is_value(cell))
                && !(is_blanks && holds_separator(&row[..2]))
        };
        Fit {
            splits_something: self.agreeing > 0,
            has_named_header: self.named_header.is_some(),
            splits_most_rows: 2 * self.agreeing > self.rows.len(),
            has_values_after_ids: 2 * self.rows.iter().filter(has_value).count() > self.rows.len(),
            is_not_blanks: !is_blanks,
            agreeing: self.agreeing,
            is_tab: self.separator == "\t",
            width: self.width,
        }
    }

    fn plain_layout(&self, options: &Options<'_>, header: Option<usize>) -> Layout {
        let names = header.and_then(|at| self.rows.get(at)).cloned().unwrap_or_default();
        let (separator, quoting) = (self.separator.into(), options.quoting);
        let width = names.len().max(2);
        let dialect = Dialect {
            separator,
            quoting,
            fewest_cells: 0,
            most_cells: self.width,
            names,
            keeps_empty_rows: options.keeps_empty_rows,
        };
        let (title_rows, has_header) = (header.unwrap_or(0), header.is_some());
        Layout { dialect, title_rows, has_header, width, declared_rows: None }
    }

    fn one_column(self, options: &Options<'_>) -> Layout {
        let header = options.header.unwrap_or(options.expects_header).then_some(0);
        Layout { width: 1, ..Self { width: 1, ..self }.plain_layout(options, header) }
    }

    fn layout(&self, options: &Options<'_>) -> Result<Layout, String> {
        let header =
            self.named_header.map_or_else(|| self.other_header(options), |at| Ok(Some(at)))?;
        let remarks = || self.rows.iter().take_while(|row| is_remark(row)).count();
        let title_rows = header.unwrap_or_else(remarks);
        let body = &self.rows[title_rows + usize::from(header.is_some())..];
        if self.rows[..title_rows].iter().any(|row| is_like(row, body.first())) {
            return Err("has rows of data above its header; move the header to the top".into());
        }
        let layout = self.plain_layout(options, header);
        let usual = body.iter().filter(|row| row.len() == self.width);
        let filled = usual.map(|row| filled_width(row)).max().unwrap_or(self.width).max(2);
        let earlier = options.earlier_width.filter(|width| (filled..=self.width).contains(width));
        let width = if header.is_some() { layout.width } else { earlier.unwrap_or(filled) };
        Ok(Layout { title_rows, width, ..layout })
    }

    /// Words above numbers are a header even if none of them is known, and must not pass as ids.
    fn other_header(&self, options: &Options<'_>) -> Result<Option<usize>, String> {
        let is_full = |row: &Vec<String>| row.len() == self.width && filled_width(row) > 1;
        let Some(at) = self.rows.iter().position(is_full) else { return Ok(None) };
        if let Some(has_header) = options.header {
            return Ok(has_header.then_some(at));
        }
        let first = &self.rows[at];
        let body: Vec<_> = self.rows[at + 1..].iter().filter(|row| is_full(row)).collect();
        let is_above = |column: usize, test: fn(&str) -> bool| {
            let passing = body.iter().filter(|row| test(&row[column])).count();
            !first[column].is_empty()
                && !test(&first[column])
                && passing > 0
                && 10 * passing >= 9 * body.len()
        };
        let recurs = |column: usize| body.iter().any(|row| row[column] == first[column]);
        let is_known =
            |at: usize| options.hints.is_some_and(|it| it.is_name(&first[at])) && !recurs(at);
        // pandas names columns 0, 1, 2, after an unnamed one if it writes its index.
        let numbered = first.strip_prefix(&[String::new()]).unwrap_or(first);
        if options.guesses_header
            && (0..).zip(numbered).all(|(number, name): (u32, _)| *name == number.to_string())
        {
            let is_header = numbered.len() < first.len() || is_numbered_header(first, &body)?;
            return Ok(is_header.then_some(at));
        }
        let above_codes = (0..self.width)
            .filter(|&at| is_above(at, |cell| cell.contains(char::is_numeric)) && !recurs(at));
        let is_header = !first.iter().any(|cell| is_value(cell))
            && (options.expects_header
                || (0..self.width).any(|at| is_known(at) || is_above(at, is_value))
                || options.guesses_header && above_codes.count() > 1 && body.len() > 4);
        Ok(is_header.then_some(at))
    }
}

/// Whether a first row of `0,1,2` is unlike the rows below it.
fn is_numbered_header(first: &[String], body: &[&Vec<String>]) -> Result<bool, String> {
    let column = |at: usize| body.iter().map(move |row| &row[at]).filter(|cell| !cell.is_empty());
    // It is `None` for a column with anything but whole numbers.
    let smallest = |at| column(at).map(|cell| cell.parse::<u64>().ok()).min().unwrap_or(Some(0));
    let is_odd = |at: usize| smallest(at).is_none_or(|smallest| at > 1 && smallest > 1000);
    let keys_repeat = 2 * HashSet::<&String>::from_iter(column(0)).len() <= body.len();
    let is_lone = column(0).all(|key| key != "0") && (smallest(0) > Some(1) || keys_repeat);
    match !body.is_empty() && (is_lone || (0..first.len()).any(is_odd)) {
        false if first.len() > 2 && !body.is_empty() => {
            let rows = Vec::from_iter(
                [first]
                    .into_iter()
                    .chain(body.iter().take(2).map(|row| &row[..]))
                    .map(|row| row.join(",")),
            );
            Err(format!(
                "starts with {}, of which the first could be a header or a row; use --set \
                 data.header=true or --set data.header=false",
                listed(&rows)
            ))
        }
        is_header => Ok(is_header),
    }
}

/// A comment, or words in one cell. An id may start with `#` too, but not with `# `.
fn is_remark(row: &[String]) -> bool {
    let is_alone = filled_width(row) == 1 && (row[0].starts_with('#') || row[0].contains(' '));
    is_alone || ["#", "%"].contains(&row[0].split(' ').next().unwrap_or_default())
}

fn holds_separator(cells: &[String]) -> bool {
    cells.iter().any(|cell| SEPARATORS[..5].iter().any(|(separator, _)| cell.contains(separator)))
}

/// The number of cells, less empty ones at the end.
pub(crate) fn filled_width(row: &[String]) -> usize {
    row.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
}

/// Whether `row` has numbers just where a row of data has them, and starts as that does.
fn is_like(row: &[String], data: Option<&Vec<String>>) -> bool {
    let shape = |row: &[String]| Vec::from_iter(row.iter().map(|c| (c.is_empty(), is_value(c))));
    let is_label = row[0].ends_with(':') || row[0].starts_with('#');
    !is_label
        && row.iter().any(|cell| is_value(cell))
        && data.is_some_and(|data| shape(data) == shape(row))
}
