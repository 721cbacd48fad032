use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::model::TEST_FAMILY;
use super::*;

fn resolve(yaml: &str, flags: &[&str]) -> Result<Settings, Failure> {
    let mut raw = RawSettings::new(&[TEST_FAMILY]);
    raw.read_text(yaml, Path::new("/jobs/job.yaml"))?;
    flags.iter().try_for_each(|flag| raw.set(flag))?;
    raw.resolve()
}

#[test]
fn an_empty_file_gives_the_defaults() {
    let settings = resolve("# nothing\n", &[]).unwrap();
    assert_eq!(settings.data, DataSettings::default());
    assert_eq!(settings.cluster, None);
    assert_eq!(settings.train.optimizer, Optimizer::Adam { betas: [0.9, 0.999], eps: 1e-8 });
    assert_eq!((settings.train.epochs, settings.train.lr), (7, 0.001));
    assert_eq!(settings.groups_per_step(), 204);
}

#[test]
fn errors_name_the_line_and_the_nearest_choice() {
    let cases = [
        (
            "train:\n  lr: 1\n  epocs: 3",
            "line 3: unknown setting train.epocs; the nearest is train.epochs",
        ),
        ("model:\n  lr: 1", "line 2: unknown setting model.lr; the nearest is train.lr"),
        ("\ntrian:\n  lr: 1", "line 2: unknown setting trian; the nearest is train"),
        ("clutser: ps", "unknown setting clutser; the nearest is cluster"),
        ("epochs: 3", "line 1: unknown setting epochs; the nearest is train.epochs"),
        ("train:\n  optimizer: adamw", "adagrad, rowwise_adagrad; the nearest is adam"),
        (
            "eval: {k: 1}\ntrain: {lr: .nan}",
            "line 2: train.lr is .nan, but it must be a number above",
        ),
        (
            "train:\n  momentum: 0.5",
            "line 2: train.momentum is 0.5, but it does not apply to train",
        ),
        ("cluster:\n  consistency: bsp", "does not apply in local mode"),
        ("cluster:\n  workers: 0", "a whole number from 1 to"),
        ("cluster: {mode: ps, scheduler: localhost}", "a host and a port"),
        ("data: {holdout: none}\neval: {k: 5}", "line 2: eval.k is 5, but it does not apply"),
        ("\ndata: demo", "line 2: expected `key: value` settings such as data.source"),
        ("train:\n  lr: 1\n  lr: 2", "duplicate"),
        ("train: [", "not valid YAML"),
        ("cluster: {workers: 2, staleness: 1}", "does not apply to cluster.consistency asp"),
        ("cluster: {servers: 5, sharding: {rows: 2, columns: 2}}", "R × C is cluster.servers, 5"),
        ("cluster: {servers: 5, sharding: colum}", "the nearest is column"),
        ("cluster:\n  workers: 2\n  cache:\n    bound: 3", "line 4: cluster.cache.bound is 3, but"),
        ("cluster: {workers: 2, cache: {policy: lru, capacity: 101%}}", "a size such as"),
        ("cluster: {workers: 2, cache: {policy: lru, capacity: 0.1}}", "a size such as"),
        ("checkpoint: {every: 5}", "such as 1 epoch, 500 steps or 10m"),
        ("checkpoint: {every: 0 steps}", "above 0"),
        ("checkpoint: {keep: 0}", "a whole number from 1"),
        ("cluster: {workers: 2, tls: {cert: a.pem}}", "does not apply without cluster.tls.ca"),
        ("cluster: {workers: 2, tls: {ca: a.pem, cert: b.pem}}", "needs cluster.tls.key"),
        ("cluster: {workers: 2, tls: true}", "must be auto, none, or certificates"),
        ("cluster: {tls: none}", "does not apply in local mode"),
    ];
    for (yaml, expected) in cases {
        let message = resolve(yaml, &[]).unwrap_err().message;
        assert!(message.starts_with("/jobs/job.yaml") && message.contains(expected), "{message}");
    }
}

