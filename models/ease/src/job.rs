//! A job, as the commands and the training loop see it.

use std::ops::Range;
use std::path::Path;

use sparsemill_core::metrics::{Counts, Metrics};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{Lifetime, Optimizer, Settings};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Data, Host, Workload};
use sparsemill_kernels::Team;
use sparsemill_ranking::saved::{self, SavedRecommender};
use sparsemill_store::tensors::{ReadRows, Tensor};
use sparsemill_store::{RowInit, TableSpec};
use sparsemill_worker::{
    Assignment, Engine, MayGoOn, Model, RowSource, Share, Table, TableKind, Worker, sampled_steps,
};

use crate::scorer::EaseScorer;
use crate::settings::{EaseSettings, SCHEMA, TENSOR_NAME};
use crate::solver::Solver;
use crate::training::AllData;

/// The size of the random rows that the solver starts from does not change its result.
const INIT_STD: f32 = 0.001;

pub struct Job {
    settings: Settings,
    model: EaseSettings,
    data: Dataset,
    tables: [Table; 1],
}

impl Job {
    pub fn boxed(settings: &Settings, data: Dataset) -> Result<Box<dyn Workload>> {
        if settings.cluster.is_some() {
            return Err(Failure::input(
                "model.kind ease is solved in one process; remove the cluster settings, or use model.kind pooled",
            ));
        }
        let model: EaseSettings = settings.section()?;
        let width = model.factors as usize;
        let init = RowInit {
            seed: settings.train.seed,
            std: INIT_STD,
            random_columns: width,
            first_column: 0,
        };
        let spec = TableSpec {
            name: "item".into(),
            width,
            optimizer: Optimizer::Sgd,
            weight_decay: 0.0,
            init,
            lifetime: Lifetime::FOREVER,
        };
        let tables =
            [Table { spec, rows: data.items().into(), kind: TableKind::Shared, step_keys: 0 }];
        Ok(Box::new(Self { settings: settings.clone(), model, data, tables }))
    }

    fn width(&self) -> usize {
        self.model.factors as usize
    }
}

fn tensors(items: u32, width: usize) -> Vec<Tensor> {
    let dimensions = vec![items as usize, width];
    vec![Tensor {
        name: TENSOR_NAME.into(),
        dimensions,
        table: 0,
        rows: Some(0..items),
        columns: 0..width,
    }]
}

/// In the model's own order.
pub fn read_rows(model: &SavedRecommender, width: usize) -> Result<Vec<f32>> {
    let items = model.rows()[saved::ITEMS];
    // Scoring keeps two more copies of the rows.
    model.check_fits(2 * items as usize * width * size_of::<f32>())?;
    let tables = model.tables(tensors(items, width), [(items as usize, width)])?;
    model.check_finite(&tables)?;
    let [rows] = tables;
    Ok(rows)
}

impl Workload for Job {
    fn data(&self) -> &dyn Data {
        &self.data
    }

    fn with_data(&self, settings: &Settings, data: Dataset) -> Result<Box<dyn Workload>> {
        Self::boxed(settings, data)
    }

    fn check(&self, resumes: bool) -> Result<Vec<Notice>> {
        for path in self.settings.train.init_from.iter().filter(|_| !resumes) {
            SavedRecommender::open_for_warm_start(path, &self.settings, &[SCHEMA])?;
        }
        sparsemill_ranking::check(&self.settings, &self.data, resumes)
    }

    fn train(&self, worker: Worker, _: Engine) -> Result<()> {
        let solver = Solver::new(&self.data, self.model.balance, self.model.l2);
        worker.run(AllData(self.data.train_items().len() as u64), (solver, None), sampled_steps)
    }

    fn evaluate_saved(&self, model: &SavedModel, host: &dyn Host) -> Result<Metrics> {
        let (model, width) = (&SavedRecommender::new(model)?, self.width());
        sparsemill_ranking::evaluate_saved_vectors(
            (&self.settings, &self.data),
            model,
            host,
            |data| {
                Ok(EaseScorer::new(
                    model.rows_for((data, saved::ITEMS), &read_rows(model, width)?)?,
                    width,
                ))
            },
        )
    }
}

impl Model for Job {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn tables(&self) -> &[Table] {
        &self.tables
    }

    fn data_identity(&self) -> DataIdentity {
        self.data.identity()
    }

    fn share(&self, _: u32) -> Share {
        Share { groups: 1, owned_keys: 0..self.data.users() }
    }

    fn host_bytes(&self, _: &Share, threads: usize) -> u64 {
        let evaluation = 3 * self.data.items() as usize * self.width() * size_of::<f32>();
        evaluation.max(Solver::memory_bytes(&self.data, self.width(), threads)) as u64
    }

    fn gpu_bytes(&self) -> usize {
        0
    }

    /// A warm start takes only the earlier model's history, since a few iterations solve it afresh.
    fn first_rows(&self, _: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
        Ok(())
    }

    fn evaluate(
        &self,
        Assignment { level, .. }: Assignment,
        weights: &mut dyn ReadRows,
        team: &mut Team,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        let Self { settings, data, .. } = self;
        let scorer = &EaseScorer::new(weights.read(0, 0..data.items())?, self.width());
        sparsemill_ranking::evaluate(
            settings,
            data,
            scorer,
            0..data.users(),
            level,
            team,
            may_go_on,
        )
    }

    fn tensors(&self, _: Range<u32>) -> Vec<Tensor> {
        tensors(self.data.items(), self.width())
    }

    fn save(&self, run: &Path, epoch: u32, weights: &mut dyn ReadRows, _: &mut Team) -> Result<()> {
        saved::write(run, (&self.settings, &self.data), epoch, (&self.tensors(0..0), weights))
    }
}
