//! A model that is wholly in memory, so that it answers alike whatever then happens to its folder.

use std::sync::Arc;

use sparsemill_core::settings::Task;
use sparsemill_core::{Failure, Notice, Result, machine};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Catalogue, Family, Predictor, Recommender, Side, Vectors};
use sparsemill_kernels::SimdLevel;

use super::batches::{self, TakeBatch};
use super::{graph_settings, rows_to_score};
use crate::cli::Overrides;
use crate::console::LoadingView;
use crate::families;

pub struct LoadedModel {
    pub saved: SavedModel,
    pub kind: &'static str,
    pub level: SimdLevel,
    pub loaded: Loaded,
    family: &'static dyn Family,
}

pub enum Loaded {
    /// With all its items.
    Recommender(Arc<dyn Recommender>, Box<dyn Catalogue>),
    Clicks(Box<dyn Predictor>),
    /// It answers for a whole graph at a time, and reads its weights then.
    Graph,
}

impl LoadedModel {
    pub fn new(saved: SavedModel) -> Result<Self> {
        let settings = families::settings_of(&saved)?.resolve()?;
        let family = families::of(&settings);
        let loaded = match settings.task {
            Task::Ranking => {
                let mut recommender = family.recommender(&saved, machine::cores())?;
                recommender.load_whole()?;
                let recommender = Arc::<dyn Recommender>::from(recommender);
                let all = Vec::from_iter(0..recommender.ids()[1].count() as u32);
                Loaded::Recommender(Arc::clone(&recommender), recommender.catalogue(all))
            }
            Task::Clicks => Loaded::Clicks(family.predictor(&saved)?),
            Task::Nodes => Loaded::Graph,
        };
        Ok(Self { saved, kind: settings.model.kind, level: SimdLevel::from_env()?, loaded, family })
    }

    pub fn recommender(&self) -> Result<(&Arc<dyn Recommender>, &dyn Catalogue)> {
        match &self.loaded {
            Loaded::Recommender(recommender, catalogue) => Ok((recommender, &**catalogue)),
            _ => Err(Failure::input(format!(
                "this {} model is no recommender; use predict",
                self.kind
            ))),
        }
    }

    pub fn predict(
        &self,
        source: Option<&str>,
        overrides: &Overrides,
        take: TakeBatch,
    ) -> Result<Vec<Notice>> {
        match &self.loaded {
            Loaded::Recommender(..) => Err(self.refuse_to_predict()),
            Loaded::Clicks(predictor) => {
                let data = rows_to_score(&self.saved, source, overrides)?;
                take(batches::probabilities(&[])?)?;
                predictor.predict(&data, self.level, &mut |some| {
                    take(batches::probabilities(some)?).map(|()| true)
                })
            }
            Loaded::Graph => self.label_nodes(source, overrides, &mut |rows| {
                take(batches::labels(rows)?).map(|()| true)
            }),
        }
    }

    pub fn refuse_to_predict(&self) -> Failure {
        Failure::input(format!("this {} model is a recommender; use recommend", self.kind))
    }

    pub fn label_nodes(
        &self,
        source: Option<&str>,
        overrides: &Overrides,
        take: sparsemill_family::TakeLabels,
    ) -> Result<Vec<Notice>> {
        let settings = &graph_settings(&self.saved, source, overrides)?;
        self.family.label_nodes(&self.saved, (settings, self.level, &LoadingView::default()), take)
    }

    /// `side` is for a recommender alone, which by default gives its items'.
    pub fn vectors(&self, side: Option<Side>, take: TakeBatch) -> Result<Vec<Notice>> {
        let take = &mut |vectors: Vectors| take(batches::vectors(vectors)?);
        match (&self.loaded, side) {
            (Loaded::Recommender(recommender, _), _) => {
                recommender.vectors(side.unwrap_or(Side::Items), take)?
            }
            (_, Some(_)) => {
                let problem = format!(
                    "this {} model has no users or items, and one set of vectors; do not choose one",
                    self.kind
                );
                return Err(Failure::input(problem));
            }
            (Loaded::Clicks(predictor), _) => predictor.vectors(take)?,
            (Loaded::Graph, _) => {
                let settings = &graph_settings(&self.saved, None, &Overrides::default())?;
                return self.family.embed_nodes(
                    &self.saved,
                    (settings, self.level, &LoadingView::default()),
                    take,
                );
            }
        }
        Ok(Vec::new())
    }
}
