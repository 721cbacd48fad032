//! Draws the negatives that a step shares, and describes its loss.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_core::random::{Stream, scale_below};
use sparsemill_core::settings::{ALL_NEGATIVES, DataSettings, Loss, Resolver, Settings};

use crate::backend::Contrast;

/// Under softmax, an item is drawn in proportion to its count to this power, since uniform
/// negatives teach little where most items are rare.
pub const DRAWING_POWER: f64 = 0.5;
/// Under the other losses, each positive takes its own few negatives from at least this many.
const MIN_POOL: usize = 128;
const MAX_OWN_NEGATIVES: u32 = 1000;
/// After drawing this many that the user has seen, a positive goes without that negative.
const MAX_TRIES: u64 = 16;
const FILTER_WORDS: usize = 256;

pub struct NegativeSampler {
    loss: Loss,
    wanted: u32,
    count: usize,
    scale: f32,
    stream: Stream,
    /// A worker's steps have their own negatives.
    rank: u32,
    step_len: u64,
    /// For each item, the total weight of those up to it, and its logit's offset.
    cumulative: Vec<u64>,
    offsets: Vec<f32>,
}

/// Adds one slice's positives to its loss.
pub struct Negatives<'a> {
    sampler: &'a NegativeSampler,
    contrast: &'a mut Contrast,
    /// For the choices that belong to a positive.
    stream: Stream,
    /// Ascending.
    pub items: Vec<u32>,
    /// The low bits of those, which rule out most of a history without a search.
    filter: [u64; FILTER_WORDS],
}

pub struct Positive {
    pub item: u32,
    pub weight: f32,
    /// Its number among all positives, which fixes its own negatives.
    pub serial: u64,
}

impl NegativeSampler {
    /// `counts` has each item's positives. The model's logit for an item is to be `scale` times a
    /// product, plus `prior_power` times the log of its count.
    pub fn new(
        (settings, rank): (&Settings, u32),
        counts: &[u32],
        scale: f32,
        prior_power: f64,
    ) -> Self {
        let (loss, wanted) = (settings.train.loss, settings.data.negatives);
        let power =
            if loss == Loss::Softmax && wanted != ALL_NEGATIVES { DRAWING_POWER } else { 0.0 };
        let mut total = 0;
        let add = |&count: &u32| {
            total += (libm::exp(power * log_count(count)) * 65_536.0) as u64;
            total
        };
        // Taking off the log of the chance to be drawn makes a sampled softmax estimate the whole one.
        let offset = |&count: &u32| ((prior_power - power) * log_count(count)) as f32;
        Self {
            loss,
            wanted,
            count: Self::count(settings, counts.len() as u32),
            scale,
            stream: Stream::new(settings.train.seed, "shared negatives"),
            rank,
            step_len: settings.groups_per_step() as u64,
            cumulative: counts.iter().map(add).collect(),
            offsets: counts.iter().map(offset).collect(),
        }
    }

    /// Refuses a number of negatives that `loss` cannot use.
    pub fn check(job: &Resolver, data: &DataSettings, loss: Loss) -> Result<()> {
        let expected = match (loss, data.negatives) {
            (Loss::Softmax, 1..)
            | (Loss::Bce, ..=MAX_OWN_NEGATIVES)
            | (Loss::Bpr, 1..=MAX_OWN_NEGATIVES) => return Ok(()),
            (Loss::Softmax | Loss::Bpr, 0) => "1 or more, unless train.loss is bce".into(),
            _ => format!("at most {MAX_OWN_NEGATIVES}, unless train.loss is softmax"),
        };
        Err(job.must_be("data.negatives", expected))
    }

    /// How many a step has, in a catalogue of `items`.
    pub fn count(settings: &Settings, items: u32) -> usize {
        match (settings.data.negatives, settings.train.loss) {
            (ALL_NEGATIVES, _) => items as usize,
            (wanted, Loss::Softmax) => wanted as usize,
            (wanted, _) => MIN_POOL.max(4 * wanted as usize),
        }
    }

