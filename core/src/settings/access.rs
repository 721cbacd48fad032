//! Who may connect to a cluster: `cluster.allow_no_token` and `cluster.tls`.

use std::path::PathBuf;

use serde_yaml::Value;

use super::Resolver;
use super::check::{Check, any, as_path, parsed};
use crate::{Result, section};

/// It is either a name, or the section of the keys that begin so.
pub(super) const TLS_KEY: &str = "cluster.tls";
const TLS_FORMS: &str =
    "auto, none, or certificates such as {ca: ca.pem, cert: cert.pem, key: key.pem}";

section! {
    #[derive(Clone, Debug, Default, PartialEq)]
    pub struct AccessSettings in "cluster" {
        /// Whether a process that finds no token goes without, on any address.
        pub allow_no_token: bool = false => any("true or false"),
        pub tls: Tls = auto => parsed(TLS_FORMS, Tls::parse),
    }
}

section! {
    pub(super) struct TlsKeys in "cluster.tls" {
        ca: Option<PathBuf> => path(),
        client_certificates: bool = false => any("true or false"),
        cert: Option<PathBuf> => path(),
        key: Option<PathBuf> => path(),
        name: Option<String> = null => any("a host's name"),
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Tls {
    /// Beyond loopback, with a key that is derived from the token.
    #[default]
    Auto,
    None,
    Certificates(TlsSettings),
}

/// The files are PEM.
#[derive(Clone, Debug, PartialEq)]
pub struct TlsSettings {
    /// This process's certificate chain and its key. A worker needs them only as a client certificate.
    pub identity: Option<[PathBuf; 2]>,
    /// The authority that signed the others' certificates. `serve` may have none.
    pub ca: Option<PathBuf>,
    pub client_certificates: bool,
    /// What a listener's certificate must be for, if not the host that is dialled.
    pub name: Option<String>,
}

impl AccessSettings {
    pub(super) fn read(job: &mut Resolver) -> Result<Self> {
        let mut access: Self = job.read()?;
        if job.is_set("cluster.tls.ca") {
            job.omit(TLS_KEY);
            access.tls = Tls::Certificates(TlsSettings::read(job)?);
        } else {
            job.exclude_all(|key| key.starts_with("cluster.tls."), "without cluster.tls.ca")?;
        }
        Ok(access)
    }
}

impl Tls {
    fn parse(value: &Value) -> Option<Self> {
        match value.as_str()? {
            "auto" => Some(Self::Auto),
            "none" => Some(Self::None),
            _ => None,
        }
    }
}

impl TlsSettings {
    fn read(job: &mut Resolver) -> Result<Self> {
        const CERT: &str = "cluster.tls.cert";
        const KEY: &str = "cluster.tls.key";
        let TlsKeys { ca, client_certificates, cert, key, name } = job.read()?;
        let mut locate = |key, path: Option<PathBuf>| {
            let path = path.map(|path| job.locate(key, &path)).transpose();
            path.inspect(|path| job.record(key, path))
        };
        let ca = locate("cluster.tls.ca", ca)?;
        let identity = match (locate(CERT, cert)?, locate(KEY, key)?) {
            (Some(cert), Some(key)) => Some([cert, key]),
            (Some(_), None) => return Err(job.complain(CERT, &format!("but it needs {KEY}"))),
            (None, Some(_)) => return Err(job.complain(KEY, &format!("but it needs {CERT}"))),
            (None, None) if client_certificates => {
                let problem = format!("but it needs {CERT} and {KEY}");
                return Err(job.complain("cluster.tls.client_certificates", &problem));
            }
            (None, None) => None,
        };
        Ok(Self { identity, ca, client_certificates, name })
    }
}

fn path() -> impl Check<Option<PathBuf>> {
    parsed("a path", |path| if *path == Value::Null { Some(None) } else { as_path(path).map(Some) })
}
