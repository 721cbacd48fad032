//! Fetches one file over HTTP, within bounds of time and size.

use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::http::Uri;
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
    /// Where the file belongs, for messages.
    pub path: &'a Path,
    pub limits: Limits,
}

impl Download<'_> {
    /// Writes the body to `out` and returns its sha256.
    pub fn run(&self, out: &mut impl Write, observer: &dyn Observer) -> Result<String, DataError> {
        let response = self.agent().get(self.url).call().map_err(|cause| self.failed(cause))?;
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

    fn agent(&self) -> Agent {
        // A proxy cannot reach a mirror on this machine.
        let is_local = |uri: Uri| matches!(uri.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let proxy = if self.url.parse().is_ok_and(is_local) { None } else { Proxy::try_from_env() };
        Agent::config_builder()
            .proxy(proxy)
            .timeout_resolve(Some(self.limits.connect))
            .timeout_connect(Some(self.limits.connect))
            .timeout_per_read(Some(self.limits.stall))
            .timeout_per_write(Some(self.limits.stall))
            .timeout_global(Some(self.limits.total))
            .build()
            .into()
    }
}
