//! Protobuf for gRPC, with a limit on how much a message may grow when it is decoded.

use bytes::Buf;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Status;
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

/// An empty entry of a list takes two bytes in a message, and over a hundred once it is decoded.
const MAX_FIELDS: usize = 1 << 17;

#[derive(Default)]
pub struct BoundedCodec<T, U>(ProstCodec<T, U>);

impl<T: Message + Send + 'static, U: Message + Default + Send + 'static> Codec
    for BoundedCodec<T, U>
{
    type Encode = T;
    type Decode = U;
    type Encoder = ReservingEncoder<T>;
    type Decoder = BoundedDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ReservingEncoder(self.0.encoder())
    }

    fn decoder(&mut self) -> Self::Decoder {
        BoundedDecoder(self.0.decoder())
    }
}

/// Makes room for a whole message first. A buffer that grew field by field would copy the rows again.
pub struct ReservingEncoder<T>(ProstEncoder<T>);

impl<T: Message> Encoder for ReservingEncoder<T> {
    type Item = T;
    type Error = Status;

    fn encode(&mut self, message: T, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.reserve(message.encoded_len());
        self.0.encode(message, buffer)
    }
}

pub struct BoundedDecoder<U>(ProstDecoder<U>);

impl<U: Message + Default> Decoder for BoundedDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        check_field_count(message.chunk())?;
        self.0.decode(message)
    }

    fn buffer_settings(&self) -> BufferSettings {
        self.0.buffer_settings()
    }
}

pub(crate) fn check_field_count(mut rest: impl Buf) -> Result<(), Status> {
    // The count ends at a malformed field too, which the decoder then reports.
    let skip = || {
        let (tag, wire_type) = rest.has_remaining().then(|| decode_key(&mut rest))?.ok()?;
        skip_field(wire_type, tag, &mut rest, DecodeContext::default()).ok()
    };
    match std::iter::from_fn(skip).nth(MAX_FIELDS) {
        None => Ok(()),
        Some(()) => Err(Status::resource_exhausted(format!(
            "a message has over {MAX_FIELDS} fields; send fewer and longer lists"
        ))),
    }
}
