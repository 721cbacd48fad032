//! A tower too large for shared memory: cuBLAS, between the kernels of `wide.cu`.

use std::ops::Range;
use std::rc::Rc;

use sparsemill_core::Result;
use sparsemill_cuda::Gpu;
use sparsemill_cuda::driver::{Blas, Buffer, Context, Matrix, Module, Ptr};

use super::arguments::{Activation, Chunk, Flattening, Step};
use super::kernels::WideKernels;
use super::tiling::start_if_any;
use crate::cpu::{Inputs, Returns};
use crate::shape::{ITEMS, Shape, USERS};

/// Bounds the activations' memory, and keeps every index into them within an `int`.
const MAX_CHUNK_FLOATS: usize = 1 << 27;
/// So that ranking is not held to a small training batch.
const MIN_CHUNK_SAMPLES: usize = 1 << 14;
/// Longer strips mean fewer atomics, and more strips mean more threads.
const MAX_STRIP_SAMPLES: usize = 64;
const MIN_STRIPS: usize = 1024;
const WARP: usize = 32;

pub fn chunk_groups(shape: &Shape, group_len: usize, batch_groups: usize) -> usize {
    let wanted = batch_groups.max(MIN_CHUNK_SAMPLES / group_len);
    let fitting = (MAX_CHUNK_FLOATS / (floats_per_sample(shape) * group_len)).max(1);
    // Chunks of even size, so that no product is left tiny.
    wanted.div_ceil(wanted.div_ceil(fitting))
}

/// At most. The row counts since the scatter has a thread for each of its floats.
fn floats_per_sample(shape: &Shape) -> usize {
    let outputs: usize = shape.layers.iter().map(|layer| layer.outputs).sum();
    2 * shape.row_width() + outputs + 2 * widest_output(shape) + WARP
}

fn widest_output(shape: &Shape) -> usize {
    shape.layers.iter().map(|layer| layer.outputs).max().unwrap_or(0)
}

pub struct Wide {
    context: Rc<Context>,
    shape: Shape,
    group_len: usize,
    chunk_groups: usize,
    kernels: WideKernels,
    /// `None` for a model with no layers.
    pub blas: Option<Blas>,
    flat: Buffer<f32>,
    flat_gradients: Buffer<f32>,
    head: Buffer<f32>,
    /// The activations, each of which is replaced by its gradient on the way back.
    inputs: [Buffer<f32>; 2],
    user_outputs: Buffer<f32>,
    outputs: Vec<Buffer<f32>>,
    input_gradients: Buffer<f32>,
    logit_gradients: Buffer<f32>,
}

impl Wide {
    pub fn memory_bytes(shape: &Shape, chunk_samples: usize) -> usize {
        let floats = chunk_samples * floats_per_sample(shape) + 2 * shape.dense_len();
        floats * size_of::<f32>() + Blas::WORKSPACE_BYTES
    }

    pub fn new(
        gpu: &Gpu,
        module: &Rc<Module>,
        (shape, group_len): (&Shape, usize),
        chunk_groups: usize,
    ) -> Result<Self> {
        let (context, samples) = (&gpu.context, chunk_groups * group_len);
        let floats = |len| Buffer::uninitialised(context, len);
        let first = shape.layers.first();
        let (half, first_outputs) = first.map_or((0, 0), |first| (first.inputs / 2, first.outputs));
        let outputs = shape.layers.iter().map(|layer| floats(samples * layer.outputs));
        Ok(Self {
            context: Rc::clone(context),
            shape: shape.clone(),
            group_len,
            chunk_groups,
            kernels: WideKernels::new(module, 0)?,
            blas: first.map(|_| Blas::new(context, &gpu.search)).transpose()?,
            flat: floats(shape.dense_len())?,
            flat_gradients: floats(shape.dense_len())?,
            head: floats(shape.head.inputs + 1)?,
            inputs: [floats(chunk_groups * half)?, floats(samples * half)?],
            user_outputs: floats(chunk_groups * first_outputs)?,
            outputs: outputs.collect::<Result<_, _>>()?,
            input_gradients: floats(samples * widest_output(shape))?,
            logit_gradients: floats(samples)?,
        })
    }

    pub fn queue_gradients(&self, step: &Step) -> Result<()> {
        let layers = 0..self.shape.layers.len();
        self.summing(step, |_, chunk| {
            self.forward(chunk, &layers)?;
            self.judge(chunk)?;
            self.backward(chunk, &layers)
        })
    }

    /// The next stage's activations.
    pub fn pass_on(
        &self,
        gpu: &Gpu,
        step: &Step,
        layers: &Range<usize>,
        inputs: &Inputs,
    ) -> Result<Vec<f32>> {
        let width = self.shape.layers[layers.end - 1].outputs;
        let mut activations = vec![0.0; inputs.batch.items.len() * width];
        self.flatten(step, false)?;
        for (first, chunk) in self.chunks(step) {
            self.take_in(gpu, (first, &chunk), layers, inputs)?;
            gpu.read(
                self.outputs[layers.end - 1].ptr(),
                &mut activations[self.floats_of(first, &chunk, width)],
            )?;
        }
        Ok(activations)
    }

