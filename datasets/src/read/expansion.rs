//! The limit on how far packed input may expand. It is one limit for all the files of a table.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

const MAX_EXPANSION: u64 = 200;
/// Small input may expand as it likes.
const FREE_BYTES: u64 = 64 << 20;

/// One file's share of the free bytes. Reading the file again adds nothing to it.
#[derive(Default)]
pub(super) struct ExpansionBudget {
    taken_by_all: Rc<Cell<u64>>,
    taken: Cell<u64>,
}

impl ExpansionBudget {
    /// For another file of the same table.
    pub fn sibling(&self) -> Self {
        Self { taken_by_all: Rc::clone(&self.taken_by_all), taken: Cell::new(0) }
    }

    pub fn check(&self, packed_bytes: u64, unpacked_bytes: u64) -> io::Result<()> {
        let more = excess_bytes(packed_bytes, unpacked_bytes).saturating_sub(self.taken.get());
        self.taken.update(|taken| taken + more);
        self.taken_by_all.update(|taken| taken.saturating_add(more));
        if self.taken_by_all.get() <= FREE_BYTES {
            return Ok(());
        }
        let problem = format!(
            "expands to more than {MAX_EXPANSION} times its size, which real data does not; if you \
             trust it, pass it as uncompressed text"
        );
        Err(io::Error::new(io::ErrorKind::FileTooLarge, problem))
    }
}

/// How much of `unpacked_bytes` has to come out of the free bytes.
pub(super) fn excess_bytes(packed_bytes: u64, unpacked_bytes: u64) -> u64 {
    unpacked_bytes.saturating_sub(packed_bytes.saturating_mul(MAX_EXPANSION))
}
