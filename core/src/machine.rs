//! What this machine has.

use std::fs;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The installed memory, or the control group's limit if that is less. `None` where unknown.
pub fn memory_bytes() -> Option<u64> {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let meminfo = read("/proc/meminfo");
    let kibibytes: u64 =
        meminfo.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    let groups = read("/proc/self/cgroup");
    let own_group = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let limit_files = std::path::Path::new(own_group)
        .ancestors()
        .map(|group| format!("/sys/fs/cgroup{}/memory.max", group.display()))
        .chain(["/sys/fs/cgroup/memory/memory.limit_in_bytes".into()]);
    limit_files.filter_map(|file| read(&file).trim().parse().ok()).chain([kibibytes * 1024]).min()
}
