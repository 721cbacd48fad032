//! The client's credentials and deadlines.

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::{ClientConfigKey, RetryConfig};
use sparsemill_core::{Failure, Result};

/// For one request, unless `AWS_TIMEOUT` says otherwise. No request moves more than a piece.
const REQUEST_TIMEOUT: &str = "30s";
/// No retry begins later than this after the first try.
const RETRY_TIMEOUT: Duration = Duration::from_secs(15);
const SECRETS: [&str; 3] = ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID"];

pub fn connect(url: &str, bucket: &str) -> Result<AmazonS3> {
    // It fails only if this has been done before. `proto/src/tls/` says why the provider is ring.
    #[allow(deprecated)]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    let value = |key| builder.get_config_value(&key).filter(|value| !value.is_empty());
    // With neither pair, the library would ask a metadata address.
    let pairs =
        [[Key::AccessKeyId, Key::SecretAccessKey], [Key::WebIdentityTokenFile, Key::RoleArn]];
    if !pairs.into_iter().any(|pair| pair.into_iter().all(|key| value(key).is_some())) {
        return Err(Failure::input(format!(
            "there are no credentials for {url}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
             AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN. No metadata address is asked for any"
        )));
    }
    // The library panics on a credential that cannot go into a header, and on an endpoint that is no URL.
    let is_bad = |name: &&str| std::env::var(name).is_ok_and(|it| it.contains(char::is_control));
    if let Some(name) = SECRETS.into_iter().find(is_bad) {
        return Err(Failure::input(format!(
            "{name} holds a line end or a control character; remove it"
        )));
    }
    if let Some(endpoint) = value(Key::S3Endpoint).or(value(Key::Endpoint)) {
        let is_plain = |it: &reqwest::Url| {
            ["http", "https"].contains(&it.scheme())
                && it.username().is_empty()
                && it.password().is_none()
        };
        let parsed = reqwest::Url::parse(&endpoint).ok().filter(is_plain).ok_or_else(|| {
            Failure::input(
                "AWS_ENDPOINT_URL must be such as https://host:9000, with no credentials",
            )
        })?;
        builder =
            builder.with_allow_http(parsed.scheme() == "http").with_config(Key::S3Endpoint, parsed);
    }
    if std::env::var_os("AWS_TIMEOUT").is_none() {
        builder = builder.with_config(Key::Client(ClientConfigKey::Timeout), REQUEST_TIMEOUT);
    }
    let built = builder
        .with_retry(RetryConfig { retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() })
        .build();
    built.map_err(|cause| Failure::input(without_credentials(format!("cannot use {url}: {cause}"))))
}

/// A store's error may repeat what it was sent.
pub fn without_credentials(message: String) -> String {
    SECRETS.into_iter().fold(message, |message, name| match std::env::var(name) {
        Ok(secret) if !secret.is_empty() => message.replace(&secret, &format!("${name}")),
        _ => message,
    })
}
