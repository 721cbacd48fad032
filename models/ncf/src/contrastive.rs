//! `mf` under `softmax`, `bpr` or weights, on negatives that each step shares.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::permutation::Permutation;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::Loss;
use sparsemill_kernels::Team;
use sparsemill_nn::{
    Backend, Contrast, Inputs, NegativeSampler, Network, Positive, Tensor, loss_of,
};
use sparsemill_ranking::{LossWeights, interactions_of};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::DebugSamples;

use crate::job::Job;
use crate::shape::{ITEMS, USERS};

#[derive(Clone, Default)]
pub struct Batch {
    users: Vec<u32>,
    /// Each user's positive, and then the negatives.
    items: Vec<u32>,
    contrast: Contrast,
}

impl sparsemill_worker::Batch for Batch {
    type Key = u32;

    fn samples(&self) -> u64 {
        let negatives =
            if self.contrast.loss == Loss::Bce { self.contrast.listed.len() } else { 0 };
        (self.users.len() + negatives) as u64
    }

    fn keys(&self, table: usize) -> &[u32] {
        [&self.users, &self.items][table]
    }
}

impl Network for Job {
    type Batch = Batch;

    fn backward(
        &self,
        nn: &mut dyn Backend,
        Inputs { batch, rows, places }: Inputs<Batch>,
        gradients: &[Tensor],
    ) -> Result<()> {
        let (positives, negatives) = places[ITEMS].split_at(batch.users.len());
        let sides = [(USERS, places[USERS]), (ITEMS, positives), (ITEMS, negatives)];
        let [users, positives, negatives] =
            sides.map(|(table, places)| nn.gather(rows[table], places));
        let (vectors @ [users, positives, _], shape) =
            ([users?, positives?, negatives?], &self.model.shape);
        // A user's bias changes no ranking. A 1 in its place adds the item's bias to the product.
        let bias = shape.row_bias.then_some(shape.factors);
        bias.iter().try_for_each(|&column| nn.fill_column(users, column, 1.0))?;
        let slopes @ [of_users, of_positives, _] = nn.contrast(&batch.contrast, vectors)?;
        for (column, tensor) in
            bias.iter().flat_map(|&column| [users, of_users, positives].map(|it| (column, it)))
        {
            nn.fill_column(tensor, column, 0.0)?;
        }
        let l2 = self.settings.train.embedding_l2 as f32;
        if l2 > 0.0 {
            nn.penalize(users, l2, of_users)?;
            nn.penalize(positives, l2, of_positives)?;
        }
        let mut pairs = slopes.into_iter().zip(sides);
        pairs.try_for_each(|(slope, (table, places))| {
            nn.scatter_add(slope, places, gradients[table])
        })
    }
}

pub struct Sampler<'a> {
    job: &'a Job,
    interactions: Range<u64>,
    negatives: NegativeSampler,
    weights: LossWeights,
    epoch: u32,
}

impl<'a> Sampler<'a> {
    pub fn new(job @ Job { settings, data, .. }: &'a Job, rank: u32) -> Self {
        Self {
            job,
            interactions: interactions_of(data, &job.users_of(rank)),
            negatives: NegativeSampler::new((settings, rank), data.item_counts(), 1.0, 0.0),
            weights: LossWeights::new(data, 0.0),
            epoch: 0,
        }
    }
}

impl sparsemill_worker::Sampler for Sampler<'_> {
    type Batch = Batch;

    fn samples(&self) -> u64 {
        (self.interactions.end - self.interactions.start) * self.job.settings.group_len() as u64
    }

    fn begin_epoch(&mut self, epoch: u32, _: &mut Team) {
        self.epoch = epoch;
    }

    fn fill(&self, positions: Range<u64>, Batch { users, items, contrast }: &mut Batch) {
        let (Job { settings, data, .. }, Range { start, end }) = (self.job, &self.interactions);
        let stream = Stream::new(settings.train.seed, "order").fork(self.epoch.into()).fork(*start);
        let (order, offsets) = (Permutation::new(end - start, stream), data.train_offsets());
        let mut negatives = self.negatives.begin(contrast, self.epoch, positions.start);
        users.clear();
        items.clear();
        for serial in positions.map(|position| start + order.at(position)) {
            let user = offsets.partition_point(|&offset| offset <= serial) as u32 - 1;
            let at = (serial - offsets[user as usize]) as usize;
            let (item, weight) = (data.history_of(user)[at], self.weights.of(data, user)(at));
            negatives
                .add(data.train_items_of(user), [Positive { item, weight, serial }].into_iter());
            users.push(user);
            items.push(item);
        }
        if !users.is_empty() {
            items.append(&mut negatives.items);
        }
    }

    fn debug_samples(&self, batch: &Batch, weights: &mut dyn ReadRows) -> Result<DebugSamples> {
        let (Job { data, tables, .. }, pairs) = (self.job, batch.users.iter().zip(&batch.items));
        let fields =
            pairs.map(|(&user, &item)| vec![data.user_id(user).into(), data.item_id(item).into()]);
        Ok(DebugSamples {
            fields: fields.collect(),
            loss_sum: loss_of(self.job, batch, tables, weights)?,
        })
    }
}
