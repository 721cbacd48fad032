//! Blocks the training thread on a call to another process.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, Shared};
use sparsemill_core::{Failure, Result};
use sparsemill_proto::transport;
use tokio::runtime::Runtime;
use tokio::time::sleep;

const REMARK_INTERVAL: Duration = Duration::from_secs(10);

pub struct Waiter {
    pub runtime: Runtime,
    job_failed: Shared<BoxFuture<'static, Failure>>,
}

impl Waiter {
    pub fn new(job_failed: BoxFuture<'static, Failure>) -> Result<Self> {
        Ok(Self { runtime: transport::runtime("network", 1)?, job_failed: job_failed.shared() })
    }

    /// A peer that is only slow is waited for. The scheduler judges whether it is alive, and the
    /// wait ends with the job.
    pub fn wait<T>(&self, peer: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(async {
            let mut call = pin!(call);
            loop {
                tokio::select! {
                    biased;
                    result = &mut call => return result,
                    failure = self.job_failed.clone() => return Err(failure),
                    () = sleep(REMARK_INTERVAL) => {
                        tracing::info!("waiting for {peer}, or for another that it waits for");
                    }
                }
            }
        })
    }
}
