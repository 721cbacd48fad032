//! `sparsemill status`. It only reads the run folder.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use sparsemill_core::{Failure, Result};
use sparsemill_store::checkpoint::CheckpointDir;

use crate::cli::StatusArgs;
use crate::figures::Figures;
use crate::run_folder::{self, CONFIG_FILE, Progress};
use crate::supervisor::describe_wait;
use crate::{console, families};

/// A running job writes its progress every second, unless one step or evaluation takes longer.
const STALE: Duration = Duration::from_secs(10);

pub fn run(StatusArgs { run, json }: &StatusArgs) -> Result<()> {
    let (has_scheduler, mut raw) = (run_folder::is_in_use(run), families::blank_settings());
    let of_members = run_folder::settings_of_members(run).filter(|_| !has_scheduler);
    let is_running = has_scheduler || of_members.is_some();
    let config = of_members.unwrap_or_else(|| run.join(CONFIG_FILE));
    if !config.is_file() {
        let run = run.display();
        return Err(Failure::input(format!(
            "{run} is not a run folder, as it has no {CONFIG_FILE}; give the --out of a job"
        )));
    }
    raw.read_file(&config)?;
    let settings = raw.resolve()?;
    let epochs = settings.train.epochs;
    let is_finished = families::open_model(run).is_ok_and(|model| model.epochs() >= epochs.into());
    let state = if is_running {
        "running"
    } else if is_finished {
        "finished"
    } else {
        "stopped"
    };
    let last = run_folder::read_metrics(run)?.pop();
    let progress = match settings.cluster.as_ref().filter(|_| is_running && !has_scheduler) {
        Some(cluster) => {
            let note = Some(describe_wait(cluster));
            Some((Progress { note, ..Progress::default() }, Duration::ZERO))
        }
        None => Progress::read(run).filter(|_| is_running),
    };
    let checkpoint =
        CheckpointDir::of(run).newest_manifest()?.map(|manifest| manifest.position.to_string());
    let processes = if has_scheduler { run_folder::read_processes(run) } else { Vec::new() };
    let epochs_done = last.as_ref().and_then(|line| line["epoch"].as_u64()).unwrap_or(0);
    if *json {
        let progress = progress.map(|(progress, _)| progress);
        return console::json(&json!({
            "state": state, "epochs": epochs, "epochs_done": epochs_done, "progress": progress,
            "last_epoch": last, "checkpoint": checkpoint, "processes": processes,
        }));
    }
    let mut lines =
        vec![format!("{}: {state}, with {epochs_done} of {epochs} epochs done", run.display())];
    lines.extend(progress.into_iter().flat_map(describe_progress));
    lines.extend(last.as_ref().map(|line| describe_epoch(line, Figures::of(&settings))));
    lines.push(format!("Checkpoint: {}", checkpoint.as_deref().unwrap_or("none")));
    lines.extend(
        processes.iter().map(|process| {
            format!("  {} (pid {}) at {}", process.node, process.pid, process.address)
        }),
    );
    lines.extend((state == "stopped").then(|| how_to_resume(run)));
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
    let speed = line["samples_per_second"].as_f64().unwrap_or(0.0) / 1e6;
    format!("Epoch {}: {figures}{speed:.2} M samples/s", line["epoch"])
}

fn how_to_resume(run: &Path) -> String {
    format!("To go on: sparsemill train --out {} --resume", run.display())
}
