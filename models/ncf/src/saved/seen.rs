//! Reads `seen.safetensors`, a user at a time.

use safetensors::Dtype;
use sparsemill_core::Result;
use sparsemill_family::folder::{ModelFiles, Place, TensorFile};

use super::SEEN_FILE;

pub struct Seen {
    file: TensorFile,
    offsets: Vec<i64>,
    items: Place,
    /// How many users have seen each item.
    pub item_counts: Vec<i64>,
}

impl Seen {
    pub(super) fn open(files: &ModelFiles, [users, items]: [usize; 2]) -> Result<Self> {
        let file = TensorFile::open(files, SEEN_FILE)?;
        let whole = |name, len| file.read::<i64>(file.find(name, Dtype::I64, &[len])?, 0..len);
        let (offsets, item_counts) = (whole("offsets", users + 1)?, whole("item_counts", items)?);
        if offsets[0] != 0 || !offsets.is_sorted() {
            return Err(file.fault("its offsets do not rise from 0"));
        }
        let items = file.find("items", Dtype::I32, &[offsets[users] as usize])?;
        Ok(Self { file, offsets, items, item_counts })
    }

    /// Each is a row of the items.
    pub fn of(&self, user: usize) -> Result<Vec<u32>> {
        let span = self.offsets[user] as usize..self.offsets[user + 1] as usize;
        let items: Vec<u32> = self.file.read(self.items, span)?;
        match items.iter().all(|&item| (item as usize) < self.item_counts.len()) {
            true => Ok(items),
            false => Err(self.file.fault("it names an item beyond the last")),
        }
    }
}
