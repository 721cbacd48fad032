//! Each process's file under `logs/`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::text::{escape_controls, escape_json_controls};
use sparsemill_core::{Failure, Result};
use tracing::Level;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::{MakeWriter, layer};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

/// The target of lines that the console has shown already.
pub const SHOWN: &str = "sparsemill::shown";

/// Within the run folder.
pub const FOLDER: &str = "logs";
const FORMAT_VARIABLE: &str = "SPARSEMILL_LOG_FORMAT";

pub fn is_json() -> bool {
    crate::variable(FORMAT_VARIABLE).is_some_and(|format| format == "json")
}

pub fn check_format() -> Result<()> {
    match crate::variable(FORMAT_VARIABLE).filter(|format| format != "text" && !is_json()) {
        Some(other) => Err(Failure::input(format!(
            "{FORMAT_VARIABLE} is {other}, but it must be text or json"
        ))),
        None => Ok(()),
    }
}

/// A log record for the console, which also prints before a log has been started.
pub fn json_line(level: &str, message: &str) -> serde_json::Value {
    let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    serde_json::json!({ "timestamp": timestamp, "level": level, "message": message })
}

pub fn path(run: &Path, process: &str) -> PathBuf {
    run.join(FOLDER).join(format!("{process}.log"))
}

/// For a process that has no rank yet. Hosts that share the folder may have the same process ids.
pub fn provisional_path(run: &Path, kind: impl std::fmt::Display) -> PathBuf {
    let host = rustix::system::uname();
    path(run, &format!("{kind}-{}-pid{}", host.nodename().to_string_lossy(), std::process::id()))
}

pub fn path_of(run: &Path, node: NodeId) -> PathBuf {
    path(run, &node.label())
}

/// Whether this is the name of a file that a server, a worker or their `train` writes.
pub fn is_name_of_member(name: &str) -> bool {
    let Some((stem, "log" | "yaml")) = name.rsplit_once('.') else { return false };
    let stem = stem.split_once(".earlier-").map_or(stem, |(stem, _)| stem);
    let Some((start, number)) = stem.rsplit_once('-') else { return false };
    match number.strip_prefix("pid") {
        Some(pid) => pid.parse::<u32>().is_ok(),
        None => number.parse::<u32>().is_ok() && Role::try_from(start.to_owned()).is_ok(),
    }
}

/// Renames the log of an earlier attempt in this folder, if there is one.
pub fn set_aside(path: &Path) -> Result<()> {
    let mut names = (1..).map(|count| path.with_extension(format!("earlier-{count}.log")));
    match fs::rename(path, names.find(|name| !name.exists()).unwrap_or_default()) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Failure::writing(path, cause)),
        _ => Ok(()),
    }
}

pub fn open(path: &Path) -> Result<File> {
    let opened = path.parent().map_or(Ok(()), fs::create_dir_all);
    let opened = opened.and_then(|()| File::options().create(true).append(true).open(path));
    opened.map_err(|cause| {
        Failure::input(format!("cannot write {}: {cause}; choose another --out", path.display()))
    })
}

/// Sends this process's log to `file`, if any, and to stderr if asked.
pub fn start(file: Option<File>, to_stderr: bool) {
    let not_shown = filter_fn(move |line| to_stderr && line.target() != SHOWN);
    let to_stderr = lines_to(|| OneLine(io::stderr())).with_filter(not_shown).boxed();
    let to_file = file.map(Arc::new).map(|file| lines_to(move || OneLine(Arc::clone(&file))));
    tracing_subscriber::registry()
        .with(Vec::from_iter(to_file.into_iter().chain([to_stderr])))
        .with(Targets::new().with_target("sparsemill", Level::INFO))
        .init();
}

/// Escapes the control characters in a record, which the logger hands over in one call.
struct OneLine<W>(W);

impl<W: Write> Write for OneLine<W> {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(record.strip_suffix(b"\n").unwrap_or(record));
        let line = if is_json() { escape_json_controls(&text) } else { escape_controls(&text) };
        self.0.write_all((line + "\n").as_bytes()).map(|()| record.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn lines_to(
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> Box<dyn Layer<Registry> + Send + Sync> {
    let text = layer().with_target(false).log_internal_errors(false).with_writer(writer);
    if is_json() { text.json().flatten_event(true).boxed() } else { text.boxed() }
}
