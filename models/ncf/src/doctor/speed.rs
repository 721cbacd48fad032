//! Times local mode's steps, sampling included, on synthetic interactions of up to MovieLens-25M's
//! size. Each size is chosen from the speed on the one before, so that a slow card gets less work.

use std::rc::Rc;
use std::time::{Duration, Instant};

use indicatif::HumanCount;
use serde_json::json;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{RawSettings, Settings};
use sparsemill_core::{Failure, Result};
use sparsemill_cuda::limits::Limits;
use sparsemill_cuda::{DeviceRows, Gpu};
use sparsemill_family::{GpuCheck, SendFinding};
use sparsemill_kernels::Team;
use sparsemill_store::OptimizerStep;
use sparsemill_worker::{ParameterStore, Partners, Placement};

use super::cost::Cost;
use crate::gpu::{KernelConfig, Network, PlannedSteps, Replay, check};
use crate::regularizers::Regularizers;
use crate::sample::epoch_draws;
use crate::settings::{NcfSettings, SCHEMA};
use crate::shape::{DENSE, per_table};
use crate::tables::{initial_dense_rows, table_specs};

const USERS: usize = 162_541;
const ITEMS: usize = 59_047;
const ITEMS_PER_USER: usize = 154;
const TRIAL_USERS: usize = 256;
const TRIAL_BATCH: usize = 256;
const BATCHES: [usize; 3] = [1 << 10, 1 << 16, 1 << 20];
/// The data has at most one interaction for each sample that the trial would train on in this time.
const DATA_SECONDS: f64 = 100.0;
/// A batch is left out if its step would take longer.
const MAX_STEP_SECONDS: f64 = 0.5;
const DURATION: Duration = Duration::from_secs(1);

const MATRIX_SIDES: [usize; 2] = [64, 8192];
/// A larger matrix is left out if its copy or product would take longer.
const MAX_MATRIX_SECONDS: f64 = 0.1;
const MATRIX_DURATION: Duration = Duration::from_millis(50);

pub fn checks() -> Vec<GpuCheck> {
    const WIDE: [&str; 2] = ["model.factors=64", "model.layers=[256,256,128,64]"];
    vec![
        GpuCheck::new("speed/default", |gpu, send_finding| time_model(gpu, send_finding, &[])),
        GpuCheck::new("speed/wide", |gpu, send_finding| time_model(gpu, send_finding, &WIDE))
            .with_cublas(),
    ]
}

fn time_model(gpu: &Rc<Gpu>, send_finding: SendFinding, changes: &[&str]) -> Result<()> {
    let mut raw = RawSettings::new(&[SCHEMA]);
    changes.iter().try_for_each(|change| raw.set(change))?;
    let mut with_batch =
        |batch: usize| raw.set(&format!("train.batch_size={batch}")).and_then(|()| raw.resolve());
    let limits = measure_limits(gpu, send_finding)?;
    let mut speed =
        Bench::new(gpu, limits, TRIAL_USERS).time(&with_batch(TRIAL_BATCH)?, send_finding)?;
    let users = (speed * DATA_SECONDS) as usize / ITEMS_PER_USER;
    let bench = Bench::new(gpu, limits, users.clamp(TRIAL_USERS, USERS));
    for batch in BATCHES {
        let step_seconds = batch as f64 / speed;
        if step_seconds <= MAX_STEP_SECONDS {
            speed = bench.time(&with_batch(batch)?, send_finding)?;
        } else {
            let count = HumanCount(batch as u64);
            let text = format!("batch {count}: left out, as a step would take {step_seconds:.1} s");
            send_finding(text, json!({ "batch": batch }))?;
        }
    }
    Ok(())
}

fn measure_limits(gpu: &Gpu, send_finding: SendFinding) -> Result<Limits> {
    let [mut side, largest] = MATRIX_SIDES;
    loop {
        let limits = Limits::measure(gpu, side, MATRIX_DURATION)?;
        let Limits { bytes_per_second, float32_flops, tf32_flops } = limits;
        let next = 2.0 * side as f64;
        let copy_seconds = 8.0 * next.powi(2) / bytes_per_second;
        let product_seconds = tf32_flops.map_or(0.0, |flops| 2.0 * next.powi(3) / flops);
        if side < largest && copy_seconds.max(product_seconds) <= MAX_MATRIX_SECONDS {
            side *= 2;
            continue;
        }
        let tf32 = tf32_flops.map(|flops| format!(" and TF32 {:.1} TFLOP/s", flops / 1e12));
        let text = format!(
            "limits: copy {:.0} GB/s{}, measured; float32 {:.1} TFLOP/s, from the clock",
            bytes_per_second / 1e9,
            tf32.unwrap_or_default(),
            float32_flops / 1e12
        );
        let figures = json!({
            "matrix_side": side,
            "copy_bytes_per_second": bytes_per_second,
            "tf32_flops": tf32_flops,
            "float32_flops": float32_flops,
        });
        return send_finding(text, figures).map(|()| limits);
    }
}

