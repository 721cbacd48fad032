//! Addresses as settings and flags give them.

use std::fmt;
use std::net::SocketAddr;

/// Accepts `host:port`, with an IPv6 host in brackets.
pub fn check_address(text: &str) -> Result<String, &'static str> {
    let is_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
    let named = text.rsplit_once(':').is_some_and(|(host, port)| {
        !host.is_empty() && host.chars().all(is_name) && port.parse::<u16>().is_ok()
    });
    let is_valid = named || text.parse::<SocketAddr>().is_ok();
    is_valid.then(|| text.to_owned()).ok_or("write a host and a port, such as 127.0.0.1:7070")
}

/// Puts an IPv6 host in brackets.
pub fn join_address(host: &str, port: impl fmt::Display) -> String {
    let is_bare = host.contains(':') && !host.starts_with('[');
    if is_bare { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Whether the host is `0.0.0.0` or `[::]`, which can be listened on but not connected to.
pub fn is_unspecified(address: &str) -> bool {
    address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_unspecified())
}
