//! The ranks agree on whether they compute on GPUs, since NCCL needs one for each.

use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use sparsemill_collective::Ranks;
use sparsemill_core::{Failure, Result};
use sparsemill_cuda::{CheckedGpu, DeviceRows, Gpu, Nccl, NcclProbe};
use sparsemill_store::Slab;

use crate::parameters::{Collective, GpuRanks};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A longer gap between two polls means that the process was suspended, which does not count.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// What a worker computes on, with its link to the other ranks in the modes that have ranks.
pub enum Engine {
    Cpu(Option<Rc<dyn Collective<Slab>>>),
    Gpu(CheckedGpu, Option<Rc<dyn Collective<DeviceRows>>>),
}

enum Error {
    /// Every rank has this failure, so they can go on together without GPUs.
    Agreed(Failure),
    /// The other ranks do not know of it.
    Local(Failure),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Local(failure)
    }
}

/// Every rank calls this. The inner result is the same failure on all of them, or on none.
pub fn connect(ranks: &Rc<Ranks>, gpu: Option<&Rc<Gpu>>) -> Result<Result<GpuRanks>> {
    let joined = join(ranks, gpu);
    // This is no part of the first epoch's traffic.
    ranks.take_traffic();
    match joined {
        Ok(nccl) => Ok(Ok(GpuRanks { ranks: Rc::clone(ranks), nccl })),
        Err(Error::Agreed(failure)) => Ok(Err(failure)),
        Err(Error::Local(failure)) => Err(failure),
    }
}

fn join(ranks: &Ranks, gpu: Option<&Rc<Gpu>>) -> Result<Nccl, Error> {
    let missing = "no GPU can be used, and all ranks must use the same kind of device; see its log";
    let gpu = agree(ranks, gpu.ok_or_else(|| Failure::input(missing)))?;
    probe(ranks, gpu)?;
    let id = share_id(ranks, gpu)?;
    // If this fails, the others are still inside it and cannot agree to anything, so the job ends.
    let nccl = ranks.exchange([0; 2], || Nccl::join(gpu, &id, ranks.rank(), ranks.count()))??;
    nccl.expect_ranks_within(ranks.patience());
    Ok(nccl)
}

/// The ranks compare notes over MPI as they go, so that one that fails alone stops them all.
fn probe(ranks: &Ranks, gpu: &Rc<Gpu>) -> Result<(), Error> {
    let id = share_id(ranks, gpu)?;
    let start = || NcclProbe::start(gpu, &id, ranks.rank(), ranks.count());
    let mut probe = agree(ranks, ranks.exchange([0; 2], start)?.inspect_err(log))?;
    let (mut waited, mut last) = (Duration::ZERO, Instant::now());
    loop {
        let polled = match ranks.exchange([0; 2], || probe.poll())? {
            Ok(false) if waited > ranks.patience() => Err(Failure::run(format!(
                "NCCL has not connected the GPUs in {}; check that the ranks can reach each other, \
                 or raise cluster.timeout",
                humantime::format_duration(ranks.patience())
            ))),
            polled => polled,
        };
        let has_passed = agree(ranks, polled.inspect_err(log))?;
        if !ranks.poll(has_passed)?.contains(&false) {
            return Ok(());
        }
        thread::sleep(POLL_INTERVAL);
        waited += std::mem::replace(&mut last, Instant::now()).elapsed().min(LONGEST_GAP);
    }
}

/// The others hear of only one rank's failure, and of none if `NCCL_COMM_BLOCKING` holds them up.
fn log(failure: &Failure) {
    tracing::warn!("{failure}");
}

/// Rank 0 alone makes one, since each id has a thread and a socket waiting for the ranks.
fn share_id(ranks: &Ranks, gpu: &Gpu) -> Result<Vec<u32>, Error> {
    let own = agree(ranks, (ranks.rank() == 0).then(|| Nccl::new_id(gpu)).transpose())?;
    let (own, mut ids) = (own.unwrap_or_default(), Vec::new());
    ranks.all_gather_words(&own, &mut ids)?;
    ids.truncate(own.len());
    Ok(ids)
}

/// If any rank has failed, they all get the failure of the first that has.
fn agree<T>(ranks: &Ranks, own: Result<T>) -> Result<T, Error> {
    let text = own.as_ref().err().map(serde_json::to_vec).transpose().map_err(Failure::run)?;
    let (mut text, mut lens, mut texts) = (text.unwrap_or_default(), Vec::new(), Vec::new());
    ranks.all_gather_words(&[text.len() as u32], &mut lens)?;
    let Some((rank, &len)) = lens.iter().enumerate().find(|&(_, &len)| len > 0) else {
        return Ok(own?);
    };
    let padded = (len as usize).next_multiple_of(size_of::<u32>());
    text.resize(padded, 0);
    ranks.all_gather_words(&bytemuck::pod_collect_to_vec(&text), &mut texts)?;
    let text = &bytemuck::cast_slice(&texts)[rank * padded..][..len as usize];
    let Failure { kind, message } = serde_json::from_slice(text).map_err(Failure::run)?;
    Err(Error::Agreed(Failure { kind, message: format!("on worker {rank}, {message}") }))
}
