//! What this machine has, and how much of it this process may use.

use std::fs;
use std::path::Path;

use bytesize::ByteSize;

use crate::{Failure, Result};

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The most memory that this process can have, under every limit. `None` where unknown.
pub fn memory_bytes() -> Option<u64> {
    let limits = read("/proc/self/limits");
    let soft_limit = |name| first_number(limits.lines().find_map(|line| line.strip_prefix(name))?);
    let own = ["Max address space", "Max data size"].map(soft_limit);
    own.into_iter().chain([shared_memory_bytes()]).flatten().min()
}

/// The most that this process and its children can have together: the installed memory, or a
/// control group's limit if that is less.
pub fn shared_memory_bytes() -> Option<u64> {
    let kibibytes = first_number(read("/proc/meminfo").strip_prefix("MemTotal:")?)?;
    let groups = read("/proc/self/cgroup");
    // Versions 2 and 1 of control groups, each with its mark in that list, its mount and its file.
    let versions = [("0::", "", "memory.max"), (":memory:", "/memory", "memory.limit_in_bytes")];
    let limits = versions.into_iter().flat_map(|(mark, mount, file)| {
        let own = groups.lines().find_map(|line| Some(line.split_once(mark)?.1)).unwrap_or("/");
        Path::new(own).ancestors().filter_map(move |group| {
            first_number(&read(&format!("/sys/fs/cgroup{mount}{}/{file}", group.display())))
        })
    });
    limits.chain([kibibytes * 1024]).min()
}

/// Refuses `what` if it needs more memory than one process can have. `fix` says how to need less.
pub fn check_fits(what: &str, bytes: u64, fix: &str) -> Result<()> {
    match memory_bytes().filter(|&limit| bytes > limit) {
        Some(limit) => Err(Failure::input(format!(
            "{what} does not fit in memory: it needs about {}, and a process here may have {}; {fix}",
            ByteSize(bytes),
            ByteSize(limit)
        ))),
        None => Ok(()),
    }
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn first_number(text: &str) -> Option<u64> {
    text.split_whitespace().next()?.parse().ok()
}
