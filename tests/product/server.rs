//! `sparsemill serve`, as another program would use it.

use bytes::Bytes;
use sparsemill_proto::transport;
use sparsemill_proto::wire::parameter_server_client::ParameterServerClient;
use sparsemill_proto::wire::push::Kind;
use sparsemill_proto::wire::{
    CreateTableRequest, ExchangeRequest, Header, Pull, Push, RowInit, Step,
};
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_request::MessageRequest,
};

use crate::harness::{DEADLINE, Running, Sandbox, number, python, values, wait_for};

const SERVICE: &str = "sparsemill.v1.ParameterServer";

fn start(sandbox: &Sandbox) -> (Running, String) {
    let server = sandbox.start(&["serve"], &[]);
    let address = wait_for("the address", || server.stdout().strip_suffix('\n').map(str::to_owned));
    (server, address)
}

fn with_server(test: impl AsyncFnOnce(Channel)) {
    let sandbox = Sandbox::new();
    let (_server, address) = start(&sandbox);
    transport::runtime("client", 1).unwrap().block_on(async {
        let channel = transport::connect("the server", &address, DEADLINE).await.unwrap();
        tokio::time::timeout(DEADLINE, test(channel)).await.unwrap();
    });
}

async fn create(
    channel: &Channel,
    name: &str,
    width: u32,
    init: Option<RowInit>,
) -> Result<(), Status> {
    let request = CreateTableRequest { name: name.into(), width, init, ..Default::default() };
    ParameterServerClient::new(channel.clone()).create_table(request).await.map(drop)
}

/// With gRPC's default limit on the size of a reply.
async fn exchange(channel: &Channel, request: ExchangeRequest) -> Result<Vec<f32>, Status> {
    let mut client = ParameterServerClient::new(channel.clone());
    let (mut replies, mut floats) =
        (client.exchange(tokio_stream::iter([request])).await?.into_inner(), Vec::new());
    while let Some(part) = replies.message().await? {
        floats.extend(values(&part.values, f32::from_le_bytes));
    }
    Ok(floats)
}

fn push(kind: Kind, keys: &[u64], floats: &[f32]) -> Push {
    let values = Bytes::copy_from_slice(bytemuck::cast_slice(floats));
    Push { table: "t".into(), kind: kind.into(), keys: keys.into(), values }
}

fn pull(table: &str, keys: &[u64]) -> ExchangeRequest {
    ExchangeRequest {
        pulls: vec![Pull { table: table.into(), keys: keys.into(), with_state: false }],
        ..Default::default()
    }
}

#[test]
fn rows_appear_on_first_touch_and_repeated_keys_are_summed() {
    with_server(async |channel| {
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
fn pushes_and_pulls_have_no_4_mib_ceiling() {
    with_server(async |channel| {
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
    with_server(async |channel| {
        create(&channel, "t", 2, None).await.unwrap();
        assert_eq!(create(&channel, "t", 3, None).await.unwrap_err().code(), Code::AlreadyExists);
        assert_eq!(create(&channel, "u", 0, None).await.unwrap_err().code(), Code::InvalidArgument);
        let step = Step { number: 1, lr: 1.0, samples: 1, synchronous: false };
        let header = Header { protocol_version: 1, ..Header::default() };
        let with_push = |push| ExchangeRequest { pushes: vec![push], ..Default::default() };
        for (mut request, phrase) in [
            (with_push(push(Kind::Add, &[1, 2], &[1.0; 3])), "needs 16 bytes of values, not 12"),
            (with_push(push(Kind::Gradient, &[1], &[1.0; 2])), "need a step"),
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
fn health_and_reflection_answer() {
    with_server(async |channel| {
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

#[test]
#[cfg_attr(not(python), ignore = "SPARSEMILL_TEST_PYTHON is not set")]
fn the_pytorch_example_trains_its_embeddings_on_real_servers() {
    let sandbox = Sandbox::new();
    let servers = [start(&sandbox), start(&sandbox)];
    let printed =
        python(&sandbox, "examples/pytorch_embeddings.py", &[&servers[0].1, &servers[1].1])
            .succeeded()
            .stdout;
    let losses = Vec::from_iter(
        printed.lines().map(|line| number(&line.rsplit(' ').next().unwrap().parse().unwrap())),
    );
    assert!(losses[0] > 0.6 && losses[losses.len() - 1] < 0.1, "{printed}");
    assert!(servers.iter().all(|(server, _)| server.stderr().contains("created table \"words\"")));
}
