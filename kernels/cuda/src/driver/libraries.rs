//! Finds and loads NVIDIA's libraries. cudarc opens them by bare name, which also finds one that is
//! in the process already, so a library off the loader's path is loaded here first.

use std::cmp::Reverse;
use std::ffi::{OsString, c_int};
use std::iter::once_with;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use cudarc::cublas::sys as cublas;
use cudarc::nvrtc::sys as nvrtc;
use sparsemill_core::{Failure, Result};

use super::folders::{self, entries};

/// The major versions of CUDA that the bindings open, newest first.
pub(super) const MAJORS: [u32; 2] = [13, 12];

/// Where libraries may be, beyond the loader's own path.
#[derive(Clone, Debug)]
pub struct Search {
    /// `None` for those that the environment gives.
    folders: Option<Vec<PathBuf>>,
    /// A driver runs nothing from a later major version.
    newest_major: u32,
    /// That of the card to be served, if there is one.
    pub(super) architecture: Option<usize>,
}

impl Search {
    pub fn from_env(driver_major: Option<u32>) -> Self {
        let newest_major = driver_major.unwrap_or(MAJORS[0]).min(MAJORS[0]);
        Self { folders: None, newest_major, architecture: None }
    }

    pub fn in_prefixes(
        prefixes: impl IntoIterator<Item = PathBuf>,
        driver_major: Option<u32>,
    ) -> Self {
        Self { folders: Some(folders::in_prefixes(prefixes)), ..Self::from_env(driver_major) }
    }

    fn folders(&self) -> &[PathBuf] {
        self.folders.as_deref().unwrap_or_else(|| &folders::FROM_ENV)
    }

    pub fn nvrtc(&self) -> Result<Library> {
        let fix = self.fix("nvidia-cuda-nvrtc", "cuda-nvrtc");
        let path = self.load_for_cudarc("NVRTC", ["nvrtc", "nvrtc-builtins"], &fix)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is loaded, and writes two ints.
        unsafe { call!(nvrtc::nvrtcVersion(&mut major, &mut minor)) }?;
        let library =
            self.check_version("NVRTC", Library { version: [major, minor], path }, &fix)?;
        match self.architecture {
            Some(card) if !nvrtc_architectures()?.contains(&(card as c_int)) => {
                let problem = format!("cannot compile for this GPU, which is sm_{card}");
                Err(unsuitable("NVRTC", &library, &problem, &fix))
            }
            _ => Ok(library),
        }
    }

    pub fn cublas(&self) -> Result<Library> {
        use cublas::libraryPropertyType::{MAJOR_VERSION, MINOR_VERSION};
        let fix = self.fix("nvidia-cublas", "libcublas");
        let path = self.load_for_cudarc("cuBLAS", ["cublas", "cublasLt"], &fix)?;
        let mut version = [0; 2];
        for (property, part) in [MAJOR_VERSION, MINOR_VERSION].into_iter().zip(&mut version) {
            // SAFETY: the library is loaded, and writes one int.
            unsafe { call!(cublas::cublasGetProperty(property, part)) }?;
        }
        self.check_version("cuBLAS", Library { version, path }, &fix)
    }

