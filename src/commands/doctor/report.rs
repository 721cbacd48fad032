//! What `doctor --gpu` has found so far, and the file that `--out` names.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use sparsemill_core::files::AtomicWrite;
use sparsemill_core::{Failure, Result};

use super::subprocess::{ChildOutput, Finding};

const FORMAT_VERSION: u32 = 1;
const OUTPUT_LINES: usize = 100;
const OUTPUT_LINE_CHARS: usize = 1000;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    NotRun,
    /// It was under way when the run was cut short.
    Unfinished,
    Ok,
    Failed,
    /// A part of the machine that is absent or unusable.
    Missing,
    /// A check that needs such a part.
    Skipped,
}

/// A part of the machine, or a check.
#[derive(Default, Serialize)]
pub struct Entry {
    pub name: &'static str,
    pub status: Status,
    pub cause: Option<String>,
    pub seconds: f64,
    pub deadline_seconds: f64,
    pub findings: Vec<Finding>,
    /// The last lines that its process printed.
    pub output: VecDeque<String>,
}

impl Entry {
    pub fn new(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn take(&mut self, line: ChildOutput) {
        match line {
            ChildOutput::Found(finding) => self.findings.push(finding),
            ChildOutput::Output(line) => {
                self.output.drain(..(self.output.len() + 1).saturating_sub(OUTPUT_LINES));
                self.output.push_back(line.chars().take(OUTPUT_LINE_CHARS).collect());
            }
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    format_version: u32,
    sparsemill: &'static str,
    system: String,
    started: String,
    time_limit_seconds: f64,
    /// Whether the run came to its end, and nothing failed.
    pub passed: bool,
    pub machine: Vec<Entry>,
    pub checks: Vec<Entry>,
}

impl Report {
    pub fn new(time_limit: Duration, machine: Vec<Entry>, checks: Vec<Entry>) -> Self {
        let system = rustix::system::uname();
        let system = [system.sysname(), system.release(), system.machine()];
        Self {
            format_version: FORMAT_VERSION,
            sparsemill: env!("CARGO_PKG_VERSION"),
            system: system.map(|word| word.to_string_lossy()).join(" "),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            time_limit_seconds: time_limit.as_secs_f64(),
            passed: false,
            machine,
            checks,
        }
    }

    /// Refuses a path that holds anything but an empty file or an earlier report.
    pub fn check_may_replace(path: &Path) -> Result<()> {
        #[derive(Deserialize)]
        #[expect(dead_code, reason = "a report is known by having these fields")]
        struct Earlier {
            sparsemill: IgnoredAny,
            checks: IgnoredAny,
        }
        let is_report = |file| serde_json::from_reader::<_, Earlier>(BufReader::new(file)).is_ok();
        match fs::symlink_metadata(path) {
            Ok(found)
                if !found.is_file()
                    || (found.len() > 0 && !File::open(path).is_ok_and(is_report)) =>
            {
                Err(Failure::input(format!(
                    "{} exists, and is not an earlier report; choose another --out",
                    path.display()
                )))
            }
            _ => Ok(()),
        }
    }

    /// Replaces the file in one move, and syncs it, since the next check may take the machine down.
    pub fn write(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self).map_err(Failure::run)? + "\n";
        AtomicWrite::to(path).synced().write(text).map_err(|cause| Failure::writing(path, cause))
    }
}
