//! NCF's files in a model folder.

mod read;
mod seen;
mod write;

use sparsemill_datasets::Dataset;
use sparsemill_family::folder::{DESCRIPTION_FILE, WEIGHTS_FILE};

pub use self::read::NcfModel;
pub use self::seen::Seen;
pub use self::write::write;

const SEEN_FILE: &str = "seen.safetensors";
const TITLES_FILE: &str = "titles.json";
const ID_FILES: [&str; 2] = ["users.json", "items.json"];
pub const FILES: [&str; 6] =
    [DESCRIPTION_FILE, WEIGHTS_FILE, SEEN_FILE, TITLES_FILE, ID_FILES[0], ID_FILES[1]];

/// The original ids of the users or of the items, in row order.
pub fn ids_of(data: &Dataset, table: usize) -> impl Iterator<Item = &str> {
    (0..[data.users(), data.items()][table])
        .map(move |row| [Dataset::user_id, Dataset::item_id][table](data, row))
}
