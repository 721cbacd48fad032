//! `sparsemill eval`.

use sparsemill_core::settings::{Settings, shapes_the_data};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_cuda::GpuRequest;
use sparsemill_family::Host;
use sparsemill_kernels::SimdLevel;
use sparsemill_worker::Engine;

use super::load_workload;
use crate::cli::EvalArgs;
use crate::commands::device;
use crate::figures::Figures;
use crate::shutdown::Shutdown;
use crate::{console, families, memory};

pub fn run(args: &EvalArgs, shutdown: &Shutdown) -> Result<()> {
    memory::end_when_exhausted(shutdown);
    let mut changes = families::blank_settings();
    args.overrides.apply(&mut changes)?;
    let applies = |key: &str| {
        shapes_the_data(key)
            || ["eval.k", "eval.negatives", "eval.users", "train.threads", "train.device"]
                .contains(&key)
    };
    changes.restrict("eval", applies)?;

    let model = families::open_model(&args.model)?;
    let mut raw = families::settings_of(&model)?;
    args.overrides.apply_with(args.data.as_deref(), &mut raw)?;
    let (mut settings, level) = (raw.resolve()?, SimdLevel::from_env()?);
    let is_own_data = args.data.is_none() && !changes.is_set("data.source");
    settings.eval.negatives_chosen &= is_own_data || changes.is_set("eval.negatives");
    let workload = load_workload(&mut settings).map_err(|Failure { kind, message }| {
        let hint = if is_own_data {
            " (the model was trained on this data; --data names another place)"
        } else {
            ""
        };
        Failure { kind, message: message + hint }
    })?;
    workload.describe_data().iter().for_each(console::show);
    let metrics = workload.evaluate_saved(&model, &Evaluator { settings: &settings, level })?;
    if args.json {
        console::json(&metrics)
    } else {
        console::result_lines(Figures::of(&settings).in_full(&metrics))
    }
}

struct Evaluator<'a> {
    settings: &'a Settings,
    level: SimdLevel,
}

impl Host for Evaluator<'_> {
    fn level(&self) -> SimdLevel {
        self.level
    }

    fn show(&self, notice: &Notice) {
        console::show(notice);
    }

    fn choose_device(&self, request: &GpuRequest, threads: usize) -> Result<Engine> {
        let choice = device::choose(self.settings, request, None, self.level, threads)?;
        choice.notes.iter().for_each(console::show);
        Ok(choice.engine)
    }
}
