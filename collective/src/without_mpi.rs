//! Takes the place of `world.rs` in a build with no MPI. No value of these types can exist.

use sparsemill_core::{Failure, Result};

pub enum World {}

impl World {
    pub fn library() -> Option<String> {
        None
    }

    pub fn start() -> Result<Self> {
        Err(Failure::input(
            "the hybrid and allreduce modes need MPI, which this build lacks; install Open MPI and \
             libclang (`apt install libopenmpi-dev openmpi-bin libclang-dev`), and build with \
             `cargo install --locked --path . --features mpi`",
        ))
    }

    pub fn split(&self, _: bool) -> Option<Group> {
        match *self {}
    }

    pub fn finish(self) {}
}

pub enum Group {}

impl Group {
    pub fn rank(&self) -> usize {
        match *self {}
    }

    pub fn count(&self) -> usize {
        match *self {}
    }

    pub fn all_reduce(&self, _: &[f32], _: &mut [f32]) {}

    pub fn all_gather<T>(&self, _: &[T], _: &mut [T]) {}

    pub fn reduce_scatter(&self, _: &[f32], _: &mut [f32]) {}
}
