//! Settings in the forms of Hetu and ps-lite.

use crate::harness::{PROGRAM, Running, Sandbox, free_port};

const JOB: [&str; 2] = ["data.source=ratings.csv", "train={epochs: 2, threads: 1}"];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[30; 40], 100);
    sandbox
}

fn shared(port: u16) -> String {
    format!(
        "shared :\n  DMLC_PS_ROOT_URI : 127.0.0.1\n  DMLC_PS_ROOT_PORT : {port}\n  DMLC_NUM_WORKER : 2\n  \
         DMLC_NUM_SERVER : 2\n  DMLC_PS_VAN_TYPE : p3\n"
    )
}

fn train(sandbox: &Sandbox, flags: &[&str]) -> Running {
    sandbox.start(&[&["train"], flags].concat(), &JOB)
}

/// The `cluster` section that these flags resolve to, without spaces.
fn resolved(sandbox: &Sandbox, flags: &[&str]) -> String {
    let printed = train(sandbox, &[&["--dry-run"], flags].concat()).finish().succeeded().stdout;
    printed.split_once("cluster:\n").unwrap().1.split('#').next().unwrap().replace(' ', "")
}

#[test]
fn each_form_trains_the_model_that_our_own_settings_do() {
    let (sandbox, port) = (sandbox(), free_port());
    train(&sandbox, &["--out=ours", "--set=cluster={servers: 2, workers: 2, consistency: bsp}"])
        .finish()
        .succeeded();

    sandbox.write(
        "whole.yml",
        shared(port) + "launch :\n  worker : 2\n  server : 2\n  scheduler : true\n",
    );
    let notes = train(&sandbox, &["-c", "whole.yml", "--out=whole", "--comm", "PS", "--bsp"])
        .finish()
        .succeeded()
        .stderr;
    assert!(notes.contains("line 6: the van type p3 is ignored"), "{notes}");

    sandbox.write(
        "nodes.yml",
        "nodes:\n  - host: localhost\n    servers: 2\n    workers: 2\n    chief: true\n",
    );
    train(&sandbox, &["-c", "nodes.yml", "--out=nodes", "--bsp", "0"]).finish().succeeded();

    // Two machines, which share no folder, and so no token.
    sandbox.write("chief.yml", shared(port) + "launch: {worker: 1, server: 1, scheduler: true}\n");
    sandbox.write("other.yml", shared(port) + "launch: {worker: 1, server: 1, scheduler: false}\n");
    let never = "--set=checkpoint.every=never";
    let other = train(&sandbox, &["-c", "other.yml", "--bsp", never, "--allow-no-token"]);
    train(&sandbox, &["-c", "chief.yml", "--out=split", "--bsp", never, "--allow-no-token"])
        .finish()
        .succeeded();
    assert_eq!(other.finish().succeeded().stdout, "");

    // One machine's two shells, with no --out.
    let apart = free_port();
    sandbox
        .write("servers.yml", shared(apart) + "launch: {worker: 0, server: 2, scheduler: true}\n");
    sandbox
        .write("workers.yml", shared(apart) + "launch: {worker: 2, server: 0, scheduler: false}\n");
    for process in
        ["servers.yml", "workers.yml"].map(|file| train(&sandbox, &["-c", file, "--bsp"]))
    {
        process.finish().succeeded();
    }

    let by_role = ["worker", "server", "scheduler", "server", "worker"].map(|role| {
        let mut command = sandbox.command(PROGRAM);
        command
            .args(["train", "--bsp", "--set", JOB[0], "--set", JOB[1]])
            .env("DMLC_PS_ROOT_PORT", port.to_string());
        command.envs([
            ("DMLC_PS_ROOT_URI", "localhost"),
            ("DMLC_NUM_WORKER", "2"),
            ("DMLC_NUM_SERVER", "2"),
            ("DMLC_ROLE", role),
        ]);
        sandbox.spawn(&mut command)
    });
    by_role.into_iter().for_each(|process| drop(process.finish().succeeded()));

    for run in [
        "whole",
        "nodes",
        "split",
        &format!("runs/127.0.0.1-{apart}"),
        &format!("runs/localhost-{port}"),
    ] {
        assert!(sandbox.weights_file(run) == sandbox.weights_file("ours"), "{run}");
    }
}

