//! Writes a recommender's model folder.

use std::path::Path;

use indexmap::IndexMap;
use safetensors::Dtype;
use serde_json::{Value, json};
use sparsemill_core::Result;
use sparsemill_core::settings::Settings;
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::{self, DESCRIPTION_FILE, WEIGHTS_FILE, write_whole};
use sparsemill_store::tensors::{Output, ReadRows, Tensor, write_tensors};

use super::ancestry::{UNRECORDED_FIELD, is_unrecorded};
use super::{DISLIKES_FILE, FILES, ID_FILES, ITEMS, SEEN_FILE, TITLES_FILE, USERS, ids_of};

/// For `Model::save`: writes the model folder of the run folder `run`.
pub fn write(
    run: &Path,
    job: (&Settings, &Dataset),
    kept_epoch: u32,
    weights: (&[Tensor], &mut dyn ReadRows),
) -> Result<()> {
    write_whole(run, &FILES, |folder| write_files(folder, job, (kept_epoch, false), weights))
}

/// The same for a model that reads the repeats in a history.
pub fn write_with_repeats(
    run: &Path,
    job: (&Settings, &Dataset),
    kept_epoch: u32,
    weights: (&[Tensor], &mut dyn ReadRows),
) -> Result<()> {
    write_whole(run, &FILES, |folder| write_files(folder, job, (kept_epoch, true), weights))
}

fn write_files(
    folder: &Path,
    (settings, data): (&Settings, &Dataset),
    (kept_epoch, with_repeats): (u32, bool),
    (tensors, source): (&[Tensor], &mut dyn ReadRows),
) -> Result<()> {
    let create = |name: &str| Output::create(folder.join(name));
    write_tensors(folder.join(WEIGHTS_FILE), tensors, source)?;
    write_seen(create(SEEN_FILE)?, data, is_unrecorded(settings, data), with_repeats)?;
    for table in [USERS, ITEMS] {
        create(ID_FILES[table])?.json(&Vec::from_iter(ids_of(data, table)))?;
    }
    let titles =
        (0..data.items()).filter_map(|item| Some((data.item_id(item), data.item_title(item)?)));
    let titles = IndexMap::<_, _>::from_iter(titles);
    if !titles.is_empty() {
        create(TITLES_FILE)?.json(&titles)?;
    }
    if !data.unlisted_dislikes().is_empty() {
        create(DISLIKES_FILE)?.json(&data.unlisted_dislikes())?;
    }
    create(DESCRIPTION_FILE)?.json(&describe((settings, data), kept_epoch, with_repeats)?)
}

fn describe(
    (settings, data): (&Settings, &Dataset),
    kept_epoch: u32,
    with_repeats: bool,
) -> Result<Value> {
    let mut description = json!({
        "users": data.users(),
        "items": data.items(),
        "synthetic_data": data.summary().synthetic,
        "interactions": data.summary().interactions,
        "split_fingerprint": data.identity().fingerprint,
        "source_fingerprint": format!("{:016x}", data.source_fingerprint()),
        "has_order": data.has_order(),
    });
    if data.summary().rating_rule.is_some() {
        description["min_rating"] = data.summary().min_rating.map_or(json!("none"), Value::from);
    }
    if let Some((_, latest)) = data.summary().time_span.filter(|_| with_repeats) {
        description["latest_time"] = latest.into();
    }
    if is_unrecorded(settings, data) {
        description[UNRECORDED_FIELD] = true.into();
    }
    folder::describe(settings, kept_epoch, description)
}

/// Signed integers, since those are what PyTorch indexes with.
fn write_seen(
    mut file: Output,
    data: &Dataset,
    held_out_is_trained: bool,
    with_repeats: bool,
) -> Result<()> {
    let users = 0..data.users();
    let positives = users.clone().map(|user| data.positives_of(user));
    let held_out = |user| &data.positives_of(user)[data.history_of(user).len()..];
    let mut counts = Vec::from_iter(data.item_counts().iter().copied().map(i64::from));
    users.clone().flat_map(held_out).for_each(|&item| counts[item as usize] += 1);
    let disliked = users.clone().map(|user| data.disliked(user));
    let (offsets, disliked_offsets) = (offsets_of(positives.clone()), offsets_of(disliked.clone()));
    let [len, disliked_len] = [&offsets, &disliked_offsets].map(|ends| ends[users.len()] as usize);
    let repeats = users.clone().filter(|_| with_repeats).map(|user| data.repeats_of(user));
    let repeats = Vec::from_iter(repeats);
    let repeats = repeats.iter().map(Vec::as_slice);
    let repeat_offsets = offsets_of(repeats.clone());
    let tensors = [
        ("offsets", Dtype::I64, offsets.len()),
        ("item_counts", Dtype::I64, counts.len()),
        ("disliked_offsets", Dtype::I64, offsets.len()),
        ("sequence_offsets", Dtype::I64, offsets.len()),
        ("items", Dtype::I32, len),
        ("history", Dtype::I32, len),
        ("disliked", Dtype::I32, disliked_len),
        ("sequence", Dtype::I32, repeat_offsets[repeat_offsets.len() - 1] as usize),
        ("weights", Dtype::F32, len),
        ("trained", Dtype::U8, len),
    ];
    let tensors = tensors.into_iter().filter(|(name, ..)| match *name {
        "weights" => data.summary().weighted,
        "sequence" | "sequence_offsets" => with_repeats,
        _ => true,
    });
    file.tensor_header(tensors.map(|(name, dtype, len)| (name, dtype, vec![len])))?;
    [offsets, counts, disliked_offsets].iter().try_for_each(|values| file.write(values))?;
    if with_repeats {
        file.write(&repeat_offsets)?;
    }
    for user in users.clone() {
        // The training items are in order already, so only the few held-out ones are sorted.
        let (mut rest, mut others) = (data.train_items_of(user), Vec::from(held_out(user)));
        others.sort_unstable();
        for item in others {
            let (before, after) = rest.split_at(rest.partition_point(|&it| it < item));
            file.write(before).and_then(|()| file.write(&[item]))?;
            rest = after;
        }
        file.write(rest)?;
    }
    positives.chain(disliked).chain(repeats).try_for_each(|items| file.write(items))?;
    users
        .clone()
        .filter_map(|user| data.positive_weights(user))
        .try_for_each(|weights| file.write(weights))?;
    for user in users {
        let mut trained = vec![1u8; data.history_of(user).len()];
        trained.resize(data.positives_of(user).len(), held_out_is_trained.into());
        file.write(&trained)?;
    }
    file.finish()
}

/// Where each list starts, and then where the last one ends.
fn offsets_of<'a>(lists: impl Iterator<Item = &'a [u32]>) -> Vec<i64> {
    let ends = lists.scan(0, |end, list| {
        *end += list.len() as i64;
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}
