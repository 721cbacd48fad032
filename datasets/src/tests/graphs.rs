use std::collections::{BTreeMap, BTreeSet};

use sparsemill_core::random::Stream;

use super::*;
use crate::graphs::{Graph, Neighbours, NodeSplits};

const NODES: &str = "node,label,split,age,score\nb,red,train,30,0.5\na,blue,test,41,-1.25\nc,,,7,0\nd,red,valid,1,2.5\n";
const EDGES: &str = "source,target\na,b\nb,a\nb,b\nb,c\na,b\n";

impl Sandbox {
    fn graph_at(&self, name: &str, parts: usize) -> Result<Graph, DataError> {
        let settings =
            DataSettings { source: Source::Path(self.path(name)), ..self.settings.clone() };
        self.loader.open_graph(&settings, parts, &self.log)
    }
}

fn tables(edges: &str, nodes: &str) -> Result<Graph, DataError> {
    let sandbox = Sandbox::new();
    sandbox.write("g/edges.csv", edges);
    sandbox.write("g/nodes.csv", nodes);
    sandbox.graph_at("g", 1)
}

fn ogb(changes: &[(&str, &str)]) -> Result<Graph, DataError> {
    let (sandbox, files) = (
        Sandbox::new(),
        [
            ("raw/edge.csv", "0,1\n1,2\n"),
            ("raw/node-feat.csv", "1,0.5\n0,0\n2,1\n"),
            ("raw/node-label.csv", "1.0\nnan\n0\n"),
            ("raw/num-node-list.csv", "3\n"),
            ("split/a/train.csv", "0\n1\n"),
            ("split/a/test.csv", "2\n"),
        ],
    );
    files.iter().chain(changes).for_each(|(name, text)| sandbox.write(&format!("g/{name}"), text));
    sandbox.graph_at("g", 1)
}

#[test]
fn repeats_loops_and_lone_or_unlabelled_nodes_are_ordinary() {
    let graph = tables(EDGES, NODES).unwrap();
    let (parts, summary) = (graph.load_all().unwrap(), graph.summary());
    assert_eq!([0, 1, 2, 3].map(|node| graph.id(node)), ["a", "b", "c", "d"]);
    assert_eq!([0, 1, 2, 3].map(|node| parts.neighbours(node)), [&[1][..], &[0, 2], &[1], &[]]);
    assert_eq!(parts.features(0), [41.0, -1.25]);
    assert_eq!([0, 1, 2].map(|node| graph.label(node)), [Some(0), Some(1), None]);
    assert_eq!([summary.edges, summary.edges_merged, summary.self_loops], [2, 2, 1]);
    assert_eq!([summary.isolated_nodes, summary.unlabelled_nodes], [1, 1]);
    let held_out = Holdout::Share(0.1);
    let settings =
        DataSettings { holdout: held_out.clone(), validation: held_out, ..DataSettings::default() };
    assert_eq!(
        NodeSplits::of(&graph, &settings),
        NodeSplits { training: vec![1], validation: vec![3], test: vec![0] }
    );
}

