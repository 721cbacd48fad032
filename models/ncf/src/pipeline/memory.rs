//! What a later stage holds, and how much memory that takes.

use sparsemill_core::Result;
use sparsemill_core::settings::{Settings, Stage};
use sparsemill_cuda::GpuRequest;

use super::stage::StageAssignment;
use crate::settings::NcfSettings;

pub fn describe_layers(settings: &Settings, stage: &Stage) -> String {
    let layers = Vec::from_iter(stage.layers.clone().map(|layer| format!("mlp.{layer}")));
    let head =
        if stage.layers.end == settings.model.pipeline_layers { " and the head" } else { "" };
    layers.join(", ") + head
}

/// An estimate for one of the stage's processes.
pub fn host_bytes(settings: &Settings, stage: &Stage) -> Result<u64> {
    let (shape, feeders) =
        (NcfSettings::of(settings)?.shape, settings.workers().div_ceil(stage.processes));
    let widest = shape.layers.iter().map(|layer| layer.inputs).fold(shape.row_width(), usize::max);
    // The dense weights in each layout and with their state; and a batch of each worker, with its
    // gradients, as floats and as messages.
    let floats = (5 + 4 * settings.training_threads(1)) * shape.dense_len()
        + 4 * feeders as usize * settings.train.batch_size as usize * widest;
    Ok((floats * size_of::<f32>()) as u64)
}

/// For a process that is number `turn` among the later stages' on its machine.
pub fn gpu_request(
    StageAssignment { settings, cluster, .. }: StageAssignment,
    turn: u32,
) -> Result<GpuRequest> {
    let shape = NcfSettings::of(settings)?.shape;
    let batch_groups = settings.groups_per_step().div_ceil(cluster.micro_batches as usize);
    let batch_samples = batch_groups * settings.group_len();
    // The weights and their gradients; and a micro-batch's rows in two staging buffers, and theirs.
    let floats = 2 * shape.dense_len() + 3 * (batch_groups + batch_samples) * shape.row_width();
    Ok(GpuRequest {
        turn,
        batch_groups,
        batch_samples,
        rows: vec![batch_groups, batch_samples],
        dense_weights: shape.dense_len(),
        is_split: cluster.stages.len() > 1,
        bytes: floats * size_of::<f32>(),
    })
}
