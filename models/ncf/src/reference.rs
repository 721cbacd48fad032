//! The same arithmetic in `f64`, one sample at a time, written to be read. Tests hold this to
//! PyTorch, and the SIMD and CUDA kernels to this.

use std::collections::BTreeSet;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, ArrayViewMut1, Axis, s};
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Optimizer;
use sparsemill_kernels::reference_direction;

use crate::batch::Batch;
use crate::regularizers::Regularizers;
use crate::shape::{DENSE, ITEMS, Linear, Shape, USERS};

/// Weights, or gradients: the user and item tables, and the dense vector as a table of one row.
pub type Tensors = [Array2<f64>; 3];

pub struct Model {
    pub shape: Shape,
    pub weights: Tensors,
    state: [Tensors; 2],
}

/// What the backward pass needs of a sample's forward pass.
struct Trace {
    /// The input of each layer, after dropout, and last the tower's output.
    activations: Vec<Array1<f64>>,
    head_input: Array1<f64>,
    logit: f64,
}

impl Model {
    pub fn new(shape: Shape, weights: Tensors) -> Self {
        Self { shape, state: [zeros_like(&weights), zeros_like(&weights)], weights }
    }

    /// For checking kernels: weights at which signals neither fade nor grow with depth.
    pub fn random(shape: &Shape, rows: usize, stream: Stream) -> Self {
        let draw = |table: usize, (row, column): (usize, usize), std: f32| {
            f64::from(
                stream.fork(table as u64).fork(row as u64).normal_pair(column as u64)[0] * std,
            )
        };
        let [users, items] = [USERS, ITEMS].map(|table| {
            Array2::from_shape_fn((rows, shape.row_width()), |at| draw(table, at, 0.5))
        });
        let mut dense = Array2::zeros((1, shape.dense_len()));
        for layer in shape.layers.iter().chain([&shape.head]) {
            for at in (layer.weights.start..layer.bias.end).map(|column| (0, column)) {
                dense[at] = draw(DENSE, at, (2.0 / (layer.inputs + 1) as f32).sqrt());
            }
        }
        Self::new(shape.clone(), [users, items, dense])
    }

    pub fn logit(&self, user: u32, item: u32) -> f64 {
        let keep_all = self.shape.layers.iter().map(|layer| Array1::ones(layer.inputs));
        self.forward([user as usize, item as usize], &keep_all.collect::<Vec<_>>()).logit
    }

    /// The summed loss and the summed gradients.
    pub fn gradients(&self, batch: &Batch, regularizers: Regularizers) -> (f64, Tensors) {
        let (mut loss, mut gradients) = (0.0, zeros_like(&self.weights));
        let l2 = f64::from(regularizers.embedding_l2);
        for (group, &user) in batch.users.iter().enumerate() {
            for member in 0..batch.samples_in(group) {
                let ids = [user as usize, batch.items[group * batch.group_len + member] as usize];
                let masks = self.masks(regularizers, batch.serials[group], member);
                let trace = self.forward(ids, &masks);
                let (logit, label) = (trace.logit, f64::from(member == 0));
                loss += logit.max(0.0) - logit * label + (-logit.abs()).exp().ln_1p();
                let logit_gradient = 1.0 / (1.0 + (-logit).exp()) - label;
                self.backward(ids, &masks, &trace, logit_gradient, &mut gradients);
                for table in [USERS, ITEMS] {
                    let row = self.weights[table].row(ids[table]);
                    loss += l2 / 2.0 * row.dot(&row);
                    gradients[table].row_mut(ids[table]).scaled_add(l2, &row);
                }
            }
        }
        (loss, gradients)
    }

    /// Takes step number `step`, from 1, on the mean loss of `batch`, and returns the summed loss.
    pub fn train(
        &mut self,
        batch: &Batch,
        regularizers: Regularizers,
        (optimizer, weight_decay): (Optimizer, f64),
        (step, lr): (u64, f64),
    ) -> f64 {
        let (loss, gradients) = self.gradients(batch, regularizers);
        let touched = [&batch.users[..], &batch.items, &[0]];
        for (table, rows) in touched.into_iter().enumerate() {
            let (optimizer, decay) = if table == DENSE {
                (optimizer, weight_decay)
            } else {
                (optimizer.for_rows(), 0.0)
            };
            for row in rows.iter().map(|&row| row as usize).collect::<BTreeSet<_>>() {
                for at in (0..self.weights[table].ncols()).map(|column| (row, column)) {
                    let weight = &mut self.weights[table][at];
                    let gradient =
                        gradients[table][at] / batch.items.len() as f64 + decay * *weight;
                    let state = self.state.each_mut().map(|state| &mut state[table][at]);
                    *weight -= lr * reference_direction(optimizer, step, gradient, state);
                }
            }
        }
        loss
    }