#[test]
fn a_graph_is_the_same_however_its_tables_are_saved() {
    let expected = tables(EDGES, NODES).unwrap().fingerprint();
    for (edges, nodes) in [
        ("b,c\na,b\n", "d,red,val,1,2.5\nc,,,7,0\nb,red,train,30,0.5\na,blue,test,41,-1.25\n"),
        (
            "Citations\r\n\r\nDST;Weight;SRC\r\nb;3;a\r\n\r\nb;1;c\r\n",
            "\u{feff}age;score;Split;Class;ID\r\n30;0,5;TRAIN;red;b\r\n41;-1,25;Test;blue;a\r\n;;;;\r\n7;0;;NA;c\r\n1;2,5;dev;red;d\r\n",
        ),
        (
            ",citing,cited\n0,a,b\n1,c,b\n",
            "paper\ttopic\tfold\tage\tscore\nb\tred\ttrain\t30\t0.5\na\tblue\ttest\t41\t-1.25\nc\t\t\t7\t0\nd\tred\tvalid\t1\t2.5\n",
        ),
        (
            "edge_id,node1,node2\n0,a,b\n1,c,b\n",
            ",paper_id,label,split,age,score\n0,b,red,train,30,0.5\n1,a,blue,test,41,-1.25\n2,c,,,7,0\n3,d,red,valid,1,2.5\n",
        ),
        (
            "strength,one,other,\n3,a,b,\n1,c,b,\n",
            "node,topic,age,y,train_mask,val_mask,test_mask,\nb,red,30,0.5,1,0,0,\na,blue,41,-1.25,False,False,True,\nc,,7,0,0,0,0,\nd,red,1,2.5,0,1,0,\n",
        ),
        ("{\"from\": \"a\", \"to\": \"b\"}\n{\"from\": \"b\", \"to\": \"c\"}\n", NODES),
    ] {
        assert_eq!(tables(edges, nodes).unwrap().fingerprint(), expected, "{edges:?}");
    }
    let numbered = tables("0,1\n1,2\n", "0,1,train,1,0.5\n1,,train,0,0\n2,0,test,2,1\n").unwrap();
    let in_floats = tables(
        "weight,source_node,target_node\n2,0,1\n2,1.0,2\n",
        "0.0,1,train,1,0.5\n1.0,,train,0,0\n2.0,0,test,2,1\n",
    );
    assert_eq!(in_floats.unwrap().fingerprint(), numbered.fingerprint());
    for labels in ["1.0\nnan\n0\n", "1.0\n\"\"\n0.0\n", "1\n\n0\n\n", "1\r\n-1\r\n0"] {
        let graph = ogb(&[("raw/node-label.csv", labels), ("split/a/test.csv", "2\n\n")]).unwrap();
        assert_eq!(graph.fingerprint(), numbered.fingerprint(), "{labels:?}");
    }
    let marked = tables("0,1\n", "0,-1,0.5\n1,0,0.5\n2,2,1\n").unwrap();
    assert_eq!((marked.label(0), marked.label_names().len()), (None, 2));
}

#[test]
fn a_split_with_no_validation_gives_up_some_training_nodes_and_no_test_node() {
    let nodes = String::from_iter(
        (0..400).map(|node| format!("{node},1,{}\n", ["train", "test"][node % 2])),
    );
    let graph = tables("0,1\n", &nodes).unwrap();
    let (holdout, validation) = (Holdout::Share(0.1), Holdout::Share(0.25));
    let splits =
        NodeSplits::of(&graph, &DataSettings { holdout, validation, ..DataSettings::default() });
    assert!(splits.test.len() == 200 && (30..70).contains(&splits.validation.len()), "{splits:?}");
    assert!(
        ogb(&[("split/a/train.csv", "0\n"), ("split/val.csv", "1\n")])
            .unwrap()
            .has_own_validation()
    );
}