    /// Starts `contrast` anew, for the positives from `position` on in this worker's epoch. All the
    /// slices of a step get the same negatives.
    pub fn begin<'a>(
        &'a self,
        contrast: &'a mut Contrast,
        epoch: u32,
        position: u64,
    ) -> Negatives<'a> {
        let of_epoch = self.stream.fork(epoch.into());
        let stream = of_epoch.fork(self.rank.into()).fork(position / self.step_len);
        let total = self.cumulative.last().copied().unwrap_or(0);
        let mut items = Vec::from_iter((0..self.count as u32).map(|at| match self.wanted {
            ALL_NEGATIVES => at,
            _ => {
                let drawn = scale_below(stream.bits(at.into()), total);
                self.cumulative.partition_point(|&weight| weight <= drawn) as u32
            }
        }));
        items.sort_unstable();
        let mut filter = [0; FILTER_WORDS];
        items.iter().map(|&item| bit_of(item)).for_each(|(word, bit)| filter[word] |= bit);
        let Contrast { loss, scale, weights, offsets, lists, listed } = contrast;
        (*loss, *scale) = (self.loss, self.scale);
        offsets.iter_mut().chain([weights]).for_each(Vec::clear);
        lists.clear();
        listed.clear();
        offsets[1].extend(items.iter().map(|&item| self.offsets[item as usize]));
        Negatives { sampler: self, contrast, stream: of_epoch.fork(u64::MAX), items, filter }
    }
}

impl Negatives<'_> {
    /// Adds positives of one user. None of the user's items, `seen`, which are ascending, counts
    /// as a negative for them.
    pub fn add(&mut self, seen: &[u32], positives: impl Iterator<Item = Positive>) {
        let shared = (self.sampler.loss == Loss::Softmax).then(|| self.list_seen(seen));
        for Positive { item, weight, serial } in positives {
            let list = shared.clone().unwrap_or_else(|| self.list_unseen(seen, serial));
            self.contrast.lists.push(list);
            self.contrast.weights.push(weight);
            self.contrast.offsets[0].push(self.sampler.offsets[item as usize]);
        }
    }

    fn list_seen(&mut self, seen: &[u32]) -> Range<u32> {
        let Self { contrast: Contrast { listed, .. }, items, filter, .. } = self;
        let start = listed.len() as u32;
        if seen.len() > 16 * items.len() {
            let is_seen = |&at: &u32| seen.binary_search(&items[at as usize]).is_ok();
            listed.extend((0..items.len() as u32).filter(is_seen));
            return start..listed.len() as u32;
        }
        for &item in seen {
            let (word, bit) = bit_of(item);
            if filter[word] & bit != 0 {
                let from = items.partition_point(|&other| other < item)..items.len();
                listed.extend(from.take_while(|&at| items[at] == item).map(|at| at as u32));
            }
        }
        start..listed.len() as u32
    }

    fn list_unseen(&mut self, seen: &[u32], serial: u64) -> Range<u32> {
        let Self { contrast: Contrast { listed, .. }, items, sampler, stream, .. } = self;
        let (start, stream) = (listed.len() as u32, stream.fork(serial));
        listed.extend((0..u64::from(sampler.wanted)).filter_map(|negative| {
            let draw = |again| stream.below(negative * MAX_TRIES + again, items.len() as u32);
            (0..MAX_TRIES).map(draw).find(|&at| seen.binary_search(&items[at as usize]).is_err())
        }));
        start..listed.len() as u32
    }
}

fn bit_of(item: u32) -> (usize, u64) {
    (item as usize / 64 % FILTER_WORDS, 1 << (item % 64))
}

/// An item that nobody has counts as half of one.
pub fn log_count(count: u32) -> f64 {
    libm::log(f64::from(count).max(0.5))
}
