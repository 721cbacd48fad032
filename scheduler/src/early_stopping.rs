//! Which epoch is the best on validation, and when training has stopped improving.

use sparsemill_core::metrics::{MetricSet, VALIDATION_PREFIX};
use sparsemill_core::settings::Settings;
use sparsemill_store::checkpoint::{Best, Position};

use crate::event::EpochSummary;

/// It looks at the objective on validation alone. On a tie the earlier epoch stays.
pub fn best_after(best: Option<Best>, summary: &EpochSummary, set: &MetricSet) -> Option<Best> {
    let Some(objective) = set.objective.value(&summary.metrics, VALIDATION_PREFIX) else {
        return best;
    };
    Some(match best {
        Some(best) if best.objective >= objective => {
            Best { evaluations_since: best.evaluations_since + 1, ..best }
        }
        _ => Best { epoch: summary.epoch, objective, checkpoint: None, evaluations_since: 0 },
    })
}

pub fn is_trained(position: &Position, settings: &Settings) -> bool {
    let since_best = position.best.as_ref().map(|best| best.evaluations_since);
    position.epochs_done >= settings.train.epochs
        || settings.eval.patience.is_some_and(|patience| since_best >= Some(patience))
}

/// Says which epoch the model is taken from, after `epochs_done`.
pub fn describe_choice(
    best: &Best,
    epochs_done: u32,
    settings: &Settings,
    set: &MetricSet,
) -> String {
    let Best { epoch, objective, evaluations_since, .. } = best;
    let early = match epochs_done < settings.train.epochs {
        true => {
            format!("Stopping early, after {evaluations_since} evaluations that were no better. ")
        }
        false => String::new(),
    };
    let title = set.objective.title(settings.eval.k[0]);
    format!(
        "{early}The model is that of epoch {epoch}, the best on validation ({title} {objective:.4})"
    )
}
