//! A part as a table: its columns' names, a sample, and then all its rows in batches.

use std::sync::{Arc, OnceLock};

use encoding_rs::{Encoding, UTF_8};
use sparsemill_core::settings::Quoting;

use crate::arrow::{self, Arrays};
use crate::batch::{Batch, PassedOver, Shape};
use crate::bytes::peek;
use crate::dialect::{self, Layout, Options, filled_width};
use crate::json::{self, Framing};
use crate::records::{Dialect, Split};
use crate::text::{self, Block, Blocks};
use crate::{Error, Part, map_in_order};

const SAMPLE_ROWS: usize = 8192;
/// How files start that are no tables, and what to say of each.
const OTHER_FORMS: [(&[&[u8]], &str); 12] = [
    (&[b"version https://git-lfs"], "is a Git LFS pointer, and not the data; run `git lfs pull`"),
    (&[b"/annex/objects/"], "is a git-annex pointer, and not the data; run `git annex get`"),
    (
        &[b"<!DOCTYPE", b"<!doctype", b"<html", b"<HTML", b"<?xml", b"<table"],
        "is a web page or XML, and not a table; download the raw file, or save the table as CSV",
    ),
    (
        &[b"{'", b"{u'", b"[{'", b"[{u'"],
        "holds Python dicts, which are not JSON; read each with ast.literal_eval, and write it with json.dumps",
    ),
    (
        &[b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"],
        "is a Python pickle; save the table as Parquet or CSV",
    ),
    (
        &[b"\x93NUMPY", b"\x89HDF", b"MATLAB "],
        "is a NumPy, HDF5 or MATLAB file; save it as Parquet or CSV",
    ),
    (&[b"SQLite format 3", b"-- MySQL dump", b"PGDMP"], "is a database; export the table as CSV"),
    (
        &[b"Obj\x01", b"ORC\n", b"FEA1\0"],
        "is an Avro, ORC or old Feather file; save it as Parquet or CSV",
    ),
    (&[b"%PDF-"], "is a PDF; export the table as CSV"),
    (&[b"\xff\xfe\0\0", b"\0\0\xfe\xff"], "is UTF-32; save it as UTF-8"),
    (
        &[b"7z\xbc\xaf", b"Rar!\x1a", b"\x04\x22\x4d\x18", b"\x1f\x9d"],
        "is packed with 7-Zip, RAR, lz4 or compress; unpack it",
    ),
    (
        &[b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"],
        "is packed again within a packed file; unpack it",
    ),
];

/// How a part was read.
#[derive(Clone, Default)]
pub struct Form {
    /// `text`, `Matrix Market`, `a sheet`, `JSON Lines`, `JSON`, `Parquet` or `Arrow`.
    pub format: &'static str,
    /// It is sure only once all the rows have been read.
    pub encoding: Option<&'static str>,
    pub line_ends: Option<&'static str>,
    pub separator: Option<String>,
    pub has_header: bool,
    pub passed_over: PassedOver,
}

pub struct Table<'a> {
    pub form: Form,
    /// For each column; empty for one that has none. A ragged table has those of its header.
    pub names: Vec<String>,
    /// The columns from this one on come from inner objects, or from the names of folders.
    pub first_derived: usize,
    shape: Shape,
    source: Source<'a>,
}

enum Source<'a> {
    Text(Text<'a>, Layout),
    Json(Text<'a>),
    Arrays(Arrays<'a>),
}

struct Text<'a> {
    /// It starts at the first row, after `lines_before`.
    head: Block,
    lines_before: u32,
    blocks: Blocks<'a>,
    encoding: &'a OnceLock<&'static Encoding>,
}

impl Part {
    /// `None` for a part with nothing in it.
    pub fn read<T, E: From<Error>>(
        &self,
        options: &Options<'_>,
        read: impl FnOnce(Table<'_>) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        let (mut options, encoding) = (*options, OnceLock::new());
        if self.is_sheet {
            (options.separator, options.encoding, options.quoting) =
                (Some("\t"), Some("utf-8"), Quoting::Csv);
        }
        self.with_bytes(|bytes| {
            let (start, bytes) = self.checked(peek(bytes, 64))?;
            if let Some(format) = arrow::format_of(&start) {
                let arrays = Arrays::open(self, format)?;
                let form = Form { format, has_header: true, ..Form::default() };
                return read(self.table(form, arrays.names.clone(), Source::Arrays(arrays)))
                    .map(Some);
            }
            self.refuse_other_forms(&start)?;
            let bytes = text::decoded(self, bytes, options.encoding, &encoding)?;
            let (start, bytes) = self.checked(peek(bytes, 4096))?;
            self.refuse_other_forms(&start)?;
            let framing = json::framing(&start).filter(|_| options.separator.is_none());
            let mut blocks = Blocks::new(
                self,
                json::as_lines(bytes, framing.unwrap_or(Framing::Lines)),
                &encoding,
            );
            blocks.legacy_encoding = options.legacy_encoding;
            let head = blocks.next().transpose()?.unwrap_or_default();
            let text = Text { head, lines_before: 0, blocks, encoding: &encoding };
            let table = self.text_table(text, framing, &options);
            table.map_err(|problem| Error::unusable(&self.place, problem))?.map(read).transpose()
        })
    }

    fn refuse_other_forms(&self, start: &[u8]) -> Result<(), Error> {
        let starts = |mark: &&[u8]| start.trim_ascii_start().starts_with(mark);
        let form = OTHER_FORMS.iter().find(|(marks, _)| marks.iter().any(starts));
        form.map_or(Ok(()), |(_, problem)| Err(Error::unusable(&self.place, *problem)))
    }

    fn text_table<'a>(
        &self,
        mut text: Text<'a>,
        framing: Option<Framing>,
        options: &Options<'_>,
    ) -> Result<Option<Table<'a>>, String> {
        let head = &text.head.text;
        if head.contains(&0) {
            return Err("holds zero bytes, so it is binary or damaged; export it as CSV, or set data.encoding if it is UTF-16".into());
        }
        let line_ends = Some(match memchr::memchr2(b'\r', b'\n', head).map(|at| &head[at..]) {
            Some([b'\r', b'\n', ..]) => "CRLF",
            Some([b'\r', ..]) => "CR",
            _ => "LF",
        });
        if let Some(framing) = framing {
            let (names, first_derived) = json::names(&text.head)?;
            let format = if framing == Framing::Lines { "JSON Lines" } else { "JSON" };
            let form = Form { format, line_ends, has_header: true, ..Form::default() };
            return Ok((!names.is_empty())
                .then(|| Table { first_derived, ..self.table(form, names, Source::Json(text)) }));
        }
        let (format, layout) = match head.starts_with(b"%%MatrixMarket") {
            true => ("Matrix Market", Some(dialect::matrix_market(&text.head)?)),
            false => (
                if self.is_sheet { "a sheet" } else { "text" },
                dialect::detect(&mut text.head, options)?,
            ),
        };
        let Some(mut layout) = layout else { return Ok(None) };
        let Layout { dialect, title_rows, has_header, width, .. } = &mut layout;
        let unchecked = Dialect { names: Vec::new(), keeps_empty_rows: false, ..dialect.clone() };
        let Split { batch, rest, .. } =
            unchecked.split(text.head.clone(), *title_rows + usize::from(*has_header));
        text.head.text.drain(..rest.start);
        text.lines_before = batch.lines;
        let notes = (*title_rows + batch.bad_rows.len()) as u64;
        let separator = (format == "text").then(|| dialect.separator.clone());
        let (has_header, passed_over) = (*has_header, PassedOver { notes, ..batch.passed_over });
        let form = Form { format, encoding: None, line_ends, separator, has_header, passed_over };
        let mut names = dialect.names.clone();
        names.resize(*width, String::new());
        if !options.is_ragged {
            dialect.fewest_cells = if has_header { filled_width(&names) } else { *width };
        }
        Ok(Some(self.table(form, names, Source::Text(text, layout))))
    }

    fn table<'a>(&self, form: Form, mut names: Vec<String>, source: Source<'a>) -> Table<'a> {
        let is_ragged =
            matches!(&source, Source::Text(_, layout) if layout.dialect.fewest_cells == 0);
        let partitions =
            self.partitions().into_iter().filter(|(key, _)| !is_ragged && !names.contains(key));
        let (keys, constants): (Vec<_>, _) = partitions.unzip();
        let has_lines = matches!(form.format, "text" | "Matrix Market" | "JSON Lines");
        let (place, unit) = (self.place.clone(), if has_lines { "line" } else { "row" });
        let shape =
            Shape { place, unit, slots: Vec::new(), first_constant: names.len(), constants };
        names.extend(keys);
        Table { form, names, first_derived: shape.first_constant, shape, source }
    }
}

