//! The model folder: plain files that other tools read, and may edit. `model.json` and
//! `model.safetensors` are every family's, and each adds its own.

mod description;
mod files;
mod frames;
mod read;
mod replace;
mod tensor_file;

pub use self::description::describe;
pub use self::files::ModelFiles;
pub use self::frames::{FRAME_KEYS, FRAMES_FOLDER, find_frames, is_name_of_frame};
pub use self::read::{Ids, SavedModel};
pub use self::replace::{discard_partial, write_whole};
pub use self::tensor_file::{Place, TensorFile};

/// The model folder's name within a run folder.
pub const FOLDER: &str = "model";
/// Its name while it is being written.
pub const PARTIAL_FOLDER: &str = "model.partial";
/// The run's settings, beside the model folder.
pub const CONFIG_FILE: &str = "config.yaml";

pub const FORMAT_VERSION: u64 = 1;
pub const DESCRIPTION_FILE: &str = "model.json";
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The sections of the settings that evaluating the model takes up again.
pub const SAVED_SECTIONS: [&str; 3] = ["model", "data", "eval"];
