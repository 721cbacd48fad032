//! What the host and the kernels both know. The C++ declarations are generated from these, so the
//! two sides cannot disagree about a type.

use bytemuck::{Pod, Zeroable};
use sparsemill_kernels::{EpochDraws, Method, Regularizers};

use crate::driver::Ptr;

pub trait CType {
    fn declare(name: &str) -> String;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl CType for $number {
            fn declare(name: &str) -> String {
                format!("{} {name}", stringify!($number))
            }
        }
    )*};
}

numbers!(i32, u32, u64, f32, f64);

impl<T: CType> CType for Ptr<T> {
    fn declare(name: &str) -> String {
        T::declare(&format!("*{name}"))
    }
}

impl<T: CType, const N: usize> CType for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

macro_rules! structs {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

            impl CType for $name {
                fn declare(name: &str) -> String {
                    format!("{} {name}", stringify!($name))
                }
            }
        )*

        pub fn declarations() -> String {
            [$(format!(
                "struct {name} {{ {}; }};\nstatic_assert(sizeof({name}) == {});\n",
                [$(<$type>::declare(stringify!($field))),*].join("; "),
                size_of::<$name>(),
                name = stringify!($name),
            )),*]
            .concat()
        }
    };
}

structs! {
    struct Table {
        rows: Ptr<f32>,
        stride: u64,
    }

    /// The summed gradients of the rows that a step touches. See `sums.cuh`.
    struct Sums {
        /// For each slot, one more than its place, or 0. A dense row's place is its number.
        places: Ptr<u32>,
        /// For each place.
        slots: Ptr<u32>,
        values: Ptr<u64>,
    }

    struct Group {
        serial: u64,
        /// A slot.
        user: u32,
        /// Those that count: all, or only the positive.
        samples: u32,
    }

    struct Penalties {
        dropout_stream: u64,
        dropped_below: u32,
        dropout_scale: f32,
        embedding_l2: f32,
        padding: u32,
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

    struct Rules {
        of: [Rule; 3],
    }

    struct Draws {
        len: u64,
        keys: [u64; 6],
        negatives: u64,
        low_bits: u32,
        high_bits: u32,
        max_retries: u64,
    }

    /// What changes from step to step, and so is kept in device memory.
    struct Plan {
        /// From 1 in each epoch.
        number: u64,
        penalties: Penalties,
        /// These are for steps that sample on the device.
        rules: Rules,
        draws: Draws,
        first_position: u64,
    }

    struct Progress {
        /// Of the steps that have ended since it was last taken.
        loss: f64,
        /// In fixed point.
        step_loss: u64,
        /// The number of the first step that did, or 0. From then on nothing is updated.
        diverged_at: u64,
        /// Places taken in the users' and the items' sums, during the claims and after them.
        claimed: [u32; 2],
        touched: [u32; 2],
        /// Picks the next plan.
        steps: u64,
    }

    struct Step {
        tables: [Table; 3],
        sums: [Sums; 3],
        groups: Ptr<Group>,
        /// A slot for each sample.
        items: Ptr<u32>,
        plan: Ptr<Plan>,
        progress: Ptr<Progress>,
        group_count: u32,
        /// What 1 is in fixed point.
        fixed_scale: f32,
    }

    struct Update {
        step: Step,
        rules: Rules,
    }

    struct Scoring {
        step: Step,
        logits: Ptr<f32>,
    }

    struct Interactions {
        offsets: Ptr<u64>,
        items: Ptr<u32>,
        /// The user of each interaction.
        owners: Ptr<u32>,
        users: u32,
        catalogue: u32,
    }

    struct Sampling {
        step: Step,
        interactions: Interactions,
        plans: Ptr<Plan>,
    }

    struct Flattening {
        step: Step,
        flat: Ptr<f32>,
        /// The head's weights and then its bias, with defaults for those that the model lacks.
        head: Ptr<f32>,
        is_training: u64,
    }

    /// Some groups of a batch on their way through a wide tower.
    struct Chunk {
        /// With those groups only.
        step: Step,
        /// The first layer's two inputs, and later their gradients.
        inputs: [Ptr<f32>; 2],
        top: Ptr<f32>,
        head: Ptr<f32>,
        /// The loss's gradient in each logit; when scoring, the logits.
        errors: Ptr<f32>,
        strip_groups: i32,
        padding: u32,
    }

    struct Activation {
        chunk: Chunk,
        outputs: Ptr<f32>,
        /// Of the user's half of the first layer.
        user_outputs: Ptr<f32>,
        /// The gradient in the next layer's input.
        slopes: Ptr<f32>,
        flat: Ptr<f32>,
        layer: i32,
        width: i32,
        /// Negative if there is no bias.
        bias_at: i32,
        padding: u32,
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
pub const METHODS: [&str; 4] = ["SGD", "MOMENTUM", "ADAGRAD", "ADAM"];

impl From<sparsemill_kernels::Rule> for Rule {
    fn from(rule: sparsemill_kernels::Rule) -> Self {
        let (method, lr, shares, eps) = match rule.method {
            Method::Sgd(sgd) => (0, sgd.lr, [0.0; 2], 0.0),
            Method::Momentum(momentum) => (1, momentum.lr, [momentum.momentum, 0.0], 0.0),
            Method::Adagrad(adagrad) => (2, adagrad.lr, [0.0; 2], adagrad.eps),
            Method::Adam(adam) => (3, adam.step_size, adam.new_share, adam.eps),
        };
        let (gradient_scale, weight_decay) = (rule.gradient_scale, rule.weight_decay);
        Self { method, gradient_scale, weight_decay, lr, shares, eps, padding: 0 }
    }
}

impl From<Regularizers> for Penalties {
    fn from(Regularizers { dropout, embedding_l2 }: Regularizers) -> Self {
        let (dropout_stream, dropped_below, dropout_scale) = dropout
            .map_or((0, 0, 1.0), |drop| (drop.stream.state(), drop.dropped_below, drop.scale));
        Self { dropout_stream, dropped_below, dropout_scale, embedding_l2, padding: 0 }
    }
}

impl From<EpochDraws> for Draws {
    fn from(draws: EpochDraws) -> Self {
        let EpochDraws { groups: len, keys, low_bits, high_bits, .. } = draws;
        let (negatives, max_retries) = (draws.negatives.state(), draws.max_retries.into());
        Self { len, keys, negatives, low_bits, high_bits, max_retries }
    }
}
