//! EASE at a low rank, by subspace iteration.
//!
//! With X the users' items, EASE needs S = Xᵀ(XXᵀ + λI)⁻¹X. For any Z with a row for each user, and
//! Y = XᵀZ, the best approximation to S from Z's columns is Y(YᵀY + λZᵀZ)⁻¹Yᵀ. An iteration takes
//! Z = XW from the rows W so far, and factors that approximation into the next WWᵀ. The result is
//! exact when W has as many columns as X has rank.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};
use sparsemill_datasets::Dataset;
use sparsemill_kernels::Team;
use sparsemill_ranking::LossWeights;

/// The columns that go through the data together, so that their part of W and Y stays in cache.
const COLUMNS: usize = 32;
/// The rows of a block of a product.
const BLOCK: usize = 128;
/// Columns beyond X's rank come out as zeros. A few are kept, in case a random one is nearly redundant.
const SPARE_COLUMNS: usize = 16;
/// A column with a smaller share of its square outside the earlier ones is only rounding.
const MIN_PIVOT: f64 = 1e-11;

pub struct Solver<'a> {
    data: &'a Dataset,
    /// X's entries, in the order of the histories.
    entries: Vec<f32>,
    l2: f64,
}

impl<'a> Solver<'a> {
    pub fn new(data: &'a Dataset, balance: f64, l2: f64) -> Self {
        let weights = LossWeights::new(data, balance);
        let of_user = |user| (0..data.history_of(user).len()).map(weights.of(data, user));
        Self { data, entries: (0..data.users()).flat_map(of_user).map(f32::sqrt).collect(), l2 }
    }

    pub fn items(&self) -> usize {
        self.data.items() as usize
    }

    pub fn memory_bytes(data: &Dataset, width: usize, threads: usize) -> usize {
        let doubles =
            data.items() as usize * (width + threads * (2 * COLUMNS + BLOCK)) + 3 * width * width;
        doubles * size_of::<f64>() + size_of_val(data.train_items())
    }

    /// Improves the rows, and returns their loss: ‖X‖² − ‖XW‖². At full rank, that is the least
    /// penalized squared error with which a linear map gives X back.
    pub fn iterate(&self, rows: ArrayViewMut2<f32>, team: &mut Team) -> f64 {
        let most_rank = self.data.users().min(self.data.items()) as usize;
        let useful = rows.ncols().min(most_rank + SPARE_COLUMNS);
        let (mut rows, mut rest) = rows.split_at(Axis(1), useful);
        rest.fill(0.0);
        let (mut products, width) = (Array2::<f64>::zeros(rows.dim()), rows.ncols());
        let parts = products
            .axis_chunks_iter_mut(Axis(1), COLUMNS)
            .zip(rows.axis_chunks_iter(Axis(1), COLUMNS));
        share(team, parts, |(products, rows)| {
            let mut sums = vec![[0.0; COLUMNS]; rows.nrows()];
            self.for_each_user(*rows, |user, items, entries| {
                for (&item, &entry) in items.iter().zip(entries) {
                    add_scaled(&mut sums[item as usize], entry, user);
                }
            });
            products
                .indexed_iter_mut()
                .for_each(|((item, column), product)| *product = sums[item][column]);
        });

        // ZᵀZ is WᵀY. Only the lower triangle is needed.
        let mut gram = Array2::<f64>::zeros((width, width));
        share(team, gram.axis_chunks_iter_mut(Axis(0), BLOCK).enumerate(), |(at, block)| {
            let (start, end) = (*at * BLOCK, *at * BLOCK + block.nrows());
            let left = rows.slice(s![.., start..end]).mapv(|weight| self.l2 * f64::from(weight))
                + products.slice(s![.., start..end]);
            general_mat_mul(
                1.0,
                &left.t(),
                &products.slice(s![.., ..end]),
                0.0,
                &mut block.slice_mut(s![.., ..end]),
            );
        });

        let inverse = &inverse_factor(gram);
        let blocks = rows
            .axis_chunks_iter_mut(Axis(0), BLOCK)
            .zip(products.axis_chunks_iter(Axis(0), BLOCK));
        share(team, blocks, |(rows, products)| {
            for start in (0..width).step_by(BLOCK) {
                let end = width.min(start + BLOCK);
                let solved =
                    products.slice(s![.., ..end]).dot(&inverse.slice(s![start..end, ..end]).t());
                rows.slice_mut(s![.., start..end])
                    .zip_mut_with(&solved, |weight, &value| *weight = value as f32);
            }
        });
        self.loss(rows.view(), team)
    }

    fn loss(&self, rows: ArrayView2<f32>, team: &mut Team) -> f64 {
        let mut squares = vec![0.0; rows.ncols().div_ceil(COLUMNS)];
        share(
            team,
            squares.iter_mut().zip(rows.axis_chunks_iter(Axis(1), COLUMNS)),
            |(sum, rows)| {
                self.for_each_user(*rows, |user, _, _| {
                    **sum += user.iter().map(|value| value * value).sum::<f64>()
                });
            },
        );
        self.entries.iter().map(|&entry| f64::from(entry).powi(2)).sum::<f64>()
            - squares.iter().sum::<f64>()
    }

