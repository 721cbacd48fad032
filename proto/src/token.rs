//! The secret that a job's processes share, and the header that carries it.

use ring::digest::{SHA256, digest};
use sparsemill_core::{Failure, Result};
use subtle::ConstantTimeEq;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::{Request, Status};

const HEADER: &str = "authorization";
const SCHEME: &str = "Bearer ";
const MAX_TOKEN_BYTES: usize = 1024;

/// A header's value. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Token(AsciiMetadataValue);

impl Token {
    /// `origin` names where `text` is from.
    pub fn new(text: &str, origin: impl std::fmt::Display) -> Result<Self> {
        let is_valid = (1..=MAX_TOKEN_BYTES).contains(&text.len())
            && text.bytes().all(|b| b.is_ascii_graphic());
        let value =
            format!("{SCHEME}{text}").parse::<AsciiMetadataValue>().ok().filter(|_| is_valid);
        let mut value = value.ok_or_else(|| {
            Failure::input(format!(
                "{origin} must hold from 1 to {MAX_TOKEN_BYTES} ASCII characters with no space, such \
                 as those of `openssl rand -hex 32`"
            ))
        })?;
        value.set_sensitive(true);
        Ok(Self(value))
    }

    pub(crate) fn secret(&self) -> &[u8] {
        &self.0.as_bytes()[SCHEME.len()..]
    }

    pub(crate) fn is_in(&self, header: &[u8]) -> bool {
        header.ct_eq(self.0.as_bytes()).into()
    }

    /// A token that opens only the metrics, and does not give this one away.
    pub(crate) fn for_metrics(&self) -> Result<Self> {
        let hash = digest(&SHA256, &[b"metrics:", self.secret()].concat());
        let text = String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}")));
        Self::new(&text, "the metrics token")
    }
}

/// Adds the token to each call.
#[derive(Clone)]
pub struct Bearer(pub(crate) Option<Token>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(Token(value)) = &self.0 {
            request.metadata_mut().insert(HEADER, value.clone());
        }
        Ok(request)
    }
}
