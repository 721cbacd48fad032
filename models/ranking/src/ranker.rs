//! Scores, for a block of users, the items that can be among their best. Evaluation and
//! recommendation both go through it.

use sparsemill_kernels::matmul::Matrix;
use sparsemill_kernels::{SimdLevel, Team};

use crate::model::{ListScorer, Query, Scorer, VectorModel};
use crate::shortlist::{Panels, Search, Shortlist, TILE_USERS};

/// A product rounds differently from a model's own scorer, so a shortlist has a few items to spare.
const SPARE_ITEMS: usize = 3;
/// Bounds the items that a block's lists hold.
const BLOCK_ITEMS: usize = 1 << 20;
const NOT_OFFERED: u32 = u32::MAX;

/// The items among which the best are sought, prepared for one model.
pub struct Catalogue {
    /// Ascending.
    offered: Vec<u32>,
    /// For each of the model's items, its place in `offered`.
    places: Vec<u32>,
    panels: Option<Panels>,
}

impl Catalogue {
    pub fn new(
        model: &dyn Scorer,
        items: usize,
        offered: Vec<u32>,
        (level, team): (SimdLevel, &mut Team),
    ) -> Self {
        let mut places = vec![NOT_OFFERED; items];
        (0..).zip(&offered).for_each(|(place, &item)| places[item as usize] = place);
        let panels =
            model.vectors().map(|vectors| Panels::new(vectors.items(), &offered, level, team));
        Self { offered, places, panels }
    }
}

#[derive(Default)]
pub struct Request {
    pub user: Option<u32>,
    pub history: Vec<u32>,
    pub weights: Option<Vec<f32>>,
    /// These are scored first, whatever else is.
    pub listed: Vec<u32>,
    /// These are not sought in the catalogue. They may be in any order.
    pub excluded: Vec<u32>,
}

impl Request {
    pub fn query(&self) -> Query<'_> {
        Query { user: self.user, history: &self.history, weights: self.weights.as_deref() }
    }
}

/// One thread's kernels and buffers.
pub struct Ranker<'a> {
    vectors: Option<&'a dyn VectorModel>,
    score_list: ListScorer<'a>,
    users: Matrix,
    search: Search,
    lists: Vec<Shortlist>,
    items: Vec<u32>,
    scores: Vec<f32>,
}

impl<'a> Ranker<'a> {
    pub fn new(model: &'a dyn Scorer, level: SimdLevel) -> Self {
        let vectors = model.vectors();
        Self {
            vectors,
            score_list: model.list_scorer(level),
            users: Matrix::zeros(TILE_USERS, vectors.map_or(0, |model| model.items().width())),
            search: Search::new(level),
            lists: vec![Shortlist::default(); TILE_USERS],
            items: Vec::new(),
            scores: Vec::new(),
        }
    }

    /// The most requests that `score` takes, if each is to get about `items` items.
    pub fn block_len(items: usize) -> usize {
        (BLOCK_ITEMS / items.max(1)).clamp(1, TILE_USERS)
    }

    /// Gives `take` each request's number, and items with their scores: those that it lists, and
    /// then some of `catalogue`, among which are its `k` best.
    pub fn score(
        &mut self,
        requests: &[Request],
        (catalogue, k): (Option<&Catalogue>, usize),
        mut take: impl FnMut(usize, &[u32], &[f32]),
    ) {
        let Self { vectors, score_list, users, search, lists, items, scores } = self;
        let width = vectors.map_or(0, |model| model.items().width());
        let lists = &mut lists[..requests.len()];
        if let Some(model) = vectors {
            let mut all = vec![0.0; requests.len() * width];
            model.user_vectors(&Vec::from_iter(requests.iter().map(Request::query)), &mut all);
            all.chunks(width).enumerate().for_each(|(at, vector)| users.set_row(at, vector));
        }
        for (request, Shortlist { excluded, .. }) in requests.iter().zip(&mut *lists) {
            if let Some(Catalogue { places, .. }) = catalogue {
                let places = request.excluded.iter().map(|&item| places[item as usize]);
                excluded.clear();
                excluded.extend(places.filter(|&place| place != NOT_OFFERED));
                // Most of them are in order already, which this sort makes use of.
                excluded.sort();
                excluded.dedup();
                excluded.reverse();
            }
        }
        if let Some(Catalogue { panels: Some(panels), offered, .. }) = catalogue {
            search.fill(lists, users, panels, k.min(offered.len()) + SPARE_ITEMS);
        }
        for (at, (request, list)) in requests.iter().zip(lists).enumerate() {
            items.clone_from(&request.listed);
            match catalogue {
                // A vector that is not finite gives the padding NaN for a score, like any item.
                Some(Catalogue { offered, panels: Some(_), .. }) => {
                    items.extend(list.places().filter_map(|place| offered.get(place as usize)));
                }
                Some(Catalogue { offered, .. }) => {
                    let mut start = 0;
                    for place in list.excluded.iter().rev().map(|&place| place as usize) {
                        items.extend(&offered[start..place]);
                        start = place + 1;
                    }
                    items.extend(&offered[start..]);
                }
                None => {}
            }
            scores.resize(items.len(), 0.0);
            score_list(request.query(), &users.row(at).as_flattened()[..width], items, scores);
            take(at, items, scores);
        }
    }
}
