//! `doctor --gpu`: runs each part of the survey and each check in a process of its own, within a
//! time limit, and keeps the report up to date.

use std::path::Path;
use std::time::{Duration, Instant};

use sparsemill_core::{Failure, Result};

use super::check::Check;
use super::report::{Entry, Report, Status};
use super::subprocess::ChildOutput;
use super::survey::{self, PARTS, Part};
use super::{Task, jobs, subprocess};
use crate::cli::DoctorArgs;
use crate::console;
use crate::shutdown::Shutdown;

/// Of what a check that failed has printed, the terminal gets this many lines.
const SHOWN_OUTPUT_LINES: usize = 5;

/// Shares out the time limit. Two thirds of it are promised to the tasks in equal parts, and a task
/// may also take a third of whatever is spare. So the deadlines add up to the limit at most, and
/// however many tasks hang, each later one still has its part.
struct Budget {
    left: Duration,
    promised_each: Duration,
    tasks_left: u32,
}

impl Budget {
    fn new(limit: Duration, tasks: u32) -> Self {
        Self { left: limit, promised_each: limit / 3 * 2 / tasks, tasks_left: tasks }
    }

    fn next_deadline(&self) -> Duration {
        let spare = self.left.saturating_sub(self.promised_each * self.tasks_left);
        self.left.min(self.promised_each + spare / 3)
    }

    fn spend(&mut self, time: Duration) {
        (self.left, self.tasks_left) = (self.left.saturating_sub(time), self.tasks_left - 1);
    }
}

struct Runner<'a> {
    report: Report,
    out: Option<&'a Path>,
    budget: Budget,
    shutdown: &'a Shutdown,
}

pub fn run(args: &DoctorArgs, checks: Vec<Check>, shutdown: &Shutdown) -> Result<()> {
    let is_needed = |part: &Part| checks.iter().any(|check| check.needs == Some(part.name));
    let is_wanted = |part: &&Part| args.only.is_empty() || part.is_essential || is_needed(part);
    let parts = Vec::from_iter(PARTS.iter().filter(is_wanted));
    let report = Report::new(
        args.time_limit,
        parts.iter().map(|part| Entry::new(part.name)).collect(),
        checks.iter().map(|check| Entry::new(check.name)).collect(),
    );
    let out = args.out.as_deref();
    if let Some(out) = out {
        Report::check_may_replace(out)?;
        report
            .write(out)
            .map_err(|cause| Failure::input(format!("{cause}; choose another --out")))?;
    }
    let budget = Budget::new(args.time_limit, (parts.len() + checks.len()) as u32);
    let mut runner = Runner { report, out, budget, shutdown };
    // After a signal, the task under way is ended before its folder is removed.
    shutdown.on_signal(drop);
    let end = runner.survey(&parts).and_then(|()| runner.check(&checks));
    runner.report.passed = end.is_ok();
    if let Some(out) = out {
        runner.report.write(out)?;
        console::note(format_args!("Report: {}", out.display()));
    }
    end
}

