//! `sparsemill serve`, as another program would use it.

use bytes::Bytes;
use sparsemill_proto::transport::{self, AuthChannel};
use sparsemill_proto::wire::parameter_server_client::ParameterServerClient;
use sparsemill_proto::wire::push::Kind;
use sparsemill_proto::wire::{
    CreateTableRequest, ExchangeRequest, Header, ListKeysRequest, Optimizer, Pull, Push, RowInit,
    Staleness, Step, Watch, optimizer,
};
use sparsemill_proto::{Access, Token};
use tonic::{Code, Status};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_request::MessageRequest,
};

use crate::harness::{DEADLINE, Running, Sandbox, values, wait_for};

const SERVICE: &str = "sparsemill.v1.ParameterServer";

pub fn start(sandbox: &Sandbox, flags: &[&str]) -> (Running, String) {
    let server = sandbox.start(&[&["serve"], flags].concat(), &[]);
    let address = address_of(&server);
    (server, address)
}

pub fn address_of(server: &Running) -> String {
    wait_for("the address", || server.stdout().strip_suffix('\n').map(str::to_owned))
}

/// The file that a server has named for its token.
pub fn token_file(server: &Running) -> String {
    server.stderr().lines().find_map(|line| line.strip_prefix("The token is in ")).unwrap().into()
}

pub fn access_to(server: &Running) -> Access {
    with_token(Some(std::fs::read_to_string(token_file(server)).unwrap().trim()))
}

pub fn with_token(token: Option<&str>) -> Access {
    Access::new(token.map(|text| Token::new(text, "the test").unwrap()), &Default::default())
        .unwrap()
}

pub async fn dial(address: &str, access: &Access) -> AuthChannel {
    transport::dial("the server", address, DEADLINE, access).await.unwrap()
}

fn with_server(flags: &[&str], test: impl AsyncFnOnce(AuthChannel)) {
    let sandbox = Sandbox::new();
    let (server, address) = start(&sandbox, flags);
    transport::runtime("client", 1).unwrap().block_on(async {
        let channel = dial(&address, &access_to(&server)).await;
        tokio::time::timeout(DEADLINE, test(channel)).await.unwrap();
    });
}

pub async fn create(
    channel: &AuthChannel,
    name: &str,
    width: u32,
    init: Option<RowInit>,
) -> Result<(), Status> {
    let request = CreateTableRequest { name: name.into(), width, init, ..Default::default() };
    ParameterServerClient::new(channel.clone()).create_table(request).await.map(drop)
}

/// With gRPC's default limit on the size of a reply.
pub async fn exchange(channel: &AuthChannel, request: ExchangeRequest) -> Result<Vec<f32>, Status> {
    let mut client = ParameterServerClient::new(channel.clone());
    let (mut replies, mut floats) =
        (client.exchange(tokio_stream::iter([request])).await?.into_inner(), Vec::new());
    while let Some(part) = replies.message().await? {
        floats.extend(values(&part.values, f32::from_le_bytes));
    }
    Ok(floats)
}

pub fn push(kind: Kind, keys: &[u64], floats: &[f32]) -> Push {
    let values = Bytes::copy_from_slice(bytemuck::cast_slice(floats));
    let mut push = Push { table: "t".into(), keys: keys.into(), values, ..Push::default() };
    push.set_kind(kind);
    push
}

pub fn pull(table: &str, keys: &[u64]) -> ExchangeRequest {
    ExchangeRequest {
        pulls: vec![Pull { table: table.into(), keys: keys.into(), ..Pull::default() }],
        ..Default::default()
    }
}

#[test]
fn rows_appear_on_first_touch_and_repeated_keys_are_summed() {
    with_server(&[], async |channel| {
        let init = Some(RowInit { seed: 1, std: 1.0, random_columns: 1, first_column: 0 });
        for name in ["t", "u", "t"] {
            create(&channel, name, 2, init).await.unwrap();
        }
        let keys = [u64::MAX, 0, u64::MAX - 1];
        let first = exchange(&channel, pull("t", &keys)).await.unwrap();
        assert!(first[0] != first[4] && first[1] == 0.0);
        assert_ne!(first, exchange(&channel, pull("u", &keys)).await.unwrap());
        let request = ExchangeRequest {
            pushes: vec![push(
                Kind::Gradient,
                &[u64::MAX, 0, u64::MAX],
                &[0.0, 4.0, 0.0, 8.0, 0.0, 12.0],
            )],
            step: Some(Step { number: 1, lr: 0.5, samples: 4, synchronous: false }),
            ..pull("t", &keys)
        };
        assert_eq!(
            exchange(&channel, request).await.unwrap(),
            [first[0], -2.0, first[2], -1.0, first[4], 0.0]
        );
    });
}