#[test]
fn a_fault_is_named_with_its_file_and_line() {
    for (found, expected) in [
        (tables("source,target\na,b\n\nb,x\n", NODES), "edges.csv, line 4: the edge names \"x\""),
        (tables(EDGES, &format!("{NODES}e,red,test,3\n")), "nodes.csv, line 6: expected 5 fields"),
        (
            tables(EDGES, &format!("{NODES}e,red,test,3,4,5\n")),
            "nodes.csv, line 6: expected 5 fields",
        ),
        (
            tables(EDGES, &format!("{NODES}e,red,test,3,\n")),
            "line 6: the feature in column 5 has no value",
        ),
        (
            tables(EDGES, &format!("{NODES}e,red,test,1e39,1\n")),
            "line 6: the feature in column 4 is \"1e39\"",
        ),
        (
            tables(EDGES, &format!("{NODES}a,red,test,3,1\n")),
            "line 6: the node \"a\" has an earlier row",
        ),
        (tables(EDGES, &format!("{NODES}e,red,later,3,1\n")), "line 6: the split is \"later\""),
        (tables("one,other,third\n0,1,1\n", "0,1\n1,0\n"), "call them source and target"),
        (
            tables(EDGES, "node,label,train_mask,test_mask\na,1,1,1\n"),
            "line 2: the node is in two splits",
        ),
        (ogb(&[("raw/edge.csv", "0,1\n1,3\n")]), "edge.csv, line 2: \"3\" is no node"),
        (
            ogb(&[("raw/node-feat.csv", "1,0.5\n0\n2,1\n")]),
            "node-feat.csv, line 2: expected 2 fields",
        ),
        (ogb(&[("raw/node-feat.csv", "1,0.5\n2,1\n")]), "has 3 nodes, but raw/node-feat.csv has 2"),
        (ogb(&[("split/a/test.csv", "2\n0\n")]), "test.csv, line 2: node 0 is in another split"),
        (ogb(&[("split/b/test.csv", "2\n")]), "keep only one"),
    ] {
        let message = found.err().expect(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

/// Each of the 20 ways to take 3 of 6 must be as frequent as the others.
#[test]
fn every_subset_of_the_neighbours_is_as_likely() {
    const DRAWS: u64 = 40_000;
    let star = String::from_iter((1..=6).map(|leaf| format!("0,{leaf}\n")));
    let nodes = String::from_iter((0..8).map(|node| format!("{node},1,train\n")));
    let parts = tables(&star, &nodes).unwrap().load_all().unwrap();
    let (mut counts, out) = (BTreeMap::new(), &mut Neighbours::default());
    for epoch in 0..DRAWS {
        parts.sample(&[7, 0, 2], 3, Stream::new(1, "test").fork(epoch), out);
        assert_eq!((&out.counts[..], out.nodes[3]), (&[0, 3, 1][..], 0));
        *counts.entry(BTreeSet::from_iter(out.nodes[..3].to_vec())).or_insert(0.0) += 1.0;
    }
    assert!(counts.len() == 20 && counts.keys().all(|subset| subset.len() == 3));
    let expected = DRAWS as f64 / 20.0;
    let chi_square: f64 =
        counts.values().map(|count: &f64| (count - expected).powi(2) / expected).sum();
    // With 19 degrees of freedom, one fair sampler in a thousand is above this.
    assert!(chi_square < 43.8, "{chi_square}");
}

#[test]
fn parts_are_balanced_cut_few_edges_and_give_the_same_samples() {
    let sandbox = Sandbox::new();
    crate::synthesize_graph(0.002, &sandbox.path("g")).unwrap();
    let whole = sandbox.graph_at("g", 1).unwrap();
    let (all, stream) = (whole.load_all().unwrap(), Stream::new(1, "test"));
    for count in [2, 7, 32] {
        let graph = sandbox.graph_at("g", count).unwrap();
        let cut = graph.summary().cut.clone().unwrap();
        assert!(
            cut.largest_part * count as f64 <= 1.031
                && cut.edges_cut < 0.55 * cut.edges_cut_by_hashing,
            "{cut:?}"
        );
        assert!(graph.fingerprint() == whole.fingerprint() && graph.summary().synthetic);
        let (server_of, mut owned) = (graph.server_of(2), 0);
        for server in 0..2 {
            let own = graph.load_parts((server, 2)).unwrap();
            let nodes = Vec::from_iter((0..graph.nodes()).filter(|&node| own.has(node)));
            let [mut found, mut expected] = <[Neighbours; 2]>::default();
            own.sample(&nodes, 5, stream, &mut found);
            all.sample(&nodes, 5, stream, &mut expected);
            assert!(
                found == expected
                    && nodes
                        .iter()
                        .all(|&it| server_of(it) == server && own.features(it) == all.features(it))
            );
            owned += nodes.len() as u32;
        }
        assert_eq!(owned, graph.nodes());
    }
    assert_eq!(sandbox.log.count("Reading"), 1);
}
