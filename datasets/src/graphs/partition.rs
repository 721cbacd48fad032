//! Cuts a graph into parts of about equal bytes, with few edges between them.
//!
//! It is the multilevel scheme of Meyerhenke, Sanders and Schulz (2014). Label propagation finds
//! small clusters, and each becomes one node of a coarser graph. The coarsest graph is cut greedily,
//! and on the way back label propagation moves nodes to the parts that have most of their edges.

use std::cmp::Reverse;

use sparsemill_core::random::mix;

use super::parts::Parts;

pub const MAX_PARTS: usize = 4096;
/// A part has at most this many times the mean of the bytes, unless single nodes are too large.
const MAX_IMBALANCE: f64 = 1.03;
/// A cluster has at most this share of a part's bytes.
const MAX_CLUSTER_SHARE: f64 = 0.125;
const CLUSTERING_ROUNDS: usize = 6;
const REFINING_ROUNDS: usize = 4;
/// A level that keeps more of its nodes than this is not worth its memory.
const MAX_KEPT_SHARE: f64 = 0.9;

pub(super) fn node_bytes(degree: usize, width: usize) -> u64 {
    (size_of::<u64>() + size_of::<u32>() * (degree + width)) as u64
}

/// A graph with weighted nodes and edges.
trait Level {
    fn nodes(&self) -> usize;

    fn weight(&self, node: usize) -> u64;

    /// Each neighbour, with the weight of the edge.
    fn edges(&self, node: usize) -> impl Iterator<Item = (u32, u32)>;
}

impl Level for Parts {
    fn nodes(&self) -> usize {
        self.nodes as usize
    }

    fn weight(&self, node: usize) -> u64 {
        node_bytes(self.neighbours(node as u32).len(), self.width)
    }

    fn edges(&self, node: usize) -> impl Iterator<Item = (u32, u32)> {
        self.neighbours(node as u32).iter().map(|&neighbour| (neighbour, 1))
    }
}

struct Coarse {
    weights: Vec<u64>,
    offsets: Vec<usize>,
    edges: Vec<(u32, u32)>,
}

impl Level for Coarse {
    fn nodes(&self) -> usize {
        self.weights.len()
    }

    fn weight(&self, node: usize) -> u64 {
        self.weights[node]
    }

    fn edges(&self, node: usize) -> impl Iterator<Item = (u32, u32)> {
        self.edges[self.offsets[node]..self.offsets[node + 1]].iter().copied()
    }
}

/// The weight of some edges to each group, and the groups for which it is not 0.
struct Links {
    weights: Vec<u32>,
    groups: Vec<u32>,
}

impl Links {
    fn new(groups: usize) -> Self {
        Self { weights: vec![0; groups], groups: Vec::new() }
    }

    #[inline]
    fn add(&mut self, group: u32, weight: u32) {
        let sum = &mut self.weights[group as usize];
        if *sum == 0 {
            self.groups.push(group);
        }
        *sum = sum.saturating_add(weight);
    }

    fn drain(&mut self) -> impl Iterator<Item = (u32, u32)> {
        self.groups
            .drain(..)
            .map(|group| (group, std::mem::take(&mut self.weights[group as usize])))
    }
}

/// Each node's part. The same graph always gets the same parts.
pub(super) fn partition(graph: &Parts, parts: usize) -> Vec<u16> {
    let mean = (0..graph.nodes()).map(|node| graph.weight(node)).sum::<u64>() as f64 / parts as f64;
    cut(graph, parts, mean).into_iter().map(|part| part as u16).collect()
}

pub(super) fn share_cut(graph: &Parts, owners: &[u16]) -> f64 {
    let (mut ends, mut cut_ends) = (0, 0);
    for (node, part) in (0..).zip(owners) {
        let neighbours = graph.neighbours(node);
        ends += neighbours.len();
        cut_ends += neighbours.iter().filter(|&&other| owners[other as usize] != *part).count();
    }
    cut_ends as f64 / ends.max(1) as f64
}

fn cut(level: &impl Level, parts: usize, mean: f64) -> Vec<u32> {
    let (nodes, limit) = (level.nodes(), (mean * MAX_IMBALANCE) as u64);
    let mut clusters = Vec::from_iter(0..nodes as u32);
    let cluster_limit = (mean * MAX_CLUSTER_SHARE) as u64;
    propagate(level, (&mut clusters, nodes), cluster_limit, CLUSTERING_ROUNDS);
    let count = renumber(&mut clusters);
    let mut owners = if count as f64 > MAX_KEPT_SHARE * nodes as f64 {
        fill_greedily(level, parts, mean as u64)
    } else {
        let of_clusters = cut(&contract(level, &clusters, count), parts, mean);
        clusters.iter().map(|&cluster| of_clusters[cluster as usize]).collect()
    };
    propagate(level, (&mut owners, parts), limit, REFINING_ROUNDS);
    owners
}

