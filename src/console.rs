//! What people see: results on stdout; notes, progress and errors on stderr. Each message is one
//! line with its control characters escaped, so no name from outside can act or forge a line.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use sparsemill_core::settings::Settings;
use sparsemill_core::text::{escape_controls, escape_json_controls};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::Observer;
use sparsemill_scheduler::{EpochSummary, Event};

use crate::figures::Figures;
use crate::logging::{self, SHOWN};

/// Between lines of progress where there is no terminal for a bar.
const PROGRESS_LINE_INTERVAL: Duration = Duration::from_secs(10);
const PROGRESS_EVENT_INTERVAL: Duration = Duration::from_millis(100);

static SENDS_EVENTS: AtomicBool = AtomicBool::new(false);

/// From now on each message, and the progress, is a record for the Python package to show: a line of
/// JSON on stdout, after a record separator.
pub fn send_events() {
    SENDS_EVENTS.store(true, Relaxed);
}

pub fn sends_events() -> bool {
    SENDS_EVENTS.load(Relaxed)
}

fn send_event(level: &str, message: &str, share: Option<f64>) {
    let event = serde_json::json!({ "level": level, "message": message, "share": share });
    // If Python is gone, this process is about to notice and stop.
    let _ = print(&format!("\x1e{event}\n"));
}

/// Exits on bad usage, and after `--help`.
pub fn parse_arguments<T: clap::Parser>(words: Vec<OsString>) -> T {
    T::try_parse_from(&words).unwrap_or_else(|error| {
        // clap quotes arguments as they are, so the error that is shown is that of escaped ones.
        let escaped =
            Vec::from_iter(words.iter().map(|word| escape_controls(&word.to_string_lossy())));
        let shown = T::try_parse_from(escaped).err();
        shown.unwrap_or_else(|| clap::Error::new(error.kind())).exit()
    })
}

pub fn result(line: impl Display) -> Result<()> {
    let line = escape_controls(&line.to_string());
    tracing::info!(target: SHOWN, "{line}");
    if sends_events() {
        send_event("RESULT", &line, None);
        return Ok(());
    }
    print(&(line + "\n")).map(drop)
}

/// For text whose line breaks are all the program's own.
pub fn result_lines(text: impl Display) -> Result<()> {
    text.to_string().split('\n').try_for_each(result)
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    result(escape_json_controls(&serde_json::to_string(value).map_err(Failure::run)?))
}

/// Writes `text` to stdout as it is. Returns whether anyone is still reading.
pub fn print(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe || is_hangup(&cause) => Ok(false),
        Err(cause) => Err(Failure::run(format!("cannot write to stdout: {cause}"))),
    }
}

/// Whether a write has failed because the terminal is closed. The job must live on to save.
fn is_hangup(cause: &io::Error) -> bool {
    Errno::from_io_error(cause) == Some(Errno::IO)
        && fstat(io::stdout())
            .is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_char_device())
}

pub fn note(line: impl Display) {
    show(&Notice::info(line));
}

pub fn warn(line: impl Display) {
    show(&Notice::warning(line));
}

pub fn show(notice: &Notice) {
    let line = escape_controls(&notice.to_string());
    if let Notice::Warning(_) = notice {
        tracing::warn!(target: SHOWN, "{line}");
        to_stderr("WARN", "", &line);
    } else {
        tracing::info!(target: SHOWN, "{line}");
        to_stderr("INFO", "", &line);
    }
}

pub fn error(failure: &Failure) {
    let text = escape_controls(&failure.message);
    tracing::error!(target: SHOWN, "{text}");
    to_stderr("ERROR", "error: ", &text);
}

fn to_stderr(level: &str, prefix: &str, text: &str) {
    if sends_events() {
        return send_event(level, text, None);
    }
    // A bar may be on the line. And if stderr is closed, there is nowhere to say so.
    let erase = if io::stderr().is_terminal() { "\r\x1b[K" } else { "" };
    let _ = match logging::is_json() {
        true => writeln!(io::stderr(), "{erase}{}", logging::json_line(level, text)),
        false => writeln!(io::stderr(), "{erase}{prefix}{text}"),
    };
}

