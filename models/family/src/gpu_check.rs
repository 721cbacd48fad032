//! A family's checks for `doctor --gpu`.

use std::rc::Rc;

use serde_json::{Value, json};
use sparsemill_core::Result;
use sparsemill_cuda::Gpu;
use sparsemill_cuda::check::Differences;

/// Reports a finding of a check, as a line and as figures.
pub type SendFinding<'a> = &'a dyn Fn(String, Value) -> Result<()>;

/// A check of the first GPU. It runs in a process of its own, under a deadline.
pub struct GpuCheck {
    /// `kernels/` and a word, or for one that measures, `speed/` and a word.
    pub name: &'static str,
    pub needs_cublas: bool,
    #[expect(clippy::type_complexity)]
    pub run: Box<dyn Fn(&Rc<Gpu>, SendFinding) -> Result<()>>,
}

impl GpuCheck {
    pub fn new(
        name: &'static str,
        run: impl Fn(&Rc<Gpu>, SendFinding) -> Result<()> + 'static,
    ) -> Self {
        Self { name, needs_cublas: false, run: Box::new(run) }
    }

    pub fn with_cublas(self) -> Self {
        Self { needs_cublas: true, ..self }
    }

    /// Two checks, with the products of our own kernels and with those of cuBLAS. `survey` is told
    /// whether to use cuBLAS, and returns what it found and its verdict.
    pub fn of_both_products(
        names: [&'static str; 2],
        survey: fn(&Rc<Gpu>, bool) -> Survey,
    ) -> Vec<Self> {
        let check = |name, uses_cublas| {
            Self::new(name, move |gpu, send_finding| {
                let (finding, verdict) = survey(gpu, uses_cublas)?;
                let send = |(line, found)| send_finding(line, json!({ "differences": found }));
                finding.map_or(Ok(()), send).and(verdict)
            })
        };
        vec![check(names[0], false), check(names[1], true).with_cublas()]
    }
}

/// A line with its figures, if there is one, and a verdict.
type Survey = Result<(Option<(String, Differences)>, Result<()>)>;
