//! TLS with the certificates that `cluster.tls` names.

use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;

use sparsemill_core::settings::TlsSettings;
use sparsemill_core::{Failure, Result};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::ALPN_HTTP2;

const MAX_FILE_BYTES: u64 = 16 << 20;

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

pub struct Certificates {
    /// `None` for a process that has no certificate of its own.
    pub acceptor: Option<TlsAcceptor>,
    connector: TlsConnector,
    name: Option<String>,
}

impl Certificates {
    pub fn read(settings: &TlsSettings) -> Result<Self> {
        let mut authorities = RootCertStore::empty();
        if let Some(ca) = &settings.ca {
            authorities.add_parsable_certificates(read_pem(ca, "CERTIFICATE")?);
        }
        let Some([cert, key]) = &settings.identity else {
            return Self::new(settings, authorities.into(), None).map_err(Failure::input);
        };
        let identity = (read_pem(cert, "CERTIFICATE")?, read_pem(key, "PRIVATE KEY")?.remove(0));
        Self::new(settings, authorities.into(), Some(identity)).map_err(|cause| {
            let (cert, key) = (cert.display(), key.display());
            Failure::input(format!("cannot use the certificate {cert} with the key {key}: {cause}"))
        })
    }

    fn new(
        settings: &TlsSettings,
        authorities: Arc<RootCertStore>,
        identity: Option<Identity>,
    ) -> Result<Self, Box<dyn Error>> {
        let provider = super::provider();
        let client = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(Arc::clone(&authorities));
        let mut client = match identity.as_ref().filter(|_| settings.client_certificates) {
            Some((chain, key)) => client.with_client_auth_cert(chain.clone(), key.clone_key())?,
            None => client.with_no_client_auth(),
        };
        client.alpn_protocols.push(ALPN_HTTP2.into());
        let mut acceptor = None;
        if let Some((chain, key)) = identity {
            let callers = match settings.client_certificates {
                true => WebPkiClientVerifier::builder_with_provider(authorities, provider.clone())
                    .build()?,
                false => WebPkiClientVerifier::no_client_auth(),
            };
            let mut server = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(callers)
                .with_single_cert(chain, key)?;
            server.alpn_protocols.push(ALPN_HTTP2.into());
            acceptor = Some(Arc::new(server).into());
        }
        Ok(Self { acceptor, connector: Arc::new(client).into(), name: settings.name.clone() })
    }

    pub async fn connect(&self, stream: TcpStream, host: &str) -> io::Result<TlsStream<TcpStream>> {
        let name = self.name.as_deref().unwrap_or(host.trim_matches(['[', ']']));
        let name = ServerName::try_from(name.to_owned())
            .map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?;
        self.connector.connect(name, stream).await
    }
}

/// The file's sections of one kind, of which there is at least one.
fn read_pem<T: PemObject>(path: &Path, section: &str) -> Result<Vec<T>> {
    if path.metadata().is_ok_and(|found| !found.is_file() || found.len() > MAX_FILE_BYTES) {
        return Err(Failure::reading(path, "it is not a PEM file"));
    }
    let text = std::fs::read(path).map_err(|cause| Failure::reading(path, cause))?;
    match T::pem_slice_iter(&text).collect::<Result<Vec<T>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(Failure::reading(path, format!("it has no {section} in PEM form"))),
    }
}
