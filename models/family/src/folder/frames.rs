//! The tables that the Python package puts in a run folder. Settings name them by whole paths, like any
//! data, but they move with their run.

use std::path::Path;

use serde_json::json;
use sparsemill_core::Result;
use sparsemill_core::settings::RawSettings;

pub const FRAMES_FOLDER: &str = "frames";
/// The settings that may name one.
pub const FRAME_KEYS: [&str; 5] =
    ["data.source", "data.test", "data.validation", "data.edges", "data.nodes"];

/// A frame is named after its setting.
pub fn is_name_of_frame(name: &str) -> bool {
    FRAME_KEYS.iter().any(|key| name.starts_with(key)) && name.ends_with(".arrow")
}

/// Points stored settings at the frames that `run` has now.
pub fn find_frames(stored: &mut RawSettings, run: &Path) -> Result<()> {
    for key in FRAME_KEYS {
        let named = stored
            .value(key)
            .and_then(|value| value.as_str()?.rsplit_once(&format!("/{FRAMES_FOLDER}/")));
        let own = named
            .filter(|(_, name)| is_name_of_frame(name))
            .map(|(_, name)| run.join(FRAMES_FOLDER).join(name));
        if let Some(own) = own.and_then(|path| path.canonicalize().ok()) {
            stored.read_saved(&json!({ key: own.to_string_lossy() }), &own)?;
        }
    }
    Ok(())
}
