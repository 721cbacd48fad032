//! The `model` section of `sage`, and its defaults.

use sparsemill_core::settings::check::{count, fraction, positive, valid};
use sparsemill_core::settings::{
    DataSettings, Defaults, FamilySchema, MAX_FANOUT, ModelOutline, Resolver, Section, Task,
    TrainSettings,
};
use sparsemill_core::{Result, section};
use sparsemill_family::SearchSpace;

pub const SCHEMA: FamilySchema =
    FamilySchema { task: Task::Nodes, kinds: &["sage"], keys: Keys::KEYS, defaults, check };

pub const NODE_TENSOR: &str = "node.weight";
const MAX_HOPS: usize = 8;
const MAX_WIDTH: u32 = 16_384;

section! {
    #[derive(Clone, Debug)]
    pub struct Keys in "model" {
        /// The hidden widths. The last layer has a column for each class.
        pub layers: Vec<u32> = [256, 256] => valid(
            format!("a list of fewer than {MAX_HOPS} widths from 1 to {MAX_WIDTH}"),
            |widths: &Vec<u32>| widths.len() < MAX_HOPS && widths.iter().all(|it| (1..=MAX_WIDTH).contains(it)),
        ),
        /// From the nodes that are classified outwards.
        pub fanout: Vec<u32> = [15, 10, 5] => valid(
            format!("a list of numbers from 1 to {MAX_FANOUT}"),
            |counts: &Vec<u32>| counts.iter().all(|count| (1..=MAX_FANOUT).contains(count)),
        ),
        pub dropout: f64 = 0.5 => fraction(),
        /// These two are for the rows that a graph with no features learns.
        pub factors: u32 = 64 => count(1..=4096),
        pub init_std: f64 = 0.1 => positive(),
    }
}

fn defaults(_: &str, _: Option<&str>) -> Defaults {
    &[
        ("data.holdout", "10%"),
        ("train.epochs", "10"),
        ("train.batch_size", "512"),
        ("train.lr", "0.003"),
        // Every step changes every weight, and is long beside the wait for the other workers.
        ("cluster.consistency", "bsp"),
        // Nodes with many edges are in most batches, and fetching features is most of the traffic.
        ("cluster.cache.policy", "lfu"),
        ("cluster.cache.capacity", "256MiB"),
    ]
}

fn check(
    job: &mut Resolver,
    kind: &'static str,
    _: &DataSettings,
    train: &TrainSettings,
) -> Result<ModelOutline> {
    let Keys { layers, fanout, .. } = job.read()?;
    if fanout.len() != layers.len() + 1 {
        let expected = format!(
            "{} numbers, one for each of model.layers and one for the last layer",
            layers.len() + 1
        );
        return Err(job.must_be("model.fanout", expected));
    }
    if train.init_from.len() > 1 {
        return Err(job.must_be("train.init_from", "one model for model.kind sage"));
    }
    let of_layer = |at| [format!("layer.{at}.weight"), format!("layer.{at}.bias")];
    Ok(ModelOutline {
        kind,
        group_len: 1,
        pipeline_layers: 0,
        sample_fields: &["node", "label"],
        tensor_names: (0..fanout.len()).flat_map(of_layer).collect(),
    })
}

pub const SEARCH: [SearchSpace; 1] = [SearchSpace::new(
    "sage",
    &[],
    &[
        ("train.weight_decay", &["0.0005", "0.005", "0.00005", "0.02", "0.0"]),
        ("train.lr", &["0.01", "0.003", "0.001"]),
        ("model.dropout", &["0.2", "0.5", "0.0", "0.7"]),
        ("train.schedule", &["linear"]),
    ],
)];
