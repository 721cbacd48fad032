//! The command line, process supervision, progress and the run folder. This library exists to be
//! shared by the four binaries; it is not an API.
#![doc(hidden)]

mod addresses;
mod cli;
mod commands;
mod console;
mod families;
mod figures;
mod logging;
mod memory;
mod plan;
mod profile;
mod relay;
mod report;
mod run_folder;
mod shutdown;
mod supervisor;
mod supervisor_link;
mod token;

use sparsemill_core::node::Role;

use crate::cli::{Cli, Command};
use crate::commands::daemons;

/// Runs the command line, as if it began with `subcommand` if there is one.
pub fn main(subcommand: Option<&str>) -> ! {
    let command = Cli::read(subcommand);
    let is_supervised = command.is_supervised();
    shutdown::run(is_supervised, move |shutdown| {
        match logging::check_format().map(|()| command)? {
            Command::Train(args) => commands::train::run(&args, shutdown),
            Command::Tune(args) => commands::tune::run(&args, shutdown),
            Command::Compare(args) => commands::compare::run(&args),
            Command::Eval(args) => commands::eval::run(&args, shutdown),
            Command::Recommend(args) => commands::recommend::run(&args, shutdown),
            Command::Similar(args) => commands::similar::run(&args, shutdown),
            Command::Predict(args) => commands::predict::run(&args, shutdown),
            Command::Status(args) => commands::status::run(&args),
            Command::Completions { shell } => console::print(&Cli::completions(shell)).map(drop),
            Command::Data(command) => commands::data::run(&command, shutdown),
            Command::Doctor(args) => commands::doctor::run(&args, shutdown),
            Command::Serve(args) => commands::serve::run(&args, shutdown),
            Command::Scheduler(args) => daemons::run_as(Role::Scheduler, &args, shutdown),
            Command::Server(args) => daemons::run_as(Role::Server, &args, shutdown),
            Command::Worker(args) => daemons::run_as(Role::Worker, &args, shutdown),
            Command::Task(args) => daemons::run_task(&args, shutdown),
        }
    })
}

/// An environment variable, unless it is unset or empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