    pub fn open_nccl(&self) -> Result<&'static libloading::Library> {
        const FILE: &str = "libnccl.so.2";
        let in_folders = once_with(|| self.folders()).flatten().map(|folder| folder.join(FILE));
        let mut cause = "was not found".to_owned();
        for file in [FILE.into()].into_iter().chain(in_folders.filter(|file| file.exists())) {
            match open(file.clone().into()) {
                Ok(library) => return Ok(library),
                Err(error) if file.is_absolute() => cause = format!("cannot be loaded ({error})"),
                Err(_) => {}
            }
        }
        Err(Failure::input(format!("NCCL {cause}; {}", self.nccl_installer())))
    }

    pub fn nccl_installer(&self) -> String {
        format!("run `pip install --upgrade nvidia-nccl-cu{}`", self.newest_major)
    }

    pub fn nccl(&self) -> Result<Library> {
        let library = self.open_nccl()?;
        let mut code: c_int = 0;
        // SAFETY: this is the function's signature in every NCCL 2, and it writes one int.
        unsafe {
            let function =
                library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion");
            function.map_err(|_| super::missing_symbol("ncclGetVersion"))?(&mut code);
        }
        Ok(Library { version: [code / 10_000, code % 10_000 / 100], path: loaded_path("nccl") })
    }

    fn fix(&self, wheel: &str, conda_package: &str) -> String {
        let major = self.newest_major;
        let wheel = if major == 12 { format!("{wheel}-cu12") } else { format!("{wheel}==13.*") };
        format!(
            "run `pip install --upgrade '{wheel}'` or `conda install -c conda-forge {conda_package} \
             cuda-version={major}`, or set CUDA_HOME to a CUDA {major} toolkit"
        )
    }

    fn check_version(&self, name: &str, library: Library, fix: &str) -> Result<Library> {
        let problem = match library.version[0] as u32 {
            major if major > self.newest_major => "is newer than the driver or the GPU allows",
            major if major < MAJORS[1] => "is too old",
            _ => return Ok(library),
        };
        Err(unsuitable(name, &library, problem, fix))
    }

    /// A library opens its `companion` by bare name too. Each NVRTC knows only the cards of its time,
    /// so the newest is taken, as the companion's name tells.
    fn load_for_cudarc(
        &self,
        name: &str,
        [stem, companion]: [&str; 2],
        fix: &str,
    ) -> Result<PathBuf> {
        if opens_by_name(stem) {
            return Ok(loaded_path(stem));
        }
        let mut cause = "was not found".to_owned();
        let majors = MAJORS.into_iter().filter(|&major| major <= self.newest_major);
        let candidates = majors.flat_map(|major| {
            let (file, companion) =
                (format!("lib{stem}.so.{major}"), format!("lib{companion}.so.{major}"));
            let holders = self.folders().iter().filter(|folder| folder.join(&file).exists());
            let mut found = Vec::from_iter(
                holders.map(|folder| (folder, folder.join(&file), entries(folder, &companion))),
            );
            found.sort_by_key(|(.., companions)| {
                Reverse(companions.iter().filter_map(|at| minor_version(at)).max())
            });
            found
        });
        for (folder, file, companions) in candidates {
            let opened =
                companions.iter().chain([&file]).try_for_each(|at| open(at.into()).map(drop));
            match opened {
                Ok(()) if opens_by_name(stem) => return Ok(file),
                Ok(()) => cause = format!("in {} is not NVIDIA's own", folder.display()),
                Err(error) => cause = format!("cannot be loaded ({error})"),
            }
        }
        Err(Failure::input(format!("{name} {cause}; {fix}")))
    }
}

fn unsuitable(name: &str, library: &Library, problem: &str, fix: &str) -> Failure {
    Failure::input(format!(
        "{name} {library} {problem}; {fix}, and keep this one off the loader's path, which comes first"
    ))
}

/// 9 for `libnvrtc-builtins.so.12.9`.
fn minor_version(file: &Path) -> Option<u32> {
    file.file_name()?.to_str()?.split_once(".so.")?.1.split('.').nth(1)?.parse().ok()
}

/// For an NVRTC that has been loaded.
fn nvrtc_architectures() -> Result<Vec<c_int>> {
    let mut count = 0;
    // SAFETY: the library is loaded, and writes one int.
    unsafe { call!(nvrtc::nvrtcGetNumSupportedArchs(&mut count)) }?;
    let mut architectures = vec![0; count.max(0) as usize];
    // SAFETY: there is room for the count just given.
    unsafe { call!(nvrtc::nvrtcGetSupportedArchs(architectures.as_mut_ptr())) }?;
    Ok(architectures)
}

/// A library that has been loaded.
#[derive(Clone, Debug)]
pub struct Library {
    pub version: [i32; 2],
    pub path: PathBuf,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{} ({})", self.version[0], self.version[1], self.path.display())
    }
}

pub(super) fn opens_by_name(stem: &str) -> bool {
    cudarc::get_lib_name_candidates(stem).into_iter().any(|name| open(name.into()).is_ok())
}

/// Loads a library for the rest of the process.
fn open(file: OsString) -> Result<&'static libloading::Library, String> {
    // SAFETY: NVIDIA's libraries may be loaded at any time, on any thread.
    match unsafe { libloading::Library::new(file) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    }
}

pub(super) fn loaded_path(stem: &str) -> PathBuf {
    let (maps, name) = (fs::read_to_string("/proc/self/maps"), format!("/lib{stem}.so"));
    let line = maps.iter().flat_map(|maps| maps.lines()).find(|line| line.contains(&name));
    line.and_then(|line| Some(&line[line.find('/')?..])).unwrap_or(&name[1..]).into()
}
