//! What a saved model can be asked. The commands, the HTTP server and Python all go through this.

use std::collections::HashMap;
use std::sync::Arc;

use sparsemill_core::settings::{DataSettings, Settings};
use sparsemill_core::{Notice, Result};
use sparsemill_datasets::Observer;
use sparsemill_datasets::clicks::Record;
use sparsemill_kernels::SimdLevel;

use crate::folder::Ids;

/// Items by their rows, each with its score, best first.
pub type Ranked = Vec<(u32, f64)>;

/// What items are ranked for.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// A user by id, or a visitor. `recent` has the rows of the items that come after all that the
    /// model knows of them, oldest first. Someone of whom nothing is known gets popular items.
    Person { user: Option<&'a str>, recent: &'a [u32] },
    /// It gets the items that are most like it, or none if it is not known.
    Item(&'a str),
}

#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub subject: Subject<'a>,
    pub k: usize,
    pub includes_seen: bool,
    /// The rows of the only items that it may get, which must be in the catalogue.
    pub allowed: Option<&'a [u32]>,
    pub excluded: &'a [u32],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Users,
    Items,
}

pub trait Recommender: Send + Sync {
    /// Of the users, and of the items.
    fn ids(&self) -> &[Ids; 2];

    /// By item id; empty if the data had none.
    fn titles(&self) -> &HashMap<String, String>;

    /// Reads and checks what it would otherwise read when asked, so that its files may then change.
    fn load_whole(&mut self) -> Result<()>;

    /// `offered` has the rows of the items that may be recommended, ascending.
    fn catalogue(self: Arc<Self>, offered: Vec<u32>) -> Box<dyn Catalogue>;

    fn vectors(&self, side: Side, take: TakeVectors) -> Result<()>;
}

/// Some of a recommender's items, prepared for search.
pub trait Catalogue: Send + Sync {
    fn size(&self) -> usize;

    /// One list for each query. The queries share their matrix products.
    fn rank(&self, queries: &[Query], level: SimdLevel) -> Result<Vec<Ranked>>;
}

/// Scores rows with a saved click model.
pub trait Predictor: Send + Sync {
    /// Gives `take` the probability of each row of the source, in order, for as long as it says yes.
    /// Returns its remarks on those rows.
    fn predict(
        &self,
        data: &DataSettings,
        level: SimdLevel,
        take: &mut dyn FnMut(&[f64]) -> Result<bool>,
    ) -> Result<Vec<Notice>>;

    /// Scores the rows of several requests in one pass. A bad row fails only its own request.
    fn predict_records(
        &self,
        requests: &[&[Record]],
        level: SimdLevel,
    ) -> Result<Vec<Result<Vec<f64>>>>;

    fn vectors(&self, take: TakeVectors) -> Result<()>;
}

/// The settings name the graph to go through.
pub type GraphJob<'a> = (&'a Settings, SimdLevel, &'a dyn Observer);

/// Takes some nodes' ids, each with its label, and returns whether to go on.
pub type TakeLabels<'a> = &'a mut dyn FnMut(&[[&str; 2]]) -> Result<bool>;

/// A run of a model's vectors.
pub struct Vectors<'a> {
    pub names: Names<'a>,
    pub width: usize,
    pub values: &'a [f32],
    /// What a score has beyond the product of a user's vector and an item's.
    pub biases: Option<&'a [f32]>,
}

pub enum Names<'a> {
    Ids(Vec<&'a str>),
    Keys(&'a [u64]),
}

/// It is called at least once.
pub type TakeVectors<'a> = &'a mut dyn FnMut(Vectors) -> Result<()>;
