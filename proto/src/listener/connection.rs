//! An accepted connection, and the little that it may do until it has shown the token.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, Join, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

const ANONYMOUS_DEADLINE: Duration = Duration::from_secs(10);
/// Enough for a TLS handshake and the headers of a call.
const ANONYMOUS_BYTES: usize = 128 << 10;
const ANONYMOUS_CALLS: usize = 8;
/// No connection is closed to make room before it has had this long to show the token.
const GRACE: Duration = Duration::from_millis(100);
const GRACE_POLL: Duration = Duration::from_millis(5);

pub struct Connection {
    pub peer: SocketAddr,
    pub task: OnceLock<AbortHandle>,
    /// How many requests that need a lease are arriving.
    pub large_requests: AtomicUsize,
    accepted_at: Instant,
    has_sent: AtomicBool,
    is_authenticated: AtomicBool,
    anonymous_calls: Arc<Semaphore>,
}

impl Connection {
    pub fn new(peer: SocketAddr) -> Self {
        Self {
            peer,
            task: OnceLock::new(),
            large_requests: AtomicUsize::new(0),
            accepted_at: Instant::now(),
            has_sent: AtomicBool::new(false),
            is_authenticated: AtomicBool::new(false),
            anonymous_calls: Arc::new(Semaphore::new(ANONYMOUS_CALLS)),
        }
    }

    /// Waits for the caller's first byte, and leaves it unread.
    pub async fn first_byte(&self, stream: &TcpStream) -> io::Result<u8> {
        let mut first = [0];
        stream.peek(&mut first).await?;
        self.has_sent.store(true, Relaxed);
        Ok(first[0])
    }

    pub fn authenticate(&self) {
        self.is_authenticated.store(true, Relaxed);
    }

    /// A permit for one more call without the token, if any is left.
    pub fn begin_anonymous_call(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.anonymous_calls).try_acquire_owned().ok()
    }

    /// Returns if the token is not shown in time, and otherwise never.
    pub async fn expire(&self) {
        tokio::time::sleep(ANONYMOUS_DEADLINE).await;
        if !self.is_anonymous() {
            std::future::pending().await
        }
    }

    /// Closes the connection, which ends its calls. Returns whether it was open.
    pub fn close(&self) -> bool {
        self.task.get().filter(|task| !task.is_finished()).inspect(|task| task.abort()).is_some()
    }

    fn is_anonymous(&self) -> bool {
        !self.is_authenticated.load(Relaxed)
    }
}

/// The connections that have not shown the token, oldest first.
pub struct Anonymous {
    connections: Vec<Weak<Connection>>,
    pub limit: usize,
}

impl Anonymous {
    pub fn new(limit: usize) -> Self {
        Self { connections: Vec::new(), limit }
    }

    pub fn add(&mut self, connection: &Arc<Connection>) {
        self.connections.push(Arc::downgrade(connection));
    }

    /// Returns once there is room for one more, with the peer that was closed to make it. Turning
    /// the newcomer away instead would let a flood lock everyone out.
    pub async fn make_room(&mut self) -> Option<SocketAddr> {
        loop {
            self.connections.retain(|known| known.upgrade().is_some_and(|it| it.is_anonymous()));
            if self.connections.len() < self.limit {
                return None;
            }
            match self.oldest_of_largest_group() {
                Some(oldest) if oldest.accepted_at.elapsed() >= GRACE => {
                    oldest.close();
                    self.connections.retain(|known| known.as_ptr() != Arc::as_ptr(&oldest));
                    return Some(oldest.peer);
                }
                _ => tokio::time::sleep(GRACE_POLL).await,
            }
        }
    }

    /// Connections are grouped by host, and by whether they are silent, so that a flood pushes out
    /// its own kind and not a worker in the middle of its handshake.
    fn oldest_of_largest_group(&self) -> Option<Arc<Connection>> {
        let mut groups = HashMap::new();
        for connection in self.connections.iter().filter_map(Weak::upgrade) {
            let group = (connection.peer.ip(), connection.has_sent.load(Relaxed));
            groups.entry(group).or_insert((0, connection)).0 += 1;
        }
        let rank =
            |(size, oldest): &(usize, Arc<Connection>)| (*size, oldest.accepted_at.elapsed());
        groups.into_values().max_by_key(rank).map(|(_, oldest)| oldest)
    }
}

/// Reads at most `ANONYMOUS_BYTES` of a socket until its connection has shown the token, whatever
/// HTTP/2's windows allow.
pub struct Limited {
    stream: OwnedReadHalf,
    connection: Arc<Connection>,
    anonymous_bytes: usize,
}

impl Limited {
    pub fn wrap(socket: TcpStream, connection: Arc<Connection>) -> Join<Self, OwnedWriteHalf> {
        let (stream, writer) = socket.into_split();
        tokio::io::join(Self { stream, connection, anonymous_bytes: 0 }, writer)
    }
}

impl AsyncRead for Limited {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.connection.is_anonymous() {
            return Pin::new(&mut self.stream).poll_read(context, buffer);
        }
        // This is no error, since the token may be among what has been read. It needs no waker
        // either: the task that finds the token is this one, and it then reads on.
        if self.anonymous_bytes >= ANONYMOUS_BYTES {
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.anonymous_bytes += buffer.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}
