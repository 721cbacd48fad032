//! What ranking needs of a model.

use fearless_simd::prelude::*;
use sparsemill_kernels::simd::{Vector, load, with_simd};
use sparsemill_kernels::{Rows, SimdLevel};

/// Whom items are scored for.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// `None` for a visitor.
    pub user: Option<u32>,
    /// Oldest first. It may be empty. It has repeats only for a model that reads them.
    pub history: &'a [u32],
    /// One for each item of the history, if the data has weights.
    pub weights: Option<&'a [f32]>,
}

/// An item's score is the product of a user's vector and the item's row, plus the item's bias.
pub struct ItemVectors {
    width: usize,
    rows: Vec<f32>,
    biases: Vec<f32>,
}

impl ItemVectors {
    /// `rows` has `width` floats for each of `biases`.
    pub fn new(width: usize, rows: &[f32], biases: &[f32]) -> Self {
        assert_eq!(rows.len(), width * biases.len());
        Self { width, rows: rows.into(), biases: biases.into() }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    #[inline]
    pub fn row(&self, item: u32) -> &[f32] {
        &self.rows[item as usize * self.width..][..self.width]
    }

    #[inline]
    pub fn bias(&self, item: u32) -> f32 {
        self.biases[item as usize]
    }
}

/// A model that scores the whole catalogue by one matrix product.
pub trait VectorModel: Sync {
    fn items(&self) -> &ItemVectors;

    /// `vector` is as wide as an item's row, and is zero beforehand.
    fn user_vector(&self, query: Query, vector: &mut [f32]);

    /// The same for several queries, whose vectors lie end to end.
    fn user_vectors(&self, queries: &[Query], vectors: &mut [f32]) {
        let vectors = vectors.chunks_mut(self.items().width());
        queries.iter().zip(vectors).for_each(|(&query, vector)| self.user_vector(query, vector));
    }

    /// Whether an item that a user had twice is in the history twice.
    fn reads_repeats(&self) -> bool {
        false
    }
}

impl<M: VectorModel + ?Sized> VectorModel for &M {
    fn items(&self) -> &ItemVectors {
        (**self).items()
    }

    fn user_vector(&self, query: Query, vector: &mut [f32]) {
        (**self).user_vector(query, vector);
    }

    fn user_vectors(&self, queries: &[Query], vectors: &mut [f32]) {
        (**self).user_vectors(queries, vectors);
    }

    fn reads_repeats(&self) -> bool {
        (**self).reads_repeats()
    }
}

/// Takes a query, its vector if the model has vectors, and some items, and writes their scores. It
/// has one thread's kernels and buffers.
pub type ListScorer<'a> = Box<dyn FnMut(Query, &[f32], &[u32], &mut [f32]) + Send + 'a>;

/// Any model that scores items. Every [`VectorModel`] is one.
pub trait Scorer: Sync {
    /// Vectors that put a user's items in the order of their scores, but for rounding. With them,
    /// only the best few of a catalogue are given to the list scorer.
    fn vectors(&self) -> Option<&dyn VectorModel>;

    fn list_scorer(&self, level: SimdLevel) -> ListScorer<'_>;

    /// The rows whose cosine says how alike two items are.
    fn item_rows(&self) -> Rows<'_>;

    /// Those of a model that has learned a row for each user.
    fn user_rows(&self) -> Option<Rows<'_>> {
        None
    }

    /// If not, a visitor gets the items that are most like their own.
    fn scores_visitors(&self) -> bool {
        true
    }

    fn reads_repeats(&self) -> bool {
        self.vectors().is_some_and(VectorModel::reads_repeats)
    }
}

impl<M: VectorModel> Scorer for M {
    fn vectors(&self) -> Option<&dyn VectorModel> {
        Some(self)
    }

    fn list_scorer(&self, level: SimdLevel) -> ListScorer<'_> {
        products(self.items(), level)
    }

    fn item_rows(&self) -> Rows<'_> {
        let ItemVectors { width, rows, .. } = self.items();
        Rows::new(rows, *width, *width)
    }
}

/// It is not generic, so that it is compiled here, with the kernels' options.
fn products(vectors: &ItemVectors, level: SimdLevel) -> ListScorer<'_> {
    Box::new(move |_, vector, items, scores| {
        with_simd!(level, simd => {
            for (&item, score) in items.iter().zip(scores) {
                *score = dot(simd, vector, vectors.row(item)) + vectors.bias(item);
            }
        });
    })
}

#[inline(always)]
fn dot<S: Simd>(simd: S, first: &[f32], second: &[f32]) -> f32 {
    let ((first, first_rest), (second, second_rest)) = (first.as_chunks(), second.as_chunks());
    let mut sum = Vector::splat(simd, 0.0);
    for (first, second) in first.iter().zip(second) {
        sum = load(simd, first).mul_add(load(simd, second), sum);
    }
    first_rest.iter().zip(second_rest).fold(sum.reduce_sum(), |sum, (a, b)| sum + a * b)
}

/// Scores an item by the cosine between its row and the mean direction of the history's rows.
pub(crate) struct Cosine(ItemVectors);

impl Cosine {
    pub fn of(rows: Rows, items: usize) -> Self {
        let width = rows.width();
        let mut rows = Vec::from_iter((0..items as u32).map(|item| rows.weights(item))).concat();
        rows.chunks_mut(width).for_each(|row| _ = set_length(row, 1.0));
        Self(ItemVectors { width, rows, biases: vec![0.0; items] })
    }
}

impl VectorModel for Cosine {
    fn items(&self) -> &ItemVectors {
        &self.0
    }

    fn user_vector(&self, query: Query, vector: &mut [f32]) {
        for &item in query.history {
            vector.iter_mut().zip(self.0.row(item)).for_each(|(sum, value)| *sum += value);
        }
        set_length(vector, 1.0);
    }
}

/// Returns the length before. A row of zeros stays as it is.
pub fn set_length(row: &mut [f32], wanted: f32) -> f32 {
    let length = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let factor = if length > 0.0 { f64::from(wanted) / length } else { 0.0 };
    row.iter_mut().for_each(|value| *value = (f64::from(*value) * factor) as f32);
    length as f32
}
