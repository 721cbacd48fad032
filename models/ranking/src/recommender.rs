//! A saved model's best items for its users, for a visitor, and beside an item.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use sparsemill_core::Result;
use sparsemill_family::folder::Ids;
use sparsemill_family::{Offer, RankSome, Ranked, Recommender, Subjects};
use sparsemill_kernels::SimdLevel;

use crate::model::{Cosine, Scorer};
use crate::ranker::{Catalogue, Ranker, Request};
use crate::saved::{ITEMS, SavedRecommender, Seen, SeenRun, USERS};
use crate::top::top_k;

/// For `Family::recommender`. `model` has the saved weights, in the model's own order.
pub fn recommender(
    saved: SavedRecommender,
    model: impl Scorer + 'static,
) -> Result<Box<dyn Recommender>> {
    let mut dislikes_of_unknown = HashMap::<_, Vec<_>>::new();
    for (user, item) in saved.unlisted_dislikes()? {
        if let Some(item) = saved.ids[ITEMS].row_of(&item) {
            dislikes_of_unknown.entry(user).or_default().push(item as u32);
        }
    }
    Ok(Box::new(Answers {
        titles: saved.titles()?,
        seen: saved.seen()?,
        ids: saved.ids,
        dislikes_of_unknown,
        model: Box::new(model),
        cosine: OnceLock::new(),
    }))
}

struct Answers {
    ids: [Ids; 2],
    titles: HashMap<String, String>,
    seen: Seen,
    /// Of users who have no positives, and so no row.
    dislikes_of_unknown: HashMap<String, Vec<u32>>,
    model: Box<dyn Scorer>,
    cosine: OnceLock<Cosine>,
}

impl Recommender for Answers {
    fn ids(&self) -> &[Ids; 2] {
        &self.ids
    }

    fn titles(&self) -> &HashMap<String, String> {
        &self.titles
    }

    fn rankers<'a>(
        &'a self,
        subjects: Subjects<'a>,
        offer: Offer<'a>,
        level: SimdLevel,
        threads: usize,
    ) -> Vec<RankSome<'a>> {
        let items = self.ids[ITEMS].count();
        let model: &dyn Scorer = match subjects {
            Subjects::Users(_) => &*self.model,
            Subjects::Visitor(_) if self.model.scores_visitors() => &*self.model,
            _ => self.cosine.get_or_init(|| Cosine::of(self.model.item_rows(), items)),
        };
        let catalogue = Catalogue::new(model, items, offer.items.into(), offer.k);
        let shared = Arc::new((catalogue, self.popular(offer)));
        let ranker = |_| -> RankSome {
            let (shared, mut ranker) = (Arc::clone(&shared), Ranker::new(model, level));
            Box::new(move |some| {
                let (catalogue, popular) = &*shared;
                let search = (&mut ranker, catalogue);
                Ok(match subjects {
                    _ if some.is_empty() => Vec::new(),
                    Subjects::Users(ids) => self.rank_users(&ids[some], offer, search, popular)?,
                    Subjects::Visitor([]) => vec![popular.iter().copied().take(offer.k).collect()],
                    Subjects::Visitor(history) => {
                        let history = if model.reads_repeats() {
                            history.into()
                        } else {
                            without_repeats(history)
                        };
                        best(&[visitor(&history, offer.includes_seen)], offer.k, search)
                    }
                    Subjects::Items(ids) => {
                        let rows =
                            Vec::from_iter(ids[some].iter().map(|id| self.ids[ITEMS].row_of(id)));
                        let requests =
                            rows.iter().flatten().map(|&row| visitor(&[row as u32], false));
                        let mut known =
                            best(&Vec::from_iter(requests), offer.k, search).into_iter();
                        rows.iter()
                            .map(|row| row.and_then(|_| known.next()).unwrap_or_default())
                            .collect()
                    }
                })
            })
        };
        (0..threads).map(ranker).collect()
    }
}

impl Answers {
    fn rank_users(
        &self,
        ids: &[&str],
        offer: Offer,
        (ranker, catalogue): (&mut Ranker, &Catalogue),
        popular: &Ranked,
    ) -> Result<Vec<Ranked>> {
        let rows = Vec::from_iter(ids.iter().map(|id| self.ids[USERS].row_of(id)));
        let mut known = Vec::new();
        for block in
            Vec::from_iter(rows.iter().flatten().copied()).chunks(Ranker::block_len(offer.k))
        {
            let mut requests = Vec::new();
            for users in block.chunk_by(|user, next| user + 1 == *next) {
                let run = self.seen.read(users[0]..users[0] + users.len())?;
                requests.extend(users.iter().map(|&user| self.request(&run, user, offer)));
            }
            known.extend(best(&requests, offer.k, (ranker, catalogue)));
        }
        let (mut known, mut answers) = (known.into_iter(), Vec::new());
        for (&id, row) in ids.iter().zip(rows) {
            answers.push(row.and_then(|_| known.next()).unwrap_or_else(|| {
                let disliked = self.dislikes_of_unknown.get(id).map_or(&[][..], Vec::as_slice);
                let is_offered = |(item, _): &(u32, f64)| !disliked.contains(item);
                popular.iter().copied().filter(is_offered).take(offer.k).collect()
            }));
        }
        Ok(answers)
    }

    fn request(&self, run: &SeenRun, user: usize, offer: Offer) -> Request {
        let seen = if offer.includes_seen { &[] } else { run.items(user) };
        let (history, weights) = match run.repeats(user) {
            [] => (run.history(user), run.weights(user)),
            sequence => (sequence, None),
        };
        Request {
            user: Some(user as u32),
            history: history.into(),
            weights: weights.map(Vec::from),
            listed: Vec::new(),
            excluded: [seen, self.seen.disliked(user)].concat(),
        }
    }

    /// The most seen items, each with the logit of the share of users who have seen it. There are
    /// enough for any user's dislikes to be left out.
    fn popular(&self, offer: Offer) -> Ranked {
        let logit = |item: u32| {
            let with = self.seen.item_counts[item as usize].max(0) as f64;
            let without = (self.ids[USERS].count() as f64 - with).max(0.0);
            // The halves keep it finite for an item that all have seen, or none.
            ((with + 0.5) / (without + 0.5)).ln()
        };
        let most_disliked = self.dislikes_of_unknown.values().map(Vec::len).max().unwrap_or(0);
        top_k(offer.items.iter().map(|&item| (item, logit(item))), offer.k + most_disliked)
    }
}

/// An item counts once, at its latest place.
fn without_repeats(history: &[u32]) -> Vec<u32> {
    let mut later = HashSet::new();
    let mut items =
        Vec::from_iter(history.iter().rev().copied().filter(|&item| later.insert(item)));
    items.reverse();
    items
}

fn visitor(history: &[u32], includes_seen: bool) -> Request {
    let excluded = if includes_seen { Vec::new() } else { history.into() };
    Request { history: history.into(), excluded, ..Request::default() }
}

fn best(
    requests: &[Request],
    k: usize,
    (ranker, catalogue): (&mut Ranker, &Catalogue),
) -> Vec<Ranked> {
    let mut answers = Vec::new();
    for block in requests.chunks(Ranker::block_len(k)) {
        ranker.score(block, Some(catalogue), |_, items, scores| {
            let scores = scores.iter().map(|&score| score.into());
            answers.push(top_k(items.iter().copied().zip(scores), k));
        });
    }
    answers
}
