//! What every listener goes through, for gRPC and for plain HTTP: the token, TLS, and a budget and
//! a deadline for connections and for bytes under way. `docs/server.md` states the limits.

mod accept;
mod body;
mod budget;
mod call;
mod connection;
mod threads;

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use axum::response::IntoResponse;
use futures_util::future::{BoxFuture, FutureExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use sparsemill_core::{Failure, Result, machine};
use tokio::net::TcpStream;
use tokio::time::MissedTickBehavior;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::transport::server::TcpConnectInfo;
use tonic::{Code, Status};
use tower::ServiceExt;

use self::accept::Acceptor;
use self::budget::Budget;
pub use self::budget::Reservation;
pub use self::call::Call;
use self::connection::{Connection, Limited};
use crate::access::Caller;
use crate::tls::Socket;
use crate::{Access, transport};

/// With the default windows and frames, a step's message would take several round trips.
pub(crate) const WINDOW_BYTES: u32 = 16 << 20;
pub(crate) const FRAME_BYTES: u32 = 1 << 20;
/// A connection is dropped once its other end has not answered a ping for this long.
const PING_TIMEOUT: Duration = Duration::from_secs(600);
const STREAMS_PER_CONNECTION: u32 = 256;
/// What a connection for plain HTTP may buffer, and so the most for a request's headers.
const HTTP_BUFFER_BYTES: u32 = 64 << 10;

/// What a listener serves.
pub struct Service {
    pub routes: Routes,
    /// Prefixes of the paths that need no token. Their handlers must take only small requests.
    pub open_paths: &'static [&'static str],
    pub kind: ServiceKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ServiceKind {
    /// With several `threads`, each connection keeps to one of those, and not to the caller's runtime.
    Grpc { threads: usize },
    /// A page beside a process's main work.
    Metrics,
    /// Small requests from many callers, who may open their connections ahead of need.
    Http,
}

/// Serves until it is dropped.
pub async fn serve(listener: TcpListener, service: Service, access: Access) -> Result<()> {
    let acceptor = Acceptor::new(listener, service.kind)
        .map_err(|cause| Failure::run(format!("cannot accept connections: {cause}")))?;
    let memory_bytes = machine::memory_bytes().map_or(usize::MAX, |bytes| bytes as usize);
    let listener = Arc::new(Listener {
        http: http_settings(service.kind),
        routes: service.routes.prepare(),
        open_paths: service.open_paths,
        access,
        budget: Arc::new(Budget::new(memory_bytes / 2)),
        calls: Mutex::default(),
    });
    let serve = |stream, connection| Arc::clone(&listener).serve_connection(stream, connection);
    tokio::join!(acceptor.run(serve), listener.close_stalled());
    Ok(())
}

fn http_settings(kind: ServiceKind) -> auto::Builder<TokioExecutor> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    // With a timer, an HTTP/1 request's headers have a deadline.
    http.http1().timer(TokioTimer::new());
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_TIMEOUT)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_concurrent_streams(STREAMS_PER_CONNECTION);
    if !matches!(kind, ServiceKind::Grpc { .. }) {
        http.http1().max_buf_size(HTTP_BUFFER_BYTES as usize);
        http.http2().initial_connection_window_size(HTTP_BUFFER_BYTES);
        return http;
    }
    http.http2()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    http.http2_only()
}

struct Listener {
    http: auto::Builder<TokioExecutor>,
    routes: Routes,
    open_paths: &'static [&'static str],
    access: Access,
    budget: Arc<Budget>,
    calls: Mutex<Vec<Weak<Call>>>,
}

type Answer = BoxFuture<'static, Result<Response<Body>, Infallible>>;

impl Listener {
    async fn serve_connection(self: Arc<Self>, stream: TcpStream, connection: Arc<Connection>) {
        // A failed connection is not logged here, since its caller reports the failure.
        tokio::select! {
            biased;
            _ = self.serve_http(stream, &connection) => {}
            () = connection.expire() => {}
        }
    }

