//! `sparsemill recommend`, and what `similar` shares with it.

mod formats;

use std::path::Path;
use std::sync::Arc;

use sparsemill_core::{Failure, Result, machine};
use sparsemill_datasets::read_id_list;
use sparsemill_family::folder::Ids;
use sparsemill_family::{Catalogue, Recommender};

use self::formats::Printer;
use super::output::Output;
use crate::answers::{Answer, Listing, Subjects, batches, name_some, rows_of};
use crate::cli::{Format, ListArgs, RecommendArgs};
use crate::shutdown::Shutdown;
use crate::{console, families, memory};

pub fn run(args: &RecommendArgs, shutdown: &Shutdown) -> Result<()> {
    if !args.history.is_empty() {
        return for_visitor(args, &Lister::open(&args.list, (Format::Json, None), 1, shutdown)?);
    }
    let most_users = if args.all || args.users.is_some() { usize::MAX } else { args.user.len() };
    let lister =
        Lister::open(&args.list, (Format::Table, args.users.as_deref()), most_users, shutdown)?;
    let [known, _] = lister.recommender.ids();
    let listed = args.users.as_deref().map(|file| read_ids(file, known)).transpose()?;
    let users = match args.all {
        true => Vec::from_iter(known.iter()),
        false => args.user.iter().chain(listed.iter().flatten()).map(String::as_str).collect(),
    };
    let short_lists = lister.answer(Subjects::Users(&users), args.include_seen)?;
    remark(&users, known, short_lists, args.list.k);
    Ok(())
}

fn for_visitor(args: &RecommendArgs, lister: &Lister) -> Result<()> {
    let ([_, items], ids) = (lister.recommender.ids(), args.history.iter().map(String::as_str));
    let history = rows_of(items, &args.history);
    let unknown = Vec::from_iter(ids.filter(|id| items.row_of(id).is_none()));
    if !unknown.is_empty() {
        let outcome = match history.is_empty() {
            true => "the visitor gets the most popular items",
            false => "only the rest of the history counts",
        };
        console::warn(format_args!(
            "the model does not know item {}, so {outcome}",
            name_some(&unknown)
        ));
    }
    lister.answer(Subjects::Visitor(&history), args.include_seen).map(drop)
}

/// A saved model, with the items that it may offer and the place where its answers go.
pub struct Lister<'a> {
    pub recommender: Arc<dyn Recommender>,
    catalogue: Box<dyn Catalogue>,
    k: usize,
    output: Output,
    shutdown: &'a Shutdown,
}

impl<'a> Lister<'a> {
    /// `usual` is the command's default format, and `input` a further file that it reads.
    pub fn open(
        args: &ListArgs,
        (usual, input): (Format, Option<&Path>),
        most_answers: usize,
        shutdown: &'a Shutdown,
    ) -> Result<Self> {
        memory::end_when_exhausted(shutdown);
        let model = families::open_model(&args.model)?;
        let settings = families::settings_of(&model)?.resolve()?;
        let lists = [input, args.allow.as_deref(), args.exclude.as_deref()].into_iter().flatten();
        let output =
            Output::new((args.format, args.out.as_deref()), usual, &model, &Vec::from_iter(lists))?;
        let recommender: Arc<dyn Recommender> =
            families::of(&settings).recommender(&model, machine::cores().min(most_answers))?.into();
        let [_, items] = recommender.ids();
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
        let catalogue = Arc::clone(&recommender).catalogue(offered);
        Ok(Self { recommender, catalogue, k: args.k as usize, output, shutdown })
    }

    /// Returns how many answers had fewer items than were asked for.
    pub fn answer(&self, subjects: Subjects, includes_seen: bool) -> Result<usize> {
        let (recommender, catalogue) = (&*self.recommender, &*self.catalogue);
        let listing = &Listing { recommender, catalogue, subjects, k: self.k, includes_seen };
        if self.output.format == Format::Parquet {
            return self
                .output
                .write_parquet(self.shutdown, |take| batches::recommendations(listing, take));
        }
        let printer = Printer::new(self.output.format, listing);
        let to_text = |answers: Vec<Answer>| {
            let mut text = String::new();
            answers.iter().for_each(|answer| printer.append(answer, &mut text));
            text
        };
        self.output.write_text(self.shutdown, |write| match write(&printer.header())? {
            true => listing.stream(to_text, |text| write(&text)),
            false => Ok(0),
        })
    }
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

fn remark(users: &[&str], known: &Ids, short_lists: usize, k: u32) {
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
