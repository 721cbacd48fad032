//! Commands and flags.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use sparsemill_core::settings::{HetuFlags, RawSettings, check_address, shapes_the_data};
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::graphs::MAX_PARTS;

use crate::families;
use crate::run_folder::{self, CONFIG_FILE};

/// Trains recommenders, click models and graph models, in one process or on a parameter-server cluster.
#[derive(Parser)]
#[command(name = "sparsemill", bin_name = "sparsemill", version, propagate_version = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

impl Cli {
    /// Exits on bad usage, and after `--help`.
    pub fn read(subcommand: Option<&str>, mut words: Vec<OsString>) -> Command {
        // A worker's binary runs itself as `doctor` to check its GPU.
        let subcommand = subcommand.filter(|_| words.get(1).is_none_or(|word| word != "doctor"));
        words.splice(words.len().min(1)..words.len().min(1), subcommand.map(OsString::from));
        crate::console::parse_arguments::<Self>(words).command
    }

    pub fn completions(shell: Shell) -> String {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "sparsemill", &mut script);
        String::from_utf8_lossy(&script).into()
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model, starting and supervising this machine's processes
    Train(TrainArgs),
    /// Search for the best kind of model and settings within a time budget, and train that
    Tune(TuneArgs),
    /// Show the settings in which some runs differ, beside their figures
    Compare(CompareArgs),
    /// Score a saved model
    Eval(EvalArgs),
    /// List a saved model's best items for some users, for all, or for a visitor
    Recommend(RecommendArgs),
    /// List the items that a saved model finds most like some others
    Similar(SimilarArgs),
    /// Give each row's probability from a saved click model, or each node's label from a graph model
    Predict(PredictArgs),
    /// Answer for a saved model over HTTP, and take up each new one that is published in its place
    ServeModel(ServeModelArgs),
    /// Write a saved model as ONNX, or its ids and vectors as Parquet
    Export(ExportArgs),
    /// Say how far a job has come
    Status(StatusArgs),
    /// Inspect, download or generate data
    #[command(subcommand)]
    Data(DataCommand),
    /// Report what this machine offers, and how to get what is missing
    Doctor(DoctorArgs),
    /// Run a parameter server on its own, for other programs to use, and print its address
    Serve(ServeArgs),
    /// Run a job's scheduler, which keeps its membership and writes its metrics
    Scheduler(DaemonArgs),
    /// Run one of a job's servers, which hold the tables
    Server(DaemonArgs),
    /// Run one of a job's workers, which compute
    Worker(DaemonArgs),
    /// Run as one task of mpirun, srun or an Indexed Job, in the role that the task's number gives
    Task(DaemonArgs),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: Shell },
}

impl Command {
    pub fn is_supervised(&self) -> bool {
        matches!(self, Self::Scheduler(args) | Self::Server(args) | Self::Worker(args) | Self::Task(args) if args.supervised)
    }
}

#[derive(Args, Clone, Default)]
pub struct Overrides {
    /// Change one setting, such as model.layers=[128,64,32]; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub assignments: Vec<String>,
}

impl Overrides {
    pub fn apply(&self, raw: &mut RawSettings) -> Result<()> {
        self.assignments.iter().try_for_each(|assignment| raw.set(assignment))
    }

    /// Also takes in the `--data` flag.
    pub fn apply_with(&self, source: Option<&str>, raw: &mut RawSettings) -> Result<()> {
        let mut own = families::blank_settings();
        self.apply(&mut own)?;
        if source.is_some() && own.is_set("data.source") {
            return Err(Failure::input(
                "--data and --set data.source both name the data; leave out one",
            ));
        }
        self.apply(raw)?;
        source.into_iter().for_each(|source| raw.set_source(source));
        Ok(())
    }
}

/// Says what job is meant.
#[derive(Args, Clone)]
pub struct JobSource {
    /// The job's settings, the same for every process
    #[arg(short, long, value_name = "JOB.yaml")]
    pub config: Option<PathBuf>,
    /// demo, a MovieLens name such as ml-25m, or a file, folder or archive with a table
    #[arg(long, value_name = "SOURCE")]
    data: Option<String>,
    #[command(flatten)]
    overrides: Overrides,
}

impl JobSource {
    /// Whether a job file or a source of data is given.
    pub fn is_named(&self) -> Result<bool> {
        let mut flags = families::blank_settings();
        self.apply_flags(&mut flags)?;
        Ok(self.config.is_some() || flags.is_set("data.source"))
    }