/// Moves each node to the group that has most of its edges, among those that stay within `limit`.
/// A node leaves a group that is over the limit, for the lightest if no neighbour's has room.
fn propagate(level: &impl Level, (groups, count): (&mut [u32], usize), limit: u64, rounds: usize) {
    let (mut loads, mut links) = (vec![0; count], Links::new(count));
    groups
        .iter()
        .enumerate()
        .for_each(|(node, &group)| loads[group as usize] += level.weight(node));
    for round in 0..rounds {
        let mut moved = 0;
        for node in 0..level.nodes() {
            let (own, weight) = (groups[node], level.weight(node));
            level.edges(node).for_each(|(other, edge)| links.add(groups[other as usize], edge));
            loads[own as usize] -= weight;
            let has_room = |group: u32| loads[group as usize] + weight <= limit;
            // Ties go by a hash, since the lowest number would let one group flood the graph.
            let merit = |&(group, edges): &(u32, u32)| {
                (
                    edges,
                    group == own,
                    mix(u64::from(group) ^ ((node * rounds + round) as u64) << 32),
                )
            };
            let best = links.drain().filter(|&(group, _)| has_room(group)).max_by_key(merit);
            let chosen = match best {
                Some((group, _)) => group,
                None if has_room(own) || loads[own as usize] == 0 => own,
                None => lightest(&loads),
            };
            loads[chosen as usize] += weight;
            moved += usize::from(chosen != own);
            groups[node] = chosen;
        }
        if 1000 * moved <= level.nodes() {
            return;
        }
    }
}

fn lightest(loads: &[u64]) -> u32 {
    (0..loads.len()).min_by_key(|&group| loads[group]).unwrap_or(0) as u32
}

/// Numbers the groups that have nodes from 0, and returns how many they are.
fn renumber(groups: &mut [u32]) -> usize {
    let (mut numbers, mut count) = (vec![u32::MAX; groups.len()], 0);
    for group in groups {
        if numbers[*group as usize] == u32::MAX {
            (numbers[*group as usize], count) = (count, count + 1);
        }
        *group = numbers[*group as usize];
    }
    count as usize
}

fn contract(level: &impl Level, clusters: &[u32], count: usize) -> Coarse {
    let mut members = Vec::from_iter(0..level.nodes());
    members.sort_by_key(|&node| clusters[node]);
    let mut coarse = Coarse { weights: Vec::new(), offsets: vec![0], edges: Vec::new() };
    let mut links = Links::new(count);
    for members in members.chunk_by(|&first, &second| clusters[first] == clusters[second]) {
        let edges = members.iter().flat_map(|&node| level.edges(node));
        edges.for_each(|(other, edge)| links.add(clusters[other as usize], edge));
        coarse.edges.extend(links.drain().filter(|&(other, _)| other != clusters[members[0]]));
        coarse.offsets.push(coarse.edges.len());
        coarse.weights.push(members.iter().map(|&node| level.weight(node)).sum());
    }
    coarse
}

/// The heaviest node first, each to the part with room that has most of its edges so far.
fn fill_greedily(level: &impl Level, parts: usize, limit: u64) -> Vec<u32> {
    let mut order = Vec::from_iter(0..level.nodes());
    order.sort_by_key(|&node| Reverse(level.weight(node)));
    let (mut owners, mut loads) = (vec![u32::MAX; level.nodes()], vec![0; parts]);
    let mut links = Links::new(parts);
    for node in order {
        let edges = level.edges(node).map(|(other, edge)| (owners[other as usize], edge));
        edges.filter(|&(part, _)| part != u32::MAX).for_each(|(part, edge)| links.add(part, edge));
        let room = |part: u32| limit.checked_sub(loads[part as usize] + level.weight(node));
        // Weighing by the room that is left keeps the first part from taking all that it can hold.
        let merits = links
            .drain()
            .filter_map(|(part, edges)| Some((u128::from(edges) * u128::from(room(part)?), part)));
        owners[node] = merits.max().map_or_else(|| lightest(&loads), |(_, part)| part);
        loads[owners[node] as usize] += level.weight(node);
    }
    owners
}
