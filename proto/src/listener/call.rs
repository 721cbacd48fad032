//! One call's share of the budget, and how long its caller has kept it waiting.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use tonic::Status;

use super::budget::{Budget, Lease, Reservation, SMALL_BYTES};
use super::connection::Connection;

/// How long a caller may stall: while others lack room, with a large transfer, and with any.
const STALL_SECONDS_UNDER_PRESSURE: u32 = 5;
const STALL_SECONDS_WHEN_LARGE: u32 = 60;
const STALL_SECONDS: u32 = 600;
/// A caller that sends less than this still counts as stalled.
const PROGRESS_BYTES: usize = 64 << 10;

/// Each request with the token has an `Arc<Call>` among its extensions. The listener counts the
/// messages that arrive and leave, so a service needs it only to gather several messages into one
/// request, or to build a large reply.
pub struct Call {
    budget: Arc<Budget>,
    connection: Arc<Connection>,
    state: Mutex<State>,
}

struct State {
    /// A message takes this while it is decoded. tonic keeps it until the call ends.
    buffer: Reservation,
    /// What the service holds: a gathered request, and then its reply.
    held: Reservation,
    lease: Lease,
    is_gathering: bool,
    /// The announced size of the unfinished request, if there is one.
    incoming_bytes: Option<usize>,
    is_awaiting_lease: bool,
    /// Of replies, not yet written to the socket.
    outgoing_bytes: usize,
    bytes_since_progress: usize,
    stalled_seconds: u32,
}

impl Call {
    pub(super) fn new(budget: &Arc<Budget>, connection: &Arc<Connection>) -> Self {
        let state = State {
            buffer: Reservation::empty(budget),
            held: Reservation::empty(budget),
            lease: Lease::Small,
            is_gathering: false,
            incoming_bytes: None,
            is_awaiting_lease: false,
            outgoing_bytes: 0,
            bytes_since_progress: 0,
            stalled_seconds: 0,
        };
        Self { budget: Arc::clone(budget), connection: Arc::clone(connection), state: state.into() }
    }

    pub fn of<T>(request: &tonic::Request<T>) -> Result<Arc<Self>, Status> {
        let call = request.extensions().get::<Arc<Self>>().cloned();
        call.ok_or_else(|| Status::internal("the call has no budget"))
    }

    /// Releases the last request and its reply. The messages until `end_request` are one request.
    pub fn begin_request(&self) {
        let mut state = self.state();
        state.held.clear();
        (state.lease, state.is_gathering) = (Lease::Small, true);
    }

    /// Releases the lease and ends the stall deadline. The request's bytes stay reserved.
    pub fn end_request(&self) {
        let state = &mut *self.state();
        // A request that is gathered does not go through tonic.
        if state.is_gathering {
            state.buffer.clear();
        }
        self.stop_receiving(state);
    }

    /// Hands over `bytes` of the request, for a part of it that is freed sooner or later than the rest.
    pub fn split_off(&self, bytes: usize) -> Reservation {
        self.state().held.split_off(bytes)
    }

    /// Refuses a reply that could never fit. A service asks this before it applies the request.
    pub fn check_reply(&self, bytes: usize) -> Result<(), Status> {
        self.budget.check_size(bytes)
    }

    /// Waits until a reply of `bytes` may be built. They stay reserved until the next request.
    /// The request may have been applied by now, so a lack of room gives `Unavailable`.
    pub async fn reserve_reply(&self, bytes: usize) -> Result<(), Status> {
        if !self.budget.try_extend(&mut self.state().lease, bytes) {
            Box::pin(self.await_lease(bytes)).await?;
        }
        let State { held, lease, .. } = &mut *self.state();
        held.grow(bytes, lease).map_err(|_| self.budget.busy())
    }

    /// Waits until a message of `bytes` may be read.
    pub(super) async fn begin_message(&self, bytes: usize) -> Result<(), Status> {
        let (total, has_lease) = {
            let mut state = self.state();

            let before = state.incoming_bytes.unwrap_or(0);
            let total = *state.incoming_bytes.insert(before + bytes);
            if before <= SMALL_BYTES && total > SMALL_BYTES {
                self.connection.large_requests.fetch_add(1, Relaxed);
            }
            (total, self.budget.try_extend(&mut state.lease, total))
        };
        if !has_lease {
            // The unread bytes of a request that waits fill its connection's window, which would
            // stop another on that connection from finishing and giving up its lease.
            if self.connection.large_requests.load(Relaxed) > 1 {
                return Err(self.budget.busy());
            }
            Box::pin(self.await_lease(total)).await?;
        }
        let State { buffer, held, lease, is_gathering, .. } = &mut *self.state();
        if bytes > buffer.bytes() {
            buffer.grow(bytes - buffer.bytes(), lease)?;
        }
        if *is_gathering { held.grow(bytes, lease) } else { Ok(()) }
    }

    pub(super) fn note_received(&self, bytes: usize, ends_message: bool) {
        let mut state = self.state();
        state.bytes_since_progress += bytes;
        if state.bytes_since_progress >= PROGRESS_BYTES {
            (state.bytes_since_progress, state.stalled_seconds) = (0, 0);
        }
        if ends_message && !state.is_gathering {
            self.stop_receiving(&mut state);
        }
    }

