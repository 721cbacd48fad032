//! Some nodes with their sampled neighbourhoods.

use sparsemill_core::random::Stream;
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::graphs::Neighbours;
use sparsemill_kernels::{Distinct, Dropout, SimdLevel};

use crate::hop::Hop;
use crate::scaling::Scaling;
use crate::source::GraphSource;

#[derive(Clone, Default)]
pub struct Batch {
    /// For each node that is classified, if the batch is for training.
    pub classes: Vec<u32>,
    /// From those nodes outwards. The last one's rows are nodes, and are the keys of learned rows.
    pub hops: Vec<Hop>,
    /// For each target of the last hop, its features and the mean of its neighbours'.
    pub inputs: Vec<f32>,
    pub dropout: Option<Dropout>,
    /// Why it could not be sampled. The step that would use it fails with this.
    pub fault: Option<Failure>,
    neighbours: Neighbours,
    targets: Distinct,
}

impl sparsemill_worker::Batch for Batch {
    type Key = u32;

    fn samples(&self) -> u64 {
        self.classes.len() as u64
    }

    fn keys(&self, _: usize) -> &[u32] {
        self.hops.last().map_or(&[], |hop| &hop.rows)
    }
}

/// How neighbourhoods are drawn.
#[derive(Clone, Copy)]
pub struct Sampling<'a> {
    pub source: &'a GraphSource,
    pub fanout: &'a [u32],
    pub stream: Stream,
    pub scaling: &'a Scaling,
    pub level: SimdLevel,
}

impl Batch {
    /// A node's neighbours in a hop depend only on the stream, the hop and the node. So what the
    /// model computes for a node does not depend on the other nodes of its batch or its slice.
    pub fn sample(&mut self, nodes: &[u32], sampling: Sampling) -> Result<()> {
        let Sampling { source, fanout, stream, scaling, level } = sampling;
        let Self { hops, inputs, neighbours, targets, .. } = self;
        hops.resize_with(fanout.len(), Hop::default);
        for (at, (hop, &count)) in hops.iter_mut().zip(fanout).enumerate() {
            let own = if at == 0 { nodes } else { targets.values() };
            source.sample(own, count, stream.fork(at as u64), neighbours)?;
            hop.set(own, neighbours);
            if at + 1 < fanout.len() {
                targets.reset(hop.rows.len());
                hop.rows.iter_mut().for_each(|row| *row = targets.place(*row));
            } else if !scaling.names.is_empty() {
                inputs.resize(2 * hop.serials.len() * scaling.names.len(), 0.0);
                source.aggregate_features(level, hop, inputs)?;
                scaling.apply(hop, inputs);
            }
        }
        Ok(())
    }
}
