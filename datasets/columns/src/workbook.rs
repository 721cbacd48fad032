//! The sheets of a workbook as text with tabs, so that they are read by the rules for text.

use std::io::{self, BufWriter, Write};

use calamine::{Data, Reader, SheetType, SheetVisible, Sheets};

use crate::bytes::Slice;
use crate::error::{Error, guarded};

/// A spreadsheet keeps 15 digits of a number.
const SMALLEST_ROUNDED: f64 = 1e15;
const FORMAT: &str = "a workbook without a password";

/// Each visible sheet that has cells, by name. `check` is given the bytes of text so far.
pub(crate) fn sheets(
    place: &str,
    file: Slice,
    check: &dyn Fn(u64) -> io::Result<()>,
) -> Result<Vec<(String, Slice)>, Error> {
    let mut book = guarded(place, FORMAT, || calamine::open_workbook_auto_from_rs(file))?;
    let (mut sheets, mut text_bytes) = (Vec::new(), 0);
    for sheet in book.sheets_metadata().to_vec() {
        if (sheet.typ, sheet.visible) != (SheetType::WorkSheet, SheetVisible::Visible) {
            continue;
        }
        // Each line is kept with the number of tabs in it.
        let mut lines = Vec::<(String, u32)>::new();
        let mut add = |(row, column): (u32, u32), cell: &Data| {
            let Some(text) = text_of(cell) else { return Ok(()) };
            let gap = (row as usize + 1).saturating_sub(lines.len());
            let tabs = column.saturating_sub(lines.get(row as usize).map_or(0, |line| line.1));
            text_bytes += (text.len() + gap * size_of::<(String, u32)>()) as u64 + u64::from(tabs);
            check(text_bytes)?;
            lines.resize(lines.len() + gap, Default::default());
            let line = &mut lines[row as usize];
            line.0.extend([&*"\t".repeat(tabs as usize), &text]);
            line.1 += tabs;
            Ok(())
        };
        guarded(place, FORMAT, || each_cell(&mut book, &sheet.name, &mut add))?;
        let Some(tabs) = lines.iter().map(|line| line.1).max() else { continue };
        text_bytes += lines.iter().map(|line| u64::from(tabs - line.1)).sum::<u64>();
        check(text_bytes).map_err(|cause| Error::damaged(place, cause))?;
        let write = || {
            let mut file = BufWriter::new(tempfile::tempfile()?);
            for (line, own_tabs) in &lines {
                writeln!(file, "{line}{}", "\t".repeat((tabs - own_tabs) as usize))?;
            }
            Slice::of(file.into_inner()?)
        };
        sheets.push((sheet.name, write().map_err(Error::Scratch)?));
    }
    Ok(sheets)
}

fn each_cell(
    book: &mut Sheets<Slice>,
    sheet: &str,
    add: &mut impl FnMut((u32, u32), &Data) -> io::Result<()>,
) -> Result<(), calamine::Error> {
    // A range has room for every empty cell, and an .xlsx sheet can be vast.
    if let Sheets::Xlsx(book) = book {
        let mut cells = book.worksheet_cells_reader(sheet)?;
        while let Some(cell) = cells.next_cell()? {
            add(cell.get_position(), &cell.get_value().clone().into())?;
        }
        return Ok(());
    }
    let range = book.worksheet_range(sheet)?;
    let top = range.start().map_or(0, |(row, _)| row);
    let mut cells = range.used_cells();
    Ok(cells.try_for_each(|(row, column, cell)| add((top + row as u32, column as u32), cell))?)
}

/// As a spreadsheet saves the cell in a text file, but with a date in ISO 8601.
fn text_of(cell: &Data) -> Option<String> {
    Some(match cell {
        Data::Empty => return None,
        Data::String(text) if text.contains(['"', '\t', '\r', '\n']) => {
            format!("\"{}\"", text.replace('"', "\"\""))
        }
        Data::Float(number) if number.abs() >= SMALLEST_ROUNDED => {
            format!("{number:E}").replace('E', "E+")
        }
        Data::DateTime(time) if time.is_datetime() => {
            let (year, month, day, hour, minute, second, milli) = time.to_ymd_hms_milli();
            let date = format!("{year:04}-{month:02}-{day:02} ");
            let date = if time.as_f64() < 1.0 { "" } else { &date };
            format!("{date}{hour:02}:{minute:02}:{second:02}.{milli:03}")
        }
        other => other.to_string(),
    })
}
