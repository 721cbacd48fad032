//! Recommendations as a table, CSV or JSON Lines. In each, users' text stays text.

use std::collections::HashMap;

use serde::Serialize;
use sparsemill_core::text::{csv_cell, escape_json_controls, printable};
use sparsemill_family::folder::Ids;

use crate::cli::Format;

/// A longer id pushes the rest of its own line along.
const MAX_COLUMN_CHARS: usize = 40;
const POPULAR: &str = "popular";

pub struct Answer<'a> {
    pub user: &'a str,
    pub is_known: bool,
    pub items: &'a [(u32, f64)],
}

#[derive(Serialize)]
struct JsonLine<'a> {
    user: &'a str,
    known: bool,
    items: Vec<JsonItem<'a>>,
}

#[derive(Serialize)]
struct JsonItem<'a> {
    item: &'a str,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    title: Option<&'a str>,
}

pub struct Printer<'a> {
    format: Format,
    items: &'a Ids,
    titles: &'a HashMap<String, String>,
    /// Of the table's columns for the user and the item.
    widths: [usize; 2],
}

impl<'a> Printer<'a> {
    pub fn new(
        format: Format,
        users: &[&str],
        items: &'a Ids,
        titles: &'a HashMap<String, String>,
    ) -> Self {
        let width = |ids: &mut dyn Iterator<Item = &str>| {
            ids.map(|id| id.chars().count()).fold("user".len(), usize::max).min(MAX_COLUMN_CHARS)
        };
        let widths = [
            width(&mut users.iter().copied()),
            width(&mut (0..items.count()).map(|row| items.id(row))),
        ];
        Self { format, items, titles, widths }
    }

    pub fn header(&self) -> String {
        match self.format {
            Format::Json => String::new(),
            _ => self.line(["user", "rank", "item", "score", "title"]),
        }
    }

    pub fn append(&self, Answer { user, is_known, items }: &Answer, text: &mut String) {
        let items = items.iter().map(|&(row, score)| {
            let item = self.items.id(row as usize);
            JsonItem { item, score: score as f32, title: self.titles.get(item).map(String::as_str) }
        });
        if self.format == Format::Json {
            let line = JsonLine { user, known: *is_known, items: items.collect() };
            *text +=
                &(escape_json_controls(&serde_json::to_string(&line).unwrap_or_default()) + "\n");
            return;
        }
        for (JsonItem { item, score, title }, rank) in items.zip(1usize..) {
            let score = match (self.format, is_known) {
                (Format::Csv, true) => score.to_string(),
                (Format::Csv, false) => String::new(),
                (_, true) => format!("{score:.3}"),
                (_, false) => POPULAR.into(),
            };
            *text += &self.line([user, &rank.to_string(), item, &score, title.unwrap_or_default()]);
        }
    }

    fn line(&self, cells: [&str; 5]) -> String {
        let cells = cells.map(printable);
        let cells = &cells[..if self.titles.is_empty() { 4 } else { 5 }];
        if self.format == Format::Csv {
            return Vec::from_iter(cells.iter().map(|cell| csv_cell(cell))).join(",") + "\n";
        }
        let ([user_width, item_width], score_width) = (self.widths, POPULAR.len());
        let (user, rank, item, score, title) =
            (&cells[0], &cells[1], &cells[2], &cells[3], cells[4..].concat());
        let line = format!(
            "{user:user_width$}  {rank:>4}  {item:item_width$}  {score:>score_width$}  {title}"
        );
        line.trim_end().to_owned() + "\n"
    }
}