    /// As `queue_gradients`, for some of the layers. It fills in the input gradients and logit gradients of `returns`,
    /// as far as they have a length.
    pub fn pass_back(
        &self,
        gpu: &Gpu,
        step: &Step,
        layers: &Range<usize>,
        (inputs, later): (&Inputs, Option<&Returns>),
        returns: &mut Returns,
    ) -> Result<()> {
        let own = &self.shape.layers[layers.clone()];
        self.summing(step, |first, chunk| {
            let floats = |width| self.floats_of(first, chunk, width);
            self.take_in(gpu, (first, chunk), layers, inputs)?;
            if let Some(Returns { input_gradients, logit_gradients, product_weights, .. }) = later {
                gpu.write(
                    &input_gradients[floats(own[own.len() - 1].outputs)],
                    self.input_gradients.ptr(),
                )?;
                gpu.write(&logit_gradients[floats(1)], self.logit_gradients.ptr())?;
                gpu.write(product_weights, self.head.ptr())?;
            } else {
                self.judge(chunk)?;
            }
            self.backward(chunk, layers)?;
            let results = [
                (&mut returns.input_gradients, &self.input_gradients, own[0].inputs),
                (&mut returns.logit_gradients, &self.logit_gradients, 1),
            ];
            let mut wanted = results.into_iter().filter(|(values, ..)| !values.is_empty());
            wanted.try_for_each(|(values, buffer, width)| {
                gpu.read(buffer.ptr(), &mut values[floats(width)])
            })
        })
    }

    /// The forward pass, from an earlier stage's activations if there is one.
    fn take_in(
        &self,
        gpu: &Gpu,
        (first, chunk): (usize, &Chunk),
        layers: &Range<usize>,
        inputs: &Inputs,
    ) -> Result<()> {
        if let Some(before) = layers.start.checked_sub(1) {
            let floats = self.floats_of(first, chunk, self.shape.layers[before].outputs);
            gpu.write(&inputs.activations[floats], self.outputs[before].ptr())?;
        }
        self.forward(chunk, layers)
    }

    /// Where a chunk is in a matrix with a row for each sample of the batch.
    fn floats_of(&self, first_group: usize, chunk: &Chunk, width: usize) -> Range<usize> {
        let start = first_group * self.group_len;
        start * width..(start + self.entries(chunk)[ITEMS]) * width
    }

    /// Has `pass` take each chunk forward and back, and hands in the dense gradients.
    fn summing(
        &self,
        step: &Step,
        mut pass: impl FnMut(usize, &Chunk) -> Result<()>,
    ) -> Result<()> {
        let flattening = self.flatten(step, true)?;
        self.context.zero(self.flat_gradients.ptr(), self.shape.dense_len())?;
        self.chunks(step).try_for_each(|(first, chunk)| pass(first, &chunk))?;
        let gradients = Flattening { flat: self.flat_gradients.ptr(), ..flattening };
        self.kernels.add_dense_gradients.launch(self.shape.dense_len(), &gradients)
    }

    fn judge(&self, chunk: &Chunk) -> Result<()> {
        self.kernels.wide_loss.launch(self.entries(chunk)[ITEMS] * WARP, chunk)?;
        let head_threads = self.strips(chunk) * (self.shape.head.inputs + 1);
        self.kernels.wide_head_gradients.launch(head_threads, chunk)
    }

    pub fn queue_logits(&self, step: &Step, logits: Ptr<f32>) -> Result<()> {
        self.flatten(step, false)?;
        self.chunks(step).try_for_each(|(first, chunk)| {
            self.forward(&chunk, &(0..self.shape.layers.len()))?;
            let chunk = Chunk { logit_gradients: logits.offset(first * self.group_len), ..chunk };
            self.kernels.wide_logits.launch(self.entries(&chunk)[ITEMS] * WARP, &chunk)
        })
    }

    fn flatten(&self, step: &Step, is_training: bool) -> Result<Flattening> {
        let (flat, head) = (self.flat.ptr(), self.head.ptr());
        let flattening = Flattening { step: *step, flat, head, is_training: is_training.into() };
        let threads = self.shape.dense_len().max(self.shape.head.inputs);
        self.kernels.flatten_dense.launch(threads, &flattening).map(|()| flattening)
    }

