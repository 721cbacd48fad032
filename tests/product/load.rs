//! Listeners under load: connections without the token, and callers that stall.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use sparsemill_proto::transport::AuthChannel;
use sparsemill_proto::wire::parameter_server_client::ParameterServerClient;
use sparsemill_proto::wire::push::Kind;
use sparsemill_proto::wire::{ExchangeReply, ExchangeRequest, Header, ListKeysRequest, Push, Step};
use sparsemill_proto::{Access, transport};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tonic::{Code, Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::{DEADLINE, ENDLESS, PROGRAM, Running, Sandbox, free_port, signal, wait_for};
use crate::server::{access_to, address_of, create, dial, exchange, pull, push};

const MIB: usize = 1 << 20;
/// So that a row takes 4 KiB.
const WIDTH: usize = 1024;
/// Half of it is the budget, in which a transfer may take 384 MiB, and those of up to 16 share 64.
const ONE_GIB_OF_MEMORY: &str = "--data=1073741824";

fn start_limited(sandbox: &Sandbox, limit: &str, args: &[&str]) -> Running {
    let mut command = sandbox.command("prlimit");
    sandbox.spawn(command.args([limit, PROGRAM]).args(args))
}

/// `sparsemill serve` under one of `prlimit`'s limits.
struct Served {
    process: Running,
    address: String,
    access: Access,
    _sandbox: Sandbox,
}

impl Served {
    fn new(limit: &str, flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        let process = start_limited(&sandbox, limit, &[&["serve"], flags].concat());
        Self {
            address: address_of(&process),
            access: access_to(&process),
            process,
            _sandbox: sandbox,
        }
    }

    /// A new connection, to a server that has the table `t`.
    async fn connect(&self) -> AuthChannel {
        let line = dial(&self.address, &self.access).await;
        create(&line, "t", WIDTH as u32, None).await.map(|()| line).unwrap()
    }

    fn peak_bytes(&self) -> usize {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.pid())).unwrap();
        let kibibytes = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
        kibibytes.parse::<usize>().unwrap() << 10
    }

    fn lines_with(&self, phrase: &str) -> usize {
        self.process.stderr().matches(phrase).count()
    }
}

fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = transport::runtime("client", 1).unwrap();
    runtime.block_on(async { tokio::time::timeout(DEADLINE, test).await.unwrap() })
}

fn silent_sockets(address: &str, count: usize) -> Vec<TcpStream> {
    (0..count).map(|_| TcpStream::connect(address).unwrap()).collect()
}

fn is_open(mut socket: &TcpStream) -> bool {
    socket.set_nonblocking(true).unwrap();
    socket.read_to_end(&mut Vec::new()).is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock)
}

/// Pulls the same row until the reply has `mebibytes`.
fn large_pull(mebibytes: usize) -> ExchangeRequest {
    pull("t", &vec![1; mebibytes * MIB / (4 * WIDTH)])
}

/// Pushes zeros to one row, until the message has 50 MiB.
fn large_push(kind: Kind, key: u64) -> Push {
    push(kind, &vec![key; 50 * MIB / (4 * WIDTH)], &vec![0.0; 50 * MIB / 4])
}

/// Parts of 1 MiB, each with `more`, that push zeros.
fn parts(mebibytes: usize, kind: Kind, header: Option<Header>) -> Vec<ExchangeRequest> {
    let push = push(kind, &[1; MIB / (4 * WIDTH)], &vec![0.0; MIB / 4]);
    vec![
        ExchangeRequest { header, pushes: vec![push], more: true, ..Default::default() };
        mebibytes
    ]
}

/// Sends `messages`, and then neither ends the stream nor reads it.
async fn send(line: &AuthChannel, messages: Vec<ExchangeRequest>) -> Streaming<ExchangeReply> {
    let endless = tokio_stream::iter(messages).chain(tokio_stream::pending());
    ParameterServerClient::new(line.clone()).exchange(endless).await.unwrap().into_inner()
}

async fn reply_bytes(replies: &mut Streaming<ExchangeReply>) -> Result<usize, Status> {
    let mut bytes = 0;
    loop {
        let part = replies.message().await?.unwrap();
        bytes += part.values.len();
        if !part.more {
            return Ok(bytes);
        }
    }
}

