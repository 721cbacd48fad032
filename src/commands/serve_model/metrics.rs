//! The figures of `/metrics`.

use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts,
    Registry, Result, TextEncoder, exponential_buckets,
};

pub struct Metrics {
    registry: Registry,
    pub requests: IntCounterVec,
    pub seconds: HistogramVec,
    pub batch_requests: Histogram,
    pub unanswered: IntGauge,
    pub loads: IntCounter,
    pub failed_loads: IntCounter,
    pub loaded_at: Gauge,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        fn add<T: Collector + Clone + 'static>(
            registry: &Registry,
            metric: Result<T>,
        ) -> Result<T> {
            metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
        }
        let registry = Registry::new_custom(Some("sparsemill".into()), None)?;
        let requests = Opts::new("http_requests_total", "Requests that have been answered.");
        let seconds =
            HistogramOpts::new("http_request_seconds", "The time from a request to its answer.");
        let batches =
            HistogramOpts::new("http_batch_requests", "Requests that were computed together.");
        Ok(Self {
            requests: add(&registry, IntCounterVec::new(requests, &["route", "status"]))?,
            seconds: add(
                &registry,
                HistogramVec::new(
                    seconds.buckets(exponential_buckets(0.00025, 2.0, 16)?),
                    &["route"],
                ),
            )?,
            batch_requests: add(
                &registry,
                Histogram::with_opts(batches.buckets(exponential_buckets(1.0, 2.0, 8)?)),
            )?,
            unanswered: add(
                &registry,
                IntGauge::new(
                    "http_unanswered_requests",
                    "Requests that are queued or being computed.",
                ),
            )?,
            loads: add(
                &registry,
                IntCounter::new(
                    "model_loads_total",
                    "Models that have been taken up, the first included.",
                ),
            )?,
            failed_loads: add(
                &registry,
                IntCounter::new("model_failed_loads_total", "Published models that were refused."),
            )?,
            loaded_at: add(
                &registry,
                Gauge::new(
                    "model_loaded_timestamp_seconds",
                    "When the current model was taken up.",
                ),
            )?,
            registry,
        })
    }

    pub fn page(&self) -> Result<String> {
        TextEncoder.encode_to_string(&self.registry.gather())
    }
}
