//! An epoch's order: the log's blocks, which are shuffled already, in an order of the epoch's own.

use std::ops::Range;
use std::sync::Arc;

use sparsemill_core::permutation::Permutation;
use sparsemill_core::random::Stream;
use sparsemill_core::stream::{Reading, Segment};
use sparsemill_core::{Result, division};
use sparsemill_datasets::DatasetLoader;
use sparsemill_datasets::clicks::{BLOCK_ROWS, ClickLog, Split};
use sparsemill_kernels::{Dropout, Team};
use sparsemill_store::tensors::ReadRows;
use sparsemill_worker::DebugSamples;

use crate::batch::Batch;
use crate::job::Job;

pub struct Sampler<'a> {
    job: &'a Job,
    /// This worker's positions in the order.
    share: Vec<Range<u64>>,
    epoch: u32,
    /// Under `data.follow`, the rows of the current epoch.
    segment: Option<ClickLog>,
}

impl<'a> Sampler<'a> {
    pub fn new(job: &'a Job, rank: u32) -> Self {
        let workers = job.settings.workers() as usize;
        let share =
            division::share_of(job.log.rows(Split::Training), &[], (rank as usize, workers));
        Self { job, share, epoch: 0, segment: None }
    }
}

impl sparsemill_worker::Sampler for Sampler<'_> {
    type Batch = Batch;

    fn samples(&self) -> u64 {
        division::len_of(&self.share)
    }

    fn set_share(&mut self, positions: Vec<Range<u64>>) {
        self.share = positions;
    }

    fn read_segment(&mut self, segment: &Segment) -> Result<Reading> {
        let Job { settings, log, .. } = self.job;
        let (reading, log) =
            DatasetLoader::from_env().read_segment(&settings.data, log.schema(), segment)?;
        self.segment = log;
        Ok(reading)
    }

    fn begin_epoch(&mut self, epoch: u32, _: &mut Team) {
        self.epoch = epoch;
    }

    fn fill(&self, places: Range<u64>, batch: &mut Batch) {
        let (Job { log, encoder, keys, .. }, seed) = (self.job, self.job.settings.train.seed);
        let log = self.segment.as_ref().unwrap_or(log);
        batch.scores = self
            .segment
            .as_ref()
            .map(|it| (Arc::clone(&self.job.scores), it.rows(Split::Training)));
        // A last block that is short stays last, so that a position still tells its block.
        let whole_blocks = log.rows(Split::Training) / BLOCK_ROWS;
        let blocks =
            Permutation::new(whole_blocks, Stream::new(seed, "blocks").fork(self.epoch.into()));
        let order = |at: u64| if at < whole_blocks { blocks.at(at) } else { at };
        let mut buffer = std::mem::take(&mut batch.buffer);
        batch.clear();
        batch.dropout = Dropout::new(keys.dropout, seed, self.epoch);
        let read = division::pick(&self.share, places).into_iter().try_for_each(|positions| {
            batch.serials.extend(positions.clone());
            let rows = (Split::Training, positions);
            log.for_each_row(rows, order, &mut buffer, |row| encoder.append(row, batch))
        });
        (batch.buffer, batch.fault) = (buffer, read.err());
    }

    fn debug_samples(&self, batch: &Batch, weights: &mut dyn ReadRows) -> Result<DebugSamples> {
        let Job { architecture, tables, .. } = self.job;
        let fields = batch.labels.iter().map(|label| vec![label.to_string()]).collect();
        let batch = &Batch { scores: None, ..batch.clone() };
        let loss_sum = sparsemill_nn::loss_of(architecture, batch, tables, weights)?;
        Ok(DebugSamples { fields, loss_sum })
    }
}
