//! A saved model's best items for a user.

use std::collections::HashMap;

use sparsemill_core::{Failure, Result};
use sparsemill_family::folder::Ids;
use sparsemill_family::{Ranked, Ranker, Recommender};
use sparsemill_kernels::{Rows, SimdLevel};

use crate::cpu::Network;
use crate::ranking::SCORING_GROUP_LEN;
use crate::saved::{NcfModel, Seen};
use crate::settings::NcfSettings;
use crate::shape::{DENSE, ITEMS, Shape, TABLES, USERS};
use crate::top::top_k;

pub struct NcfRecommender {
    ids: [Ids; 2],
    titles: HashMap<String, String>,
    shape: Shape,
    weights: [Vec<f32>; TABLES],
    seen: Seen,
}

impl NcfRecommender {
    pub fn open(model: NcfModel, threads: usize) -> Result<Self> {
        let ids = model.ids()?;
        let (shape, rows) =
            (NcfSettings::of(&model.settings()?)?.shape, ids.each_ref().map(Ids::count));
        model.check_fits(&shape, threads)?;
        let (weights, seen) = (model.tables(&shape, rows)?, model.seen(rows)?);
        if !weights.iter().flatten().fold(true, |is_sound, weight| is_sound & weight.is_finite()) {
            return Err(Failure::input(
                "the model has weights that are not finite; train it again, or restore its files",
            ));
        }
        Ok(Self { ids, titles: model.titles()?, shape, weights, seen })
    }
}

impl Recommender for NcfRecommender {
    fn ids(&self) -> &[Ids; 2] {
        &self.ids
    }

    fn titles(&self) -> &HashMap<String, String> {
        &self.titles
    }

    fn ranker<'a>(
        &'a self,
        offered: &'a [u32],
        k: usize,
        include_seen: bool,
        level: SimdLevel,
    ) -> Ranker<'a> {
        let (mut network, width) =
            (Network::new(level, &self.shape, SCORING_GROUP_LEN), self.shape.row_width());
        network.load(&self.weights[DENSE]);
        let (mut logits, mut is_seen) =
            (vec![0.0; offered.len()], vec![false; self.ids[ITEMS].count()]);
        Box::new(move |user| {
            let items = Rows::new(&self.weights[ITEMS], width, width);
            network.score(
                &self.weights[USERS][user * width..][..width],
                items,
                offered,
                &mut logits,
            );
            let seen = if include_seen { Vec::new() } else { self.seen.of(user)? };
            seen.iter().for_each(|&item| is_seen[item as usize] = true);
            let scored = offered.iter().zip(&logits).map(|(&item, &logit)| (item, logit.into()));
            let best = top_k(scored.filter(|&(item, _)| !is_seen[item as usize]), k);
            seen.iter().for_each(|&item| is_seen[item as usize] = false);
            Ok(best)
        })
    }

    /// The most seen items, each with the logit of the share of users who have seen it.
    fn popular(&self, offered: &[u32], k: usize) -> Ranked {
        let logit = |item: u32| {
            let with = self.seen.item_counts[item as usize].max(0) as f64;
            let without = (self.ids[USERS].count() as f64 - with).max(0.0);
            // The halves keep it finite for an item that all have seen, or none.
            ((with + 0.5) / (without + 0.5)).ln()
        };
        top_k(offered.iter().map(|&item| (item, logit(item))), k)
    }
}
