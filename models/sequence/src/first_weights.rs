//! The weights that a job starts with: fresh ones, or those of `train.init_from`.

use sparsemill_core::Result;
use sparsemill_core::random::Stream;
use sparsemill_family::folder::SavedModel;
use sparsemill_nn::copy_weights;
use sparsemill_ranking::saved::SavedRecommender;
use sparsemill_worker::RowSource;

use crate::job::Job;
use crate::network::ITEMS;
use crate::saved::SavedWeights;
use crate::settings::SCHEMA;

/// These decide the shape of the weights.
const FIXED_KEYS: [&str; 5] =
    ["model.factors", "model.blocks", "model.heads", "model.max_length", "model.expansion"];

/// `None` if the job starts fresh. Refuses a model that does not fit the job.
pub fn open_earlier(Job { settings, .. }: &Job) -> Result<Option<SavedModel>> {
    let Some(path) = settings.train.init_from.first() else { return Ok(None) };
    let (model, theirs) = SavedRecommender::open_for_warm_start(path, settings, &[SCHEMA])?;
    settings.check_same_shape((&theirs, path), &FIXED_KEYS).map(|()| Some(model))
}

/// It has one block's weights in memory at a time.
pub fn load(job: &Job, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
    let model = open_earlier(job)?;
    let earlier = model.as_ref().map(SavedRecommender::new).transpose()?;
    let saved =
        earlier.as_ref().map(|earlier| SavedWeights::open(earlier, &job.keys)).transpose()?;
    if let Some((earlier, saved)) = earlier.as_ref().zip(saved.as_ref()) {
        let items = (&job.data, &job.tables[ITEMS].spec);
        earlier.load_item_rows(items, saved.item_rows()?, |source| load(ITEMS, source))?;
    }
    job.network.blocks.clone().try_for_each(|table| {
        let stream = Stream::new(job.settings.train.seed, "blocks").fork(table as u64);
        let fresh = || Ok(job.network.shape.first_weights(job.keys.blocks, stream));
        let weights = saved.as_ref().map_or_else(fresh, |saved| saved.block(table))?;
        load(table, &|first, rows| {
            copy_weights(&job.tables[table].spec, &weights, first, rows);
            Ok(())
        })
    })
}
