//! A job, as the commands and the training loop see it.

use std::ops::Range;
use std::path::Path;

use indicatif::HumanCount;
use sparsemill_core::metrics::{Counts, Metrics};
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::{CachePolicy, Holdout, Settings};
use sparsemill_core::{Failure, Notice, Result, division};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Data, Host, Workload};
use sparsemill_kernels::Team;
use sparsemill_store::tensors::{ReadRows, Tensor};
use sparsemill_worker::{
    Assignment, Contact, Engine, MayGoOn, Model, ReadOnlyCache, RowSource, Share, Table, Worker,
};

use crate::data::classes_of_labels;
use crate::evaluation::{CHUNK_NODES, evaluate};
use crate::inference::classify;
use crate::job::Job;
use crate::metrics::{self, METRICS, TEST, VALIDATION};
use crate::sample::{Sampler, share_of};
use crate::saved::{self, Saved, source_fingerprint};
use crate::source::{GraphSource, READ_FLOATS, cached_rows};
use crate::{first_weights, unknown_nodes};

/// The share that stands for a graph's own split, since a stored job spells its defaults out.
const DEFAULT_SHARE: Holdout = Holdout::Share(0.1);

impl Job {
    /// Refuses the settings that this graph has no use for.
    fn check_settings(&self) -> Result<()> {
        let (Self { settings, data, network, .. }, cluster) =
            (self, self.settings.cluster.as_ref());
        let rules = [
            ("data.holdout", &settings.data.holdout, data.graph.summary().has_split),
            ("data.validation", &settings.data.validation, data.graph.has_own_validation()),
        ];
        let other_share = rules.into_iter().find(|(_, rule, is_given)| {
            *is_given && ![Holdout::None, DEFAULT_SHARE].contains(rule)
        });
        let looks_ahead =
            cluster.and_then(|it| it.cache).is_some_and(|it| it.policy == CachePolicy::Lookahead);
        let row_keys =
            [("model.factors", 64.0), ("model.init_std", 0.1), ("train.embedding_l2", 0.0)];
        let row_key = row_keys.into_iter().find(|(key, default)| {
            settings.value(key).and_then(|it| it.as_f64()) != Some(*default)
        });
        Err(Failure::input(match (other_share, row_key) {
            (Some((key, ..)), _) => {
                format!(
                    "{key} is a share, but the graph has its own split; remove {key}, or set it to none"
                )
            }
            _ if network.learns_rows => return Ok(()),
            (_, Some((key, _))) => {
                format!(
                    "{key} applies only to a graph with no features, which learns a row for each node; remove it"
                )
            }
            _ if looks_ahead => {
                "cluster.cache.policy must be lru, lfu or lfuopt for a graph's features".into()
            }
            _ => return Ok(()),
        }))
    }

    /// The nodes that measure a saved model, with their splits' prefixes.
    fn unseen_nodes(
        &self,
        model: &Saved,
        host: &dyn Host,
    ) -> Result<[(&'static str, Vec<u32>); 2]> {
        let (graph, splits, trained) = (&self.data.graph, &self.data.splits, model.trained()?);
        let is_unseen = |node: &u32| trained.row_of(graph.id(*node)).is_none();
        let unseen = |nodes: &[u32]| Vec::from_iter(nodes.iter().copied().filter(is_unseen));
        let parts = if model.description.source_fingerprint == source_fingerprint(graph) {
            [(VALIDATION, unseen(&splits.validation)), (TEST, unseen(&splits.test))]
        } else {
            let labelled = (0..graph.nodes()).filter(|&node| graph.label(node).is_some());
            let nodes = Vec::from_iter(labelled.filter(is_unseen));
            host.qualify(&format!(
                "This is not the model's own graph, so the test is its {} labelled nodes that the model was not trained on",
                HumanCount(nodes.len() as u64)
            ))?;
            [(VALIDATION, Vec::new()), (TEST, nodes)]
        };
        match parts.iter().all(|(_, nodes)| nodes.is_empty()) {
            true => Err(Failure::input(
                "the graph has no labelled node that is held out from the model; --data scores it on another graph",
            )),
            false => Ok(parts),
        }
    }
}

impl Workload for Job {
    fn data(&self) -> &dyn Data {
        &self.data
    }

