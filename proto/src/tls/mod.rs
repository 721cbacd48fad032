//! Which connections are encrypted, and with what keys.

mod certificates;
mod derived;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use sparsemill_core::Result;
use sparsemill_core::settings::Tls;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::{self, CryptoProvider};

use self::certificates::Certificates;
use self::derived::Derived;
use crate::Token;

/// The first byte of a TLS handshake, and of no HTTP request.
const HANDSHAKE_RECORD: u8 = 0x16;
const ALPN_HTTP2: &[u8] = b"h2";

/// A connection, with or without TLS.
pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

#[derive(Clone, Default)]
pub enum Encryption {
    #[default]
    None,
    /// Beyond loopback, with a key from the token.
    Derived(Arc<Derived>),
    /// Everywhere.
    Certificates(Arc<Certificates>),
}

impl Encryption {
    pub fn new(tls: &Tls, token: Option<&Token>) -> Result<Self> {
        Ok(match (tls, token) {
            (Tls::Certificates(files), _) => Self::Certificates(Certificates::read(files)?.into()),
            (Tls::Auto, Some(token)) => Self::Derived(Derived::new(token.clone()).into()),
            (Tls::Auto, None) | (Tls::None, _) => Self::None,
        })
    }

    pub fn can_listen(&self) -> bool {
        !matches!(self, Self::Certificates(files) if files.acceptor.is_none())
    }

    /// Whether the token and the rows may pass only under TLS between this process and `peer`.
    pub fn is_required_with(&self, peer: SocketAddr) -> bool {
        match self {
            Self::None => false,
            Self::Derived(_) => !is_loopback(peer),
            Self::Certificates(_) => true,
        }
    }

    /// `None` for a connection that stays plain. With a derived key the caller chooses, since one
    /// port serves other hosts, loopback, and health probes that cannot have the key.
    pub fn acceptor(&self, first_byte: u8) -> io::Result<Option<TlsAcceptor>> {
        match self {
            Self::Derived(key) if first_byte == HANDSHAKE_RECORD => key.acceptor().map(Some),
            Self::None | Self::Derived(_) => Ok(None),
            Self::Certificates(files) => Ok(files.acceptor.clone()),
        }
    }

    /// Encrypts a connection that was dialled to `host`, where that is required.
    pub async fn secure(&self, stream: TcpStream, host: &str) -> io::Result<Box<dyn Socket>> {
        let peer = stream.peer_addr()?;
        Ok(match self {
            Self::Certificates(files) => Box::new(files.connect(stream, host).await?),
            Self::Derived(key) if self.is_required_with(peer) => {
                Box::new(key.connect(stream, peer.ip()).await?)
            }
            _ => Box::new(stream),
        })
    }
}

// rustls deprecates ring for its lack of a post-quantum key exchange. The downloads use it too, and
// the alternative is a large C library to build.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

pub fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
