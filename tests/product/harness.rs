//! Runs the programs in a scratch folder, with a deadline on everything.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use safetensors::SafeTensors;
use serde_json::Value;
use sparsemill_core::random::Stream;
use tempfile::TempDir;

/// Only a hang takes this long.
pub const DEADLINE: Duration = Duration::from_secs(240);

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_sparsemill");
pub const CLUSTER: [&str; 2] = ["cluster.servers=2", "cluster.workers=2"];
pub const ENDLESS: &str = "train.epochs=1000000";

pub struct Sandbox {
    folder: TempDir,
    started: AtomicU32,
    variables: BTreeMap<&'static str, OsString>,
    /// Whether a job on a table gets the defaults for one's own table, and not a benchmark's.
    has_own_defaults: bool,
}

impl Sandbox {
    pub fn new() -> Self {
        let (folder, started) = (TempDir::new().unwrap(), AtomicU32::new(0));
        let mut sandbox =
            Self { folder, started, variables: BTreeMap::new(), has_own_defaults: false };
        sandbox.set_variable("SPARSEMILL_CACHE", sandbox.path("cache"));
        // No test may reach the real download site, or a real GPU.
        sandbox
            .set_variable("SPARSEMILL_MOVIELENS_URL", format!("http://127.0.0.1:{}", free_port()));
        sandbox.set_variable("SPARSEMILL_OGB_URL", format!("http://127.0.0.1:{}", free_port()));
        sandbox.set_variable("CUDA_VISIBLE_DEVICES", "");
        // Open MPI stays on this machine, and apart from the other tests' sessions.
        sandbox.set_variable("OMPI_MCA_pml", "ob1");
        sandbox.set_variable("OMPI_MCA_btl", "self,vader");
        sandbox.set_variable("OMPI_MCA_oob_tcp_if_include", "lo");
        sandbox.set_variable("OMPI_MCA_mpi_yield_when_idle", "1");
        sandbox.set_variable("TMPDIR", sandbox.path(""));
        sandbox
    }

    pub fn with_own_defaults() -> Self {
        Self { has_own_defaults: true, ..Self::new() }
    }

    /// With the stand-in driver, which leaves a file in `traces` for each process.
    pub fn with_gpu() -> Self {
        let mut sandbox = Self::new();
        fs::create_dir(sandbox.path("traces")).unwrap();
        sandbox.set_variable("STAND_IN_TRACE", sandbox.path("traces"));
        sandbox.set_variable(
            "LD_LIBRARY_PATH",
            std::env::join_paths(
                sparsemill_stand_in::folders()
                    .into_iter()
                    .chain([sparsemill_stand_in::nccl_folder()]),
            )
            .unwrap(),
        );
        sandbox.set_variable("CUDA_VISIBLE_DEVICES", "0,1");
        sandbox
    }

    pub fn set_variable(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.variables.insert(name, value.into());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// Writes `ratings.csv`, in which user `n` has `counts[n]` of `items` items.
    pub fn write_ratings(&self, counts: &[u32], items: u32) {
        let mut text = String::from("userId,movieId,rating,timestamp\n");
        for (user, &count) in counts.iter().enumerate() {
            let mut chosen: Vec<u32> = (0..items).collect();
            chosen.sort_by_key(|&item| Stream::new(user as u64, "ratings").bits(item.into()));
            for (time, item) in chosen[..count as usize].iter().enumerate() {
                writeln!(text, "{},{},4.0,{time}", user + 1, item * 3 + 1).unwrap();
            }
        }
        self.write("ratings.csv", text);
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.folder.path()).stdin(Stdio::null());
        // No test may reach a real bucket.
        let of_aws = std::env::vars_os()
            .map(|it| it.0)
            .filter(|it| it.to_string_lossy().starts_with("AWS_"));
        of_aws.for_each(|name| _ = command.env_remove(name));
        command.env_remove("SPARSEMILL_TOKEN").envs(&self.variables).env_remove("SPARSEMILL_SIMD");
        command
    }

    pub fn mpirun(&self, tasks: u32) -> Command {
        let mut command = self.command("mpirun");
        command.args([
            "--allow-run-as-root",
            "--oversubscribe",
            "--bind-to",
            "none",
            "-np",
            &tasks.to_string(),
        ]);
        command
    }

