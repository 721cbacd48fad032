//! Which samples a worker trains on.

#[cfg(test)]
mod tests;
mod training;

pub use self::training::{Sampler, epoch_draws};
