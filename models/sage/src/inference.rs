//! Labels every node of a graph, a layer at a time, over whole neighbourhoods. Each layer's outputs
//! go to a temporary file, so the memory that it needs does not grow with the graph.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_datasets::graphs::{Graph, MappedRows, Neighbours, Parts, ScratchRows};
use sparsemill_kernels::{SimdLevel, Team};
use sparsemill_nn::{Backend, Cpu, Layer, LayerShape};

use crate::hop::{Hop, aggregate};
use crate::network::best_classes;
use crate::saved::Saved;
use crate::scaling::Scaling;

/// A thread takes this many nodes at once, or fewer if they have more edges than this.
const CHUNK_NODES: usize = 2048;
const CHUNK_EDGES: usize = 1 << 18;

struct Thread {
    backend: Cpu,
    neighbours: Neighbours,
    hop: Hop,
    inputs: Vec<f32>,
    outputs: Result<Vec<f64>>,
}

/// One layer's pass over the graph.
struct Pass<'a> {
    parts: &'a Parts,
    shape: LayerShape,
    /// The dense table, and its width.
    dense: (&'a [f32], usize),
    /// The rows that it reads, unless those are the features.
    earlier: Option<&'a MappedRows>,
    scaling: &'a Scaling,
    rectifies: bool,
    level: SimdLevel,
}

/// Gives `take` each run of nodes with their classes, in order, for as long as it says yes. Returns how
/// many of the nodes have no learned row.
pub fn classify(
    (model, graph): (&Saved, &Graph),
    threads: (SimdLevel, &mut Team),
    mut take: impl FnMut(Range<u32>, &[u32]) -> Result<bool>,
) -> Result<u32> {
    let layers = model.network.layers.len();
    compute((model, graph), threads, layers, |nodes, logits, classes| {
        take(nodes, &best_classes(logits, classes)?)
    })
}

/// The same for the outputs of the first `layers` layers, which `take` gets with their width.
pub fn compute(
    (model, graph): (&Saved, &Graph),
    (level, team): (SimdLevel, &mut Team),
    layers: usize,
    mut take: impl FnMut(Range<u32>, &[f64], usize) -> Result<bool>,
) -> Result<u32> {
    model.check_features(graph)?;
    let (network, parts, dense) = (&model.network, &graph.load_all()?, &model.dense()?);
    let (mut earlier, unknown) = match network.learns_rows {
        true => model.rows_for(graph).map(|(rows, unknown)| (Some(rows), unknown))?,
        false => (None, 0),
    };
    let thread = |_| {
        let (neighbours, hop, inputs) = Default::default();
        Thread { backend: Cpu::new(level), neighbours, hop, inputs, outputs: Ok(Vec::new()) }
    };
    let (threads, chunks) =
        (&mut Vec::from_iter((0..team.threads()).map(thread)), chunks_of(graph, parts));
    for (at, &shape) in network.layers[..layers].iter().enumerate() {
        let (dense, scaling) = ((&dense[..], network.dense_size()[1]), &model.description.features);
        let rectifies = at + 1 < network.layers.len();
        let pass =
            Pass { parts, shape, dense, earlier: earlier.as_ref(), scaling, rectifies, level };
        let mut outputs = (at + 1 < layers).then(|| ScratchRows::new(shape.outputs)).transpose()?;
        for chunks in chunks.chunks(threads.len()) {
            team.each(threads, |at, thread| {
                thread.outputs = chunks
                    .get(at)
                    .map_or(Ok(Vec::new()), |nodes| pass.compute(nodes.clone(), thread));
            });
            for (nodes, thread) in chunks.iter().zip(threads.iter_mut()) {
                let values = std::mem::replace(&mut thread.outputs, Ok(Vec::new()))?;
                match &mut outputs {
                    Some(file) => {
                        file.append(&Vec::from_iter(values.into_iter().map(|it| it as f32)))?
                    }
                    None if take(nodes.clone(), &values, shape.outputs)? => {}
                    None => return Ok(unknown),
                }
            }
        }
        earlier = outputs.map(ScratchRows::finish).transpose()?;
    }
    Ok(unknown)
}

fn chunks_of(graph: &Graph, parts: &Parts) -> Vec<Range<u32>> {
    let (mut chunks, mut first, mut edges) = (Vec::new(), 0, 0);
    for end in 1..=graph.nodes() {
        edges += parts.neighbours(end - 1).len();
        if (end - first) as usize == CHUNK_NODES || edges >= CHUNK_EDGES || end == graph.nodes() {
            chunks.push(first..end);
            (first, edges) = (end, 0);
        }
    }
    chunks
}

impl Pass<'_> {
    fn compute(&self, nodes: Range<u32>, thread: &mut Thread) -> Result<Vec<f64>> {
        let (Thread { backend, neighbours, hop, inputs, .. }, nodes) =
            (thread, Vec::from_iter(nodes));
        self.parts.sample(&nodes, u32::MAX, Stream::from_state(0), neighbours);
        hop.set(&nodes, neighbours);
        inputs.resize(nodes.len() * self.shape.inputs, 0.0);
        match self.earlier {
            Some(rows) => aggregate(self.level, hop.bags(), |node| rows.row(node), inputs),
            None => {
                aggregate(self.level, hop.bags(), |node| self.parts.features(node), inputs);
                self.scaling.apply(hop, inputs);
            }
        }
        backend.begin_step();
        let (dense, input) = (
            backend.upload(self.dense.0, self.dense.1)?,
            backend.upload(inputs, self.shape.inputs)?,
        );
        let layer = Layer::load(backend, dense, self.shape)?;
        let output = if self.rectifies {
            layer.forward_rectified(backend, input)
        } else {
            layer.forward(backend, input)
        }?;
        backend.download(output)
    }
}
