//! The compiled part of the Python package. `python/sparsemill/_native.pyi` has its signatures.

mod model;
mod table;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use sparsemill_core::{Failure, FailureKind};

pyo3::import_exception!(sparsemill._errors, InputError);
pyo3::import_exception!(sparsemill._errors, RunError);

fn exception(Failure { kind, message }: Failure) -> PyErr {
    if kind == FailureKind::Input {
        InputError::new_err(message)
    } else {
        RunError::new_err(message)
    }
}

/// Runs the command line, and ends the process.
#[pyfunction]
fn main(subcommand: Option<&str>, words: Vec<OsString>, launcher: Vec<OsString>, is_driven: bool) {
    sparsemill::main_in_python(subcommand, words, launcher, is_driven)
}

#[pyfunction]
fn create_run_folder() -> PyResult<PathBuf> {
    sparsemill::create_run_folder().map_err(exception)
}

/// Refuses a folder that is neither absent, empty, nor a run's.
#[pyfunction]
fn check_run_folder(path: PathBuf) -> PyResult<()> {
    sparsemill::check_run_folder(&path, true).map_err(exception)
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("FRAMES_FOLDER", sparsemill_family::folder::FRAMES_FOLDER)?;
    module.add("FRAME_KEYS", sparsemill_family::folder::FRAME_KEYS)?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(create_run_folder, module)?)?;
    module.add_function(wrap_pyfunction!(check_run_folder, module)?)?;
    module.add_class::<model::Model>()?;
    module.add_class::<table::Servers>()?;
    module.add_class::<table::Table>()?;
    module.add_class::<table::Pooled>()
}
