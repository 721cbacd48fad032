//! What a recommender's job does around its training, whatever its model.

use sparsemill_core::metrics::{Counts, Metrics};
use sparsemill_core::settings::{ALL_NEGATIVES, Holdout, Settings};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::{Dataset, DatasetLoader, Observer};
use sparsemill_family::Host;
use sparsemill_kernels::Team;

use crate::candidates::Target;
use crate::evaluation::Evaluation;
use crate::metrics::METRICS;
use crate::model::VectorModel;
use crate::saved::{ITEMS, SavedRecommender, USERS, ids_of};

/// Reads a job's data, and sets the defaults of its evaluation that depend on it.
pub fn load(settings: &mut Settings, observer: &dyn Observer) -> Result<Dataset> {
    let data = DatasetLoader::from_env().open(&settings.data, observer)?;
    settings.adopt_given_negatives(data.given_negative_count())?;
    let drawn = settings.eval.negatives;
    if let Some(given) = data.given_negative_count().filter(|&given| given != drawn) {
        let drawn = if drawn == ALL_NEGATIVES { "all".into() } else { drawn.to_string() };
        observer.note(&format!(
            "eval.negatives is {drawn}, so the split's own lists of {given} are not used"
        ));
    }
    Ok(data)
}

/// For `Workload::check`.
pub fn check(settings: &Settings, data: &Dataset, resumes: bool) -> Result<Vec<Notice>> {
    if settings.data.validation != Holdout::None && data.summary().validated_users == 0 {
        return Err(Failure::input(
            "no user has enough interactions to set one aside for validation; set data.validation to none",
        ));
    }
    let mut notices = Vec::from_iter(warn_of_few_negatives(settings, data));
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
    }
    Ok(notices)
}

/// For `Workload::evaluate_saved`. `score` evaluates all users of the data that its evaluation has.
pub fn evaluate_saved(
    (settings, data): (&Settings, &Dataset),
    _saved: &SavedRecommender,
    host: &dyn Host,
    score: impl FnOnce(&Evaluation) -> Result<Counts>,
) -> Result<Metrics> {
    if data.summary().evaluated_users == 0 {
        return Err(Failure::input(
            "nothing is held out to evaluate on; that takes data.holdout last, and a user with two interactions",
        ));
    }
    warn_of_few_negatives(settings, data).iter().for_each(|warning| host.show(warning));
    Ok((METRICS.compute)(&score(&Evaluation::of_test(settings, data))?))
}

/// The same for a model that `open` makes from the saved weights, in the order of the data given.
pub fn evaluate_saved_vectors<M: VectorModel>(
    job @ (settings, _): (&Settings, &Dataset),
    saved: &SavedRecommender,
    host: &dyn Host,
    open: impl FnOnce(&Dataset) -> Result<M>,
) -> Result<Metrics> {
    let team = &mut Team::new(settings.train.threads_among(1))?;
    evaluate_saved(job, saved, host, |evaluation| {
        let data = evaluation.data;
        Ok(evaluation.score(&open(data)?, 0..data.users(), host.level(), team))
    })
}

/// Among fewer items than were asked for, a hit comes more easily than the protocol suggests.
fn warn_of_few_negatives(settings: &Settings, data: &Dataset) -> Option<Notice> {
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
        let set_aside =
            Target::Test.items(data, user).len() + Target::Validation.items(data, user).len();
        set_aside > 0
            && data.train_items_of(user).len() + set_aside + wanted as usize > data.items() as usize
    };
    let short = (0..data.users()).filter(is_short).count();
    (short > 0).then(|| {
        Notice::Warning(format!("{short} of {} users have fewer than {lack}", data.users()))
    })
}
