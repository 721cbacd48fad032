//! Finds out whether NCCL works among the ranks, without ever waiting for them.
//!
//! NCCL connects a transport only when a collective first needs it, so joining proves little. And a
//! rank that fails leaves the others inside a blocking call for good, where they cannot hear of it.

use std::rc::Rc;

use sparsemill_core::{Failure, Result};

use super::communicator::{Collective, Communicator, Mode};
use crate::Gpu;
use crate::driver::{Buffer, Event};

/// NCCL takes another algorithm, over other connections, for this many floats than for a few.
const LARGE_FLOATS: usize = 1 << 18;

struct Step {
    collective: Collective,
    floats: usize,
    output: Buffer<f32>,
}

/// Runs each kind of collective on a communicator that does not block. Training then makes one that
/// does, since NCCL starts a thread for each call that must not.
pub struct NcclProbe {
    gpu: Rc<Gpu>,
    communicator: Communicator,
    ones: Buffer<f32>,
    steps: Vec<Step>,
    started: usize,
    /// Follows the last step on the stream.
    end: Option<Event>,
    has_passed: bool,
}

impl NcclProbe {
    pub fn start(gpu: &Rc<Gpu>, id: &[u32], rank: usize, ranks: usize) -> Result<Self> {
        let share = LARGE_FLOATS.div_ceil(ranks);
        let step = |(collective, floats): (Collective, usize)| {
            let output = Buffer::zeros(&gpu.context, collective.lens(floats, ranks)[1])?;
            Ok(Step { collective, floats, output })
        };
        let steps = [
            (Collective::AllReduce, 1),
            (Collective::AllReduce, LARGE_FLOATS),
            (Collective::AllGather, share),
            (Collective::ReduceScatter, share),
        ];
        Ok(Self {
            gpu: Rc::clone(gpu),
            ones: gpu.upload(&vec![1.0; share * ranks])?,
            steps: steps.into_iter().map(step).collect::<Result<_>>()?,
            communicator: Communicator::join(gpu, id, rank, ranks, Mode::NonBlocking)?,
            started: 0,
            end: None,
            has_passed: false,
        })
    }

    /// Goes as far as it can at once, and returns whether every collective has given the right result.
    pub fn poll(&mut self) -> Result<bool> {
        while !self.has_passed && self.communicator.is_ready(self.last_call())? {
            if let Some(Step { collective, floats, output }) = self.steps.get(self.started) {
                self.communicator.start(*collective, [self.ones.ptr(), output.ptr()], *floats)?;
                self.started += 1;
                continue;
            }
            let end = self.end.take().map_or_else(|| self.gpu.context.record(), Ok)?;
            if !self.end.insert(end).has_happened()? {
                break;
            }
            self.steps.iter().try_for_each(|step| self.check(step))?;
            self.has_passed = true;
        }
        Ok(self.has_passed)
    }

    fn last_call(&self) -> &'static str {
        self.steps[..self.started].last().map_or("joining", |step| step.collective.name())
    }

    fn check(&self, Step { collective, output, .. }: &Step) -> Result<()> {
        let expected = match collective {
            Collective::AllGather => 1.0,
            _ => self.communicator.ranks as f32,
        };
        let mut values = vec![0.0; output.len()];
        self.gpu.read(output.ptr(), &mut values)?;
        match values.iter().find(|&&value| value != expected) {
            None => Ok(()),
            Some(value) => Err(Failure::run(format!(
                "NCCL gave {value} for {expected} in {}; try NCCL_P2P_DISABLE=1",
                collective.name()
            ))),
        }
    }
}

impl Drop for NcclProbe {
    /// Freeing the buffers waits for the GPU, where a collective may be stuck until it is aborted.
    fn drop(&mut self) {
        if !self.communicator.abort() && !self.has_passed {
            self.gpu.context.fail(Failure::run("NCCL has not let go of the GPU"));
        }
    }
}