    async fn serve_http(&self, stream: TcpStream, connection: &Arc<Connection>) -> Option<()> {
        transport::tune(&stream).ok()?;
        let first_byte = connection.first_byte(&stream).await.ok()?;
        let stream = Limited::wrap(stream, Arc::clone(connection));
        let tls = self.access.tls.acceptor(first_byte).ok()?;
        let caller = Caller { address: connection.peer, is_encrypted: tls.is_some() };
        let socket: Box<dyn Socket> = match tls {
            Some(tls) => Box::new(tls.accept(stream).await.ok()?),
            None => Box::new(stream),
        };
        let service =
            hyper::service::service_fn(|request| self.answer(request, connection, caller));
        self.http.serve_connection(TokioIo::new(socket), service).await.ok()
    }

    /// This runs in the connection's own task, which [`Limited`] relies on.
    fn answer(
        &self,
        mut request: Request<Incoming>,
        connection: &Arc<Connection>,
        caller: Caller,
    ) -> Answer {
        let header = |name| request.headers().get(name).map(|value| value.as_bytes());
        let is_grpc =
            header(header::CONTENT_TYPE).is_some_and(|kind| kind.starts_with(b"application/grpc"));
        if let Err(status) = self.access.admit(header(header::AUTHORIZATION), caller) {
            return match self.open_paths.iter().any(|start| request.uri().path().starts_with(start))
            {
                true => self.answer_anonymous(request, connection, is_grpc),
                false => refuse(status, is_grpc),
            };
        }
        connection.authenticate();
        let call = Arc::new(Call::new(&self.budget, connection));
        self.calls().push(Arc::downgrade(&call));
        let extensions = request.extensions_mut();
        extensions.insert(Arc::clone(&call));
        extensions.insert(TcpConnectInfo { local_addr: None, remote_addr: Some(caller.address) });
        let request = request.map(|body| body::metered(body, Arc::clone(&call), is_grpc));
        self.route(request, move |data| call.track_outgoing(data))
    }

    fn answer_anonymous(
        &self,
        request: Request<Incoming>,
        connection: &Connection,
        is_grpc: bool,
    ) -> Answer {
        let Some(permit) = connection.begin_anonymous_call() else {
            let status = Status::resource_exhausted("too many calls without the token are open");
            return refuse(status, is_grpc);
        };
        // The reply's body keeps the permit until it has been sent.
        self.route(request.map(Body::new), move |data| {
            let _ = &permit;
            data
        })
    }

    /// Each piece of the reply passes through `on_data`.
    fn route(
        &self,
        request: Request<Body>,
        on_data: impl Fn(bytes::Bytes) -> bytes::Bytes + Send + 'static,
    ) -> Answer {
        let response = self.routes.clone().oneshot(request);
        Box::pin(async move {
            let watch = |body: Body| body.map_frame(move |frame| frame.map_data(&on_data));
            Ok(response.await?.map(|body| Body::new(watch(body))))
        })
    }

    /// One timer serves all calls, so that a message needs none.
    async fn close_stalled(&self) {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            seconds.tick().await;
            let (is_under_pressure, mut calls) = (self.budget.take_pressure(), self.calls());
            calls.retain(|call| call.strong_count() > 0);
            let stalled =
                calls.iter().filter_map(Weak::upgrade).filter(|call| call.tick(is_under_pressure));
            // HTTP/2 would queue a status behind the unread reply, so the connection has to go.
            let mut closed = Vec::from_iter(
                stalled.filter(|call| call.connection().close()).map(|call| call.connection().peer),
            );
            closed.sort_unstable();
            closed.dedup();
            for peer in closed {
                tracing::warn!(
                    "closed the connection from {peer}, which stalled in a request or reply"
                );
            }
        }
    }

    fn calls(&self) -> MutexGuard<'_, Vec<Weak<Call>>> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn refuse(status: Status, is_grpc: bool) -> Answer {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::TOO_MANY_REQUESTS,
    };
    let response = match is_grpc {
        true => status.into_http(),
        false => (code, status.message().to_owned()).into_response().map(Body::new),
    };
    std::future::ready(Ok(response)).boxed()
}