    /// Most tests are of NCF under its published protocol. So a job on a table gets the settings
    /// that ask for that, but for those that it mentions itself.
    fn ask_for_protocol(&self, command: &mut Command) {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
        let files = words.iter().filter(|word| word.ends_with(".yaml") || word.ends_with(".yml"));
        let files = files.map(|file| self.path(file)).filter(|path| path.is_file());
        let job = words.join(" ") + &String::from_iter(files.flat_map(fs::read_to_string));
        let is_command = |word: &String| {
            let name = word.rsplit_once("/sparsemill-").map_or(&**word, |(_, role)| role);
            ["train", "task", "scheduler", "server", "worker"].contains(&name)
        };
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| job.contains(phrase));
        if self.has_own_defaults
            || !words.iter().any(is_command)
            || !has(&[".csv"])
            || has(&["pooled"])
        {
            return;
        }
        let has_no_test =
            has(&["holdout=none", "holdout: none"]) && !has(&["validation=", "validation: last"]);
        let has_negatives =
            has(&["eval.negatives"]) || (has(&["eval:", "eval="]) && has(&["negatives:"]));
        let settings = [
            ("model.kind=neumf", has(&["kind", "init_from"])),
            ("data.holdout=last", has(&["holdout", "data.test", "test:"])),
            ("data.min_rating=none", has(&["min_rating", "init_from"])),
            ("eval.negatives=99", has_no_test || has_negatives),
        ];
        let wanted = settings.iter().filter(|(_, is_mentioned)| !is_mentioned);
        command.args(wanted.map(|(setting, _)| format!("--set={setting}")));
    }

    pub fn spawn(&self, command: &mut Command) -> Running {
        self.ask_for_protocol(command);
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let outputs = ["out", "err"].map(|stream| self.path(&format!(".{number}.{stream}")));
        let [stdout, stderr] = outputs.each_ref().map(|path| File::create(path).unwrap());
        Running { child: command.stdout(stdout).stderr(stderr).spawn().unwrap(), outputs }
    }

    /// Starts `sparsemill` with `args`, and `--set` before each of `settings`.
    pub fn start(&self, args: &[&str], settings: &[&str]) -> Running {
        self.start_as(&mut self.command(PROGRAM), args, settings)
    }

    /// The same through `command`, which may have variables of its own, or be a launcher.
    pub fn start_as(&self, command: &mut Command, args: &[&str], settings: &[&str]) -> Running {
        self.spawn(command.args(args).args(settings.iter().flat_map(|setting| ["--set", setting])))
    }

    pub fn run(&self, args: &[&str], settings: &[&str]) -> Outcome {
        self.start(args, settings).finish()
    }

    /// Trains into the folder `run`, and returns its metrics.
    #[track_caller]
    pub fn train(&self, run: &str, data: &str, settings: &[&str]) -> Vec<Value> {
        self.run(&["train", "--data", data, "--out", run], settings).succeeded();
        self.metrics(run)
    }

    pub fn metrics(&self, run: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Waits until the cluster in `run` has finished an epoch, and lists its processes.
    pub fn training_cluster(&self, run: &str) -> BTreeMap<String, u32> {
        wait_for("the first epoch", || self.metrics(run).pop());
        self.processes(run)
    }

    pub fn processes(&self, run: &str) -> BTreeMap<String, u32> {
        let entry = |process: &Value| {
            (
                format!("{} {}", process["role"].as_str().unwrap(), process["rank"]),
                number(&process["pid"]) as u32,
            )
        };
        self.json(&format!("{run}/cluster.json")).as_array().unwrap().iter().map(entry).collect()
    }

    /// What each process that used a GPU asked of the driver since the last call.
    pub fn take_gpu_traces(&self) -> Vec<Value> {
        let files = fs::read_dir(self.path("traces")).unwrap().map(|entry| entry.unwrap().path());
        let take = |file| {
            let trace: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
            fs::remove_file(&file).map(|()| trace).unwrap()
        };
        files.map(take).filter(|trace| trace["device"] != -1).collect()
    }

    /// The losses are within `tolerance`, and the weights within ten times that.
    #[track_caller]
    pub fn assert_runs_agree(&self, runs: [&str; 2], tolerance: f64) {
        let [first, second] = runs.map(|run| self.metrics(run));
        assert!(first.len() == second.len() && !first.is_empty());
        for (first, second) in first.iter().zip(&second) {
            let gap = |field| (number(&first[field]) - number(&second[field])).abs();
            let ranks_alike = first.get("hr").is_none()
                || (gap("ndcg") <= 20.0 * tolerance && gap("popularity_ndcg") == 0.0);
            assert!(
                gap("loss") <= tolerance && gap("samples") == 0.0 && ranks_alike,
                "{runs:?}: {first} {second}"
            );
        }
        let [first, second] = runs.map(|run| self.tensors(run));
        for (name, (_, first)) in &first {
            let is_close = |(a, b): (&f32, &f32)| f64::from((a - b).abs()) <= 10.0 * tolerance;
            let second = &second[name].1;
            assert!(
                first.len() == second.len() && first.iter().zip(second).all(is_close),
                "{runs:?}: {name}"
            );
        }
    }

    pub fn weights_file(&self, run: &str) -> Vec<u8> {
        fs::read(self.path(run).join("model/model.safetensors")).unwrap()
    }

    /// Each tensor's dimensions and values.
    pub fn tensors(&self, run: &str) -> BTreeMap<String, (Vec<usize>, Vec<f32>)> {
        let bytes = self.weights_file(run);
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        tensors
            .map(|(name, view)| {
                (name, (view.shape().into(), values(view.data(), f32::from_le_bytes)))
            })
            .collect()
    }
}

