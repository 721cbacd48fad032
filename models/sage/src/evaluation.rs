//! Measures a worker's part of the held-out nodes during training, from wherever the graph is.

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_core::permutation::Permutation;
use sparsemill_core::random::Stream;
use sparsemill_kernels::{Distinct, Team};
use sparsemill_nn::{Backend, Cpu, Inputs};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::{Assignment, Batch as _, MayGoOn};

use crate::batch::{Batch, Sampling};
use crate::job::Job;
use crate::metrics::{self, TEST, VALIDATION};
use crate::network::{DENSE, NODES, best_classes};

/// Of a larger split, a fixed sample of this size is measured. Its standard error is about 0.002.
const MAX_NODES: usize = 50_000;
/// What a thread takes at once with sampled neighbours.
pub const CHUNK_NODES: usize = 256;
/// Whole neighbourhoods soon cover a graph, so they are used only for one of at most these many edges,
/// and floats in its layers.
const MAX_SMALL_EDGES: u64 = 1 << 19;
const MAX_SMALL_FLOATS: usize = 1 << 26;

struct Thread {
    batch: Batch,
    backend: Cpu,
    distinct: Distinct,
    places: Vec<u32>,
    /// The learned rows that the batch reads.
    rows: Vec<f32>,
    /// How its latest phase went, and at the end its nodes' classes.
    predicted: Result<Vec<u32>>,
}

impl Thread {
    fn predict(&mut self, Job { data, network, .. }: &Job, dense: &[f32]) -> Result<Vec<u32>> {
        let Self { batch, backend, places, rows, .. } = self;
        backend.begin_step();
        let rows = &[
            backend.upload(dense, network.dense_size()[1])?,
            backend.upload(rows, network.input_width())?,
        ];
        let logits = network.logits(backend, Inputs { batch, rows, places: &[&[], places] })?;
        best_classes(&logits, data.classes.len())
    }
}

impl Job {
    /// About the floats that a thread needs for whole neighbourhoods, if the graph is that small.
    pub fn floats_of_whole_graph(&self) -> Option<usize> {
        let (graph, layers) = (&self.data.graph, self.network.layers.iter());
        let floats =
            graph.nodes() as usize * layers.map(|it| it.inputs + it.outputs).sum::<usize>();
        (graph.summary().edges <= MAX_SMALL_EDGES && floats <= MAX_SMALL_FLOATS).then_some(floats)
    }

    /// Each with the prefix of its split.
    fn measured_nodes(&self, rank: u32) -> Vec<(&'static str, u32)> {
        let (splits, workers) = (&self.data.splits, self.settings.workers() as usize);
        let splits = [(VALIDATION, &splits.validation), (TEST, &splits.test)];
        let own = |(prefix, nodes): (&'static str, &Vec<u32>)| {
            let order = Permutation::new(
                nodes.len() as u64,
                Stream::new(self.settings.data.seed, "measured"),
            );
            let positions = (rank as usize..nodes.len().min(MAX_NODES)).step_by(workers);
            Vec::from_iter(
                positions.map(|position| (prefix, nodes[order.at(position as u64) as usize])),
            )
        };
        splits
            .into_iter()
            .take(if self.settings.eval.validation_only { 1 } else { 2 })
            .flat_map(own)
            .collect()
    }
}

/// Returns `None` if it was stopped short.
pub fn evaluate(
    (job, Assignment { rank, level, .. }): (&Job, Assignment),
    weights: &mut dyn ReadRows,
    team: &mut Team,
    may_go_on: MayGoOn,
) -> Result<Option<Counts>> {
    let (Job { settings, keys, data, scaling, network, .. }, all) = (job, job.measured_nodes(rank));
    let (is_sampled, threads) = (job.floats_of_whole_graph().is_none(), team.threads());
    let (fanout, chunk_len) = match is_sampled {
        true => (keys.fanout.clone(), CHUNK_NODES * threads),
        false => (vec![u32::MAX; keys.fanout.len()], all.len().max(1)),
    };
    // Every evaluation has the same neighbours, so that epochs differ only by their weights.
    let stream = Stream::new(settings.data.seed, "measured neighbours");
    let sampling = Sampling { source: job.source()?, fanout: &fanout, stream, scaling, level };
    let ([rows, _], majority) = (network.dense_size(), data.majority());
    let (dense, mut counts) =
        (&weights.read(DENSE, 0..rows as u32)?, metrics::empty_counts(is_sampled));
    let thread = |_| {
        let (batch, distinct, places, rows) = Default::default();
        Thread {
            batch,
            backend: Cpu::new(level),
            distinct,
            places,
            rows,
            predicted: Ok(Vec::new()),
        }
    };
    let threads = &mut Vec::from_iter((0..threads).map(thread));
    for chunk in all.chunks(chunk_len) {
        if !may_go_on()? {
            return Ok(None);
        }
        // Each thread's whole neighbourhoods would be much the same, so a few threads do.
        let share =
            chunk.len().div_ceil(if is_sampled { threads.len() } else { threads.len().min(2) });
        team.each(threads, |at, Thread { batch, distinct, places, predicted, .. }| {
            let own = chunk.chunks(share).nth(at).unwrap_or_default();
            *predicted = batch
                .sample(&Vec::from_iter(own.iter().map(|it| it.1)), sampling)
                .map(|()| Vec::new());
            distinct.index(if network.learns_rows { batch.keys(NODES) } else { &[] }, places);
        });
        for Thread { distinct, rows, predicted, .. } in threads.iter_mut() {
            predicted.clone()?;
            if network.learns_rows {
                *rows = weights.gather(NODES, distinct.values())?;
            }
        }
        team.each(threads, |_, thread| thread.predicted = thread.predict(job, dense));
        let predicted =
            threads.iter().map(|thread| thread.predicted.clone()).collect::<Result<Vec<_>>>()?;
        for split in [VALIDATION, TEST] {
            let nodes =
                chunk.iter().zip(predicted.iter().flatten()).filter(|((own, _), _)| *own == split);
            let nodes = nodes.map(|(&(_, node), &predicted)| [data.class_of(node), predicted]);
            metrics::count(&mut counts, split, majority, nodes);
        }
    }
    Ok(Some(counts))
}
