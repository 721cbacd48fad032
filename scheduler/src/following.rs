//! The decisions of a job that follows a folder: what becomes of a file, and when a model is published.

use std::time::{Duration, Instant};

use sparsemill_core::orders::Report;
use sparsemill_core::stream::{Reading, Segment};
use sparsemill_core::{Failure, Notice, Result};
use sparsemill_store::checkpoint::Position;

use crate::reports::out_of_step;

/// After publishing, the job trains for this many times as long before it publishes again.
const REST_AFTER_PUBLISHING: u32 = 9;
/// A file that the scheduler finds unchanged so many times, and the workers never, is not the same file.
const MAX_DISAGREEMENTS: u32 = 30;

pub struct Following {
    /// Whether the last look found nothing new.
    pub is_caught_up: bool,
    /// Whether steps have been taken since the last model.
    pub is_unpublished: bool,
    publish_after: Instant,
    /// The latest segment that the workers found changed, and how many times.
    disputed: Option<(Segment, u32)>,
}

impl Following {
    pub fn new(now: Instant) -> Self {
        Self { is_caught_up: false, is_unpublished: false, publish_after: now, disputed: None }
    }

    pub fn wants_to_publish(&self, now: Instant) -> bool {
        self.is_unpublished && now >= self.publish_after
    }

    pub fn note_published(&mut self, took: Duration, now: Instant) {
        (self.is_unpublished, self.publish_after) = (false, now + REST_AFTER_PUBLISHING * took);
    }

    /// Makes the segment that the workers have read the current one, unless it cannot be trained.
    pub fn take_readings(
        &mut self,
        (segment, reports): (Segment, Vec<Report>),
        position: &mut Position,
    ) -> Result<Vec<Notice>> {
        let reading =
            |report| if let Report::Read(it) = report { Ok(it) } else { Err(out_of_step()) };
        let readings = reports.into_iter().map(reading).collect::<Result<Vec<_>>>()?;
        let agree = |first: &&Reading| readings.iter().all(|reading| reading == *first);
        let is_bad = |reading: &&Reading| matches!(reading, Reading::Bad(_));
        let all_bad = readings.iter().all(|it| is_bad(&it));
        let verdict = readings.first().filter(|first| all_bad || agree(first)).cloned();
        let (stream, file) =
            (position.stream.get_or_insert_default(), segment.file.escape_debug().to_string());
        let warnings = match (verdict.unwrap_or(Reading::Changed), segment.rows) {
            (Reading::Rows { count, warnings, .. }, rows) if rows.is_none_or(|it| it == count) => {
                stream.current = Some(Segment { rows: Some(count), ..segment });
                if count == 0 {
                    stream.finish_segment();
                }
                warnings
            }
            (Reading::Bad(problem), None) => {
                stream.current = Some(segment);
                stream.finish_segment();
                vec![format!("{file} is set aside until it changes: {problem}")]
            }
            (_, None) => return self.dispute(segment).map(|()| Vec::new()),
            (_, Some(_)) => {
                stream.finish_segment();
                position.steps_before = position.latest_step();
                (position.worker_stats, position.earlier_stats) = Default::default();
                vec![format!(
                    "{file} has gone or changed since the checkpoint, so the rest of its rows are not trained"
                )]
            }
        };
        Ok(warnings.into_iter().map(Notice::Warning).collect())
    }

    fn dispute(&mut self, segment: Segment) -> Result<()> {
        let earlier = self.disputed.take().filter(|(earlier, _)| *earlier == segment);
        let (segment, count) = self.disputed.insert((segment, earlier.map_or(1, |(_, it)| it + 1)));
        match *count < MAX_DISAGREEMENTS {
            true => Ok(()),
            false => Err(Failure::input(format!(
                "the workers do not see {} as the scheduler does; give every process the same folder \
                 as data.source",
                segment.file.escape_debug()
            ))),
        }
    }
}
