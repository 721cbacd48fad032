//! A checkpoint's course. Training stands still only while the members copy their rows. They then
//! make those durable and the scheduler commits them, with at most one checkpoint under way.

use std::time::Instant;

use serde_json::Value;
use sparsemill_core::Result;
use sparsemill_core::orders::{DataIdentity, Order, Report, Saved};
use sparsemill_core::settings::Settings;
use sparsemill_store::checkpoint::{Committed, Manifest, Position, draft_name};

use crate::save_timer::SaveTimer;
use crate::{FolderTask, reports};

/// What a lost server goes back to.
pub struct Snapshot {
    /// Empty until it is committed.
    pub name: String,
    /// Its position, in words.
    pub place: String,
    /// The steps of all the workers together.
    pub updates: u64,
    /// Each server's tables.
    pub specs: Vec<Vec<Value>>,
    /// The best epoch, if its weights are these.
    best_epoch: Option<u32>,
}

enum Stage {
    Idle,
    /// The members are writing this draft, which is `None` if it has been abandoned.
    Writing(Option<String>),
    Persisting(Snapshot, FolderTask),
    Committing(Snapshot),
}

pub struct Checkpointing<'a> {
    settings: &'a Settings,
    incarnation: u64,
    drafts: u64,
    stage: Stage,
    pub timer: SaveTimer,
    /// Whether the members' records of what has changed do not lead on from the last checkpoint.
    pub needs_whole: bool,
    /// The latest that this start of the job has committed.
    pub last: Option<Snapshot>,
}

impl<'a> Checkpointing<'a> {
    pub fn new(settings: &'a Settings, incarnation: u64, now: Instant) -> Self {
        let timer = SaveTimer::new(settings.checkpoint.every, now);
        Self {
            settings,
            incarnation,
            drafts: 0,
            stage: Stage::Idle,
            timer,
            needs_whole: true,
            last: None,
        }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::Persisting(..) | Stage::Committing(_))
    }

    /// Whether training must wait for it, since a lost server could otherwise go back to nothing, or
    /// take the best epoch's weights with it.
    pub fn must_be_awaited(&self) -> bool {
        let (Stage::Persisting(snapshot, _) | Stage::Committing(snapshot)) = &self.stage else {
            return false;
        };
        self.settings.replaces_lost_members()
            && (self.last.is_none() || snapshot.best_epoch.is_some())
    }

    pub fn begin(&mut self) -> Order {
        self.drafts += 1;
        let is_remote = self.settings.checkpoint.url.is_some();
        let folder = draft_name(is_remote, self.incarnation, self.drafts);
        self.stage = Stage::Writing(Some(folder.clone()));
        Order::Save { folder, is_whole: std::mem::take(&mut self.needs_whole) }
    }

    pub fn take_reports(
        &mut self,
        reports: Vec<Report>,
        (position, data): (&Position, &DataIdentity),
        now: Instant,
    ) -> Result<()> {
        let Stage::Writing(Some(draft)) = std::mem::replace(&mut self.stage, Stage::Idle) else {
            return Ok(());
        };
        let (mut all, mut specs) = (Saved::default(), Vec::new());
        for report in reports {
            let Report::Saved(mut saved) = report else { return Err(reports::out_of_step()) };
            specs.push(std::mem::take(&mut saved.specs));
            all.absorb(saved);
        }
        all.pieces.sort_by(|first, second| first.file.cmp(&second.file));
        let manifest = Box::new(Manifest {
            position: position.clone(),
            data: data.clone(),
            settings: self.settings.shared(),
            global_batch_size: self.settings.global_batch_size(),
            pieces: all.pieces,
            expired_before: all.expired_before,
            tables: Vec::new(),
        });
        let steps = position.worker_stats.iter().map(|stats| stats.steps).sum::<u64>();
        let snapshot = Snapshot {
            name: String::new(),
            place: position.to_string(),
            updates: position.steps_before * u64::from(self.settings.workers()) + steps,
            specs,
            best_epoch: position
                .best
                .as_ref()
                .filter(|it| it.checkpoint.is_none())
                .map(|it| it.epoch),
        };
        let commit = FolderTask::Commit { draft, partial: all.partial, manifest };
        self.stage = Stage::Persisting(snapshot, commit);
        self.timer.has_checkpoint = true;
        self.timer.start_at(position, now);
        Ok(())
    }

    /// The task that commits the draft, if it waited only for its pieces to be durable.
    pub fn take_commit(&mut self) -> Option<FolderTask> {
        let (stage, task) = match std::mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Persisting(snapshot, task) => (Stage::Committing(snapshot), Some(task)),
            other => (other, None),
        };
        self.stage = stage;
        task
    }

    pub fn finish(&mut self, committed: Committed, position: &mut Position) -> Result<()> {
        let Stage::Committing(snapshot) = std::mem::replace(&mut self.stage, Stage::Idle) else {
            return Err(reports::out_of_step());
        };
        tracing::info!("committed the checkpoint {} at {}", committed.name, snapshot.place);
        if let Some(best) =
            position.best.as_mut().filter(|it| Some(it.epoch) == snapshot.best_epoch)
        {
            best.checkpoint = Some(committed.name.clone());
        }
        self.needs_whole |= committed.needs_whole;
        self.last = Some(Snapshot { name: committed.name, ..snapshot });
        Ok(())
    }

    /// A server has been lost, perhaps before its pieces were durable.
    pub fn abandon(&mut self) {
        self.stage = match self.stage {
            Stage::Writing(_) => Stage::Writing(None),
            Stage::Persisting(..) => Stage::Idle,
            Stage::Idle | Stage::Committing(_) => return,
        };
        self.needs_whole = true;
        self.timer.demand();
    }
}
