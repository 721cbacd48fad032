//! Cuts histories into chunks, and shuffles those. A chunk's positives share one sum of the user's
//! items, so a step's cost does not grow with the length of the histories.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::random::{Stream, scale_below};
use sparsemill_kernels::{Dropout, Team};
use sparsemill_nn::{DRAWING_POWER, NegativeSampler, Positive, Run, loss_of};
use sparsemill_ranking::{LossWeights, confidence};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::DebugSamples;

use crate::chunks::{LEAD_IN, MAX_CHUNK, MAX_CONTEXT, trained_len};
use crate::job::Job;
use crate::network::Batch;

struct Chunk {
    user: u32,
    places: Range<u32>,
    /// The positives of the epoch before it.
    position: u64,
}

pub struct Sampler<'a> {
    job: &'a Job,
    rank: u32,
    negatives: NegativeSampler,
    weights: LossWeights,
    epoch: u32,
    chunks: Vec<Chunk>,
}

impl<'a> Sampler<'a> {
    pub fn new(job @ Job { settings, model, data, .. }: &'a Job, rank: u32) -> Self {
        let scale = model.temperature.recip() as f32;
        Self {
            job,
            rank,
            negatives: NegativeSampler::new(
                (settings, rank),
                data.item_counts(),
                scale,
                DRAWING_POWER,
            ),
            weights: LossWeights::new(data, model.balance),
            epoch: 0,
            chunks: Vec::new(),
        }
    }

    pub fn memory_bytes(users: usize, positives: u64) -> u64 {
        (users as u64 + positives / MAX_CHUNK as u64) * size_of::<Chunk>() as u64
    }

    fn stream(&self, purpose: &str) -> Stream {
        Stream::new(self.job.settings.train.seed, purpose).fork(self.epoch.into())
    }

    /// Adds the entries for `targets`, which are some of the chunk's places. A target's loss does
    /// not depend on where its chunk is cut.
    fn add_run(
        &self,
        chunk: &Chunk,
        targets: Range<usize>,
        entries: (&mut Vec<u32>, &mut Vec<f32>),
        context: Stream,
    ) -> Run {
        let (data, own) = (&self.job.data, chunk.places.start as usize..chunk.places.end as usize);
        let (history, confidences, (items, weights)) =
            (data.history_of(chunk.user), data.weights_of(chunk.user), entries);
        let (start, first) = (items.len(), own.start.saturating_sub(LEAD_IN));
        let mut add = |at: usize, stands_for: f32| {
            items.push(history[at]);
            weights.push(confidences.map_or(stands_for, |all| stands_for * confidence(all[at])));
        };
        let first = if data.has_order() { first } else { targets.start };
        (first..own.end).chain(own.start..targets.start).for_each(|at| add(at, 1.0));
        // Evenly spaced places, from a random start, so that each has the same chance.
        let others = history.len() - own.len();
        let taken = others.min(MAX_CONTEXT);
        let offset =
            scale_below(context.fork(chunk.user.into()).bits(own.start as u64), others as u64)
                as usize;
        for at in (0..taken).map(|nth| (nth * others + offset) / taken) {
            add(if at < own.start { at } else { at + own.len() }, others as f32 / taken as f32);
        }
        Run {
            start,
            targets: start + targets.start - first..start + targets.end - first,
            end: items.len(),
        }
    }
}

impl sparsemill_worker::Sampler for Sampler<'_> {
    type Batch = Batch;

    fn samples(&self) -> u64 {
        self.job.positives_of(self.rank)
    }

    fn begin_epoch(&mut self, epoch: u32, _: &mut Team) {
        if std::mem::replace(&mut self.epoch, epoch) == epoch {
            return;
        }
        self.chunks.clear();
        for user in self.job.users_of(self.rank) {
            let len = trained_len(self.job.data.history_of(user));
            let boundary = |nth: usize| (len * nth / len.div_ceil(MAX_CHUNK)) as u32;
            let chunk = |nth| Chunk { user, places: boundary(nth)..boundary(nth + 1), position: 0 };
            self.chunks.extend((0..len.div_ceil(MAX_CHUNK)).map(chunk));
        }
        let (stream, mut position) = (self.stream("order").fork(self.rank.into()), 0);
        for at in (1..self.chunks.len()).rev() {
            self.chunks.swap(at, scale_below(stream.bits(at as u64), at as u64 + 1) as usize);
        }
        for chunk in &mut self.chunks {
            chunk.position = position;
            position += chunk.places.len() as u64;
        }
    }

    fn fill(&self, positions: Range<u64>, batch: &mut Batch) {
        let Job { settings, model, data, .. } = self.job;
        let Batch { items, weights, runs, users, serials, dropout, contrast } = batch;
        [&mut *items, users].into_iter().for_each(Vec::clear);
        weights.clear();
        runs.clear();
        serials.clear();
        if positions.is_empty() {
            return;
        }
        *dropout = Dropout::new(model.dropout, settings.train.seed, self.epoch);
        let (mut negatives, context) =
            (self.negatives.begin(contrast, self.epoch, positions.start), self.stream("context"));
        let first = self.chunks.partition_point(|chunk| chunk.position <= positions.start) - 1;
        for chunk in self.chunks[first..].iter().take_while(|chunk| chunk.position < positions.end)
        {
            let (user, Range { start, end }) = (chunk.user, &chunk.places);
            let place = |position: u64| {
                (u64::from(*start) + position.saturating_sub(chunk.position)).min((*end).into())
                    as usize
            };
            let targets = place(positions.start)..place(positions.end);
            runs.push(self.add_run(chunk, targets.clone(), (items, weights), context));
            users.push(user);
            let (history, weight_of) = (data.history_of(user), self.weights.of(data, user));
            let serial = |at: usize| data.train_offsets()[user as usize] + at as u64;
            serials.extend(targets.clone().map(serial));
            let positive =
                |at| Positive { item: history[at], weight: weight_of(at), serial: serial(at) };
            negatives.add(data.train_items_of(user), targets.map(positive));
        }
        items.append(&mut negatives.items);
    }

    fn debug_samples(&self, batch: &Batch, weights: &mut dyn ReadRows) -> Result<DebugSamples> {
        let Job { data, network, tables, .. } = self.job;
        let fields = batch.runs.iter().zip(&batch.users).flat_map(|(run, &user)| {
            let targets = batch.items[run.targets.clone()].iter();
            targets.map(move |&item| vec![data.user_id(user).into(), data.item_id(item).into()])
        });
        let loss_sum =
            if batch.runs.is_empty() { 0.0 } else { loss_of(network, batch, tables, weights)? };
        Ok(DebugSamples { fields: fields.collect(), loss_sum })
    }
}