#[test]
fn a_pull_need_not_create_rows_and_the_parts_list_each_key_once() {
    with_server(&[], async |channel| {
        let init = Some(RowInit { seed: 1, std: 1.0, random_columns: 2, first_column: 0 });
        create(&channel, "t", 2, init).await.unwrap();
        let keys = Vec::from_iter((1..=1000u64).map(|n| n << 40));
        let rows = exchange(&channel, pull("t", &keys)).await.unwrap();
        let mut request = pull("t", &[5, keys[0]]);
        request.pulls[0].without_creating = true;
        assert_eq!(exchange(&channel, request).await.unwrap(), [0.0, 0.0, rows[0], rows[1]]);
        let (mut client, mut listed) = (ParameterServerClient::new(channel), Vec::new());
        let part = |part| ListKeysRequest { table: "t".into(), part, parts: 7, header: None };
        for request in (0..7).map(part) {
            let reply = client.list_keys(request).await.unwrap().into_inner();
            assert_eq!(reply.rows, 1000);
            listed.extend(reply.keys);
        }
        listed.sort_unstable();
        assert_eq!(listed, keys);
        assert_eq!(client.list_keys(part(7)).await.unwrap_err().code(), Code::InvalidArgument);
    });
}

#[test]
fn pushes_and_pulls_have_no_4_mib_ceiling() {
    with_server(&[], async |channel| {
        create(&channel, "t", 16, None).await.unwrap();
        let keys = Vec::from_iter((0..200_000u64).map(|n| n << 40));
        let floats = Vec::from_iter((0..keys.len() * 16).map(|n| n as f32));
        let request =
            ExchangeRequest { pushes: vec![push(Kind::Add, &keys, &floats)], ..pull("t", &keys) };
        assert!(exchange(&channel, request).await.unwrap() == floats);
    });
}

#[test]
fn a_faulty_request_is_explained_and_changes_nothing() {
    with_server(&[], async |channel| {
        create(&channel, "t", 2, None).await.unwrap();
        assert_eq!(create(&channel, "t", 3, None).await.unwrap_err().code(), Code::AlreadyExists);
        assert_eq!(create(&channel, "u", 0, None).await.unwrap_err().code(), Code::InvalidArgument);
        let too_wide = create(&channel, "wide", (1 << 16) + 1, None).await.unwrap_err();
        assert!(too_wide.message().contains("from 1 to 65536"));
        create(&channel, "wide", 1 << 16, None).await.unwrap();
        let step = Step { number: 1, lr: 1.0, samples: 1, synchronous: false };
        let header = Header { protocol_version: 1, ..Header::default() };
        let with_push = |push| ExchangeRequest { pushes: vec![push], ..Default::default() };
        for (mut request, phrase) in [
            (with_push(push(Kind::Add, &[1, 2], &[1.0; 3])), "needs 16 bytes of values, not 12"),
            (with_push(push(Kind::Gradient, &[1], &[1.0; 2])), "need a step"),
            (with_push(push(Kind::Add, &[2], &[0.0, f32::NAN])), "holds NaN"),
            (with_push(push(Kind::Assign, &[2], &[f32::NEG_INFINITY, 0.0])), "or infinity"),
            (
                ExchangeRequest { pulls: vec![Pull::default(); 1 << 16], ..Default::default() },
                "limit is 65536 parts",
            ),
            (pull("wide", &[0; 8193]), "limit is 2147483648 bytes in a reply"),
            (with_push(push(Kind::Add, &[], &vec![0.0; 1 << 24])), "too large"),
            (pull("absent", &[1]), "no table is named"),
            (
                ExchangeRequest { step: Some(Step { lr: f64::NAN, ..step }), ..Default::default() },
                "lr finite",
            ),
            (
                ExchangeRequest { step: Some(step), await_step: 2, ..Default::default() },
                "await_step",
            ),
            (
                ExchangeRequest {
                    step: Some(step),
                    header: Some(Header { rank: 1, ..header }),
                    ..Default::default()
                },
                "rank 1",
            ),
            (
                ExchangeRequest {
                    header: Some(Header { sequence: 4, ..header }),
                    ..Default::default()
                },
                "sequence is 4",
            ),
            (ExchangeRequest { more: true, ..Default::default() }, "in the middle"),
        ] {
            request.pushes.insert(0, push(Kind::Add, &[1], &[5.0; 2]));
            let status = exchange(&channel, request).await.unwrap_err();
            assert!(status.message().contains(phrase), "{status}");
            assert_eq!(exchange(&channel, pull("t", &[1])).await.unwrap(), [0.0; 2]);
        }
    });
}

