//! Where a job's tables go and how much memory each role needs, for `--dry-run` and for refusing a
//! job that cannot fit.

use std::fmt;

use indicatif::{HumanBytes, HumanCount};
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::settings::{Mode, Settings, Task};
use sparsemill_core::{Failure, Result, machine};
use sparsemill_family::Workload;
use sparsemill_kernels::SimdLevel;
use sparsemill_store::Table;
use sparsemill_worker::{Assignment, Layout, Placement};

/// The program, its threads and its network buffers.
const DAEMON_BYTES: u64 = 16 << 20;
pub const WAYS_TO_FIT: &str = "use a narrower model, a smaller batch or cache, or cluster.user_rows \
                               servers, or start the daemons on several machines";

pub struct Plan {
    tables: Vec<String>,
    /// Each process, its estimated peak, and a remark.
    memory: Vec<(String, u64, String)>,
    is_on_one_machine: bool,
}

impl Plan {
    pub fn new(model: &dyn Workload, level: SimdLevel) -> Result<Self> {
        let settings = model.settings();
        let is_spread = settings
            .cluster
            .as_ref()
            .is_some_and(|c| c.has_other_hosts() || c.is_partly_launched());
        let mut plan =
            Self { tables: Vec::new(), memory: Vec::new(), is_on_one_machine: !is_spread };
        let workers = settings.workers();
        let layouts = Vec::from_iter((0..workers).map(|rank| {
            let workers_here = if is_spread { 1 } else { workers as usize };
            Layout::of(Assignment { model, level, rank, workers_here })
        }));
        let mut server_bytes =
            vec![DAEMON_BYTES; settings.cluster.as_ref().map_or(0, |c| c.servers as usize)];
        for (index, &sparsemill_worker::Table { ref spec, rows, .. }) in
            model.tables().iter().enumerate()
        {
            plan.tables.push(format!(
                "{}: {} rows × {} columns",
                spec.name,
                HumanCount(rows),
                spec.width
            ));
            let is_on_servers = !layouts[0].placements[index].is_among_ranks();
            let Some(cluster) = settings.cluster.as_ref().filter(|_| is_on_servers) else {
                continue;
            };
            let table = spec.plan(cluster.sharding, server_bytes.len(), index);
            let exchanging = layouts
                .iter()
                .filter(|layout| !matches!(layout.placements[index], Placement::Held(_)));
            let step_rows: u64 = exchanging.map(|layout| layout.step_rows[index]).sum();
            for shard in &table.shards {
                let (server, columns, groups) = (shard.server, &shard.columns, table.row_groups);
                let bytes = rows.div_ceil(groups as u64)
                    * Table::bytes_per_row(&spec.part(columns), true, false) as u64;
                let rows = if groups == 1 {
                    "all rows".into()
                } else {
                    format!("row group {} of {groups}", shard.row_group + 1)
                };
                plan.tables.push(format!(
                    "  server {server}: {rows}, columns {columns:?}, {}",
                    HumanBytes(bytes)
                ));
                // Every worker's push as it arrives and as it is summed, and its reply.
                let message_bytes =
                    (2 * columns.len() + spec.part(columns).stride()) * size_of::<f32>();
                // With a disk, the rows take no more than the limit.
                let in_memory = match settings.tables.disk {
                    Some(_) => bytes.min(cluster.server_memory.unwrap_or(0)),
                    None => bytes,
                };
                server_bytes[server] +=
                    in_memory + step_rows.div_ceil(groups as u64) * message_bytes as u64;
            }
        }
        if settings.cluster.is_some() {
            plan.memory.push(("scheduler".into(), DAEMON_BYTES, String::new()));
        }
        for (rank, bytes) in (0..).zip(server_bytes) {
            plan.memory.push((
                NodeId { role: Role::Server, rank }.to_string(),
                bytes,
                String::new(),
            ));
        }
        for (rank, layout) in (0..).zip(layouts) {
            plan.memory.push((
                NodeId { role: Role::Worker, rank }.to_string(),
                layout.memory_bytes(),
                layout.to_string(),
            ));
        }
        for stage in settings.stages() {
            let bytes = DAEMON_BYTES + sparsemill_ncf::pipeline::host_bytes(settings, stage)?;
            let nodes =
                (0..stage.processes).map(|rank| NodeId { role: Role::Stage(stage.number), rank });
            plan.memory.extend(nodes.map(|node| (node.label(), bytes, String::new())));
        }
        plan.memory.push((
            "data".into(),
            model.data().memory_bytes(),
            if settings.task == Task::Nodes && settings.cluster.is_some() {
                "shared out among the servers"
            } else {
                "mapped once for all workers"
            }
            .into(),
        ));
        Ok(plan)
    }

    fn total_bytes(&self) -> u64 {
        self.memory.iter().map(|(_, bytes, _)| bytes).sum()
    }

    /// Other machines are not known, so a job that uses them is left to its workers to check.
    pub fn check_fits(&self) -> Result<()> {
        if !self.is_on_one_machine {
            return Ok(());
        }
        let (largest, bytes, _) =
            self.memory.iter().max_by_key(|(_, bytes, _)| bytes).cloned().unwrap_or_default();
        let Some(available) =
            machine::shared_memory_bytes().filter(|&all| self.total_bytes() > all)
        else {
            return machine::check_fits(&largest, bytes, WAYS_TO_FIT);
        };
        Err(Failure::input(format!(
            "the job does not fit in memory: it needs about {} ({largest} alone {}), and this machine has {}; \
             {WAYS_TO_FIT}",
            HumanBytes(self.total_bytes()),
            HumanBytes(bytes),
            HumanBytes(available)
        )))
    }
}

/// As YAML comments, so that the whole of a dry run's output is a job file.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Tables, and the sharding plan")?;
        self.tables.iter().try_for_each(|line| writeln!(f, "#   {line}"))?;
        writeln!(f, "# Memory, estimated")?;
        for (process, bytes, remark) in &self.memory {
            writeln!(
                f,
                "{}",
                format!("#   {process:<10} {:>11}  {remark}", HumanBytes(*bytes).to_string())
                    .trim_end()
            )?;
        }
        write!(f, "#   {:<10} {:>11}", "total", HumanBytes(self.total_bytes()).to_string())
    }
}

pub fn describe_mode(settings: &Settings) -> String {
    let global_batch = HumanCount(settings.global_batch_size());
    let mode = settings.cluster.as_ref().map_or_else(
        || "local".into(),
        |cluster| {
            let (consistency, sharding) = (cluster.consistency, cluster.sharding);
            let rows = format!("({consistency}); servers: {} ({sharding})", cluster.servers);
            let name = match cluster.mode {
                Mode::Ps => format!("ps {rows}"),
                Mode::Hybrid(_) => format!("hybrid {rows}"),
                Mode::Pipeline => format!(
                    "pipeline of {} stages and {} micro-batches {rows}",
                    1 + cluster.stages.len(),
                    cluster.micro_batches
                ),
                Mode::AllReduce(_) => "allreduce".into(),
            };
            format!("{name}; workers: {}", cluster.workers)
        },
    );
    match settings.value("train.batch_size") {
        Some(_) => format!("Mode: {mode}; global batch size: {global_batch}"),
        None => format!("Mode: {mode}"),
    }
}
