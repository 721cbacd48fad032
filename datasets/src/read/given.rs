//! The three-file split of He et al. (2017), "Neural Collaborative Filtering".

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sparsemill_core::settings::{DataLayout, DataSettings, Holdout, MinRating, TableSettings};

use super::delimited::DelimitedRows;
use super::layout::Layout;
use super::locate::{HeldOutFiles, file_name};
use super::names::Role;
use super::part::Part;
use super::records::Records;
use super::rows::{Rows, Step, parse_id};
use super::table::Table;
use super::text::{Text, with_text};
use crate::builder::Split;
use crate::error::shown;
use crate::interactions::{Interactions, LATEST, Row, WeightedRow};
use crate::{DataError, Dataset};

struct TestCase {
    item: u32,
    negatives: Vec<u32>,
}

/// By user.
type Cases = BTreeMap<u32, TestCase>;

const SAME_SPLIT: &str = "take both test files from the same split";

pub(super) fn parse(
    files: &[PathBuf; 3],
    held_out: &HeldOutFiles,
    settings: &DataSettings,
) -> Result<Dataset, DataError> {
    let [train, test, negatives] = files;
    let misfit = match (settings.min_rating, &settings.holdout, settings.table.layout) {
        (MinRating::AtLeast(_), ..) => Some("data.min_rating"),
        (_, Holdout::File(_), _) => Some("data.test"),
        (_, Holdout::Share(_) | Holdout::After(_), _) => Some("data.holdout"),
        (.., DataLayout::Lists) => Some("data.layout"),
        _ => None,
    };
    if let Some(key) = misfit {
        let problem = format!("is part of a split, which is used as given; remove {key}");
        return Err(DataError::unusable(train.display(), problem));
    }
    let settings = &DataSettings { min_rating: MinRating::None, ..settings.clone() };
    let (train, encoding) = ([Part::file(train)], settings.table.encoding.as_deref());
    let Table { mut all, summary, .. } = Table::read(&train, held_out, settings)?;
    let (mut cases, _) = with_text(&Part::file(test), encoding, |text| {
        read_test_pairs(text, &settings.table, &mut all)
    })?;
    read_negatives(negatives, encoding, &file_name(test), &mut all, &mut cases)?;
    let split = if settings.has_test() { Split::Test } else { Split::Train };
    for (user, TestCase { item, negatives }) in cases {
        all.rows.push(Row { user, item, time: LATEST, split });
        all.weights.extend(summary.weighted.then_some(WeightedRow { user, item, weight: 1.0 }));
        all.negatives.insert(user, negatives);
    }
    Ok(all.into_dataset(settings, summary))
}

/// A bad row here is never skipped, since that would quietly change the test.
fn read_test_pairs(
    mut text: Text<'_>,
    settings: &TableSettings,
    all: &mut Interactions,
) -> Result<Cases, DataError> {
    let Some(layout) = Layout::detect(&mut text, settings, None)? else {
        return Err(DataError::unusable(text.place, "is empty; it needs the test pairs"));
    };
    let (mut rows, mut cases) = (DelimitedRows::new(text, &layout)?, Cases::new());
    loop {
        let step = rows.advance()?;
        let fault = |problem| rows.location().fault(format!("{problem}; correct the row"));
        match step {
            Step::Row => {}
            Step::Header => continue,
            Step::Bad(problem) => return Err(fault(problem)),
            Step::End => return Ok(cases),
        }
        let user = all.users.code(rows.id(Role::User, layout.columns.user).map_err(fault)?.0);
        let item = all.items.code(rows.id(Role::Item, layout.columns.item).map_err(fault)?.0);
        if cases.insert(user, TestCase { item, negatives: Vec::new() }).is_some() {
            let user = all.users.name(user);
            return Err(rows
                .location()
                .fault(format!("user {user:?} has a second test item; keep one")));
        }
    }
}

fn read_negatives(
    path: &Path,
    encoding: Option<&str>,
    test_name: &str,
    all: &mut Interactions,
    cases: &mut Cases,
) -> Result<(), DataError> {
    with_text(&Part::file(path), encoding, |text| {
        let mut rows = Records::new(text.into_lines(), "\t");
        while rows.advance()? {
            let (user, listed) = parse_list(&rows, all)
                .map_err(|problem| rows.location().fault(format!("{problem}; correct the row")))?;
            let fault =
                |problem| rows.location().fault(format!("{} {problem}", shown(rows.field(0))));
            match cases.get_mut(&user).filter(|case| case.item == listed.item) {
                Some(case) if case.negatives.is_empty() => *case = listed,
                Some(_) => return Err(fault("has a second list; keep one".into())),
                None => return Err(fault(format!("is not a pair in {test_name}; {SAME_SPLIT}"))),
            }
        }
        Ok(())
    })?;
    let Some((&user, _)) = cases.iter().find(|(_, case)| case.negatives.is_empty()) else {
        return Ok(());
    };
    let user = all.users.name(user);
    let problem = format!("has no list for user {user:?} of {test_name}; {SAME_SPLIT}");
    Err(DataError::unusable(path.display(), problem))
}

/// A row is `(user,item)` and then the negatives.
fn parse_list(row: &Records<'_>, all: &mut Interactions) -> Result<(u32, TestCase), String> {
    let malformed = || {
        format!("expected (user,item) and negatives with tabs between, found {}", shown(row.raw()))
    };
    let pair = str::from_utf8(row.field(0)).ok();
    let (user, item) = pair
        .and_then(|pair| pair.strip_prefix('(')?.strip_suffix(')')?.split_once(','))
        .ok_or_else(malformed)?;
    let user = all.users.code(parse_id("user", user.as_bytes())?);
    let mut code = |field: &[u8]| Ok(all.items.code(parse_id("item", field)?));
    // Python prints a pair with a space in it, and some scripts end the line with a tab.
    let item = code(item.trim_start().as_bytes())?;
    let listed = row.fields().skip(1).filter(|field| !field.is_empty());
    let negatives = listed.map(code).collect::<Result<Vec<u32>, String>>()?;
    if negatives.is_empty() || row.is_misquoted() {
        return Err(malformed());
    }
    Ok((user, TestCase { item, negatives }))
}
