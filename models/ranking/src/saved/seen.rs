//! Reads `seen.safetensors`, a run of users at a time.

use std::ops::Range;

use safetensors::Dtype;
use sparsemill_core::Result;
use sparsemill_datasets::Positive;
use sparsemill_family::folder::{ModelFiles, Place, TensorFile};

use super::SEEN_FILE;
use crate::item_set::ItemSet;

pub struct Seen {
    file: TensorFile,
    offsets: Vec<i64>,
    items: Place,
    /// This and the tensors below are missing from a model of version 0.1.0.
    history: Option<Place>,
    weights: Option<Place>,
    trained: Option<Place>,
    disliked_offsets: Vec<i64>,
    disliked: Vec<u32>,
    /// The offsets and the items of the histories with repeats, for a model that reads those.
    repeats: Option<(Vec<i64>, Place)>,
    /// How many users have seen each item.
    pub item_counts: Vec<i64>,
}

/// The positives of some consecutive users. Each item is a row of the model's.
pub struct SeenRun<'a> {
    seen: &'a Seen,
    start: usize,
    items: Vec<u32>,
    history: Option<Vec<u32>>,
    weights: Option<Vec<f32>>,
    /// With where they start in the file.
    repeats: (usize, Vec<u32>),
}

impl Seen {
    pub(super) fn open(files: &ModelFiles, [users, items]: [usize; 2]) -> Result<Self> {
        let file = TensorFile::open(files, SEEN_FILE)?;
        let has = |name: &str| file.names().iter().any(|known| known == name);
        let whole = |name, len| file.read::<i64>(file.find(name, Dtype::I64, &[len])?, 0..len);
        let read_offsets = |name| {
            let offsets = whole(name, users + 1)?;
            let are_sound = offsets[0] == 0 && offsets.is_sorted();
            if are_sound {
                Ok(offsets)
            } else {
                Err(file.fault(format!("its {name} do not rise from 0")))
            }
        };
        let (offsets, item_counts) = (read_offsets("offsets")?, whole("item_counts", items)?);
        let positives = [offsets[users] as usize];
        let optional =
            |name, dtype| has(name).then(|| file.find(name, dtype, &positives)).transpose();
        let (history, weights) =
            (optional("history", Dtype::I32)?, optional("weights", Dtype::F32)?);
        let trained = optional("trained", Dtype::U8)?;
        let (mut disliked_offsets, mut disliked) = (vec![0; users + 1], Vec::new());
        if has("disliked") {
            disliked_offsets = read_offsets("disliked_offsets")?;
            let len = disliked_offsets[users] as usize;
            disliked =
                read_items(&file, file.find("disliked", Dtype::I32, &[len])?, 0..len, items)?;
        }
        let mut repeats = None;
        if has("sequence") {
            let offsets = read_offsets("sequence_offsets")?;
            let place = file.find("sequence", Dtype::I32, &[offsets[users] as usize])?;
            repeats = Some((offsets, place));
        }
        let items = file.find("items", Dtype::I32, &positives)?;
        Ok(Self {
            file,
            offsets,
            items,
            history,
            weights,
            trained,
            disliked_offsets,
            disliked,
            repeats,
            item_counts,
        })
    }

