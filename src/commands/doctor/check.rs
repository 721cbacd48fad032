//! What one of `doctor --gpu`'s checks is, and what they all use.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use sparsemill_core::Result;
use sparsemill_cuda::check::{self, Differences};
use sparsemill_cuda::{Driver, Gpu};
use sparsemill_family::GpuCheck;

use super::subprocess::send_finding;
use super::survey::CUBLAS;

type Body = dyn Fn(&Path) -> Result<()>;

pub struct Check {
    pub name: &'static str,
    /// A part of the survey, without which the check is skipped.
    pub needs: Option<&'static str>,
    /// It runs in a process of its own, under a deadline, and gets a scratch folder that all checks
    /// share. It may [`send_finding`] what it finds.
    pub run: Box<Body>,
}

impl Check {
    pub fn new(name: &'static str, run: impl Fn(&Path) -> Result<()> + 'static) -> Self {
        Self { name, needs: None, run: Box::new(run) }
    }

    pub fn needing(self, part: &'static str) -> Self {
        Self { needs: Some(part), ..self }
    }
}

impl From<GpuCheck> for Check {
    fn from(GpuCheck { name, needs_cublas, run }: GpuCheck) -> Self {
        let check = Self::new(name, move |folder| run(&open_gpu(0, folder)?, &send_finding));
        Self { needs: needs_cublas.then_some(CUBLAS), ..check }
    }
}

/// The kernels that are the same for every model.
pub fn of_shared_kernels() -> [GpuCheck; 3] {
    [
        GpuCheck::new("kernels/cache", |gpu, _| check::cache(gpu)),
        GpuCheck::new("kernels/shared-gradients", |gpu, _| {
            check::OPTIMIZERS
                .into_iter()
                .try_for_each(|optimizer| check::shared_gradients(gpu, optimizer))
        }),
        GpuCheck::new("kernels/ranking", |gpu, _| check::ranking(gpu)),
    ]
}

/// Shorter than a check's usual deadline, so that a kernel that hangs is reported as that.
const GPU_PATIENCE: Duration = Duration::from_secs(60);

/// The checks have a cache of their own, so that kernels are really compiled, and nothing is left
/// on the machine.
pub fn cache_folder(folder: &Path) -> PathBuf {
    folder.join("cache")
}

pub fn open_gpu(ordinal: u32, folder: &Path) -> Result<Rc<Gpu>> {
    Gpu::open(&Driver::start()?, ordinal, Some(&cache_folder(folder)), GPU_PATIENCE)
}

pub fn send_differences(subject: &str, differences: &Differences) -> Result<()> {
    let line = check::describe_differences(subject, differences);
    line.map_or(Ok(()), |line| {
        send_finding(line, serde_json::json!({ "differences": differences }))
    })
}