/// A bar on a terminal, and an occasional line elsewhere.
struct Meter {
    bar: ProgressBar,
    last_line: std::cell::Cell<Instant>,
}

impl Meter {
    fn new(template: &str) -> Self {
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            bar: ProgressBar::new(1).with_style(style.progress_chars("=> ")),
            last_line: Instant::now().into(),
        }
    }

    fn show(&self, done: u64, total: u64, line: impl FnOnce() -> String) {
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        let silence = self.last_line.get().elapsed();
        if sends_events() && silence >= PROGRESS_EVENT_INTERVAL {
            self.last_line.set(Instant::now());
            send_event("PROGRESS", &line(), Some(done as f64 / total.max(1) as f64));
        } else if self.bar.is_hidden() && silence >= PROGRESS_LINE_INTERVAL {
            self.last_line.set(Instant::now());
            note(line());
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Shows the loading of data.
#[derive(Default)]
pub struct LoadingView {
    download: OnceCell<Meter>,
}

impl Observer for LoadingView {
    fn note(&self, text: &str) {
        note(text);
    }

    fn downloading(&self, done_bytes: u64, total_bytes: Option<u64>) {
        let meter = self
            .download
            .get_or_init(|| Meter::new("[{bar:40}] {bytes} of {total_bytes}, {eta} left"));
        let line = || format!("Downloaded {}", HumanBytes(done_bytes));
        meter.show(done_bytes, total_bytes.unwrap_or(done_bytes), line);
    }
}

/// Shows a job's events.
pub struct JobView {
    /// What each of its lines begins with.
    name: &'static str,
    /// `None` for a job that never ends.
    epochs: Option<u32>,
    figures: Figures,
    meter: Option<Meter>,
}

impl JobView {
    pub fn new(name: &'static str, settings: &Settings) -> Self {
        let epochs = (!settings.data.follow).then_some(settings.train.epochs);
        Self { name, epochs, figures: Figures::of(settings), meter: None }
    }

    pub fn show(&mut self, event: &Event) -> Result<()> {
        match event {
            Event::Assembled(_) | Event::Lost(_) | Event::Idle => {}
            Event::Note(notice) => show(notice),
            &Event::Progress { epoch, samples, of } => {
                let label = self.label(epoch, 0);
                let template = format!("{label} [{{bar:40}}] {{percent}}%, {{eta}} left");
                let line = || format!("{label}: {}% done", samples * 100 / of.max(1));
                self.meter.get_or_insert_with(|| Meter::new(&template)).show(samples, of, line);
            }
            Event::Epoch(summary) => {
                self.meter = None;
                result(self.describe(summary))?;
            }
        }
        Ok(())
    }

    fn label(&self, epoch: u32, width: usize) -> String {
        let of = self.epochs.map(|epochs| format!("/{epochs}")).unwrap_or_default();
        format!("{} {epoch:>width$}{of}", self.name)
    }

    fn describe(&self, summary: &EpochSummary) -> String {
        format!(
            "{}  loss {:.4}  {}{}{}",
            self.label(summary.epoch, self.epochs.map_or(0, |epochs| epochs.to_string().len())),
            summary.loss(),
            self.figures.of_epoch(&summary.metrics),
            speed(summary.samples_per_second()),
            summary.file.as_ref().map(|file| format!("  {file}")).unwrap_or_default()
        )
    }
}

/// A graph model's samples are so costly that two decimals would show none.
pub fn speed(samples_per_second: f64) -> String {
    let decimals = if samples_per_second < 1e4 { 4 } else { 2 };
    format!("{:.decimals$} M samples/s", samples_per_second / 1e6)
}
