//! Checkpoints in a bucket, against SeaweedFS on loopback.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;
use serde_json::json;

use super::changes::{JOB, sandbox};
use crate::harness::{ENDLESS, Running, Sandbox, free_port, signal, wait_for};

const KEY: [&str; 2] = ["AKIAOFTHETESTS", "a-secret-of-the-tests"];

/// Starts a store with the bucket `runs`, gives the sandbox its address and key, and returns its port.
fn start_store(sandbox: &mut Sandbox) -> (Running, u16) {
    let credentials = [json!({"accessKey": KEY[0], "secretKey": KEY[1]})];
    let identity = json!({"name": "tests", "credentials": credentials, "actions": ["Admin"]});
    sandbox.write("store/keys.json", json!({ "identities": [identity] }).to_string());
    let (mut command, port) =
        (sandbox.command(std::env::var_os("SPARSEMILL_TEST_WEED").unwrap()), free_port());
    command.args([
        "server",
        "-s3",
        "-dir=store",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.ip.bind=127.0.0.1",
    ]);
    command.args([
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=20",
        "-volume.minFreeSpace=0",
    ]);
    command.args(["-s3.config=store/keys.json", "-s3.port.iceberg=0", &format!("-s3.port={port}")]);
    let ports = ["master.port", "volume.port", "filer.port"]
        .map(|name| [name.into(), format!("{name}.grpc")]);
    let ports = ports.into_iter().flatten().chain(["s3.port.grpc".into()]);
    let store =
        sandbox.spawn(command.args(ports.map(|name: String| format!("-{name}={}", free_port()))));
    let url = format!("http://127.0.0.1:{port}");
    let put = |path: &str| {
        let mut curl = sandbox.command("curl");
        curl.args([
            "-fs",
            "-m10",
            "--noproxy",
            "*",
            "-XPUT",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            &KEY.join(":"),
        ]);
        let curl =
            curl.args(["-Hx-amz-content-sha256: UNSIGNED-PAYLOAD", &format!("{url}/{path}")]);
        (sandbox.spawn(curl).finish().status == Some(0)).then_some(())
    };
    wait_for("the store", || TcpStream::connect(("127.0.0.1", port)).ok());
    wait_for("the bucket", || put("runs"));
    sandbox.set_variable("AWS_ENDPOINT_URL", url);
    sandbox.set_variable("AWS_ACCESS_KEY_ID", KEY[0]);
    sandbox.set_variable("AWS_SECRET_ACCESS_KEY", KEY[1]);
    (store, port)
}

/// Each process has a folder of its own, and worker 0 is the last.
fn start_daemons(sandbox: &Sandbox, name: &str, servers: u32, settings: &[&str]) -> Vec<Running> {
    let cluster = format!(
        "cluster={{servers: {servers}, workers: 1, scheduler: '127.0.0.1:{}'}}",
        free_port()
    );
    let roles = ["scheduler"].into_iter().chain((0..servers).map(|_| "server")).chain(["worker"]);
    let start = |(at, role): (usize, &str)| {
        let out = if role == "server" { format!("{name}-{at}") } else { format!("{name}-{role}") };
        sandbox.start(
            &[role, "--out", &out, "--resume", "--allow-no-token"],
            &[&JOB, settings, &[&cluster]].concat(),
        )
    };
    roles.enumerate().map(start).collect()
}

fn assert_no_credentials_in(path: &std::path::Path) {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        return entries
            .filter(|it| !it.ends_with("store"))
            .for_each(|it| assert_no_credentials_in(&it));
    }
    let text = String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    assert!(KEY.iter().all(|part| !text.contains(part)), "{}", path.display());
}

fn commits(sandbox: &Sandbox, log: &str) -> usize {
    fs::read_to_string(sandbox.path(log))
        .unwrap_or_default()
        .matches("committed the checkpoint")
        .count()
}

/// Passes requests on to the store until `has_failed` is set. It then answers each with an error
/// that repeats the key, or if it `hangs`, never.
fn start_proxy(store: u16, has_failed: &Arc<AtomicBool>, hangs: bool) -> String {
    let (listener, has_failed) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::clone(has_failed));
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serve = move |mut client: TcpStream, has_failed: Arc<AtomicBool>| -> std::io::Result<()> {
        let (mut to_store, mut bytes) = (TcpStream::connect(("127.0.0.1", store))?, [0; 1 << 16]);
        let (mut replies, mut to_client) = (to_store.try_clone()?, client.try_clone()?);
        to_store.set_nodelay(true).and_then(|()| to_client.set_nodelay(true))?;
        std::thread::spawn(move || std::io::copy(&mut replies, &mut to_client));
        while let len @ 1.. = client.read(&mut bytes)? {
            match has_failed.load(SeqCst) {
                false => to_store.write_all(&bytes[..len])?,
                true if hangs => {}
                true => write!(
                    client,
                    "HTTP/1.1 403 No\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
                    KEY[0].len(),
                    KEY[0]
                )?,
            }
        }
        to_store.shutdown(std::net::Shutdown::Both)
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let has_failed = Arc::clone(&has_failed);
            std::thread::spawn(move || serve(client, has_failed));
        }
    });
    url
}

