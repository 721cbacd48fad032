//! The training loop. It is the same for every model and in every mode. Modes differ in where the
//! weights live ([`ParameterStore`]), in what computes ([`Compute`]), and in who gives the orders
//! ([`SchedulerLink`]).
#![doc(hidden)]

mod batches;
mod compute;
mod debug;
mod gpu_ranks;
mod layout;
mod merge;
mod model;
mod parameters;
mod pooling;
mod prefetch;
mod remote;
mod replicas;
mod schedule;
mod steps;
mod trainer;
mod waiter;

pub use crate::batches::{Slice, SliceKeys};
pub use crate::compute::{Compute, CpuCompute, Resources, ThreadKernels, apply_gradients};
pub use crate::debug::DUMP_FOLDER;
pub use crate::debug::save_profile;
pub use crate::gpu_ranks::{Engine, connect as connect_gpus};
pub use crate::layout::Layout;
pub use crate::model::{
    Assignment, Batch, DebugSamples, LoadOpenRows, MayGoOn, Model, Sampler, SamplingCost, Share,
    Table, TableKind,
};
pub use crate::parameters::{
    BetweenSteps, CacheRules, CachedRows, ClientCache, Collective, Lookup, NOT_PLACED,
    ParameterStore, Partners, Placement, ReadOnlyCache, Resident, RowSource, TableClient,
    WriteBack,
};
pub use crate::pooling::Bags;
pub use crate::remote::{Contact, GraphClient, Links, ServerClient, Transport};
pub use crate::schedule::TrainStep;
pub use crate::steps::{ActiveRange, SchedulerLink, sampled_steps};
pub use crate::trainer::Worker;
pub use crate::waiter::Waiter;
