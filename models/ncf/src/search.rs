//! The settings that `tune` tries for NCF's kinds.

use sparsemill_family::{SearchSpace, SearchValues};

const RATES: (&str, &[&str]) = ("train.lr", &["0.003", "0.001", "0.01", "0.0003", "0.03"]);
const FACTORS: (&str, &[&str]) = ("model.factors", &["64", "32", "128", "16", "192", "8"]);
const PENALTIES: (&str, &[&str]) =
    ("train.embedding_l2", &["0.006", "0.002", "0.02", "0.0", "0.06"]);
const NEGATIVES: (&str, &[&str]) = ("data.negatives", &["8", "4", "16"]);
const LAYERS: (&str, &[&str]) = ("model.layers", &["[128, 64, 32]", "[64, 32, 16, 8]"]);
const SCHEDULE: (&str, &[&str]) = ("train.schedule", &["linear"]);
const EPOCHS: (&str, &[&str]) = ("train.epochs", &["20", "12", "30", "7", "50", "4"]);

const OF_PRODUCTS: SearchValues = &[RATES, PENALTIES, FACTORS, NEGATIVES, SCHEDULE, EPOCHS];
const OF_TOWERS: SearchValues = &[RATES, PENALTIES, FACTORS, LAYERS, NEGATIVES, SCHEDULE, EPOCHS];

pub const SPACES: [SearchSpace; 4] = [
    SearchSpace::new(
        "mf",
        &[
            &[("model.factors", "64"), ("train.lr", "0.003"), ("train.embedding_l2", "0.006")],
            &[("train.schedule", "linear")],
        ],
        OF_PRODUCTS,
    ),
    SearchSpace::new("neumf", &[], OF_TOWERS),
    SearchSpace::new("gmf", &[], OF_PRODUCTS),
    SearchSpace::new("mlp", &[], OF_TOWERS),
];
