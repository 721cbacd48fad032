//! The weights that a job starts with: fresh ones, or those of `train.init_from`.

use sparsemill_core::{Failure, Result};
use sparsemill_family::folder::SavedModel;
use sparsemill_ranking::saved::SavedRecommender;
use sparsemill_worker::RowSource;

use crate::job::Job;
use crate::network::{GATE_ROWS, GATES, ITEMS};
use crate::saved::read_tables;
use crate::settings::{PooledSettings, SCHEMA};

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
        let [saved_rows, saved_gates, _] = read_tables(&earlier, &job.model)?;
        gates = saved_gates;
        earlier
            .load_item_rows((&job.data, specs[ITEMS]), saved_rows, |source| load(ITEMS, source))?;
    }
    // A gate that is not trained must not count.
    gates[(1 + job.network.decays.len()) * width..].fill(0.0);
    load(GATES, &|first, rows| {
        sparsemill_nn::copy_weights(specs[GATES], &gates, first, rows);
        Ok(())
    })
}
