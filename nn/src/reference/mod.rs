//! Every operation as its formula reads, in float64.

mod attention_ops;
mod layer_ops;

use ndarray::{Array1, Array2, ArrayView1, Axis};
use sparsemill_core::settings::Loss;
use sparsemill_core::{Failure, Result};
use sparsemill_kernels::Dropout;

use crate::backend::{Backend, Contrast, MIN_SQUARED_NORM, Pooling, Run, Tensor};

#[derive(Default)]
pub struct Reference {
    tensors: Vec<Array2<f64>>,
    loss: f64,
}

impl Reference {
    pub fn add(&mut self, values: Array2<f64>) -> Tensor {
        let ((rows, columns), index) = (values.dim(), self.tensors.len());
        self.tensors.push(values);
        Tensor { index, rows, columns }
    }

    fn copy(&self, tensor: Tensor) -> Array2<f64> {
        self.tensors[tensor.index].clone()
    }
}

fn softmax(logits: ArrayView1<f64>) -> Array1<f64> {
    let top = logits.fold(f64::MIN, |top, &logit| top.max(logit));
    let shares = logits.mapv(|logit| (logit - top).exp());
    &shares / shares.sum()
}

/// Each term of a pooled row: its gate, its entry's row, and its factor.
fn terms(pooling: Pooling, run: &Run, target: usize) -> Vec<(usize, usize, f64)> {
    let others = (run.targets.start..run.end).filter(|&entry| entry != target);
    let total: f64 = others.clone().map(|entry| f64::from(pooling.weights[entry])).sum();
    let mut terms =
        Vec::from_iter(others.map(|entry| (0, entry, f64::from(pooling.weights[entry]) / total)));
    for (gate, decay) in (1..).zip(pooling.decays.iter().copied().map(f64::from)) {
        let factor = |entry| (1.0 - decay) * decay.powi((target - 1 - entry) as i32);
        terms.extend((run.start..target).map(|entry| (gate, entry, factor(entry))));
    }
    terms
        .into_iter()
        .map(|(gate, entry, factor)| (gate, pooling.rows[entry] as usize, factor))
        .collect()
}

fn terms_of_each_target(pooling: Pooling) -> impl Iterator<Item = Vec<(usize, usize, f64)>> {
    pooling
        .runs
        .iter()
        .flat_map(move |run| run.targets.clone().map(move |target| terms(pooling, run, target)))
}

/// One query's loss, and its gradient in the target's logit and in each negative's.
fn contrast_logits(
    contrast: &Contrast,
    query: usize,
    target: f64,
    negatives: ArrayView1<f64>,
) -> (f64, f64, Array1<f64>) {
    let softplus = |x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p();
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let mut gradients = Array1::zeros(negatives.len());
    if contrast.loss == Loss::Softmax {
        let target = target + f64::from(contrast.offsets[0][query]);
        let rivals =
            (0..negatives.len()).filter(|&at| contrast.list_of(query).all(|listed| listed != at));
        let logits = rivals.map(|at| (at, negatives[at] + f64::from(contrast.offsets[1][at])));
        let top = logits.clone().fold(target, |top, (_, logit)| top.max(logit));
        let sum =
            logits.clone().fold((target - top).exp(), |sum, (_, logit)| sum + (logit - top).exp());
        logits.for_each(|(at, logit)| gradients[at] = (logit - top).exp() / sum);
        return (sum.ln() + top - target, -gradients.sum(), gradients);
    }
    let (mut loss, subtracted) =
        if contrast.loss == Loss::Bpr { (0.0, target) } else { (softplus(-target), 0.0) };
    for at in contrast.list_of(query) {
        loss += softplus(negatives[at] - subtracted);
        gradients[at] += sigmoid(negatives[at] - subtracted);
    }
    (loss, if contrast.loss == Loss::Bpr { -gradients.sum() } else { -sigmoid(-target) }, gradients)
}

impl Backend for Reference {
    fn begin_step(&mut self) {
        self.tensors.clear();
    }

    fn upload(&mut self, values: &[f32], columns: usize) -> Result<Tensor> {
        let floats = values.iter().copied().map(f64::from).collect();
        Ok(self.add(
            Array2::from_shape_vec((values.len() / columns, columns), floats)
                .map_err(Failure::run)?,
        ))
    }

    fn download(&mut self, tensor: Tensor) -> Result<Vec<f64>> {
        Ok(self.tensors[tensor.index].iter().copied().collect())
    }

    fn take_loss(&mut self) -> Result<f64> {
        Ok(std::mem::take(&mut self.loss))
    }

    fn zeros(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(self.add(Array2::zeros((rows, columns))))
    }