#[test]
fn flags_and_files_map_to_our_settings() {
    let sandbox = sandbox();
    sandbox.write("shared.yml", shared(13100));
    sandbox.write(
        "nodes.yml",
        "nodes:\n- {host: b, servers: 1, workers: 2}\n- {host: a, workers: 1, chief: true}\n",
    );
    let cases: [(&[&str], &[&str]); 5] = [
        (
            &["--comm=Hybrid", "--cache=LFUOpt", "--bound=3"],
            &["mode:hybrid", "policy:lfuopt", "bound:3", "consistency:asp"],
        ),
        (&["--comm=ps", "--bsp", "2"], &["consistency:ssp", "staleness:2"]),
        (
            &["-c", "shared.yml", "--bsp", "-1"],
            &["consistency:asp", "servers:2", "scheduler:127.0.0.1:13100"],
        ),
        (
            &["-c", "nodes.yml"],
            &["workers:3", "scheduler:a:0", "-host:a\nservers:0\nworkers:1\n-host:b\nservers:1"],
        ),
        (&["-c", "nodes.yml", "--comm=AllReduce"], &["mode:allreduce", "host:b\nservers:0"]),
    ];
    for (flags, expected) in cases {
        let cluster = resolved(&sandbox, flags);
        assert!(expected.iter().all(|line| cluster.contains(line)), "{flags:?}: {cluster}");
        sandbox.write(
            "again.yaml",
            train(&sandbox, &[&["--dry-run"], flags].concat()).finish().stdout,
        );
        assert_eq!(resolved(&sandbox, &["-c", "again.yaml"]), cluster);
    }
    assert!(!resolved(&sandbox, &["-c", "shared.yml", "--comm=AllReduce"]).contains("servers"));
}

#[test]
fn what_cannot_be_meant_is_refused_with_its_line() {
    let sandbox = sandbox();
    let cases: [(&str, &[&str]); 11] = [
        ("shared:\n  DMLC_NUM_WORKERS: 2\n", &["line 2", "DMLC_NUM_WORKER,"]),
        ("shared:\n  DMLC_NUM_WORKER: two\n", &["line 2", "whole number"]),
        ("shared: {DMLC_NUM_WORKER: 2}\nlaunch:\n  worker: 3\n", &["line 3", "from 0 to 2"]),
        ("shared: {DMLC_NUM_WORKER: 2}\nlaunch: {worker: 1}\n", &["cluster.scheduler", "port"]),
        ("nodes: [{host: a, workers: 1}]\n", &["--comm AllReduce"]),
        (
            "nodes: [{host: a, chief: true}, {host: b, chief: true}]\n",
            &["only one may be the chief"],
        ),
        (
            "cluster:\n  hosts: [{host: -oProxy, servers: 1, workers: 1}]\n",
            &["line 2", "not a host's name"],
        ),
        ("cluster:\n  hosts: [{host: 'fd00::1', servers: 1, workers: 1}]\n", &["IPv6", "name"]),
        (
            "nodes: [{host: localhost, servers: 1}, {host: b, workers: 1}]\n",
            &["localhost means another machine"],
        ),
        ("cluster:\n  mode: allreduce\n  servers: 2\n", &["line 3", "no servers"]),
        ("cluster:\n  workers: 2\n  dense: sharded\n", &["line 3", "hybrid"]),
    ];
    for (text, phrases) in cases {
        sandbox.write("job.yml", text);
        train(&sandbox, &["-c", "job.yml", "--dry-run"]).finish().failed(2, phrases);
    }
}
