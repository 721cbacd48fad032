//! An NCF job, as the commands see it.

use sparsemill_core::metrics::Metrics;
use sparsemill_core::settings::Settings;
use sparsemill_core::{Notice, Result};
use sparsemill_cuda::{DeviceRows, GpuRequest};
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Data, Host, Workload};
use sparsemill_kernels::Team;
use sparsemill_ranking::saved::SavedRecommender;
use sparsemill_worker::{Assignment, CpuCompute, Engine, Worker, sampled_steps};

use crate::contrastive;
use crate::cpu::StepKernels;
use crate::gpu::{self, GpuCompute, Replay};
use crate::job::Job;
use crate::pipeline::FirstStage;
use crate::samples::Samples;
use crate::saved::read_tables;
use crate::scorer::NcfScorer;
use crate::shape::{ITEMS, USERS};
use crate::warm_start::WarmStart;

impl Workload for Job {
    fn data(&self) -> &dyn Data {
        &self.data
    }

    fn with_data(&self, settings: &Settings, data: Dataset) -> Result<Box<dyn Workload>> {
        Ok(Box::new(Self::new(settings, data)?))
    }

    fn check(&self, resumes: bool) -> Result<Vec<Notice>> {
        if !resumes {
            WarmStart::open(self)?;
        }
        sparsemill_ranking::check(&self.settings, &self.data, resumes)
    }

    fn train(&self, worker: Worker, engine: Engine) -> Result<()> {
        let (Assignment { rank, level, workers_here, .. }, settings) =
            (worker.assignment, &self.settings);
        if self.model.shares_negatives {
            return sparsemill_nn::train(
                worker,
                engine,
                contrastive::Sampler::new(self, rank),
                self,
            );
        }
        let samples = Samples::new(self, rank, level)?;
        if let Some(first_stage) = FirstStage::connect(settings, &worker)? {
            return worker.run(samples, (first_stage, None), sampled_steps);
        }
        let (network, ranks): (gpu::Network, _) = match engine {
            Engine::Cpu(ranks) => {
                let threads = settings.training_threads(workers_here);
                let compute = CpuCompute::new(level, threads, || StepKernels::new(self, level));
                return worker.run(samples, (compute, ranks), sampled_steps);
            }
            Engine::Gpu(gpu, ranks) => (gpu.into_kernels()?, ranks),
        };
        if settings.cluster.is_some() {
            return worker.run(samples, (GpuCompute::new(self, network), ranks), sampled_steps);
        }
        let interactions = (self.data.train_offsets(), self.data.train_items(), self.data.items());
        let replay = &mut Replay::new(&network, interactions, settings.groups_per_step())?;
        worker.run(
            samples,
            (GpuCompute::new(self, network), None),
            |range, samples, compute, resources| {
                compute.replay_steps(replay, range, &samples.sampler, resources)
            },
        )
    }

    fn evaluate_saved(&self, model: &SavedModel, host: &dyn Host) -> Result<Metrics> {
        let (settings, shape, saved) =
            (&self.settings, &self.model.shape, SavedRecommender::new(model)?);
        let team = &mut Team::new(settings.train.threads_among(1))?;
        sparsemill_ranking::evaluate_saved((settings, &self.data), &saved, host, |split| {
            let (mut tables, all) =
                (read_tables(&saved, shape, team.os_threads())?, 0..split.data.users());
            for table in [USERS, ITEMS] {
                tables[table] = saved.rows_for((split.data, table), &tables[table])?;
            }
            let request = GpuRequest {
                batch_groups: settings.groups_per_step(),
                batch_samples: settings.groups_per_step() * settings.group_len(),
                dense_weights: shape.dense_len(),
                bytes: tables.iter().map(|table| size_of_val(&table[..])).sum(),
                ..GpuRequest::default()
            };
            // The device would be checked with other kernels than those that score here.
            let engine = match self.model.shares_negatives {
                true => Engine::Cpu(None),
                false => host.choose_device(&request, team.threads())?,
            };
            let Engine::Gpu(checked, _) = engine else {
                return Ok(split.score(&NcfScorer::new(shape, tables), all, host.level(), team));
            };
            let network: &mut gpu::Network = &mut checked.into_kernels()?;
            let [users, items, dense] = [0, 1, 2]
                .map(|at| DeviceRows::of_weights(&network.gpu, network.widths()[at], &tables[at]));
            gpu::evaluate(split, team, all, (network, shape), ([&users?, &items?, &dense?], 0))
        })
    }
}
