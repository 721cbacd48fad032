//! Every kernel against the CPU.

use std::rc::Rc;

use sparsemill_core::Failure;
use sparsemill_core::settings::{Optimizer, RawSettings};
use sparsemill_core::shape::{ModelKind, Shape};
use sparsemill_cuda::{Blueprint, DeviceRows, Gpu, Network, Replay, Stretch, Tower, check};
use sparsemill_datasets::Dataset;
use sparsemill_datasets::sample::Sampler;
use sparsemill_kernels::{Batch, Regularizers, Rule, Team};

use crate::commands::load_data;
use crate::console;

const GROUP_LEN: usize = 5;
/// Several tiles or chunks, the last of them short.
const SAMPLES: usize = 300;
/// So many that each block of a real card takes several tiles, and each thread several groups.
const LARGE_BATCH_SAMPLES: usize = 150_000;
const CHUNKS: Tower = Tower::Wide { chunk_groups: 25 };

/// Returns how many failed. The large batches are divided by `shrink`.
pub fn run(gpu: &Rc<Gpu>, shrink: usize) -> Result<usize, Failure> {
    let adam = Optimizer::Adam { betas: [0.9, 0.999], eps: 1e-8 };
    let (momentum, adagrad) =
        (Optimizer::Momentum { momentum: 0.9 }, Optimizer::Adagrad { eps: 1e-8 });
    let standard = Shape::new(ModelKind::NeuMf, 8, &[64, 32, 16, 8], true);
    let odd = Shape::new(ModelKind::Mlp, 0, &[14, 9, 5], true);
    let mf = Shape::new(ModelKind::Mf, 19, &[], true);
    let for_batch = |shape, groups| Blueprint::new(shape, GROUP_LEN, groups, gpu.card()).tower;
    let models = [
        ("neumf, adam", &standard, for_batch(&standard, 1), adam),
        ("neumf, adam", &standard, for_batch(&standard, 1 << 20), adam),
        ("neumf, sgd", &standard, CHUNKS, Optimizer::Sgd),
        ("mlp of odd widths, momentum", &odd, for_batch(&odd, 1), momentum),
        ("mlp of odd widths, adagrad", &odd, CHUNKS, adagrad),
        ("mf, adagrad", &mf, for_batch(&mf, 1), adagrad),
        ("mf, momentum", &mf, CHUNKS, momentum),
    ];
    let mut failed = 0;
    let mut report = |name: &str, outcome: Result<(), Failure>| {
        failed += usize::from(outcome.is_err());
        match outcome {
            Ok(()) => console::result(format_args!("ok      {name}")),
            Err(cause) => console::result(format_args!("FAILED  {name}: {cause}")),
        }
    };
    let large = [for_batch(&odd, 1 << 20), Tower::Wide { chunk_groups: 12_000 }].map(|tower| {
        (("mlp, adam, many samples", &odd, tower, adam), LARGE_BATCH_SAMPLES.div_ceil(shrink))
    });
    for ((name, shape, tower, optimizer), samples) in
        models.map(|model| (model, SAMPLES)).into_iter().chain(large)
    {
        let blueprint = Blueprint { shape: shape.clone(), group_len: GROUP_LEN, tower };
        let name = format!("{name} ({blueprint})");
        let checked = Network::new(gpu, blueprint)
            .and_then(|network| check::step(network, optimizer, samples));
        report(&name, checked.map(drop))?;
    }
    report("the row cache", check::cache(gpu))?;
    report("gradients from other ranks", check::shared_gradients(gpu))?;
    let demo = load_data(&mut RawSettings::default().resolve()?)?;
    report(
        "sampling in a graph",
        sampling(gpu, Blueprint::new(&mf, GROUP_LEN, 1, gpu.card()), &demo),
    )?;
    Ok(failed)
}

fn sampling(gpu: &Rc<Gpu>, blueprint: Blueprint, data: &Dataset) -> Result<(), Failure> {
    let (groups, steps) = (SAMPLES / GROUP_LEN, 3);
    let rows = [data.users() as usize, data.items() as usize, blueprint.shape.dense_rows()];
    let mut network = Network::new(gpu, blueprint)?;
    let [users, items, dense] = [0, 1, 2]
        .map(|at| DeviceRows::zeros(gpu, network.widths()[at], network.widths()[at], rows[at]));
    let mut sampler = Sampler::new(data, 0..data.users(), GROUP_LEN as u32 - 1, 1)?;
    let mut replay =
        Replay::new(&network, (data.train_offsets(), data.train_items(), data.items()), groups)?;
    let stretch = Stretch {
        steps: 0..steps,
        draws: sampler.draws_of(1),
        regularizers: Regularizers::default(),
        rules: &|_| [Rule::ADD; 3],
    };
    replay.queue(&mut network, [&mut users?, &mut items?, &mut dense?], &stretch)?;

    let mut expected = Batch::default();
    sampler.begin_epoch(1, &mut Team::new(1)?);
    sampler.fill((steps - 1) * groups as u64..steps * groups as u64, &mut expected);
    match replay.last_batch(groups)? == expected {
        true => Ok(()),
        false => Err(Failure::run("the GPU drew other samples than the CPU")),
    }
}
