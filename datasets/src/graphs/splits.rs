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

impl NodeSplits {
    /// A graph's own split stands, and otherwise the shares go by a hash of each id. Either way, the
    /// nodes of a split that is `none` are trained on.
    pub fn of(graph: &Graph, settings: &DataSettings) -> Self {
        let share = |rule: &Holdout| if let Holdout::Share(share) = rule { *share } else { 0.0 };
        let (test_share, validation_share) =
            (share(&settings.holdout), share(&settings.validation));
        let (draws, mut splits) = (Stream::new(settings.seed, "node splits"), Self::default());
        let takes_all = !settings.has_test() && !settings.has_validation();
        for node in (0..graph.nodes()).filter(|&node| graph.label(node).is_some()) {
            let (is_test, is_validation) = if graph.summary().has_split {
                let is = |split: GivenSplit| graph.splits[node as usize] == split as u8;
                if is(GivenSplit::None) && !takes_all {
                    continue;
                }
                (is(GivenSplit::Test), is(GivenSplit::Validation))
            } else {
                let draw = draws.fork_text(graph.id(node)).unit(0);
                (draw < test_share, 1.0 - draw <= validation_share)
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
        Notice::Info(format!(
            "{whose} split: {training} to train on, {validation} for validation, {test} for the test"
        ))
    }
}
