//! Between wire messages and the checked types that the rest of the system uses.

use std::ops::Range;

use sparsemill_core::job::{EpochWork, Evaluation, RankCounts, Report, Spread, Traffic};
use sparsemill_core::settings::Optimizer;
use sparsemill_core::{Failure, FailureKind};
use sparsemill_store::{RowInit, TableSpec};

use crate::wire::{self, failure, optimizer, push, report};

const MAX_TABLE_WIDTH: u32 = 1 << 16;

impl From<&Failure> for wire::Failure {
    fn from(failure: &Failure) -> Self {
        let kind = match failure.kind {
            FailureKind::Input => failure::Kind::Input,
            FailureKind::Run => failure::Kind::Run,
            FailureKind::Peer => failure::Kind::Peer,
        };
        Self { kind: kind.into(), message: failure.message.clone() }
    }
}

impl From<wire::Failure> for Failure {
    fn from(failure: wire::Failure) -> Self {
        let kind = match failure.kind() {
            failure::Kind::Input => FailureKind::Input,
            failure::Kind::Run => FailureKind::Run,
            failure::Kind::Peer => FailureKind::Peer,
        };
        Self { kind, message: failure.message }
    }
}

impl From<Report> for wire::Report {
    fn from(report: Report) -> Self {
        let counts = |RankCounts { users, hits }| Some(report::RankCounts { users, hits });
        let phase = match report {
            Report::Ready { data_fingerprint, data, samples } => {
                report::Phase::Ready(report::Ready { data_fingerprint, data, samples })
            }
            Report::Trained(EpochWork { loss_sum, samples, traffic }) => {
                report::Phase::Trained(report::Trained {
                    loss_sum,
                    samples,
                    traffic: Some(traffic.into()),
                })
            }
            Report::Evaluated(Evaluation { k, negatives, model, popularity }) => {
                let (model, popularity) = (counts(model), counts(popularity));
                report::Phase::Evaluated(report::Evaluated { k, negatives, model, popularity })
            }
            Report::Finished => report::Phase::Finished(report::Finished {}),
        };
        Self { phase: Some(phase) }
    }
}

impl wire::Report {
    pub fn into_checked(self) -> Option<Report> {
        let counts = |report::RankCounts { users, hits }| RankCounts { users, hits };
        Some(match self.phase? {
            report::Phase::Ready(report::Ready { data_fingerprint, data, samples }) => {
                Report::Ready { data_fingerprint, data, samples }
            }
            report::Phase::Trained(report::Trained { loss_sum, samples, traffic }) => {
                Report::Trained(EpochWork { loss_sum, samples, traffic: traffic?.into_checked()? })
            }
            report::Phase::Evaluated(report::Evaluated { k, negatives, model, popularity }) => {
                let (model, popularity) = (counts(model?), counts(popularity?));
                Report::Evaluated(Evaluation { k, negatives, model, popularity })
            }
            report::Phase::Finished(_) => Report::Finished,
        })
    }
}

impl From<Traffic> for report::Traffic {
    fn from(traffic: Traffic) -> Self {
        let spread = |Spread { count, sum, max }| Some(report::Spread { count, sum, max });
        let Traffic {
            bytes, requests, rows_pulled, rows_pushed, wait_seconds, cache_fetches, ..
        } = traffic;
        let (staleness, cache_age) = (spread(traffic.staleness), spread(traffic.cache_age));
        Self {
            bytes,
            requests,
            rows_pulled,
            rows_pushed,
            wait_seconds,
            staleness,
            cache_age,
            cache_fetches,
        }
    }
}

impl report::Traffic {
    fn into_checked(self) -> Option<Traffic> {
        let spread = |report::Spread { count, sum, max }| Spread { count, sum, max };
        let Self { bytes, requests, rows_pulled, rows_pushed, wait_seconds, cache_fetches, .. } =
            self;
        let (staleness, cache_age) = (spread(self.staleness?), spread(self.cache_age?));
        Some(Traffic {
            bytes,
            requests,
            rows_pulled,
            rows_pushed,
            wait_seconds,
            staleness,
            cache_age,
            cache_fetches,
        })
    }
}

