//! Makes the best trial the run's result: its settings, its figures on the test, and its refit.

use serde_json::{Value, json};
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_family::Workload;

use super::Tuner;
use super::runner::{Goal, Runner};
use super::search::has_fixed_length;
use super::trial::{Outcome, Trial};
use crate::commands::defaults::Job;
use crate::commands::eval;
use crate::figures::Figures;
use crate::run_folder::refit::{self, Measured};
use crate::run_folder::tuning::{self, BEST_FILE};
use crate::run_folder::{self, CONFIG_FILE};
use crate::{console, families};

pub(super) fn conclude(tuner: &Tuner, winner: &Trial, job: &Job) -> Result<()> {
    let (run, settings) = (tuner.run, &tuner.searcher.settings_of(&winner.settings)?);
    console::note(format_args!("Trial {} is the best on validation", winner.number));
    if winner.outcome == Outcome::OutOfTime {
        console::warn(
            "the budget ended the best trial early; a larger one may find a better model",
        );
    }
    let workload = tuner.open(settings)?;
    let mut lines = winner.epochs.clone();
    let kept = lines.iter_mut().find(|line| line["epoch"] == winner.kept_epoch);
    let kept = kept.and_then(Value::as_object_mut).ok_or_else(|| {
        Failure::input(format!(
            "trial {} lacks its kept epoch; choose another --out",
            winner.number
        ))
    })?;
    let from = &tuning::folder_of_trial(run, winner.number);
    let spare = tuner.budget.left() - tuner.budget.for_refit(winner.costs, winner.kept_epoch);
    if workload.data().can_test() {
        // The test takes about as long as one validation, and the refit has a margin to lend.
        if spare + winner.costs.epoch > winner.costs.evaluation {
            kept.extend(eval::score(&*workload, &families::open_model(from)?, tuner.level, false)?);
        } else {
            console::note("The budget leaves no time to measure it on the test rows");
        }
    }
    console::result_lines(Figures::of(settings).in_full(kept))?;
    let measured = Measured::new(&*workload, &json!(kept));
    run_folder::write_settings(&run.join(BEST_FILE), &to_train_again(settings, winner, job)?)?;
    run_folder::write_settings(&run.join(CONFIG_FILE), settings)?;
    run_folder::write_metrics(run, &lines)?;
    if settings.train.refit {
        refit_in_time(tuner, winner, &*workload, measured)?;
    } else {
        refit::publish(from, run, &json!({}))?;
    }
    let kept_epoch = Some(winner.kept_epoch.into());
    run_folder::write_report(run, settings, &workload.data_identity().size, kept_epoch)
}

/// The winner's settings, with no more epochs than it needed.
fn to_train_again(settings: &Settings, winner: &Trial, job: &Job) -> Result<Settings> {
    let can_shorten = !has_fixed_length(settings) && !job.given.is_users("train.epochs");
    settings.with(can_shorten.then(|| format!("train.epochs={}", winner.kept_epoch)))
}

fn refit_in_time(
    tuner: &Tuner,
    winner: &Trial,
    workload: &dyn Workload,
    mut measured: Measured,
) -> Result<()> {
    let (run, epochs) = (tuner.run, measured.kept_epoch);
    console::note(format_args!("Refitting on every row, up to epoch {epochs}"));
    let (nested, workload) = (measured.prepare_folder(run)?, measured.refit_of(workload)?);
    let mut runner =
        Runner::new(Trial::default(), workload.settings(), Goal::Refit(winner.costs), tuner.budget);
    runner.train(&*workload, tuner.level, &nested)?;
    match runner.into_trial().kept_epoch {
        0 => {
            return Err(Failure::run(format!(
                "the budget ran out in the refit's first epoch; `sparsemill tune --out {} --resume` goes on from there",
                run.display()
            )));
        }
        done if done < epochs => {
            console::warn(format_args!(
                "the budget ran out after {done} of the refit's {epochs} epochs, and that model is \
                 saved; `train -c {}` trains it in full",
                run.join(BEST_FILE).display()
            ));
            measured.refit["stopped_after_epoch"] = done.into();
        }
        _ => {}
    }
    measured.publish(run)
}
