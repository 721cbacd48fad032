//! `sparsemill eval`.

use sparsemill_core::Failure;
use sparsemill_core::job::Evaluation;
use sparsemill_core::settings::{RawSettings, shapes_the_data};
use sparsemill_cuda::{DeviceRows, Work};
use sparsemill_datasets::DatasetLoader;
use sparsemill_datasets::sample::Target;
use sparsemill_kernels::{SimdLevel, Team};
use sparsemill_model::folder::SavedModel;
use sparsemill_model::{Scorer, Weights};
use sparsemill_worker::Engine;

use super::{load_data, remark_on_negatives};
use crate::cli::EvalArgs;
use crate::ending::Ending;
use crate::{console, device, memory, run_folder};

pub fn run(args: &EvalArgs, ending: &Ending) -> Result<(), Failure> {
    memory::end_when_exhausted(ending);
    let mut changes = RawSettings::default();
    args.overrides.apply(&mut changes)?;
    let applies = |key: &str| {
        shapes_the_data(key)
            || ["eval.k", "eval.negatives", "train.threads", "train.device"].contains(&key)
    };
    changes.restrict("eval", applies)?;

    let model = SavedModel::open(&args.model)?;
    let mut raw = model.settings()?;
    args.overrides.apply_with(args.data.as_deref(), &mut raw)?;
    let (mut settings, level) = (raw.resolve()?, SimdLevel::from_env()?);
    let is_own_data = args.data.is_none() && !changes.is_set("data.source");
    settings.eval.negatives_chosen &= is_own_data || changes.is_set("eval.negatives");
    let data = load_data(&mut settings).map_err(|Failure { kind, message }| {
        let hint = if is_own_data {
            " (the model was trained on this data; --data names another place)"
        } else {
            ""
        };
        Failure { kind, message: message + hint }
    })?;
    data.summary().notices().iter().for_each(console::show);
    if data.summary().evaluated_users == 0 {
        return Err(Failure::input(
            "nothing is held out to evaluate on; that takes data.holdout last, and a user with two interactions",
        ));
    }
    remark_on_negatives(&settings, &data).iter().for_each(console::show);
    let mut team = Team::new(settings.train.threads_among(1))?;
    model.check_fits(&settings.model.shape, team.os_threads())?;
    let [users, items, dense] = &model.weights(&settings.model.shape, &data)?;
    if model.data().fingerprint != data.identity().fingerprint {
        console::warn(
            "this is not the split that the model was trained on; if the model has seen \
             the held-out items, the figures are too high",
        );
    }

    let scorer = Scorer { settings: &settings, data: &data, level, target: Target::Test };
    let evaluation = evaluate(&scorer, &mut team, Weights { users, items, dense })?;
    if args.json {
        let mut object = serde_json::json!({});
        run_folder::add_evaluation(&mut object, &evaluation);
        console::json(&object)
    } else {
        console::result_lines(console::describe_evaluation(&evaluation))
    }
}

fn evaluate(scorer: &Scorer, team: &mut Team, weights: Weights) -> Result<Evaluation, Failure> {
    let (users, loader) = (0..scorer.data.users(), DatasetLoader::from_env());
    let tables = [weights.users, weights.items, weights.dense];
    let work = Work {
        settings: scorer.settings,
        turn: 0,
        batch_groups: scorer.settings.groups_per_step(),
        rows: [0; 2],
        is_split: false,
        bytes: tables.map(size_of_val).iter().sum(),
        cache_folder: loader.folder(),
    };
    let choice = device::choose(&work, None, scorer.level, team.threads())?;
    choice.notes.iter().for_each(console::show);
    let Engine::Gpu(mut network, _) = choice.engine else {
        return Ok(scorer.evaluate(team, users, weights));
    };
    let [user_rows, item_rows, dense_rows] =
        [0, 1, 2].map(|at| DeviceRows::of_weights(&network.gpu, network.widths()[at], tables[at]));
    scorer.evaluate_on_gpu(team, users, &mut network, ([&user_rows?, &item_rows?, &dense_rows?], 0))
}
