//! Which of the files in a folder or an archive make up the table, judged by their names.

use std::collections::HashSet;

const RATINGS_NAMES: [&str; 3] = ["ratings.csv", "ratings.dat", "u.data"];
pub(super) const TITLES_NAMES: [&str; 3] = ["movies.csv", "movies.dat", "u.item"];
const TABLE_ENDINGS: &str = "csv tsv tab psv txt dat data json jsonl ndjson parquet parq pq arrow \
    arrows feather ipc mtx xlsx xlsm xlsb xls ods zip tar tgz";
pub(super) const PACKED_ENDINGS: [&str; 6] = ["", ".gz", ".zst", ".zstd", ".bz2", ".xz"];
const NOTES: [&str; 4] = ["readme", "license", "licence", "manifest"];

/// Places in a list of names.
pub(super) struct Selection {
    pub parts: Vec<usize>,
    pub titles: Option<usize>,
    /// Files that the user may have meant to be read.
    pub passed_over: Vec<String>,
}

impl Selection {
    /// `names` are relative paths. The error completes a sentence about the folder or archive.
    pub fn among(names: &[String]) -> Result<Self, String> {
        let is_visible = |name: &str| !name.ends_with('/') && !name.split('/').any(is_hidden);
        let mut files: Vec<usize> = (0..names.len()).filter(|&at| is_visible(&names[at])).collect();
        files.sort_by_key(|&at| &names[at]);
        let having = |test: fn(&str) -> bool| -> Vec<usize> {
            files.iter().copied().filter(|&at| test(leaf(&names[at]))).collect()
        };
        let titles = having(is_titles_name).first().copied();
        let only = |at| Ok(Self { parts: vec![at], titles, passed_over: Vec::new() });
        match (&having(is_ratings_name)[..], &files[..]) {
            (&[at], _) => return only(at),
            ([], &[at]) if titles.is_none() => return only(at),
            ([], _) => {}
            _ => return Err("holds more than one ratings file; pass the path of one".into()),
        }
        let mut tables = having(is_table_name);
        // A workbook beside other tables is more often a copy or a report than one more part.
        if !tables.iter().all(|&at| is_workbook_name(&names[at])) {
            tables.retain(|&at| !is_workbook_name(&names[at]));
        }
        let level = tables.iter().map(|&at| depth(&names[at])).min().ok_or(
            "holds no table (such as CSV, JSON, Parquet or a workbook); pass the path of the file itself",
        )?;
        let tables = HashSet::<usize>::from_iter(tables);
        let is_part = |at: usize| tables.contains(&at) && depth(&names[at]) == level;
        let (parts, others): (Vec<usize>, _) = files.iter().partition(|&&at| is_part(at));
        let others = others.into_iter().map(|at| names[at].clone());
        let is_unexpected = |name: &String| !is_note(leaf(name)) && !is_titles_name(leaf(name));
        Ok(Self { parts, titles, passed_over: others.filter(is_unexpected).collect() })
    }
}

/// Spark and Hadoop start the names of their markers with an underscore.
pub(super) fn is_hidden(name: &str) -> bool {
    name != "." && name.starts_with(['.', '_', '~'])
}

pub(super) fn is_ratings_name(name: &str) -> bool {
    RATINGS_NAMES.contains(&unpacked_name(name))
}

pub(super) fn unpacked_name(name: &str) -> &str {
    PACKED_ENDINGS[1..].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

pub(super) fn leaf(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

fn is_titles_name(name: &str) -> bool {
    TITLES_NAMES.contains(&unpacked_name(name))
}

fn is_workbook_name(name: &str) -> bool {
    let ending = name.rsplit('.').next().unwrap_or_default().to_lowercase();
    ending.starts_with("xls") || ending == "ods"
}

fn is_note(name: &str) -> bool {
    NOTES.iter().any(|note| name.to_lowercase().starts_with(note))
}

/// Parts such as `part-00000` have no ending, and those such as `orders.csv.001` a number.
fn is_table_name(name: &str) -> bool {
    let lowered = name.to_lowercase();
    let has_ending = unpacked_name(&lowered).rsplit_once('.').is_none_or(|(_, ending)| {
        TABLE_ENDINGS.split(' ').any(|known| known == ending) || ending.parse::<u32>().is_ok()
    });
    has_ending && !is_note(name) && !is_titles_name(name)
}

/// Partitions such as `year=2024` do not count as a level.
fn depth(name: &str) -> usize {
    name.rsplit('/').skip(1).filter(|folder| !folder.contains('=')).count()
}
