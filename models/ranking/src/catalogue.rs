//! A saved model's best items for its users, for visitors, and beside an item.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use sparsemill_core::Result;
use sparsemill_family::{Query, Ranked, Subject};
use sparsemill_kernels::{SimdLevel, Team};

use crate::model::Scorer;
use crate::ranker::{Catalogue, Ranker, Request};
use crate::recommender::LoadedRecommender;
use crate::saved::{ITEMS, USERS};
use crate::top::top_k;

/// What a query's items are ranked by.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Basis {
    Model,
    Cosine,
    Popularity,
}

/// Each form of the items is prepared when a query first needs it.
pub(crate) struct Offered {
    recommender: Arc<LoadedRecommender>,
    items: Vec<u32>,
    for_model: OnceLock<Catalogue>,
    for_cosine: OnceLock<Catalogue>,
    by_popularity: OnceLock<Ranked>,
}

impl sparsemill_family::Catalogue for Offered {
    fn size(&self) -> usize {
        self.items.len()
    }

    fn rank(&self, queries: &[Query], level: SimdLevel) -> Result<Vec<Ranked>> {
        let mut answers = vec![Ranked::new(); queries.len()];
        let longest = queries.iter().map(|query| query.k).max().unwrap_or(0).min(self.items.len());
        let (mut rankers, block_len) = ([None, None], Ranker::block_len(longest));
        for (queries, answers) in queries.chunks(block_len).zip(answers.chunks_mut(block_len)) {
            // By the basis, and by whether the whole catalogue is searched.
            let mut groups = <[[(Vec<usize>, Vec<Request>); 2]; 2]>::default();
            for (at, query) in queries.iter().enumerate() {
                let Some((basis, request)) = self.request(query)? else { continue };
                if basis == Basis::Popularity {
                    answers[at] = self.popular(query, request);
                    continue;
                }
                let (places, requests) =
                    &mut groups[basis as usize][usize::from(query.allowed.is_none())];
                places.push(at);
                requests.push(request);
            }
            for basis in [Basis::Model, Basis::Cosine] {
                for ((places, requests), searches) in
                    groups[basis as usize].iter().zip([false, true])
                {
                    if requests.is_empty() {
                        continue;
                    }
                    let ranker = rankers[basis as usize]
                        .get_or_insert_with(|| Ranker::new(self.scorer(basis), level));
                    let k = places.iter().map(|&at| queries[at].k).max().unwrap_or(0);
                    ranker.score(
                        requests,
                        (searches.then(|| self.prepared(basis, level)), k),
                        |at, items, scores| {
                            let scored =
                                items.iter().copied().zip(scores.iter().map(|&score| score.into()));
                            answers[places[at]] = top_k(scored, queries[places[at]].k);
                        },
                    );
                }
            }
        }
        Ok(answers)
    }
}

impl Offered {
    pub fn new(recommender: Arc<LoadedRecommender>, items: Vec<u32>) -> Self {
        let (for_model, for_cosine, by_popularity) = Default::default();
        Self { recommender, items, for_model, for_cosine, by_popularity }
    }

    fn scorer(&self, basis: Basis) -> &dyn Scorer {
        if basis == Basis::Model { &*self.recommender.model } else { self.recommender.cosine() }
    }

    fn prepared(&self, basis: Basis, level: SimdLevel) -> &Catalogue {
        let count = self.recommender.ids[ITEMS].count();
        let prepare = || {
            Catalogue::new(
                self.scorer(basis),
                count,
                self.items.clone(),
                (level, &mut Team::alone()),
            )
        };
        if basis == Basis::Model { &self.for_model } else { &self.for_cosine }.get_or_init(prepare)
    }

    /// `None` for an item that is not known.
    fn request(&self, query: &Query) -> Result<Option<(Basis, Request)>> {
        let (basis, mut request) = match query.subject {
            Subject::Person { user, recent } => {
                self.request_of_person(user, recent, query.includes_seen)?
            }
            Subject::Item(id) => {
                let Some(row) = self.recommender.ids[ITEMS].row_of(id) else { return Ok(None) };
                let own = vec![row as u32];
                (
                    Basis::Cosine,
                    Request { history: own.clone(), excluded: own, ..Request::default() },
                )
            }
        };
        request.excluded.extend(query.excluded);
        if let Some(allowed) = query.allowed {
            let mut passed = HashSet::<u32>::from_iter(request.excluded.drain(..));
            request.listed = allowed.iter().copied().filter(|&item| passed.insert(item)).collect();
        }
        Ok(Some((basis, request)))
    }

    fn request_of_person(
        &self,
        user: Option<&str>,
        recent: &[u32],
        includes_seen: bool,
    ) -> Result<(Basis, Request)> {
        let LoadedRecommender { ids, seen, dislikes_of_unknown, model, .. } = &*self.recommender;
        let row = user.and_then(|id| ids[USERS].row_of(id));
        let mut request =
            row.map_or_else(|| Ok(Request::default()), |row| self.recommender.request_of(row))?;
        let basis = match (row, recent) {
            (None, []) => Basis::Popularity,
            (None, _) if !model.scores_visitors() => Basis::Cosine,
            _ => Basis::Model,
        };
        if !recent.is_empty() {
            request.history.extend(recent);
            request.excluded.extend(recent);
            request
                .weights
                .iter_mut()
                .for_each(|weights| weights.resize(request.history.len(), 1.0));
            if !model.reads_repeats() {
                drop_repeats(&mut request);
            }
        }
        if includes_seen {
            request.excluded.clear();
        }
        match row {
            Some(row) => request.excluded.extend(seen.disliked(row)),
            None => request
                .excluded
                .extend(user.and_then(|id| dislikes_of_unknown.get(id)).into_iter().flatten()),
        }
        Ok((basis, request))
    }

    /// The most seen items, each with the logit of the share of users who have seen it.
    fn popular(&self, query: &Query, request: Request) -> Ranked {
        let LoadedRecommender { ids, seen, .. } = &*self.recommender;
        let scored = |&item: &u32| {
            let with = seen.item_counts[item as usize].max(0) as f64;
            let without = (ids[USERS].count() as f64 - with).max(0.0);
            // The halves keep it finite for an item that all have seen, or none.
            (item, ((with + 0.5) / (without + 0.5)).ln())
        };
        if query.allowed.is_some() {
            return top_k(request.listed.iter().map(scored), query.k);
        }
        let all = self
            .by_popularity
            .get_or_init(|| top_k(self.items.iter().map(scored), self.items.len()));
        let excluded = HashSet::<u32>::from_iter(request.excluded);
        all.iter().copied().filter(|(item, _)| !excluded.contains(item)).take(query.k).collect()
    }
}

/// An item counts once, at its latest place, and with its highest weight.
fn drop_repeats(Request { history, weights, .. }: &mut Request) {
    let mut latest = HashMap::<u32, (usize, f32)>::new();
    for (at, &item) in history.iter().enumerate() {
        let (place, highest) = latest.entry(item).or_default();
        (*place, *highest) = (at, highest.max(weights.as_ref().map_or(1.0, |all| all[at])));
    }
    let mut places = 0..;
    history.retain(|item| Some(latest[item].0) == places.next());
    weights
        .iter_mut()
        .for_each(|weights| *weights = history.iter().map(|item| latest[item].1).collect());
}