    /// Each with the number of its first group.
    fn chunks(&self, step: &Step) -> impl Iterator<Item = (usize, Chunk)> {
        let groups = step.group_count as usize;
        (0..groups).step_by(self.chunk_groups).map(move |first| {
            let count = self.chunk_groups.min(groups - first);
            let strip_groups = (count / MIN_STRIPS).min(MAX_STRIP_SAMPLES / self.group_len).max(1);
            let (groups, items) =
                (step.groups.offset(first), step.items.offset(first * self.group_len));
            let chunk = Chunk {
                step: Step { groups, items, group_count: count as u32, ..*step },
                inputs: self.inputs.each_ref().map(Buffer::ptr),
                top: self.outputs.last().map_or(Ptr::NULL, Buffer::ptr),
                head: self.head.ptr(),
                logit_gradients: self.logit_gradients.ptr(),
                strip_groups: strip_groups as i32,
                padding: 0,
            };
            (first, chunk)
        })
    }

    fn forward(&self, chunk: &Chunk, layers: &Range<usize>) -> Result<()> {
        let Some(blas) = &self.blas else { return Ok(()) };
        let samples = self.entries(chunk)[ITEMS];
        if layers.start == 0 {
            self.kernels.wide_gather.launch(samples * self.shape.tower_columns / 4, chunk)?;
        }
        for (index, layer) in layers.clone().zip(&self.shape.layers[layers.clone()]) {
            for part in self.parts(chunk, index) {
                blas.multiply(part.inputs, part.weights.transposed(), part.outputs)?;
            }
            let threads = samples * layer.outputs.div_ceil(4);
            self.kernels.wide_activate.launch(threads, &self.activation(chunk, index))?;
        }
        Ok(())
    }

    /// From the first layer, it goes on to the rows.
    fn backward(&self, chunk: &Chunk, layers: &Range<usize>) -> Result<()> {
        for (index, layer) in layers.clone().zip(&self.shape.layers[layers.clone()]).rev() {
            let Some(blas) = &self.blas else { break };
            let threads = self.strips(chunk) * layer.outputs.div_ceil(4);
            self.kernels.wide_deactivate.launch(threads, &self.activation(chunk, index))?;
            for part in self.parts(chunk, index) {
                blas.add_product(part.outputs.transposed(), part.inputs, part.gradients)?;
                blas.multiply(part.outputs, part.weights, part.input_gradients)?;
            }
        }
        if layers.start > 0 {
            return Ok(());
        }
        self.kernels.wide_scatter.launch(self.entries(chunk)[ITEMS] * self.shape.row_width(), chunk)
    }

    /// The products that make up a layer: for the first, the user's half and the item's.
    fn parts(&self, chunk: &Chunk, index: usize) -> Vec<Part> {
        let (layer, entries) = (&self.shape.layers[index], self.entries(chunk));
        let [weights, gradients] = [&self.flat, &self.flat_gradients].map(|flat| {
            Matrix::new(flat.ptr().offset(layer.weights.start), layer.outputs, layer.inputs)
        });
        let outputs = [&self.user_outputs, &self.outputs[index]];
        let outputs =
            |table: usize| Matrix::new(outputs[table].ptr(), entries[table], layer.outputs);
        if let Some(before) = index.checked_sub(1) {
            let [inputs, input_gradients] = [&self.outputs[before], &self.input_gradients]
                .map(|buffer| Matrix::new(buffer.ptr(), entries[ITEMS], layer.inputs));
            return vec![Part {
                inputs,
                outputs: outputs(ITEMS),
                weights,
                gradients,
                input_gradients,
            }];
        }
        let half = self.shape.tower_columns;
        let part = |table: usize| {
            let inputs = Matrix::new(self.inputs[table].ptr(), entries[table], half);
            let [weights, gradients] =
                [weights, gradients].map(|all| all.columns(table * half, half));
            Part { inputs, outputs: outputs(table), weights, gradients, input_gradients: inputs }
        };
        vec![part(USERS), part(ITEMS)]
    }

    fn activation(&self, chunk: &Chunk, index: usize) -> Activation {
        let layer = &self.shape.layers[index];
        Activation {
            chunk: *chunk,
            outputs: self.outputs[index].ptr(),
            user_outputs: self.user_outputs.ptr(),
            input_gradients: self.input_gradients.ptr(),
            flat: self.flat.ptr(),
            layer: index as i32,
            width: layer.outputs as i32,
            bias_at: start_if_any(&layer.bias),
            padding: 0,
        }
    }

    /// Its groups and its samples.
    fn entries(&self, chunk: &Chunk) -> [usize; 2] {
        [1, self.group_len].map(|each| chunk.step.group_count as usize * each)
    }

    fn strips(&self, chunk: &Chunk) -> usize {
        self.entries(chunk)[USERS].div_ceil(chunk.strip_groups as usize)
    }
}

struct Part {
    inputs: Matrix,
    outputs: Matrix,
    weights: Matrix,
    gradients: Matrix,
    /// Where the gradient in the inputs goes.
    input_gradients: Matrix,
}
