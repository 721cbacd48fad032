//! `tables.disk`, and `serve --dir`.

use std::fs;

use rustix::process::Signal;
use sparsemill_proto::transport;
use sparsemill_proto::wire::push::Kind;
use sparsemill_proto::wire::{ExchangeRequest, RowInit};

use super::EVERY_ROW;
use crate::harness::{PROGRAM, Sandbox, signal, wait_for};
use crate::server::{access_to, create, dial, exchange, pull, push, start};

const JOB: [&str; 4] = [
    "model={kind: fm, factors: 8}",
    "data.holdout=10%",
    "train={epochs: 2, batch_size: 64, threads: 1}",
    "cluster={servers: 2, workers: 2, consistency: bsp}",
];
/// About a twentieth of a server's rows.
const ON_DISK: [&str; 2] = ["tables.disk=rows", "cluster.server_memory=250KB"];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.run(&["data", "synth", "criteo", "--scale=0.0002", "--out=log.tsv"], &[]).succeeded();
    sandbox
}

#[test]
fn rows_on_disk_give_the_bits_of_rows_in_memory_also_after_a_resume() {
    let sandbox = sandbox();
    let args = ["train", "--data=log.tsv", "--out=small"];
    sandbox.run(&args, &[&JOB[..], &ON_DISK[1..]].concat()).failed(1, &["tables.disk"]);
    for (name, tables) in
        [("plain", "tables.min_count=1"), ("brief", "tables={min_count: 2, expire_after: 60}")]
    {
        let (job, on_disk) = ([&JOB[..], &[tables]].concat(), format!("{name}-disk"));
        sandbox.train(name, "log.tsv", &job);
        sandbox.train(&on_disk, "log.tsv", &[&job[..], &ON_DISK, &["train.epochs=1"]].concat());
        let more = ["train.epochs=2", "cluster.servers=3"];
        sandbox.run(&["train", "--out", &on_disk, "--resume"], &more).succeeded();
        sandbox.assert_same_run([name, &on_disk]);
        assert!(sandbox.rows(name) == sandbox.rows(&on_disk));
    }
    assert_eq!(fs::read_dir(sandbox.path("rows")).unwrap().count(), 0);
}

#[test]
fn a_cache_learns_from_rows_on_disk() {
    let sandbox = sandbox();
    let job = [&JOB[..], &["cluster.cache={policy: lru, capacity: 5%}"]].concat();
    let aucs = [("memory", &[][..]), ("disk", &ON_DISK)].map(|(run, settings)| {
        sandbox.train(run, "log.tsv", &[&job, settings].concat())[0]["auc"].as_f64().unwrap()
    });
    assert!(aucs[0] > 0.6 && (aucs[0] - aucs[1]).abs() < 0.01, "{aucs:?}");
}

#[test]
fn a_disk_that_is_full_or_unusable_is_named() {
    let sandbox = sandbox();
    let job = [&JOB[..], &ON_DISK, &[EVERY_ROW]].concat();
    // The log is parsed into the cache first, since it is larger than the limit below.
    sandbox.run(&["train", "--data=log.tsv", "--dry-run"], &job).succeeded();
    let args = ["--fsize=1000000", PROGRAM, "train", "--data=log.tsv", "--out=full"];
    let full = sandbox.start_as(&mut sandbox.command("prlimit"), &args, &job).finish();
    full.failed(1, &["cannot write", "tables.disk"]);
    let blocked = [&job[..], &["tables.disk=log.tsv/rows"]].concat();
    sandbox.run(&["train", "--data=log.tsv", "--out=run"], &blocked).failed(1, &["tables.disk"]);
}

#[test]
fn a_server_on_its_own_keeps_its_tables_through_a_stop_and_a_kill() {
    const WIDTH: usize = 16;
    let (sandbox, flags) = (Sandbox::new(), ["--dir=tables", "--memory=500KB"]);
    let (keys, runtime) = (Vec::from_iter(0..40_000), transport::runtime("client", 1).unwrap());
    let mut expected = Vec::new();
    for (round, end) in
        [Signal::TERM, Signal::KILL, Signal::INT, Signal::TERM].into_iter().enumerate()
    {
        let (server, address) = start(&sandbox, &flags);
        sandbox.run(&["serve", flags[0]], &[]).failed(2, &["another server is using it"]);
        let saved = sandbox.newest_checkpoint("tables");
        runtime.block_on(async {
            let channel = &dial(&address, &access_to(&server)).await;
            if round == 0 {
                let init = RowInit { seed: 1, std: 1.0, random_columns: 3, first_column: 0 };
                create(channel, "t", WIDTH as u32, Some(init)).await.unwrap();
                create(channel, "../a name/that is no file's", 1, None).await.unwrap();
            }
            let mut rows = Vec::new();
            for keys in keys.chunks(2000) {
                rows.extend(exchange(channel, pull("t", keys)).await.unwrap());
            }
            assert!(round == 0 || rows == expected, "round {round}");
            exchange(channel, pull("../a name/that is no file's", &[7])).await.unwrap();
            // A weight that no model would have is kept too.
            let (changed, added) = (&keys[100 * round..][..300], [1e12; 300 * WIDTH]);
            let request = ExchangeRequest {
                pushes: vec![push(Kind::Add, changed, &added)],
                ..Default::default()
            };
            exchange(channel, request).await.unwrap();
            rows[100 * round * WIDTH..][..added.len()]
                .iter_mut()
                .for_each(|weight| *weight += 1e12);
            expected = rows;
        });
        if end == Signal::KILL {
            wait_for("a save", || (sandbox.newest_checkpoint("tables") > saved).then_some(()));
        }
        signal(server.pid(), end);
        assert_eq!(
            server.finish().stderr.contains("every acknowledged push is saved"),
            end != Signal::KILL
        );
    }
    let names = fs::read_dir(sandbox.path("tables")).unwrap().map(|it| it.unwrap().file_name());
    assert_eq!(names.count(), 2, "only the lock and the checkpoints stay");
}
