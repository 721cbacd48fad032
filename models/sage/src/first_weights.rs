//! The weights that a job starts from: random ones, or those of `train.init_from`.

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Settings;
use sparsemill_nn::copy_weights;
use sparsemill_worker::RowSource;

use crate::job::Job;
use crate::network::{DENSE, NODES};
use crate::saved::Saved;

/// These decide the shape of the weights.
const FIXED_KEYS: [&str; 2] = ["model.layers", "model.factors"];

pub fn open_earlier(settings: &Settings) -> Result<Option<Saved>> {
    let Some(path) = settings.train.init_from.first() else { return Ok(None) };
    let earlier = Saved::open(path)?;
    settings.check_same_shape((&earlier.settings, path), &FIXED_KEYS).map(|()| Some(earlier))
}

pub fn load(job: &Job, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
    let (network, earlier) = (&job.network, open_earlier(&job.settings)?);
    let mut weights = vec![0.0; network.dense_size().iter().product()];
    for layer in &network.layers {
        // The deviation that PyTorch gives a layer on each half of the input.
        let std = (2.0 / (3 * layer.inputs) as f32).sqrt();
        layer.randomize(std, Stream::new(job.settings.train.seed, "dense"), &mut weights);
    }
    if let Some(earlier) = &earlier {
        // New classes come after the earlier ones, and keep their random rows.
        for (ours, theirs) in network.tensors().into_iter().zip(earlier.network.tensors()) {
            let saved = earlier.weights.read_weights(&theirs.name, &theirs.dimensions)?;
            weights[ours.columns][..saved.len()].copy_from_slice(&saved);
        }
    }
    load(DENSE, &|first, rows| {
        copy_weights(&job.tables[DENSE].spec, &weights, first, rows);
        Ok(())
    })?;
    let Some(earlier) = earlier.filter(|_| network.learns_rows) else { return Ok(()) };
    let ((ids, saved), spec) = (earlier.rows()?, &job.tables[NODES].spec);
    let initialize = spec.initializer();
    load(NODES, &|first, rows| {
        rows.fill(0.0);
        for (row, node) in rows.chunks_mut(spec.stride()).zip(first..) {
            match ids.row_of(job.data.graph.id(node as u32)) {
                Some(at) => {
                    row[..spec.width].copy_from_slice(&saved[at * spec.width..][..spec.width])
                }
                None => initialize(node, row),
            }
        }
        Ok(())
    })
}
