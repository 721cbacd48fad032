//! What computes a stage's layers: the CPU's threads, or a GPU.

use std::ops::Range;

use sparsemill_core::Result;
use sparsemill_kernels::Team;

use crate::cpu::{Inputs, Returns, Section};
use crate::gpu;
use crate::regularizers::Regularizers;

/// The methods are those of [`Section`], for a whole micro-batch.
pub enum Layers {
    /// Each thread takes a fixed share of the groups, and has room for its dense gradients.
    Cpu(Team, Vec<(Section, Vec<f32>)>),
    Gpu(Box<gpu::Section>),
}

impl Layers {
    pub fn load(&mut self, dense: &[f32]) -> Result<()> {
        match self {
            Self::Cpu(team, sections) => team.each(sections, |_, (section, _)| section.load(dense)),
            Self::Gpu(section) => section.load(dense)?,
        }
        Ok(())
    }

    /// `own` is the stage's part of `dense`.
    pub fn take_gradients(&mut self, dense: &mut [f32], own: Range<usize>) -> Result<()> {
        match self {
            Self::Cpu(team, sections) => {
                team.each(sections, |_, (section, gradients)| section.take_gradients(gradients));
                dense[own.clone()].fill(0.0);
                sections.iter().for_each(|(_, gradients)| {
                    add(&mut dense[own.clone()], &gradients[own.clone()])
                });
                Ok(())
            }
            Self::Gpu(section) => section.take_gradients(dense),
        }
    }

    pub fn forward(&mut self, inputs: &Inputs, regularizers: Regularizers) -> Result<Vec<f32>> {
        match self {
            Self::Cpu(team, sections) => {
                let parts = share(team, sections, inputs, |section, groups| {
                    section.forward(inputs, groups, regularizers)
                });
                Ok(parts.into_iter().reduce(|all, part| [all, part].concat()).unwrap_or_default())
            }
            Self::Gpu(section) => section.forward(inputs, regularizers),
        }
    }

    pub fn backward(
        &mut self,
        inputs: &Inputs,
        regularizers: Regularizers,
        later: Option<&Returns>,
    ) -> Result<Returns> {
        let (team, sections) = match self {
            Self::Cpu(team, sections) => (team, sections),
            Self::Gpu(section) => return section.backward(inputs, regularizers, later),
        };
        let parts = share(team, sections, inputs, |section, groups| {
            section.backward(inputs, groups, regularizers, later)
        });
        let join = |mut all: Returns, part: Returns| {
            all.loss += part.loss;
            all.rows.iter_mut().zip(&part.rows).for_each(|(sums, rows)| add(sums, rows));
            all.input_gradients.extend(part.input_gradients);
            all.logit_gradients.extend(part.logit_gradients);
            all
        };
        Ok(parts.into_iter().reduce(join).unwrap_or_default())
    }
}

fn share<T: Default + Send>(
    team: &mut Team,
    sections: &mut [(Section, Vec<f32>)],
    inputs: &Inputs,
    work: impl Fn(&mut Section, Range<usize>) -> T + Sync,
) -> Vec<T> {
    let (groups, threads) = (inputs.batch.users.len(), team.threads());
    let mut parts = Vec::from_iter(sections.iter_mut().map(|(section, _)| (section, T::default())));
    team.each(&mut parts, |thread, (section, result)| {
        *result = work(section, groups * thread / threads..groups * (thread + 1) / threads);
    });
    parts.into_iter().map(|(_, result)| result).collect()
}

fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
