//! Writes a graph in one piece, or cut into parts.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use sparsemill_core::random::mix;

use super::file::SectionWriter;
use super::graph::{Graph, INDEX_FILE, NO_LABEL, part_file};
use super::parsed::ParsedGraph;
use super::partition::{node_bytes, partition, share_cut};
use super::parts::{Parts, section_names};
use super::summary::{Cut, Description, GraphSummary};

pub(super) fn write_whole(
    mut graph: ParsedGraph,
    source_files: Vec<PathBuf>,
    file: &File,
) -> io::Result<()> {
    let (neighbours, labels) = (graph.take_neighbours(), graph.sort_labels());
    let (nodes, width) = (graph.labels.len() as u32, graph.feature_names.len());
    let mut out = SectionWriter::new(file);
    let index =
        (graph.ids.text.as_bytes(), &graph.ids.offsets[..], &graph.labels[..], &graph.splits[..]);
    add_index(&mut out, index, (&[], &[]))?;
    let all = &Vec::from_iter(0..nodes);
    let bytes =
        add_part(&mut out, (0, all), |node| neighbours.get(node), |it| graph.features_of(it))?;
    let fingerprint =
        out.checksums().fold(u64::from(crc32fast::hash(labels.join("\n").as_bytes())), absorb);
    let unlabelled_nodes = graph.labels.iter().filter(|&&label| label == NO_LABEL).count() as u32;
    out.finish(&Description {
        columns: graph.feature_columns(),
        summary: GraphSummary {
            nodes,
            features: width,
            classes: labels.len(),
            unlabelled_nodes,
            ..graph.summary
        },
        fingerprint,
        partition_fingerprint: fingerprint,
        labels,
        part_bytes: vec![bytes],
        source_files,
    })
}

fn absorb(hash: u64, checksum: u32) -> u64 {
    mix(hash ^ u64::from(checksum))
}

fn add_index(
    out: &mut SectionWriter,
    (id_text, id_offsets, labels, splits): (&[u8], &[u64], &[u32], &[u8]),
    (owners, places): (&[u16], &[u32]),
) -> io::Result<()> {
    out.add("id_text", [id_text])?;
    out.add("id_offsets", [id_offsets])?;
    out.add("labels", [labels])?;
    out.add("splits", [splits])?;
    out.add("owners", [owners])?;
    out.add("places", [places])
}

/// Returns its bytes.
fn add_part<'a>(
    out: &mut SectionWriter,
    (part, nodes): (usize, &[u32]),
    neighbours_of: impl Fn(u32) -> &'a [u32],
    features_of: impl Fn(u32) -> &'a [f32],
) -> io::Result<u64> {
    let ([offsets, neighbours, features], nodes) = (section_names(part), nodes.iter().copied());
    let mut ends = vec![0];
    nodes
        .clone()
        .for_each(|node| ends.push(ends[ends.len() - 1] + neighbours_of(node).len() as u64));
    out.add(&offsets, [&ends[..]])?;
    out.add(&neighbours, nodes.clone().map(&neighbours_of))?;
    out.add(&features, nodes.clone().map(&features_of))?;
    Ok(nodes.map(|node| node_bytes(neighbours_of(node).len(), features_of(node).len())).sum())
}

/// A graph whose nodes have been given their parts.
pub(super) struct Partitioned<'a> {
    graph: &'a Graph,
    whole: &'a Parts,
    owners: Vec<u16>,
    places: Vec<u32>,
    /// The nodes of each part, ascending.
    members: Vec<Vec<u32>>,
    pub description: Description,
}

impl<'a> Partitioned<'a> {
    pub fn new(graph: &'a Graph, whole: &'a Parts, parts: usize) -> Self {
        let owners = partition(whole, parts);
        let (mut members, mut part_bytes) = (vec![Vec::new(); parts], vec![0; parts]);
        let place = |(node, &part): (u32, &u16)| {
            part_bytes[usize::from(part)] += node_bytes(whole.neighbours(node).len(), whole.width);
            members[usize::from(part)].push(node);
            members[usize::from(part)].len() as u32 - 1
        };
        let places = Vec::from_iter((0..).zip(&owners).map(place));
        let largest = part_bytes.iter().copied().max().unwrap_or(0);
        let by_hash =
            Vec::from_iter((0..owners.len() as u64).map(|it| (mix(it) % parts as u64) as u16));
        let mut description = graph.description.clone();
        description.summary.cut = Some(Cut {
            parts,
            edges_cut: share_cut(whole, &owners),
            edges_cut_by_hashing: share_cut(whole, &by_hash),
            largest_part: largest as f64 / part_bytes.iter().sum::<u64>() as f64,
        });
        description.partition_fingerprint =
            absorb(graph.fingerprint(), crc32fast::hash(bytemuck::cast_slice(&owners)));
        description.part_bytes = part_bytes;
        Self { graph, whole, owners, places, members, description }
    }

    fn write(&self, file: &File, has_index: bool, parts: std::ops::Range<usize>) -> io::Result<()> {
        let (Self { graph, whole, .. }, mut out) = (self, SectionWriter::new(file));
        if has_index {
            let index =
                (&graph.id_text[..], &graph.id_offsets[..], &graph.labels[..], &graph.splits[..]);
            add_index(&mut out, index, (&self.owners, &self.places))?;
        }
        for part in parts {
            let nodes = (part, &self.members[part][..]);
            add_part(&mut out, nodes, |node| whole.neighbours(node), |node| whole.features(node))?;
        }
        out.finish(&self.description)
    }

    pub fn write_file(&self, file: &File) -> io::Result<()> {
        self.write(file, true, 0..self.members.len())
    }

    pub fn write_folder(&self, folder: &Path) -> io::Result<()> {
        let files = (0..self.members.len()).map(|part| (part_file(part), part..part + 1));
        files.chain([(INDEX_FILE.into(), 0..0)]).try_for_each(|(name, parts)| {
            let file = File::create(folder.join(name))?;
            self.write(&file, parts.is_empty(), parts).and_then(|()| file.sync_data())
        })
    }
}