pub fn values<T, const N: usize>(bytes: &[u8], read: fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(read).collect()
}

/// A process that is killed if the test ends first.
pub struct Running {
    child: Child,
    outputs: [PathBuf; 2],
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.outputs[0]).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.outputs[1]).unwrap()
    }

    pub fn finish(self) -> Outcome {
        self.finish_within(DEADLINE)
    }

    pub fn finish_within(mut self, deadline: Duration) -> Outcome {
        let status = wait_within(deadline, "a process to exit", || self.child.try_wait().unwrap());
        Outcome { status: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeded().stdout).unwrap()
    }

    /// Exactly one error was printed, and it has each of `phrases`.
    #[track_caller]
    pub fn failed(&self, status: i32, phrases: &[&str]) {
        let errors: Vec<&str> = self.stderr.split("error: ").skip(1).collect();
        let lines = self.stderr.lines().filter(|line| line.starts_with("error: ")).count();
        assert_eq!((self.status, lines), (Some(status), 1), "{self:#?}");
        assert!(!self.stderr.contains("panicked"), "{self:#?}");
        assert!(
            phrases.iter().all(|phrase| errors.concat().contains(phrase)),
            "{phrases:?} in {self:#?}"
        );
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, poll: impl FnMut() -> Option<T>) -> T {
    wait_within(DEADLINE, what, poll)
}

#[track_caller]
fn wait_within<T>(deadline: Duration, what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Below the ports that the system hands out, and never the same twice, so that it stays free.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || {
        (10_000 + (std::process::id() % 20 * 1000 + TRIED.fetch_add(1, Ordering::Relaxed)) % 20_000)
            as u16
    };
    std::iter::repeat_with(next)
        .take(1000)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// An orphan that has exited but has not been collected does not count.
pub fn is_alive(pid: u32) -> bool {
    let is_zombie =
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z "));
    test_kill_process(Pid::from_raw(pid as i32).unwrap()).is_ok() && !is_zombie
}

/// The process itself comes first.
pub fn descendants(pid: u32) -> Vec<u32> {
    let parent = |other: u32| {
        let stat = fs::read_to_string(format!("/proc/{other}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok()
    };
    let all = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .flat_map(|entry| entry.file_name().to_str()?.parse().ok());
    [pid]
        .into_iter()
        .chain(all.filter(|&other| parent(other) == Some(pid)).flat_map(descendants))
        .collect()
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

pub fn project_file(name: &str) -> String {
    format!("{}/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Runs one of the project's scripts with the Python that has the test requirements.
pub fn python(sandbox: &Sandbox, script: &str, args: &[&str]) -> Outcome {
    let mut command = sandbox.command(std::env::var_os("SPARSEMILL_TEST_PYTHON").unwrap());
    // On busy cores, NumPy's and PyTorch's threads spend minutes waiting for each other.
    command.env("OMP_NUM_THREADS", "1");
    sandbox.spawn(command.arg(project_file(script)).args(args)).finish()
}
