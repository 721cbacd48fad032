//! Where a job goes on from, given that its settings may have changed since the checkpoint.

use sparsemill_core::Notice;
use sparsemill_core::orders::EpochStats;
use sparsemill_core::settings::{ClusterSettings, Settings, differences};
use sparsemill_store::checkpoint::{Manifest, Position};

/// With the number of workers, these decide which samples a step has.
const ORDERING_KEYS: [&str; 3] = ["train.batch_size", "train.seed", "data.negatives"];
/// With others, figures on validation cannot be compared.
const PROTOCOL_KEYS: [&str; 3] = ["eval.k", "eval.negatives", "eval.users"];

/// Adds to `notes` what is worth knowing of the changes.
pub fn position(mut manifest: Manifest, settings: &Settings, notes: &mut Vec<Notice>) -> Position {
    let now = settings.shared();
    // The first release has no `eval.users`, and evaluates all.
    let differs = |key: &&str| {
        let [old, new] =
            [&manifest.settings, &now].map(|of| of.get(*key).map_or("all", String::as_str));
        old != new
    };
    if PROTOCOL_KEYS.iter().any(differs) && manifest.position.best.take().is_some() {
        notes.push(Notice::info(
            "Validation is measured differently now, so the best of the coming epochs is kept",
        ));
    }
    let position = &manifest.position;
    notes.push(Notice::Info(format!("Resuming from the checkpoint at {position}")));
    let changes = differences([&manifest.settings, &now]);
    let of_note = changes.iter().filter(|(_, values)| !values.contains(&"unset"));
    let of_note =
        Vec::from_iter(of_note.map(|(key, [old, new])| format!("{key} from {old} to {new}")));
    if !of_note.is_empty() {
        notes.push(Notice::Info(format!("Changed since then: {}", of_note.join("; "))));
    }
    let (old, new) = (manifest.global_batch_size, settings.global_batch_size());
    if old != new {
        notes.push(Notice::Warning(format!("the global batch size changes from {old} to {new}")));
    }
    let is_level = position.worker_stats.iter().all(|stats| stats.steps == position.most_steps());
    let reason = if position.worker_stats.is_empty() {
        return manifest.position;
    } else if position.worker_stats.len() != settings.workers() as usize {
        "the number of workers has changed".into()
    } else if let Some(key) = ORDERING_KEYS.iter().find(|key| changes.contains_key(*key)) {
        format!("{key} has changed")
    } else if !is_level
        && settings.cluster.as_ref().is_some_and(ClusterSettings::workers_wait_for_each_other)
    {
        "its workers were at different steps, and must now keep together".into()
    } else {
        return manifest.position;
    };
    let epochs_done = position.epochs_done;
    let steps_before = position.steps_before + position.most_steps();
    if settings.task.has_one_order() && !changes.contains_key("train.seed") {
        let epoch = epochs_done + 1;
        notes
            .push(Notice::Info(format!("The rest of epoch {epoch} is divided again, as {reason}")));
        let mut position = Position { steps_before, ..manifest.position };
        let fresh = vec![EpochStats::default(); settings.workers() as usize];
        position.earlier_stats.push(std::mem::replace(&mut position.worker_stats, fresh));
        return position;
    }
    notes.push(Notice::Info(format!(
        "Epoch {} restarts from the beginning of its data, with the saved weights, as {reason}",
        epochs_done + 1
    )));
    let Position { best, stream, .. } = manifest.position;
    Position { epochs_done, steps_before, best, stream, ..Position::default() }
}

/// Whether the job's first checkpoint can be only the rows that change from this one.
pub fn can_build_on(manifest: &Manifest, settings: &Settings) -> bool {
    let now = settings.shared();
    let places_rows = |key: &&str| key.starts_with("cluster.") || key.starts_with("tables.");
    !differences([&manifest.settings, &now]).keys().any(places_rows)
}