#[test]
fn a_job_goes_on_under_more_silent_sockets_than_it_has_descriptors() {
    let sandbox = Sandbox::new();
    sandbox.write_ratings(&[20; 30], 60);
    let job = "--set=cluster={workers: 1, metrics: '127.0.0.1:0', max_restarts: 0}";
    let args = ["train", "--data=ratings.csv", "--out=run", job, "--set", ENDLESS];
    let train = start_limited(&sandbox, "--nofile=128", &args);
    sandbox.training_cluster("run");
    let (listed, log) = (sandbox.json("run/cluster.json"), sandbox.read("run/logs/server-0.log"));
    let metrics = log.split_once("Prometheus are at ").unwrap().1.split_once('/').unwrap().0;
    let [scheduler, server] = [0, 1].map(|at| listed[at]["address"].as_str().unwrap());
    let sockets = [scheduler, server, metrics].map(|address| silent_sockets(address, 150));
    for sockets in &sockets {
        let count_open = || sockets.iter().filter(|socket| is_open(socket)).count();
        wait_for("few to be left", || (count_open() <= 16).then_some(()));
    }
    let epochs = sandbox.metrics("run").len();
    wait_for("two more checkpoints", || sandbox.metrics("run").get(epochs + 2).cloned());
    signal(train.pid(), Signal::TERM);
    train.finish().failed(143, &["is saved"]);
}

#[test]
fn a_connection_without_the_token_is_short_lived_and_one_with_it_is_not() {
    let served = Served::new("--nofile=1024", &[]);
    let (sandbox, probes) = (Sandbox::new(), format!("127.0.0.1:{}", free_port()));
    let job =
        format!("cluster={{workers: 1, timeout: 1h, scheduler: '127.0.0.1:{}'}}", free_port());
    let _worker = sandbox.start(&["worker", "--out=run", "--listen", &probes], &[&job]);
    run(async {
        let (requests, queued) = tokio::sync::mpsc::channel(1);
        let mut client = ParameterServerClient::new(served.connect().await);
        let stream = tokio_stream::wrappers::ReceiverStream::new(queued);
        let mut replies = client.exchange(stream).await.unwrap().into_inner();
        let mut health = HealthClient::new(dial(&served.address, &served.access).await);
        let mut watched = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        watched.message().await.unwrap();
        let mut sockets = silent_sockets(&served.address, 2);
        sockets[0].write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
        sockets.push(wait_for("the worker", || TcpStream::connect(&probes).ok()));
        wait_for("all to be closed", || (!sockets.iter().any(is_open)).then_some(()));
        requests.send(large_pull(1)).await.unwrap();
        assert_eq!(reply_bytes(&mut replies).await.unwrap(), MIB);
        let news = tokio::time::timeout(Duration::from_millis(100), watched.message()).await;
        assert!(news.is_err(), "{news:?}");
    });
}

#[test]
fn callers_with_the_token_connect_during_a_flood() {
    let (served, is_done) = (Served::new("--nofile=64", &[]), AtomicBool::new(false));
    let mut flood = silent_sockets(&served.address, 80);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                flood.retain(is_open);
                flood.extend(silent_sockets(&served.address, 80 - flood.len()));
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let callers = scope.spawn(|| {
            for _ in 0..3 {
                run(async { exchange(&served.connect().await, pull("t", &[1])).await.unwrap() });
            }
        });
        let outcome = callers.join();
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
    assert!(served.lines_with("have not shown the token") > 0);
}

#[test]
fn a_listener_raises_its_soft_limit_and_says_once_that_descriptors_have_run_out() {
    let served = Served::new("--nofile=64:", &[]);
    run(served.connect());
    let (pid, maximum) = (served.process.pid(), getrlimit(Resource::Nofile).maximum);
    let set_limit = |current| {
        prlimit(Pid::from_raw(pid as i32), Resource::Nofile, Rlimit { current, maximum }).unwrap()
    };
    assert_eq!(set_limit(Some(3)).current, maximum);
    let _waiting = silent_sockets(&served.address, 4);
    wait_for("a line", || (served.lines_with("Too many open files") > 0).then_some(()));
    std::thread::sleep(Duration::from_millis(500));
    set_limit(maximum);
    run(served.connect());
    assert_eq!(served.lines_with("cannot accept connections"), 1);
}

