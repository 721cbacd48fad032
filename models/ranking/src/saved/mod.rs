//! A recommender's files in a model folder. What the weights mean is left to its family.

mod ancestry;
mod biases;
mod read;
mod seen;
mod write;

use sparsemill_datasets::Dataset;
use sparsemill_family::folder::{DESCRIPTION_FILE, WEIGHTS_FILE};

pub(crate) use self::ancestry::{Ancestry, MAY_INCLUDE_TRAINED, is_unrecorded};
pub use self::biases::WithBiases;
pub use self::read::{SavedRecommender, data_of};
pub(crate) use self::seen::Seen;
pub use self::write::{write, write_with_repeats};

/// The two lists of ids, in the order in which arrays of them are kept.
pub const USERS: usize = 0;
pub const ITEMS: usize = 1;

const SEEN_FILE: &str = "seen.safetensors";
const TITLES_FILE: &str = "titles.json";
const DISLIKES_FILE: &str = "dislikes.json";
const ID_FILES: [&str; 2] = ["users.json", "items.json"];
pub const FILES: [&str; 7] = [
    DESCRIPTION_FILE,
    WEIGHTS_FILE,
    SEEN_FILE,
    TITLES_FILE,
    DISLIKES_FILE,
    ID_FILES[0],
    ID_FILES[1],
];

/// The original ids of the users or of the items, in row order.
pub(crate) fn ids_of(data: &Dataset, table: usize) -> impl Iterator<Item = &str> {
    (0..[data.users(), data.items()][table]).map(move |row| id_of(data, table, row))
}

fn id_of(data: &Dataset, table: usize, row: u32) -> &str {
    [Dataset::user_id, Dataset::item_id][table](data, row)
}
