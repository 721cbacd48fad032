//! One module for each command.

mod alone;
pub mod daemons;
pub mod data;
pub mod doctor;
pub mod eval;
pub mod recommend;
pub mod serve;
pub mod status;
pub mod train;

use sparsemill_core::settings::{ALL_NEGATIVES, Settings};
use sparsemill_core::{Failure, Notice};
use sparsemill_datasets::{DataError, Dataset, DatasetLoader};

use crate::console::{self, LoadingView};

/// Loads the data, and lets a given split set the defaults that depend on it.
fn load_data(settings: &mut Settings) -> Result<Dataset, Failure> {
    let data = DatasetLoader::from_env()
        .open(&settings.data, &LoadingView::default())
        .map_err(data_failure)?;
    settings.adopt_given_negatives(data.given_negative_count());
    let drawn = settings.eval.negatives;
    if let Some(given) = data.given_negative_count().filter(|&given| given != drawn) {
        let drawn = console::describe_negatives(drawn);
        console::note(format_args!(
            "eval.negatives is {drawn}, so the split's own lists of {given} are not used"
        ));
    }
    Ok(data)
}

/// Among fewer items than were asked for, a hit comes more easily than the protocol suggests.
fn remark_on_negatives(settings: &Settings, data: &Dataset) -> Option<Notice> {
    let (k, negatives) = (settings.eval.k, settings.eval.negatives);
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
        let set_aside = data.held_out(user).into_iter().chain(data.validation_item(user)).count();
        set_aside > 0
            && data.train_items_of(user).len() + set_aside + wanted as usize > data.items() as usize
    };
    let short = (0..data.users()).filter(is_short).count();
    (short > 0).then(|| {
        Notice::Warning(format!("{short} of {} users have fewer than {lack}", data.users()))
    })
}

fn data_failure(error: DataError) -> Failure {
    if error.is_bad_input() { Failure::input(error) } else { Failure::run(error) }
}
