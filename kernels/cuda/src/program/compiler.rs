//! NVRTC, behind a cache on disk.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::{fs, io};

use cudarc::nvrtc::sys as nvrtc;
use sha2::{Digest, Sha256};
use sparsemill_core::files::AtomicWrite;
use sparsemill_core::{Failure, Result};

use crate::driver::{Library, Search, call, symbol};

/// Denormals are flushed, as on the CPU. Remark 177 is on constants that a model has no use for.
const OPTIONS: [&str; 3] = ["--std=c++17", "--ftz=true", "--diag-suppress=177"];
const DIGEST_BYTES: usize = 32;

pub struct Compiler {
    library: Library,
    folder: Option<PathBuf>,
}

impl Compiler {
    pub fn new(search: &Search, cache_folder: Option<&Path>) -> Result<Self> {
        let folder = cache_folder.map(|folder| folder.join("kernels"));
        Ok(Self { library: search.nvrtc()?, folder })
    }

    /// Machine code, since a driver refuses PTX from a later NVRTC.
    pub fn cubin(&self, source: &str, architecture: usize) -> Result<Vec<u8>> {
        let key = Sha256::digest(format!("{} {architecture} {OPTIONS:?} {source}", self.library));
        let name: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
        let file = self.folder.as_ref().map(|folder| folder.join(name + ".cubin"));
        if let Some(cubin) = file.as_deref().and_then(read_whole) {
            return Ok(cubin);
        }
        let (cubin, _) = self.compile(source, architecture, &[])?;
        // A cache that cannot be written costs only the next run's time.
        let _ = file.map(|file| write_whole(&file, &cubin));
        Ok(cubin)
    }

    /// The cubin and the compiler's remarks.
    pub fn compile(
        &self,
        source: &str,
        architecture: usize,
        extra_options: &[&str],
    ) -> Result<(Vec<u8>, String)> {
        let target = format!("--gpu-architecture=sm_{architecture}");
        let options = OPTIONS.iter().chain(extra_options).copied().chain([&*target]);
        let options: Vec<CString> =
            options.map(CString::new).collect::<Result<_, _>>().map_err(Failure::run)?;
        let program = Program::new(&CString::new(source).map_err(Failure::run)?)?;
        let (compiled, log) = (program.compile(&options), program.log()?);
        compiled.map_err(|cause| {
            Failure::input(format!(
                "NVRTC {} cannot compile for sm_{architecture} ({cause}: {}); install one that \
                 supports this GPU",
                self.library,
                log.trim()
            ))
        })?;
        Ok((program.cubin()?, log))
    }
}

/// A file ends with the digest of the rest, since the driver trusts what it is given.
fn read_whole(file: &Path) -> Option<Vec<u8>> {
    let mut cubin = fs::read(file).ok()?;
    let digest = cubin.split_off(cubin.len().checked_sub(DIGEST_BYTES)?);
    (Sha256::digest(&cubin)[..] == digest[..]).then_some(cubin)
}

fn write_whole(file: &Path, cubin: &[u8]) -> io::Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(file))?;
    AtomicWrite::to(file).private().write([cubin, &Sha256::digest(cubin)].concat())
}

/// Only a [`Compiler`] makes one, so NVRTC is loaded.
struct Program(nvrtc::nvrtcProgram);

impl Program {
    fn new(source: &CString) -> Result<Self> {
        let (mut handle, name) = (null_mut(), c"sparsemill.cu".as_ptr());
        // SAFETY: both strings end in NUL and are copied, and the call writes one handle.
        unsafe {
            call!(nvrtc::nvrtcCreateProgram(&mut handle, source.as_ptr(), name, 0, null(), null()))
        }
        .map(|()| Self(handle))
    }

    fn compile(&self, options: &[CString]) -> Result<()> {
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the handle is live, and the list has as many strings as it is said to.
        unsafe { call!(nvrtc::nvrtcCompileProgram(self.0, options.len() as i32, options.as_ptr())) }
    }

    fn log(&self) -> Result<String> {
        let mut len = 0;
        // SAFETY: the handle is live, and the call writes one size.
        unsafe { call!(nvrtc::nvrtcGetProgramLogSize(self.0, &mut len)) }?;
        let mut log = vec![0u8; len + 1];
        // SAFETY: there is room for the size just given.
        unsafe { call!(nvrtc::nvrtcGetProgramLog(self.0, log.as_mut_ptr().cast())) }?;
        Ok(String::from_utf8_lossy(&log).trim_end_matches('\0').into())
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the handle is live, and the call writes one size.
        unsafe { call!(nvrtc::nvrtcGetCUBINSize(self.0, &mut len)) }?;
        let mut cubin = vec![0u8; len];
        // SAFETY: there is room for the size just given.
        unsafe { call!(nvrtc::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast())) }.map(|()| cubin)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        let _ = unsafe { call!(nvrtc::nvrtcDestroyProgram(&mut self.0)) };
    }
}
