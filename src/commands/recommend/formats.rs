//! Recommendations as a table, CSV or JSON Lines. In each, users' text stays text.

use std::fmt::Write;
use std::sync::OnceLock;

use serde_json::Value;
use sparsemill_core::text::{csv_cell, escape_json_controls, printable};

use crate::answers::{Answer, Listing};
use crate::cli::Format;

/// A longer id pushes the rest of its own line along.
const MAX_COLUMN_CHARS: usize = 40;
const POPULAR: &str = "popular";

pub struct Printer<'a> {
    format: Format,
    listing: &'a Listing<'a>,
    /// Of the table's columns for the subject and the item.
    widths: [usize; 2],
    /// What comes before and after an item's score. It is the same wherever the item is listed.
    around_score: Vec<OnceLock<[String; 2]>>,
}

impl<'a> Printer<'a> {
    pub fn new(format: Format, listing: &'a Listing) -> Self {
        let width = |ids: &mut dyn Iterator<Item = &str>| {
            ids.map(|id| id.chars().count()).fold("item".len(), usize::max).min(MAX_COLUMN_CHARS)
        };
        let items = listing.items();
        let widths = [
            width(&mut listing.ids().iter().copied().chain(listing.column())),
            width(&mut (0..items.count()).map(|row| items.id(row))),
        ];
        Self { format, listing, widths, around_score: vec![OnceLock::new(); items.count()] }
    }

    pub fn header(&self) -> String {
        if self.format == Format::Json {
            return String::new();
        }
        let subject = self.subject_cell(self.listing.column().unwrap_or_default());
        let [before, after] = self.cells_around_score("item", Some("title"));
        let [rank, score] = if self.format == Format::Csv { [0, 0] } else { [4, POPULAR.len()] };
        format!("{subject}{:>rank$}{before}{:>score$}{after}", "rank", "score")
    }

    pub fn append(&self, Answer { id, is_known, items }: &Answer, text: &mut String) {
        let items = items.iter().map(|&(row, score)| {
            let around = self.around_score[row as usize].get_or_init(|| {
                let (item, title) = self.listing.item(row);
                self.cells_around_score(item, title)
            });
            (around, score as f32)
        });
        if self.format == Format::Json {
            let subject = self.listing.column().map(|name| format!("\"{name}\":{},", json(id)));
            _ = write!(text, "{{{}\"known\":{is_known},\"items\":[", subject.unwrap_or_default());
            let mut number = Vec::new();
            for (at, ([before, after], score)) in items.enumerate() {
                number.clear();
                _ = serde_json::to_writer(&mut number, &score);
                let number = str::from_utf8(&number).unwrap_or_default();
                text.extend([if at == 0 { "" } else { "," }, before, number, after]);
            }
            return *text += "]}\n";
        }
        let (subject, width) = (self.subject_cell(id), POPULAR.len());
        for (([before, after], score), rank) in items.zip(1usize..) {
            _ = match (self.format, is_known) {
                (Format::Csv, true) => write!(text, "{subject}{rank}{before}{score}{after}"),
                (Format::Csv, false) => write!(text, "{subject}{rank}{before}{after}"),
                (_, true) => write!(text, "{subject}{rank:>4}{before}{score:>width$.3}{after}"),
                (_, false) => write!(text, "{subject}{rank:>4}{before}{POPULAR}{after}"),
            };
        }
    }

    /// With the gap after it.
    fn subject_cell(&self, id: &str) -> String {
        match (self.listing.column(), self.format) {
            (None, _) => String::new(),
            (_, Format::Csv) => format!("{},", csv_cell(&printable(id))),
            _ => format!("{:width$}  ", printable(id), width = self.widths[0]),
        }
    }

    fn cells_around_score(&self, item: &str, title: Option<&str>) -> [String; 2] {
        if self.format == Format::Json {
            let title = title.map(|title| format!(",\"title\":{}", json(title)));
            return [
                format!("{{\"item\":{},\"score\":", json(item)),
                title.unwrap_or_default() + "}",
            ];
        }
        let title = self.listing.has_titles().then(|| printable(title.unwrap_or_default()));
        let item = printable(item);
        if self.format == Format::Csv {
            let title = title.map(|title| format!(",{}", csv_cell(&title)));
            return [format!(",{},", csv_cell(&item)), title.unwrap_or_default() + "\n"];
        }
        let title = format!("  {}", title.unwrap_or_default());
        [format!("  {item:width$}  ", width = self.widths[1]), title.trim_end().to_owned() + "\n"]
    }
}

fn json(text: &str) -> String {
    escape_json_controls(&Value::from(text).to_string())
}
