//! Event files for TensorBoard: records with checksums, each holding one of its `Event` messages.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use prost::Message;
use serde_json::Value;
use sparsemill_core::{Failure, Result};

pub const FOLDER: &str = "tensorboard";
pub const ENDING: &str = ".sparsemill";
/// TensorBoard forgets what earlier files have from the step of such an event on.
const SESSION_START: i32 = 1;

/// The fields that are used of TensorFlow's `event.proto` and `summary.proto`.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub struct EventFile {
    path: PathBuf,
    file: File,
}

impl EventFile {
    /// Each start of the job has a file of its own.
    pub fn create(run: &Path, next_epoch: u32) -> Result<Self> {
        let path = run.join(FOLDER).join(format!("events.out.tfevents.{:.6}{ENDING}", now()));
        let file = fs::create_dir_all(run.join(FOLDER)).and_then(|()| File::create(&path));
        let mut events = Self { file: file.map_err(|cause| Failure::writing(&path, cause))?, path };
        events.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        let session_log = Some(SessionLog { status: SESSION_START });
        events
            .write(Event { step: next_epoch.into(), session_log, ..Event::default() })
            .map(|()| events)
    }

    /// Each number of a line of `metrics.jsonl` becomes a scalar of the same name.
    pub fn append(&mut self, line: &Value) -> Result<()> {
        let fields = line.as_object().into_iter().flatten().filter(|(name, _)| *name != "epoch");
        let scalar = |(name, value): (&String, &Value)| {
            Some(Scalar { tag: name.clone(), simple_value: Some(value.as_f64()? as f32) })
        };
        let summary = Some(Summary { values: fields.filter_map(scalar).collect() });
        self.write(Event { step: line["epoch"].as_i64().unwrap_or(0), summary, ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let masked = |bytes: &[u8]| {
            crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
        };
        let body = Event { wall_time: now(), ..event }.encode_to_vec();
        let length = (body.len() as u64).to_le_bytes();
        let record = [&length[..], &masked(&length), &body, &masked(&body)].concat();
        self.file.write_all(&record).map_err(|cause| Failure::writing(&self.path, cause))
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
