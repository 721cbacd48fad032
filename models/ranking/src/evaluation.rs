//! Ranks each user's held-out items among their negatives, by the model and by popularity.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use sparsemill_core::Result;
use sparsemill_core::metrics::Counts;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{ALL_NEGATIVES, EvalSettings, Settings};
use sparsemill_datasets::Dataset;
use sparsemill_kernels::{SimdLevel, Team};
use sparsemill_worker::MayGoOn;

use crate::candidates::{Candidates, Target};
use crate::metrics::{POPULARITY, SAMPLED_FROM, TEST, VALIDATION, empty_counts};
use crate::model::{Scorer, VectorModel};
use crate::rank_counts::RankCounts;
use crate::ranker::{Catalogue, Ranker, Request};

const CHUNK_FLOATS: usize = 1 << 21;
const CHUNK_SCORES: usize = 1 << 25;

/// Evaluates a worker's `users` on both splits. Returns `None` if it is stopped short.
pub fn evaluate(
    settings: &Settings,
    data: &Dataset,
    model: &dyn VectorModel,
    users: Range<u32>,
    level: SimdLevel,
    team: &mut Team,
    may_go_on: MayGoOn,
) -> Result<Option<Counts>> {
    Evaluation::in_chunks((settings, data), users, 1, may_go_on, |evaluation, chunk| {
        Ok(evaluation.score(&model, chunk, level, team))
    })
}

/// One split, to be ranked with one set of weights.
#[derive(Clone)]
pub struct Evaluation<'a> {
    eval: &'a EvalSettings,
    seed: u64,
    pub data: &'a Dataset,
    target: Target,
    /// Those who are evaluated, ascending.
    users: Vec<u32>,
    /// Those who have held-out items.
    all_users: usize,
    /// Every item, the most trained on first; empty with sampled negatives.
    popular: Arc<[u32]>,
    catalogue: Arc<OnceLock<Catalogue>>,
    /// A model of version 0.1.0 does not know dislikes, and so offers them like any item.
    pub(crate) knows_dislikes: bool,
}

impl<'a> Evaluation<'a> {
    pub(crate) fn of_test(settings: &'a Settings, data: &'a Dataset) -> Self {
        let ranks_all = settings.eval.negatives == ALL_NEGATIVES;
        let mut popular = Vec::from_iter(0..if ranks_all { data.items() } else { 0 });
        let counts = data.item_counts();
        popular.sort_unstable_by_key(|&item| (Reverse(counts[item as usize]), item));
        let (eval, seed, target) = (&settings.eval, settings.data.seed, Target::Test);
        let (users, popular, catalogue) = (Vec::new(), popular.into(), Arc::default());
        Self {
            eval,
            seed,
            data,
            target,
            users,
            all_users: 0,
            popular,
            catalogue,
            knows_dislikes: true,
        }
        .of(target)
    }

    /// A sample goes by a hash of the ids, so it does not depend on the workers or the numbering.
    fn of(&self, target: Target) -> Self {
        let data = self.data;
        let mut users =
            Vec::from_iter((0..data.users()).filter(|&user| !target.items(data, user).is_empty()));
        let all_users = users.len();
        if let Some(len) = self.eval.users.filter(|&len| (len as usize) < all_users) {
            let stream = Stream::new(self.seed, "evaluated users");
            let hash = |user| (stream.fork_text(data.user_id(user)).bits(0), user);
            let mut hashed = Vec::from_iter(users.into_iter().map(hash));
            users =
                hashed.select_nth_unstable(len as usize).0.iter().map(|&(_, user)| user).collect();
            users.sort_unstable();
        }
        Self { target, users, all_users, ..self.clone() }
    }

    /// Has `rank` evaluate `users` on the test items and on the validation ones, in runs that take a
    /// second or so, and whose rows of `row_width` are few enough to be copied at once. Returns
    /// `None` if it is stopped between two runs.
    pub fn in_chunks(
        (settings, data): (&'a Settings, &'a Dataset),
        users: Range<u32>,
        row_width: usize,
        may_go_on: MayGoOn,
        mut rank: impl FnMut(&Self, Range<u32>) -> Result<Counts>,
    ) -> Result<Option<Counts>> {
        let (test, mut total) = (Self::of_test(settings, data), Counts::default());
        let splits = [&test, &test.of(Target::Validation)];
        for evaluation in splits.into_iter().skip(settings.eval.validation_only.into()) {
            let mut rest = evaluation.users_in(users.clone());
            while let Some(&first) = rest.first() {
                if !may_go_on()? {
                    return Ok(None);
                }
                let most_rows = CHUNK_FLOATS.div_ceil(row_width);
                let len = rest.partition_point(|&user| ((user - first) as usize) < most_rows);
                let len = len.min(CHUNK_SCORES.div_ceil(evaluation.list_len()));
                total.absorb(&rank(evaluation, first..rest[len - 1] + 1)?);
                rest = &rest[len..];
            }
        }
        Ok(Some(total))
    }

    /// Those of `users` who are evaluated.
    pub fn users_in(&self, users: Range<u32>) -> &[u32] {
        let place = |bound| self.users.partition_point(|&user| user < bound);
        &self.users[place(users.start)..place(users.end)]
    }

    /// How many of a user's positives come before the held-out ones.
    fn known_len(&self, user: u32) -> usize {
        self.data.history_of(user).len() + self.target.earlier_items(self.data, user).len()
    }