    /// Gives `take` each user's row of XW for a few columns of W, and the user's items and entries.
    fn for_each_user(
        &self,
        columns: ArrayView2<f32>,
        mut take: impl FnMut(&[f64; COLUMNS], &[u32], &[f32]),
    ) {
        let mut rows = vec![[0.0; COLUMNS]; columns.nrows()];
        columns
            .indexed_iter()
            .for_each(|((item, column), &weight)| rows[item][column] = weight.into());
        for (user, &first) in (0..self.data.users()).zip(self.data.train_offsets()) {
            let (items, mut sum) = (self.data.history_of(user), [0.0; COLUMNS]);
            let entries = &self.entries[first as usize..][..items.len()];
            items
                .iter()
                .zip(entries)
                .for_each(|(&item, &entry)| add_scaled(&mut sum, entry, &rows[item as usize]));
            take(&sum, items, entries);
        }
    }
}

fn add_scaled(sum: &mut [f64; COLUMNS], factor: f32, row: &[f64; COLUMNS]) {
    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += f64::from(factor) * value);
}

/// Deals the parts to the threads in turn, since their costs may rise from the first to the last.
fn share<T: Send>(team: &mut Team, parts: impl Iterator<Item = T>, work: impl Fn(&mut T) + Sync) {
    let mut shares = Vec::from_iter((0..team.threads()).map(|_| Vec::new()));
    parts.enumerate().for_each(|(at, part)| shares[at % team.threads()].push(part));
    team.each(&mut shares, |_, parts| parts.iter_mut().for_each(&work));
}

/// The inverse of the Cholesky factor of a matrix, of which only the lower triangle is read. A row
/// that depends on the earlier ones gets zeros.
fn inverse_factor(mut matrix: Array2<f64>) -> Array2<f64> {
    let least = matrix.diag().mapv(|square| MIN_PIVOT * square).to_vec();
    let mut inverse = Array2::zeros(matrix.dim());
    invert_by_halves(matrix.view_mut(), &least, inverse.view_mut());
    inverse
}

/// Splitting in two leaves nearly all of the work to matrix products.
fn invert_by_halves(matrix: ArrayViewMut2<f64>, least: &[f64], mut inverse: ArrayViewMut2<f64>) {
    if let [least] = *least {
        let pivot = matrix[(0, 0)];
        inverse[(0, 0)] = if pivot > least.max(0.0) { pivot.sqrt().recip() } else { 0.0 };
        return;
    }
    let half = least.len() / 2;
    let (top, bottom) = (s![..half, ..half], s![half.., half..]);
    let (first, between, mut second) = matrix.multi_slice_move((top, s![half.., ..half], bottom));
    invert_by_halves(first, &least[..half], inverse.slice_mut(top));
    let factor = between.dot(&inverse.slice(top).t());
    general_mat_mul(-1.0, &factor, &factor.t(), 1.0, &mut second);
    invert_by_halves(second, &least[half..], inverse.slice_mut(bottom));
    let corner = -inverse.slice(bottom).dot(&factor).dot(&inverse.slice(top));
    inverse.slice_mut(s![half.., ..half]).assign(&corner);
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use sparsemill_core::random::Stream;
    use sparsemill_core::settings::Holdout;

    use super::*;

    /// At full rank, (XᵀX + λI) WWᵀ = XᵀX. There are more columns than the rank, and than a block.
    #[test]
    fn enough_columns_give_the_exact_solution_on_any_threads() {
        let config = ProptestConfig {
            cases: 12,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        };
        let pairs = (1..300u32, 1..150u32)
            .prop_flat_map(|(users, items)| vec((0..users, 0..items), 1..3000));
        proptest!(config, |(pairs in pairs, l2 in 0.1..500.0)| {
            let data = &Dataset::from_pairs(&pairs, Holdout::None);
            let has = |(user, item): (usize, usize)| data.history_of(user as u32).contains(&(item as u32));
            let x = Array2::from_shape_fn((data.users() as usize, data.items() as usize), |at| f64::from(u8::from(has(at))));
            let [one, three] = [1, 3].map(|threads| {
                let random = |(item, column)| Stream::new(item as u64, "rows").normal_pair(column as u64)[0];
                let (mut rows, team) = (Array2::from_shape_fn((x.ncols(), 170), random), &mut Team::new(threads).unwrap());
                let losses = [(); 2].map(|()| Solver::new(data, 0.0, l2).iterate(rows.view_mut(), team));
                (rows.mapv(f64::from), losses[1])
            });
            assert_eq!(one, three);
            let (gram, similarities) = (x.t().dot(&x), one.0.dot(&one.0.t()));
            let errors = gram.dot(&similarities) + l2 * &similarities - &gram;
            assert!(errors.iter().all(|error| error.abs() < 1e-3), "{errors}");
            let loss = (&x - x.dot(&similarities)).pow2().sum() + l2 * similarities.pow2().sum();
            assert!((one.1 - loss).abs() < 1e-4 * loss, "{}, not {loss}", one.1);
        });
    }
}
