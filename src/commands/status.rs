//! `sparsemill status`. It only reads the run folder.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use sparsemill_core::Result;

use crate::cli::StatusArgs;
use crate::figures::Figures;
use crate::run_folder::tuning::{self, Search};
use crate::run_folder::{self, CONFIG_FILE, Progress, checkpoints, earlier, refit};
use crate::supervisor::describe_wait;
use crate::{console, families};

/// A running job writes its progress every second, unless one step or evaluation takes longer.
const STALE: Duration = Duration::from_secs(10);

pub fn run(StatusArgs { run, json }: &StatusArgs) -> Result<()> {
    let has_scheduler = run_folder::is_in_use(run);
    let of_members = run_folder::settings_of_members(run).filter(|_| !has_scheduler);
    let is_running = has_scheduler || of_members.is_some();
    let config = of_members.unwrap_or_else(|| run.join(CONFIG_FILE));
    let settings = run_folder::read_settings(run, &config)?;
    let (epochs, search) = (settings.train.epochs, Search::read(run)?);
    let manifest = match checkpoints::open(run, &settings).and_then(|it| it.newest_manifest()) {
        Err(failure) if settings.checkpoint.url.is_some() => {
            console::warn(format_args!("the checkpoint is not known: {failure}"));
            None
        }
        manifest => manifest?,
    };
    let epochs = (!settings.data.follow).then_some(epochs);
    let is_finished = match &search {
        Some(search) => search.is_finished,
        None => families::open_model(run).is_ok_and(|model| {
            earlier::how_finished(&model, manifest.as_ref(), &settings).is_some()
        }),
    };
    let state = if is_running {
        "running"
    } else if is_finished {
        "finished"
    } else {
        "stopped"
    };
    let nested = refit::folder_of(run);
    let is_refitting = has_scheduler && run_folder::is_in_use(&nested);
    let active = if is_refitting { &nested } else { run };
    let last = run_folder::read_metrics(run)?.pop();
    let progress = match settings.cluster.as_ref().filter(|_| is_running && !has_scheduler) {
        Some(cluster) => {
            let note = Some(describe_wait(cluster));
            Some((Progress { note, ..Progress::default() }, Duration::ZERO))
        }
        None => Progress::read(active).filter(|_| is_running),
    };
    let checkpoint = manifest.map(|manifest| manifest.position.to_string());
    let processes = if has_scheduler { run_folder::read_processes(active) } else { Vec::new() };
    let epochs_done = last.as_ref().and_then(|line| line["epoch"].as_u64()).unwrap_or(0);
    let refit = match () {
        _ if is_refitting => Some("running"),
        _ if !settings.train.refit => None,
        _ => Some(if is_finished && !is_running { "done" } else { "pending" }),
    };
    let trials = search.is_some().then(|| tuning::read_trials::<Value>(run)).transpose()?;
    let trials = trials.map(|trials| trials.len());
    if *json {
        let progress = progress.map(|(progress, _)| progress);
        return console::json(&json!({
            "state": state, "epochs": epochs, "epochs_done": epochs_done, "progress": progress,
            "last_epoch": last, "checkpoint": checkpoint, "processes": processes,
            "refit": refit, "trials": trials,
        }));
    }
    let done = epochs
        .map_or(format!("{epochs_done} files"), |all| format!("{epochs_done} of {all} epochs"));
    let done = trials.map_or(done, |count| format!("{count} trials"));
    let mut lines = vec![format!("{}: {state}, with {done} done", run.display())];
    lines.extend(refit.map(|refit| format!("Refit on every row: {refit}")));
    lines.extend(progress.into_iter().flat_map(describe_progress));
    lines.extend(last.as_ref().map(|line| describe_epoch(line, Figures::of(&settings))));
    lines.push(format!("Checkpoint: {}", checkpoint.as_deref().unwrap_or("none")));
    lines.extend(
        processes.iter().map(|process| {
            format!("  {} (pid {}) at {}", process.node, process.pid, process.address)
        }),
    );
    lines.extend(
        (state == "stopped")
            .then(|| how_to_resume(run, if trials.is_some() { "tune" } else { "train" })),
    );
    lines.iter().try_for_each(console::result)
}

fn describe_progress(
    (Progress { epoch, share_done, note }, age): (Progress, Duration),
) -> Vec<String> {
    let now = match epoch {
        0 => "Now: starting".into(),
        _ => format!("Now: epoch {epoch}, {:.0}% trained", 100.0 * share_done),
    };
    let stale = (age > STALE).then(|| format!("It has reported nothing for {} s", age.as_secs()));
    [now].into_iter().chain(note).chain(stale).collect()
}

fn describe_epoch(line: &Value, figures: Figures) -> String {
    // The job may have been resumed with another `eval.k` since.
    let figures = Figures { k: line["k"].as_u64().unwrap_or(figures.k), ..figures };
    let loss = line["loss"].as_f64().map(|loss| format!("loss {loss:.4}  "));
    let figures = String::from_iter(
        loss.into_iter().chain(line.as_object().map(|line| figures.headline(line))),
    );
    let speed = console::speed(line["samples_per_second"].as_f64().unwrap_or(0.0));
    format!("Epoch {}: {figures}{speed}", line["epoch"])
}

fn how_to_resume(run: &Path, command: &str) -> String {
    format!("To go on: sparsemill {command} --out {} --resume", run.display())
}