    /// What the model is told of a user, with repeats.
    pub fn sequence_of(&self, user: u32) -> &'a [u32] {
        self.data.sequence_of(user, self.known_len(user))
    }

    /// About the number of items among which one user's are ranked.
    pub fn list_len(&self) -> usize {
        self.eval.negatives.min(self.data.items()) as usize + 1
    }

    pub fn ranks_all(&self) -> bool {
        self.eval.negatives == ALL_NEGATIVES
    }

    /// Whether the rank of each list's first item is all that has to be known of its scores.
    pub fn needs_only_ranks(&self, users: &[u32]) -> bool {
        !self.ranks_all() && users.iter().all(|&user| self.target.items(self.data, user).len() == 1)
    }

    /// On the CPU. `model` has the same items in every call.
    pub fn score(
        &self,
        model: &dyn Scorer,
        users: Range<u32>,
        level: SimdLevel,
        team: &mut Team,
    ) -> Counts {
        let (items, k) = (self.data.items(), self.eval.largest_k());
        let prepare =
            || Catalogue::new(model, items as usize, Vec::from_iter(0..items), (level, team));
        let catalogue = self.ranks_all().then(|| self.catalogue.get_or_init(prepare));
        let block_len = Ranker::block_len(if self.ranks_all() { k } else { self.list_len() });
        let (users, mut recorders) = (self.users_in(users), self.recorders(team.threads()));
        let share = users.len().div_ceil(team.threads()).max(1);
        team.each(&mut recorders, |thread, recorder| {
            let Some(own) = users.chunks(share).nth(thread) else { return };
            let mut ranker = Ranker::new(model, level);
            for block in own.chunks(block_len) {
                let requests = Vec::from_iter(
                    block.iter().map(|&user| recorder.request(user, model.reads_repeats())),
                );
                ranker.score(&requests, (catalogue, k), |at, items, scores| {
                    recorder.record_scores(block[at], items, scores);
                });
            }
        });
        self.total(&recorders)
    }

    pub fn recorders(&self, threads: usize) -> Vec<Recorder<'_>> {
        let Self { eval, seed, data, target, .. } = *self;
        let catalogue = (self.ranks_all() && target == Target::Test).then_some(data.items());
        let recorder = |_| {
            let mut candidates = Candidates::new(data, target, eval.negatives, seed);
            candidates.excludes_disliked &= self.knows_dislikes;
            let [model, popularity] = [(); 2].map(|()| RankCounts::new(&eval.k, catalogue));
            Recorder { evaluation: self, candidates, model, popularity }
        };
        (0..threads).map(recorder).collect()
    }

    pub fn total<'r>(&self, recorders: impl IntoIterator<Item = &'r Recorder<'r>>) -> Counts {
        let split = if self.target == Target::Test { TEST } else { VALIDATION };
        let mut total = empty_counts(self.eval, self.data.items());
        if self.users.len() < self.all_users {
            total.constants.insert(format!("{split}{SAMPLED_FROM}"), self.all_users as u64);
        }
        for Recorder { model, popularity, .. } in recorders {
            model.add_to(&mut total, split);
            popularity.add_to(&mut total, &format!("{split}{POPULARITY}"));
        }
        total
    }
}

/// One thread's part of an evaluation.
pub struct Recorder<'a> {
    evaluation: &'a Evaluation<'a>,
    candidates: Candidates<'a>,
    model: RankCounts<'a>,
    popularity: RankCounts<'a>,
}

impl Recorder<'_> {
    /// The user's held-out items and then their negatives. It also records how popularity ranks them.
    pub fn candidates(&mut self, user: u32) -> &[u32] {
        let Evaluation { data, target, .. } = *self.evaluation;
        let (items, counts) = (self.candidates.of(user), data.item_counts());
        let scores = items.iter().map(|&item| counts[item as usize].into());
        self.popularity.add_scores(target.items(data, user).len(), items, scores);
        items
    }

    /// `items` begins with the held-out ones.
    pub fn record_scores(&mut self, user: u32, items: &[u32], scores: &[f32]) {
        let held_out = self.evaluation.target.items(self.evaluation.data, user).len();
        self.model.add_scores(held_out, items, scores.iter().map(|&score| score.into()));
    }

    /// For a user with one held-out item. Ranks are from 0.
    pub fn record_rank(&mut self, rank: usize) {
        self.model.add_ranks(1, &[rank]);
    }

    /// Like `candidates`, but the negatives of a whole catalogue are left to be sought.
    fn request(&mut self, user: u32, with_repeats: bool) -> Request {
        let Evaluation { eval, data, target, ref popular, .. } = *self.evaluation;
        let len = self.evaluation.known_len(user);
        let (history, weights) = match with_repeats {
            true => (self.evaluation.sequence_of(user), None),
            false => (&data.positives_of(user)[..len], data.positive_weights(user)),
        };
        let (history, weights) = (history.into(), weights.map(|weights| weights[..len].into()));
        let request = Request { user: Some(user), history, weights, ..Request::default() };
        if !self.evaluation.ranks_all() {
            return Request { listed: self.candidates(user).into(), ..request };
        }
        let (listed, excluded) =
            (target.items(data, user).to_vec(), self.candidates.excluded(user));
        let items =
            self.candidates.first_of(user, &excluded, popular.iter().copied(), eval.largest_k());
        let counts = data.item_counts();
        self.popularity.add_scores(
            listed.len(),
            items,
            items.iter().map(|&item| counts[item as usize].into()),
        );
        Request { listed, excluded, ..request }
    }
}
