//! Which settings to try next. Few trials fit in a budget, so the families' most promising
//! candidates come first, and then moves of one key at a time from the best trial so far. The choice
//! depends only on the earlier trials, so a search that is resumed goes on as it would have.

use std::time::Duration;

use serde_json::{Value, json};
use sparsemill_core::Result;
use sparsemill_core::schedule::Schedule;
use sparsemill_core::settings::{Defaults, Settings};
use sparsemill_family::SearchSpace;

use super::trial::{Changes, Trial, best};
use crate::commands::defaults::Job;
use crate::families::{self, GENERAL_KIND};

/// A rate that falls needs more epochs than a constant one took to reach its best.
const EPOCHS_OF_SCHEDULE: f64 = 1.5;

pub struct Proposal {
    /// From the first trial.
    pub changes: Changes,
    /// From the trial that it builds on.
    pub tried: Changes,
    pub settings: Settings,
}

pub struct Searcher<'a> {
    job: &'a Job,
    /// In order of promise.
    spaces: Vec<&'static SearchSpace>,
    budget: Duration,
}

impl<'a> Searcher<'a> {
    pub fn new(job: &'a Job, has_order: bool, budget: Duration) -> Self {
        let mut searcher = Self { job, spaces: Vec::new(), budget };
        let task = families::of(&job.settings).schema().task;
        let all = families::ALL.iter().rev().filter(|family| family.schema().task == task);
        let all = all.flat_map(|family| family.search_spaces());
        let is_searched = |space: &&SearchSpace| {
            space.kind == job.settings.model.kind
                || (!space.candidates.is_empty()
                    && (has_order || !space.needs_order)
                    && !searcher.is_fixed("model.kind"))
        };
        searcher.spaces = all.filter(is_searched).collect();
        searcher.spaces.sort_by_key(|space| space.kind != GENERAL_KIND);
        searcher
    }

    /// The weights that a warm start takes must keep their shape and their meaning.
    fn is_fixed(&self, key: &str) -> bool {
        let is_warm = !self.job.settings.train.init_from.is_empty();
        self.job.given.is_users(key)
            || (is_warm && (key.starts_with("model.") || key == "train.loss"))
    }

    /// Every trial is measured as the first is, whatever its kind's defaults are.
    pub fn settings_of(&self, changes: &Changes) -> Result<Settings> {
        let first = &self.job.settings;
        let protocol = first.values().filter(|(key, _)| key.starts_with("eval."));
        let protocol = protocol.map(|(key, value)| format!("{key}={}", json!(value)));
        first.with(protocol.chain(changes.iter().map(|(key, value)| format!("{key}={value}"))))
    }

