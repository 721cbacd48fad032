//! A worker's samples, as its training loop takes them.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_kernels::{Rows, SimdLevel, Team};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::DebugSamples;

use crate::batch::Batch;
use crate::cpu::Network;
use crate::job::Job;
use crate::sample::Sampler;
use crate::shape::{DENSE, ITEMS, USERS};

pub struct Samples<'a> {
    job: &'a Job,
    level: SimdLevel,
    pub sampler: Sampler<'a>,
}

impl<'a> Samples<'a> {
    pub fn new(job: &'a Job, rank: u32, level: SimdLevel) -> Result<Self> {
        let (negatives, seed) = (job.settings.data.negatives, job.settings.train.seed);
        Ok(Self {
            job,
            level,
            sampler: Sampler::new(&job.data, job.users_of(rank), negatives, seed)?,
        })
    }
}

impl sparsemill_worker::Sampler for Samples<'_> {
    type Batch = Batch;

    fn samples(&self) -> u64 {
        self.sampler.samples()
    }

    fn begin_epoch(&mut self, epoch: u32, team: &mut Team) {
        self.sampler.begin_epoch(epoch, team);
    }

    fn fill(&self, positions: Range<u64>, batch: &mut Batch) {
        self.sampler.fill(positions, batch);
    }

    fn debug_samples(&self, batch: &Batch, weights: &mut dyn ReadRows) -> Result<DebugSamples> {
        let (data, shape, mut samples) =
            (&self.job.data, &self.job.model.shape, DebugSamples::default());
        let (users, items) =
            (weights.gather(USERS, &batch.users)?, weights.gather(ITEMS, &batch.items)?);
        let (mut network, width) =
            (Network::new(self.level, shape, batch.group_len), shape.row_width());
        network.load(&weights.read(DENSE, 0..shape.dense_rows() as u32)?);
        for (group, (&user, row)) in batch.users.iter().zip(users.chunks(width)).enumerate() {
            let first = (group * batch.group_len) as u32;
            let places = Vec::from_iter((first..).take(batch.samples_in(group)));
            let mut logits = vec![0.0; places.len()];
            network.score(row, Rows::new(&items, width, width), &places, &mut logits);
            for (place, logit) in places.into_iter().zip(logits.into_iter().map(f64::from)) {
                let miss = if place == first { -logit } else { logit };
                samples.fields.push(vec![
                    data.user_id(user).into(),
                    data.item_id(batch.items[place as usize]).into(),
                    u8::from(place == first).to_string(),
                    ((1.0 / (1.0 + (-logit).exp())) as f32).to_string(),
                ]);
                samples.loss_sum += miss.max(0.0) + (-miss.abs()).exp().ln_1p();
            }
        }
        Ok(samples)
    }
}