    /// Counts `data` until it has been written to the socket.
    pub(super) fn track_outgoing(self: &Arc<Self>, data: Bytes) -> Bytes {
        self.state().outgoing_bytes += data.len();
        let _reservation = Reservation::of_existing(&self.budget, data.len());
        Bytes::from_owner(Outgoing { data, call: Arc::clone(self), _reservation })
    }

    /// To be called each second. Counting the calls, and not reading a clock, leaves out the time
    /// for which this process was suspended. Returns whether the caller has stalled for too long.
    pub(super) fn tick(&self, is_under_pressure: bool) -> bool {
        let mut state = self.state();
        let incoming = state.incoming_bytes.filter(|_| !state.is_awaiting_lease);
        if incoming.is_none() && state.outgoing_bytes == 0 {
            state.stalled_seconds = 0;

            return false;
        }
        state.stalled_seconds += 1;
        let allowed = match incoming.unwrap_or(0) + state.outgoing_bytes {
            _ if is_under_pressure => STALL_SECONDS_UNDER_PRESSURE,
            ..=SMALL_BYTES => STALL_SECONDS,
            _ => STALL_SECONDS_WHEN_LARGE,
        };
        state.stalled_seconds > allowed
    }

    pub(super) fn connection(&self) -> &Connection {
        &self.connection
    }

    async fn await_lease(&self, bytes: usize) -> Result<(), Status> {
        let lease = {
            let mut state = self.state();
            state.is_awaiting_lease = true;
            std::mem::take(&mut state.lease)
        };
        let extended = self.budget.extend(lease, bytes).await;
        let mut state = self.state();
        state.is_awaiting_lease = false;
        extended.map(|lease| state.lease = lease)
    }

    fn stop_receiving(&self, state: &mut State) {
        if state.incoming_bytes.take().is_some_and(|bytes| bytes > SMALL_BYTES) {
            self.connection.large_requests.fetch_sub(1, Relaxed);
        }
        (state.lease, state.stalled_seconds) = (Lease::Small, 0);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.end_request();
    }
}

struct Outgoing {
    data: Bytes,
    call: Arc<Call>,
    _reservation: Reservation,
}

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        let mut state = self.call.state();
        state.outgoing_bytes -= self.data.len();
        state.stalled_seconds = 0;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tonic::Code;

    use super::*;

    const MIB: usize = 1 << 20;

    /// Of its 1,024 MiB, transfers of up to 32 share 128, and a larger one may fill 768.
    fn budget() -> Arc<Budget> {
        Arc::new(Budget::new(1024 * MIB))
    }

    fn gathering(budget: &Arc<Budget>) -> Arc<Call> {
        let connection = Arc::new(Connection::new(([127, 0, 0, 1], 1).into()));
        let call = Call::new(budget, &connection);
        call.begin_request();
        call.into()
    }

    fn seconds_until_closed(call: &Call, is_under_pressure: bool) -> Option<u32> {
        (0..1000).find(|_| call.tick(is_under_pressure))
    }

    #[tokio::test]
    async fn only_a_wait_for_the_caller_has_a_deadline() {
        let budget = budget();
        for (bytes, is_under_pressure, seconds) in
            [(9, false, 600), (2 * MIB, false, 60), (9, true, 5)]
        {
            let call = gathering(&budget);
            assert_eq!(seconds_until_closed(&call, true), None, "idle");
            call.begin_message(bytes).await.unwrap();
            assert_eq!(seconds_until_closed(&call, is_under_pressure), Some(seconds));
            call.note_received(1, false);
            assert!(call.tick(is_under_pressure), "a trickle");
            call.end_request();
            assert_eq!(seconds_until_closed(&call, true), None, "at a barrier");
            let unread = call.track_outgoing(vec![0; bytes].into());
            assert_eq!(seconds_until_closed(&call, is_under_pressure), Some(seconds));
            drop(unread);
            assert_eq!(seconds_until_closed(&call, true), None, "answered");
        }
    }

    #[tokio::test]
    async fn requests_that_outgrow_the_shared_bytes_together_all_reach_their_barrier() {
        let budget = budget();
        let receive = async |call: Arc<Call>| {
            for _ in 0..20 {
                call.begin_message(2 * MIB).await.unwrap();
                tokio::task::yield_now().await;
            }
            call.end_request();
            call
        };
        let all = (0..16).map(|_| receive(gathering(&budget)));
        let at_the_barrier = futures_util::future::join_all(all).await;
        let refused = gathering(&budget).reserve_reply(200 * MIB).await.unwrap_err();
        assert_eq!(refused.code(), Code::Unavailable);
        gathering(&budget).reserve_reply(20 * MIB).await.unwrap();
        drop(at_the_barrier);
        gathering(&budget).reserve_reply(768 * MIB).await.unwrap();
    }

    #[tokio::test]
    async fn a_request_waits_for_another_connection_but_never_for_its_own() {
        let budget = budget();
        let first = gathering(&budget);
        first.begin_message(100 * MIB).await.unwrap();
        let beside = Call::new(&budget, &first.connection).begin_message(100 * MIB).await;
        assert_eq!(beside.unwrap_err().code(), Code::Unavailable);
        let other = gathering(&budget);
        let mut waiting = Box::pin(other.begin_message(100 * MIB));
        assert!((&mut waiting).now_or_never().is_none() && budget.take_pressure());
        assert_eq!(seconds_until_closed(&other, true), None);
        first.end_request();
        waiting.await.unwrap();
    }
}
