//! The stored checkpoints of format 2.

use rustix::process::Signal;
use sparsemill_proto::transport;

use super::key;
use crate::harness::{Sandbox, project_file, signal, wait_for};
use crate::server::{access_to, dial, exchange, pull, start};

#[test]
fn layers_counts_trained_files_and_a_servers_tables_open() {
    let sandbox = Sandbox::with_own_defaults();
    sandbox.copy(project_file("tests/fixtures/format-2/."), ".");
    let stored = sandbox.rows("run");
    // The first key has been seen once before, and the second never.
    sandbox.write("logs/3.csv", "label,id\n1,k9000\n0,k9001\n");
    let job = sandbox.start(&["train", "-c", "job.yaml", "--out=run", "--resume"], &[]);
    wait_for("the new file", || (sandbox.metrics("run").len() >= 3).then_some(()));
    signal(job.pid(), Signal::TERM);
    assert_eq!(job.finish().status, Some(143));
    let mut rows = sandbox.rows("run");
    assert!(rows.remove(&key(9000)).is_some() && rows == stored && rows.len() == 1410);
    assert_eq!(
        Vec::from_iter(sandbox.metrics("run").iter().map(|it| it["samples"].clone())),
        [2801, 40, 2]
    );

    let (server, address) = start(&sandbox, &["--dir=tables"]);
    let pulled = transport::runtime("client", 1).unwrap().block_on(async {
        exchange(&dial(&address, &access_to(&server)).await, pull("t", &[7, 1 << 62]))
            .await
            .unwrap()
    });
    assert_eq!(pulled, [1.0, 2.0, 3.0, 4.0]);
}
