//! Writes a ratings file with the shape of a real dataset, for measuring speed and memory. It has
//! no tastes in it, so it says nothing about quality.

mod assign;
mod criteo;
mod new_file;
mod products;
mod shape;

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use sparsemill_core::random::Stream;

use crate::DataError;
pub(crate) use criteo::is_synthetic_log;
use shape::{ML_25M, Shape};

const RATINGS: [&str; 10] = ["0.5", "1.0", "1.5", "2.0", "2.5", "3.0", "3.5", "4.0", "4.5", "5.0"];

/// Returns the number of rows written. The file is the same every time.
pub fn synthesize(shape: &str, out: &Path) -> Result<u64, DataError> {
    if shape != ML_25M.name {
        let choices = format!("{}, criteo, products", ML_25M.name);
        return Err(DataError::UnknownName { kind: "shape", name: shape.into(), choices });
    }
    create(out, || write_file(&ML_25M, out))
}

/// The same for a click log of Criteo's shape, with `scale` times its rows.
pub fn synthesize_clicks(scale: f64, out: &Path) -> Result<u64, DataError> {
    create(out, || new_file::create(out, |file| criteo::write_rows(scale, file)))
}

/// Writes a folder in OGB's layout, and returns its number of nodes.
pub fn synthesize_graph(scale: f64, out: &Path) -> Result<u64, DataError> {
    create_folder(out, |folder| products::write_folder(scale, folder))
}

/// The folder appears whole or not at all, and never in place of anything.
pub(crate) fn create_folder<T>(
    out: &Path,
    fill: impl FnOnce(&Path) -> io::Result<T>,
) -> Result<T, DataError> {
    create(out, || {
        let parent = std::path::absolute(out)?.parent().map(Path::to_owned).unwrap_or_default();
        std::fs::create_dir_all(&parent)?;
        let scratch = tempfile::Builder::new().prefix(".sparsemill-partial").tempdir_in(parent)?;
        let folder = scratch.path().join("whole");
        let result = std::fs::create_dir(&folder).and_then(|()| fill(&folder))?;
        std::fs::rename(folder, out).map(|()| result)
    })
}

fn create<T>(out: &Path, write: impl FnOnce() -> io::Result<T>) -> Result<T, DataError> {
    let taken =
        || DataError::unusable(out.display(), "exists already; delete it or pick a new name");
    if out.symlink_metadata().is_ok() {
        return Err(taken());
    }
    let unwritable = |cause: io::Error| match cause.kind() {
        ErrorKind::AlreadyExists if out.exists() => taken(),
        _ => DataError::Write { path: out.into(), cause, fix: "pick a writable folder with room" },
    };
    write().map_err(|cause| cause.downcast().unwrap_or_else(unwritable))
}

fn write_file(shape: &Shape, out: &Path) -> io::Result<u64> {
    new_file::create(out, |file| write_rows(shape, BufWriter::with_capacity(1 << 20, file)))
}

fn write_rows(shape: &Shape, mut out: impl Write) -> io::Result<u64> {
    let stream = Stream::new(0, "synthetic ratings");
    let [users, items] = [&shape.users, &shape.items].map(|spread| spread.counts(shape.ratings));
    let items_by_user = assign::items_to_users(&users, &items, stream.fork_text("deal"));
    let item_ids = item_ids(shape, stream.fork_text("items"));
    let (mut rows, mut digits) = (0, itoa::Buffer::new());
    out.write_all(b"userId,movieId,rating,timestamp\n")?;
    for (user, index) in (1..).zip(shuffled(shape.users.count, stream.fork_text("users"))) {
        let mut ids: Vec<u64> =
            items_by_user[index as usize].iter().map(|&i| item_ids[i as usize]).collect();
        ids.sort_unstable();
        let (prefix, draws) = (format!("{user},"), stream.fork(user));
        for id in ids {
            // The greater of two draws, since people mostly rate what they like.
            let rating = RATINGS[draws.below(3 * id, 10).max(draws.below(3 * id + 1, 10)) as usize];
            let time = shape.times.start + draws.below(3 * id + 2, shape.times.len() as u32);
            for part in [&prefix, digits.format(id), ",", rating, ","] {
                out.write_all(part.as_bytes())?;
            }
            out.write_all(digits.format(time).as_bytes())?;
            out.write_all(b"\n")?;
            rows += 1;
        }
    }
    out.flush()?;
    Ok(rows)
}