#[test]
fn a_request_with_too_many_keys_is_refused_while_it_arrives() {
    with_server(&[], async |channel| {
        create(&channel, "t", 1, None).await.unwrap();
        let endless = std::iter::repeat(ExchangeRequest { more: true, ..pull("t", &[0; 1 << 16]) });
        let mut client = ParameterServerClient::new(channel.clone());
        let mut replies = client.exchange(tokio_stream::iter(endless)).await.unwrap().into_inner();
        let status = replies.message().await.unwrap_err();
        assert!(status.message().contains("limit is 16777216 keys"), "{status}");
        assert_eq!(exchange(&channel, pull("t", &[1])).await.unwrap(), [0.0]);
    });
}

#[test]
fn a_full_server_refuses_new_rows_and_serves_the_old() {
    // A row of 2 floats takes 29 bytes with its place in the index.
    with_server(&["--memory", "290B"], async |channel| {
        create(&channel, "t", 2, None).await.unwrap();
        let add = |keys: &[u64], pulled: &[u64]| ExchangeRequest {
            pushes: vec![push(Kind::Add, keys, &vec![1.0; 2 * keys.len()])],
            ..pull("t", pulled)
        };
        exchange(&channel, add(&[0, 1, 2, 3, 4, 5, 6, 7], &[])).await.unwrap();
        let status = exchange(&channel, add(&[0, 8], &[9, 10])).await.unwrap_err();
        assert!(status.code() == Code::ResourceExhausted && status.message().contains("--memory"));
        // Requests that are refused for their place in a sequence take no room either.
        let header = Header { protocol_version: 1, session: 7, sequence: 5, ..Header::default() };
        let step = Some(Step { number: 1, lr: 1.0, samples: 1, synchronous: true });
        exchange(&channel, ExchangeRequest { step, ..add(&[], &[]) }).await.unwrap();
        for faulty in [
            ExchangeRequest { header: Some(header), ..add(&[20], &[21]) },
            ExchangeRequest { step, ..add(&[20], &[21]) },
        ] {
            assert_eq!(
                exchange(&channel, faulty).await.unwrap_err().code(),
                Code::FailedPrecondition
            );
        }
        let read = exchange(&channel, add(&[0, 8, 8, 8], &[0, 8, 9])).await.unwrap();
        assert_eq!(read, [2.0, 2.0, 3.0, 3.0, 0.0, 0.0]);
    });
}

/// The rows of a step that still waits for a rank must not be promised to another as well.
#[test]
fn ranks_that_wait_for_each_other_cannot_overfill_a_server() {
    with_server(&["--memory", "64MiB", "--workers", "16"], async |channel| {
        create(&channel, "t", 1024, None).await.unwrap();
        let mut ranks = tokio::task::JoinSet::new();
        for rank in 0..16 {
            let keys = Vec::from_iter((0..15_000).map(|key| u64::from(rank) << 32 | key));
            let request = ExchangeRequest {
                header: Some(Header { protocol_version: 1, rank, ..Header::default() }),
                step: Some(Step { number: 1, lr: 1.0, samples: 1, synchronous: true }),
                ..pull("t", &keys)
            };
            let channel = channel.clone();
            ranks.spawn(async move { exchange(&channel, request).await.map(drop) });
        }
        // One rank's rows fit, and it goes on waiting.
        for _ in 0..15 {
            let status = ranks.join_next().await.unwrap().unwrap().unwrap_err();
            assert!(
                status.code() == Code::ResourceExhausted && status.message().contains("--memory")
            );
        }
    });
}

