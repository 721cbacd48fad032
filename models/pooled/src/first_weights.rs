//! The weights that a job starts with: fresh ones, or those of `train.init_from`.

use sparsemill_core::{Failure, Result};
use sparsemill_family::folder::SavedModel;
use sparsemill_ranking::saved::{self, SavedRecommender};
use sparsemill_worker::RowSource;

use crate::job::Job;
use crate::network::{GATE_ROWS, GATES, ITEMS};
use crate::saved::read_tables;
use crate::settings::{PooledSettings, SCHEMA};

/// Rows grow as they train, which changes no score but slows their learning. A warm start scales
/// them all back, to this many times the size of fresh ones, so that every night learns as fast.
const WARM_SCALE: f64 = 2.0;

/// `None` if the job starts fresh. Refuses a model that does not fit the job.
pub fn open_earlier(job: &Job) -> Result<Option<SavedModel>> {
    let Some(path) = job.settings.train.init_from.first() else { return Ok(None) };
    let (model, settings) = SavedRecommender::open_for_warm_start(path, &job.settings, &[SCHEMA])?;
    let (theirs, ours) = (settings.section::<PooledSettings>()?.factors, job.model.factors);
    if theirs != ours {
        return Err(Failure::input(format!(
            "train.init_from has {}, whose model.factors is {theirs}, but the job's is {ours}; set that to the same",
            path.display()
        )));
    }
    Ok(Some(model))
}

pub fn load(job: &Job, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
    let (width, specs) = (job.width(), job.tables.each_ref().map(|table| &table.spec));
    let mut gates = [vec![1.0; width], vec![0.5; (GATE_ROWS - 1) * width]].concat();
    if let Some(model) = open_earlier(job)? {
        let earlier = SavedRecommender::new(&model)?;
        let [mut saved_rows, saved_gates, _] = read_tables(&earlier, &job.model)?;
        set_rms(&mut saved_rows, WARM_SCALE * job.model.init_std);
        let (initialize, stride) = (specs[ITEMS].initializer(), specs[ITEMS].stride());
        gates = saved_gates;
        load(ITEMS, &|first, rows| {
            rows.fill(0.0);
            rows.chunks_mut(stride).zip(first..).for_each(|(row, key)| initialize(key, row));
            earlier.copy_rows((&job.data, saved::ITEMS), &saved_rows, (first, stride), rows);
            Ok(())
        })?;
    }
    // A gate that is not trained must not count.
    gates[(1 + job.network.decays.len()) * width..].fill(0.0);
    load(GATES, &|first, rows| {
        let pairs =
            rows.chunks_mut(specs[GATES].stride()).zip(gates.chunks(width).skip(first as usize));
        pairs.for_each(|(row, gates)| row[..width].copy_from_slice(gates));
        Ok(())
    })
}

fn set_rms(values: &mut [f32], wanted: f64) {
    let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
    let factor = wanted / (squares / values.len() as f64).sqrt().max(f32::MIN_POSITIVE.into());
    values.iter_mut().for_each(|value| *value = (f64::from(*value) * factor) as f32);
}
