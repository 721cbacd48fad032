//! A request's body, which hands the service no byte that the budget has not admitted.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use tonic::Status;
use tonic::body::Body;

use super::Call;
use crate::streaming::PREFIX_BYTES;

/// A gRPC body is counted message by message, and any other as one request.
pub fn metered(body: Incoming, call: Arc<Call>, is_grpc: bool) -> Body {
    if !is_grpc {
        call.begin_request();
    }
    let reader =
        Reader { body, call, unread: Bytes::new(), framing: is_grpc.then(Framing::default) };
    Body::new(StreamBody::new(stream::try_unfold(reader, async |mut reader: Reader| {
        Ok::<_, Status>(reader.next().await?.map(|data| (Frame::data(data), reader)))
    })))
}

struct Reader {
    body: Incoming,
    call: Arc<Call>,
    unread: Bytes,
    framing: Option<Framing>,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        while self.unread.is_empty() {
            let Some(frame) = self.body.frame().await else {
                self.call.end_request();
                return Ok(None);
            };
            let frame = frame.map_err(|cause| Status::from_error(cause.into()))?;
            self.unread = frame.into_data().unwrap_or_default();
        }
        let Piece { len, announces, ends_message } = match &mut self.framing {
            Some(framing) => framing.cut(&self.unread),
            None => Piece::whole(self.unread.len()),
        };
        // The decoder allocates a whole message as soon as it sees the length.
        if let Some(bytes) = announces {
            self.call.begin_message(bytes).await?;
        }
        self.call.note_received(len, ends_message);
        // An empty rest would keep HTTP/2 from using its buffer again.
        Ok(Some(if len < self.unread.len() {
            self.unread.split_to(len)
        } else {
            std::mem::take(&mut self.unread)
        }))
    }
}

/// The first `len` of some bytes, which belong to one message.
struct Piece {
    len: usize,
    /// The message's length, if this piece completes its prefix.
    announces: Option<usize>,
    ends_message: bool,
}

impl Piece {
    fn whole(len: usize) -> Self {
        Self { len, announces: Some(len), ends_message: false }
    }
}

/// Tracks the boundaries of gRPC messages in a stream of bytes.
#[derive(Default)]
struct Framing {
    prefix: [u8; PREFIX_BYTES],
    prefix_len: usize,
    remaining_bytes: usize,
}

impl Framing {
    fn cut(&mut self, data: &[u8]) -> Piece {
        let mut announces = None;
        if self.remaining_bytes == 0 {
            let len = data.len().min(PREFIX_BYTES - self.prefix_len);
            self.prefix[self.prefix_len..][..len].copy_from_slice(&data[..len]);
            self.prefix_len = (self.prefix_len + len) % PREFIX_BYTES;
            if self.prefix_len > 0 {
                return Piece { len, announces, ends_message: false };
            }
            let [_, length @ ..] = self.prefix;
            self.remaining_bytes = len + *announces.insert(u32::from_be_bytes(length) as usize);
        }
        let len = data.len().min(self.remaining_bytes);
        self.remaining_bytes -= len;
        Piece { len, announces, ends_message: self.remaining_bytes == 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_found_wherever_frames_divide_them() {
        let lengths = [3, 0, 300, 1];
        let message = |len: usize| [&[0][..], &(len as u32).to_be_bytes(), &vec![9; len]].concat();
        let stream = lengths.map(message).concat();
        for frame_len in 1..=stream.len() {
            let (mut framing, mut at) = (Framing::default(), 0);
            let (mut announced, mut ends) = (Vec::new(), Vec::new());
            for mut frame in stream.chunks(frame_len) {
                while !frame.is_empty() {
                    let piece = framing.cut(frame);
                    (frame, at) = (&frame[piece.len..], at + piece.len);
                    announced.extend(piece.announces);
                    ends.extend(piece.ends_message.then_some(at));
                }
            }
            assert_eq!((&announced[..], &ends[..]), (&lengths[..], &[8, 13, 318, 324][..]));
        }
    }
}
