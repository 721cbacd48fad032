//! What a click log holds, and how it was read.

use serde::{Deserialize, Serialize};
use sparsemill_columns::{listed, shown};
use sparsemill_core::Notice;

use super::schema::Schema;
use crate::summary::counted;

/// As `data inspect --json` prints it. The counts are of the source, and not of held-out files,
/// unless their names say so.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogSummary {
    pub source: String,
    pub synthetic: bool,
    /// Those that are used.
    pub rows: u64,
    pub positives: u64,
    pub training_rows: u64,
    pub training_positives: u64,
    pub validation_rows: u64,
    pub validation_positives: u64,
    pub test_rows: u64,
    pub test_positives: u64,
    /// An estimate of the distinct keys in the training rows.
    pub keys: u64,
    /// The mean number of keys in a row.
    pub keys_per_row: f64,
    /// By `data.keep` and `data.drop`.
    pub rows_left_out: u64,
    /// Bad rows passed over under `data.on_bad_row: skip`, in any of the files.
    pub rows_skipped: u64,
    /// Where the first is, and what is wrong with it.
    pub first_skipped: Option<String>,
    /// Empty rows, titles, comments and repeated headers.
    pub lines_passed_over: u64,
    /// Of the first part.
    pub format: String,
    pub encoding: Option<String>,
    pub separator: Option<String>,
    #[serde(flatten)]
    pub schema: Schema,
    /// Columns, each with the reason.
    pub ignored: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

impl LogSummary {
    /// Its counts, in words.
    pub fn size(&self) -> String {
        let features = self.schema.features().count() as u64;
        format!("{}, {}", counted(self.rows, "row"), counted(features, "feature"))
    }

    /// The description ends with the split and the warnings.
    pub fn notices(&self) -> Vec<Notice> {
        let Self { source, schema, .. } = self;
        let synthetic = if self.synthetic { " (synthetic data)" } else { "" };
        let share = 100.0 * self.positives as f64 / self.rows.max(1) as f64;
        let form = [
            self.encoding.clone(),
            Some(self.format.clone()),
            self.separator.as_ref().map(|separator| format!("separated by {separator:?}")),
            (!schema.header).then(|| "with no header".into()),
        ];
        let classes = match &schema.label.positive[..] {
            "" => "data.keep lists the positive values".into(),
            positive => format!("{} is positive", shown(positive.as_bytes())),
        };
        let mut lines = vec![
            format!("{source}{synthetic}: {}, {share:.1}% positive", self.size()),
            format!(
                "Read as {}; the label is {}, in which {classes}",
                Vec::from_iter(form.into_iter().flatten()).join(" "),
                shown(schema.label.column.as_bytes())
            ),
        ];
        let lists = [
            ("Categorical", schema.categorical.clone()),
            ("Numeric", schema.numeric.iter().map(|it| it.column.clone()).collect()),
            ("Multi-valued", schema.multi.iter().map(|it| it.column.clone()).collect()),
        ];
        let lists = lists.into_iter().filter(|(_, columns)| !columns.is_empty());
        lines.extend(lists.map(|(kind, columns)| format!("{kind}: {}", listed(&columns))));
        let ignored = self.ignored.iter();
        lines
            .extend(ignored.map(|(it, why)| format!("Ignored {}, as {why}", shown(it.as_bytes()))));
        for (count, noun, fate) in [
            (self.rows_left_out, "row", "left out by data.keep or data.drop"),
            (self.lines_passed_over, "line", "passed over as empty, a title or a repeated header"),
        ] {
            lines.extend((count > 0).then(|| format!("{} {fate}", counted(count, noun))));
        }
        lines.push(format!(
            "{} to train on, with about {}; {} for validation; {} for the test",
            counted(self.training_rows, "row"),
            counted(self.keys, "key"),
            counted(self.validation_rows, "row"),
            counted(self.test_rows, "row")
        ));
        let skipped = (self.first_skipped.iter()).map(|first| {
            format!("skipped {}; the first is {first}", counted(self.rows_skipped, "bad row"))
        });
        let warnings = skipped.chain(self.warnings.iter().cloned()).map(Notice::Warning);
        lines.into_iter().map(Notice::Info).chain(warnings).collect()
    }
}
