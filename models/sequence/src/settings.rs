//! The `model` section of `sasrec`, and its defaults.

use sparsemill_core::settings::check::{count, fraction, non_negative, positive, valid};
use sparsemill_core::settings::{
    DataSettings, Defaults, FamilySchema, Loss, ModelOutline, Resolver, Section, Task,
    TrainSettings,
};
use sparsemill_core::{Result, section};
use sparsemill_family::SearchSpace;
use sparsemill_nn::NegativeSampler;

use crate::block::BlockShape;
use crate::network::ITEMS;

pub const SCHEMA: FamilySchema =
    FamilySchema { task: Task::Ranking, kinds: &["sasrec"], keys: Keys::KEYS, defaults, check };

pub const ITEM_TENSOR: &str = "item.weight";
pub const FULL_BATCH: u32 = 4096;
pub const WARM_START: Defaults =
    &[("train.epochs", "4"), ("train.schedule", "linear"), ("train.lr", "0.002")];

section! {
    #[derive(Clone, Debug)]
    pub struct Keys in "model" {
        pub factors: u32 = 64 => count(1..=2048),
        pub blocks: u32 = 2 => count(1..=128),
        pub heads: u32 = 1 => count(1..=256),
        pub max_length: u32 = 200 => count(1..=8192),
        /// The width of a block's feed-forward layer, in multiples of `factors`.
        pub expansion: u32 = 1 => count(1..=16),
        pub dropout: f64 = 0.2 => fraction(),
        pub temperature: f64 = 0.07 => valid("a number from 0.01 to 10", |value: &f64| (0.01..=10.0).contains(value)),
        pub popularity: f64 = 0.5 => non_negative(),
        pub init_std: f64 = 0.1 => positive(),
    }
}

fn defaults(_: &str, _: Option<&str>) -> Defaults {
    &[
        ("train.loss", "softmax"),
        ("data.negatives", "256"),
        ("train.lr", "0.01"),
        ("train.schedule", "onecycle"),
        ("train.batch_size", "4096"),
        ("train.epochs", "20"),
        ("eval.negatives", "all"),
        // Every step changes every weight of the blocks, and stale gradients make attention unstable.
        ("cluster.consistency", "bsp"),
    ]
}

fn check(
    job: &mut Resolver,
    kind: &'static str,
    data: &DataSettings,
    train: &TrainSettings,
) -> Result<ModelOutline> {
    let keys = job.read::<Keys>()?;
    job.exclude(&["train.embedding_l2"], "to model.kind sasrec, which compares directions only")?;
    NegativeSampler::check(job, data, train.loss)?;
    let (key, expected) = if train.loss != Loss::Softmax {
        ("train.loss", "softmax")
    } else if !keys.factors.is_multiple_of(keys.heads) {
        ("model.heads", "a number that divides model.factors")
    } else if data.has_weights() {
        ("data.columns.weight", "none, as every event counts alike,")
    } else if train.init_from.len() > 1 {
        ("train.init_from", "one model")
    } else {
        let of_block = |block| BlockShape::of(&keys).tensors(ITEMS + 1 + block as usize);
        let names = (0..keys.blocks).flat_map(of_block).map(|tensor| tensor.name);
        return Ok(ModelOutline {
            kind,
            group_len: 1,
            pipeline_layers: 0,
            sample_fields: &["user", "item"],
            tensor_names: [ITEM_TENSOR.into()].into_iter().chain(names).collect(),
        });
    };
    Err(job.must_be(key, format_args!("{expected} for model.kind sasrec")))
}

pub const SEARCH: [SearchSpace; 1] = [SearchSpace {
    needs_order: true,
    // An epoch takes about three of `pooled`'s, and a winner is trained twice.
    min_budget_epochs: 200.0,
    ..SearchSpace::new(
        "sasrec",
        &[&[("train.epochs", "20"), ("eval.patience", "null")]],
        &[
            ("model.dropout", &["0.4", "0.2", "0.1", "0.6"]),
            ("model.temperature", &["0.1", "0.07", "0.05", "0.15"]),
            ("train.epochs", &["40", "20", "10", "80"]),
            ("model.factors", &["128", "64", "32"]),
            ("data.negatives", &["1024", "256"]),
            ("train.lr", &["0.005", "0.01", "0.02"]),
        ],
    )
}];
