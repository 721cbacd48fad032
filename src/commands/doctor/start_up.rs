//! A job's own check of its GPU, in a form that a child process can run.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sparsemill_core::settings::{Device, Settings};
use sparsemill_core::{Failure, Result};
use sparsemill_cuda::{Gpu, GpuRequest, Selection, select};
use sparsemill_datasets::DatasetLoader;

use super::Task;
use super::subprocess::{self, ChildOutput};
use crate::families;

/// Opens and checks the GPU that the settings ask for, in this process.
pub fn select_here(settings: &Settings, request: &GpuRequest) -> Result<Selection> {
    let check = |gpu: &Rc<Gpu>| families::of(settings).check_gpu(settings, request, gpu);
    select(settings.train.device, request, DatasetLoader::from_env().folder(), check)
}

#[derive(Serialize, Deserialize)]
pub struct StartUp {
    /// As YAML.
    settings: String,
    request: GpuRequest,
}

impl StartUp {
    pub fn of(settings: &Settings, request: &GpuRequest) -> Result<Self> {
        Ok(Self { settings: settings.to_yaml()?, request: request.clone() })
    }

    /// Fails if there is a GPU and it cannot be used.
    pub fn check_in_child(self, deadline: Duration) -> Result<()> {
        let mut last_output = String::new();
        let ended = subprocess::run(
            &Task::StartUp(self),
            deadline,
            || false,
            |line| {
                if let ChildOutput::Output(line) = line {
                    last_output = format!(" after printing {line:?}");
                }
            },
        );
        ended.map_err(|cause| {
            Selection::with_advice(Failure::run(format!("its start-up check {cause}{last_output}")))
        })?
    }

    pub(super) fn check(self) -> Result<()> {
        let mut raw = families::blank_settings();
        raw.read_text(&self.settings, Path::new("the job"))?;
        let mut settings = raw.resolve()?;
        // A pipeline's stage may have a device other than the job's.
        settings.train.device = Device::Auto;
        match select_here(&settings, &self.request)? {
            Selection::PassedOver(cause) => Err(cause),
            _ => Ok(()),
        }
    }
}