    /// `None` when nothing is left to try.
    pub fn next<'t>(&self, trials: &[&'t Trial]) -> Option<Proposal> {
        let resolved = trials.iter().filter_map(|trial| self.settings_of(&trial.settings).ok());
        let done = Vec::from_iter(resolved.map(|settings| settings.shared()));
        let of_kind =
            |kind: &'static str| trials.iter().copied().filter(move |it| it.kind() == kind);
        let epoch_seconds = trials.first().map_or(0.0, |first| first.costs.epoch);
        let is_affordable = |space: &&&SearchSpace| {
            space.kind == self.job.settings.model.kind
                || space.min_budget_epochs * epoch_seconds <= self.budget.as_secs_f64()
        };
        let mut spaces = Vec::from_iter(
            self.spaces
                .iter()
                .filter(is_affordable)
                .map(|&space| (space, best(of_kind(space.kind)))),
        );
        // The kinds that have no score yet come last, in their order.
        let score = |leader: Option<&Trial>| leader.and_then(|it| it.score).unwrap_or(f64::MIN);
        spaces.sort_by(|first, second| score(second.1).total_cmp(&score(first.1)));

        // A kind whose trials have all failed starts afresh, with its next candidate.
        let candidates = |&(space, from): &(&'static SearchSpace, Option<&'t Trial>)| {
            let all = space.candidates.iter().map(|candidate| self.searchable(candidate));
            let new = all.filter(|tried| of_kind(space.kind).all(|trial| trial.tried != *tried));
            Vec::from_iter(new.map(|tried| (space.kind, from, tried)))
        };
        let starts = |of_general: bool| {
            let new = spaces.iter().filter(|(space, _)| of_kind(space.kind).next().is_none());
            let new = new.filter(|(space, _)| (space.kind == GENERAL_KIND) == of_general);
            Vec::from_iter(new.flat_map(candidates))
        };
        let mut queue = vec![(self.job.settings.model.kind, None, Changes::new())];
        queue.extend(starts(true));
        for (place, ranked @ &(space, leader)) in spaces.iter().enumerate() {
            queue.extend(candidates(ranked));
            queue.extend(if place == 0 { starts(false) } else { Vec::new() });
            let moves = leader.map(|leader| self.moves(space, leader, trials)).unwrap_or_default();
            queue.extend(moves.into_iter().map(|tried| (space.kind, leader, tried)));
        }
        // Settings that do not go with the user's own are passed over.
        let proposals = queue
            .into_iter()
            .filter_map(|(kind, from, tried)| self.propose(kind, from, tried).ok());
        proposals.into_iter().find(|proposal| !done.contains(&proposal.settings.shared()))
    }

    fn searchable(&self, candidate: Defaults) -> Changes {
        let free = candidate.iter().filter(|(key, _)| !self.is_fixed(key));
        free.map(|&(key, text)| (key.into(), parse(text))).collect()
    }

    /// Changes of one key each. A step that has just helped is taken again; then come the values
    /// that have been tried least, the nearest first.
    fn moves(&self, space: &SearchSpace, leader: &Trial, trials: &[&Trial]) -> Vec<Changes> {
        let Ok(settings) = self.settings_of(&leader.settings) else { return Vec::new() };
        let mut moves = Vec::new();
        for (key_place, &(key, texts)) in space.values.iter().enumerate() {
            if self.is_fixed(key) || (key == "train.epochs" && !has_fixed_length(&settings)) {
                continue;
            }
            let now = settings
                .values()
                .find(|(known, _)| *known == key)
                .and_then(|(_, now)| now.as_f64());
            let values = Vec::from_iter(texts.iter().map(|text| parse(text)));
            for (place, value) in values.iter().enumerate() {
                let is_between = |other: &&Value| match (now, other.as_f64(), value.as_f64()) {
                    (Some(now), Some(other), Some(value)) => (other - now) * (value - other) > 0.0,
                    _ => false,
                };
                let distance = values.iter().filter(is_between).count();
                let has_tried = |trial: &&&Trial| {
                    trial.kind() == space.kind && trial.tried.get(key) == Some(value)
                };
                let effort = distance + trials.iter().filter(has_tried).count();
                let goes_on =
                    effort == 0 && leader.tried.len() == 1 && leader.tried.contains_key(key);
                let tries_of_key =
                    trials.iter().filter(|trial| trial.tried.contains_key(key)).count();
                let order = (!goes_on, effort, tries_of_key, key_place, place);
                moves.push((order, Changes::from_iter([(key.into(), value.clone())])));
            }
        }
        moves.sort_by_key(|(order, _)| *order);
        moves.into_iter().map(|(_, tried)| tried).collect()
    }

    fn propose(&self, kind: &str, from: Option<&Trial>, tried: Changes) -> Result<Proposal> {
        let mut changes = Changes::from_iter([("model.kind".into(), kind.into())]);
        changes
            .extend(from.into_iter().flat_map(|from| from.settings.clone()).chain(tried.clone()));
        let mut settings = self.settings_of(&changes)?;
        let stops_early = settings.eval.patience.is_some() && !self.is_fixed("eval.patience");
        if let Some(from) = from.filter(|_| has_fixed_length(&settings) && stops_early) {
            let epochs = (f64::from(from.kept_epoch) * EPOCHS_OF_SCHEDULE).ceil() as u32;
            if !self.is_fixed("train.epochs") {
                changes.entry("train.epochs").or_insert(epochs.into());
            }
            changes.insert("eval.patience".into(), Value::Null);
            settings = self.settings_of(&changes)?;
        }
        Ok(Proposal { changes, tried, settings })
    }
}

/// Whether the number of epochs must be chosen beforehand, and not by stopping on validation.
pub fn has_fixed_length(settings: &Settings) -> bool {
    settings.train.schedule != Schedule::Constant || settings.eval.every == 0
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}
