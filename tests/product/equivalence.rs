//! Runs that must agree, to the bit or within rounding.

use std::path::Path;

use ndarray::Array2;
use sparsemill_core::settings::{RawSettings, Settings};
use sparsemill_datasets::{Dataset, DatasetLoader, Observer};
use sparsemill_kernels::{Dropout, Team};
use sparsemill_ncf::batch::Batch;
use sparsemill_ncf::reference::Model;
use sparsemill_ncf::regularizers::Regularizers;
use sparsemill_ncf::sample::Sampler;
use sparsemill_ncf::settings::{NcfSettings, SCHEMA};
use sparsemill_ncf::tables::{initial_dense, table_specs};
use sparsemill_ranking::share_of;

use crate::harness::{Sandbox, number};

const BSP: &str = "cluster.consistency=bsp";
const JOB: [&str; 7] = [
    "train.epochs=2",
    "train.batch_size=85",
    "train.schedule=cosine",
    "train.weight_decay=0.01",
    "train.embedding_l2=0.01",
    "model.dropout=0.2",
    "model.init_std=0.1",
];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox
        .write_ratings(&Vec::from_iter((0..30).map(|user| 2 + user * user % 37).chain([70])), 90);
    sandbox
}

/// The weights file, and the figures that do not depend on the clock.
fn results(sandbox: &Sandbox, run: &str, settings: &[&str]) -> (Vec<u8>, Vec<[f64; 4]>) {
    let metrics = sandbox.train(run, "ratings.csv", &[&JOB, settings].concat());
    let figures = metrics
        .iter()
        .map(|epoch| ["loss", "samples", "hr", "ndcg"].map(|field| number(&epoch[field])));
    (sandbox.weights_file(run), figures.collect())
}

#[test]
fn the_threads_of_a_large_machine_give_the_bits_of_a_small_ones() {
    let sandboxes = [false, true].map(|takes_turns| {
        let mut sandbox = Sandbox::with_own_defaults();
        sandbox.write_ratings(&[30; 40], 90);
        sandbox.set_variable("SPARSEMILL_THREADS_TAKE_TURNS", u8::from(takes_turns).to_string());
        sandbox.write("log.csv", crate::clicks::log(0..2000));
        sandbox
    });
    let cached = "cluster={workers: 1, cache: {policy: lru}}";
    for (at, (data, job)) in [
        ("ratings.csv", ["train.threads=12", "model.kind=neumf", "cluster=null"]),
        ("ratings.csv", ["train.threads=64", "model.kind=pooled", cached]),
        ("log.csv", ["train.threads=9", "model.kind=lr", "cluster=null"]),
        ("log.csv", ["train.threads=16", "model.kind=deepfm", "cluster={servers: 2}"]),
    ]
    .into_iter()
    .enumerate()
    {
        let (run, job) =
            (&format!("run{at}"), [&job[..], &["train={epochs: 2, batch_size: 200}"]].concat());
        let [few, many] = sandboxes.each_ref().map(|sandbox| {
            sandbox.train(run, data, &job);
            sandbox.weights_file(run)
        });
        assert!(few == many, "{job:?}");
    }
    let log = std::fs::read_to_string(sandboxes[1].path("run0/logs/train.log")).unwrap();
    assert!(log.contains("the slowest of those"), "{log}");
}

#[test]
fn local_runs_repeat_bit_for_bit() {
    let sandbox = sandbox();
    let first = results(&sandbox, "first", &["train.threads=3"]);
    assert!(first == results(&sandbox, "second", &["train.threads=3"]));
    assert!(first.0 != results(&sandbox, "reseeded", &["train.threads=3", "train.seed=1"]).0);
    sandbox.run(&["train", "-c", "first/config.yaml", "--out", "from-config"], &[]).succeeded();
    assert!(first.0 == sandbox.weights_file("from-config"));
}

#[test]
fn bsp_gives_the_same_bits_on_any_servers_with_any_sharding() {
    let sandbox = sandbox();
    // Rows are 13 wide, which nothing here divides, and which is less than 14 servers.
    let job =
        [BSP, "cluster.workers=3", "train.threads=2", "model.factors=3", "model.layers=[20,9]"];
    let one_server = results(&sandbox, "one", &job);
    let plans = [
        (2, "row"),
        (5, "row"),
        (3, "column"),
        (14, "column"),
        (2, "table"),
        (4, "table"),
        (6, "{rows: 2, columns: 3}"),
    ];
    for (index, (servers, sharding)) in plans.into_iter().enumerate() {
        let user_rows = ["cluster.user_rows=servers", "cluster.user_rows=worker"][index % 2];
        let plan = [
            &format!("cluster.servers={servers}"),
            &format!("cluster.sharding={sharding}"),
            user_rows,
        ];
        assert!(
            one_server == results(&sandbox, &index.to_string(), &[&job[..], &plan].concat()),
            "{plan:?}"
        );
    }
    let bypassed = [&job[..], &["cluster.cache={policy: lru, bound: 0}"]].concat();
    assert!(one_server == results(&sandbox, "bypassed", &bypassed));
}

