//! Writes a graph with the size and layout of ogbn-products. Degrees follow a power law, most edges
//! stay within a class, and the features show a node's class faintly. So there is something to
//! learn and something to partition, but nothing about real quality.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use sparsemill_columns::map_in_order;
use sparsemill_core::permutation::Permutation;
use sparsemill_core::random::Stream;

use crate::graphs::SYNTHETIC_FILE;

const NODES: f64 = 2_449_029.0;
const EDGES: f64 = 61_859_140.0;
/// Where the training nodes and the validation nodes end.
const SPLIT_ENDS: [f64; 2] = [196_615.0, 235_938.0];
const FEATURES: u64 = 100;
const CLASSES: u64 = 47;
/// It gives the busiest node about as many edges as the real graph's has.
const SKEW: f64 = 1.7;
const SHARE_WITHIN_CLASS: f64 = 0.8;
const SIGNAL: f32 = 0.15;
const NUMBERS_PER_JOB: u64 = 1 << 17;

pub(super) fn write_folder(scale: f64, folder: &Path) -> io::Result<u64> {
    let nodes = ((NODES * scale).round() as u64).max(4 * CLASSES);
    let edges = (EDGES / NODES * nodes as f64).round() as u64;
    let stream = Stream::new(0, "products");
    // A node's rank decides its degree and its class, and its number shows neither.
    let (order, mut classes) = (Permutation::new(nodes, stream.fork(0)), vec![0; nodes as usize]);
    (0..nodes).for_each(|rank| classes[order.at(rank) as usize] = rank % CLASSES);
    let file = |name: &str| folder.join(format!("{name}.csv.gz"));
    let number =
        |line: &mut Vec<u8>, value: u64| line.extend(itoa::Buffer::new().format(value).bytes());

    write_lines(&file("raw/edge"), 0..edges, 2, |edge, line| {
        let draws = stream.fork(1).fork(edge);
        let [first, mut second] =
            [0, 1].map(|end| (libm::pow(draws.unit(end), SKEW) * nodes as f64) as u64);
        if draws.unit(2) < SHARE_WITHIN_CLASS {
            second = (second / CLASSES).min(nodes / CLASSES - 1) * CLASSES + first % CLASSES;
        }
        number(line, order.at(first));
        line.push(b',');
        number(line, order.at(second));
    })?;
    let centre = |at: u64| stream.fork(2).normal_pair(at)[0];
    let centres = Vec::from_iter((0..CLASSES * FEATURES).map(centre));
    write_lines(&file("raw/node-feat"), 0..nodes, FEATURES, |node, line| {
        let noise = (0..).flat_map(|pair| stream.fork(3).fork(node).normal_pair(pair));
        let centre = &centres[(classes[node as usize] * FEATURES) as usize..][..FEATURES as usize];
        for (centre, noise) in centre.iter().zip(noise) {
            let thousandths = ((SIGNAL * centre + noise) * 1e3) as i32;
            line.extend((thousandths < 0).then_some(b'-'));
            let size = thousandths.unsigned_abs().min(9999);
            let [ones, tenths, hundredths, last] =
                [1000, 100, 10, 1].map(|unit| b'0' + (size / unit % 10) as u8);
            line.extend([ones, b'.', tenths, hundredths, last, b',']);
        }
        line.pop();
    })?;
    write_lines(&file("raw/node-label"), 0..nodes, 1, |node, line| {
        number(line, classes[node as usize])
    })?;
    let [training, validation] = SPLIT_ENDS.map(|end| (end / NODES * nodes as f64).round() as u64);
    for (name, numbers) in [
        ("raw/num-node-list", nodes..nodes + 1),
        ("raw/num-edge-list", edges..edges + 1),
        ("split/random/train", 0..training),
        ("split/random/valid", training..validation),
        ("split/random/test", validation..nodes),
    ] {
        write_lines(&file(name), numbers, 1, |value, line| number(line, value))?;
    }
    let note = "This graph is synthetic. `sparsemill data synth products` wrote it.\n";
    fs::write(folder.join(SYNTHETIC_FILE), note).map(|()| nodes)
}

/// Each job packs its lines, of `width` numbers each, as a member of the gzip file.
fn write_lines(
    path: &Path,
    lines: Range<u64>,
    width: u64,
    write: impl Fn(u64, &mut Vec<u8>) + Sync,
) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let (mut file, len) = (File::create(path)?, NUMBERS_PER_JOB / width);
    let pack = |first: u64| {
        let (mut text, mut packed) = (Vec::new(), GzEncoder::new(Vec::new(), Compression::fast()));
        for line in first..lines.end.min(first + len) {
            write(line, &mut text);
            text.push(b'\n');
        }
        packed.write_all(&text).and_then(|()| packed.finish())
    };
    map_in_order(lines.clone().step_by(len as usize), pack, |packed| file.write_all(&packed?))
}
