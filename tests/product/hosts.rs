//! What a job on several hosts needs: tasks, addresses, and a shared run folder.

use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::{ENDLESS, PROGRAM, Running, Sandbox, free_port, wait_for};

const JOB: [&str; 3] = [
    "data.source=ratings.csv",
    "train={epochs: 2, threads: 1}",
    "cluster={servers: 1, workers: 2, consistency: bsp}",
];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[30; 40], 100);
    sandbox
}

fn start(
    sandbox: &Sandbox,
    args: &[&str],
    settings: &[&str],
    variables: &[(&str, &str)],
) -> Running {
    let mut command = sandbox.command(PROGRAM);
    sandbox.start_as(command.envs(variables.iter().copied()), args, &[&JOB, settings].concat())
}

fn scheduler_at(host: &str) -> String {
    format!("cluster.scheduler={host}:{}", free_port())
}

#[test]
fn each_launchers_tasks_take_their_roles_and_find_the_scheduler() {
    let sandbox = sandbox();
    start(&sandbox, &["train", "--out", "train"], &[], &[]).finish().succeeded();
    for (task, tasks) in [
        ("SLURM_PROCID", "SLURM_NTASKS"),
        ("PMI_RANK", "PMI_SIZE"),
        ("JOB_COMPLETION_INDEX", "UNUSED"),
    ] {
        // An earlier job that was killed has left its list behind.
        let stale = format!(
            r#"[{{"role": "scheduler", "rank": 0, "pid": 1, "address": "127.0.0.1:{}"}}]"#,
            free_port()
        );
        sandbox.write(&format!("{task}/cluster.json"), stale);
        let all = ["3", "2", "1", "0"].map(|number| {
            start(&sandbox, &["task", "--out", task], &[], &[(task, number), (tasks, "4")])
        });
        all.into_iter().for_each(|process| drop(process.finish().succeeded()));
        assert!(sandbox.weights_file(task) == sandbox.weights_file("train"));
    }
}

#[test]
fn tasks_that_cannot_make_up_the_job_say_why() {
    let sandbox = sandbox();
    let task = |variables: &[(&str, &str)]| {
        start(&sandbox, &["task", "--out", "run"], &["cluster.timeout=1s"], variables).finish()
    };
    task(&[]).failed(2, &["no launcher", "SLURM_PROCID"]);
    task(&[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "3")])
        .failed(2, &["needs 4 tasks", "3 were started"]);
    task(&[("JOB_COMPLETION_INDEX", "4")]).failed(2, &["this is task 4"]);
    task(&[("SLURM_PROCID", "1"), ("SLURM_STEP_NUM_NODES", "2")])
        .failed(2, &["several hosts", "loopback"]);
    task(&[("SLURM_PROCID", "1")]).failed(1, &["no scheduler", "share"]);
}

#[test]
fn a_server_advertises_an_address_that_can_be_connected_to() {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let cases = [
        ("127.0.0.1", &["--listen", "127.0.0.2:0"][..], &[][..], "127.0.0.2:"),
        (
            "localhost",
            &["--listen", "127.0.0.1:0", "--advertise", "localhost:0"],
            &[],
            "localhost:",
        ),
        ("127.0.0.1", &[], &[("DMLC_NODE_HOST", "127.0.0.3")], "127.0.0.3:"),
        ("127.0.0.1", &[], &[("DMLC_INTERFACE", "lo")], "127.0.0.1:"),
        ("[::1]", &[], &[], "[::1]:"),
    ];
    for (host, flags, variables, advertised) in cases {
        if host == "[::1]" && !has_ipv6 {
            eprintln!("skipped the case of IPv6, which this machine lacks");
            continue;
        }
        let (sandbox, settings) = (sandbox(), [&*scheduler_at(host), ENDLESS].map(String::from));
        let settings = settings.each_ref().map(String::as_str);
        let _server =
            start(&sandbox, &[&["server", "--out", "run"], flags].concat(), &settings, variables);
        let _others = ["scheduler", "worker", "worker"]
            .map(|role| start(&sandbox, &[role, "--out", "run"], &settings, &[]));
        sandbox.training_cluster("run");
        let server = &sandbox.json("run/cluster.json")[1];
        assert!(server["address"].as_str().unwrap().starts_with(advertised), "{server}");
    }
}

#[test]
fn an_address_that_nobody_could_use_is_refused() {
    let (sandbox, address) = (sandbox(), scheduler_at("127.0.0.1"));
    let server = |flags: &[&str], variables| {
        start(&sandbox, &[&["server", "--out", "run"], flags].concat(), &[&address], variables)
            .finish()
    };
    server(&["--advertise", "0.0.0.0:0"], &[]).failed(2, &["nobody can connect to 0.0.0.0"]);
    server(&["--advertise", "[::]:7"], &[]).failed(2, &["nobody can connect"]);
    server(&[], &[("DMLC_INTERFACE", "absent0")]).failed(2, &["absent0", "lo"]);
    sandbox
        .run(&["train"], &["cluster={workers: 2, scheduler: '0.0.0.0:7070'}"])
        .failed(2, &["--listen"]);
}

#[test]
fn members_must_share_the_run_folder_and_workers_the_data() {
    let mut sandbox = sandbox();
    sandbox.set_variable("SPARSEMILL_TOKEN", "secret");
    sandbox.write("other.csv", "1,1\n1,2\n2,1\n");
    let (never, unshared) = ("checkpoint.every=never", "elsewhere is not the job's run folder");
    let counts = "2 users, 2 items and 3 interactions, against 40 users";
    for (run, folders, every, data, phrases) in [
        ("a", ["a", "elsewhere", "a"], never, JOB[0], ["worker 0", unshared]),
        ("b", ["elsewhere", "b", "b"], "checkpoint=null", JOB[0], ["server 0", unshared]),
        (
            "c",
            ["any", "c", "any"],
            never,
            "data.source=other.csv",
            ["worker 1 has other data", counts],
        ),
    ] {
        let address = scheduler_at("127.0.0.1");
        let _members = [
            start(&sandbox, &["server", "--out", folders[0]], &[&address, every], &[]),
            start(&sandbox, &["worker", "--rank=0", "--out", folders[1]], &[&address, every], &[]),
            start(
                &sandbox,
                &["worker", "--rank=1", "--out", folders[2]],
                &[&address, every, data],
                &[],
            ),
        ];
        start(&sandbox, &["scheduler", "--out", run], &[&address, every], &[])
            .finish()
            .failed(2, &phrases);
    }
}

#[test]
fn a_worker_answers_health_checks_while_it_waits() {
    let (sandbox, address) = (sandbox(), format!("127.0.0.1:{}", free_port()));
    let _worker = start(
        &sandbox,
        &["worker", "--out", "run", "--listen", &address],
        &[&scheduler_at("127.0.0.1")],
        &[],
    );
    let runtime = sparsemill_proto::transport::runtime("probe", 1).unwrap();
    let probe = || async {
        let channel = tonic::transport::Endpoint::from_shared(format!("http://{address}"))
            .ok()?
            .connect()
            .await
            .ok()?;
        HealthClient::new(channel).check(HealthCheckRequest::default()).await.ok()
    };
    assert_eq!(
        wait_for("an answer", || runtime.block_on(probe())).get_ref().status().as_str_name(),
        "SERVING"
    );
}