    pub fn read(&self, users: Range<usize>) -> Result<SeenRun<'_>> {
        let span = self.offsets[users.start] as usize..self.offsets[users.end] as usize;
        let items = |place| read_items(&self.file, place, span.clone(), self.item_counts.len());
        let repeats = self.repeats.as_ref().map(|(offsets, place)| {
            let span = offsets[users.start] as usize..offsets[users.end] as usize;
            read_items(&self.file, *place, span.clone(), self.item_counts.len())
                .map(|it| (span.start, it))
        });
        Ok(SeenRun {
            repeats: repeats.transpose()?.unwrap_or_default(),
            seen: self,
            start: span.start,
            items: items(self.items)?,
            history: self.history.map(items).transpose()?,
            weights: self.weights.map(|place| self.file.read(place, span.clone())).transpose()?,
        })
    }

    /// Reads the whole file into memory, and checks every item in it.
    pub fn load(&mut self) -> Result<()> {
        const RUN_USERS: usize = 4096;
        self.file.load()?;
        let users = self.offsets.len() - 1;
        (0..users)
            .step_by(RUN_USERS)
            .try_for_each(|first| self.read(first..users.min(first + RUN_USERS)).map(drop))
    }

    pub fn knows_dislikes(&self) -> bool {
        self.history.is_some()
    }

    pub fn has_weights(&self) -> bool {
        self.weights.is_some()
    }

    /// Of every user, oldest first. Where the file does not say, a pair counts as trained on.
    pub fn positives(&self) -> Result<Vec<Vec<Positive>>> {
        let users = self.offsets.len() - 1;
        let run = self.read(0..users)?;
        let trained = self.trained.map(|place| self.file.read::<u8>(place, 0..run.items.len()));
        let (trained, mut marks) =
            (trained.transpose()?, ItemSet::new(self.item_counts.len() as u32));
        let of_user = |user| {
            let (items, weights) = (run.history(user), run.weights(user));
            let are_distinct =
                items.iter().chain(self.disliked(user)).all(|&item| marks.insert(item));
            marks.remove_all(items);
            marks.remove_all(self.disliked(user));
            if !are_distinct {
                return Err(self.file.fault("it lists an item twice for one user"));
            }
            if !weights.into_iter().flatten().all(|&weight| weight > 0.0 && weight.is_finite()) {
                return Err(self.file.fault("it has a weight that is not a number above 0"));
            }
            let positive = |(at, &item): (usize, &u32)| Positive {
                item,
                weight: weights.map_or(1.0, |weights| weights[at]),
                trained: trained
                    .as_ref()
                    .is_none_or(|trained| trained[run.span(user).start + at] != 0),
            };
            Ok(items.iter().enumerate().map(positive).collect())
        };
        (0..users).map(of_user).collect()
    }

    /// Of every user, as [`SeenRun::repeats`].
    pub fn repeats(&self) -> Result<Vec<Vec<u32>>> {
        let users = 0..if self.repeats.is_some() { self.offsets.len() - 1 } else { 0 };
        let run = self.read(users.clone())?;
        Ok(users.map(|user| run.repeats(user).into()).collect())
    }

    pub fn disliked(&self, user: usize) -> &[u32] {
        &self.disliked
            [self.disliked_offsets[user] as usize..self.disliked_offsets[user + 1] as usize]
    }
}

fn read_items(
    file: &TensorFile,
    place: Place,
    span: Range<usize>,
    count: usize,
) -> Result<Vec<u32>> {
    let items: Vec<u32> = file.read(place, span)?;
    match items.iter().max().is_none_or(|&item| (item as usize) < count) {
        true => Ok(items),
        false => Err(file.fault("it names an item beyond the last")),
    }
}

impl SeenRun<'_> {
    /// Ascending.
    pub fn items(&self, user: usize) -> &[u32] {
        &self.items[self.span(user)]
    }

    /// Oldest first, if the model knows their order.
    pub fn history(&self, user: usize) -> &[u32] {
        &self.history.as_ref().unwrap_or(&self.items)[self.span(user)]
    }

    /// The history with its repeats. It is empty if there are none, or if the model does not read them.
    pub fn repeats(&self, user: usize) -> &[u32] {
        let (Some((offsets, _)), (start, items)) = (&self.seen.repeats, &self.repeats) else {
            return &[];
        };
        &items[offsets[user] as usize - start..offsets[user + 1] as usize - start]
    }

    pub fn weights(&self, user: usize) -> Option<&[f32]> {
        Some(&self.weights.as_ref()?[self.span(user)])
    }

    fn span(&self, user: usize) -> Range<usize> {
        let place = |user: usize| self.seen.offsets[user] as usize - self.start;
        place(user)..place(user + 1)
    }
}
