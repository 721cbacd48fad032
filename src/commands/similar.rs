//! `sparsemill similar`.

use sparsemill_core::{Failure, Result};

use super::recommend::Lister;
use crate::answers::{Subjects, name_some};
use crate::cli::{Format, SimilarArgs};
use crate::console;
use crate::shutdown::Shutdown;

pub fn run(args: &SimilarArgs, shutdown: &Shutdown) -> Result<()> {
    let most_items = if args.all { usize::MAX } else { args.item.len() };
    let lister = Lister::open(&args.list, (Format::Json, None), most_items, shutdown)?;
    let [_, known] = lister.recommender.ids();
    let items = match args.all {
        true => Vec::from_iter(known.iter()),
        false => args.item.iter().map(String::as_str).collect(),
    };
    let unknown = Vec::from_iter(items.iter().copied().filter(|item| known.row_of(item).is_none()));
    if !unknown.is_empty() {
        let problem = format!("the model does not know item {}", name_some(&unknown));
        if unknown.len() == items.len() {
            return Err(Failure::input(problem + "; its items.json lists those that it does"));
        }
        console::warn(problem);
    }
    lister.answer(Subjects::Items(&items), false).map(drop)
}
