//! Runs a task in a process of its own, under a deadline. The child gets the task as a line of JSON,
//! and answers in lines of JSON among whatever else it and the libraries print.

use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, getpid, kill_process_group};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sparsemill_core::{Failure, Result};

use super::Task;
use crate::console;
use crate::supervisor::mpirun;

/// How long a child that was killed is waited for. One that is stuck in the driver may never end.
pub const KILL_GRACE: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(100);
/// A longer gap between two polls means that this process was suspended, which does not count.
const LONGEST_GAP: Duration = Duration::from_secs(2);
const QUEUED_LINES: usize = 64;

/// Something that a task has learned, in words and in figures.
#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub text: String,
    /// An object.
    #[serde(flatten)]
    pub figures: Value,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Found(Finding),
    Ended(Result<()>),
}

pub enum ChildOutput {
    Found(Finding),
    /// From stdout or stderr.
    Output(String),
}

/// Returns the task's own result, or fails if the process crashed, outlasted `deadline` or was
/// cancelled. Either way, the process and all that it has started are ended.
pub fn run(
    task: &Task,
    deadline: Duration,
    is_cancelled: impl Fn() -> bool,
    mut take: impl FnMut(ChildOutput),
) -> Result<Result<()>> {
    let (mut child, lines) =
        start(task).map_err(|cause| Failure::run(format!("could not be started ({cause})")))?;
    let (mut left, mut last, mut result) = (deadline, Instant::now(), None);
    while !left.is_zero() && !is_cancelled() {
        match lines.recv_timeout(POLL.min(left)) {
            Ok(line) => match serde_json::from_str(&line) {
                Ok(Message::Found(finding)) => take(ChildOutput::Found(finding)),
                Ok(Message::Ended(ended)) => result = Some(ended),
                Err(_) if line.trim().is_empty() => {}
                Err(_) => take(ChildOutput::Output(line)),
            },
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        let gap = std::mem::replace(&mut last, Instant::now()).elapsed();
        left = left.saturating_sub(gap.min(LONGEST_GAP));
    }
    // The next user of the GPU should find it free, so a child that is exiting gets its time.
    let status = kill(&mut child, left.saturating_add(KILL_GRACE));
    result.ok_or_else(|| match status.filter(|_| !left.is_zero()) {
        Some(status) => Failure::run(format!("crashed ({status})")),
        None => Failure::run(format!("did not finish in {:.1} s", deadline.as_secs_f64())),
    })
}

fn start(task: &Task) -> io::Result<(Child, Receiver<String>)> {
    let mut command = crate::program::command();
    if let Task::NcclRank { .. } = task {
        // As in a job on one machine, NCCL stays on loopback. Its log shows where a hang began.
        mpirun::prefer(&mut command, &[("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_DEBUG", "INFO")]);
    }
    let (task, (sender, lines)) = (serde_json::to_string(task)?, mpsc::sync_channel(QUEUED_LINES));
    // In a group of its own, it does not get the terminal's Ctrl-C, and can be killed with its children.
    let (child, output) = spawn_with_output(
        command.args(["doctor", "--task"]).stdin(Stdio::piped()).process_group(0),
    )?;
    thread::Builder::new()
        .spawn(move || lines_of(output).try_for_each(|line| sender.send(line)))?;
    child.stdin.iter().try_for_each(|mut stdin| writeln!(stdin, "{task}"))?;
    Ok((child, lines))
}

/// Sends stdout and stderr into one pipe, which ends when the child does.
pub fn spawn_with_output(command: &mut Command) -> io::Result<(Child, PipeReader)> {
    let (output, writer) = io::pipe()?;
    let child = command.stdout(writer.try_clone()?).stderr(writer).spawn();
    // The command holds the pipe open for as long as it names it.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    Ok((child?, output))
}

pub fn lines_of(output: PipeReader) -> impl Iterator<Item = String> {
    let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
    lines.map(|line| String::from_utf8_lossy(&line).into())
}

fn kill(child: &mut Child, timeout: Duration) -> Option<ExitStatus> {
    // This fails only if all of the group are gone already.
    let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
    let start = Instant::now();
    loop {
        match child.try_wait().ok()? {
            None if start.elapsed() < timeout => thread::sleep(Duration::from_millis(2)),
            status => return status,
        }
    }
}

/// The child's side of [`run`].
pub fn serve(perform: fn(Task) -> Result<()>) -> Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line).map_err(Failure::input)?;
    let task = serde_json::from_str(&line).map_err(Failure::input)?;
    // The system closes stdin however the parent ends.
    let follow_parent = || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        kill_process_group(getpid(), Signal::KILL)
    };
    thread::Builder::new().spawn(follow_parent).map_err(Failure::run)?;
    send(&Message::Ended(perform(task)))?;
    // Without exit handlers, in which a driver that is in trouble may hang.
    signal_hook::low_level::exit(0)
}

/// Hands a finding to the parent at once, so that it is kept if the task then crashes or hangs.
pub fn send_finding(text: String, figures: Value) -> Result<()> {
    send(&Message::Found(Finding { text, figures }))
}

/// Passes on a line that a child of this task has printed.
pub fn relay(line: &str) {
    // If the parent is gone, this process is about to be killed.
    let _ = console::print(&format!("{line}\n"));
}

fn send(message: &Message) -> Result<()> {
    // A library may have left a line unfinished.
    let line = format!("\n{}\n", serde_json::to_string(message).map_err(Failure::run)?);
    console::print(&line).map(drop)
}
