//! Starting the `planted` program, and reading what it says.

use std::env;
use std::process::{Command, Output};

use sparsemill_stand_in::{folders, nccl_folder};

const PREFIX: &str = "stand-in driver: ";
pub const FAILED_CALL: Option<i32> = Some(1);

pub fn planted(case: &str, variant: &str, knobs: &[(&str, &str)]) -> Command {
    let libraries = folders().into_iter().chain([nccl_folder()]);
    let mut command = Command::new(concat!(env!("OUT_DIR"), "/planted"));
    command
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/planted/kernels.cu"), case, variant])
        .env("LD_LIBRARY_PATH", env::join_paths(libraries).expect("plain paths"))
        .env_remove("CUDA_VISIBLE_DEVICES")
        .envs(knobs.iter().copied());
    command
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end().to_owned()
}

/// Returns the one line that reports a fault. It must have each part of `words` between stars.
pub fn reported(output: &Output, words: &str) -> String {
    let errors = text(&output.stderr);
    let lines: Vec<_> = errors.lines().filter(|line| line.starts_with(PREFIX)).collect();
    assert_eq!(lines.len(), 1, "expected one line with '{words}': {output:?}");
    assert!(words.split('*').all(|part| lines[0].contains(part)), "no '{words}' in: {}", lines[0]);
    lines[0].to_owned()
}