    fn gather(&mut self, from: Tensor, rows: &[u32]) -> Result<Tensor> {
        let rows = Vec::from_iter(rows.iter().map(|&row| row as usize));
        Ok(self.add(self.tensors[from.index].select(Axis(0), &rows)))
    }

    fn scatter_add(&mut self, from: Tensor, rows: &[u32], to: Tensor) -> Result<()> {
        for (values, &row) in self.copy(from).rows().into_iter().zip(rows) {
            self.tensors[to.index].row_mut(row as usize).scaled_add(1.0, &values);
        }
        Ok(())
    }

    fn fill_column(&mut self, tensor: Tensor, column: usize, value: f32) -> Result<()> {
        self.tensors[tensor.index].column_mut(column).fill(value.into());
        Ok(())
    }

    fn dropout(&mut self, tensor: Tensor, dropout: Dropout, serials: &[u64]) -> Result<()> {
        for ((row, column), value) in self.tensors[tensor.index].indexed_iter_mut() {
            *value *= f64::from(dropout.of_group(serials[row]).factor(column));
        }
        Ok(())
    }

    fn normalize(&mut self, tensor: Tensor) -> Result<Tensor> {
        let values = &mut self.tensors[tensor.index];
        let factor =
            |row: ArrayView1<f64>| row.dot(&row).max(MIN_SQUARED_NORM.into()).sqrt().recip();
        let factors = values.map_axis(Axis(1), factor).insert_axis(Axis(1));
        *values *= &factors;
        Ok(self.add(factors))
    }

    fn normalize_backward(
        &mut self,
        unit: Tensor,
        factors: Tensor,
        gradient: Tensor,
    ) -> Result<()> {
        let (unit, before) = (self.copy(unit), self.copy(gradient));
        let along = (&unit * &before).sum_axis(Axis(1)).insert_axis(Axis(1));
        self.tensors[gradient.index] = (before - unit * along) * self.copy(factors);
        Ok(())
    }

    fn penalize(&mut self, tensor: Tensor, l2: f32, gradient: Tensor) -> Result<()> {
        let values = self.copy(tensor);
        self.loss += f64::from(l2) / 2.0 * (&values * &values).sum();
        self.tensors[gradient.index].scaled_add(l2.into(), &values);
        Ok(())
    }

    fn pool(&mut self, pooling: Pooling, rows: Tensor, gates: Tensor) -> Result<Tensor> {
        let mut pooled = Array2::zeros((pooling.targets(), rows.columns));
        let (rows, gates) = (self.copy(rows), self.copy(gates));
        for (mut sum, terms) in pooled.rows_mut().into_iter().zip(terms_of_each_target(pooling)) {
            for (gate, row, factor) in terms {
                sum.scaled_add(factor, &(&gates.row(gate) * &rows.row(row)));
            }
        }
        Ok(self.add(pooled))
    }

    fn pool_backward(
        &mut self,
        pooling: Pooling,
        inputs: [Tensor; 2],
        gradient: Tensor,
        [of_rows, of_gates]: [Tensor; 2],
    ) -> Result<()> {
        let [rows, gates] = inputs.map(|tensor| self.copy(tensor));
        for (gradient, terms) in
            self.copy(gradient).rows().into_iter().zip(terms_of_each_target(pooling))
        {
            for (gate, row, factor) in terms {
                self.tensors[of_rows.index]
                    .row_mut(row)
                    .scaled_add(factor, &(&gradient * &gates.row(gate)));
                self.tensors[of_gates.index]
                    .row_mut(gate)
                    .scaled_add(factor, &(&gradient * &rows.row(row)));
            }
        }
        Ok(())
    }

    fn contrast(&mut self, contrast: &Contrast, inputs: [Tensor; 3]) -> Result<[Tensor; 3]> {
        let ([queries, targets, negatives], scale) =
            (inputs.map(|tensor| self.copy(tensor)), f64::from(contrast.scale));
        let (mut of_targets, mut of_negatives) =
            (Array2::zeros((queries.nrows(), 1)), queries.dot(&negatives.t()) * scale);
        for (query, mut row) in of_negatives.rows_mut().into_iter().enumerate() {
            let (target, weight) = (
                queries.row(query).dot(&targets.row(query)) * scale,
                f64::from(contrast.weights[query]),
            );
            let (loss, of_target, gradients) = contrast_logits(contrast, query, target, row.view());
            self.loss += weight * loss;
            of_targets[(query, 0)] = weight * scale * of_target;
            row.assign(&(gradients * weight * scale));
        }
        let of_queries = of_negatives.dot(&negatives) + &of_targets * &targets;
        Ok([of_queries, &of_targets * &queries, of_negatives.t().dot(&queries)]
            .map(|gradient| self.add(gradient)))
    }
}
