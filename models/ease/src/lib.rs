//! The recommender `ease` (Steck, 2019): the linear map that best predicts each of a user's items
//! from the others. It is kept at a low rank, so its size grows with the catalogue and not its square.
#![doc(hidden)]

mod job;
mod scorer;
mod settings;
mod solver;
mod training;

use std::path::Path;

use sparsemill_core::Result;
use sparsemill_core::metrics::MetricSet;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Defaults, FamilySchema, Settings};
use sparsemill_datasets::{Dataset, Observer};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Family, Recommender, SearchSpace, Workload};
use sparsemill_ranking::saved::{FILES, SavedRecommender, data_of};

use crate::job::{Job, read_rows};
use crate::scorer::EaseScorer;
use crate::settings::{EaseSettings, SCHEMA, SEARCH};

pub struct Ease;

impl Family for Ease {
    fn schema(&self) -> FamilySchema {
        SCHEMA
    }

    fn metrics(&self) -> &'static MetricSet {
        &sparsemill_ranking::METRICS
    }

    fn search_spaces(&self) -> &'static [SearchSpace] {
        &SEARCH
    }

    fn warm_start_defaults(&self) -> Defaults {
        &[("train.epochs", "4")]
    }

    fn model_files(&self) -> &'static [&'static str] {
        &FILES
    }

    fn load(&self, settings: &mut Settings, observer: &dyn Observer) -> Result<Box<dyn Workload>> {
        let data = sparsemill_ranking::load(settings, observer)?;
        Job::boxed(settings, data)
    }

    fn load_snapshot(&self, settings: &Settings, path: &Path) -> Result<Box<dyn Workload>> {
        Job::boxed(settings, Dataset::open_snapshot(path)?)
    }

    fn data_of(&self, model: &SavedModel) -> DataIdentity {
        data_of(model)
    }

    fn recommender(&self, model: &SavedModel, _: usize) -> Result<Box<dyn Recommender>> {
        let (saved, settings) =
            (SavedRecommender::new(model)?, model.settings(&[SCHEMA])?.resolve()?);
        let width = settings.section::<EaseSettings>()?.factors as usize;
        let rows = read_rows(&saved, width)?;
        sparsemill_ranking::recommender(saved, EaseScorer::new(rows, width))
    }
}
