//! Pooling by running sums, so that a history costs its length and not the square of it.

use fearless_simd::prelude::*;
use sparsemill_kernels::matmul::Matrix;

use super::vector::{add_product, add_scaled, blend, scale, set_scaled};
use crate::backend::{Pooling, Run};

/// The row of the sums that goes with the first gate. Each decay's follows.
const MEAN: usize = 0;

/// A row for the weighted total of a run's entries, and a row of sums for each gate.
pub fn state_for(pooling: Pooling, columns: usize) -> [Matrix; 2] {
    [1, 1 + pooling.decays.len()].map(|rows| Matrix::zeros(rows, columns))
}

/// Moves `sums` on from before `entry` to after it.
#[inline(always)]
fn decay_sums<S: Simd>(simd: S, pooling: Pooling, rows: &Matrix, entry: usize, sums: &mut Matrix) {
    let row = rows.row(pooling.rows[entry] as usize);
    for (at, &decay) in pooling.decays.iter().enumerate() {
        blend(simd, (decay, sums.row_mut(1 + at)), (1.0 - decay, row));
    }
}

/// Sets the sums to what they are before the run's first target.
#[inline(always)]
fn begin_run<S: Simd>(
    simd: S,
    pooling: Pooling,
    rows: &Matrix,
    run: &Run,
    [total, sums]: &mut [Matrix; 2],
) {
    total.clear();
    sums.clear();
    for entry in run.targets.start..run.end {
        let row = rows.row(pooling.rows[entry] as usize);
        add_scaled(simd, total.row_mut(0), pooling.weights[entry], row);
    }
    for entry in run.start..run.targets.start {
        decay_sums(simd, pooling, rows, entry, sums);
    }
}

#[inline(always)]
fn set_mean<S: Simd>(
    simd: S,
    pooling: Pooling,
    rows: &Matrix,
    (target, factor): (usize, f32),
    [total, sums]: &mut [Matrix; 2],
) {
    let own = rows.row(pooling.rows[target] as usize);
    set_scaled(simd, sums.row_mut(MEAN), factor, total.row(0));
    add_scaled(simd, sums.row_mut(MEAN), -factor * pooling.weights[target], own);
}

/// `pooled` starts as zeros.
#[inline(always)]
pub fn forward<S: Simd>(
    simd: S,
    pooling: Pooling,
    [rows, gates]: [&Matrix; 2],
    state: &mut [Matrix; 2],
    pooled: &mut Matrix,
) {
    let mut query = 0;
    for run in pooling.runs {
        begin_run(simd, pooling, rows, run, state);
        let factor = pooling.mean_factors(run);
        for target in run.targets.clone() {
            set_mean(simd, pooling, rows, (target, factor(target)), state);
            for gate in 0..=pooling.decays.len() {
                add_product(simd, pooled.row_mut(query), gates.row(gate), state[1].row(gate));
            }
            decay_sums(simd, pooling, rows, target, &mut state[1]);
            query += 1;
        }
    }
}

/// The gates' gradients take the forward pass's sums, which are cheaper to compute again than to
/// keep. The rows' gradients then come from the same kind of sums, run backward in time.
#[inline(always)]
pub fn backward<S: Simd>(
    simd: S,
    pooling: Pooling,
    [rows, gates, gradient]: [&Matrix; 3],
    state: &mut [Matrix; 2],
    [of_rows, of_gates]: [&mut Matrix; 2],
) {
    let mut first_query = 0;
    for run in pooling.runs {
        begin_run(simd, pooling, rows, run, state);
        let (factor, query_of) =
            (pooling.mean_factors(run), move |target| first_query + target - run.targets.start);
        for target in run.targets.clone() {
            set_mean(simd, pooling, rows, (target, factor(target)), state);
            for gate in 0..=pooling.decays.len() {
                add_product(
                    simd,
                    of_gates.row_mut(gate),
                    gradient.row(query_of(target)),
                    state[1].row(gate),
                );
            }
            decay_sums(simd, pooling, rows, target, &mut state[1]);
        }
        let [total, sums] = &mut *state;
        total.clear();
        sums.clear();
        for entry in (run.start..run.targets.end).rev() {
            let of_row = of_rows.row_mut(pooling.rows[entry] as usize);
            for (at, &decay) in pooling.decays.iter().enumerate() {
                add_scaled(simd, of_row, 1.0 - decay, sums.row(1 + at));
                scale(simd, sums.row_mut(1 + at), decay);
            }
            if entry < run.targets.start {
                continue;
            }
            sums.row_mut(MEAN).as_flattened_mut().fill(0.0);
            for gate in 0..=pooling.decays.len() {
                add_product(
                    simd,
                    sums.row_mut(gate),
                    gradient.row(query_of(entry)),
                    gates.row(gate),
                );
            }
            // Every entry of the mean gets the total below, so a target's own part is taken off here.
            add_scaled(simd, total.row_mut(0), factor(entry), sums.row(MEAN));
            add_scaled(simd, of_row, -factor(entry) * pooling.weights[entry], sums.row(MEAN));
        }
        for entry in run.targets.start..run.end {
            add_scaled(
                simd,
                of_rows.row_mut(pooling.rows[entry] as usize),
                pooling.weights[entry],
                total.row(0),
            );
        }
        first_query += run.targets.len();
    }
}