/// Distinct ids, close together at first and then ever further apart, as MovieLens's are.
fn item_ids(shape: &Shape, stream: Stream) -> Vec<u64> {
    let last = u64::from(shape.items.count - 1);
    let unused = shape.largest_item_id - 1 - last;
    let id = |place: u64| 1 + place + unused * place.pow(2) / last.pow(2);
    shuffled(shape.items.count, stream).into_iter().map(|place| id(place.into())).collect()
}

fn shuffled(count: u32, stream: Stream) -> Vec<u32> {
    let mut order: Vec<u32> = (0..count).collect();
    order.sort_unstable_by_key(|&index| stream.bits(index.into()));
    order
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::fs;

    use super::shape::{QUANTILES, Spread};
    use super::*;

    const SMALL: Shape = Shape {
        name: "small",
        ratings: 30_000,
        users: Spread { count: 1_001, knots: [400, 200, 60, 32, 18, 10, 5] },
        items: Spread { count: 801, knots: [600, 400, 100, 28, 6, 2, 1] },
        largest_item_id: 3_000,
        times: 100..200,
    };

    #[test]
    fn counts_match_the_published_total_and_quantiles() {
        for spread in [&ML_25M.users, &ML_25M.items] {
            let counts = spread.counts(ML_25M.ratings);
            assert_eq!(counts.iter().map(|&count| u64::from(count)).sum::<u64>(), ML_25M.ratings);
            for (quantile, knot) in QUANTILES.into_iter().zip(spread.knots) {
                let count = counts[((1.0 - quantile) * f64::from(spread.count - 1)) as usize];
                assert!(count.abs_diff(knot) <= knot / 100, "{count} for {knot}");
            }
        }
    }

    #[test]
    fn item_ids_are_distinct_at_full_size() {
        let ids: HashSet<u64> = item_ids(&ML_25M, Stream::new(0, "test")).into_iter().collect();
        assert_eq!((ids.len(), ids.iter().max()), (59_047, Some(&209_171)));
    }

    #[test]
    fn a_file_has_its_shape_and_is_always_the_same() {
        let folder = tempfile::tempdir().unwrap();
        let [text, again] = ["a.csv", "new/b.csv"].map(|name| {
            assert_eq!(write_file(&SMALL, &folder.path().join(name)).unwrap(), 30_000);
            fs::read_to_string(folder.path().join(name)).unwrap()
        });
        assert_eq!(text, again);
        let pair = |line: &str| [0, 1].map(|at| line.split(',').nth(at).unwrap().parse().unwrap());
        let pairs: Vec<[u32; 2]> = text.lines().skip(1).map(pair).collect();
        assert!(pairs.is_sorted_by(|a, b| a < b), "sorted by user, with no repeats");
        let ids = [0, 1].map(|at| pairs.iter().map(|pair| pair[at]).collect::<HashSet<_>>());
        assert_eq!((pairs.len(), ids[0].len(), ids[1].len()), (30_000, 1_001, 801));
        assert_eq!(ids[1].iter().max(), Some(&3_000));
    }

    #[test]
    fn an_existing_file_is_kept_and_nothing_is_left_beside_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ratings.csv");
        fs::write(&path, "mine").unwrap();
        assert!(synthesize("ml-25m", &path).unwrap_err().to_string().contains("exists already"));
        assert_eq!(write_file(&SMALL, &path).unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(fs::read_to_string(&path).unwrap(), "mine");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert!(synthesize("ml-1m", &path).unwrap_err().to_string().contains("from ml-25m"));
    }
}
