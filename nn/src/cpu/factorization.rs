//! A factorization machine, computed from its rows with no tensor of the fields' vectors.
//!
//! A row is the factors and then the key's own weight. So the sum of a sample's rows has the linear
//! term in its last column, and what the pairs' products need in the others (Rendle, 2010).

use fearless_simd::prelude::*;
use sparsemill_kernels::matmul::Matrix;
use sparsemill_kernels::simd::{LANES, Vector, load};

use crate::layer_ops::Bags;

/// This many vectors of a row are in registers at once, which is a whole row of the usual 16 factors.
const AT_ONCE: usize = 3;

/// As [`Matrix::vectors`] gives them.
type Vectors<'a> = (&'a [[f32; LANES]], usize);

/// Vectors of the rows, from `first` on.
struct Columns<S: Simd, const N: usize> {
    simd: S,
    first: usize,
    /// 1 in the columns of the factors, and in that of the key's weight; otherwise 0.
    of_factors: [Vector<S>; N],
    of_weight: [Vector<S>; N],
}

macro_rules! for_all_columns {
    ($simd:ident, $factors:ident, $columns:ident => $body:expr) => {
        let vectors = ($factors + 1).div_ceil(LANES);
        for first in (0..vectors / AT_ONCE).map(|run| run * AT_ONCE) {
            let $columns = Columns::<S, AT_ONCE>::new($simd, first, $factors);
            $body;
        }
        for first in vectors / AT_ONCE * AT_ONCE..vectors {
            let $columns = Columns::<S, 1>::new($simd, first, $factors);
            $body;
        }
    };
}

/// Adds to the logits, and sets `sums` to each sample's weighted sum of its rows.
#[inline(always)]
pub fn forward<S: Simd>(
    simd: S,
    bags: Bags,
    (rows, factors): (&Matrix, usize),
    sums: &mut Matrix,
    logits: &mut Matrix,
) {
    for_all_columns!(simd, factors, columns => columns.forward(bags, rows, sums, logits));
}

#[inline(always)]
pub fn backward<S: Simd>(
    simd: S,
    bags: Bags,
    (rows, factors): (&Matrix, usize),
    [sums, of_logits]: [&Matrix; 2],
    of_rows: &mut Matrix,
) {
    for_all_columns!(simd, factors, columns => columns.backward(bags, [rows, sums, of_logits], of_rows));
}

impl<S: Simd, const N: usize> Columns<S, N> {
    #[inline(always)]
    fn new(simd: S, first: usize, factors: usize) -> Self {
        let zeros = [Vector::splat(simd, 0.0); N];
        let mut columns = Self { simd, first, of_factors: zeros, of_weight: zeros };
        for at in 0..N {
            let numbers: [usize; LANES] = std::array::from_fn(|lane| (first + at) * LANES + lane);
            columns.of_factors[at] = load(simd, &numbers.map(|it| f32::from(it < factors)));
            columns.of_weight[at] = load(simd, &numbers.map(|it| f32::from(it == factors)));
        }
        columns
    }

    /// A row times its weight.
    #[inline(always)]
    fn scaled(&self, (vectors, stride): Vectors, row: u32, weight: f32) -> [Vector<S>; N] {
        let (start, mut scaled) = (row as usize * stride, self.of_factors);
        let row = &vectors[start..start + N];
        for at in 0..N {
            scaled[at] = load(self.simd, &row[at]) * weight;
        }
        scaled
    }

    /// Gives `take` each of a sample's fields: the weighted sum of its rows, and those rows and weights.
    #[inline(always)]
    fn for_each_field(
        &self,
        (bags, sample): (Bags, usize),
        rows: &Matrix,
        mut take: impl FnMut([Vector<S>; N], &[u32], &[f32]),
    ) {
        let (vectors, stride) = rows.vectors();
        let rows = (&vectors[self.first..], stride);
        if let Some(entries) = bags.lone_entries(sample) {
            for (&row, &weight) in entries {
                take(self.scaled(rows, row, weight), &[row], &[weight]);
            }
            return;
        }
        for bag in sample * bags.fields..(sample + 1) * bags.fields {
            let (places, weights) =
                (&bags.rows[bags.entries(bag)], &bags.weights[bags.entries(bag)]);
            let mut field = [Vector::splat(self.simd, 0.0); N];
            for (&row, &weight) in places.iter().zip(weights) {
                let term = self.scaled(rows, row, weight);
                for at in 0..N {
                    field[at] += term[at];
                }
            }
            take(field, places, weights);
        }
    }

    #[inline(always)]
    fn forward(&self, bags: Bags, rows: &Matrix, sums: &mut Matrix, logits: &mut Matrix) {
        let zero = Vector::splat(self.simd, 0.0);
        for sample in 0..bags.samples() {
            let (mut sum, mut squares, mut total) = ([zero; N], [zero; N], zero);
            self.for_each_field(
                (bags, sample),
                rows,
                #[inline(always)]
                |field, _, _| {
                    for at in 0..N {
                        sum[at] += field[at];
                        squares[at] = field[at].mul_add(field[at], squares[at]);
                    }
                },
            );
            for at in 0..N {
                let pairs = sum[at].mul_sub(sum[at], squares[at]) * 0.5;
                total += pairs.mul_add(self.of_factors[at], sum[at] * self.of_weight[at]);
                sum[at].store_array(&mut sums.row_mut(sample)[self.first + at]);
            }
            logits.row_mut(sample)[0][0] += total.reduce_sum();
        }
    }

    #[inline(always)]
    fn backward(&self, bags: Bags, [rows, sums, of_logits]: [&Matrix; 3], of_rows: &mut Matrix) {
        let (of_rows, stride) = of_rows.vectors_mut();
        let of_rows = &mut of_rows[self.first..];
        for sample in 0..bags.samples() {
            // A field's gradient is `whole`, less its own share of the sum.
            let (of_logit, mut whole, mut own) =
                (of_logits.row(sample)[0][0], self.of_factors, self.of_factors);
            for at in 0..N {
                let sum = load(self.simd, &sums.row(sample)[self.first + at]);
                whole[at] = sum.mul_add(self.of_factors[at], self.of_weight[at]) * of_logit;
                own[at] *= -of_logit;
            }
            self.for_each_field(
                (bags, sample),
                rows,
                #[inline(always)]
                |field, places, weights| {
                    for (&place, &weight) in places.iter().zip(weights) {
                        let start = place as usize * stride;
                        let row = &mut of_rows[start..start + N];
                        for at in 0..N {
                            let gradient = field[at].mul_add(own[at], whole[at]);
                            gradient
                                .mul_add(weight, load(self.simd, &row[at]))
                                .store_array(&mut row[at]);
                        }
                    }
                },
            );
        }
    }
}