    pub fn apply_flags(&self, raw: &mut RawSettings) -> Result<()> {
        self.overrides.apply_with(self.data.as_deref(), raw)
    }
}

#[derive(Args, Clone)]
pub struct JobArgs {
    #[command(flatten)]
    pub source: JobSource,
    /// Go on from the run folder's last checkpoint; start if it has none, and do nothing if it has finished
    #[arg(long, requires = "out")]
    pub resume: bool,
    /// Time each phase of each stage, and write a trace; as debug.profile
    #[arg(long)]
    profile: bool,
    /// Let daemons that find no token go without one; as cluster.allow_no_token
    #[arg(long)]
    allow_no_token: bool,
    /// As cluster.mode
    #[arg(long, help_heading = HETU, ignore_case = true, value_parser = ["PS", "Hybrid", "AllReduce"])]
    comm: Option<String>,
    /// bsp; or with a number, -1 for asp, 0 for bsp, and more for ssp with that staleness
    #[arg(long, help_heading = HETU, value_name = "N", num_args = 0..=1, default_missing_value = "0", allow_negative_numbers = true)]
    bsp: Option<i64>,
    /// As cluster.cache.policy
    #[arg(long, help_heading = HETU, value_name = "POLICY")]
    cache: Option<String>,
    /// As cluster.cache.bound
    #[arg(long, help_heading = HETU, value_name = "N")]
    bound: Option<u32>,
}

const HETU: &str = "Hetu's flags";

impl JobArgs {
    /// The environment, then the file, then the flags. A run that is resumed with no word of what
    /// job it is starts from its own settings. If the job is named again, the run still gives the
    /// defaults of what is trained, since those may have changed since it began.
    pub fn read(&self, run: Option<&Path>) -> Result<RawSettings> {
        let (blank, mut stored) = (families::blank_settings(), families::blank_settings());
        let Some(run) = run.filter(|_| self.resume) else { return self.read_onto(blank) };
        let (config, is_named) = (run.join(CONFIG_FILE), self.source.is_named()?);
        let is_remote = run_folder::checkpoints::stored_url(run).is_some();
        if (is_named || !config.is_file()) && !is_remote && !run_folder::has_progress(run)? {
            return self.read_onto(blank);
        }
        if config.is_file() {
            stored.inherit(&config)?;
            sparsemill_family::folder::find_frames(&mut stored, run)?;
        }
        let given = self.read_onto(if is_named { blank } else { stored.clone() })?;
        // Another kind is refused for being that, and not for stored settings that do not suit it.
        let has_same_kind = given.is_default("model.kind")
            || given.value("model.kind") == stored.value("model.kind");
        let mut raw = given.clone();
        raw.fall_back_on(&stored, |key| match key.split_once('.') {
            Some(
                ("train", "threads" | "device")
                | ("cluster" | "checkpoint" | "debug", _)
                | ("tables", "disk"),
            ) => false,
            // Under the run's own settings, `null` still restores the plain default.
            _ => (is_named || given.is_set(key)) && (has_same_kind || shapes_the_data(key)),
        });
        raw.is_settled = true;
        Ok(raw)
    }

    fn read_onto(&self, mut raw: RawSettings) -> Result<RawSettings> {
        raw.read_variables(crate::variable)?;
        self.source.config.iter().try_for_each(|file| raw.read_file(file))?;
        let (comm, cache) = (self.comm.as_deref(), self.cache.as_deref());
        raw.read_hetu_flags(&HetuFlags { comm, bsp: self.bsp, cache, bound: self.bound });
        if self.profile {
            raw.set("debug.profile=true")?;
        }
        if self.allow_no_token {
            raw.set("cluster.allow_no_token=true")?;
        }
        self.source.apply_flags(&mut raw).map(|()| raw)
    }
}

#[derive(Args)]
pub struct TrainArgs {
    /// The run folder [default: a new one under runs/]
    #[arg(long, value_name = "RUN")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub job: JobArgs,
    /// Print the settings, the sharding plan and each role's memory, and train nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct TuneArgs {
    /// The run folder [default: a new one under runs/]
    #[arg(long, value_name = "RUN")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub source: JobSource,
    /// The time that the whole command may take, the last training included [default: 3m]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub budget: Option<Duration>,
    /// Go on with the run folder's search; a finished one goes on only with a larger budget
    #[arg(long, requires = "out")]
    pub resume: bool,
}

