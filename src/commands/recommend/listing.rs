//! Ranks items for many subjects on all cores, and hands the answers over in order as they come.

use sparsemill_core::{Result, machine};
use sparsemill_family::folder::Ids;
use sparsemill_family::{Offer, Ranked, Recommender, Subjects};
use sparsemill_kernels::{SimdLevel, Team};

/// These bound a thread's share of the subjects between two writes.
const ROUND_SCORES: usize = 1 << 25;
const ROUND_LINES: usize = 1 << 16;
/// A matrix product is slower for fewer subjects than this.
const ROUND_SUBJECTS: usize = 96;

/// All that a command asks of a model.
pub struct Listing<'a> {
    pub recommender: &'a dyn Recommender,
    pub subjects: Subjects<'a>,
    /// One for each answer.
    pub ids: &'a [&'a str],
    pub offer: Offer<'a>,
}

pub struct Answer<'a> {
    pub id: &'a str,
    /// If not, the items are the popular ones, or there are none.
    pub is_known: bool,
    pub items: Ranked,
}

impl<'a> Listing<'a> {
    /// The name under which an answer says whom it is for. A visitor has no id.
    pub fn column(&self) -> Option<&'static str> {
        match self.subjects {
            Subjects::Users(_) => Some("user"),
            Subjects::Visitor(_) => None,
            Subjects::Items(_) => Some("similar_to"),
        }
    }

    pub fn items(&self) -> &Ids {
        &self.recommender.ids()[1]
    }

    pub fn has_titles(&self) -> bool {
        !self.recommender.titles().is_empty()
    }

    /// Its id and its title.
    pub fn item(&self, row: u32) -> (&str, Option<&str>) {
        let id = self.items().id(row as usize);
        (id, self.recommender.titles().get(id).map(String::as_str))
    }

    fn is_known(&self, id: &str) -> bool {
        match self.subjects {
            Subjects::Users(_) => self.recommender.ids()[0].row_of(id).is_some(),
            Subjects::Visitor(history) => !history.is_empty(),
            Subjects::Items(_) => self.items().row_of(id).is_some(),
        }
    }

    /// Each thread has `prepare` make a part of its answers, and `write` takes the parts for as long
    /// as it returns true. Returns how many answers had fewer items than were asked for.
    pub fn stream<Part: Send>(
        &self,
        prepare: impl Fn(Vec<Answer<'a>>) -> Part + Sync,
        mut write: impl FnMut(Part) -> Result<bool>,
    ) -> Result<usize> {
        let (&Self { recommender, subjects, ids, offer }, level) = (self, SimdLevel::from_env()?);
        let (threads, offered) = (machine::cores().min(ids.len()).max(1), offer.items.len());
        let share = (ROUND_SCORES.div_ceil(offered).next_multiple_of(ROUND_SUBJECTS))
            .min(ROUND_LINES.div_ceil(offer.k.min(offered)));
        let rankers = recommender.rankers(subjects, offer, level, threads).into_iter();
        let mut parts = Vec::from_iter(rankers.map(|ranker| (ranker, None, 0)));
        let mut team = Team::new(threads)?;
        for first in (0..ids.len()).step_by(share * threads) {
            let len = (ids.len() - first).min(share * threads);
            team.each(&mut parts, |thread, (rank, part, short_lists)| {
                let own = first + len * thread / threads..first + len * (thread + 1) / threads;
                *part = Some(rank(own.clone()).map(|lists| {
                    *short_lists += lists.iter().filter(|items| items.len() < offer.k).count();
                    let answer = |(&id, items)| Answer { id, is_known: self.is_known(id), items };
                    prepare(ids[own].iter().zip(lists).map(answer).collect())
                }));
            });
            for part in parts.iter_mut().filter_map(|(_, part, _)| part.take()) {
                if !write(part?)? {
                    return Ok(0);
                }
            }
        }
        Ok(parts.iter().map(|(.., short_lists)| short_lists).sum())
    }
}
