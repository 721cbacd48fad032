//! A saved recommender in memory: its ids, what its users have seen, and its vectors.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use sparsemill_core::Result;
use sparsemill_family::folder::Ids;
use sparsemill_family::{Catalogue, Names, Recommender, Side, TakeVectors, Vectors};

use crate::catalogue::Offered;
use crate::model::{Cosine, Scorer, VectorModel};
use crate::ranker::Request;
use crate::saved::{ITEMS, SavedRecommender, Seen, USERS};

/// How many vectors are handed over at once.
const RUN_ROWS: usize = 1024;

/// For `Family::recommender`. `model` has the saved weights, in the model's own order.
pub fn recommender(
    saved: SavedRecommender,
    model: impl Scorer + Send + 'static,
) -> Result<Box<dyn Recommender>> {
    let mut dislikes_of_unknown = HashMap::<_, Vec<_>>::new();
    for (user, item) in saved.unlisted_dislikes()? {
        if let Some(item) = saved.ids[ITEMS].row_of(&item) {
            dislikes_of_unknown.entry(user).or_default().push(item as u32);
        }
    }
    Ok(Box::new(LoadedRecommender {
        titles: saved.titles()?,
        seen: saved.seen()?,
        ids: saved.ids,
        dislikes_of_unknown,
        model: Box::new(model),
        cosine: OnceLock::new(),
    }))
}

pub(crate) struct LoadedRecommender {
    pub ids: [Ids; 2],
    titles: HashMap<String, String>,
    pub seen: Seen,
    /// Of users who have no positives, and so no row.
    pub dislikes_of_unknown: HashMap<String, Vec<u32>>,
    pub model: Box<dyn Scorer + Send>,
    cosine: OnceLock<Cosine>,
}

impl LoadedRecommender {
    pub fn cosine(&self) -> &Cosine {
        self.cosine.get_or_init(|| Cosine::of(self.model.item_rows(), self.ids[ITEMS].count()))
    }

    /// A user's history, with the items that they have seen as the excluded ones.
    pub fn request_of(&self, user: usize) -> Result<Request> {
        let run = self.seen.read(user..user + 1)?;
        let (history, weights) = match run.repeats(user) {
            [] => (run.history(user), run.weights(user)),
            sequence => (sequence, None),
        };
        Ok(Request {
            user: Some(user as u32),
            history: history.into(),
            weights: weights.map(Vec::from),
            listed: Vec::new(),
            excluded: run.items(user).into(),
        })
    }

    fn user_vectors(&self, model: &dyn VectorModel, users: &[u32]) -> Result<Vec<f32>> {
        let requests = users.iter().map(|&user| self.request_of(user as usize));
        let requests = requests.collect::<Result<Vec<_>>>()?;
        let mut vectors = vec![0.0; users.len() * model.items().width()];
        model.user_vectors(&Vec::from_iter(requests.iter().map(Request::query)), &mut vectors);
        Ok(vectors)
    }
}

impl Recommender for LoadedRecommender {
    fn ids(&self) -> &[Ids; 2] {
        &self.ids
    }

    fn titles(&self) -> &HashMap<String, String> {
        &self.titles
    }

    fn load_whole(&mut self) -> Result<()> {
        self.seen.load()
    }

    fn catalogue(self: Arc<Self>, offered: Vec<u32>) -> Box<dyn Catalogue> {
        Box::new(Offered::new(self, offered))
    }

    fn vectors(&self, side: Side, take: TakeVectors) -> Result<()> {
        let ids = &self.ids[if side == Side::Users { USERS } else { ITEMS }];
        for rows in Vec::from_iter(0..ids.count() as u32).chunks(RUN_ROWS) {
            let own = self.model.user_rows().filter(|_| side == Side::Users);
            let own = own.unwrap_or_else(|| self.model.item_rows());
            let (values, biases) = match (self.model.vectors(), side) {
                (Some(model), Side::Users) => (self.user_vectors(model, rows)?, None),
                (model, _) => (
                    rows.iter().flat_map(|&row| own.weights(row)).copied().collect(),
                    model.map(|model| {
                        Vec::from_iter(rows.iter().map(|&row| model.items().bias(row)))
                    }),
                ),
            };
            let names = Names::Ids(rows.iter().map(|&row| ids.id(row as usize)).collect());
            take(Vectors {
                names,
                width: own.width(),
                values: &values,
                biases: biases.as_deref(),
            })?;
        }
        Ok(())
    }
}
