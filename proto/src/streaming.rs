//! A gRPC stream of large messages, with no copy of them that can be spared. tonic copies a message into
//! a buffer of its own at each end. Here it is decoded where HTTP/2 has read it, and a reply's rows go
//! to the socket from where they were gathered. The bytes on the wire are the same.

use std::convert::Infallible;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{Stream, StreamExt, future, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::header::{CONTENT_TYPE, TE};
use hyper::http::HeaderValue;
use hyper::{HeaderMap, Request, Response, StatusCode, Version};
use prost::Message;
use tonic::body::Body;
use tonic::metadata::MetadataValue;
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::codec::check_field_count;
use crate::transport::AuthChannel;

/// Before each message are a flag and its length.
pub const PREFIX_BYTES: usize = 5;
/// HTTP/2 writes a frame this short together with the next.
const MAX_HEAD_BYTES: usize = 255;
/// A message that is not copied keeps the whole buffer that it was read into.
const MIN_UNCOPIED_BYTES: usize = 32 << 10;
const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

pub fn encode(message: &impl Message) -> Bytes {
    encode_head(message, &[], 0)
}

/// Gives `message` one more field of bytes, which is the second piece. A second large piece would
/// take another system call, and that costs more than copying it.
pub fn encode_with(message: &impl Message, (tag, field): (u32, Bytes)) -> [Bytes; 2] {
    let mut key = Vec::new();
    prost::encoding::encode_key(tag, prost::encoding::WireType::LengthDelimited, &mut key);
    prost::encoding::encode_varint(field.len() as u64, &mut key);
    [encode_head(message, &key, field.len()), field]
}

fn encode_head(message: &impl Message, ending: &[u8], later_bytes: usize) -> Bytes {
    let len = message.encoded_len() + ending.len();
    let mut head = Vec::with_capacity(PREFIX_BYTES + len);
    head.put_u8(0);
    head.put_u32((len + later_bytes) as u32);
    message.encode_raw(&mut head);
    head.put_slice(ending);
    head.into()
}

/// The messages of a request or of a response.
pub struct Messages {
    body: Body,
    unread: Bytes,
    max_bytes: usize,
}

impl Messages {
    pub fn new(body: Body, max_bytes: usize) -> Self {
        Self { body, unread: Bytes::new(), max_bytes }
    }

    /// `None` at the end of the stream.
    pub async fn next<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        if !self.has_more().await? {
            return Ok(None);
        }
        let [_, mut prefix] = self.read(PREFIX_BYTES).await?;
        let (is_compressed, len) = (prefix.get_u8() != 0, prefix.get_u32() as usize);
        if is_compressed {
            return Err(Status::internal(
                "a message is compressed, but its call names no encoding",
            ));
        }
        if len > self.max_bytes {
            return Err(Status::out_of_range(format!(
                "a message of {len} bytes is too large, as the limit is {}; send it in parts",
                self.max_bytes
            )));
        }
        let [head, rest] = self.read(len).await?;
        check_field_count(Buf::chain(&head[..], &rest[..]))?;
        let message = if head.is_empty() { M::decode(rest) } else { M::decode(head.chain(rest)) };
        message.map(Some).map_err(|cause| Status::internal(cause.to_string()))
    }

    /// The next `len` bytes. The first piece is empty unless there is a long second one.
    async fn read(&mut self, len: usize) -> Result<[Bytes; 2], Status> {
        let mut head = BytesMut::new();
        while head.len() + self.unread.len() < len {
            if head.len() + self.unread.len() > MAX_HEAD_BYTES {
                head.reserve(len - head.len());
            }
            head.extend_from_slice(&std::mem::take(&mut self.unread));
            if !self.has_more().await? {
                return Err(Status::internal("the stream ended in the middle of a message"));
            }
        }
        let rest = self.unread.split_to(len - head.len());
        if head.len() <= MAX_HEAD_BYTES && rest.len() >= MIN_UNCOPIED_BYTES {
            return Ok([head.freeze(), rest]);
        }
        head.extend_from_slice(&rest);
        Ok([Bytes::new(), head.freeze()])
    }

    /// Waits for unread bytes, or for the end of the stream.
    async fn has_more(&mut self) -> Result<bool, Status> {
        while self.unread.is_empty() {
            // An empty piece would still keep HTTP/2 from using its buffer again.
            self.unread = Bytes::new();
            match self.body.frame().await.transpose()?.map(Frame::into_data) {
                None => return Ok(false),
                Some(Ok(data)) => self.unread = data,
                Some(Err(other)) => other.trailers_ref().map_or(Ok(()), check_status)?,
            }
        }
        Ok(true)
    }
}

fn check_status(headers: &HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|it| it.code() != Code::Ok).map_or(Ok(()), Err)
}

