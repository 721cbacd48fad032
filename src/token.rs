//! Where the token comes from: the environment, or else a private file.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use sparsemill_core::files::AtomicWrite;
use sparsemill_core::{Failure, Result};
use sparsemill_proto::Token;
use tempfile::NamedTempFile;

const VARIABLE: &str = "SPARSEMILL_TOKEN";
/// Within the run folder. Users may put it in an empty one, for daemons to read.
pub const FILE: &str = "token";
/// Tells a token that was made here from one that the user put there.
const PREFIX: &str = "sparsemill-made-";
const RANDOM_BYTES: usize = 32;
const MAX_FILE_BYTES: u64 = 4096;

pub fn from_env() -> Result<Option<Token>> {
    let text = std::env::var_os(VARIABLE).filter(|text| !text.is_empty());
    text.map(|text| Token::new(text.to_string_lossy().trim_ascii_end(), VARIABLE)).transpose()
}

pub fn of_run(run: &Path) -> Result<Option<Token>> {
    from_env()?.map_or_else(|| from_file(&run.join(FILE)), |token| Ok(Some(token)))
}

fn from_file(path: &Path) -> Result<Option<Token>> {
    read(path)?.map(|text| Token::new(text.trim_ascii_end(), path.display())).transpose()
}

/// Gives the run a new token, unless the user has given one.
pub fn make(run: &Path) -> Result<()> {
    let path = run.join(FILE);
    if read(&path).is_ok_and(|text| text.is_some_and(|text| text.starts_with(PREFIX))) {
        fs::remove_file(&path).map_err(|cause| Failure::writing(&path, cause))?;
    }
    find_or_make(run).map(drop)
}

/// Processes that start together all get the same token, since the file appears whole and only the
/// first to name it succeeds.
pub fn find_or_make(run: &Path) -> Result<Token> {
    let path = run.join(FILE);
    if of_run(run)?.is_none()
        && let Err(cause) = AtomicWrite::to(&path).private().synced().no_clobber().write(draw()?)
        && cause.kind() != ErrorKind::AlreadyExists
    {
        return Err(cannot_write(run, cause));
    }
    of_run(run)?.ok_or_else(|| Failure::reading(&path, "it is a broken link"))
}

/// A new token, in a file of `folder` that only its owner can read.
pub fn write_new(folder: &Path) -> Result<(Token, NamedTempFile)> {
    let line = draw()?;
    let file = NamedTempFile::with_prefix_in("sparsemill-token-", folder)
        .and_then(|mut file| file.write_all(line.as_bytes()).map(|()| file))
        .and_then(|file| file.as_file().sync_data().map(|()| file))
        .map_err(|cause| cannot_write(folder, cause))?;
    Ok((Token::new(line.trim_ascii_end(), "a new token")?, file))
}

/// A random token, as the line that its file holds.
fn draw() -> Result<String> {
    let mut random = [0; RANDOM_BYTES];
    getrandom::fill(&mut random)
        .map_err(|cause| Failure::run(format!("cannot draw a token: {cause}")))?;
    Ok(format!("{PREFIX}{}\n", String::from_iter(random.map(|byte| format!("{byte:02x}")))))
}

fn cannot_write(folder: &Path, cause: io::Error) -> Failure {
    let folder = folder.display();
    Failure::run(format!("cannot write a token in {folder}: {cause}; set {VARIABLE} instead"))
}

fn read(path: &Path) -> Result<Option<String>> {
    let mut text = String::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text)) {
        Ok(_) => Ok(Some(text)),
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(cause) => Err(Failure::reading(path, cause)),
    }
}
