//! Scores rows on the CPU, with weights from wherever they are kept. It creates no rows.

use std::ops::Range;

use sparsemill_core::metrics::Counts;
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::clicks::{Row, Split};
use sparsemill_kernels::{Distinct, SimdLevel, Team};
use sparsemill_nn::{Backend, Cpu, Inputs};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::MayGoOn;

use crate::architecture::{Architecture, DENSE, EMBEDDING};
use crate::batch::Batch;
use crate::job::Job;
use crate::metrics;

/// What a thread scores between two lookups.
pub const CHUNK_ROWS: u64 = 4096;

/// One thread's buffers.
#[repr(align(128))]
pub struct Scorer {
    pub batch: Batch,
    backend: Cpu,
    distinct: Distinct<u64>,
    places: Vec<u32>,
}

impl Scorer {
    pub fn new(level: SimdLevel) -> Self {
        let (batch, distinct, places) = Default::default();
        Self { batch, backend: Cpu::new(level), distinct, places }
    }

    /// Finds the distinct keys of a batch that has just been filled.
    pub fn index(&mut self) {
        self.distinct.index(&self.batch.keys, &mut self.places);
    }

    pub fn keys(&self) -> &[u64] {
        self.distinct.values()
    }

    /// `rows` are the weights of its keys.
    pub fn logits(
        &mut self,
        architecture: &Architecture,
        [rows, dense]: [&[f32]; 2],
    ) -> Result<Vec<f64>> {
        let Self { batch, backend, places, .. } = self;
        backend.begin_step();
        let rows = &[
            backend.upload(rows, architecture.row_width())?,
            backend.upload(dense, architecture.dense_size()[1])?,
        ];
        let logits = architecture.logits(backend, Inputs { batch, rows, places: &[places] })?;
        let finite = logits.iter().all(|logit| logit.is_finite()).then_some(logits);
        finite.ok_or_else(|| Failure::diverged("a score is NaN or infinite"))
    }
}

/// Rows of the log whose figures get a prefix.
pub struct Measured {
    pub prefix: &'static str,
    pub split: Split,
    pub positions: Range<u64>,
    /// Those of the whole job that get this prefix.
    pub all_rows: u64,
}

struct Thread {
    scorer: Scorer,
    rows: Vec<f32>,
    counts: Counts,
    /// How its latest phase went.
    end: Result<()>,
}

/// Adds to `counts`. Returns `None` if it was stopped short.
pub fn evaluate(
    Job { log, encoder, architecture, .. }: &Job,
    (parts, mut counts): (Vec<Measured>, Counts),
    weights: &mut dyn ReadRows,
    (level, team): (SimdLevel, &mut Team),
    may_go_on: MayGoOn,
) -> Result<Option<Counts>> {
    let dense = &weights.read(DENSE, 0..architecture.dense_size()[0] as u32)?;
    let thread = |_| Thread {
        scorer: Scorer::new(level),
        rows: Vec::new(),
        counts: Counts::default(),
        end: Ok(()),
    };
    let threads = &mut Vec::from_iter((0..team.threads()).map(thread));
    for Measured { prefix, split, positions, all_rows } in parts {
        let count = team.threads() as u64;
        for first in positions.clone().step_by((count * CHUNK_ROWS) as usize) {
            if !may_go_on()? {
                return Ok(None);
            }
            let len = (positions.end - first).min(count * CHUNK_ROWS);
            let boundary = |thread: usize| first + len * thread as u64 / count;
            let table = weights.in_memory(EMBEDDING);
            team.each(threads, |thread, Thread { scorer, rows, end, .. }| {
                let own = (split, boundary(thread)..boundary(thread + 1));
                scorer.batch.clear();
                let append = |row: Row| encoder.append(row, &mut scorer.batch);
                *end = log.for_each_row(own, |block| block, &mut Vec::new(), append);
                scorer.index();
                table.iter().for_each(|table| *rows = table.look_up(scorer.keys()));
            });
            threads.iter().try_for_each(|thread| thread.end.clone())?;
            if table.is_none() {
                for Thread { scorer, rows, .. } in threads.iter_mut() {
                    *rows = weights.look_up(EMBEDDING, scorer.keys())?;
                }
            }
            team.each(threads, |_, Thread { scorer, rows, counts, end }| {
                let logits = scorer.logits(architecture, [rows, dense]);
                *end = logits.map(|it| {
                    metrics::count(counts, (prefix, all_rows), &it, &scorer.batch.labels)
                });
            });
            threads.iter().try_for_each(|thread| thread.end.clone())?;
        }
    }
    threads.iter().for_each(|thread| counts.absorb(&thread.counts));
    Ok(Some(counts))
}
