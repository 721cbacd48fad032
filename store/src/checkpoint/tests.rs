use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sparsemill_core::node::{NodeId, Role};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::Optimizer;
use sparsemill_core::sharding::Sharding;
use tempfile::TempDir;

use super::*;
use crate::{RowInit, Table, TableSpec};

const WIDTH: usize = 5;

fn spec() -> TableSpec {
    TableSpec {
        name: "t".into(),
        width: WIDTH,
        optimizer: Optimizer::Adam { betas: [0.9, 0.99], eps: 1e-8 },
        weight_decay: 0.0,
        init: RowInit { seed: 5, std: 1.0, random_columns: 4, first_column: 0 },
    }
}

fn value(key: u64, float: usize) -> f32 {
    (key * 100 + float as u64) as f32
}

/// Commits a checkpoint of `keys`, written by a grid of servers.
fn save(run: &Path, keys: &[u64], (rows, columns): (usize, usize), epochs_done: u32) -> PathBuf {
    let (plan, draft) =
        (Sharding::Grid { rows, columns }.plan(rows * columns, 0, WIDTH), draft_name(1, 1));
    let pieces = plan.shards.iter().map(|shard| {
        let mut table = Table::new(spec().part(&shard.columns)).unwrap();
        for &key in keys.iter().filter(|&&key| plan.row_group_of(key) == shard.row_group) {
            let mut slots = [crate::KeyIndex::ABSENT];
            table.create_missing(&[key], &mut slots).unwrap();
            let floats =
                (0..3).flat_map(|run| shard.columns.clone().map(move |at| run * WIDTH + at));
            let mut rows = table.rows_mut();
            rows.with_state(slots[0])
                .iter_mut()
                .zip(floats)
                .for_each(|(to, at)| *to = value(key, at));
        }
        let node = NodeId { role: Role::Server, rank: shard.server as u32 };
        table.save(&folder_of(run, &draft).unwrap(), node).unwrap()
    });
    let manifest = Manifest {
        position: Position { epochs_done, ..Position::default() },
        data: DataIdentity { fingerprint: "0".into(), size: "none".into() },
        settings: Default::default(),
        global_batch_size: 1,
        pieces: pieces.collect(),
    };
    folder_of(run, &CheckpointDir::of(run).commit(&draft, &manifest, 2).unwrap()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_run_of_rows_reads_back_whole_from_any_sharding(
        keys in prop::collection::vec(0..60u64, 0..80),
        grid in (1..4usize, 1..7usize),
        first in 0..60u64,
        count in 0..60usize,
    ) {
        let run = TempDir::new().unwrap();
        let mut rows = vec![f32::NAN; count * 3 * WIDTH];
        SavedRows::open(save(run.path(), &keys, grid, 1)).unwrap().read(&spec(), first, &mut rows).unwrap();
        for (row, key) in rows.chunks(3 * WIDTH).zip(first..) {
            let mut expected = vec![0.0; 3 * WIDTH];
            match keys.contains(&key) {
                true => expected = (0..3 * WIDTH).map(|at| value(key, at)).collect(),
                false => spec().initializer()(key, &mut expected),
            }
            prop_assert_eq!(row, expected);
        }
    }
}

#[test]
fn no_changed_byte_or_cut_of_any_file_goes_unnoticed() {
    let run = TempDir::new().unwrap();
    let (folder, checkpoints) =
        (save(run.path(), &[3, 9], (1, 1), 1), CheckpointDir::of(run.path()));
    let sound = checkpoints.newest_valid(drop).unwrap();
    for file in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
        let bytes = fs::read(&file).unwrap();
        // The last byte of the manifest is only a line end.
        for at in 0..bytes.trim_ascii_end().len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &bytes[..at]] {
                fs::write(&file, damaged).unwrap();
                assert!(checkpoints.newest_valid(drop).is_err(), "byte {at} of {}", file.display());
            }
        }
        fs::write(&file, bytes).unwrap();
    }
    assert!(sound.is_some() && checkpoints.newest_valid(drop).unwrap() == sound);
}

#[test]
fn a_damaged_checkpoint_does_not_count_among_those_kept() {
    let run = TempDir::new().unwrap();
    let folders = [1, 2, 3].map(|epoch| save(run.path(), &[3], (1, 1), epoch));
    fs::remove_file(folders[2].join("manifest.json")).unwrap();
    let mut warnings = Vec::new();
    let found =
        CheckpointDir::of(run.path()).newest_valid(|warning| warnings.push(warning)).unwrap();
    assert_eq!((found.unwrap().1.position.epochs_done, warnings.len()), (2, 1));
    save(run.path(), &[3], (1, 1), 3);
    let entries = fs::read_dir(run.path().join(FOLDER)).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
    names.sort();
    assert_eq!(names, ["000002", "000003.damaged", "000004"]);
}

#[test]
fn names_cannot_lead_out_of_the_folder() {
    for name in ["", "..", "../x", "/x", "a/b"] {
        assert!(folder_of(Path::new("run"), name).is_err(), "{name}");
    }
}
