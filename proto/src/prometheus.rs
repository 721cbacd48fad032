//! `GET /metrics`, in Prometheus's text format.

use std::net::TcpListener;
use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Counter, Gauge, Opts, TEXT_FORMAT, TextEncoder};
use sparsemill_core::{Failure, Result};
use tokio::runtime::Runtime;
use tonic::service::Routes;

use crate::listener::{self, Service, ServiceKind};
use crate::{Access, transport};

/// A gauge; or a counter, if its name ends in `_total`.
pub struct Metric {
    options: Opts,
    value: f64,
}

impl Metric {
    pub fn new(name: &str, help: &str, value: f64) -> Self {
        Self { options: Opts::new(name, help).namespace("sparsemill"), value }
    }

    fn collect(self) -> prometheus::Result<Vec<MetricFamily>> {
        Ok(if self.options.name.ends_with("_total") {
            Counter::with_opts(self.options)
                .inspect(|counter| counter.inc_by(self.value))?
                .collect()
        } else {
            Gauge::with_opts(self.options).inspect(|gauge| gauge.set(self.value))?.collect()
        })
    }
}

fn page(metrics: Vec<Metric>) -> prometheus::Result<String> {
    let encode = |metric: Metric| TextEncoder.encode_to_string(&metric.collect()?);
    metrics.into_iter().map(encode).collect()
}

/// Serves what `measure` gives, until the result is dropped.
pub fn expose(
    listener: TcpListener,
    access: &Access,
    measure: impl Fn() -> Vec<Metric> + Send + Sync + 'static,
) -> Result<Runtime> {
    let address = listener.local_addr().map_err(Failure::run)?;
    let (runtime, measure) = (transport::runtime("metrics", 1)?, Arc::new(measure));
    let answer = move || {
        std::future::ready(match page(measure()) {
            Ok(text) => Ok(([(header::CONTENT_TYPE, TEXT_FORMAT)], text)),
            Err(cause) => Err((StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())),
        })
    };
    let routes = Routes::from(Router::new().route("/metrics", axum::routing::get(answer)));
    let service = Service { routes, open_paths: &[], kind: ServiceKind::Metrics };
    runtime.spawn(listener::serve(listener, service, access.for_metrics()?));
    tracing::info!("metrics for Prometheus are at {address}/metrics");
    Ok(runtime)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_keeps_its_suffix_in_its_help_and_type() {
        let metrics = vec![Metric::new("rows_total", "Rows.", 3.0), Metric::new("loss", "L.", 0.5)];
        let expected = "# HELP sparsemill_rows_total Rows.\n# TYPE sparsemill_rows_total counter\n\
                        sparsemill_rows_total 3\n\
                        # HELP sparsemill_loss L.\n# TYPE sparsemill_loss gauge\nsparsemill_loss 0.5\n";
        assert_eq!(page(metrics).unwrap(), expected);
    }
}
