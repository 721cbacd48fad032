//! Against the vectors that `make_pytorch_vectors.py` stored.

use std::collections::BTreeMap;

use ndarray::Array2;
use serde::Deserialize;
use sparsemill_core::schedule::Schedule;
use sparsemill_core::settings::Optimizer;
use sparsemill_ncf::batch::Batch;
use sparsemill_ncf::reference::{Model, Tensors};
use sparsemill_ncf::regularizers::Regularizers;
use sparsemill_ncf::shape::{ModelKind, Shape};

use crate::assert_close;
use crate::subject::{Device, Subject, on_each_device};

const FLOAT64: f64 = 1e-10;
const FLOAT32: f64 = 3e-6;

#[derive(Deserialize)]
struct Vectors {
    rows: [usize; 2],
    lr: f64,
    weight_decay: f64,
    embedding_l2: f32,
    betas: [f64; 2],
    eps: f64,
    momentum: f64,
    batches: Vec<[Vec<u32>; 2]>,
    models: Vec<Case>,
    schedules: BTreeMap<String, Vec<f64>>,
}

#[derive(Deserialize)]
struct Case {
    kind: ModelKind,
    factors: usize,
    layers: Vec<usize>,
    bias: bool,
    weights: [Vec<f64>; 3],
    gradients: [Vec<f64>; 3],
    runs: BTreeMap<String, Run>,
}

#[derive(Deserialize)]
struct Run {
    losses: Vec<f64>,
    weights: [Vec<f64>; 3],
}

impl Vectors {
    fn load() -> Self {
        let mut vectors: Self =
            serde_json::from_str(include_str!("../pytorch_vectors.json")).unwrap();
        for case in &mut vectors.models {
            // PyTorch's layers lie end to end.
            let shape = Shape::new(case.kind, case.factors, &case.layers, case.bias);
            let runs = case.runs.values_mut().map(|run| &mut run.weights);
            for [_, _, dense] in runs.chain([&mut case.weights, &mut case.gradients]) {
                let packed = std::mem::replace(dense, vec![0.0; shape.dense_len()]);
                let places = shape
                    .layers
                    .iter()
                    .chain([&shape.head])
                    .flat_map(|layer| layer.weights.start..layer.bias.end);
                assert_eq!(places.clone().count(), packed.len());
                places.zip(packed).for_each(|(at, value)| dense[at] = value);
            }
        }
        vectors
    }

    fn batch(&self, step: usize) -> Batch {
        let [users, items] = self.batches[step].clone();
        let (group_len, serials) = (items.len() / users.len(), vec![0; users.len()]);
        Batch { group_len, users, items, serials, lone_positives: Vec::new() }
    }

    fn regularizers(&self) -> Regularizers {
        Regularizers { dropout: None, embedding_l2: self.embedding_l2 }
    }

    /// The reference, and the device's kernels.
    fn models(&self, case: &Case, device: Device) -> (Model, Vec<Box<dyn Subject>>) {
        let shape = Shape::new(case.kind, case.factors, &case.layers, case.bias);
        let sizes = [
            (self.rows[0], shape.row_width()),
            (self.rows[1], shape.row_width()),
            (1, shape.dense_len()),
        ];
        let weights =
            [0, 1, 2].map(|t| Array2::from_shape_vec(sizes[t], case.weights[t].clone()).unwrap());
        let subjects = device(&shape, self.batch(0).group_len, &weights);
        let fast = subjects.into_iter().map(|(_, subject)| subject).collect();
        (Model::new(shape, weights), fast)
    }
}

fn assert_tensors(actual: &Tensors, expected: &[Vec<f64>; 3], tolerance: f64, what: &str) {
    actual
        .iter()
        .zip(expected)
        .for_each(|(actual, expected)| assert_close(actual, expected, tolerance, what));
}

on_each_device!(gradients_match_pytorch, losses_and_optimizer_steps_match_pytorch);

fn gradients_match_pytorch(device: Device) {
    let vectors = Vectors::load();
    let (batch, regularizers) = (vectors.batch(0), vectors.regularizers());
    assert_eq!(vectors.models.len(), 6);
    for case in &vectors.models {
        let (reference, fast) = vectors.models(case, device);
        let fast =
            fast.into_iter().map(|mut model| (model.gradients(&batch, regularizers), FLOAT32));
        for ((_, sums), tolerance) in
            fast.chain([(reference.gradients(&batch, regularizers), FLOAT64)])
        {
            let means = sums.map(|sum| sum / batch.samples() as f64);
            assert_tensors(&means, &case.gradients, tolerance, &format!("{:?}", case.kind));
        }
    }
}

fn losses_and_optimizer_steps_match_pytorch(device: Device) {
    let vectors = Vectors::load();
    let Vectors { betas, eps, momentum, lr, weight_decay, .. } = vectors;
    let optimizers = [
        ("sgd", Optimizer::Sgd),
        ("momentum", Optimizer::Momentum { momentum }),
        ("adagrad", Optimizer::Adagrad { eps }),
        ("adam", Optimizer::Adam { betas, eps }),
    ];
    for (case, (name, optimizer)) in
        vectors.models.iter().flat_map(|case| optimizers.map(|o| (case, o)))
    {
        let (what, run) = (format!("{:?} with {name}", case.kind), &case.runs[name]);
        let (mut reference, mut fast) = vectors.models(case, device);
        for (step, expected) in run.losses.iter().enumerate() {
            let (batch, regularizers) = (vectors.batch(step), vectors.regularizers());
            let (rule, optimizer_step) = ((optimizer, weight_decay), (step as u64 + 1, lr));
            let mean = |sum: f64| [sum / batch.samples() as f64];
            assert_close(
                &mean(reference.train(&batch, regularizers, rule, optimizer_step)),
                [expected],
                FLOAT64,
                &what,
            );
            for model in &mut fast {
                assert_close(
                    &mean(model.train(&batch, regularizers, rule, optimizer_step)),
                    [expected],
                    FLOAT32,
                    &what,
                );
            }
        }
        assert_tensors(&reference.weights, &run.weights, FLOAT64, &what);
        fast.iter()
            .for_each(|model| assert_tensors(&model.weights(), &run.weights, FLOAT32, &what));
    }
}

#[test]
fn schedules_match_pytorch() {
    let schedules = Vectors::load().schedules;
    assert_eq!(schedules.len(), 4);
    for (name, expected) in schedules {
        let schedule: Schedule = serde_json::from_value(name.clone().into()).unwrap();
        let total = expected.len() as u64;
        let factors: Vec<f64> = (0..total).map(|done| schedule.factor(done, total)).collect();
        assert_close(&factors, &expected, FLOAT64, &name);
    }
}
