//! Which labelled nodes a job trains on, and which it holds out.

use sparsemill_core::Notice;
use sparsemill_core::random::Stream;
use sparsemill_core::settings::{DataSettings, Holdout};

use super::graph::Graph;
use super::parsed::GivenSplit;
use crate::summary::counted;

/// Each list is ascending.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSplits {
    pub training: Vec<u32>,
    pub validation: Vec<u32>,
    pub test: Vec<u32>,
}

impl Graph {
    pub fn has_own_validation(&self) -> bool {
        self.splits.contains(&(GivenSplit::Validation as u8))
    }
}

impl NodeSplits {
    /// A graph's own split stands, and otherwise the shares go by a hash of each id. Either way, the
    /// nodes of a split that is `none` are trained on. A split with no validation nodes gives up a
    /// share of its training nodes.
    pub fn of(graph: &Graph, settings: &DataSettings) -> Self {
        let share = |rule: &Holdout| if let Holdout::Share(share) = rule { *share } else { 0.0 };
        let (test_share, validation_share) =
            (share(&settings.holdout), share(&settings.validation));
        let (draws, mut splits) = (Stream::new(settings.seed, "node splits"), Self::default());
        let takes_all = !settings.has_test() && !settings.has_validation();
        let has_own_validation = graph.has_own_validation();
        for node in (0..graph.nodes()).filter(|&node| graph.label(node).is_some()) {
            let draw = || draws.fork_text(graph.id(node)).unit(0);
            let is = |split: GivenSplit| graph.splits[node as usize] == split as u8;
            let is_test = match graph.summary().has_split {
                true if is(GivenSplit::None) && !takes_all => continue,
                true => is(GivenSplit::Test),
                false => draw() < test_share,
            };
            let is_validation = match has_own_validation {
                true => is(GivenSplit::Validation),
                false => {
                    !(is_test && graph.summary().has_split) && 1.0 - draw() <= validation_share
                }
            };
            match (is_test && settings.has_test(), is_validation && settings.has_validation()) {
                (true, _) => splits.test.push(node),
                (_, true) => splits.validation.push(node),
                _ => splits.training.push(node),
            }
        }
        splits
    }

    pub fn describe(&self, graph: &Graph) -> Notice {
        let [training, validation, test] = [&self.training, &self.validation, &self.test]
            .map(|it| counted(it.len() as u64, "node"));
        let whose = if graph.summary().has_split { "The graph's own" } else { "A random" };
        let is_taken =
            graph.summary().has_split && !graph.has_own_validation() && !self.validation.is_empty();
        let how = if is_taken { " taken from those" } else { "" };
        Notice::Info(format!(
            "{whose} split: {training} to train on, {validation}{how} for validation, {test} for the test"
        ))
    }
}
