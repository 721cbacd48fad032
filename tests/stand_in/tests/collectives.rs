//! Runs the NCCL cases of the `planted` program, with a process for each rank.

mod common;

use std::fs;
use std::path::Path;
use std::process::{Child, Output, Stdio};

use common::{FAILED_CALL, planted, reported, text};
use serde_json::Value;

const IMPATIENT: [(&str, &str); 1] = [("STAND_IN_RANK_WAIT_MS", "2000")];

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).expect("a folder").flatten();
    entries.map(|entry| entry.file_name().display().to_string()).collect()
}

/// Returns each rank's output, and how many of NCCL's folders were left behind.
fn run(case: &str, variant: &str, ranks: usize, knobs: &[(&str, &str)]) -> (Vec<Output>, usize) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let start = |rank: usize| {
        planted(case, variant, knobs)
            .envs(["TMPDIR", "PLANTED_NOTES"].map(|name| (name, folder.path())))
            .envs(["STAND_IN_GPUS", "PLANTED_RANKS"].map(|name| (name, ranks.to_string())))
            .env("PLANTED_RANK", rank.to_string())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("the build script made the program")
    };
    let children: Vec<Child> = (0..ranks).map(start).collect();
    let outputs = children.into_iter().map(|child| child.wait_with_output().expect("an end"));
    let outputs = outputs.collect();
    let names = names_in(folder.path());
    (outputs, names.iter().filter(|name| name.starts_with("stand-in-nccl-")).count())
}

fn passes(case: &str, ranks: usize, knobs: &[(&str, &str)]) {
    let (outputs, folders_left) = run(case, "mended", ranks, knobs);
    let is_clean = |output: &Output| output.status.success() && output.stderr.is_empty();
    assert!(outputs.iter().all(is_clean), "{case}: {outputs:?}");
    assert_eq!(folders_left, 0, "{case}");
}

fn assert_faulted(output: &Output, words: &str) {
    assert_eq!(reported(output, words), text(&output.stdout), "the error's text");
    assert_eq!(output.status.code(), FAILED_CALL);
}

macro_rules! planted_bugs {
    ($($case:ident: $words:literal,)*) => {$(
        #[test]
        fn $case() {
            for output in run(stringify!($case), "buggy", 2, &[]).0 {
                assert_faulted(&output, $words);
            }
            passes(stringify!($case), 2, &[]);
        }
    )*};
}

planted_bugs! {
    different_rank_counts: "ranks disagree on how many*rank 0 says 2*rank 1 says 3",
    rank_taken_twice: "rank taken twice: 0",
    rank_out_of_range: "rank out of range*of 2",
    made_up_id: "bad unique id",
    join_without_context: "no context*ncclCommInitRank",

    different_order: "ranks disagree on the order of collectives*ncclAllGather*ncclAllReduce",
    different_counts: "ranks disagree on the count*7*8",
    different_types: "ranks disagree on the data type",
    different_operations: "ranks disagree on the operation",
    unsupported_type: "unsupported: data type 2",
    reduce_without_context: "no context*ncclAllReduce",
    destroyed_communicator: "invalid handle: the communicator",
    graph_outlives_communicator: "use after free: the communicator",

    reduce_in_place: "overlapping buffers",
    misaligned_part: "misaligned access*receive buffer",
    uninitialised_part: "uninitialised read*send buffer",
    gather_overrun: "out-of-bounds global access: 64 bytes*of 60*receive buffer*ncclAllGather",
    scatter_overrun: "out-of-bounds global access: 64 bytes*of 60*send buffer*ncclReduceScatter",
    send_without_stream_wait: "missing cross-stream wait*send buffer",
    receive_without_stream_wait: "missing cross-stream wait*receive buffer",
    communicator_on_two_streams: "missing cross-stream wait*one communicator",
}

#[test]
fn results_are_right_with_one_rank_and_with_three() {
    for case in ["different_counts", "gather_overrun", "scatter_overrun"] {
        passes(case, 1, &[]);
        passes(case, 3, &[]);
    }
}

#[test]
fn sums_go_in_rank_order() {
    passes("rank_order", 3, &[]);
}

#[test]
fn a_shared_gpu_is_refused_on_every_rank_and_still_works() {
    for ranks in [2, 3] {
        let (outputs, folders_left) = run("shared_gpu", "buggy", ranks, &[]);
        for output in outputs {
            reported(&output, "Duplicate GPU detected");
            assert!(output.status.success(), "{output:?}");
        }
        assert_eq!(folders_left, 0);
        passes("shared_gpu", ranks, &[]);
    }
}

#[test]
fn collectives_go_on_while_their_host_is_blocked() {
    passes("host_blocks_elsewhere", 2, &[]);
}

#[test]
fn a_missing_part_leaves_events_unready_until_an_abort() {
    passes("lonely_collective", 2, &[]);
}

#[test]
fn destroying_waits_for_a_missing_part_but_not_for_ever() {
    let (outputs, _) = run("lonely_collective", "buggy", 2, &IMPATIENT);
    assert_faulted(&outputs[0], "missing rank*join a collective*ncclCommDestroy");
}

#[test]
fn joining_waits_in_tmpdir_but_not_for_ever() {
    let (outputs, folders_left) = run("rank_never_joins", "buggy", 1, &IMPATIENT);
    assert_faulted(&outputs[0], "missing rank*join the communicator");
    assert_eq!(folders_left, 1);
}

#[test]
fn the_trace_counts_replayed_collectives() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let knobs = [("STAND_IN_TRACE", folder.path().to_str().expect("a plain path"))];
    passes("graph_outlives_communicator", 2, &knobs);
    let count = |name: &String| {
        let bytes = fs::read(folder.path().join(name)).expect("a readable trace");
        serde_json::from_slice::<Value>(&bytes).expect("JSON")["collectives"].clone()
    };
    assert_eq!(names_in(folder.path()).iter().map(count).collect::<Vec<_>>(), [5, 5]);
}

#[test]
fn the_library_has_a_version_and_only_its_versioned_name() {
    passes("nccl_version", 1, &[]);
    assert_eq!(names_in(&sparsemill_stand_in::nccl_folder()), ["libnccl.so.2"]);
}
