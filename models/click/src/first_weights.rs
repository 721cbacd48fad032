//! The weights that a job starts from: random ones, or those of `train.init_from`.

use sparsemill_core::random::Stream;
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_family::folder::SavedModel;
use sparsemill_worker::{LoadOpenRows, RowSource};

use crate::architecture::{DENSE, EMBEDDING};
use crate::job::Job;
use crate::saved::{FILES, Saved};

/// These decide the shape of the weights.
const FIXED_KEYS: [&str; 5] =
    ["model.kind", "model.factors", "model.layers", "model.bottom_layers", "model.cross_layers"];

pub fn open_earlier(settings: &Settings) -> Result<Option<Saved>> {
    let Some(path) = settings.train.init_from.first() else { return Ok(None) };
    let earlier = Saved::open(&SavedModel::open(path, &FILES)?)?;
    let features = &settings.data.features;
    let lists_others =
        *features != Default::default() && *features != earlier.settings.data.features;
    settings.check_same_shape((&earlier.settings, path), &FIXED_KEYS)?;
    match lists_others {
        false => Ok(Some(earlier)),
        true => Err(Failure::input(format!(
            "data.features is not that of {}, which train.init_from names; leave data.features out, or start anew",
            path.display()
        ))),
    }
}

pub fn load_dense(job: &Job, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
    let weights =
        open_earlier(&job.settings)?.map_or_else(|| Ok(random_dense(job)), |it| it.dense())?;
    let spec = &job.tables[DENSE].spec;
    load(DENSE, &|first, rows| {
        sparsemill_nn::copy_weights(spec, &weights, first, rows);
        Ok(())
    })
}

/// Glorot's normal weights, and a last bias at which the model predicts the base rate.
fn random_dense(job: &Job) -> Vec<f32> {
    let (architecture, stream) = (&job.architecture, Stream::new(job.settings.train.seed, "dense"));
    let mut weights = vec![0.0; architecture.dense_size().iter().product()];
    for (_, layer) in architecture.layers() {
        let std = (2.0 / (layer.inputs + layer.outputs) as f32).sqrt();
        layer.randomize(std, stream, &mut weights);
    }
    weights[architecture.head.bias().start] =
        libm::log(job.base_rate() / (1.0 - job.base_rate())) as f32;
    weights
}

pub fn load_rows(job: &Job, rank: u32, load: LoadOpenRows) -> Result<()> {
    let Some(earlier) = open_earlier(&job.settings)? else { return Ok(()) };
    let (spec, mut rows) = (&job.tables[EMBEDDING].spec, Vec::new());
    let boundary =
        |rank: u32| earlier.description.keys * u64::from(rank) / u64::from(job.settings.workers());
    earlier.for_each_run(boundary(rank)..boundary(rank + 1), |keys, weights| {
        rows.resize(keys.len() * spec.stride(), 0.0);
        let pairs = rows.chunks_mut(spec.stride()).zip(weights.chunks(spec.width));
        pairs.for_each(|(row, weights)| row[..spec.width].copy_from_slice(weights));
        load(EMBEDDING, keys, &rows)
    })
}
