//! What every family of recommenders needs: evaluation, the model folder, and answers from a saved
//! model. It knows no one family.
#![doc(hidden)]

mod candidates;
mod catalogue;
mod evaluation;
mod item_set;
mod job;
mod metrics;
mod model;
mod rank_counts;
mod ranker;
mod recommender;
pub mod saved;
mod saved_evaluation;
mod shares;
mod shortlist;
#[cfg(test)]
mod tests;
mod top;
mod weights;

pub use self::evaluation::{Evaluation, Recorder, evaluate};
pub use self::item_set::ItemSet;
pub use self::job::{check, fit_batch_size, load};
pub use self::metrics::METRICS;
pub use self::model::{ItemVectors, ListScorer, Query, Scorer, VectorModel, set_length};
pub use self::recommender::recommender;
pub use self::saved_evaluation::{evaluate_saved, evaluate_saved_vectors};
pub use self::shares::{interactions_of, share_of, users_of};
pub use self::weights::{LossWeights, confidence};