#[derive(Args)]
pub struct CompareArgs {
    /// The run folders, of `train` or of `tune`
    #[arg(value_name = "RUN", required = true)]
    pub runs: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ServeArgs {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", value_parser = check_address, default_value = "127.0.0.1:0")]
    pub listen: String,
    /// How many clients take part in synchronous or awaited steps
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub workers: u32,
    /// The most that the tables may take, such as 64GiB [default: nine tenths of the machine, or half with --dir]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<ByteSize>,
    /// Keep the tables in this folder, across restarts and beyond --memory
    #[arg(long, value_name = "FOLDER")]
    pub dir: Option<PathBuf>,
    /// If SPARSEMILL_TOKEN is not set, make no token and let everyone in, on any address
    #[arg(long)]
    pub allow_no_token: bool,
    /// Listen beyond loopback without TLS
    #[arg(long, conflicts_with = "tls_cert")]
    pub plaintext: bool,
    /// Also serve /metrics for Prometheus, here
    #[arg(long, value_name = "ADDR", value_parser = check_address)]
    pub metrics: Option<String>,
    /// Use TLS, with this certificate chain
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Let in only clients with a certificate from this authority
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    pub tls_client_ca: Option<PathBuf>,
}

#[derive(Args)]
pub struct EvalArgs {
    /// A run folder or a model folder
    pub model: PathBuf,
    /// The data to evaluate on [default: what the model was trained on]
    #[arg(long, value_name = "SOURCE")]
    pub data: Option<String>,
    #[command(flatten)]
    pub overrides: Overrides,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("whom").required(true).multiple(true))]
pub struct RecommendArgs {
    /// For these users
    #[arg(long, value_name = "ID", group = "whom", num_args = 1.., allow_negative_numbers = true)]
    pub user: Vec<String>,
    /// For the users in this file, one id to a line
    #[arg(long, value_name = "FILE", group = "whom")]
    pub users: Option<PathBuf>,
    /// For every user that the model knows
    #[arg(long, group = "whom", conflicts_with_all = ["user", "users"])]
    pub all: bool,
    /// For a visitor who has had these items, oldest first
    #[arg(long, value_name = "ITEM", group = "whom", num_args = 1.., allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["user", "users", "all"])]
    pub history: Vec<String>,
    /// Keep the items that a user has seen, but for those that they disliked
    #[arg(long)]
    pub include_seen: bool,
    #[command(flatten)]
    pub list: ListArgs,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
pub struct SimilarArgs {
    /// For these items
    #[arg(long, value_name = "ID", group = "which", num_args = 1.., allow_negative_numbers = true)]
    pub item: Vec<String>,
    /// For every item that the model knows
    #[arg(long, group = "which")]
    pub all: bool,
    #[command(flatten)]
    pub list: ListArgs,
}

#[derive(Args)]
pub struct ListArgs {
    /// A run folder or a model folder
    pub model: PathBuf,
    /// How many items each list has
    #[arg(short, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    pub k: u32,
    /// List only the items in this file, one id to a line
    #[arg(long, value_name = "FILE")]
    pub allow: Option<PathBuf>,
    /// Never list the items in this file
    #[arg(long, value_name = "FILE")]
    pub exclude: Option<PathBuf>,
    /// [default: as the name of --out ends; or else table for users, and json otherwise]
    #[arg(long, value_enum)]
    pub format: Option<Format>,
    /// Write this file, whole or not at all, instead of printing
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
    Parquet,
}

#[derive(Args)]
pub struct PredictArgs {
    /// A run folder or a model folder
    pub model: PathBuf,
    /// The rows to score: a file, folder or archive, or - for standard input. They need no label.
    /// For a graph model, the graph [default: the one that it was trained on]
    #[arg(long, value_name = "SOURCE")]
    pub data: Option<String>,
    #[command(flatten)]
    pub overrides: Overrides,
    /// [default: as the name of --out ends, or else csv]
    #[arg(long, value_parser = PossibleValuesParser::new(["csv", "json", "parquet"]).try_map(|name| Format::from_str(&name, false)))]
    pub format: Option<Format>,
    /// Write this file, whole or not at all, instead of printing
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
}

#[derive(Args)]
pub struct ServeModelArgs {
    /// A run folder or a model folder, or a link to one
    pub model: PathBuf,
    /// Where to listen; port 0 picks a free one. Beyond loopback, callers need SPARSEMILL_TOKEN
    #[arg(long, value_name = "ADDR", value_parser = check_address, default_value = "127.0.0.1:0")]
    pub listen: String,
    /// Let everyone in, on any address and under any host name
    #[arg(long)]
    pub allow_no_token: bool,
    /// Use TLS, with this certificate chain
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// How many requests may wait for their turn; more get 503
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u16).range(1..))]
    pub queue: u16,
}

