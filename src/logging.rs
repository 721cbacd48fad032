//! Each process's file under `logs/`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sparsemill_core::Failure;
use sparsemill_core::job::{Role, Seat};
use tracing::Level;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::layer;
use tracing_subscriber::prelude::*;

/// The target of lines that the console has shown already.
pub const SHOWN: &str = "sparsemill::shown";

pub fn path(run: &Path, process: &str) -> PathBuf {
    run.join("logs").join(format!("{process}.log"))
}

pub fn path_of(run: &Path, seat: Seat) -> PathBuf {
    match seat.role {
        Role::Scheduler => path(run, "scheduler"),
        role => path(run, &format!("{role}-{}", seat.rank)),
    }
}

pub fn open(path: &Path) -> Result<File, Failure> {
    let opened = path.parent().map_or(Ok(()), fs::create_dir_all);
    let opened = opened.and_then(|()| File::options().create(true).append(true).open(path));
    opened.map_err(|cause| {
        Failure::input(format!("cannot write {}: {cause}; choose another --out", path.display()))
    })
}

/// Sends this process's log to `file`, if any, and to stderr.
pub fn start(file: Option<File>) {
    let not_shown = filter_fn(|line| line.target() != SHOWN);
    let to_stderr = layer().with_target(false).with_writer(io::stderr).log_internal_errors(false);
    let to_file = file.map(|file| {
        layer().with_target(false).with_writer(Arc::new(file)).log_internal_errors(false)
    });
    tracing_subscriber::registry()
        .with(Targets::new().with_target("sparsemill", Level::INFO))
        .with(to_stderr.with_filter(not_shown))
        .with(to_file)
        .init();
}
