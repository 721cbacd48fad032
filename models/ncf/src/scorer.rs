//! Scores items with a model's weights, to evaluate it or to recommend.

use std::sync::OnceLock;

use sparsemill_kernels::{Rows, SimdLevel};
use sparsemill_ranking::{ItemVectors, ListScorer, Query, Scorer, VectorModel};

use crate::cpu::Network;
use crate::shape::{DENSE, ITEMS, Shape, TABLES, USERS};

/// Gives tiles long enough for the default 100 candidates.
const SCORING_GROUP_LEN: usize = 25;

pub struct NcfScorer(Weights);

/// As a `VectorModel` it leaves out the tower, and the biases that all of a user's scores share.
struct Weights {
    shape: Shape,
    tables: [Vec<f32>; TABLES],
    /// The user in the first of the users' rows.
    first_user: u32,
    vectors: OnceLock<ItemVectors>,
}

impl NcfScorer {
    pub fn new(shape: &Shape, tables: [Vec<f32>; TABLES]) -> Self {
        Self(Weights { shape: shape.clone(), tables, first_user: 0, vectors: OnceLock::new() })
    }

    /// Replaces the users' rows with those from `first_user` on.
    pub fn set_users(&mut self, first_user: u32, rows: Vec<f32>) {
        (self.0.first_user, self.0.tables[USERS]) = (first_user, rows);
    }
}

impl Scorer for NcfScorer {
    fn vectors(&self) -> Option<&dyn VectorModel> {
        (self.0.shape.tower_columns == 0).then_some(&self.0)
    }

    fn list_scorer(&self, level: SimdLevel) -> ListScorer<'_> {
        let Weights { shape, tables, .. } = &self.0;
        let (mut network, width) =
            (Network::new(level, shape, SCORING_GROUP_LEN), shape.row_width());
        network.load(&tables[DENSE]);
        Box::new(move |query, _, items, logits| {
            network.score(
                self.0.user_row(query),
                Rows::new(&tables[ITEMS], width, width),
                items,
                logits,
            );
        })
    }

    fn item_rows(&self) -> Rows<'_> {
        let Weights { shape, tables, .. } = &self.0;
        Rows::new(&tables[ITEMS], shape.embedding_width(), shape.row_width())
    }

    fn user_rows(&self) -> Option<Rows<'_>> {
        let Weights { shape, tables, .. } = &self.0;
        Some(Rows::new(&tables[USERS], shape.embedding_width(), shape.row_width()))
    }

    fn scores_visitors(&self) -> bool {
        false
    }
}

impl Weights {
    fn user_row(&self, query: Query) -> &[f32] {
        let user = query.user.expect("it does not score visitors") - self.first_user;
        &self.tables[USERS][user as usize * self.shape.row_width()..][..self.shape.row_width()]
    }
}

impl VectorModel for Weights {
    fn items(&self) -> &ItemVectors {
        self.vectors.get_or_init(|| {
            let (factors, rows) =
                (self.shape.factors, self.tables[ITEMS].chunks(self.shape.row_width()));
            let biases =
                Vec::from_iter(rows.clone().map(|row| row.get(factors).copied().unwrap_or(0.0)));
            ItemVectors::new(
                factors,
                &Vec::from_iter(rows.map(|row| &row[..factors])).concat(),
                &biases,
            )
        })
    }

    fn user_vector(&self, query: Query, vector: &mut [f32]) {
        vector.copy_from_slice(&self.user_row(query)[..self.shape.factors]);
        // The head of `mf` has no weights.
        let head = &self.tables[DENSE][self.shape.head.weights.clone()];
        vector.iter_mut().zip(head).for_each(|(factor, weight)| *factor *= weight);
    }
}
