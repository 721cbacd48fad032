//! Where checkpoints are kept: one level of folders, in a file system or a bucket.

use std::ops::Range;

use sparsemill_core::Result;

/// Something in a folder.
pub struct Listed {
    pub name: String,
    /// `None` for anything but a plain file.
    pub bytes: Option<u64>,
}

/// A path is `folder/file`.
pub trait Storage: Send + Sync {
    /// Whether it outlasts the run folder, and the hosts need share no folder.
    fn is_remote(&self) -> bool;

    /// A folder or a path, as a user would look for it.
    fn locate(&self, path: &str) -> String;

    fn folders(&self) -> Result<Vec<String>>;

    /// It is empty if there is no such folder.
    fn list(&self, folder: &str) -> Result<Vec<Listed>>;

    /// Some bytes of a file, or all. It gives fewer at the file's end, and `None` if there is no file.
    fn read(&self, path: &str, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>>;

    /// Takes a file as quickly as it can. The file need not be visible or durable yet.
    fn stage(&self, path: &str, bytes: &[u8]) -> Result<()>;

    /// Returns once a file that this process has staged is durable, and visible to every process.
    fn persist(&self, path: &str) -> Result<()>;

    /// It is atomic and durable unless the storage is remote.
    fn rename(&self, folder: &str, to: &str) -> Result<()>;

    /// Removes the files in this order, and then the folder if that has left it empty. Files that are
    /// only staged may go too.
    fn remove(&self, folder: &str, files: &[String]) -> Result<()>;
}
