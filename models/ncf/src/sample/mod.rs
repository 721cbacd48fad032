//! Which samples a worker trains on.

mod permutation;
#[cfg(test)]
mod tests;
mod training;

pub(crate) use self::permutation::Permutation;
pub use self::training::{Sampler, epoch_draws};