/// They share one store, since it takes seconds to start.
#[test]
#[cfg_attr(not(s3), ignore = "SPARSEMILL_TEST_WEED is not set")]
fn a_job_outlasts_its_folders_and_a_store_that_fails() {
    let mut sandbox = sandbox();
    let (_store, port) = start_store(&mut sandbox);
    let train = |sandbox: &Sandbox, run, settings: &[&str]| {
        sandbox.start(&["train", "--out", run, "--resume"], &[&JOB, settings].concat())
    };
    train(&sandbox, "unbroken", &["checkpoint.every=never"]).finish().succeeded();

    let job = ["checkpoint={url: 's3://runs/a/b', every: 40 steps}"];
    let killed = start_daemons(&sandbox, "first", 2, &[job[0], ENDLESS]);
    wait_for("checkpoints", || {
        (commits(&sandbox, "first-scheduler/logs/scheduler.log") >= 12).then_some(())
    });
    killed.iter().for_each(|process| signal(process.pid(), Signal::STOP));
    drop(killed);
    let epochs = format!("train.epochs={}", sandbox.metrics("first-scheduler").len() + 1);
    let resumed = Vec::from_iter(
        start_daemons(&sandbox, "second", 3, &[job[0], &epochs])
            .into_iter()
            .map(|it| it.finish().succeeded()),
    );
    assert!(resumed[0].stderr.contains("Resuming from"), "{resumed:?}");
    train(&sandbox, "as-long", &["checkpoint.every=never", &epochs]).finish().succeeded();
    assert!(sandbox.rows("second-worker") == sandbox.rows("as-long"));
    let losses = |run| Vec::from_iter(sandbox.metrics(run).iter().map(|line| line["loss"].clone()));
    assert_eq!(losses("second-scheduler"), losses("as-long"));
    assert!(!sandbox.path("second-scheduler/checkpoints").exists());
    assert!(
        sandbox
            .run(&["status", "second-scheduler"], &[])
            .succeeded()
            .stdout
            .contains("end of epoch")
    );
    sandbox
        .run(&["train", "--out=other"], &[&JOB[..], &job].concat())
        .failed(2, &["s3://runs/a/b", "--resume"]);
    train(&sandbox, "other", &["checkpoint.url=s3://absent"]).finish().failed(1, &["s3://absent"]);

    let direct = format!("http://127.0.0.1:{port}");
    for (run, hangs, place) in
        [("refused", false, "cluster.servers=2"), ("slow", true, "cluster=null")]
    {
        let (has_failed, url) =
            (Arc::default(), format!("checkpoint={{url: 's3://runs/{run}', every: 100 steps}}"));
        sandbox.set_variable("AWS_ENDPOINT_URL", start_proxy(port, &has_failed, hangs));
        sandbox.set_variable("AWS_TIMEOUT", "5s");
        let job = train(&sandbox, run, &[&url, place, ENDLESS]);
        let log = format!("{run}/logs/{}.log", if hangs { "train" } else { "scheduler" });
        wait_for("a checkpoint", || (commits(&sandbox, &log) > 0).then_some(()));
        has_failed.store(true, SeqCst);
        job.finish().failed(1, &[&format!("s3://runs/{run}"), "Earlier checkpoints are untouched"]);
        sandbox.set_variable("AWS_ENDPOINT_URL", &direct);
        sandbox.set_variable("AWS_TIMEOUT", "30s");
        assert!(
            train(&sandbox, run, &[&url]).finish().succeeded().stderr.contains("Resuming from")
        );
        sandbox.assert_same_run([run, "unbroken"]);
    }
    assert_no_credentials_in(&sandbox.path(""));
}

#[test]
fn with_no_credentials_no_metadata_address_is_asked() {
    let (mut sandbox, listener) = (sandbox(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}", listener.local_addr().unwrap());
    for name in ["AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI"]
    {
        sandbox.set_variable(name, &url);
    }
    let job = [&JOB[..], &["checkpoint.url=s3://runs/a"]].concat();
    sandbox.run(&["train", "--out=run"], &job).failed(2, &["no credentials for s3://runs/a"]);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}