impl wire::CreateTableRequest {
    pub fn new(header: wire::Header, spec: &TableSpec) -> Self {
        let (kind, [beta1, beta2], eps) = match spec.optimizer {
            Optimizer::Sgd => (optimizer::Kind::Sgd, [0.0; 2], 0.0),
            Optimizer::Momentum { momentum } => (optimizer::Kind::Momentum, [momentum, 0.0], 0.0),
            Optimizer::Adagrad { eps } => (optimizer::Kind::Adagrad, [0.0; 2], eps),
            Optimizer::Adam { betas, eps } => (optimizer::Kind::Adam, betas, eps),
            Optimizer::SparseAdam { betas, eps } => (optimizer::Kind::SparseAdam, betas, eps),
        };
        let (weight_decay, RowInit { seed, std, .. }) = (spec.weight_decay, spec.init);
        let (random_columns, first_column) =
            (spec.init.random_columns as u32, spec.init.first_column as u32);
        Self {
            header: Some(header),
            name: spec.name.clone(),
            width: spec.width as u32,
            optimizer: Some(wire::Optimizer { kind: kind.into(), beta1, beta2, eps, weight_decay }),
            init: Some(wire::RowInit { seed, std, random_columns, first_column }),
        }
    }

    /// The table described, or what is wrong with the description.
    pub fn spec(&self) -> Result<TableSpec, String> {
        let (optimizer, init) = (self.optimizer.unwrap_or_default(), self.init.unwrap_or_default());
        let is_amount = |number: f32| number.is_finite() && number >= 0.0;
        require(!self.name.is_empty(), "a table needs a name")?;
        let widths = format!("a table's width is from 1 to {MAX_TABLE_WIDTH}");
        require((1..=MAX_TABLE_WIDTH).contains(&self.width), &widths)?;
        require(init.std == 0.0 || init.random_columns > 0, "std needs random_columns above 0")?;
        require(is_amount(init.std), "std is finite, and 0 or more")?;
        require(is_amount(optimizer.weight_decay as f32), "weight_decay is finite, and 0 or more")?;
        Ok(TableSpec {
            name: self.name.clone(),
            width: self.width as usize,
            optimizer: checked_optimizer(optimizer)?,
            weight_decay: optimizer.weight_decay,
            init: RowInit {
                seed: init.seed,
                std: init.std,
                random_columns: init.random_columns as usize,
                first_column: init.first_column as usize,
            },
        })
    }
}

impl push::Kind {
    /// The floats of a row with its state that a push of this kind carries.
    pub fn floats_of(self, spec: &TableSpec) -> Range<usize> {
        match self {
            Self::Gradient | Self::Add => 0..spec.width,
            Self::Assign => 0..spec.stride(),
            Self::AssignState => spec.width..spec.stride(),
        }
    }
}

fn checked_optimizer(optimizer: wire::Optimizer) -> Result<Optimizer, String> {
    let (betas, eps) = ([optimizer.beta1, optimizer.beta2], optimizer.eps);
    require(
        betas.iter().all(|beta| (0.0..1.0).contains(beta)),
        "betas are at least 0 and below 1",
    )?;
    let kind = optimizer::Kind::try_from(optimizer.kind).map_err(|_| "unknown optimizer kind")?;
    let has_eps = !matches!(kind, optimizer::Kind::Sgd | optimizer::Kind::Momentum);
    require(!has_eps || (eps > 0.0 && (eps as f32).is_normal()), "eps is above 0")?;
    Ok(match kind {
        optimizer::Kind::Sgd => Optimizer::Sgd,
        optimizer::Kind::Momentum => Optimizer::Momentum { momentum: betas[0] },
        optimizer::Kind::Adagrad => Optimizer::Adagrad { eps },
        optimizer::Kind::Adam => Optimizer::Adam { betas, eps },
        optimizer::Kind::SparseAdam => Optimizer::SparseAdam { betas, eps },
    })
}

fn require(holds: bool, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule.to_owned()) }
}