impl Runner<'_> {
    /// Fails if no check could run.
    fn survey(&mut self, parts: &[&Part]) -> Result<()> {
        for (at, part) in parts.iter().enumerate() {
            let task = Task::Survey { part: part.name.into() };
            let entry = self.perform(&task, |report| &mut report.machine[at], Status::Missing)?;
            let found = entry.findings.iter().map(|finding| &finding.text);
            let mut lines = found.chain(&entry.cause);
            lines.try_for_each(|line| survey::show_line(entry.name, word(entry.status), line))?;
            // The other parts would only meet the same crash or hang.
            if part.is_essential && entry.status == Status::Failed {
                break;
            }
        }
        console::result(survey::WHAT_NEEDS_WHAT)?;
        let mut essential =
            parts.iter().zip(&self.report.machine).filter(|(part, _)| part.is_essential);
        essential.try_for_each(|(_, Entry { name, status, cause, .. })| match (status, cause) {
            (_, None) => Ok(()),
            (Status::Missing, Some(cause)) => Err(Failure::input(cause)),
            (_, Some(cause)) => Err(Failure::run(format!("no check can run, as {name} {cause}"))),
        })
    }

    fn check(&mut self, checks: &[Check]) -> Result<()> {
        let scratch = tempfile::tempdir().map_err(|cause| {
            Failure::input(format!("cannot make a scratch folder ({cause}); set TMPDIR"))
        })?;
        console::result("")?;
        for (at, check) in checks.iter().enumerate() {
            let needed = self.report.machine.iter().find(|part| Some(part.name) == check.needs);
            if let Some(cause) = needed.and_then(|part| part.cause.clone()) {
                let entry = &mut self.report.checks[at];
                (entry.status, entry.cause) = (Status::Skipped, Some(cause));
                self.budget.spend(Duration::ZERO);
            } else {
                let task = Task::Check { name: check.name.into(), folder: scratch.path().into() };
                self.perform(&task, |report| &mut report.checks[at], Status::Failed)?;
                let entry = &mut self.report.checks[at];
                if entry.status == Status::Failed {
                    let ends = jobs::log_ends(scratch.path(), check.name);
                    ends.into_iter().for_each(|line| entry.take(ChildOutput::Output(line)));
                }
            }
            show(&self.report.checks[at])?;
        }
        self.conclude()
    }

    /// Runs `task`, and fills in its entry. That gets the status `refused` if the task returns an error.
    fn perform(
        &mut self,
        task: &Task,
        entry_in: impl Fn(&mut Report) -> &mut Entry,
        refused: Status,
    ) -> Result<&Entry> {
        let (start, deadline) = (Instant::now(), self.budget.next_deadline());
        let entry = entry_in(&mut self.report);
        (entry.status, entry.deadline_seconds) = (Status::Unfinished, deadline.as_secs_f64());
        // The file is written before each task, so that it is whole however this process ends. If
        // that fails, the checks go on, and the last write says so.
        let _ = self.out.map(|out| self.report.write(out));
        let entry = entry_in(&mut self.report);
        let is_cancelled = || self.shutdown.signal().is_some();
        let ended = subprocess::run(task, deadline, is_cancelled, |line| entry.take(line));
        // Any more time than this was spent suspended.
        let time = start.elapsed().min(deadline + subprocess::KILL_GRACE);
        self.budget.spend(time);
        entry.seconds = time.as_secs_f64();
        if let Some(signal) = self.shutdown.signal() {
            return Err(signal.stopped(format_args!(" during {}", entry.name)));
        }
        (entry.status, entry.cause) = match ended {
            Ok(Ok(())) => (Status::Ok, None),
            Ok(Err(cause)) => (refused, Some(cause.message)),
            Err(cause) => (Status::Failed, Some(cause.message)),
        };
        Ok(entry)
    }

    fn conclude(&self) -> Result<()> {
        let Report { machine, checks, .. } = &self.report;
        let [passed, skipped] = [Status::Ok, Status::Skipped]
            .map(|status| checks.iter().filter(|check| check.status == status).count());
        let failed = machine.iter().chain(checks).filter(|entry| entry.status == Status::Failed);
        let failed = Vec::from_iter(failed.map(|entry| entry.name));
        console::result("")?;
        console::result(format_args!(
            "{passed} passed, {} failed, {skipped} skipped",
            failed.len()
        ))?;
        match failed.is_empty() {
            true => Ok(()),
            false => Err(Failure::run(format!("these failed: {}", failed.join(", ")))),
        }
    }
}

fn word(status: Status) -> &'static str {
    match status {
        Status::Ok => "ok",
        Status::Missing => "missing",
        Status::Skipped => "skipped",
        Status::Failed | Status::NotRun | Status::Unfinished => "FAILED",
    }
}

fn show(Entry { name, status, cause, seconds, findings, output, .. }: &Entry) -> Result<()> {
    console::result(format_args!("{:<8}{name} ({seconds:.1} s)", word(*status)))?;
    let output_lines = if *status == Status::Failed { SHOWN_OUTPUT_LINES } else { 0 };
    let output = output.iter().skip(output.len().saturating_sub(output_lines));
    let mut lines = findings.iter().map(|finding| &finding.text).chain(output).chain(cause);
    lines.try_for_each(|line| console::result(format_args!("{:10}{line}", "")))
}
