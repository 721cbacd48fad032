//! Drives the real programs, over real sockets.
#![allow(clippy::unwrap_used)]

mod access;
mod answers;
mod checkpoints;
mod daemons;
mod data;
mod debugging;
mod devices;
mod doctor;
mod equivalence;
mod evaluation;
mod failures;
mod gpu;
mod harness;
mod hetu;
mod hosts;
mod input_limits;
mod libraries;
mod load;
mod many_workers;
mod model_folder;
mod monitoring;
mod nvrtc;
mod pipeline;
mod promises;
mod ranks;
mod real_data;
mod recommend;
mod recovery;
mod saved;
mod server;
mod simulation;
mod traffic;
mod training;
mod trust;
mod user_files;
