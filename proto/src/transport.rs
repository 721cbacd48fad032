//! Sockets, runtimes and HTTP/2, set up the same way for every role.

use std::error::Error;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use sparsemill_core::Failure;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::ServingStatus;

/// With the default windows and frames, a step's message would take several round trips.
const WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(250);

pub fn runtime(name: &str, threads: usize) -> Result<Runtime, Failure> {
    let runtime =
        Builder::new_multi_thread().worker_threads(threads).thread_name(name).enable_all().build();
    runtime.map_err(|cause| Failure::run(format!("cannot start the {name} threads: {cause}")))
}

/// `setting` names what chose the address, for the message if it cannot be used.
pub fn listen(address: &str, setting: &str) -> Result<TcpListener, Failure> {
    TcpListener::bind(address).map_err(|cause| {
        let fix = match cause.kind() {
            ErrorKind::AddrInUse => {
                format!("stop what is using it, or choose another with {setting}")
            }
            _ => format!("{setting} must be an address of this machine"),
        };
        Failure::run(format!("cannot listen on {address}: {cause}; {fix}"))
    })
}

/// Serves `routes`, whose service is `name`, with gRPC health and reflection beside it, until it
/// is dropped or the listener fails.
pub async fn serve(listener: TcpListener, name: &str, routes: Routes) -> Result<(), Failure> {
    let cannot = |cause: &dyn Error| Failure::run(format!("cannot accept connections: {cause}"));
    let listener = listener.set_nonblocking(true).and_then(|()| listener.try_into());
    let listener: tokio::net::TcpListener = listener.map_err(|cause| cannot(&cause))?;
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status(name, ServingStatus::Serving).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(include_bytes!(concat!(
                env!("OUT_DIR"),
                "/descriptors.bin"
            )))
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(name)
            .with_service_name(tonic_health::pb::health_server::SERVICE_NAME)
    };
    Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .add_routes(routes)
        .add_service(health_service)
        .add_service(reflection().build_v1().map_err(|cause| cannot(&cause))?)
        .add_service(reflection().build_v1alpha().map_err(|cause| cannot(&cause))?)
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)))
        .await
        .map_err(|cause| cannot(&cause))
}

/// For a process that serves nothing else: answers gRPC health checks until the result is dropped.
pub fn answer_probes(address: &str) -> Result<Runtime, Failure> {
    let (listener, runtime) = (listen(address, "--listen")?, runtime("probes", 1)?);
    let health = tonic_health::pb::health_server::SERVICE_NAME;
    runtime.spawn(serve(listener, health, Routes::default()));
    Ok(runtime)
}

/// Keeps trying for `timeout`, since processes may start in any order. Once connected, the
/// channel fails if `peer` leaves a ping unanswered for as long.
pub async fn connect(peer: &str, address: &str, timeout: Duration) -> Result<Channel, Failure> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|cause| Failure::input(format!("{peer} has a bad address, {address}: {cause}")))?
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(timeout / 2)
        .keep_alive_timeout(timeout);
    let deadline = Instant::now() + timeout;
    let (mut pause, mut cause) = (Duration::from_millis(5), None);
    while Instant::now() < deadline {
        match timeout_at(deadline, endpoint.connect()).await {
            Ok(Ok(channel)) => return Ok(channel),
            Ok(Err(error)) if cause.replace(root_cause(&error)).is_none() => {
                tracing::info!("waiting for {peer} at {address}");
            }
            _ => {}
        }
        sleep(pause).await;
        pause = LONGEST_RETRY_PAUSE.min(pause * 2);
    }
    Err(Failure::peer(format!(
        "cannot reach {peer} at {address} within {} ({}); start it, correct its address, or raise \
         cluster.timeout",
        humantime::format_duration(timeout),
        cause.as_deref().unwrap_or("no answer"),
    )))
}

/// What went wrong with a call, without the layers of transport around it.
pub fn describe(status: &Status) -> String {
    status.source().map_or_else(|| status.message().to_owned(), root_cause)
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