/// With overlap, this holds only if a worker applies its pending writes exactly as the server does.
#[test]
fn a_cluster_of_one_worker_gives_the_bits_of_local_mode() {
    let sandbox = sandbox();
    let local = results(&sandbox, "local", &["train.threads=2"]);
    for (consistency, sharding, user_rows) in
        [("bsp", "row", "auto"), ("asp", "column", "servers"), ("ssp", "row", "servers")]
    {
        let cluster = format!(
            "cluster={{servers: 3, consistency: {consistency}, sharding: {sharding}, user_rows: {user_rows}}}"
        );
        assert!(
            local == results(&sandbox, consistency, &["train.threads=2", &cluster]),
            "{cluster}"
        );
    }
}

/// So an evicted row comes back with the optimizer state that it left with.
#[test]
fn a_lone_workers_cache_changes_only_the_rounding() {
    let sandbox = sandbox();
    for (optimizer, policy, rest) in [
        ("optimizer: adam, eps: 1e-4", "lookahead", "sharding: column"),
        ("optimizer: momentum, lr: 0.05", "lru", "user_rows: servers"),
        ("optimizer: adagrad, eps: 1e-4", "lfuopt", "consistency: bsp"),
        ("optimizer: sgd, lr: 0.2", "lfu", "consistency: ssp"),
    ] {
        let train = format!("train={{{optimizer}, threads: 2, batch_size: 25}}");
        let cluster = format!(
            "cluster={{servers: 2, {rest}, cache: {{policy: {policy}, bound: 3, capacity: 20%}}}}"
        );
        let local = format!("local-{policy}");
        results(&sandbox, &local, &[&train]);
        results(&sandbox, policy, &[&train, &cluster]);
        let [local, cached] = [&local, policy]
            .map(|run| sandbox.tensors(run).into_values().flat_map(|(_, values)| values));
        for (local, cached) in local.zip(cached) {
            assert!((local - cached).abs() < 1e-5, "{cluster}: {cached}, not {local}");
        }
    }
}

/// Steps of this size have their keys merged, and their pulls or their cache planned, in 4 shards.
#[test]
fn threads_that_share_the_work_on_keys_change_no_result() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[40; 500], 20_000);
    let job = [
        "train={optimizer: adagrad, eps: 1e-4, threads: 5, batch_size: 5000, epochs: 2}",
        "eval=null",
    ];
    let weights = |run: &str, cluster: &str| {
        sandbox.train(run, "ratings.csv", &[&job[..], &[cluster]].concat());
        Vec::from_iter(sandbox.tensors(run).into_values().flat_map(|(_, values)| values))
    };
    let local = weights("local", "cluster=null");
    assert!(local == weights("pulled", "cluster.servers=2"));
    for (policy, capacity) in [("lru", "100%"), ("lru", "9%"), ("lookahead", "20%"), ("lfu", "1")] {
        let (run, cache) =
            (format!("{policy}{capacity}"), format!("policy: {policy}, capacity: {capacity}"));
        let cached =
            weights(&run, &format!("cluster={{servers: 2, cache: {{{cache}, bound: 3}}}}"));
        assert!(
            local.iter().zip(cached).all(|(local, cached)| (local - cached).abs() < 1e-5),
            "{run}"
        );
    }
}

#[test]
fn messages_larger_than_grpcs_limit_are_sent_in_parts() {
    let sandbox = sandbox();
    let wide = [
        "model.kind=mf",
        "model.factors=16000",
        "train.batch_size=5000",
        "train.epochs=2",
        "train.threads=1",
    ];
    sandbox.train("local", "ratings.csv", &wide);
    let metrics =
        sandbox.train("ps", "ratings.csv", &[&wide[..], &["cluster.servers=1", BSP]].concat());
    assert!(number(&metrics[0]["network_bytes"]) > 2.0 * f64::from(4 << 20), "one step, each way");
    assert!(sandbox.weights_file("local") == sandbox.weights_file("ps"));
}

#[test]
fn the_test_depends_on_the_data_seed_only() {
    let sandbox = sandbox();
    let baseline = |run, settings: &[&str]| {
        let metrics = sandbox.train(
            run,
            "ratings.csv",
            &[&["train.epochs=1", "eval.negatives=20"], settings].concat(),
        );
        number(&metrics[0]["popularity_ndcg"])
    };
    let local = baseline("local", &[]);
    assert_eq!(local, baseline("cluster", &["cluster.workers=3", "train.seed=9"]));
    assert_ne!(local, baseline("reseeded", &["data.seed=9"]));
}

