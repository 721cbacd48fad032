//! What a click log's columns are. A saved model has the same in its `model.json`.

use serde::{Deserialize, Serialize};

use super::scaling::Scaling;

/// A column goes by its name, or else by its position from 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    /// All those of the table, in order.
    pub columns: Vec<String>,
    pub header: bool,
    pub label: Label,
    pub categorical: Vec<String>,
    pub numeric: Vec<Numeric>,
    pub multi: Vec<Multi>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub column: String,
    /// The two classes, as [`class_of`](super::classes::class_of) spells them. Both are empty if
    /// `data.keep` lists the positive values.
    pub negative: String,
    pub positive: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Numeric {
    pub column: String,
    /// What is assumed of a file that does not show its own decimal mark.
    pub decimal_comma: bool,
    #[serde(flatten)]
    pub scaling: Scaling,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Multi {
    pub column: String,
    pub separator: String,
}

impl Schema {
    /// The columns of the features, in the order of a row.
    pub fn features(&self) -> impl Iterator<Item = &str> + Clone {
        let (numeric, multi) = (self.numeric.iter(), self.multi.iter());
        let all = numeric.map(|it| &it.column).chain(&self.categorical);
        all.chain(multi.map(|it| &it.column)).map(String::as_str)
    }

    /// Whether one that was read from a file can be used.
    pub fn is_sound(&self) -> bool {
        self.features().next().is_some()
            && self.numeric.iter().all(|numeric| numeric.scaling.is_sound())
            && self.multi.iter().all(|multi| !multi.separator.is_empty())
    }
}

/// What each column of a table goes by. A name that is empty, or that an earlier column has, will not do.
pub(super) fn column_names(header: &[String]) -> Vec<String> {
    let name = |(at, name): (usize, &String)| match name.trim() {
        name if name.is_empty() || header[..at].iter().any(|earlier| earlier.trim() == name) => {
            (at + 1).to_string()
        }
        name => name.to_owned(),
    };
    header.iter().enumerate().map(name).collect()
}
