//! The ranks agree on whether they compute on GPUs, since NCCL needs one for each.

use std::rc::Rc;

use sparsemill_collective::Ranks;
use sparsemill_core::Failure;
use sparsemill_cuda::{Nccl, Network};

use crate::home::GpuRanks;

/// Every rank calls this. The inner result is a failure on all of them or on none.
pub fn connect(
    ranks: &Rc<Ranks>,
    gpu: Option<&Network>,
) -> Result<Result<GpuRanks, Failure>, Failure> {
    let missing = Failure::input("it has no GPU that it can use");
    let id = gpu.ok_or(missing).and_then(|network| Ok((network, Nccl::new_id(&network.gpu)?)));
    let (network, id) = match agree(ranks, id)? {
        Ok(found) => found,
        Err(cause) => return Ok(Err(cause)),
    };
    let mut ids = Vec::new();
    ranks.all_gather_words(&id, &mut ids)?;
    let join = || Nccl::join(&network.gpu, &ids[..id.len()], ranks.rank(), ranks.count());
    let nccl = agree(ranks, ranks.exchange([0; 2], join)?)?;
    nccl.iter().for_each(|nccl| nccl.expect_ranks_within(ranks.patience()));
    Ok(nccl.map(|nccl| GpuRanks { ranks: Rc::clone(ranks), nccl }))
}

fn agree<T>(ranks: &Ranks, own: Result<T, Failure>) -> Result<Result<T, Failure>, Failure> {
    let failed = ranks.poll(own.is_err())?.into_iter().position(|has_failed| has_failed);
    Ok(match (own, failed) {
        (Ok(_), Some(rank)) => Err(Failure::input(format!(
            "worker {rank} has no usable GPU or no NCCL, and all ranks must use the same kind of device; see its log"
        ))),
        (own, _) => own,
    })
}