#[test]
fn a_bsp_cluster_matches_one_process_replaying_its_batches() {
    let sandbox = sandbox();
    for (run, optimizer) in [
        ("adam", ["train.optimizer=adam", "train.eps=1e-4"]),
        ("momentum", ["train.optimizer=momentum", "train.lr=0.05"]),
    ] {
        let cluster = [BSP, "cluster.workers=3", "cluster.servers=2", "train.threads=2"];
        let (_, figures) = results(&sandbox, run, &[&cluster[..], &optimizer].concat());
        let (model, losses) = replay(&sandbox.path(run));
        for (figures, loss) in figures.iter().zip(losses) {
            assert!((figures[0] - loss).abs() < 1e-6, "{run}: loss {}, not {loss}", figures[0]);
        }
        let tensors = sandbox.tensors(run);
        let layers = ["mlp.0", "mlp.1", "mlp.2", "head"]
            .map(|layer| [format!("{layer}.weight"), format!("{layer}.bias")]);
        let names = ["user.weight", "item.weight"]
            .into_iter()
            .chain(layers.iter().flatten().map(String::as_str));
        let saved: Vec<f32> = names.flat_map(|name| tensors[name].1.clone()).collect();
        let [users, items, dense] = &model.weights;
        let linears = model.shape.layers.iter().chain([&model.shape.head]);
        let dense =
            linears.flat_map(|layer| layer.weights.start..layer.bias.end).map(|at| &dense[(0, at)]);
        let replayed: Vec<&f64> = users.iter().chain(items).chain(dense).collect();
        assert_eq!(saved.len(), replayed.len());
        for (saved, replayed) in saved.into_iter().zip(replayed) {
            assert!((f64::from(saved) - replayed).abs() < 2e-6, "{run}: {saved}, not {replayed}");
        }
    }
}

struct Quiet;

impl Observer for Quiet {
    fn note(&self, _: &str) {}
    fn downloading(&self, _: u64, _: Option<u64>) {}
}

fn starting_model(settings: &Settings, data: &Dataset) -> Model {
    let model = NcfSettings::of(settings).unwrap();
    let (shape, specs) = (&model.shape, table_specs(settings, &model));
    let [users, items] = [(0, data.users()), (1, data.items())].map(|(table, rows)| {
        let mut weights = Array2::<f32>::zeros((rows as usize, shape.row_width()));
        for (key, mut row) in (0..).zip(weights.rows_mut()) {
            specs[table].initializer()(key, row.as_slice_mut().unwrap());
        }
        weights.mapv(f64::from)
    });
    let dense = initial_dense(shape, settings.train.seed);
    Model::new(
        shape.clone(),
        [users, items, Array2::from_shape_fn((1, shape.dense_len()), |(_, at)| dense[at].into())],
    )
}

/// Trains the float64 reference on all workers' batches of each step together.
fn replay(run: &Path) -> (Model, Vec<f64>) {
    let mut raw = RawSettings::new(&[SCHEMA]);
    raw.read_file(&run.join("config.yaml")).unwrap();
    let settings = raw.resolve().unwrap();
    let data =
        DatasetLoader::in_folder(run.join("replay-cache")).open(&settings.data, &Quiet).unwrap();
    let (train, workers, per_step) =
        (&settings.train, settings.workers() as usize, settings.groups_per_step() as u64);
    let sampler = |worker| {
        let users = share_of(&data, &(0..data.users()), worker, workers);
        Sampler::new(&data, users, settings.data.negatives, train.seed).unwrap()
    };
    let mut samplers: Vec<Sampler> = (0..workers).map(sampler).collect();
    let steps: Vec<u64> =
        samplers.iter().map(|sampler| sampler.groups().div_ceil(per_step)).collect();
    assert_ne!(
        steps.iter().min(),
        steps.iter().max(),
        "some worker should run out of batches early"
    );
    let steps = steps.into_iter().max().unwrap();

    let (mut model, mut losses) = (starting_model(&settings, &data), Vec::new());
    for epoch in 1..=train.epochs {
        samplers
            .iter_mut()
            .for_each(|sampler| sampler.begin_epoch(epoch, &mut Team::new(1).unwrap()));
        let dropout = Dropout::new(NcfSettings::of(&settings).unwrap().dropout, train.seed, epoch);
        let regularizers = Regularizers { dropout, embedding_l2: train.embedding_l2 as f32 };
        let mut loss = 0.0;
        for step in 0..steps {
            let (mut batch, mut part) = (Batch::default(), Batch::default());
            for sampler in &samplers {
                sampler
                    .fill(step * per_step..sampler.groups().min((step + 1) * per_step), &mut part);
                batch.group_len = part.group_len;
                batch.users.extend(&part.users);
                batch.items.extend(&part.items);
                batch.serials.extend(&part.serials);
            }
            let done = u64::from(epoch - 1) * steps + step;
            let lr = train.lr * train.schedule.factor(done, u64::from(train.epochs) * steps);
            loss += model.train(
                &batch,
                regularizers,
                (train.optimizer, train.weight_decay),
                (done + 1, lr),
            );
        }
        losses.push(loss / samplers.iter().map(Sampler::samples).sum::<u64>() as f64);
    }
    (model, losses)
}
