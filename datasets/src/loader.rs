//! Turns a data source into a dataset, by way of the cache folder.

use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use sparsemill_core::settings::{DataSettings, OGB_PRODUCTS, Source};

use crate::archive::{Archive, CREDIT};
use crate::cache::{self, Bounds, Request};
use crate::download::{Download, Limits};
use crate::lock::FileLock;
use crate::read::{self, HeldOutFiles, Input};
use crate::{DataError, Dataset, Observer, demo};

const GROUPLENS_URL: &str = "https://files.grouplens.org/datasets/movielens";
const OGB_URL: &str = "https://snap.stanford.edu/ogb/data/nodeproppred";
pub(crate) const MOVIELENS_VARIABLE: &str = "SPARSEMILL_MOVIELENS_URL";
pub(crate) const OGB_VARIABLE: &str = "SPARSEMILL_OGB_URL";
const PARSED_FOLDER: &str = "parsed";

#[derive(Clone, Debug)]
pub struct DatasetLoader {
    pub(crate) folder: Option<PathBuf>,
    pub(crate) base_url: String,
    pub(crate) ogb_url: String,
    pub(crate) limits: Limits,
}

impl DatasetLoader {
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var_os(name), env::home_dir())
    }

    /// Keeps downloads and parsed data in `folder`, whatever the environment says.
    pub fn in_folder(folder: PathBuf) -> Self {
        Self { folder: Some(folder), ..Self::from_env() }
    }

    /// `None` for a user with no home folder.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    pub(crate) fn from_variables(
        lookup: impl Fn(&str) -> Option<OsString>,
        home: Option<PathBuf>,
    ) -> Self {
        let variable = |name| lookup(name).filter(|value| !value.is_empty());
        let folder = (variable("SPARSEMILL_CACHE").map(PathBuf::from))
            .or_else(|| Some(Path::new(&variable("XDG_CACHE_HOME")?).join("sparsemill")))
            .or_else(|| Some(home?.join(".cache/sparsemill")));
        let [base_url, ogb_url] = [(MOVIELENS_VARIABLE, GROUPLENS_URL), (OGB_VARIABLE, OGB_URL)]
            .map(|(name, usual)| {
                let url = variable(name).unwrap_or(usual.into());
                url.to_string_lossy().trim_end_matches('/').into()
            });
        Self { folder, base_url, ogb_url, limits: Limits::default() }
    }

    pub fn open(
        &self,
        settings: &DataSettings,
        observer: &dyn Observer,
    ) -> Result<Dataset, DataError> {
        let opened = match &settings.source {
            Source::Demo => demo::generate(settings),
            Source::Archive(name) => self.open_archive(Archive::named(name)?, settings, observer),
            Source::Path(path) => self.open_path(path, None, settings, observer),
        };
        // Also after a failure, which may be that the source is gone.
        self.prune();
        opened
    }

    pub(crate) fn parsed_folder(&self) -> Option<PathBuf> {
        self.folder.as_ref().map(|all| all.join(PARSED_FOLDER))
    }

    pub(crate) fn prune(&self) {
        self.parsed_folder().iter().for_each(|folder| cache::prune(folder, Bounds::DEFAULT));
    }

    /// Downloads an archive unless it is there already, checks it, and returns the zip's path.
    pub fn fetch(&self, name: &str, observer: &dyn Observer) -> Result<PathBuf, DataError> {
        match name {
            OGB_PRODUCTS => self.fetch_products(observer),
            _ => self.fetch_archive(Archive::named(name)?, observer),
        }
    }

    pub(crate) fn fetch_archive(
        &self,
        archive: Archive,
        observer: &dyn Observer,
    ) -> Result<PathBuf, DataError> {
        let path = self.download_if_missing(archive, observer)?;
        // Refuses anything but a regular file before it is read.
        Input::locate(&path)?;
        archive.verify(&path)?;
        observer.note(&archive.terms());
        Ok(path)
    }

    pub(crate) fn open_archive(
        &self,
        archive: Archive,
        settings: &DataSettings,
        observer: &dyn Observer,
    ) -> Result<Dataset, DataError> {
        let path = self.download_if_missing(archive, observer)?;
        let mut dataset = self.open_path(&path, Some(archive), settings, observer)?;
        dataset.summary.credit = Some(CREDIT.into());
        Ok(dataset)
    }

    fn open_path(
        &self,
        path: &Path,
        archive: Option<Archive>,
        settings: &DataSettings,
        observer: &dyn Observer,
    ) -> Result<Dataset, DataError> {
        let (input, held_out) = (Input::locate(path)?, HeldOutFiles::locate(settings)?);
        let files = [input.files(), held_out.files()].concat();
        let parse = || {
            // Only on a cache miss: an entry exists only for a zip that has passed.
            if let Some(archive) = archive {
                archive.verify(path)?;
                observer.note(&archive.terms());
            }
            observer.note(&format!("Reading {}", path.display()));
            Ok(Dataset { source_files: files.clone(), ..read::parse(&input, &held_out, settings)? })
        };
        let mut dataset = if files.iter().any(|file| read::is_pipe(file)) {
            parse()?
        } else if let Some(folder) = &self.parsed_folder() {
            let variant = archive.map(|archive| archive.sha256);
            let request = Request { files: &files, variant, settings };
            request.load_or_parse(folder, observer, parse)?
        } else {
            observer.note("There is no cache folder; set SPARSEMILL_CACHE to parse only once.");
            parse()?
        };
        dataset.summary.source = settings.source.to_string();
        Ok(dataset)
    }

    fn download_if_missing(
        &self,
        archive: Archive,
        observer: &dyn Observer,
    ) -> Result<PathBuf, DataError> {
        let name = format!("{}.zip", archive.name);
        let url = &format!("{}/{name}", self.base_url);
        self.download_once(&name, (url, MOVIELENS_VARIABLE), self.limits, observer, |_, found| {
            let (url, expected) = (url.into(), archive.sha256);
            (found == expected).then_some(()).ok_or(DataError::WrongDownload {
                url,
                expected,
                found,
            })
        })
    }

    /// The file `name` in the cache folder. `check` gets a new download's path and sha256, and it
    /// is kept only if that passes.
    pub(crate) fn download_once(
        &self,
        name: &str,
        (url, mirror_variable): (&str, &'static str),
        limits: Limits,
        observer: &dyn Observer,
        check: impl FnOnce(&Path, String) -> Result<(), DataError>,
    ) -> Result<PathBuf, DataError> {
        let folder = self.folder.as_ref().ok_or(DataError::NoCacheFolder)?;
        let path = folder.join(name);
        if path.exists() {
            return Ok(path);
        }
        let download = Download { url, mirror_variable, path: &path, limits };
        let explain = |cause: io::Error| match cause.kind() {
            ErrorKind::TimedOut => download.failed(cause),
            _ => download.unwritable(cause),
        };
        let lock = FileLock::acquire(folder, name, limits.total, observer).map_err(explain)?;
        // Another process may have finished it while this one waited.
        if !path.exists() {
            observer.note(&format!("Downloading {url}"));
            let saved = lock.write_to(&path).synced().write_with(|file| {
                let found = download.run(file, observer);
                found.and_then(|found| check(&lock.partial, found)).map_err(io::Error::other)
            });
            saved.map_err(|cause| cause.downcast().unwrap_or_else(|it| download.unwritable(it)))?;
        }
        Ok(path)
    }
}
