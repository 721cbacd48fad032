//! An NCF job, as the commands see it.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sparsemill_core::metrics::Counts;
use sparsemill_core::settings::{ALL_NEGATIVES, Holdout};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_cuda::{DeviceRows, GpuRequest};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Host, Workload};
use sparsemill_kernels::Team;
use sparsemill_worker::{Assignment, CpuCompute, Engine, Worker, sampled_steps};

use crate::cpu::StepKernels;
use crate::gpu::{self, GpuCompute, Replay};
use crate::job::Job;
use crate::pipeline::FirstStage;
use crate::ranking::{Scorer, Weights};
use crate::sample::Target;
use crate::samples::Samples;
use crate::saved::NcfModel;
use crate::warm_start::WarmStart;

impl Workload for Job {
    fn describe_data(&self) -> Vec<Notice> {
        self.data.summary().notices()
    }

    fn data_json(&self) -> Value {
        json!(self.data.summary())
    }

    fn source_files(&self) -> &[PathBuf] {
        self.data.source_files()
    }

    fn data_bytes(&self) -> u64 {
        (size_of_val(self.data.train_items()) + size_of_val(self.data.train_offsets())) as u64
    }

    fn save_snapshot(&self, path: &Path) -> std::io::Result<()> {
        self.data.save_snapshot(path)
    }

    fn check(&self, resumes: bool) -> Result<Vec<Notice>> {
        if self.settings.data.validation != Holdout::None
            && self.data.summary().validated_users == 0
        {
            return Err(Failure::input(
                "no user has enough interactions to set one aside for validation; set data.validation to none",
            ));
        }
        let mut notices = Vec::from_iter(warn_of_few_negatives(self));
        if !resumes && let Some(start) = WarmStart::open(self)? {
            notices.extend(start.describe()?);
        }
        Ok(notices)
    }

    fn train(&self, worker: Worker, engine: Engine) -> Result<()> {
        let (Assignment { rank, level, workers_here, .. }, settings) =
            (worker.assignment, &self.settings);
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

    fn evaluate_saved(&self, model: &SavedModel, host: &dyn Host) -> Result<Counts> {
        let (Self { settings, data, .. }, shape, model) =
            (self, &self.model.shape, NcfModel(model));
        if data.summary().evaluated_users == 0 {
            return Err(Failure::input(
                "nothing is held out to evaluate on; that takes data.holdout last, and a user with two interactions",
            ));
        }
        warn_of_few_negatives(self).iter().for_each(|warning| host.show(warning));
        let team = &mut Team::new(settings.train.threads_among(1))?;
        model.check_fits(shape, team.os_threads())?;
        let tables @ [users, items, dense] = &model.weights(shape, data)?;
        if model.data().fingerprint != data.identity().fingerprint {
            host.show(&Notice::warning(
                "this is not the split that the model was trained on; if the model has seen the \
                 held-out items, the figures are too high",
            ));
        }
        let request = GpuRequest {
            batch_groups: settings.groups_per_step(),
            batch_samples: settings.groups_per_step() * settings.group_len(),
            dense_weights: shape.dense_len(),
            bytes: tables.iter().map(|table| size_of_val(&table[..])).sum(),
            ..GpuRequest::default()
        };
        let (scorer, all) = (Scorer { job: self, target: Target::Test }, 0..data.users());
        let Engine::Gpu(checked, _) = host.choose_device(&request, team.threads())? else {
            return Ok(scorer.evaluate(host.level(), team, all, Weights { users, items, dense }));
        };
        let network: &mut gpu::Network = &mut checked.into_kernels()?;
        let [users, items, dense] = [0, 1, 2]
            .map(|at| DeviceRows::of_weights(&network.gpu, network.widths()[at], &tables[at]));
        gpu::evaluate(scorer, team, all, network, ([&users?, &items?, &dense?], 0))
    }
}

/// Among fewer items than were asked for, a hit comes more easily than the protocol suggests.
fn warn_of_few_negatives(Job { settings, data, .. }: &Job) -> Option<Notice> {
    let (k, negatives) = (settings.eval.k, settings.eval.negatives);
    let (wanted, lack) = match negatives {
        _ if settings.eval.every == 0 || data.given_negative_count() == Some(negatives) => {
            return None;
        }
        ALL_NEGATIVES => (k, format!("{k} unseen items, so any model scores a hit for them")),
        _ => (
            negatives,
            format!(
                "{negatives} unseen items, and are ranked among those there are, which makes a hit easier"
            ),
        ),
    };
    let is_short = |&user: &u32| {
        let set_aside = data.test_items(user).len() + data.validation_items(user).len();
        set_aside > 0
            && data.train_items_of(user).len() + set_aside + wanted as usize > data.items() as usize
    };
    let short = (0..data.users()).filter(is_short).count();
    (short > 0).then(|| {
        Notice::Warning(format!("{short} of {} users have fewer than {lack}", data.users()))
    })
}
