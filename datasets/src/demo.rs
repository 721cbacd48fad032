//! The built-in data: each user favours two genres, which a model can learn. Every genre is
//! equally popular, so popularity alone tells little.

use sparsemill_core::random::Stream;
use sparsemill_core::settings::{DataSettings, Holdout, MinRating};

use crate::interactions::Interactions;
use crate::{DataError, Dataset, Summary};

const USERS: u32 = 3_000;
const GENRES: u32 = 12;
const ITEMS_PER_GENRE: u32 = 125;
const FEWEST_PER_USER: u32 = 30;
const MOST_PER_USER: u32 = 70;

pub fn generate(settings: &DataSettings) -> Result<Dataset, DataError> {
    let misfit = match (settings.min_rating, &settings.holdout, &settings.validation) {
        (MinRating::AtLeast(_), ..) => Some("has no ratings; remove data.min_rating"),
        (_, Holdout::After(_), _) => Some("has no dates; set data.holdout to last or a share"),
        (.., Holdout::File(_)) => {
            Some("is not a file; set data.validation to last, a share or none")
        }
        _ => None,
    };
    if let Some(problem) = misfit {
        return Err(DataError::unusable("demo", problem));
    }
    // Not the user's seed: the data is the same in every run.
    let stream = Stream::new(0, "demo");
    let pairs: Vec<(u32, u32)> = (1..=USERS)
        .flat_map(|user| history(stream.fork(user.into())).into_iter().map(move |i| (user, i)))
        .collect();
    Ok(Interactions::from_pairs(&pairs).into_dataset(settings, Summary::generated("demo")))
}

/// One user's distinct items, oldest first.
fn history(user: Stream) -> Vec<u32> {
    let length = FEWEST_PER_USER + user.below(0, MOST_PER_USER - FEWEST_PER_USER + 1);
    let tastes = [user.below(1, GENRES), user.below(2, GENRES)];
    let mut items = Vec::new();
    let mut draws = 0;
    while items.len() < length as usize {
        let item = draw_item(user.fork(draws), tastes);
        draws += 1;
        if !items.contains(&item) {
            items.push(item);
        }
    }
    // Late draws lean to what is left over; the held-out item should be a typical one.
    items.sort_by_key(|&item| user.fork_text("order").bits(item.into()));
    items
}

fn draw_item(draw: Stream, tastes: [u32; 2]) -> u32 {
    let genre = match draw.below(0, 100) {
        0..72 => tastes[0],
        72..94 => tastes[1],
        _ => draw.below(1, GENRES),
    };
    // A mild lean to the front of each genre, so that popularity beats chance.
    let uniform = draw.unit(2);
    let place = (uniform * (0.4 + 0.6 * uniform) * f64::from(ITEMS_PER_GENRE)) as u32;
    1 + place * GENRES + genre
}

#[cfg(test)]
mod tests {
    use super::*;

    /// HR@10 against 99 unseen items.
    fn hit_rate(data: &Dataset, score: impl Fn(u32, u32) -> usize) -> f64 {
        let is_hit = |&user: &u32| {
            let target = data.test_items(user)[0];
            let stream = Stream::new(user.into(), "test");
            let bar = score(user, target);
            let negatives = (0..)
                .map(|at| stream.below(at, data.items()))
                .filter(|item| *item != target && !data.train_items_of(user).contains(item));
            negatives.take(99).filter(|&item| score(user, item) >= bar).count() < 10
        };
        (0..data.users()).filter(is_hit).count() as f64 / f64::from(data.users())
    }

    #[test]
    fn tastes_predict_far_better_than_popularity() {
        let data = generate(&DataSettings::default()).unwrap();
        let popularity = |item: u32| data.item_counts()[item as usize] as usize;
        let same_genre = |user, item| {
            data.train_items_of(user).iter().filter(|&seen| seen % GENRES == item % GENRES).count()
        };
        let by_popularity = hit_rate(&data, |_, item| popularity(item));
        let by_taste =
            hit_rate(&data, |user, item| same_genre(user, item) * 1000 + popularity(item));
        assert!((0.12..0.25).contains(&by_popularity), "{by_popularity}");
        assert!(by_taste > 0.7, "{by_taste}");
    }

    #[test]
    fn the_data_is_fixed_and_labelled_synthetic() {
        let data = generate(&DataSettings::default()).unwrap();
        let reseeded = generate(&DataSettings { seed: 9, ..DataSettings::default() }).unwrap();
        assert_eq!(data.fingerprint(), reseeded.fingerprint());
        assert_eq!((data.users(), data.items()), (3_000, 1_500));
        assert!(data.summary().interactions.abs_diff(150_000) < 3_000);
        assert!(data.summary().to_string().starts_with("demo (synthetic): 3,000 users"));
    }
}