#[test]
fn the_open_service_takes_only_small_messages_and_few_calls() {
    let served = Served::new("--nofile=1024", &[]);
    run(async {
        let mut health = HealthClient::new(dial(&served.address, &Access::default()).await);
        let large = health.check(HealthCheckRequest { service: "x".repeat(2000) }).await;
        assert_eq!(large.unwrap_err().code(), Code::OutOfRange);
        let mut watches = Vec::new();
        for _ in 0..20 {
            watches.push(health.watch(HealthCheckRequest::default()).await);
        }
        assert!(watches[0].is_ok() && watches.iter().flatten().count() <= 8);
    });
}

#[test]
fn a_caller_without_the_token_cannot_fill_the_windows() {
    let served = Served::new("--nofile=1024", &[]);
    let mut socket = TcpStream::connect(&served.address).unwrap();
    socket.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    // The preface and empty settings; and then frames of 1 MiB, of a type that HTTP/2 skips.
    socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    let frame = [&b"\x10\0\0\xee\0\0\0\0\0"[..], &vec![0; MIB]].concat();
    let sent = (0..256).take_while(|_| socket.write_all(&frame).is_ok()).count();
    // The system's own buffers take some.
    assert!(sent < 64, "{sent} MiB");
}

/// While the streams that `stall` opens on one connection stand still, others are served.
fn outlast(stall: impl Fn() -> Vec<ExchangeRequest>) {
    let served = Served::new(ONE_GIB_OF_MEMORY, &[]);
    run(async {
        let (stalling, other) = (served.connect().await, served.connect().await);
        let mut stalled = Vec::new();
        for _ in 0..6 {
            stalled.push(send(&stalling, stall()).await);
        }
        wait_for("the first to be held", || (served.peak_bytes() > 200 * MIB).then_some(()));
        assert_eq!(exchange(&other, pull("t", &[1])).await.unwrap().len(), WIDTH);
        let mut large = send(&other, vec![large_pull(200)]).await;
        assert_eq!(reply_bytes(&mut large).await.unwrap(), 200 * MIB);
    });
    assert!(served.peak_bytes() < 600 * MIB, "{}", served.peak_bytes());
    assert!(served.lines_with("which stalled") > 0);
}

#[test]
fn replies_that_are_never_read_make_way_for_others() {
    outlast(|| vec![large_pull(256)]);
}

#[test]
fn requests_that_are_never_finished_make_way_for_others() {
    outlast(|| parts(256, Kind::Add, None));
}

#[test]
fn a_transfer_that_memory_does_not_allow_is_refused_and_changes_nothing() {
    let served = Served::new(ONE_GIB_OF_MEMORY, &[]);
    let add = push(Kind::Add, &[1], &[1.0; WIDTH]);
    let too_large_a_reply = ExchangeRequest { pushes: vec![add], ..large_pull(400) };
    run(async {
        let line = served.connect().await;
        for messages in [vec![too_large_a_reply], parts(400, Kind::Add, None)] {
            let status = reply_bytes(&mut send(&line, messages).await).await.unwrap_err();
            assert!(status.code() == Code::ResourceExhausted, "{status}");
            assert!(status.message().contains("under way"), "{status}");
        }
        assert_eq!(exchange(&line, pull("t", &[1])).await.unwrap(), [0.0; WIDTH]);
    });
}

#[test]
fn a_message_of_countless_empty_lists_is_refused_before_it_is_decoded() {
    let served = Served::new(ONE_GIB_OF_MEMORY, &[]);
    let request =
        ExchangeRequest { pulls: vec![Default::default(); 2 * MIB], ..Default::default() };
    run(async {
        let line = served.connect().await;
        assert_eq!(exchange(&line, request).await.unwrap_err().code(), Code::ResourceExhausted);
        assert_eq!(exchange(&line, pull("t", &[1])).await.unwrap().len(), WIDTH);
    });
    assert!(served.peak_bytes() < 100 * MIB, "{}", served.peak_bytes());
}

