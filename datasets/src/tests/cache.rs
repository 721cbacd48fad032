//! The cache saves work and never changes the result.

use std::io::ErrorKind;
use std::time::Duration;

use sparsemill_core::settings::OnBadRow;

use super::*;
use crate::cache::{Bounds, prune};
use crate::lock::FileLock;

const TEXT: &str = "ann,1,4,1\nann,2,4,2\nbob,2,4,1\n";
const EXPECTED: [&str; 2] = ["ann: 1 | 2", "bob: 2"];

fn prepared() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("r.csv", TEXT);
    sandbox
}

fn entries(sandbox: &Sandbox) -> Vec<PathBuf> {
    files_ending(&sandbox.path("cache/parsed"), ".bin")
}

#[test]
fn openers_that_start_together_parse_once() {
    let sandbox = prepared();
    let parsed = sandbox.read(TEXT).unwrap();
    std::thread::scope(|scope| {
        for opener in [(); 6].map(|()| scope.spawn(|| sandbox.open("r.csv").unwrap())) {
            let data = opener.join().unwrap();
            assert_eq!(listing(&data), EXPECTED);
            assert_eq!([data.fingerprint(), data.hash_content()], [parsed.fingerprint(); 2]);
            assert_eq!(data.item_counts(), parsed.item_counts());
        }
    });
    assert_eq!(sandbox.log.count("Reading"), 1);
}

#[test]
fn a_changed_source_replaces_its_entry_and_leaves_open_data_intact() {
    let sandbox = prepared();
    sandbox.write("other.csv", TEXT);
    sandbox.open("other.csv").unwrap();
    let before = sandbox.open("r.csv").unwrap();
    sandbox.write("r.csv", TEXT.replace("bob", "cyd"));
    assert_eq!(listing(&sandbox.open("r.csv").unwrap()), ["ann: 1 | 2", "cyd: 2"]);
    assert_eq!(listing(&before), EXPECTED);
    assert_eq!(entries(&sandbox).len(), 2);
}

#[test]
fn the_entries_used_longest_ago_go_when_the_cache_is_over_a_bound() {
    let sandbox = Sandbox::new();
    let parses_of = |name: &str| {
        // File times are no finer than the system's tick.
        std::thread::sleep(Duration::from_millis(20));
        let before = sandbox.log.count("Reading");
        sandbox.open(name).unwrap();
        sandbox.log.count("Reading") - before
    };
    let names = ["a.csv", "b.csv", "c.csv"];
    names.iter().for_each(|name| sandbox.write(name, TEXT));
    assert_eq!(["a.csv", "b.csv", "c.csv", "a.csv"].map(parses_of), [1, 1, 1, 0]);
    let bytes = 2 * fs::metadata(&entries(&sandbox)[0]).unwrap().len();
    prune(&sandbox.path("cache/parsed"), Bounds { bytes, ..Bounds::DEFAULT });
    assert_eq!(["a.csv", "c.csv", "b.csv"].map(parses_of), [0, 0, 1]);
    for bounds in [Bounds { entries: 1, ..Bounds::DEFAULT }, Bounds { bytes: 0, entries: 0 }] {
        prune(&sandbox.path("cache/parsed"), bounds);
        assert_eq!((entries(&sandbox).len(), parses_of("b.csv")), (1, 0));
    }
}

#[test]
fn only_settings_that_change_the_data_have_entries_of_their_own() {
    let mut sandbox = prepared();
    let base = DataSettings::default;
    for (settings, parses) in [
        (base(), 1),
        (DataSettings { negatives: 9, ..base() }, 1),
        (DataSettings { seed: 1, ..base() }, 2),
        (DataSettings { min_rating: MinRating::AtLeast(1.0), ..base() }, 3),
        (DataSettings { holdout: Holdout::None, ..base() }, 4),
        (DataSettings { on_bad_row: OnBadRow::Skip, ..base() }, 5),
        (base(), 5),
    ] {
        sandbox.settings = settings;
        sandbox.open("r.csv").unwrap();
        assert_eq!(sandbox.log.count("Reading"), parses);
    }
}

#[test]
fn a_damaged_entry_is_rebuilt() {
    let sandbox = prepared();
    sandbox.open("r.csv").unwrap();
    let entry = entries(&sandbox).remove(0);
    let sound = fs::read(&entry).unwrap();
    let mut damaged = vec![Vec::new(), sound[..20].to_vec(), sound[..sound.len() - 8].to_vec()];
    for at in (0..sound.len()).step_by(7) {
        damaged.push(sound.clone());
        damaged.last_mut().unwrap()[at] ^= 1;
    }
    for bytes in damaged {
        fs::write(&entry, bytes).unwrap();
        assert_eq!(listing(&sandbox.open("r.csv").unwrap()), EXPECTED);
        assert_eq!(fs::read(&entry).unwrap(), sound);
    }
}

#[test]
fn without_a_usable_cache_the_data_stays_in_memory() {
    let mut sandbox = prepared();
    sandbox.write("cache", "a file where the folder should be");
    assert_eq!(listing(&sandbox.open("r.csv").unwrap()), EXPECTED);
    sandbox.loader.folder = None;
    assert_eq!(listing(&sandbox.open("r.csv").unwrap()), EXPECTED);
    assert_eq!(sandbox.log.count("SPARSEMILL_CACHE"), 2);
}

#[test]
fn a_lock_is_waited_for_only_until_the_deadline() {
    let sandbox = Sandbox::new();
    let take = |timeout| FileLock::acquire(&sandbox.path("cache"), "x", timeout, &sandbox.log);
    let held = take(Duration::ZERO).unwrap();
    assert_eq!(take(Duration::from_millis(50)).err().unwrap().kind(), ErrorKind::TimedOut);
    drop(held);
    assert!(take(Duration::from_secs(10)).is_ok());
}

#[test]
fn the_cache_folder_follows_the_environment() {
    let folder = |own: &str, xdg: &str| {
        let lookup = |name: &str| match name {
            "SPARSEMILL_CACHE" => Some(own.into()),
            "XDG_CACHE_HOME" => Some(xdg.into()),
            _ => None,
        };
        DatasetLoader::from_variables(lookup, Some("/h".into())).folder.unwrap()
    };
    assert_eq!(folder("/a", "/b"), Path::new("/a"));
    assert_eq!(folder("", "/b"), Path::new("/b/sparsemill"));
    assert_eq!(folder("", ""), Path::new("/h/.cache/sparsemill"));
}
