//! Between wire messages and the checked types that the rest of the system uses.

use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sparsemill_core::settings::{Lifetime, Optimizer};
use sparsemill_core::{Failure, FailureKind, Result, Signal};
use sparsemill_store::{RowInit, TableSpec};

use crate::wire::{self, failure, optimizer, push};

const MAX_TABLE_WIDTH: u32 = 1 << 16;
const MAX_NAME_BYTES: usize = 256;
const FAILURE_KINDS: [(FailureKind, failure::Kind); 8] = [
    (FailureKind::Run, failure::Kind::Run),
    (FailureKind::Input, failure::Kind::Input),
    (FailureKind::Peer, failure::Kind::Peer),
    (FailureKind::Elsewhere, failure::Kind::Elsewhere),
    (FailureKind::Dismissed, failure::Kind::Dismissed),
    (FailureKind::Stopped(Signal::Interrupt), failure::Kind::Sigint),
    (FailureKind::Stopped(Signal::Terminate), failure::Kind::Sigterm),
    (FailureKind::Stopped(Signal::Hangup), failure::Kind::Sighup),
];

impl From<&Failure> for wire::Failure {
    fn from(failure: &Failure) -> Self {
        let found = FAILURE_KINDS.into_iter().find(|(kind, _)| *kind == failure.kind);
        Self { kind: found.unwrap_or(FAILURE_KINDS[0]).1.into(), message: failure.message.clone() }
    }
}

impl From<wire::Failure> for Failure {
    fn from(failure: wire::Failure) -> Self {
        let found = FAILURE_KINDS.into_iter().find(|(_, kind)| *kind == failure.kind());
        Self { kind: found.unwrap_or(FAILURE_KINDS[0]).0, message: failure.message }
    }
}

impl wire::Numbered {
    /// What cannot be written is sent empty, and refused by the reader.
    pub fn new(number: u64, content: &impl Serialize) -> Self {
        Self { number, json: serde_json::to_vec(content).unwrap_or_default().into() }
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.json).map_err(|cause| {
            Failure::run(format!(
                "a message cannot be read ({cause}); run the same release everywhere"
            ))
        })
    }
}

impl wire::CreateTableRequest {
    pub fn new(header: wire::Header, spec: &TableSpec) -> Self {
        let (kind, [beta1, beta2], eps) = match spec.optimizer {
            Optimizer::Sgd => (optimizer::Kind::Sgd, [0.0; 2], 0.0),
            Optimizer::Momentum { momentum } => (optimizer::Kind::Momentum, [momentum, 0.0], 0.0),
            Optimizer::Adagrad { eps } => (optimizer::Kind::Adagrad, [0.0; 2], eps),
            Optimizer::RowwiseAdagrad { eps } => (optimizer::Kind::RowwiseAdagrad, [0.0; 2], eps),
            Optimizer::Adam { betas, eps } => (optimizer::Kind::Adam, betas, eps),
            Optimizer::SparseAdam { betas, eps } => (optimizer::Kind::SparseAdam, betas, eps),
        };
        let (weight_decay, RowInit { seed, std, .. }) = (spec.weight_decay, spec.init);
        let (random_columns, first_column) =
            (spec.init.random_columns as u32, spec.init.first_column as u32);
        let Lifetime { min_count, expire_after } = spec.lifetime;
        Self {
            header: Some(header),
            name: spec.name.clone(),
            width: spec.width as u32,
            optimizer: Some(wire::Optimizer { kind: kind.into(), beta1, beta2, eps, weight_decay }),
            init: Some(wire::RowInit { seed, std, random_columns, first_column }),
            lifetime: Some(wire::Lifetime { min_count, expire_after }),
        }
    }

    /// The table described, or what is wrong with the description.
    pub fn spec(&self) -> Result<TableSpec, String> {
        let (optimizer, init) = (self.optimizer.unwrap_or_default(), self.init.unwrap_or_default());
        let is_amount = |number: f32| number.is_finite() && number >= 0.0;
        let names = format!("a table's name has from 1 to {MAX_NAME_BYTES} bytes");
        require((1..=MAX_NAME_BYTES).contains(&self.name.len()), &names)?;
        let widths = format!("a table's width is from 1 to {MAX_TABLE_WIDTH}");
        require((1..=MAX_TABLE_WIDTH).contains(&self.width), &widths)?;
        require(init.std == 0.0 || init.random_columns > 0, "std needs random_columns above 0")?;
        require(is_amount(init.std), "std is finite, and 0 or more")?;
        require(is_amount(optimizer.weight_decay as f32), "weight_decay is finite, and 0 or more")?;
        let wire::Lifetime { min_count, expire_after } = self.lifetime.unwrap_or_default();
        let [most_count, most_steps] = [Lifetime::MAX_MIN_COUNT, Lifetime::MAX_EXPIRE_AFTER];
        require(min_count <= most_count, &format!("min_count is at most {most_count}"))?;
        require(expire_after <= most_steps, &format!("expire_after is at most {most_steps}"))?;
        Ok(TableSpec {
            name: self.name.clone(),
            width: self.width as usize,
            optimizer: checked_optimizer(optimizer)?,
            weight_decay: optimizer.weight_decay,
            lifetime: Lifetime { min_count: min_count.max(1), expire_after },
            init: RowInit {
                seed: init.seed,
                std: init.std,
                random_columns: init.random_columns as usize,
                first_column: init.first_column as usize,
            },
        })
    }
}

impl wire::Push {
    pub fn is_finite(&self) -> bool {
        const EXPONENT: u32 = 0xFF << 23;
        let words = self.values.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
        words.fold(true, |all, word| all & (word & EXPONENT != EXPONENT))
    }
}

impl wire::Staleness {
    /// A young row moves fastest, and all its copies make the same first move. So a copy may lack
    /// only one in this many of the updates that the row has had.
    pub const UPDATES_PER_MISSING_UPDATE: u32 = 10;

    /// How many updates a copy may lack of a row that has had `updates`.
    #[inline]
    pub fn limit(self, updates: u32) -> u32 {
        self.bound.min(updates / Self::UPDATES_PER_MISSING_UPDATE)
    }

    /// Whether such a row gets notices. Otherwise a cache fetches it for every round.
    #[inline]
    pub fn gets_notices(self, updates: u32) -> bool {
        self.limit(updates) >= self.writers
    }
}

impl push::Kind {
    /// The floats of a row with its state that a push of this kind carries.
    pub fn floats_of(self, spec: &TableSpec) -> Range<usize> {
        match self {
            Self::Gradient | Self::Add => 0..spec.width,
            Self::Assign => 0..spec.stride(),
            Self::AssignState => spec.width..spec.stride(),
            Self::Sight => 0..0,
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
        optimizer::Kind::RowwiseAdagrad => Optimizer::RowwiseAdagrad { eps },
        optimizer::Kind::Adam => Optimizer::Adam { betas, eps },
        optimizer::Kind::SparseAdam => Optimizer::SparseAdam { betas, eps },
    })
}

fn require(holds: bool, rule: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(rule.to_owned()) }
}