    fn check(&self, _: bool) -> Result<Vec<Notice>> {
        self.check_settings()?;
        let (Self { settings, data, .. }, mut notices) = (self, Vec::new());
        if data.classes.len() < 2 || data.splits.training.is_empty() {
            return Err(Failure::input(format!(
                "the graph has fewer than two classes among its training nodes, which number {}; check its labels and its split \
                 with `sparsemill data inspect`, or set data.columns.label",
                data.splits.training.len()
            )));
        }
        if settings.eval.every != 0 && settings.data.has_validation() && !data.can_validate() {
            notices.push(Notice::warning(
                "the graph has no validation nodes, so the last epoch is kept",
            ));
        }
        let (parts, servers) =
            (data.graph.part_bytes().len(), settings.cluster.as_ref().map_or(1, |it| it.servers));
        if !parts.is_multiple_of(servers as usize) {
            notices.push(Notice::Warning(format!(
                "the graph has {parts} parts, which {servers} servers cannot share evenly; partition it again"
            )));
        }
        Ok(notices)
    }

    fn train(&self, worker: Worker, engine: Engine) -> Result<()> {
        let (graph, Assignment { rank, level, .. }) = (&self.data.graph, worker.assignment);
        let source = match self.settings.cluster.as_ref().zip(worker.member) {
            Some((cluster, (member, access))) => {
                GraphSource::connect(graph, cluster, Contact::of_servers(member, cluster, access))?
            }
            None => GraphSource::Local(graph.load_all()?),
        };
        self.source.get_or_init(|| source);
        sparsemill_nn::train(worker, engine, Sampler::new(self, rank, level)?, &self.network)
    }

    fn evaluate_saved(&self, model: &SavedModel, host: &dyn Host) -> Result<Metrics> {
        let (model, graph) = (&Saved::open(model.folder())?, &self.data.graph);
        let (parts, mut predicted) = (self.unseen_nodes(model, host)?, Vec::new());
        let team = &mut Team::new(self.settings.train.threads_among(1))?;
        let unknown = classify((model, graph), (host.level(), team), |_, classes| {
            predicted.extend_from_slice(classes);
            Ok(true)
        })?;
        unknown_nodes(unknown).iter().for_each(|notice| host.show(notice));
        let (classes, mut counts) =
            (classes_of_labels(graph, model.classes.iter()), metrics::empty_counts(false));
        for (split, nodes) in parts {
            let pairs = nodes
                .iter()
                .filter_map(|&node| Some([classes[graph.label(node)?], predicted[node as usize]]));
            metrics::count(&mut counts, split, model.description.majority_class, pairs);
        }
        Ok((METRICS.compute)(&counts))
    }
}

impl Model for Job {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn tables(&self) -> &[Table] {
        &self.tables
    }

    fn data_identity(&self) -> DataIdentity {
        self.data.identity()
    }

    fn share(&self, rank: u32) -> Share {
        Share { groups: division::len_of(&share_of(self, rank)), owned_keys: 0..0 }
    }

    fn host_bytes(&self, share: &Share, threads: usize) -> u64 {
        let nodes = self.settings.groups_per_step().min(share.groups as usize).div_ceil(threads);
        let [layers, inputs] = self.slice_floats(nodes);
        let evaluation = self
            .floats_of_whole_graph()
            .map_or(threads * self.slice_floats(CHUNK_NODES)[0], |it| 2 * it);
        // A slice has its layers' gradients too, and the dense weights in six forms.
        let mut floats =
            threads * (2 * layers + 2 * inputs + 6 * self.network.weights()) + 3 * evaluation / 2;
        let mut cache_bytes = 0;
        if let Some(cluster) = &self.settings.cluster {
            floats += (4 * threads + 1) * (inputs + 2 * READ_FLOATS.min(inputs));
            let graph = &self.data.graph;
            cache_bytes =
                cached_rows(graph, cluster) * ReadOnlyCache::row_bytes(graph.summary().features);
        }
        (floats * size_of::<f32>() + cache_bytes) as u64
    }

    fn gpu_bytes(&self) -> usize {
        let [layers, inputs] =
            self.slice_floats(self.settings.groups_per_step().min(self.data.splits.training.len()));
        let rows =
            self.tables.iter().map(|table| 2 * table.step_keys * table.spec.width).sum::<usize>();
        let floats = 2 * layers + 2 * inputs + rows + 6 * self.network.weights();
        sparsemill_nn::cuda::layer_bytes(&self.settings, floats)
    }

    fn first_rows(&self, load: &mut dyn FnMut(usize, RowSource) -> Result<()>) -> Result<()> {
        first_weights::load(self, load)
    }

    fn evaluate(
        &self,
        assignment: Assignment,
        weights: &mut dyn ReadRows,
        team: &mut Team,
        may_go_on: MayGoOn,
    ) -> Result<Option<Counts>> {
        evaluate((self, assignment), weights, team, may_go_on)
    }

    fn tensors(&self, _: Range<u32>) -> Vec<Tensor> {
        saved::tensors(self)
    }

    fn save(&self, run: &Path, epoch: u32, weights: &mut dyn ReadRows, _: &mut Team) -> Result<()> {
        saved::write(run, self, epoch, weights)
    }
}
