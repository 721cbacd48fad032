//! Each kernel's name and argument. The source begins with their declarations, so a definition
//! that takes another type does not compile.

use std::rc::Rc;

use sparsemill_core::Failure;

use super::arguments::{
    Activation, Applying, CType, Chunk, Flattening, Interactions, Ranking, RowList, Sampling,
    Scoring, Step, Update,
};
use crate::driver::{Kernel, Module};

macro_rules! kernels {
    ($(struct $set:ident { $($name:ident: $argument:ty,)* })*) => {$(
        pub struct $set { $(pub $name: Kernel<$argument>,)* }

        impl $set {
            pub(super) fn declarations() -> String {
                [$(format!(
                    "extern \"C\" __global__ void {}({});\n",
                    stringify!($name),
                    <$argument>::declare("")
                )),*]
                .concat()
            }

            pub fn new(module: &Rc<Module>, shared_bytes: usize) -> Result<Self, Failure> {
                Ok(Self { $($name: Kernel::new(module, stringify!($name), shared_bytes)?,)* })
            }
        }
    )*};
}

kernels! {
    struct TableKernels {
        read_rows: RowList,
        take_changes: RowList,
        admit_rows: RowList,
        renew_rows: RowList,
        apply_gradients: Applying,
        rank_first: Ranking,
        find_owners: Interactions,
    }

    struct StepKernels {
        claim_rows: Step,
        sample_batch: Sampling,
        update_rows: Update,
        update_as_planned: Step,
    }

    struct FusedKernels {
        fused_gradients: Step,
        fused_logits: Scoring,
    }

    struct WideKernels {
        flatten_dense: Flattening,
        hand_in_dense: Flattening,
        wide_gather: Chunk,
        wide_activate: Activation,
        wide_deactivate: Activation,
        wide_logits: Chunk,
        wide_loss: Chunk,
        wide_head_gradients: Chunk,
        wide_scatter: Chunk,
    }
}