    fn masks(&self, regularizers: Regularizers, serial: u64, member: usize) -> Vec<Array1<f64>> {
        let half = self.shape.tower_columns;
        let factor = |layer: usize, column: usize| match (regularizers.dropout, layer) {
            (None, _) => 1.0,
            (Some(dropout), 0) if column < half => dropout.of_group(serial).factor(column),
            (Some(dropout), 0) => dropout.of_sample(serial, member, 0).factor(column - half),
            (Some(dropout), _) => dropout.of_sample(serial, member, layer).factor(column),
        };
        let mask = |(index, layer): (usize, &Linear)| {
            Array1::from_shape_fn(layer.inputs, |column| f64::from(factor(index, column)))
        };
        self.shape.layers.iter().enumerate().map(mask).collect()
    }

    fn forward(&self, ids: [usize; 2], masks: &[Array1<f64>]) -> Trace {
        let (factors, end) = (self.shape.factors, self.shape.embedding_width());
        let [user, item] = [USERS, ITEMS].map(|table| self.weights[table].row(ids[table]));
        let mut activations = Vec::new();
        let mut hidden = joined(user.slice(s![factors..end]), item.slice(s![factors..end]));
        for (layer, mask) in self.shape.layers.iter().zip(masks) {
            let input = hidden * mask;
            hidden = self.apply(layer, &input).mapv(|value| value.max(0.0));
            activations.push(input);
        }
        let product = &user.slice(s![..factors]) * &item.slice(s![..factors]);
        let head_input = joined(product.view(), hidden.view());
        let row_biases = user.slice(s![end..]).sum() + item.slice(s![end..]).sum();
        activations.push(hidden);
        Trace {
            logit: self.apply(&self.shape.head, &head_input)[0] + row_biases,
            activations,
            head_input,
        }
    }

    fn backward(
        &self,
        ids: [usize; 2],
        masks: &[Array1<f64>],
        trace: &Trace,
        logit_gradient: f64,
        gradients: &mut Tensors,
    ) {
        let (factors, end) = (self.shape.factors, self.shape.embedding_width());
        let [users, items, dense] = gradients;
        let head_gradient = Array1::from_elem(1, logit_gradient);
        let head =
            self.revert(&self.shape.head, &trace.head_input, &head_gradient, dense.row_mut(0));
        let mut hidden = head.slice(s![factors..]).to_owned();
        for (index, layer) in self.shape.layers.iter().enumerate().rev() {
            let active = trace.activations[index + 1].mapv(|output| f64::from(output > 0.0));
            let input = &trace.activations[index];
            hidden =
                self.revert(layer, input, &(hidden * active), dense.row_mut(0)) * &masks[index];
        }
        let halves = hidden.view().split_at(Axis(0), self.shape.tower_columns);
        for (table, other, sums, half) in
            [(USERS, ITEMS, users, halves.0), (ITEMS, USERS, items, halves.1)]
        {
            let other = self.weights[other].slice(s![ids[other], ..factors]);
            let mut row = sums.row_mut(ids[table]);
            row.slice_mut(s![..factors]).scaled_add(1.0, &(&head.slice(s![..factors]) * &other));
            row.slice_mut(s![factors..end]).scaled_add(1.0, &half);
            row.slice_mut(s![end..]).mapv_inplace(|bias| bias + logit_gradient);
        }
    }

    /// A layer that has no weights adds up its inputs.
    fn matrix(&self, layer: &Linear) -> Array2<f64> {
        let weights = self.weights[DENSE].slice(s![0, layer.weights.clone()]);
        let weight =
            |(output, input)| weights.get(output * layer.inputs + input).map_or(1.0, |w| *w);
        Array2::from_shape_fn((layer.outputs, layer.inputs), weight)
    }

    fn apply(&self, layer: &Linear, input: &Array1<f64>) -> Array1<f64> {
        let output = self.matrix(layer).dot(input);
        let bias = self.weights[DENSE].slice(s![0, layer.bias.clone()]);
        if bias.is_empty() { output } else { output + bias }
    }

    /// Adds a layer's gradients to `dense`, and returns its input's.
    fn revert(
        &self,
        layer: &Linear,
        input: &Array1<f64>,
        output_gradients: &Array1<f64>,
        mut dense: ArrayViewMut1<f64>,
    ) -> Array1<f64> {
        let column: ArrayView2<f64> = output_gradients.view().insert_axis(Axis(1));
        let outer = column.dot(&input.view().insert_axis(Axis(0)));
        layer.weights.clone().zip(&outer).for_each(|(at, gradient)| dense[at] += gradient);
        layer.bias.clone().zip(output_gradients).for_each(|(at, gradient)| dense[at] += gradient);
        self.matrix(layer).t().dot(output_gradients)
    }
}

fn joined(first: ArrayView1<f64>, second: ArrayView1<f64>) -> Array1<f64> {
    first.iter().chain(second).copied().collect()
}

fn zeros_like(tensors: &Tensors) -> Tensors {
    tensors.each_ref().map(|tensor| Array2::zeros(tensor.dim()))
}
