//! The three-file split of He et al. (2017), "Neural Collaborative Filtering".

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sparsemill_columns::{Batch, Options, shown};
use sparsemill_core::settings::{DataLayout, DataSettings, Holdout, MinRating, TableSettings};

use super::columns::{self, Columns, KnownNames};
use super::locate::{HeldOutFiles, file_name};
use super::names::Role;
use super::parts::one_file;
use super::roles;
use super::rows::{each_row, id_in, parse_id};
use super::table::Table;
use crate::builder::Split;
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
    let (train, encoding) = ([one_file(train)], settings.table.encoding.as_deref());
    let Table { mut all, mut summary, .. } = Table::read(&train, held_out, settings)?;
    let mut cases = read_test_pairs(test, &settings.table, &mut all)?;
    read_negatives(negatives, encoding, &file_name(test), &mut all, &mut cases)?;
    let split = if settings.has_test() { Split::Test } else { Split::Train };
    for (user, TestCase { item, negatives }) in cases {
        all.rows.push(Row::new(user, item, LATEST, split, 0));
        summary.rows_read += 1;
        all.weights.extend(summary.weighted.then_some(WeightedRow { user, item, weight: 1.0 }));
        all.negatives.insert(user, negatives);
    }
    Ok(all.into_dataset(settings, summary))
}

/// A bad row here is never skipped, since that would quietly change the test.
fn read_test_pairs(
    path: &Path,
    settings: &TableSettings,
    all: &mut Interactions,
) -> Result<Cases, DataError> {
    let (part, mut cases) = (one_file(path), Cases::new());
    let options = Options { hints: Some(&KnownNames(settings)), ..columns::options(settings) };
    let read = part.read(&options, |table| {
        let Columns { user, item, .. } = roles::assign(&table, settings, &part.place)?;
        each_row(table, &[user, item], |batch, row| {
            let id = |role, at| {
                id_in(role, batch.cell(row, at)).map_err(|it| format!("{it}; correct the row"))
            };
            let (user, item) =
                (all.users.code(id(Role::User, user)?), all.items.code(id(Role::Item, item)?));
            match cases.insert(user, TestCase { item, negatives: Vec::new() }) {
                Some(_) => {
                    Err(format!("user {:?} has a second test item; keep one", all.users.name(user)))
                }
                None => Ok(()),
            }
        })
    })?;
    read.map(|()| cases)
        .ok_or_else(|| DataError::unusable(part.place, "is empty; it needs the test pairs"))
}

fn read_negatives(
    path: &Path,
    encoding: Option<&str>,
    test_name: &str,
    all: &mut Interactions,
    cases: &mut Cases,
) -> Result<(), DataError> {
    let options =
        Options { separator: Some("\t"), encoding, is_ragged: true, ..Options::default() };
    one_file(path).read(&options, |table| {
        each_row(table, &[], |batch, row| {
            let (user, listed) = parse_list(batch, row, all)
                .map_err(|problem| format!("{problem}; correct the row"))?;
            let pair = || shown(&batch.cell(row, 0).text());
            match cases.get_mut(&user).filter(|case| case.item == listed.item) {
                Some(case) if case.negatives.is_empty() => *case = listed,
                Some(_) => return Err(format!("{} has a second list; keep one", pair())),
                None => {
                    return Err(format!("{} is not a pair in {test_name}; {SAME_SPLIT}", pair()));
                }
            }
            Ok(())
        })
    })?;
    let Some((&user, _)) = cases.iter().find(|(_, case)| case.negatives.is_empty()) else {
        return Ok(());
    };
    let user = all.users.name(user);
    let problem = format!("has no list for user {user:?} of {test_name}; {SAME_SPLIT}");
    Err(DataError::unusable(path.display(), problem))
}

/// A row is `(user,item)` and then the negatives.
fn parse_list(
    batch: &Batch,
    row: usize,
    all: &mut Interactions,
) -> Result<(u32, TestCase), String> {
    let first = batch.cell(row, 0).text();
    let malformed =
        || format!("expected (user,item) and negatives with tabs between, found {}", shown(&first));
    let (user, item) = (str::from_utf8(&first).ok())
        .and_then(|pair| pair.strip_prefix('(')?.strip_suffix(')')?.split_once(','))
        .ok_or_else(malformed)?;
    let user = all.users.code(parse_id("user", user.as_bytes())?);
    let mut code = |field: &[u8]| Ok(all.items.code(parse_id("item", field)?));
    // Python prints a pair with a space in it, and some scripts end the line with a tab.
    let item = code(item.trim_start().as_bytes())?;
    let listed =
        (1..batch.width(row)).map(|at| batch.cell(row, at).text()).filter(|it| !it.is_empty());
    let negatives = listed.map(|field| code(&field)).collect::<Result<Vec<u32>, String>>()?;
    if negatives.is_empty() {
        return Err(malformed());
    }
    Ok((user, TestCase { item, negatives }))
}
