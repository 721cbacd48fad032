//! The handle of a backend's matrix.

/// Names a matrix that a backend keeps until its next step begins.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    /// How many the backend had made before it in this step.
    pub(crate) index: usize,
    pub rows: usize,
    pub columns: usize,
}