#[derive(Args)]
pub struct ExportArgs {
    /// A run folder or a model folder
    pub model: PathBuf,
    #[arg(long, value_enum)]
    pub format: ExportFormat,
    /// The file to write, whole or not at all
    #[arg(long, value_name = "PATH")]
    pub out: PathBuf,
    /// For Parquet from a recommender: whose vectors [default: items]
    #[arg(long, value_enum)]
    pub of: Option<VectorsOf>,
    /// For ONNX: put the weights in PATH.data, as is done anyway above 1 GiB
    #[arg(long)]
    pub external_data: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    Onnx,
    Parquet,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum VectorsOf {
    Items,
    Users,
}

#[derive(Args)]
pub struct StatusArgs {
    /// The run folder
    pub run: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum DataCommand {
    /// Say what a source holds and how it is read
    Inspect {
        /// demo, a name such as ml-25m, or a file, folder or archive with a table or a graph
        source: String,
        #[command(flatten)]
        overrides: Overrides,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Download a MovieLens archive or a graph, and print where it is
    Fetch {
        /// ml-100k, ml-latest-small, ml-1m, ml-10m, ml-20m, ml-25m, ml-32m or ogbn-products
        name: String,
    },
    /// Cut a graph into parts of equal size with few edges between them, one for each server
    Partition {
        /// ogbn-products, a folder or zip in OGB's layout, or a table of edges with --set data.nodes=FILE
        source: String,
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_PARTS as i64))]
        parts: u32,
        /// The folder to create
        #[arg(long, value_name = "FOLDER")]
        out: PathBuf,
        #[command(flatten)]
        overrides: Overrides,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Write synthetic data in the shape of a real dataset
    Synth {
        /// ml-25m for ratings, criteo for a click log, or products for a graph
        shape: String,
        /// The file to create, or for a graph the folder
        #[arg(long, value_name = "PATH")]
        out: PathBuf,
        /// The share of criteo's 45.8 million rows, which take 11 GB, or of products' 2.4 million nodes,
        /// which take 1 GB [default: 1]
        #[arg(long, value_parser = parse_scale)]
        scale: Option<f64>,
    },
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&it| 0.0 < it && it <= 100.0)
        .ok_or("it must be above 0, and at most 100")
}

#[derive(Args)]
pub struct DaemonArgs {
    /// The run folder
    #[arg(long, value_name = "RUN")]
    pub out: PathBuf,
    #[command(flatten)]
    pub job: JobArgs,
    /// This server's or worker's rank [default: given on joining]
    #[arg(long, value_name = "N")]
    pub rank: Option<u32>,
    /// In a pipeline, this worker's stage [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    pub stage: Option<u8>,
    /// Where to listen [default: cluster.scheduler for the scheduler; for a server or a later stage, the address
    /// that faces the scheduler]. Other workers listen only for health checks.
    #[arg(long, value_name = "ADDR", value_parser = check_address)]
    pub listen: Option<String>,
    /// Where others reach this process, if not where it listens; port 0 is the port it listens on
    #[arg(long, value_name = "ADDR", value_parser = check_address)]
    pub advertise: Option<String>,
    /// Started by `train`: report to it on stdout, and exit when it closes stdin
    #[arg(long, hide = true)]
    pub supervised: bool,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Also check every kernel of the first GPU against the CPU, and time training on it
    #[arg(long)]
    pub gpu: bool,
    /// Also check whole jobs against the CPU, and NCCL among all the GPUs
    #[arg(long, requires = "gpu")]
    pub full: bool,
    /// Write all that was found to this file, as JSON
    #[arg(long, value_name = "REPORT.json", requires = "gpu")]
    pub out: Option<PathBuf>,
    /// Run only the checks whose names begin like this, such as jobs/ps; may be repeated
    #[arg(long, value_name = "NAME", requires = "gpu")]
    pub only: Vec<String>,
    /// The time that the checks' deadlines add up to
    #[arg(long, value_name = "TIME", requires = "gpu", default_value = "7m30s", value_parser = humantime::parse_duration)]
    pub time_limit: Duration,
    /// Started by another sparsemill: take a task from stdin, and exit when that closes
    #[arg(long, hide = true, exclusive = true)]
    pub task: bool,
}
