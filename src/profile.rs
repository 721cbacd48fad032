//! Puts the processes' profiles together: a table of phases by stage, and one trace.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use sparsemill_core::node::Role;
use sparsemill_core::profile::{FOLDER, PHASE_NAMES, Phase, Profile, TRACE_FILE};
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_store::checkpoint::OwnFiles;

use crate::console;

/// Each is named for its process, such as `worker-0.json`.
const PROFILE_FILES: OwnFiles = OwnFiles(|name| {
    let label = name.strip_suffix(".json").or(name.strip_suffix(".partial"));
    label.and_then(|label| label.rsplit_once('-')).is_some_and(|(role, rank)| {
        Role::try_from(role.to_owned()).is_ok() && rank.parse::<u32>().is_ok()
    })
});

/// Before a job starts, since an earlier one may have had other processes.
pub fn forget(run: &Path) {
    // The trace is made from the profiles, so without any it is someone else's.
    if PROFILE_FILES.remove_from(&run.join(FOLDER)) {
        let _ = fs::remove_file(run.join(TRACE_FILE));
    }
}

/// Shows what has been recorded, however the job has ended, and passes that `end` on.
pub fn conclude(run: &Path, settings: &Settings, end: Result<()>) -> Result<()> {
    let files =
        fs::read_dir(run.join(FOLDER)).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = files.filter(|file| {
        settings.debug.profile && file.extension().is_some_and(|extension| extension == "json")
    });
    let mut profiles: Vec<Profile> =
        files.filter_map(|file| serde_json::from_slice(&fs::read(file).ok()?).ok()).collect();
    if profiles.is_empty() {
        return end;
    }
    profiles.sort_by_key(|profile| profile.node);
    let path = run.join(TRACE_FILE);
    let written = fs::write(&path, trace(&profiles).to_string())
        .map_err(|cause| Failure::writing(&path, cause));
    let shown = written.and_then(|()| console::result_lines(table(&profiles)));
    end.and(shown.and_then(|()| console::result(format_args!("Trace: {}", path.display()))))
}

fn table(profiles: &[Profile]) -> String {
    let names = String::from_iter(PHASE_NAMES.map(|name| format!("{name:>10}")));
    let mut lines = vec![format!("{:<12}{names}{:>8}{:>14}", "µs a step", "input", "M samples/s")];
    for stage in profiles.chunk_by(|first, second| first.node.role == second.node.role) {
        let steps = stage.iter().map(|profile| profile.steps).sum::<u64>().max(1) as f64;
        let seconds =
            |phase: usize| stage.iter().map(|profile| profile.seconds[phase]).sum::<f64>();
        let phases = (0..PHASE_NAMES.len()).map(seconds);
        let input = 100.0 * (seconds(Phase::Read as usize) + seconds(Phase::Sample as usize))
            / phases.clone().sum::<f64>();
        let speed: f64 = stage
            .iter()
            .map(|profile| profile.samples as f64 / profile.seconds.iter().sum::<f64>())
            .sum();
        let name = match stage[0].node.role {
            Role::Stage(number) => format!("stage {number}"),
            _ if stage.len() < profiles.len() => "stage 1".into(),
            _ => "workers".into(),
        };
        let means =
            String::from_iter(phases.map(|seconds| format!("{:>10.1}", 1e6 * seconds / steps)));
        lines.push(format!("{name:<12}{means}{input:>7.1}%{:>14.3}", speed / 1e6));
    }
    lines.join("\n")
}

/// In Chrome's Trace Event format, whose unit is the microsecond.
fn trace(profiles: &[Profile]) -> Value {
    let (start, mut events) =
        (profiles.iter().map(|profile| profile.origin_micros).min().unwrap_or(0), Vec::new());
    for (profile, pid) in profiles.iter().zip(1..) {
        events.push(json!({"ph": "M", "name": "process_name", "pid": pid, "tid": pid, "args": {"name": profile.node.to_string()}}));
        events.extend(profile.spans.iter().map(|&(phase, at, length)| {
            // Whole microseconds, so that rounding never makes neighbours overlap.
            let [begin, end] = [at, at + length].map(|nanos| profile.origin_micros - start + nanos / 1000);
            json!({"ph": "X", "name": phase, "pid": pid, "tid": pid, "ts": begin, "dur": end - begin})
        }));
    }
    json!({ "traceEvents": events })
}