struct Bench<'a> {
    gpu: &'a Rc<Gpu>,
    limits: Limits,
    offsets: Vec<u64>,
    items: Vec<u32>,
    rows: [usize; 2],
}

/// Each user's ascending items, of which a few are far more popular than the rest.
fn interactions([users, catalogue]: [usize; 2]) -> (Vec<u64>, Vec<u32>) {
    let (mut offsets, mut items, each) =
        (vec![0], Vec::new(), ITEMS_PER_USER.min(catalogue.div_ceil(2)));
    for stream in (0..users as u64).map(|user| Stream::new(user, "doctor")) {
        let mut least = 0;
        for stratum in 0..each as u64 {
            let share = (stratum as f64 + stream.unit(stratum)) / each as f64;
            let item = least.max((share.powi(6) * catalogue as f64) as u32);
            items.push(item);
            least = item + 1;
        }
        offsets.push(items.len() as u64);
    }
    (offsets, items)
}

impl<'a> Bench<'a> {
    fn new(gpu: &'a Rc<Gpu>, limits: Limits, users: usize) -> Self {
        let rows = [users, (users * ITEMS).div_ceil(USERS)];
        let (offsets, items) = interactions(rows);
        Self { gpu, limits, offsets, items, rows }
    }

    /// Tells and returns the samples a second. Kernels that compute wrongly are not timed.
    fn time(&self, settings: &Settings, send_finding: SendFinding) -> Result<f64> {
        let model = &NcfSettings::of(settings)?;
        let (shape, groups) = (&model.shape, settings.groups_per_step().min(self.items.len()));
        let config = KernelConfig::new(shape, settings.group_len(), groups, self.gpu.card());
        let cost = Cost::new(shape, config.group_len, groups, self.rows);
        let limit = cost.samples_per_second(&config, self.limits);
        let mut network =
            check::step(Network::new(self.gpu, config)?, settings.train.optimizer, 10)?;
        let speed = self.samples_per_second((settings, model), &mut network, groups)?;
        let (batch, interactions) = (settings.train.batch_size, self.items.len());
        let text = format!(
            "batch {}: {} samples/s, {:.1}% of the limit, on {} interactions; {}",
            HumanCount(batch.into()),
            HumanCount(speed as u64),
            100.0 * speed / limit,
            HumanCount(interactions as u64),
            network.config
        );
        let figures = json!({
            "batch": batch,
            "interactions": interactions,
            "samples_per_second": speed,
            "share_of_limit": speed / limit,
        });
        send_finding(text, figures).map(|()| speed)
    }

    fn samples_per_second(
        &self,
        (settings, model): (&Settings, &NcfSettings),
        network: &mut Network,
        groups: usize,
    ) -> Result<f64> {
        let (specs, mut store) = (table_specs(settings, model), self.tables(settings, model)?);
        let mut replay =
            Replay::new(network, (&self.offsets, &self.items, self.rows[1] as u32), groups)?;
        let most_steps = replay.steps_at_once().min((self.items.len() / groups) as u64);
        let (samples, mut done) = ((groups * network.config.group_len) as u64, 0);
        let mut run_steps = |steps: u64| {
            let [Some(users), Some(items), Some(dense)] = per_table(store.whole()) else {
                return Err(Failure::run("the tables are not on the GPU"));
            };
            let optimizer_step =
                |step| OptimizerStep { step: done + step + 1, lr: settings.train.lr, samples };
            let planned = PlannedSteps {
                steps: 0..steps,
                draws: epoch_draws(settings.train.seed, done as u32, 0..self.items.len() as u64),
                regularizers: Regularizers::default(),
                rules: &|step| specs.each_ref().map(|spec| spec.rule(optimizer_step(step))),
            };
            replay.queue(network, [users, items, dense], &planned)?;
            done += steps;
            network
                .take_outcome()?
                .diverged_at
                .map_or(Ok(()), |_| Err(Failure::run("training diverged")))
        };
        // The first step captures the graph. The host then waits ever less often, down to as seldom
        // as in training, but queues no more than it takes to fill the time.
        run_steps(1)?;
        let (start, mut timed) = (Instant::now(), 0);
        while timed == 0 || start.elapsed() < DURATION {
            let steps = (timed / 4).clamp(1, most_steps);
            run_steps(steps)?;
            timed += steps;
        }
        Ok((timed * samples) as f64 / start.elapsed().as_secs_f64())
    }

    fn tables(
        &self,
        settings: &Settings,
        model: &NcfSettings,
    ) -> Result<ParameterStore<DeviceRows>> {
        let (shape, level) = (&model.shape, sparsemill_kernels::SimdLevel::best());
        let placements = [self.rows[0], self.rows[1], shape.dense_rows()]
            .map(|rows| Placement::Held(0..rows as u64));
        let team = &mut Team::new(settings.train.threads_among(1))?;
        let mut store = ParameterStore::new(
            table_specs(settings, model).into(),
            placements.into(),
            Partners::default(),
            self.gpu,
            level,
            team,
        )?;
        store.load(DENSE, 0..0, &initial_dense_rows(settings, model)).map(|()| store)
    }
}
