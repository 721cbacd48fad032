//! Divides the users among workers and threads.

use std::ops::Range;

use sparsemill_core::settings::Settings;
use sparsemill_datasets::Dataset;

/// The users that a worker trains and evaluates.
pub fn users_of(settings: &Settings, data: &Dataset, rank: u32) -> Range<u32> {
    share_of(data, &(0..data.users()), rank as usize, settings.workers() as usize)
}

/// The numbers of the training interactions of `users`.
pub fn interactions_of(data: &Dataset, users: &Range<u32>) -> Range<u64> {
    data.train_offsets()[users.start as usize]..data.train_offsets()[users.end as usize]
}

/// Part `index` of `users` cut into `parts` runs with about as many interactions each.
pub fn share_of(data: &Dataset, users: &Range<u32>, index: usize, parts: usize) -> Range<u32> {
    let interactions = interactions_of(data, users);
    let offsets = &data.train_offsets()[users.start as usize..users.end as usize];
    let boundary = |index: usize| {
        if index == parts {
            return users.end;
        }
        let before = (interactions.end - interactions.start) * index as u64 / parts as u64;
        users.start + offsets.partition_point(|&offset| offset < interactions.start + before) as u32
    };
    boundary(index)..boundary(index + 1)
}
