//! Fetches one file over HTTP, within bounds of time and size.

use std::env;
use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use crate::archive::hex;
use crate::{DataError, Observer};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub connect: Duration,
    /// The longest that the server may be silent.
    pub stall: Duration,
    pub total: Duration,
    pub max_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connect: Duration::from_secs(15),
            stall: Duration::from_secs(30),
            total: Duration::from_secs(4 * 3600),
            // About four times the largest archive.
            max_bytes: 1 << 30,
        }
    }
}

pub(crate) struct Download<'a> {
    pub url: &'a str,
    /// The environment variable that names another site.
    pub mirror_variable: &'static str,
    /// Where the file belongs, for messages.
    pub path: &'a Path,
    pub limits: Limits,
}

impl Download<'_> {
    /// Writes the body to `out` and returns its sha256.
    pub fn run(&self, out: &mut impl Write, observer: &dyn Observer) -> Result<String, DataError> {
        let response = self.agent()?.get(self.url).call().map_err(|cause| self.refused(cause))?;
        let total_bytes = response.body().content_length();
        let mut body = response.into_body().into_reader();
        let (mut sum, mut done_bytes, mut buffer) = (Sha256::new(), 0, vec![0; 1 << 16]);
        loop {
            if done_bytes.max(total_bytes.unwrap_or(0)) > self.limits.max_bytes {
                return Err(self.failed(format!("it is over {} bytes", self.limits.max_bytes)));
            }
            observer.downloading(done_bytes, total_bytes);
            let count = body.read(&mut buffer).map_err(|cause| {
                self.failed(format!("it broke off after {done_bytes} bytes ({cause})"))
            })?;
            if count == 0 {
                return Ok(hex(&sum.finalize()));
            }
            sum.update(&buffer[..count]);
            out.write_all(&buffer[..count]).map_err(|cause| self.unwritable(cause))?;
            done_bytes += count as u64;
        }
    }

    pub fn unwritable(&self, cause: std::io::Error) -> DataError {
        let fix = "set SPARSEMILL_CACHE to a writable folder with room for it";
        DataError::Write { path: self.path.into(), cause, fix }
    }

    pub fn failed(&self, cause: impl ToString) -> DataError {
        let (url, path) = (self.url.into(), self.path.into());
        DataError::Download { url, path, cause: cause.to_string() }
    }

    /// Trying again does not mend a certificate, so that gets advice of its own.
    fn refused(&self, cause: ureq::Error) -> DataError {
        match &cause {
            ureq::Error::Rustls(_) => {}
            // That is how rustls reports a handshake that it has broken off.
            ureq::Error::Io(cause) if cause.kind() == ErrorKind::InvalidData => {}
            _ => return self.failed(cause),
        }
        self.failed(format!(
            "{cause}. If the site's certificate has lapsed, set {} to a mirror. \
             If its authority is unknown here, install ca-certificates, or name the authority's file \
             in SSL_CERT_FILE",
            self.mirror_variable
        ))
    }

    /// The one that curl would take. ureq's own choice ignores the scheme, and connects directly if
    /// the variable is mistyped.
    fn proxy(&self) -> Result<Option<Proxy>, DataError> {
        let url: Uri = self.url.parse().map_err(|cause| self.failed(cause))?;
        // A proxy cannot reach a mirror on this machine.
        if matches!(url.host(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            return Ok(None);
        }
        let for_scheme = format!("{}_proxy", url.scheme_str().unwrap_or_default());
        let Some((name, address)) = variable(&for_scheme).or_else(|| variable("all_proxy")) else {
            return Ok(None);
        };
        let exempt = variable("no_proxy").map(|(_, hosts)| hosts).unwrap_or_default();
        // The address is not shown, since it may hold a password.
        proxy_at(&address, &exempt).map(Some).map_err(|_| {
            self.failed(format!("{name} is not the address of an HTTP or SOCKS proxy"))
        })
    }

    fn agent(&self) -> Result<Agent, DataError> {
        // ureq's own choice is aws-lc, a second and much larger library beside the cluster's ring.
        #[allow(deprecated)]
        let ring = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(ring.into());
        let config = Agent::config_builder()
            .proxy(self.proxy()?)
            .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
            .timeout_resolve(Some(self.limits.connect))
            .timeout_connect(Some(self.limits.connect))
            .timeout_per_read(Some(self.limits.stall))
            .timeout_per_write(Some(self.limits.stall))
            .timeout_global(Some(self.limits.total))
            .build();
        Ok(config.into())
    }
}

/// The name as it is set, in small letters or else in capitals, and its value.
fn variable(name: &str) -> Option<(String, String)> {
    [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| {
        env::var(&name).ok().filter(|value| !value.is_empty()).map(|value| (name, value))
    })
}

/// Only ureq's builder takes the hosts that are `exempt`, and only its parser takes an address.
fn proxy_at(address: &str, exempt: &str) -> Result<Proxy, ureq::Error> {
    let parsed = Proxy::new(address)?;
    let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if let Some(username) = parsed.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = parsed.password() {
        proxy = proxy.password(password);
    }
    // To curl a name covers its subdomains too, with or without a dot before it.
    let hosts = exempt.split(',').map(|host| host.trim().trim_start_matches('.'));
    let hosts = hosts.filter(|host| !host.is_empty());
    hosts.fold(proxy, |proxy, host| proxy.no_proxy(host).no_proxy(&format!(".{host}"))).build()
}