/// Calls the method at `path` with a stream of encoded messages, and returns the response's body.
pub async fn call(
    channel: AuthChannel,
    path: &str,
    requests: impl Stream<Item = Bytes> + Send + 'static,
) -> Result<Body, Status> {
    let frames = requests.map(|data| Ok::<_, Status>(Frame::data(data)));
    let request = Request::post(path).version(Version::HTTP_2).header(TE, "trailers");
    let request = request.header(CONTENT_TYPE, GRPC).body(Body::new(StreamBody::new(frames)));
    let request = request.map_err(|cause| Status::internal(cause.to_string()))?;
    let response = channel.oneshot(request).await;
    let response = response.map_err(|cause| Status::from_error(cause.into()))?;
    check_status(response.headers())?;
    // These are the codes that gRPC gives to a proxy's answers.
    let code = match response.status() {
        StatusCode::OK => return Ok(Body::new(response.into_body())),
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::NOT_FOUND => Code::Unimplemented,
        _ => Code::Unavailable,
    };
    Err(Status::new(code, format!("it answers with HTTP {}", response.status())))
}

/// Has `answer` serve the method at `path`, in place of any service of `routes`. It gives the pieces of
/// its encoded replies, and a failure ends them.
pub fn route<S: Stream<Item = Result<Bytes, Status>> + Send + 'static>(
    routes: Routes,
    path: &str,
    answer: impl Fn(tonic::Request<Body>) -> Result<S, Status> + Clone + Send + Sync + 'static,
) -> Routes {
    let service = tower::service_fn(move |request: Request<axum::body::Body>| {
        let replies = check_encoding(request.headers())
            .and_then(|()| answer(tonic::Request::from_http(request.map(Body::new))));
        future::ok::<_, Infallible>(replies.map_or_else(Status::into_http, respond))
    });
    routes.into_axum_router().route_service(path, service).into()
}

fn check_encoding(headers: &HeaderMap) -> Result<(), Status> {
    if headers.get("grpc-encoding").is_none_or(|encoding| encoding == "identity") {
        return Ok(());
    }
    let mut status = Status::unimplemented("compression is not supported; turn it off");
    status.metadata_mut().insert("grpc-accept-encoding", MetadataValue::from_static("identity"));
    Err(status)
}

fn respond(replies: impl Stream<Item = Result<Bytes, Status>> + Send + 'static) -> Response<Body> {
    let frames = stream::unfold(Some(replies.boxed()), async |replies| {
        let mut replies = replies?;
        let status = match replies.next().await {
            Some(Ok(data)) => return Some((Ok(Frame::data(data)), Some(replies))),
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        Some((status.add_header(&mut trailers).map(|()| Frame::trailers(trailers)), None))
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    response.headers_mut().insert(CONTENT_TYPE, GRPC);
    response
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::wire::ExchangeReply;

    fn reply(len: usize) -> ExchangeReply {
        let values = (0..len).map(|at| at as u8).collect();
        ExchangeReply { values, slowest_step: len as u64, ..ExchangeReply::default() }
    }

    fn read_all(pieces: Vec<Bytes>) -> Result<Vec<ExchangeReply>, Status> {
        let body = respond(stream::iter(pieces).map(Ok)).into_body();
        let mut messages = Messages::new(body, 4 * MIN_UNCOPIED_BYTES);
        std::iter::from_fn(|| messages.next().now_or_never().unwrap().transpose()).collect()
    }

    #[test]
    fn messages_are_whole_wherever_frames_divide_them() {
        let replies = [3, 0, 3 * MIN_UNCOPIED_BYTES, 300, 0].map(reply);
        let all = Bytes::from_iter(
            replies.clone().into_iter().flat_map(ExchangeReply::encoded).flatten(),
        );
        for len in (1..40).chain([299, MIN_UNCOPIED_BYTES + 7, all.len()]) {
            let pieces = all.chunks(len).map(|piece| all.slice_ref(piece)).collect();
            assert_eq!(read_all(pieces).unwrap(), replies, "frames of {len}");
        }
    }

    #[test]
    fn a_large_reply_is_copied_at_neither_end() {
        let sent = reply(MIN_UNCOPIED_BYTES);
        let in_one = encode(&sent);
        let address = |pieces| read_all(pieces).unwrap()[0].values.as_ptr();
        assert_eq!(address(sent.clone().encoded().collect()), sent.values.as_ptr());
        assert!(in_one.as_ptr_range().contains(&address(vec![in_one.clone()])));
    }

    #[test]
    fn a_cut_compressed_or_huge_message_is_refused() {
        let whole = encode(&reply(9));
        for (bytes, code) in [
            (whole.slice(..3), Code::Internal),
            (whole.slice(..PREFIX_BYTES), Code::Internal),
            (whole.slice(..whole.len() - 1), Code::Internal),
            (Bytes::from_static(&[0, 0, 0, 0, 1, 0xFF]), Code::Internal),
            (Bytes::from_static(&[1, 0, 0, 0, 0]), Code::Internal),
            (Bytes::from_static(&[0, 0xFF, 0, 0, 0]), Code::OutOfRange),
        ] {
            assert_eq!(read_all(vec![bytes]).unwrap_err().code(), code);
        }
        let with = |encoding: &str| {
            let request = Request::post("/").header("grpc-encoding", encoding).body(()).unwrap();
            check_encoding(request.headers()).map_err(|status| status.code())
        };
        assert_eq!([with("identity"), with("gzip")], [Ok(()), Err(Code::Unimplemented)]);
    }
}
