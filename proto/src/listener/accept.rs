//! Takes connections off a socket, and leaves the process descriptors for its files.

use std::fmt::Arguments;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::ServiceKind;
use super::connection::{Anonymous, Connection};
use super::threads::ConnectionThreads;

const MAX_ANONYMOUS: usize = 128;
const MAX_HTTP_CONNECTIONS: usize = 4096;
const PAUSE: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Acceptor {
    listener: TcpListener,
    address: SocketAddr,
    max_descriptors: usize,
    max_connections: usize,
    anonymous: Anonymous,
    /// One for each connection.
    tasks: JoinSet<()>,
    threads: ConnectionThreads,
    warned_at: Option<Instant>,
}

impl Acceptor {
    pub fn new(listener: std::net::TcpListener, kind: ServiceKind) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let max_descriptors = raise_descriptor_limit();
        let max_connections = match kind {
            ServiceKind::Grpc { .. } => max_descriptors / 4 * 3,
            ServiceKind::Metrics => max_descriptors / 10,
            ServiceKind::Http => (max_descriptors / 4 * 3).min(MAX_HTTP_CONNECTIONS),
        };
        let max_connections = max_connections.max(2);
        let max_anonymous = match kind {
            ServiceKind::Http => max_connections / 2,
            _ => (max_connections / 6).clamp(1, MAX_ANONYMOUS),
        };
        Ok(Self {
            address: listener.local_addr()?,
            listener: listener.try_into()?,
            max_descriptors,
            max_connections,
            anonymous: Anonymous::new(max_anonymous),
            tasks: JoinSet::new(),
            threads: ConnectionThreads::new(match kind {
                ServiceKind::Grpc { threads } => threads,
                _ => 0,
            }),
            warned_at: None,
        })
    }

    /// Runs `serve` as a task for each connection. They all end when this is dropped.
    pub async fn run<F>(mut self, serve: impl Fn(TcpStream, Arc<Connection>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        loop {
            let (stream, peer) = self.accept().await;
            if let Some(closed) = self.anonymous.make_room().await {
                let (limit, host) = (self.anonymous.limit, closed.ip());
                self.warn(format_args!(
                    "more than {limit} connections have not shown the token, so the oldest are \
                     closed, such as one from {host}"
                ));
            }
            let connection = Arc::new(Connection::new(peer));
            self.anonymous.add(&connection);
            let (thread, count) = self.threads.choose();
            // A socket wakes the runtime that it was registered with.
            let Ok(stream) = stream.into_std().and_then(|stream| {
                let _entered = thread.enter();
                TcpStream::from_std(stream)
            }) else {
                continue;
            };
            let serving = serve(stream, Arc::clone(&connection)).map(move |()| drop(count));
            let task = self.tasks.spawn_on(serving, &thread);
            connection.task.get_or_init(|| task);
            // Yielding lets the new connection be read, and a closed one free its descriptor.
            tokio::task::yield_now().await;
        }
    }

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        let max_descriptors = self.max_descriptors;
        loop {
            while self.tasks.try_join_next().is_some() {}
            let accepted = match self.tasks.len() {
                open if open < self.max_connections => self.listener.accept().await,
                open => Err(io::Error::other(format!("{open} are open"))),
            };
            match accepted {
                Ok(accepted) => return accepted,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) => {
                    self.warn(format_args!(
                        "cannot accept connections for now: {cause}; this process may have \
                         {max_descriptors} open files, which `ulimit -Hn` sets"
                    ));
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }

    /// A flood of connections must not become a flood of lines.
    fn warn(&mut self, text: Arguments) {
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            tracing::warn!("at {}, {text}", self.address);
        }
    }
}

/// Raises the soft limit, which is often 1,024, to the hard one, and returns the limit in force.
fn raise_descriptor_limit() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    raised.map_or(current, |()| maximum).map_or(usize::MAX, |limit| limit as usize)
}
