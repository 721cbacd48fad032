//! Scores items for any history.

use std::sync::Mutex;

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_kernels::{SimdLevel, Team};
use sparsemill_ranking::{Evaluation, ItemVectors, Query, VectorModel, set_length};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::{Assignment, MayGoOn};

use crate::encoder::Encoder;
use crate::job::Job;
use crate::network::ITEMS;
use crate::settings::Keys;

/// Each row gets the length 1.
pub fn item_vectors(mut rows: Vec<f32>, biases: &[f32]) -> ItemVectors {
    let width = rows.len() / biases.len();
    rows.chunks_mut(width).for_each(|row| _ = set_length(row, 1.0));
    ItemVectors::new(width, &rows, biases)
}

/// A saved model, with all its weights in memory.
pub struct Scorer {
    pub items: ItemVectors,
    /// Each block's table.
    pub blocks: Vec<Vec<f32>>,
    pub keys: Keys,
    pub level: SimdLevel,
    /// Those that no thread is using.
    pub encoders: Mutex<Vec<Encoder>>,
}

impl VectorModel for Scorer {
    fn items(&self) -> &ItemVectors {
        &self.items
    }

    fn user_vector(&self, query: Query, vector: &mut [f32]) {
        self.user_vectors(&[query], vector);
    }

    fn user_vectors(&self, queries: &[Query], vectors: &mut [f32]) {
        let idle = self.encoders.lock().ok().and_then(|mut encoders| encoders.pop());
        let mut encoder = idle.unwrap_or_else(|| Encoder::new(&self.keys, self.level));
        let mut encode = || {
            encoder.begin(queries.iter().map(|query| query.history), &self.items)?;
            (ITEMS + 1..)
                .zip(&self.blocks)
                .try_for_each(|(table, weights)| encoder.apply_block(table, weights))?;
            encoder.finish(vectors)
        };
        encode().expect("no operation fails on the CPU");
        if let Ok(mut encoders) = self.encoders.lock() {
            encoders.push(encoder);
        }
    }

    fn reads_repeats(&self) -> bool {
        true
    }
}

/// The vectors of some users, worked out beforehand.
struct Encoded<'a> {
    items: &'a ItemVectors,
    /// Ascending.
    users: &'a [u32],
    vectors: &'a [f32],
}

impl VectorModel for Encoded<'_> {
    fn items(&self) -> &ItemVectors {
        self.items
    }

    fn user_vector(&self, query: Query, vector: &mut [f32]) {
        let at = self.users.partition_point(|&user| Some(user) < query.user);
        vector.copy_from_slice(&self.vectors[at * vector.len()..][..vector.len()]);
    }
}

/// Evaluates a worker's users during training. It reads one block at a time, since a rank may hold
/// only a share of them. Returns `None` if it was stopped short.
pub fn evaluate(
    (job, Assignment { rank, level, .. }): (&Job, Assignment),
    weights: &mut dyn ReadRows,
    team: &mut Team,
    may_go_on: MayGoOn,
) -> Result<Option<Counts>> {
    let Job { settings, keys, data, network, tables } = job;
    let mut read = |table: usize| weights.read(table, 0..tables[table].rows as u32);
    let (items, width) = (&item_vectors(read(ITEMS)?, &job.biases()), keys.factors as usize);
    let thread = |_| (Encoder::new(keys, level), Ok(()));
    let threads = &mut Vec::from_iter((0..team.threads()).map(thread));
    // This makes a run of users have about 8 M floats of activations.
    let row_width = (keys.max_length as usize * width).div_ceil(4);
    Evaluation::in_chunks(
        (settings, data),
        job.users_of(rank),
        row_width,
        may_go_on,
        |evaluation, chunk| {
            let users = evaluation.users_in(chunk.clone());
            let share = users.len().div_ceil(threads.len()).max(1);
            team.each(threads, |at, (encoder, end)| {
                let own = users.chunks(share).nth(at).unwrap_or_default();
                *end = encoder.begin(own.iter().map(|&user| evaluation.sequence_of(user)), items);
            });
            for table in network.blocks.clone() {
                let block = &read(table)?;
                team.each(threads, |_, (encoder, end)| {
                    *end = end.clone().and_then(|()| encoder.apply_block(table, block))
                });
            }
            let mut vectors = vec![0.0; users.len() * width];
            for ((encoder, end), vectors) in
                threads.iter_mut().zip(vectors.chunks_mut(share * width))
            {
                end.clone().and_then(|()| encoder.finish(vectors))?;
            }
            Ok(evaluation.score(&Encoded { items, users, vectors: &vectors }, chunk, level, team))
        },
    )
}
