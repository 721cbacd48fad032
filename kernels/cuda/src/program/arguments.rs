//! The arguments of the kernels that are the same for every model.

use sparsemill_kernels::Method;

use crate::cuda_structs;
use crate::driver::Ptr;

cuda_structs! {
    struct Table {
        rows: Ptr<f32>,
        stride: u64,
    }

    struct Rule {
        method: u32,
        gradient_scale: f32,
        weight_decay: f32,
        lr: f32,
        /// The momentum, or one minus each of Adam's betas.
        shares: [f32; 2],
        eps: f32,
        padding: u32,
    }

    struct Dropout {
        stream: u64,
        dropped_below: u32,
        scale: f32,
    }

    /// Some columns of some rows, and a value for each.
    struct RowList {
        table: Table,
        synced: Table,
        slots: Ptr<u32>,
        values: Ptr<f32>,
        count: u64,
        first_column: u32,
        columns: u32,
    }

    /// That a row of gradients is for a slot.
    struct Term {
        slot: u32,
        row: u32,
    }

    struct Applying {
        table: Table,
        gradients: Table,
        /// Sorted.
        terms: Ptr<Term>,
        count: u64,
        rule: Rule,
    }

    /// A run of logits, the held-out item's first.
    struct Candidates {
        first: u32,
        count: u32,
    }

    struct Ranking {
        lists: Ptr<Candidates>,
        logits: Ptr<f32>,
        ranks: Ptr<u32>,
        count: u64,
    }
}

/// In the order of the numbers in [`Rule::method`].
pub const METHODS: [&str; 5] = ["SGD", "MOMENTUM", "ADAGRAD", "ADAM", "ROWWISE_ADAGRAD"];

impl From<sparsemill_kernels::Rule> for Rule {
    fn from(rule: sparsemill_kernels::Rule) -> Self {
        let (method, lr, shares, eps) = match rule.method {
            Method::Sgd(sgd) => (0, sgd.lr, [0.0; 2], 0.0),
            Method::Momentum(momentum) => (1, momentum.lr, [momentum.momentum, 0.0], 0.0),
            Method::Adagrad(adagrad) => (2, adagrad.lr, [0.0; 2], adagrad.eps),
            Method::Adam(adam) => (3, adam.step_size, adam.new_share, adam.eps),
            Method::RowwiseAdagrad(adagrad) => (4, adagrad.lr, [0.0; 2], adagrad.eps),
        };
        let (gradient_scale, weight_decay) = (rule.gradient_scale, rule.weight_decay);
        Self { method, gradient_scale, weight_decay, lr, shares, eps, padding: 0 }
    }
}

impl From<Option<sparsemill_kernels::Dropout>> for Dropout {
    fn from(dropout: Option<sparsemill_kernels::Dropout>) -> Self {
        let (stream, dropped_below, scale) = dropout
            .map_or((0, 0, 1.0), |drop| (drop.stream.state(), drop.dropped_below, drop.scale));
        Self { stream, dropped_below, scale }
    }
}
