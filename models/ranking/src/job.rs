//! What a recommender's job does around its training, whatever its model.

use std::ops::Range;

use sparsemill_core::settings::{ALL_NEGATIVES, Settings};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::{Dataset, DatasetLoader, Observer};

use crate::saved::{
    Ancestry, ITEMS, MAY_INCLUDE_TRAINED, SavedRecommender, USERS, data_of, ids_of, is_unrecorded,
};

/// Left to its defaults, a split is evaluated on as many users as take this many scores,
const SAMPLE_SCORES: u32 = 60_000_000;
/// but on no fewer than this, since the figures' noise would hide which epoch is the best.
const MIN_SAMPLE_USERS: u32 = 5000;

/// Reads a job's data, joins it with what the models of `train.init_from` know, and sets the
/// defaults of its evaluation that depend on it.
pub fn load(settings: &mut Settings, observer: &dyn Observer) -> Result<Dataset> {
    let mut source = settings.data.clone();
    source.adds_to_history = !settings.train.init_from.is_empty();
    let mut data = DatasetLoader::from_env().open(&source, observer)?;
    let own_split = data.identity().fingerprint;
    for path in &settings.train.init_from {
        let model = SavedRecommender::open_folder(path)?;
        // A model of version 0.1.0 does not mark what it held out, but its own split shows that.
        let history = match Ancestry::of(&model, settings) {
            Ancestry::Fresh if data_of(&model).fingerprint == own_split => data.history(),
            _ => SavedRecommender::new(&model)?.history()?,
        };
        data = data.merged_with(&history);
    }
    settings.adopt_given_negatives(data.given_negative_count())?;
    let drawn = settings.eval.negatives;
    if let Some(given) = data.given_negative_count().filter(|&given| given != drawn) {
        let drawn = if drawn == ALL_NEGATIVES { "all".into() } else { drawn.to_string() };
        observer.note(&format!(
            "eval.negatives is {drawn}, so the split's own lists of {given} are not used"
        ));
    }
    let summary = data.summary();
    let sample = (SAMPLE_SCORES / data.items().max(1)).max(MIN_SAMPLE_USERS) / 1000 * 1000;
    if drawn == ALL_NEGATIVES && settings.is_default("eval.negatives") {
        // Both are adopted whatever the size, so that a warm start on more rows decides again.
        settings.adopt("eval.negatives", "all")?;
        match summary.evaluated_users.max(summary.validated_users) > sample {
            true => settings.adopt("eval.users", sample)?,
            false => settings.adopt("eval.users", "all")?,
        }
    }
    Ok(data)
}

/// Gives a small file batches of a size within `sizes` that make about `steps` steps an epoch, or
/// more. Returns whether the file is that small.
pub fn fit_batch_size(
    settings: &mut Settings,
    data: &Dataset,
    steps: usize,
    sizes: Range<u32>,
) -> Result<bool> {
    let samples = data.train_items().len() * settings.group_len();
    let fitting = (samples / steps / settings.workers() as usize).max(1);
    let is_small = fitting < sizes.end as usize;
    if is_small {
        settings.adopt("train.batch_size", sizes.start.max(1 << fitting.ilog2()))?;
    }
    Ok(is_small)
}

/// For `Workload::check`.
pub fn check(settings: &Settings, data: &Dataset, resumes: bool) -> Result<Vec<Notice>> {
    let (summary, is_evaluated) = (data.summary(), settings.eval.every != 0);
    let lacks_validation =
        is_evaluated && settings.data.has_validation() && summary.validated_users == 0;
    if lacks_validation
        && !resumes
        && summary.already_trained == 0
        && !settings.is_default("data.validation")
    {
        return Err(Failure::input(
            "no user has enough interactions to set one aside for validation; set data.validation to none",
        ));
    }
    let mut notices = Vec::from_iter(warn_of_few_negatives(settings, data));
    let has_figures = is_evaluated && summary.evaluated_users + summary.validated_users > 0;
    if has_figures && is_unrecorded(settings, data) {
        notices.push(Notice::warning(MAY_INCLUDE_TRAINED));
    }
    if is_evaluated && !has_figures {
        let cause = match summary.already_trained {
            0 => "No user has enough interactions to hold one out",
            _ => "The earlier model may have been trained on every item that would be held out",
        };
        notices.push(Notice::Info(format!("{cause}, so there are no figures")));
    } else if lacks_validation {
        notices.push(Notice::info("Nothing is left for validation, so the last epoch is kept"));
    }
    for path in settings.train.init_from.iter().filter(|_| !resumes) {
        let model = SavedRecommender::open_folder(path)?;
        let (saved, folder) = (SavedRecommender::new(&model)?, model.folder().display());
        let [users, items] = [USERS, ITEMS].map(|table| {
            ids_of(data, table).filter(|id| saved.ids[table].row_of(id).is_some()).count()
        });
        let (all_users, all_items) = (data.users(), data.items());
        notices.push(Notice::Info(format!(
            "Starting from {folder}, which has {users} of the {all_users} users and {items} of the {all_items} items"
        )));
        // Such a model has forgotten the rows that only its own earlier models had.
        if has_figures && Ancestry::of(&model, settings) == Ancestry::Unrecorded {
            notices.push(Notice::warning(MAY_INCLUDE_TRAINED));
        }
    }
    Ok(notices)
}

/// Among fewer items than were asked for, a hit comes more easily than the protocol suggests.
pub(crate) fn warn_of_few_negatives(settings: &Settings, data: &Dataset) -> Option<Notice> {
    let (k, negatives) = (settings.eval.k[0], settings.eval.negatives);
    let (wanted, lack) = match negatives {
        _ if settings.eval.every == 0 || data.given_negative_count() == Some(negatives) => {
            return None;
        }
        ALL_NEGATIVES => (k, format!("{k} unseen items, so any model scores a hit for them")),
        _ => (
            negatives,
            format!(
                "{negatives} unseen items, and are ranked among those there are, which makes a hit easier"
            ),
        ),
    };
    let is_short = |&user: &u32| {
        let positives = data.positives_of(user).len();
        positives > data.history_of(user).len()
            && positives + wanted as usize > data.items() as usize
    };
    let short = (0..data.users()).filter(is_short).count();
    (short > 0).then(|| {
        Notice::Warning(format!("{short} of {} users have fewer than {lack}", data.users()))
    })
}
