//! `sparsemill recommend`.

mod formats;

use std::path::Path;

use sparsemill_core::{Failure, Result, machine};
use sparsemill_datasets::read_id_list;
use sparsemill_family::folder::Ids;
use sparsemill_kernels::{SimdLevel, Team};

use self::formats::{Answer, Printer};
use crate::cli::RecommendArgs;
use crate::console::{self, print};
use crate::shutdown::Shutdown;
use crate::{families, memory};

/// A thread's share of the users between two writes, in items scored or printed.
const ROUND_WORK: usize = 1 << 22;
const WORK_PER_LINE: usize = 16;

pub fn run(args: &RecommendArgs, shutdown: &Shutdown) -> Result<()> {
    memory::end_when_exhausted(shutdown);
    let (model, level, k) =
        (families::open_model(&args.model)?, SimdLevel::from_env()?, args.k as usize);
    let most_users = if args.all || args.users.is_some() { usize::MAX } else { args.user.len() };
    let threads = machine::cores().min(most_users);
    let family = families::of(&families::settings_of(&model)?.resolve()?);
    let recommender = family.recommender(&model, threads)?;
    let [known_users, items] = recommender.ids();
    let mut offered = Vec::from_iter(0..items.count() as u32);
    for (file, is_allowed) in [(&args.allow, true), (&args.exclude, false)] {
        if let Some(file) = file {
            let is_listed = listed_items(file, items)?;
            offered.retain(|&item| is_listed[item as usize] == is_allowed);
        }
    }
    if offered.is_empty() {
        return Err(Failure::input(
            "--allow and --exclude leave no item to recommend; check their ids",
        ));
    }
    let listed = args.users.as_deref().map(|file| read_ids(file, known_users)).transpose()?;
    let users = match args.all {
        true => Vec::from_iter((0..known_users.count()).map(|row| known_users.id(row))),
        false => args.user.iter().chain(listed.iter().flatten()).map(String::as_str).collect(),
    };
    let popular = recommender.popular(&offered, k);
    let printer = Printer::new(args.format, &users, items, recommender.titles());

    let mut team = Team::new(threads.min(users.len()).max(1))?;
    let share = ROUND_WORK.div_ceil(offered.len() + WORK_PER_LINE * k.min(offered.len()));
    let mut parts = Vec::from_iter((0..team.threads()).map(|_| {
        (recommender.ranker(&offered, k, args.include_seen, level), Ok(String::new()), 0)
    }));
    let mut is_read = print(&printer.header())?;
    for round in users.chunks(share * team.threads()) {
        if !is_read {
            return Ok(());
        }
        let share = round.len().div_ceil(team.threads());
        team.each(&mut parts, |thread, (ranker, text, short_lists)| {
            let mut own = round.iter().skip(thread * share).take(share);
            *text = own.try_fold(String::new(), |mut text, &user| {
                let row = known_users.row_of(user);
                let found = row.map(&mut *ranker).transpose()?;
                let items = found.as_deref().unwrap_or(&popular);
                *short_lists += usize::from(items.len() < k);
                printer.append(&Answer { user, is_known: row.is_some(), items }, &mut text);
                Ok::<_, Failure>(text)
            });
        });
        for (_, text, _) in &parts {
            is_read &= print(text.as_ref().map_err(Failure::clone)?)?;
        }
    }
    remark(&users, known_users, parts.iter().map(|part| part.2).sum(), k);
    Ok(())
}

/// An id may hold a comma, so only the model's ids can show that a line has several columns.
fn read_ids(file: &Path, known: &Ids) -> Result<Vec<String>> {
    let listed = read_id_list(file)?;
    let is_known = |id: &str| known.row_of(id.trim_matches([' ', '"'])).is_some();
    let has_columns = |line: &&String| {
        line.contains([',', ';'])
            && known.row_of(line).is_none()
            && line.split([',', ';']).any(is_known)
    };
    match listed.iter().find(has_columns) {
        Some(line) => Err(Failure::input(format!(
            "{}: expected one id on each line, found {line:?}; keep one column",
            file.display()
        ))),
        None => Ok(listed),
    }
}

/// For each of the model's items, whether the file lists it.
fn listed_items(file: &Path, items: &Ids) -> Result<Vec<bool>> {
    let (listed, mut is_listed) = (read_ids(file, items)?, vec![false; items.count()]);
    let (known, unknown): (Vec<_>, Vec<_>) =
        listed.iter().partition(|id| items.row_of(id).is_some());
    known.into_iter().filter_map(|id| items.row_of(id)).for_each(|row| is_listed[row] = true);
    if let Some(first) = unknown.first() {
        let (file, count, all) = (file.display(), unknown.len(), listed.len());
        console::warn(format_args!(
            "the model does not know {count} of the {all} items in {file}, such as {first:?}"
        ));
    }
    Ok(is_listed)
}

fn remark(users: &[&str], known: &Ids, short_lists: usize, k: usize) {
    let mut unknown = users.iter().filter(|user| known.row_of(user).is_none());
    if let Some(first) = unknown.next() {
        let others = match unknown.count() {
            0 => ", who gets".into(),
            others => format!(" and {others} more, who get"),
        };
        console::note(format_args!(
            "The model does not know user {first:?}{others} the most popular items"
        ));
    }
    if short_lists > 0 {
        let all = users.len();
        console::note(format_args!(
            "For {short_lists} of {all} users, fewer than {k} items are left to recommend"
        ));
    }
}
