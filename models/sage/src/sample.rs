//! An epoch's order of the training nodes, which is the same for any number of workers.

use std::ops::Range;

use sparsemill_core::permutation::Permutation;
use sparsemill_core::random::Stream;
use sparsemill_core::traffic::Traffic;
use sparsemill_core::{Result, division};
use sparsemill_kernels::{Dropout, SimdLevel, Team};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::{DebugSamples, SamplingCost};

use crate::batch::{Batch, Sampling};
use crate::job::Job;
use crate::source::GraphSource;

pub struct Sampler<'a> {
    job: &'a Job,
    source: &'a GraphSource,
    level: SimdLevel,
    /// This worker's positions in the order.
    share: Vec<Range<u64>>,
    epoch: u32,
}

pub fn share_of(job: &Job, rank: u32) -> Vec<Range<u64>> {
    let (nodes, workers) = (job.data.splits.training.len(), job.settings.workers());
    division::share_of(nodes as u64, &[], (rank as usize, workers as usize))
}

impl<'a> Sampler<'a> {
    pub fn new(job: &'a Job, rank: u32, level: SimdLevel) -> Result<Self> {
        Ok(Self { job, source: job.source()?, level, share: share_of(job, rank), epoch: 0 })
    }
}

impl sparsemill_worker::Sampler for Sampler<'_> {
    type Batch = Batch;

    fn samples(&self) -> u64 {
        division::len_of(&self.share)
    }

    fn set_share(&mut self, positions: Vec<Range<u64>>) {
        self.share = positions;
    }

    fn cost(&self) -> SamplingCost {
        match self.source {
            GraphSource::Local(_) => SamplingCost::Heavy,
            GraphSource::Remote(_) => SamplingCost::Remote,
        }
    }

    fn take_traffic(&self) -> Traffic {
        self.source.take_traffic()
    }

    fn begin_epoch(&mut self, epoch: u32, _: &mut Team) {
        self.epoch = epoch;
    }

    fn fill(&self, places: Range<u64>, batch: &mut Batch) {
        let Self { job: Job { settings, keys, data, scaling, .. }, source, level, epoch, .. } =
            *self;
        let stream = |purpose| Stream::new(settings.train.seed, purpose).fork(epoch.into());
        let training = &data.splits.training;
        let order = Permutation::new(training.len() as u64, stream("order"));
        let positions = division::pick(&self.share, places).into_iter().flatten();
        let nodes = Vec::from_iter(positions.map(|position| training[order.at(position) as usize]));
        batch.classes.clear();
        batch.classes.extend(nodes.iter().map(|&node| data.class_of(node)));
        batch.dropout = Dropout::new(keys.dropout, settings.train.seed, epoch);
        let sampling =
            Sampling { source, fanout: &keys.fanout, stream: stream("neighbours"), scaling, level };
        batch.fault = batch.sample(&nodes, sampling).err();
        if batch.fault.is_some() {
            batch.hops.clear();
        }
    }

    fn debug_samples(&self, batch: &Batch, weights: &mut dyn ReadRows) -> Result<DebugSamples> {
        let Job { data, network, tables, .. } = self.job;
        if batch.classes.is_empty() {
            return Ok(DebugSamples::default());
        }
        let loss_sum = sparsemill_nn::loss_of(network, batch, tables, weights)?;
        let fields = batch.hops[0].serials.iter().zip(&batch.classes).map(|(&node, &class)| {
            vec![data.graph.id(node as u32).into(), data.classes[class as usize].clone()]
        });
        Ok(DebugSamples { fields: fields.collect(), loss_sum })
    }
}