impl Table<'_> {
    /// The first rows that are sound, with each cell trimmed and a time in ISO 8601.
    pub fn sample(&self) -> Result<Vec<Vec<String>>, Error> {
        let (width, constants) = (self.shape.first_constant, &self.shape.constants);
        let (batch, is_ragged) = match &self.source {
            Source::Text(text, Layout { dialect, .. }) => {
                (dialect.split(text.head.clone(), SAMPLE_ROWS).batch, dialect.fewest_cells == 0)
            }
            Source::Json(text) => {
                let keys = Vec::from_iter(self.names[..width].iter().map(String::as_str));
                (json::split(&text.head, &keys, SAMPLE_ROWS).batch, false)
            }
            Source::Arrays(arrays) => (arrays.sample()?, false),
        };
        let mut rows = batch.plain_rows();
        for row in rows.iter_mut().filter(|_| !is_ragged) {
            row.resize(width, String::new());
            row.extend_from_slice(constants);
        }
        Ok(rows)
    }

    /// Reads the `columns` of all the rows. `work` runs on all cores, and then `consume` gets each
    /// batch and its result in the file's order. Only by then does a batch know its line numbers.
    pub fn for_each<T: Send, E: From<Error>>(
        self,
        columns: &[usize],
        work: impl Fn(&Batch) -> T + Sync,
        mut consume: impl FnMut(&Batch, T) -> Result<(), E>,
    ) -> Result<Form, E> {
        let Self { mut form, names, mut shape, source, .. } = self;
        let stored = Vec::from_iter((0..shape.first_constant).filter(|at| columns.contains(at)));
        let keys = Vec::from_iter(stored.iter().map(|&at| names[at].as_str()));
        let mut lines = 0;
        match &source {
            Source::Text(text, _) => lines = text.lines_before.into(),
            _ => {
                shape.slots = (0..shape.first_constant)
                    .map(|at| stored.partition_point(|&it| it < at))
                    .collect()
            }
        }
        let (shape, mut rows) = (Arc::new(shape), 0);
        let worked = |mut split: Split| {
            split.batch.shape = Arc::clone(&shape);
            (work(&split.batch), split)
        };
        let mut deliver = |(result, Split { mut batch, fault, .. }): (T, Split)| {
            batch.lines_before = lines;
            lines += u64::from(batch.lines);
            rows += (batch.rows() + batch.bad_rows.len()) as u64;
            form.passed_over += batch.passed_over;
            consume(&batch, result)?;
            fault.map_or(Ok(()), |problem| Err(E::from(batch.location(batch.lines).fault(problem))))
        };
        let encoding = match source {
            Source::Arrays(arrays) => {
                let work = |batch: Result<_, Error>| {
                    batch.map(|it| worked(arrow::split(&it, &keys, false)))
                };
                return map_in_order(arrays.batches(&stored)?, work, |done| deliver(done?))
                    .map(|()| form);
            }
            Source::Json(Text { head, blocks, encoding, .. }) => {
                let work = |block: Result<_, Error>| {
                    block.map(|it| worked(json::split(&it, &keys, usize::MAX)))
                };
                map_in_order([Ok(head)].into_iter().chain(blocks), work, |done| deliver(done?))?;
                encoding
            }
            Source::Text(
                Text { head, blocks, encoding, .. },
                Layout { mut dialect, declared_rows, .. },
            ) => {
                dialect.require(stored.last().map_or(0, |last| last + 1));
                let split =
                    |block: Block| (block.is_last, worked(dialect.split(block, usize::MAX)));
                // A block is split as if it began with a row. If a quoted cell of the block before
                // goes on in it, it is split again, together with the start of that row.
                let mut begun = Vec::new();
                map_in_order(
                    [Ok(head)].into_iter().chain(blocks),
                    |block| block.map(split),
                    |done| {
                        let (is_last, mut done) = done?;
                        if !begun.is_empty() {
                            begun.extend_from_slice(&done.1.batch.bytes[..done.1.rest.end]);
                            done = split(Block { text: std::mem::take(&mut begun), is_last }).1;
                        }
                        begun.extend_from_slice(&done.1.batch.bytes[done.1.rest.clone()]);
                        deliver(done)
                    },
                )?;
                if let Some(declared) = declared_rows.filter(|&declared| declared != rows) {
                    let problem = format!("has {rows} entries, but says {declared}; get it again");
                    return Err(Error::unusable(&shape.place, problem).into());
                }
                encoding
            }
        };
        let encoding = (form.format != "a sheet").then(|| encoding.get().unwrap_or(&UTF_8).name());
        Ok(Form { encoding, ..form })
    }
}
