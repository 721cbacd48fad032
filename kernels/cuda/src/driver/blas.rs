//! Products of row-major matrices, through cuBLAS.

use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::cublas::sys::{self as cublas, cublasMath_t, cublasOperation_t};
use sparsemill_core::Result;

use super::{Buffer, Context, Ptr, Search};

#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: Ptr<f32>,
    /// As the product sees it.
    pub size: [usize; 2],
    /// From one stored row to the next.
    pitch: usize,
    is_transposed: bool,
}

impl Matrix {
    pub fn new(start: Ptr<f32>, rows: usize, columns: usize) -> Self {
        Self { start, size: [rows, columns], pitch: columns, is_transposed: false }
    }

    /// Columns of a matrix that has not been transposed.
    pub fn columns(self, first: usize, count: usize) -> Self {
        Self { start: self.start.offset(first), size: [self.size[0], count], ..self }
    }

    pub fn transposed(self) -> Self {
        Self { size: [self.size[1], self.size[0]], is_transposed: !self.is_transposed, ..self }
    }

    /// The floats from one row to the next, and from one column to the next.
    pub fn strides(self) -> [usize; 2] {
        if self.is_transposed { [1, self.pitch] } else { [self.pitch, 1] }
    }

    fn operation(self) -> cublasOperation_t {
        if self.is_transposed {
            cublasOperation_t::CUBLAS_OP_T
        } else {
            cublasOperation_t::CUBLAS_OP_N
        }
    }
}

pub struct Blas {
    context: Rc<Context>,
    handle: cublas::cublasHandle_t,
    /// With its own, cuBLAS allocates nothing while a graph is captured.
    workspace: Buffer<u8>,
}

impl Blas {
    /// What NVIDIA recommends for Hopper.
    pub const WORKSPACE_BYTES: usize = 32 << 20;

    pub fn new(context: &Rc<Context>, search: &Search) -> Result<Self> {
        search.cublas()?;
        let workspace = Buffer::uninitialised(context, Self::WORKSPACE_BYTES)?;
        let mut handle = null_mut();
        // SAFETY: the library is loaded, and the call writes one handle.
        unsafe { call!(cublas::cublasCreate_v2(&mut handle)) }?;
        let blas = Self { context: Rc::clone(context), handle, workspace };
        let workspace = blas.workspace.ptr().foreign();
        // SAFETY: the stream and the workspace outlive the handle. Setting a stream resets the
        // workspace, so that comes second.
        unsafe {
            call!(cublas::cublasSetStream_v2(handle, context.compute.0.cast()))?;
            call!(cublas::cublasSetWorkspace_v2(handle, workspace, Self::WORKSPACE_BYTES))?;
        }
        blas.allow_tf32(true).map(|()| blas)
    }

    pub fn allow_tf32(&self, is_allowed: bool) -> Result<()> {
        let mode = match is_allowed {
            true => cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH,
            false => cublasMath_t::CUBLAS_DEFAULT_MATH,
        };
        // SAFETY: the handle is live.
        unsafe { call!(cublas::cublasSetMathMode(self.handle, mode)) }
    }

    /// Queues `result = left × right`.
    pub fn multiply(&self, left: Matrix, right: Matrix, result: Matrix) -> Result<()> {
        self.gemm(left, right, result, 0.0)
    }

    /// Queues `result += left × right`.
    pub fn add_product(&self, left: Matrix, right: Matrix, result: Matrix) -> Result<()> {
        self.gemm(left, right, result, 1.0)
    }

    /// cuBLAS is column-major, and sees each matrix transposed: so it is asked for rightᵀ × leftᵀ.
    fn gemm(&self, left: Matrix, right: Matrix, result: Matrix, kept: f32) -> Result<()> {
        let ([rows, inner], columns) = (left.size, right.size[1]);
        assert!(right.size[0] == inner && result.size == [rows, columns] && !result.is_transposed);
        // SAFETY: the two factors are read before the call returns, and the rest is on the device.
        unsafe {
            call!(cublas::cublasSgemm_v2(
                self.handle,
                right.operation(),
                left.operation(),
                columns as i32,
                rows as i32,
                inner as i32,
                &1.0,
                right.start.foreign(),
                right.pitch as i32,
                left.start.foreign(),
                left.pitch as i32,
                &kept,
                result.start.foreign(),
                result.pitch as i32,
            ))
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        self.context.release(|| unsafe { call!(cublas::cublasDestroy_v2(self.handle)) });
    }
}
