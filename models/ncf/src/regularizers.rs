//! What a training step adds to the plain loss.

use sparsemill_core::settings::Settings;
use sparsemill_kernels::Dropout;

use crate::settings::NcfSettings;

#[derive(Clone, Copy, Debug, Default)]
pub struct Regularizers {
    pub dropout: Option<Dropout>,
    pub embedding_l2: f32,
}

impl Regularizers {
    pub fn of(Settings { train, .. }: &Settings, model: &NcfSettings, epoch: u32) -> Self {
        let dropout = Dropout::new(model.dropout, train.seed, epoch);
        Self { dropout, embedding_l2: train.embedding_l2 as f32 }
    }
}
