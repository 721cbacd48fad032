//! Finds and loads NVIDIA's libraries. cudarc opens them by bare name, which also finds one that is
//! in the process already, so a library off the loader's path is loaded here first.

use std::ffi::{OsString, c_int};
use std::iter::repeat;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use cudarc::cublas::sys as cublas;
use cudarc::nvrtc::sys as nvrtc;
use sparsemill_core::Failure;

/// The major versions of CUDA that the bindings open, newest first.
pub(super) const MAJORS: [u32; 2] = [13, 12];

/// Where libraries may be, beyond the loader's own path.
#[derive(Clone, Debug)]
pub struct Search {
    folders: Vec<PathBuf>,
    /// A driver runs nothing from a later major version.
    newest_major: u32,
}

impl Search {
    /// In the toolkit, in conda, and among the wheels of each Python on the `PATH`.
    pub fn from_env(driver_major: Option<u32>) -> Self {
        let paths = |name| Vec::from_iter(env::var_os(name).iter().flat_map(env::split_paths));
        let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].map(paths).concat();
        let of_programs = paths("PATH").into_iter().filter_map(|bin| Some(bin.parent()?.into()));
        let user = env::home_dir().map(|home| home.join(".local"));
        let toolkits = ["/usr/local", "/opt"].map(|folder| entries(folder.as_ref(), "cuda"));
        let prefixes = named.into_iter().chain(of_programs).chain(user).chain(toolkits.concat());
        let mut search = Self::in_prefixes(prefixes, driver_major);
        search.folders.extend(paths("PYTHONPATH").iter().flat_map(|site| wheel_folders(site)));
        search
    }

    pub fn in_prefixes(
        prefixes: impl IntoIterator<Item = PathBuf>,
        driver_major: Option<u32>,
    ) -> Self {
        let mut folders = Vec::new();
        for prefix in prefixes.into_iter().filter(|prefix| prefix.is_absolute()) {
            folders.extend(["lib64", "lib"].map(|folder| prefix.join(folder)));
            folders.extend(entries(&prefix.join("targets"), "").iter().map(|at| at.join("lib")));
            let pythons = ["lib", "lib64"].map(|lib| entries(&prefix.join(lib), "python3"));
            for python in pythons.concat() {
                let sites = ["site-packages", "dist-packages"].map(|site| python.join(site));
                folders.extend(sites.iter().flat_map(|site| wheel_folders(site)));
            }
        }
        Self { folders, newest_major: driver_major.unwrap_or(MAJORS[0]).min(MAJORS[0]) }
    }

    pub fn nvrtc(&self) -> Result<Library, Failure> {
        let fix = self.fix("nvidia-cuda-nvrtc", "cuda-nvrtc");
        let path = self.load_for_cudarc("NVRTC", ["nvrtc", "nvrtc-builtins"], &fix)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is loaded, and writes two ints.
        unsafe { call!(nvrtc::nvrtcVersion(&mut major, &mut minor)) }?;
        self.check_version("NVRTC", Library { version: [major, minor], path }, &fix)
    }

    pub fn cublas(&self) -> Result<Library, Failure> {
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

    pub(crate) fn open_nccl(&self) -> Result<&'static libloading::Library, Failure> {
        const FILE: &str = "libnccl.so.2";
        let in_folders = self.folders.iter().map(|folder| folder.join(FILE).into());
        let library = [FILE.into()].into_iter().chain(in_folders).find_map(|file| open(file).ok());
        library.ok_or_else(|| {
            let wheel = format!("nvidia-nccl-cu{}", self.newest_major);
            Failure::input(format!("NCCL was not found; run `pip install {wheel}`"))
        })
    }

    pub fn nccl(&self) -> Result<Library, Failure> {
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
            "run `pip install '{wheel}'` or `conda install -c conda-forge {conda_package} \
             cuda-version={major}`, or set CUDA_HOME to a CUDA {major} toolkit"
        )
    }

    fn check_version(&self, name: &str, library: Library, fix: &str) -> Result<Library, Failure> {
        let problem = match library.version[0] as u32 {
            major if major > self.newest_major => "is newer than the driver or the GPU allows",
            major if major < MAJORS[1] => "is too old",
            _ => return Ok(library),
        };
        Err(Failure::input(format!(
            "{name} {library} {problem}; take it off the loader's path, which comes first, and {fix}"
        )))
    }

    /// A library opens its `companion` by bare name too.
    fn load_for_cudarc(
        &self,
        name: &str,
        [stem, companion]: [&str; 2],
        fix: &str,
    ) -> Result<PathBuf, Failure> {
        if opens_by_name(stem) {
            return Ok(loaded_path(stem));
        }
        let mut cause = "was not found".to_owned();
        let majors = MAJORS.into_iter().filter(|&major| major <= self.newest_major);
        for (folder, major) in majors.flat_map(|major| self.folders.iter().zip(repeat(major))) {
            let file = folder.join(format!("lib{stem}.so.{major}"));
            if !file.exists() {
                continue;
            }
            let companions = entries(folder, &format!("lib{companion}.so.{major}"));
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

/// Each package's folder for CUDA 12, and their common one for CUDA 13.
fn wheel_folders(site: &Path) -> Vec<PathBuf> {
    entries(&site.join("nvidia"), "").iter().map(|package| package.join("lib")).collect()
}

/// Those whose names begin with `start`, in descending order so that later versions come first.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start));
    let mut paths: Vec<PathBuf> = matching.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}
