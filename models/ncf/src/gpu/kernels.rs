//! The name and the argument of each of NCF's kernels.

use sparsemill_cuda::cuda_kernels;

use super::arguments::{
    Activation, Chunk, Flattening, Interactions, Sampling, Scoring, Step, Update,
};

cuda_kernels! {
    struct StepKernels {
        find_owners: Interactions,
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
        add_dense_gradients: Flattening,
        wide_gather: Chunk,
        wide_activate: Activation,
        wide_deactivate: Activation,
        wide_logits: Chunk,
        wide_loss: Chunk,
        wide_head_gradients: Chunk,
        wide_scatter: Chunk,
    }
}
