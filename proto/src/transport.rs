//! Sockets, runtimes and HTTP/2, set up the same way for every role.

use std::error::Error;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::Duration;

use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use socket2::SockRef;
use sparsemill_core::{Failure, Result};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_health::ServingStatus;
use tower::{BoxError, ServiceExt};

use crate::Access;
use crate::listener::{self, FRAME_BYTES, Service, ServiceKind, WINDOW_BYTES};
use crate::tls::{Encryption, Socket};
use crate::token::Bearer;

const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Connections that the system queues. A caller that finds the queue full waits a second or more.
const BACKLOG: i32 = 4096;
/// A health check holds only a service's name.
const HEALTH_MESSAGE_BYTES: usize = 1024;

/// A connection on which every call carries the token.
pub type AuthChannel = InterceptedService<Channel, Bearer>;

pub fn runtime(name: &str, threads: usize) -> Result<Runtime> {
    let runtime =
        Builder::new_multi_thread().worker_threads(threads).thread_name(name).enable_all().build();
    runtime.map_err(|cause| Failure::run(format!("cannot start the {name} threads: {cause}")))
}

/// Listens, unless that would let strangers in. `setting` names what chose the address, for the
/// message if it cannot be used.
pub fn listen(address: &str, setting: &str, access: &Access) -> Result<TcpListener> {
    access.check_listener(address).and_then(|()| bind(address, setting))
}

fn bind(address: &str, setting: &str) -> Result<TcpListener> {
    let lengthen = |bound: TcpListener| SockRef::from(&bound).listen(BACKLOG).map(|()| bound);
    TcpListener::bind(address).and_then(lengthen).map_err(|cause| {
        let fix = match cause.kind() {
            ErrorKind::AddrInUse => {
                format!("stop what is using it, or choose another with {setting}")
            }
            _ => format!("{setting} must be an address of this machine"),
        };
        Failure::run(format!("cannot listen on {address}: {cause}; {fix}"))
    })
}

/// Serves `routes`, which has the service `name`, until it is dropped. It adds reflection, and gRPC
/// health, which alone needs no token.
pub async fn serve(
    listener: TcpListener,
    name: &str,
    routes: Routes,
    access: Access,
) -> Result<()> {
    serve_on_threads(listener, name, routes, (access, 1)).await
}

/// The same for callers that make one call at a time: each connection keeps to one of `threads`.
pub async fn serve_on_threads(
    listener: TcpListener,
    name: &str,
    routes: Routes,
    (access, threads): (Access, usize),
) -> Result<()> {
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
    let routes = routes
        .add_service(health_service.max_decoding_message_size(HEALTH_MESSAGE_BYTES))
        .add_service(reflection().build_v1().map_err(Failure::run)?)
        .add_service(reflection().build_v1alpha().map_err(Failure::run)?);
    let service = Service {
        routes,
        open_paths: &["/grpc.health.v1.Health/"],
        kind: ServiceKind::Grpc { threads },
    };
    listener::serve(listener, service, access).await
}

/// For a process that serves nothing else: answers gRPC health checks until the result is dropped.
pub fn answer_probes(address: &str, access: &Access) -> Result<Runtime> {
    let (listener, runtime) = (bind(address, "--listen")?, runtime("probes", 1)?);
    let health = tonic_health::pb::health_server::SERVICE_NAME;
    runtime.spawn(serve(listener, health, Routes::default(), access.clone()));
    Ok(runtime)
}

/// Connects once. The connection fails if `peer` leaves a ping unanswered for `timeout`.
pub async fn dial(
    peer: &str,
    address: &str,
    timeout: Duration,
    access: &Access,
) -> Result<AuthChannel, CallError> {
    let refused = |cause: &(dyn Error + 'static)| {
        CallError::Refused(Failure::input(format!("cannot call {peer}: {}", root_cause(cause))))
    };
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|cause| refused(&cause))?
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .connect_timeout(timeout)
        .http2_keep_alive_interval(timeout / 2)
        .keep_alive_timeout(timeout);
    let tls = access.tls.clone();
    let connector = tower::service_fn(move |uri| connect(uri, timeout, tls.clone()));
    let channel = endpoint.connect_with_connector(connector).await;
    let channel = channel.map_err(|cause| CallError::of_transport(peer, &cause))?;
    Ok(InterceptedService::new(channel, access.bearer()))
}

/// Whether to encrypt depends on the address that answers, so it is decided for each connection.
async fn connect(
    uri: Uri,
    timeout: Duration,
    tls: Encryption,
) -> Result<TokioIo<Box<dyn Socket>>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.set_connect_timeout(Some(timeout));
    let stream = tcp.oneshot(uri.clone()).await?.into_inner();
    tune(&stream)?;
    Ok(TokioIo::new(tls.secure(stream, uri.host().unwrap_or_default()).await?))
}

/// Has a message leave as soon as it is written.
pub(crate) fn tune(stream: &TcpStream) -> std::io::Result<()> {
    // Where BBR is the system's default, it spaces out a message's packets by a timer. That only delays
    // them within a machine. The system may forbid the change, and then the default stays.
    #[cfg(target_os = "linux")]
    if stream.local_addr()?.ip() == stream.peer_addr()?.ip() {
        let _ = rustix::net::sockopt::set_tcp_congestion(stream, "reno");
    }
    stream.set_nodelay(true)
}

/// Why a connection or a call failed.
#[derive(Debug)]
pub enum CallError {
    /// The connection was lost for this cause, and a new one may succeed.
    Lost(String),
    /// The peer refused, so trying again would not help.
    Refused(Failure),
}

impl CallError {
    pub fn closed() -> Self {
        Self::Lost("it hung up".into())
    }

    pub fn of_call(peer: &str, status: &Status) -> Self {
        let message = status.message();
        match (status.source(), status.code()) {
            (Some(cause), _) => Self::of_transport(peer, cause),
            (_, Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal) => {
                Self::Lost(message.into())
            }
            (_, Code::Unauthenticated) => Self::Refused(Failure::input(format!(
                "{peer} refused this process: {message}; give every process the same SPARSEMILL_TOKEN, \
                 or else the same run folder, whose file `token` they then share"
            ))),
            (_, Code::PermissionDenied) => {
                Self::Refused(Failure::input(format!("{peer} refused this process: {message}")))
            }
            (_, Code::AlreadyExists) => {
                Self::Refused(Failure::input(format!("on {peer}, {message}")))
            }
            _ => Self::Refused(Failure::run(format!("{peer} refused a request: {message}"))),
        }
    }

    fn of_transport(peer: &str, error: &(dyn Error + 'static)) -> Self {
        // That is how the TLS library reports a certificate or a handshake that it rejects.
        let is_of_tls = causes(error)
            .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
            .any(|cause| cause.kind() == ErrorKind::InvalidData);
        match root_cause(error) {
            cause if is_of_tls => Self::Refused(Failure::input(format!(
                "TLS with {peer} failed: {cause}; check cluster.tls on both sides"
            ))),
            cause => Self::Lost(cause),
        }
    }
}

/// Exponential backoff between tries.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(5))
    }
}

impl Backoff {
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0).await;
        self.0 = LONGEST_RETRY_PAUSE.min(self.0 * 2);
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The innermost error, without the transport errors that wrap it.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}
