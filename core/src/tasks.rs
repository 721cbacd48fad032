//! Which role each task of `mpirun`, `srun` or an Indexed Job takes.

use std::collections::BTreeMap;

use crate::node::NodeId;
use crate::settings::{ClusterSettings, Host, Launch};
use crate::{Failure, Result};

/// The variables for a task's number and for the number of tasks. An MPI launcher comes before
/// Slurm, since under both Slurm numbers only the launcher's own daemons.
const LAUNCHERS: [[&str; 2]; 4] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_NTASKS"],
    ["JOB_COMPLETION_INDEX", ""],
];

/// In task order: the scheduler, and then host by host its servers, its workers and its stages.
pub fn nodes(cluster: &ClusterSettings) -> Vec<NodeId> {
    let shares = match &cluster.hosts[..] {
        [] => vec![cluster.whole()],
        hosts => hosts.iter().map(Host::share).collect(),
    };
    let roles = shares.iter().flat_map(Launch::members);
    let (mut nodes, mut counts) = (vec![NodeId::SCHEDULER], BTreeMap::new());
    for role in roles {
        let count = counts.entry(role).or_default();
        nodes.push(NodeId { role, rank: *count });
        *count += 1;
    }
    nodes
}

/// `lookup` reads the environment.
pub fn own_node(
    cluster: &ClusterSettings,
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<NodeId> {
    let number = |name: &str| lookup(name)?.trim().parse::<usize>().ok();
    let found =
        LAUNCHERS.into_iter().find_map(|[task, tasks]| Some((number(task)?, number(tasks))));
    let (task, tasks) = found.ok_or_else(|| {
        Failure::input(format!(
            "no launcher has numbered this task (none of {} is set); start it with mpirun or srun, \
             or use `sparsemill train`",
            LAUNCHERS.map(|[task, _]| task).join(", ")
        ))
    })?;
    let nodes = nodes(cluster);
    nodes.get(task).copied().filter(|_| tasks.is_none_or(|tasks| tasks == nodes.len())).ok_or_else(|| {
        Failure::input(format!(
            "the job needs {} tasks (a scheduler, cluster.servers {} and cluster.workers {}{}), but {}; \
             change either",
            nodes.len(),
            cluster.servers,
            cluster.workers,
            if cluster.stages.is_empty() { "" } else { ", with the processes of cluster.stages" },
            tasks.map_or(format!("this is task {task}"), |tasks| format!("{tasks} were started"))
        ))
    })
}

/// Whether the launcher says that its tasks are on more than one host.
pub fn span_hosts(lookup: impl Fn(&str) -> Option<String>) -> bool {
    match lookup("OMPI_COMM_WORLD_LOCAL_SIZE") {
        Some(here) => Some(here) != lookup("OMPI_COMM_WORLD_SIZE"),
        None => lookup("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes != "1"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::Role;
    use crate::settings::for_tests;

    fn cluster(setting: &str) -> ClusterSettings {
        for_tests(&[setting]).unwrap().cluster.unwrap()
    }

    #[test]
    fn tasks_are_placed_host_by_host() {
        let hosts =
            "cluster.hosts=[{host: a, servers: 1, workers: 1}, {host: b, servers: 1, workers: 2}]";
        let names = Vec::from_iter(nodes(&cluster(hosts)).iter().map(NodeId::to_string));
        assert_eq!(
            names,
            ["the scheduler", "server 0", "worker 0", "server 1", "worker 1", "worker 2"]
        );
    }

    #[test]
    fn mpirun_within_slurm_numbers_the_tasks() {
        let variables = [
            ("SLURM_PROCID", 0),
            ("SLURM_NTASKS", 1),
            ("OMPI_COMM_WORLD_RANK", 3),
            ("OMPI_COMM_WORLD_SIZE", 4),
        ];
        let lookup = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_string());
        assert_eq!(
            own_node(&cluster("cluster.workers=2"), lookup),
            Ok(NodeId { role: Role::Worker, rank: 1 })
        );
        let failure = own_node(&cluster("cluster.workers=3"), lookup).unwrap_err();
        assert!(
            failure.message.contains("needs 5 tasks") && failure.message.contains("4 were started")
        );
    }
}