#[test]
fn updates_are_counted_and_a_row_that_has_moved_too_far_is_listed() {
    with_server(&[], async |channel| {
        create(&channel, "t", 1, None).await.unwrap();
        let send = async |updates: &[u32], since| {
            let staleness = Some(Staleness { bound: 20, writers: 2 });
            let request = ExchangeRequest {
                pushes: vec![Push {
                    updates: updates.into(),
                    staleness,
                    ..push(Kind::Add, &[5, 6], &[1.0; 2])
                }],
                pulls: vec![Pull { with_updates: true, ..pull("t", &[6, 7]).pulls.remove(0) }],
                watches: vec![Watch { table: "t".into(), since }],
                ..Default::default()
            };
            let mut client = ParameterServerClient::new(channel.clone());
            let mut replies = client.exchange(tokio_stream::iter([request])).await?.into_inner();
            let mut reply = replies.message().await?.unwrap();
            let counts = values(&reply.values[2 * size_of::<f32>()..], u32::from_le_bytes);
            Ok::<_, Status>((counts, reply.notices.remove(0).keys))
        };
        assert_eq!(send(&[500, 500], 0).await.unwrap(), (vec![500, 0], vec![5, 6]));
        assert_eq!(send(&[20, 21], 2).await.unwrap(), (vec![521, 0], vec![6]));
        assert!(send(&[1], 3).await.unwrap_err().message().contains("one number for each key"));
        assert_eq!(send(&[1, 1], 3).await.unwrap(), (vec![522, 0], vec![5]));
    });
}

#[test]
fn optimizer_state_can_be_blended() {
    with_server(&[], async |channel| {
        let optimizer =
            Some(Optimizer { kind: optimizer::Kind::Momentum.into(), ..Default::default() });
        let table =
            CreateTableRequest { name: "t".into(), width: 1, optimizer, ..Default::default() };
        ParameterServerClient::new(channel.clone()).create_table(table).await.unwrap();
        let send = async |kind, keep| {
            let request = ExchangeRequest {
                pushes: vec![
                    push(Kind::Assign, &[1], &[3.0, 8.0]),
                    Push { keep, ..push(kind, &[1], &[4.0]) },
                ],
                pulls: vec![Pull { with_state: true, ..pull("t", &[1]).pulls.remove(0) }],
                ..Default::default()
            };
            exchange(&channel, request).await.ok()
        };
        assert_eq!(send(Kind::AssignState, 0.0).await, Some(vec![3.0, 4.0]));
        assert_eq!(send(Kind::AssignState, 0.75).await, Some(vec![3.0, 7.0]));
        for (kind, keep) in
            [(Kind::AssignState, 1.5), (Kind::AssignState, f32::NAN), (Kind::Add, 0.5)]
        {
            assert_eq!(send(kind, keep).await, None);
        }
    });
}

#[test]
fn a_request_that_a_session_sends_again_is_applied_once() {
    with_server(&[], async |channel| {
        create(&channel, "t", 1, None).await.unwrap();
        let send = async |session, sequence| {
            let header =
                Some(Header { protocol_version: 1, session, sequence, ..Header::default() });
            let pushes = vec![push(Kind::Add, &[1], &[1.0])];
            exchange(&channel, ExchangeRequest { header, pushes, ..pull("t", &[1]) }).await.ok()
        };
        for (session, sequence, expected) in [
            (7, 0, Some(1.0)),
            (7, 0, Some(1.0)),
            (7, 1, Some(2.0)),
            (7, 0, None),
            (7, 3, None),
            (8, 0, Some(3.0)),
        ] {
            assert_eq!(send(session, sequence).await, expected.map(|value| vec![value]));
        }
    });
}

#[test]
fn health_and_reflection_answer() {
    with_server(&[], async |channel| {
        for service in ["", SERVICE] {
            let reply = HealthClient::new(channel.clone())
                .check(HealthCheckRequest { service: service.into() })
                .await;
            assert_eq!(reply.unwrap().get_ref().status(), ServingStatus::Serving);
        }
        let questions = [
            MessageRequest::ListServices(String::new()),
            MessageRequest::FileContainingSymbol(SERVICE.into()),
        ]
        .map(|question| ServerReflectionRequest {
            host: String::new(),
            message_request: Some(question),
        });
        let mut client = ServerReflectionClient::new(channel);
        let mut answers = client
            .server_reflection_info(tokio_stream::iter(questions))
            .await
            .unwrap()
            .into_inner();
        for expected in [SERVICE, "FileDescriptorResponse"] {
            let answer =
                format!("{:?}", answers.message().await.unwrap().unwrap().message_response);
            assert!(answer.contains(expected), "{answer}");
        }
    });
}
