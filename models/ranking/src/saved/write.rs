//! Writes a recommender's model folder.

use std::path::Path;

use indexmap::IndexMap;
use safetensors::Dtype;
use serde_json::{Value, json};
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result};
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::{
    DESCRIPTION_FILE, FORMAT_VERSION, SAVED_SECTIONS, WEIGHTS_FILE, write_whole,
};
use sparsemill_store::tensors::{Output, ReadRows, Tensor, write_tensors};

use super::{FILES, ID_FILES, ITEMS, SEEN_FILE, TITLES_FILE, USERS, ids_of};

/// For `Model::save`: writes the model folder of the run folder `run`.
pub fn write(
    run: &Path,
    job: (&Settings, &Dataset),
    kept_epoch: u32,
    weights: (&[Tensor], &mut dyn ReadRows),
) -> Result<()> {
    write_whole(run, &FILES, |folder| write_files(folder, job, kept_epoch, weights))
}

fn write_files(
    folder: &Path,
    (settings, data): (&Settings, &Dataset),
    kept_epoch: u32,
    (tensors, source): (&[Tensor], &mut dyn ReadRows),
) -> Result<()> {
    let create = |name: &str| Output::create(folder.join(name));
    write_tensors(folder.join(WEIGHTS_FILE), tensors, source)?;
    write_seen(create(SEEN_FILE)?, data)?;
    for table in [USERS, ITEMS] {
        create(ID_FILES[table])?.json(&Vec::from_iter(ids_of(data, table)))?;
    }
    let titles =
        (0..data.items()).filter_map(|item| Some((data.item_id(item), data.item_title(item)?)));
    let titles = IndexMap::<_, _>::from_iter(titles);
    if !titles.is_empty() {
        create(TITLES_FILE)?.json(&titles)?;
    }
    create(DESCRIPTION_FILE)?.json(&describe(settings, data, kept_epoch)?)
}

fn describe(settings: &Settings, data: &Dataset, kept_epoch: u32) -> Result<Value> {
    let all = serde_json::to_value(settings.to_mapping()).map_err(Failure::run)?;
    let mut description = json!({
        "format_version": FORMAT_VERSION,
        "users": data.users(),
        "items": data.items(),
        "synthetic_data": data.summary().synthetic,
        "interactions": data.summary().interactions,
        "split_fingerprint": data.identity().fingerprint,
        "epochs": settings.train.epochs,
        "kept_epoch": kept_epoch,
    });
    for section in SAVED_SECTIONS {
        description[section] = all[section].clone();
    }
    // A warm start takes these up again, but for those that belong to one machine or one night.
    let mut train = all["train"].as_object().cloned().unwrap_or_default();
    train.retain(|key, _| !["init_from", "threads", "device"].contains(&key.as_str()));
    description["train"] = train.into();
    Ok(description)
}

/// Signed integers, since those are what PyTorch indexes with.
fn write_seen(mut file: Output, data: &Dataset) -> Result<()> {
    let mut counts: Vec<i64> = data.item_counts().iter().map(|&count| count.into()).collect();
    let untrained = |user| data.test_items(user).iter().chain(data.validation_items(user)).copied();
    let mut offsets = vec![0];
    for user in 0..data.users() {
        let seen = data.train_items_of(user).len()
            + untrained(user).inspect(|&item| counts[item as usize] += 1).count();
        offsets.push(offsets[user as usize] + seen as i64);
    }
    let tensors = [
        ("offsets", Dtype::I64, vec![offsets.len()]),
        ("item_counts", Dtype::I64, vec![counts.len()]),
        ("items", Dtype::I32, vec![offsets[data.users() as usize] as usize]),
    ];
    file.tensor_header(tensors.into_iter())?;
    file.write(&offsets)?;
    file.write(&counts)?;
    for user in 0..data.users() {
        let mut items = data.train_items_of(user).to_vec();
        untrained(user)
            .for_each(|item| items.insert(items.partition_point(|&other| other < item), item));
        file.write(&items)?;
    }
    file.finish()
}
