//! How this program starts itself again, whether it is a binary or part of the Python package.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

/// The interpreter and its arguments.
static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();
/// The path is read once, since the system forgets it when an upgrade replaces the file.
static OWN_PATH: LazyLock<io::Result<PathBuf>> = LazyLock::new(std::env::current_exe);

pub fn set_launcher(words: Vec<OsString>) {
    let _ = LAUNCHER.set(words);
}

/// What comes before the subcommand. It holds on any host that has the program at the same path.
pub fn words() -> Result<Vec<OsString>, &'static io::Error> {
    LAUNCHER.get().cloned().map_or_else(|| Ok(vec![OWN_PATH.as_ref()?.into()]), Ok)
}

/// On this machine. A binary is the same one even if its file has been replaced since it started.
pub fn command() -> Command {
    let launcher = LAUNCHER.get().and_then(|words| words.split_first());
    let mut command = Command::new(
        launcher.map_or("/proc/self/exe".as_ref(), |(program, _)| program.as_os_str()),
    );
    match launcher {
        Some((_, arguments)) => command.args(arguments),
        None => command.arg0("sparsemill"),
    };
    command
}
