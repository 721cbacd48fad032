//! The token and TLS: what a listener requires of callers, and what a caller sends.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Once};

use sparsemill_core::settings::AccessSettings;
use sparsemill_core::{Failure, Result};
use tonic::Status;

use crate::tls::{Encryption, is_loopback};
use crate::token::{Bearer, Token};

/// The default has no token and no TLS.
#[derive(Clone, Default)]
pub struct Access {
    token: Option<Token>,
    /// Accepted too, by the listener for Prometheus alone.
    metrics_token: Option<Token>,
    allow_no_token: bool,
    pub(crate) tls: Encryption,
    /// For the one warning that a scraper has sent the job's token in the clear.
    plaintext_warning: Option<Arc<Once>>,
}

/// The other end of an accepted connection.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub address: SocketAddr,
    pub is_encrypted: bool,
}

impl Access {
    pub fn new(token: Option<Token>, settings: &AccessSettings) -> Result<Self> {
        let tls = Encryption::new(&settings.tls, token.as_ref())?;
        Ok(Self { token, allow_no_token: settings.allow_no_token, tls, ..Self::default() })
    }

    /// Prometheus cannot derive a key, so it gets a token of its own that may cross in the clear.
    pub(crate) fn for_metrics(&self) -> Result<Self> {
        let metrics_token = self.token.as_ref().map(Token::for_metrics).transpose()?;
        let mut access = Self { metrics_token, ..self.clone() };
        if let Encryption::Derived(_) = self.tls {
            (access.tls, access.plaintext_warning) =
                (Encryption::None, Some(Arc::new(Once::new())));
        }
        Ok(access)
    }

    /// Fails if listening at `address` would let strangers in, or TLS lacks a certificate.
    pub fn check_listener(&self, address: &str) -> Result<()> {
        if !self.tls.can_listen() {
            return Err(Failure::input(
                "with TLS, the scheduler and the servers need cluster.tls.cert and cluster.tls.key",
            ));
        }
        if self.token.is_none() && !self.allow_no_token && is_beyond_loopback(address) == Some(true)
        {
            return Err(Failure::input(format!(
                "{address} is beyond loopback, and with no token anyone who can reach it would be let \
                 in; set SPARSEMILL_TOKEN to the same secret for every process, or on a network that \
                 you trust, set cluster.allow_no_token (for `serve`, --allow-no-token)"
            )));
        }
        Ok(())
    }

    /// Takes a request's `authorization`, and gives the reason if it is refused.
    pub(crate) fn admit(&self, shown: Option<&[u8]>, caller: Caller) -> Result<(), Status> {
        let Some(token) = &self.token else { return Ok(()) };
        let shown = shown.ok_or_else(|| {
            Status::unauthenticated("a token is needed, as `authorization: Bearer TOKEN`")
        })?;
        if !caller.is_encrypted && self.tls.is_required_with(caller.address) {
            return Err(Status::permission_denied(
                "calls from beyond loopback must be encrypted; give every process the same cluster.tls",
            ));
        }
        if self.metrics_token.as_ref().is_some_and(|token| token.is_in(shown)) {
            return Ok(());
        }
        if !token.is_in(shown) {
            return Err(Status::unauthenticated("the token is wrong"));
        }
        if let Some(plaintext_warning) =
            self.plaintext_warning.as_ref().filter(|_| !is_loopback(caller.address))
        {
            plaintext_warning.call_once(|| {
                tracing::warn!(
                    "{} sent the job's token in the clear; give Prometheus the metrics token instead, \
                     which is `printf metrics:%s TOKEN | sha256sum`",
                    caller.address.ip()
                );
            });
        }
        Ok(())
    }

    pub(crate) fn bearer(&self) -> Bearer {
        Bearer(self.token.clone())
    }
}

/// Whether any address of `host:port` is beyond loopback; `None` if it cannot be looked up.
pub fn is_beyond_loopback(address: &str) -> Option<bool> {
    Some(!address.to_socket_addrs().ok()?.all(is_loopback))
}