#[test]
fn idle_streams_hold_no_memory() {
    let served = Served::new(ONE_GIB_OF_MEMORY, &[]);
    let request = ExchangeRequest { pushes: vec![large_push(Kind::Add, 2)], ..Default::default() };
    run(async {
        let (line, mut idle) = (served.connect().await, Vec::new());
        for _ in 0..12 {
            let mut replies = send(&line, vec![request.clone()]).await;
            reply_bytes(&mut replies).await.unwrap();
            idle.push(replies);
        }
        let mut replies = send(&served.connect().await, vec![large_pull(150)]).await;
        assert_eq!(reply_bytes(&mut replies).await.unwrap(), 150 * MIB);
    });
    assert!(served.peak_bytes() < 450 * MIB, "{}", served.peak_bytes());
}

#[test]
fn a_request_whose_reply_found_no_room_counts_once_when_it_is_sent_again() {
    const WAITING: u32 = 5;
    let served = Served::new(ONE_GIB_OF_MEMORY, &[&format!("--workers={}", WAITING + 1)]);
    let header =
        |rank, session| Some(Header { protocol_version: 1, rank, session, ..Header::default() });
    let step = |rank, pushes| {
        let step = Some(Step { number: 1, lr: 0.1, samples: 1, synchronous: true });
        vec![ExchangeRequest { header: header(rank, 0), step, pushes, ..Default::default() }]
    };
    let pushes = vec![push(Kind::Add, &[1], &[1.0; WIDTH])];
    let request = vec![ExchangeRequest { header: header(0, 1), pushes, ..large_pull(150) }];
    run(async {
        let (line, mut waiting) = (served.connect().await, Vec::new());
        let mut client = ParameterServerClient::new(line.clone());
        let count = ListKeysRequest { table: "t".into(), ..Default::default() };
        for rank in 0..WAITING {
            let pushes = vec![large_push(Kind::Gradient, 2 + u64::from(rank))];
            waiting.push(send(&served.connect().await, step(rank, pushes)).await);
            // Its row is made as it reaches the barrier, where it keeps its memory.
            while client.list_keys(count.clone()).await.unwrap().into_inner().rows <= rank.into() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        let refused = reply_bytes(&mut send(&line, request.clone()).await).await.unwrap_err();
        assert_eq!(refused.code(), Code::Unavailable, "{refused}");
        waiting.push(send(&line, step(WAITING, Vec::new())).await);
        for replies in &mut waiting {
            reply_bytes(replies).await.unwrap();
        }
        assert_eq!(reply_bytes(&mut send(&line, request).await).await.unwrap(), 150 * MIB);
        assert_eq!(exchange(&line, pull("t", &[1])).await.unwrap(), [1.0; WIDTH]);
    });
}

#[test]
fn many_large_steps_wait_at_a_barrier_and_survive_a_suspension() {
    let served = Served::new(ONE_GIB_OF_MEMORY, &["--workers=32"]);
    // Together the pushes, and then the replies, are several times what may be transferred at once.
    let step = |rank| {
        let header = Some(Header { protocol_version: 1, rank, ..Header::default() });
        let step = Some(Step { number: 1, lr: 0.1, samples: 1, synchronous: true });
        let last = ExchangeRequest { header, step, ..large_pull(20) };
        [parts(6, Kind::Gradient, header), vec![last]].concat()
    };
    run(async {
        let mut workers = JoinSet::new();
        for rank in 0..32 {
            if rank == 31 {
                signal(served.process.pid(), Signal::STOP);
                tokio::time::sleep(Duration::from_secs(7)).await;
                signal(served.process.pid(), Signal::CONT);
            }
            let mut replies = send(&served.connect().await, step(rank)).await;
            workers.spawn(async move { reply_bytes(&mut replies).await.unwrap() });
        }
        assert_eq!(workers.join_all().await, [20 * MIB; 32]);
    });
    assert_eq!(served.lines_with("which stalled"), 0);
}
