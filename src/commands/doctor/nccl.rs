//! NCCL's collectives among all the GPUs, with a process for each, as a job has. The ranks find each
//! other through a file, so this needs no MPI.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use sparsemill_core::files::AtomicWrite;
use sparsemill_core::{Failure, Result};
use sparsemill_cuda::{DeviceRows, Driver, Gpu, Nccl, NcclProbe, check};

use super::Task;
use super::check::{Check, open_gpu};
use super::subprocess::{self, ChildOutput};
use super::survey::NCCL;

const POLL: Duration = Duration::from_millis(5);
/// NCCL chooses its protocol by a message's size.
const FLOATS: [usize; 2] = [37, 1 << 18];

pub fn check() -> Check {
    Check::new("nccl", run_ranks).needing(NCCL)
}

/// Returns at the first failure, for which the other ranks would wait for ever. They end when this
/// process does, so its deadline is theirs too.
fn run_ranks(folder: &Path) -> Result<()> {
    let ranks = Driver::start()?.gpus;
    let (sender, ends) = mpsc::sync_channel(ranks as usize);
    for rank in 0..ranks {
        let (task, sender) = (Task::NcclRank { rank, folder: folder.into() }, sender.clone());
        let watch = move || {
            let relay = |line| {
                if let ChildOutput::Output(line) = line {
                    subprocess::relay(&format!("rank {rank}: {line}"));
                }
            };
            let ended = subprocess::run(&task, Duration::MAX, || false, relay);
            sender.send(
                ended.flatten().map_err(|cause| Failure::run(format!("rank {rank}: {cause}"))),
            )
        };
        thread::Builder::new().spawn(watch).map_err(Failure::run)?;
    }
    (0..ranks).try_for_each(|_| ends.recv().map_err(Failure::run)?)?;
    let text = format!("all-reduce, all-gather and reduce-scatter are exact; ranks: {ranks}");
    subprocess::send_finding(text, serde_json::json!({ "ranks": ranks }))
}

pub fn run_rank(rank: u32, folder: &Path) -> Result<()> {
    let (gpu, ranks) = (open_gpu(rank, folder)?, Driver::start()?.gpus as usize);
    let rank = rank as usize;
    let id = |file: &str| share_id(&gpu, rank, &folder.join(file));
    subprocess::relay("probing");
    // A job begins with this probe too. Other ranks may need it until they have all joined.
    let mut probe = NcclProbe::start(&gpu, &id("nccl-probe.json")?, rank, ranks)?;
    while !probe.poll()? {
        thread::sleep(POLL);
    }
    subprocess::relay("joining");
    let nccl = Nccl::join(&gpu, &id("nccl.json")?, rank, ranks)?;
    drop(probe);
    // Small whole numbers, whose sums are exact in any order.
    let value = |rank: usize, at: usize| ((at * 7 + rank * 13) % 101 + 1) as f32;
    let sum = |at: usize| (0..ranks).map(|rank| value(rank, at)).sum::<f32>();
    for floats in FLOATS {
        subprocess::relay(&format!("exchanging {floats} floats"));
        let len = floats * ranks;
        let own =
            DeviceRows::of_weights(&gpu, len, &Vec::from_iter((0..len).map(|at| value(rank, at))))?;
        let mut result = DeviceRows::zeros(&gpu, len, len, 1)?;
        let compare = |what, result: &DeviceRows, expected: &dyn Fn(usize) -> f32, len| {
            let mut found = Vec::new();
            result.read(&[0], 0..len, &mut found)?;
            let found = Vec::from_iter(found.into_iter().map(f64::from));
            let expected = Vec::from_iter((0..len).map(expected).map(f64::from));
            check::agree(&gpu, what, &found, &expected, 0.0)
        };
        nccl.all_reduce(&own, &mut result, floats)?;
        compare("sums of an all-reduce", &result, &sum, floats)?;
        result.clear(1)?;
        nccl.all_gather(&own, &mut result, floats)?;
        compare("parts of an all-gather", &result, &|at| value(at / floats, at % floats), len)?;
        result.clear(1)?;
        nccl.reduce_scatter(&own, &mut result, floats)?;
        compare("sums of a reduce-scatter", &result, &|at| sum(rank * floats + at), floats)?;
    }
    Ok(())
}

/// Rank 0 makes the id, and the others wait for its file.
fn share_id(gpu: &Gpu, rank: usize, path: &Path) -> Result<Vec<u32>> {
    if rank == 0 {
        let id = serde_json::json!(Nccl::new_id(gpu)?[..]).to_string();
        AtomicWrite::to(path).private().write(id).map_err(|cause| Failure::writing(path, cause))?;
    }
    while !path.exists() {
        thread::sleep(POLL);
    }
    let text = fs::read(path).map_err(|cause| Failure::reading(path, cause))?;
    serde_json::from_slice(&text).map_err(|cause| Failure::reading(path, cause))
}
