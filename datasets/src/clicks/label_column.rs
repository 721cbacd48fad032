//! Which column of a click log is the label.

use sparsemill_columns::{listed, shown};
use sparsemill_core::settings::{ColumnChoice, TableSettings};

use super::classes::{self, are_two};
use super::source::find_listed;
use crate::read::names::{label_rank, plain};
use crate::read::sample::Sample;
use crate::{DataError, advice};

const KEY: &str = "data.columns.label";
/// Those of Criteo's files, which have no header.
pub(super) const CRITEO_COLUMNS: usize = 40;
/// Beside those that say whether an interaction happened.
const OUTCOMES: [&str; 8] =
    ["class", "churn", "churned", "survived", "fraud", "isfraud", "spam", "isattributed"];
const MAX_OFFERS: usize = 6;

pub(super) fn find(sample: &Sample, settings: &TableSettings) -> Result<usize, DataError> {
    let [.., choice] = &settings.columns;
    let column = match choice {
        ColumnChoice::Detect => detect(sample)?,
        ColumnChoice::Ignore => {
            return Err(sample.fault(format!("needs a label for a click model; remove {KEY}")));
        }
        _ => sample.find(KEY, choice)?,
    };
    let counts = classes::count(sample.cells(column));
    let name = shown(sample.names[column].as_bytes());
    if counts.is_empty() {
        return Err(sample.fault(format!("has no values in its label {name}; set {KEY}")));
    }
    let is_listed = |(listed, _): &(String, _)| find_listed(&sample.names, listed) == Some(column);
    if are_two(&counts) || settings.keep.iter().chain(&settings.drop).any(is_listed) {
        return Ok(column);
    }
    let values = listed(&Vec::from_iter(counts.into_iter().map(|(class, _)| class)));
    let keep = advice::set_values("keep", &sample.names, column, &["VALUE"]);
    Err(sample.fault(format!(
        "has more than two classes in its label {name} ({values}); list the positive ones with \
         {keep}, or set {KEY} to another column"
    )))
}

fn detect(sample: &Sample) -> Result<usize, DataError> {
    let (names, last) = (&sample.names, sample.names.len() - 1);
    let classes_of = |at: usize| classes::count(sample.cells(at));
    let binary = Vec::from_iter((0..=last).filter(|&at| are_two(&classes_of(at))));
    let mut found = if sample.has_header {
        let rank = |at: usize| {
            let is_outcome = OUTCOMES.contains(&&*plain(&names[at]));
            let rank = label_rank(&names[at]).or(is_outcome.then_some(3))?;
            // `y` may be a coordinate, but bad values under `label` are to be reported.
            (rank < 2 || binary.contains(&at)).then_some(rank)
        };
        let best = (0..=last).filter_map(rank).min();
        let is_best = |at: usize| best.is_some() && rank(at) == best;
        // A `target` of two words may be a feature, where a `clicked` has flags.
        let has_flags = |at: usize| classes_of(at).iter().any(|(class, _)| class == "1");
        let is_plain = best == Some(0) || (0..=last).any(|at| is_best(at) && has_flags(at));
        let is_rival = |at: usize| !is_plain && rank(at).is_some() && has_flags(at);
        Vec::from_iter((0..=last).filter(|&at| is_best(at) || is_rival(at)))
    } else if names.len() == CRITEO_COLUMNS && binary.contains(&0) {
        vec![0]
    } else {
        Vec::from_iter([0, last].into_iter().filter(|end| binary.contains(end)))
    };
    if let [only] = found[..] {
        return Ok(only);
    }
    let doubt =
        if found.is_empty() { "no column that is plainly" } else { "several columns that may be" };
    if found.is_empty() {
        found = binary.into_iter().rev().filter(|&at| classes_of(at).len() > 1).collect();
    }
    let offers = found.iter().take(MAX_OFFERS).map(|&at| advice::set_column("label", names, at));
    let fix = match Vec::from_iter(offers).join(" or ") {
        offers if offers.is_empty() => {
            format!("a click model needs one of two classes, named by {KEY}")
        }
        offers => format!("use {offers}"),
    };
    Err(sample.fault(format!("has {doubt} the label; {fix}")))
}
