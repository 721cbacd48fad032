//! Ranks items for many subjects on all cores, and hands the answers over in order as they come.

use sparsemill_core::{Result, machine};
use sparsemill_family::folder::Ids;
use sparsemill_family::{Catalogue, Query, Ranked, Recommender, Subject};
use sparsemill_kernels::{SimdLevel, Team};

/// These bound a thread's share of the subjects between two writes.
const ROUND_SCORES: usize = 1 << 25;
const ROUND_LINES: usize = 1 << 16;
/// A matrix product is slower for fewer subjects than this.
const ROUND_SUBJECTS: usize = 96;

/// Whom items are ranked for. Each gets one answer.
#[derive(Clone, Copy)]
pub enum Subjects<'a> {
    Users(&'a [&'a str]),
    /// The rows of a visitor's items, oldest first, with any repeats.
    Visitor(&'a [u32]),
    Items(&'a [&'a str]),
}

/// All that a command asks of a model.
pub struct Listing<'a> {
    pub recommender: &'a dyn Recommender,
    pub catalogue: &'a dyn Catalogue,
    pub subjects: Subjects<'a>,
    pub k: usize,
    pub includes_seen: bool,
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

    /// One for each answer.
    pub fn ids(&self) -> &'a [&'a str] {
        match self.subjects {
            Subjects::Users(ids) | Subjects::Items(ids) => ids,
            Subjects::Visitor(_) => &[""],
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

    fn query(&self, id: &'a str) -> Query<'a> {
        let subject = match self.subjects {
            Subjects::Users(_) => Subject::Person { user: Some(id), recent: &[] },
            Subjects::Visitor(recent) => Subject::Person { user: None, recent },
            Subjects::Items(_) => Subject::Item(id),
        };
        Query {
            subject,
            k: self.k,
            includes_seen: self.includes_seen,
            allowed: None,
            excluded: &[],
        }
    }

    /// Each thread has `prepare` make a part of its answers, and `write` takes the parts for as long
    /// as it returns true. Returns how many answers had fewer items than were asked for.
    pub fn stream<Part: Send>(
        &self,
        prepare: impl Fn(Vec<Answer<'a>>) -> Part + Sync,
        mut write: impl FnMut(Part) -> Result<bool>,
    ) -> Result<usize> {
        let (ids, level) = (self.ids(), SimdLevel::from_env()?);
        let (threads, offered) =
            (machine::cores().min(ids.len()).max(1), self.catalogue.size().max(1));
        let share = (ROUND_SCORES.div_ceil(offered).next_multiple_of(ROUND_SUBJECTS))
            .min(ROUND_LINES.div_ceil(self.k.min(offered)));
        let mut parts = Vec::from_iter((0..threads).map(|_| (None, 0)));
        let mut team = Team::new(threads)?;
        for first in (0..ids.len()).step_by(share * threads) {
            let len = (ids.len() - first).min(share * threads);
            team.each(&mut parts, |thread, (part, short_lists)| {
                let own = first + len * thread / threads..first + len * (thread + 1) / threads;
                let queries = Vec::from_iter(ids[own.clone()].iter().map(|id| self.query(id)));
                *part = Some(self.catalogue.rank(&queries, level).map(|lists| {
                    *short_lists += lists.iter().filter(|items| items.len() < self.k).count();
                    let answer = |(&id, items)| Answer { id, is_known: self.is_known(id), items };
                    prepare(ids[own].iter().zip(lists).map(answer).collect())
                }));
            });
            for part in parts.iter_mut().filter_map(|(part, _)| part.take()) {
                if !write(part?)? {
                    return Ok(0);
                }
            }
        }
        Ok(parts.iter().map(|(.., short_lists)| short_lists).sum())
    }
}
