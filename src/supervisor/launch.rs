//! The commands that start a job's processes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Command;

use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::{Failure, Result};

use super::{Supervisor, mpirun};
use crate::logging;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Child {
    Node(NodeId),
    /// It gets its rank on joining.
    Unranked(Role),
    Mpirun,
}

impl std::fmt::Display for Child {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Node(node) => node.fmt(f),
            Self::Unranked(role) => write!(f, "a {role}"),
            Self::Mpirun => f.write_str("mpirun"),
        }
    }
}

impl Supervisor<'_> {
    /// What starts first: `mpirun` for several hosts, or else the scheduler, or else the members.
    pub(super) fn first_commands(&self) -> Result<Vec<(Child, Command)>> {
        if self.cluster.has_other_hosts() {
            Ok(vec![(Child::Mpirun, mpirun::of_hosts(self.cluster, &self.program("task", &[])?)?)])
        } else if self.cluster.launch.scheduler {
            Ok(vec![(Child::Node(NodeId::SCHEDULER), self.daemon(Role::Scheduler, &[])?)])
        } else {
            self.member_commands(&self.cluster.scheduler)
        }
    }

    /// Members on the scheduler's host get the first ranks, so that the model is written there.
    pub(super) fn member_commands(&self, scheduler: &str) -> Result<Vec<(Child, Command)>> {
        let (launch, mut commands) = (&self.cluster.launch, Vec::new());
        let ranks = if self.cluster.mode.uses_mpi() { launch.workers } else { 0 };
        let roles = BTreeSet::from_iter(launch.members());
        for role in roles.into_iter().filter(|&role| role != Role::Worker || ranks == 0) {
            for rank in 0..launch.count(role) {
                commands.push(self.member_command(
                    role,
                    launch.scheduler.then_some(rank),
                    scheduler,
                )?);
            }
        }
        if ranks > 0 {
            let program = self.program("worker", &[&address_flag(scheduler)])?;
            commands.push((Child::Mpirun, mpirun::of_workers(self.cluster, &program)?));
        }
        Ok(commands)
    }

    pub(super) fn member_command(
        &self,
        role: Role,
        rank: Option<u32>,
        scheduler: &str,
    ) -> Result<(Child, Command)> {
        let address = &address_flag(scheduler);
        Ok(match rank {
            Some(rank) => (
                Child::Node(NodeId { role, rank }),
                self.daemon(role, &[address, &format!("--rank={rank}")])?,
            ),
            None => (Child::Unranked(role), self.daemon(role, &[address])?),
        })
    }

    /// This program and its arguments.
    fn program(&self, command: &str, flags: &[&str]) -> Result<Vec<OsString>> {
        let cannot = |cause: &io::Error| Failure::run(format!("cannot start a {command}: {cause}"));
        let absolute = |path| std::path::absolute(path).map_err(|cause| cannot(&cause));
        let mut words = crate::program::words().map_err(cannot)?;
        words.push(command.into());
        words.extend(["-c".into(), absolute(self.config)?.into()]);
        words.extend(["--out".into(), absolute(self.run)?.into(), "--supervised".into()]);
        words.extend(flags.iter().map(OsString::from));
        Ok(words)
    }

    fn daemon(&self, role: Role, flags: &[&str]) -> Result<Command> {
        let program = match role {
            Role::Stage(number) => {
                self.program("worker", &[flags, &[&format!("--stage={number}")]].concat())?
            }
            role => self.program(&role.to_string(), flags)?,
        };
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]);
        Ok(command)
    }

    /// Where its stderr goes.
    pub(super) fn log_of(&self, child: Child) -> PathBuf {
        match child {
            Child::Node(node) => logging::path_of(self.run, node),
            Child::Unranked(_) => logging::provisional_path(self.run, "train"),
            Child::Mpirun => logging::path(self.run, "mpirun"),
        }
    }
}

fn address_flag(scheduler: &str) -> String {
    format!("--set=cluster.scheduler=\"{scheduler}\"")
}