#[test]
fn the_kind_picks_the_family_and_its_keys() {
    crate::section! {
        struct Graph in "model" {
            hops: u32 = 2 => check::count(1..=9),
        }
    }
    const GRAPH: FamilySchema = FamilySchema {
        task: Task::Ranking,
        kinds: &["graph"],
        keys: Graph::KEYS,
        defaults: |_, loss| match loss {
            None => &[("train.lr", "0.5"), ("train.momentum", "0.5"), ("data.negatives", "9")],
            Some(_) => &[("train.lr", "0.25")],
        },
        check: |job, kind, data, train| {
            job.read::<Graph>().and((TEST_FAMILY.check)(job, kind, data, train))
        },
    };
    let resolve = |assignment: &str| {
        let mut raw = RawSettings::new(&[TEST_FAMILY, GRAPH]);
        raw.set(assignment).and_then(|()| raw.resolve())
    };
    assert_eq!(resolve("model=null").unwrap().model.kind, "test");
    let settings = resolve("model={kind: graph, hops: 3}").unwrap();
    assert_eq!((settings.model.kind, settings.section::<Graph>().unwrap().hops), ("graph", 3));
    assert_eq!((settings.train.lr, settings.data.negatives), (0.5, 9));
    assert_eq!(resolve("model.kind=auto").unwrap().model.kind, "test");
    for (assignment, expected) in [
        ("model.hops=3", "model.hops is 3, but it does not apply to model.kind test"),
        ("model.hop=3", "the nearest is model.hops"),
        ("model.kind=graf", "one of test, graph; the nearest is graph"),
    ] {
        let message = resolve(assignment).unwrap_err().message;
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_data_may_change_only_what_nobody_chose() {
    let mut settings = resolve("train: {epochs: 3}", &[]).unwrap();
    for key in ["train.epochs", "train.batch_size", "eval.patience"] {
        settings.adopt(key, 50).unwrap();
    }
    assert_eq!((settings.train.epochs, settings.train.batch_size), (3, 50));
    assert_eq!(settings.eval.patience, None);
    assert!(settings.is_default("train.batch_size") && !settings.is_default("train.epochs"));
    assert!(settings.to_yaml().unwrap().contains("batch_size: 50"));
}

#[test]
fn yaml_that_would_swell_is_refused() {
    let repeated = |anchored: &str| format!("a: &a {anchored}\nb:\n{}", "- *a\n".repeat(50_000));
    let levels = (1..12).map(|n| format!("- &n{n} [{}]\n", format!("*n{}, ", n - 1).repeat(9)));
    let long = "x".repeat(400_000);
    for (yaml, expected) in [
        (repeated(&long), "over 16 MiB"),
        (repeated(&format!("!tag {long}")), "over 16 MiB"),
        (repeated(&format!("[{}]", "0,".repeat(90))), "over 16 MiB"),
        (format!("- &n0 x\n{}", String::from_iter(levels)), "limit exceeded"),
        ("[".repeat(1 << 20), "opening brackets"),
    ] {
        let message = resolve(&yaml, &[]).unwrap_err().message;
        assert!(message.contains(expected), "{message:.200}");
    }
    let settings = resolve("train: {seed: &seed 5}\ndata: {seed: *seed}", &[]).unwrap();
    assert_eq!(settings.data.seed, 5);
}

#[test]
fn checkpoint_intervals_are_read_in_each_spelling() {
    for (text, interval) in [
        ("null", Interval::Epochs(1)),
        ("3 epochs", Interval::Epochs(3)),
        ("500steps", Interval::Steps(500)),
        ("1h 30m", Interval::Time(std::time::Duration::from_secs(5400))),
        ("never", Interval::Never),
    ] {
        let settings = resolve("", &[&format!("checkpoint.every={text}")]).unwrap();
        assert_eq!(settings.checkpoint.every, interval);
    }
}

#[test]
fn flags_override_the_file_and_null_restores_a_default() {
    let yaml = "train: {epochs: 2, lr: 0.5}\ncluster: {workers: 3}";
    let flags = ["train.epochs=9", "train.lr=null", "cluster.scheduler=[::1]:80"];
    let settings = resolve(yaml, &flags).unwrap();
    assert_eq!((settings.train.epochs, settings.train.lr, settings.workers()), (9, 0.001, 3));
    assert_eq!(settings.cluster.unwrap().scheduler, "[::1]:80");
    assert_eq!(resolve(yaml, &["cluster=null"]).unwrap().cluster, None);
}

#[test]
fn caches_and_grids_are_read_in_each_spelling() {
    let cluster = |flags: &[&str]| {
        resolve("cluster: {servers: 6, cache: {policy: lfuopt}}", flags).unwrap().cluster.unwrap()
    };
    let capacity =
        |text| cluster(&[&format!("cluster.cache.capacity={text}")]).cache.unwrap().capacity;
    assert_eq!(capacity("null"), Capacity::Bytes(1 << 30));
    assert_eq!(capacity("1.5 MB"), Capacity::Bytes(1_500_000));
    assert_eq!(capacity("12.5%"), Capacity::Share(0.125));
    assert_eq!(cluster(&["cluster.cache.bound=0"]).cache, None);
    assert_eq!(cluster(&["cluster.cache={policy: none, bound: 100, capacity: 1GiB}"]).cache, None);
    let grid = crate::sharding::Sharding::Grid { rows: 2, columns: 3 };
    assert_eq!(cluster(&["cluster.sharding={columns: 3, rows: 2}"]).sharding, grid);
    assert_eq!(cluster(&["cluster.sharding.rows=2", "cluster.sharding.columns=3"]).sharding, grid);
}

#[test]
fn the_later_form_of_tls_replaces_the_earlier_and_null_is_auto() {
    let tls = |stored: &str, flags: &[&str]| {
        let settings = resolve(&format!("cluster: {{workers: 2, tls: {stored}}}"), flags).unwrap();
        assert!(!settings.shared().keys().any(|key| key.contains("tls")));
        assert_eq!(resolve(&settings.to_yaml().unwrap(), &[]).unwrap().cluster, settings.cluster);
        settings.cluster.unwrap().access.tls
    };
    assert_eq!(tls("null", &[]), Tls::Auto);
    assert_eq!(tls("{ca: a.pem}", &["cluster.tls=null"]), Tls::Auto);
    assert_eq!(tls("{ca: a.pem}", &["cluster.tls=none"]), Tls::None);
    assert_eq!(tls("none", &["cluster.tls.ca=null"]), Tls::None);
    assert!(matches!(tls("auto", &["cluster.tls.ca=a.pem"]), Tls::Certificates(_)));
    assert_eq!(tls("none", &["cluster.tls.ca=a.pem", "cluster.tls.ca=null"]), Tls::Auto);
}

#[test]
fn paths_in_a_file_are_relative_to_it() {
    let source = |text| resolve(&format!("data: {{source: {text}}}"), &[]).unwrap().data.source;
    assert_eq!(source("in/r.csv"), Source::Path("/jobs/in/r.csv".into()));
    assert_eq!(source("ml-1m"), Source::Archive("ml-1m"));
    assert_eq!(source("./ml-1m"), Source::Path("/jobs/ml-1m".into()));
}

#[test]
fn the_last_epoch_is_evaluated_unless_never() {
    let evaluated = |every: &str| -> Vec<u32> {
        let settings = resolve("", &[every]).unwrap();
        (1..=7).filter(|&epoch| settings.evaluates_after(epoch)).collect()
    };
    assert_eq!(evaluated("eval.every=3"), [3, 6, 7]);
    assert!(evaluated("eval.every=0").is_empty());
}

fn any_key() -> impl Strategy<Value = &'static str> {
    prop::sample::select(Vec::from_iter(RawSettings::new(&[TEST_FAMILY]).known_keys()))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn whatever_resolves_reads_back_the_same(
        picks in prop::collection::vec((any_key(), prop::sample::select(&[
            "0", "1", "2", "0.5", "-1", "1e-8", "1e99", "[4, 2]", "[0.5, 0.5]", "true", "none",
            "sgd", "momentum", "adagrad", "ps", "bsp", "5s", "a:1", "{a: 1}",
        ][..])), 0..4)
    ) {
        let flags: Vec<String> = picks.iter().map(|(key, value)| format!("{key}={value}")).collect();
        match resolve("", &flags.iter().map(String::as_str).collect::<Vec<_>>()) {
            Ok(settings) => {
                let again = resolve(&settings.to_yaml().unwrap(), &[]).unwrap();
                prop_assert_eq!(again.resolved, settings.resolved);
            }
            Err(failure) => prop_assert!(failure.message.starts_with("--set: "), "{}", failure),
        }
    }
}
