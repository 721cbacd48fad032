//! `train.precision` on the CPU.

use fearless_simd::prelude::*;
use sparsemill_core::settings::Precision;
use sparsemill_kernels::matmul::{AccumulateTransposed, Assign, Matrix, Product};
use sparsemill_kernels::{PrefetchQueue, SimdLevel, with_simd};

use crate::clicks;
use crate::harness::{PROGRAM, Sandbox, number};

const BF16: &str = "train.precision=bf16";

#[test]
#[cfg_attr(not(bf16), ignore = "this CPU has no bf16")]
fn bf16_follows_f32_closely_and_repeats_its_own_bits() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.write("log.csv", clicks::log(0..6000));
    sandbox.write_ratings(&[30; 300], 120);
    let pipeline = "cluster={mode: pipeline, workers: 1, consistency: bsp}";
    for (name, data, model) in [
        ("neumf", "ratings.csv", &["model={kind: neumf, layers: [64, 48, 24]}"][..]),
        ("pipeline", "ratings.csv", &["model={kind: neumf, layers: [64, 48, 24]}", pipeline]),
        ("sasrec", "ratings.csv", &["model={kind: sasrec, factors: 32}"]),
        ("dcn", "log.csv", &["model={kind: dcn, layers: [72, 40]}"]),
    ] {
        let [exact, rounded, again] =
            [(0, "train.precision=f32"), (1, BF16), (2, BF16)].map(|(at, precision)| {
                let (run, job) = (
                    format!("{name}-{at}"),
                    [precision, "train={epochs: 2, threads: 2}", "data.holdout=none"],
                );
                let metrics = sandbox.train(&run, data, &[model, &job].concat());
                (number(&metrics[1]["loss"]), sandbox.weights_file(&run))
            });
        assert!(rounded == again && rounded.1 != exact.1, "{name}");
        assert!((rounded.0 / exact.0 - 1.0).abs() < 0.005, "{name}: {} {}", rounded.0, exact.0);
    }
}

#[test]
fn a_cpu_without_bf16_says_so_and_trains_in_f32() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[10; 40], 30);
    let train = |run: &str, precision| {
        let mut command = sandbox.command(PROGRAM);
        command.env("SPARSEMILL_SIMD", "portable");
        let args = ["train", "--data", "ratings.csv", "--out", run];
        let job = ["model.kind=neumf", "train.epochs=1", precision];
        sandbox.start_as(&mut command, &args, &job).finish().succeeded().stderr
    };
    assert!(train("rounded", BF16).contains("this one trains in f32"));
    assert!(!train("exact", "train.precision=f32").contains("bf16"));
    assert!(sandbox.weights_file("rounded") == sandbox.weights_file("exact"));
}

#[test]
fn a_model_with_no_layers_refuses_it() {
    let sandbox = Sandbox::new();
    for kind in ["mf", "gmf", "pooled", "ease", "lr", "fm"] {
        let job = [&format!("model.kind={kind}"), BF16];
        let outcome = sandbox.run(&["train", "--data", "demo", "--dry-run"], &job);
        outcome.failed(2, &["train.precision", kind, "no hidden layer"]);
    }
}

/// Its padding has numbers too, which no product may use.
fn filled(rows: usize, columns: usize) -> Matrix {
    let mut matrix = Matrix::zeros(rows + 1, columns);
    matrix
        .vectors_mut()
        .0
        .as_flattened_mut()
        .iter_mut()
        .zip(1u16..)
        .for_each(|(float, at)| *float = f32::from(at).sin());
    matrix
}

fn rounded(matrix: &Matrix, row: usize, column: usize) -> f64 {
    let bits = matrix.row(row).as_flattened()[column].to_bits();
    f32::from_bits((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF_0000).into()
}

#[test]
#[cfg_attr(not(bf16), ignore = "this CPU has no bf16")]
fn factors_are_rounded_to_the_nearest_and_summed_in_float32() {
    let level = SimdLevel::best().in_precision(Precision::Bf16);
    for (rows, inner, columns) in
        [(1, 1, 1), (5, 40, 1), (16, 16, 16), (17, 33, 24), (29, 251, 57), (70, 64, 183)]
    {
        let (left, transposed) = (&filled(rows, inner), &filled(inner, rows));
        let (right, queue) = (&filled(inner, columns), &mut PrefetchQueue::default());
        let [mut plain, mut summed] = [(); 2].map(|()| Matrix::zeros(rows, columns));
        let product = |left| Product { left, right, rows, inner, avx512: level.avx512 };
        with_simd!(level, simd => {
            product(left).compute_layer(simd, level, Assign, &mut plain, queue);
            product(transposed).compute_layer(simd, level, AccumulateTransposed, &mut summed, queue);
        });
        for (row, column) in (0..rows * columns).map(|at| (at / columns, at % columns)) {
            let check = |out: &Matrix, left: &dyn Fn(usize) -> f64| {
                let sum: f64 = (0..inner).map(|k| left(k) * rounded(right, k, column)).sum();
                assert!((f64::from(out.row(row).as_flattened()[column]) - sum).abs() < 1e-4);
            };
            check(&plain, &|k| rounded(left, row, k));
            check(&summed, &|k| rounded(transposed, k, row));
        }
    }
}
