//! A step's dense weights, laid out once for all the threads. A copy for each would leave a large
//! model's weights no room in the caches of a machine with many cores.

use fearless_simd::prelude::*;
use sparsemill_kernels::matmul::{Band, Matrix};
use sparsemill_kernels::{Rows, SimdLevel, Team, with_simd};

use crate::backend::Tensor;
use crate::layers::LayerShape;

/// Tensors from this index on are shared, and can only be read.
const FIRST_INDEX: usize = usize::MAX / 2;
/// A thread takes this much of a matrix at a time.
const BAND_FLOATS: usize = 1 << 13;

#[derive(Clone, Default)]
pub struct SharedWeights {
    /// Each dense table that has layers, and each of their weights; and then those weights' transposes.
    parts: Vec<Part>,
    matrices: Vec<Matrix>,
    first_layer: usize,
}

/// The values of a table from `offset` on, row after row.
#[derive(Clone, Copy, PartialEq)]
struct Part {
    table: usize,
    offset: usize,
    size: [usize; 2],
}

impl SharedWeights {
    /// `layers` are in the order of their tables. `size_of` gives a table's rows and width.
    pub fn new(layers: &[(usize, LayerShape)], size_of: impl Fn(usize) -> [usize; 2]) -> Self {
        let mut parts = Vec::from_iter(layers.iter().map(|&(table, _)| Part {
            table,
            offset: 0,
            size: size_of(table),
        }));
        parts.dedup();
        let first_layer = parts.len();
        parts.extend(layers.iter().map(|&(table, LayerShape { offset, inputs, outputs })| Part {
            table,
            offset,
            size: [outputs, inputs],
        }));
        let sizes = parts.iter().map(|part| part.size);
        let sizes =
            sizes.clone().chain(sizes.skip(first_layer).map(|[rows, columns]| [columns, rows]));
        let matrices = sizes.map(|[rows, columns]| Matrix::zeros(rows, columns)).collect();
        Self { parts, matrices, first_layer }
    }

    /// `table_of` gives a table's rows, and the slot of each.
    pub fn load<'a>(
        &mut self,
        table_of: impl Fn(usize) -> (Rows<'a>, &'a [u32]) + Sync,
        level: SimdLevel,
        team: &mut Team,
    ) {
        let (copies, transposes) = self.matrices.split_at_mut(self.parts.len());
        team.each_item(&mut bands_of(copies), |_, (at, band)| {
            let Part { table, offset, size: [rows, columns] } = self.parts[*at];
            for row in band.rows().take_while(|&row| row < rows) {
                let to = &mut band.row_mut(row)[..columns];
                copy_values(table_of(table), offset + row * columns, to);
            }
        });
        team.each_item(&mut bands_of(transposes), |_, (layer, band)| {
            let at = self.first_layer + *layer;
            with_simd!(level, simd => band.transpose_from(simd, &copies[at], self.parts[at].size[0]));
        });
    }

    pub fn table(&self, table: usize) -> Option<Tensor> {
        let at = self.parts[..self.first_layer].iter().position(|part| part.table == table)?;
        Some(tensor(at, self.parts[at].size))
    }

    /// A layer's weight and its transpose, if `dense` is a shared table that has them.
    pub fn layer(&self, dense: Tensor, offset: usize, size: [usize; 2]) -> Option<[Tensor; 2]> {
        let table = self.parts.get(dense.index.checked_sub(FIRST_INDEX)?)?.table;
        let layers = &self.parts[self.first_layer..];
        let layer = layers.iter().position(|part| *part == Part { table, offset, size })?;
        let transpose = tensor(self.parts.len() + layer, [size[1], size[0]]);
        Some([tensor(self.first_layer + layer, size), transpose])
    }

    /// The matrix of a tensor that is either shared or among a thread's `own`.
    pub fn read<'a>(&'a self, own: &'a [Matrix], tensor: Tensor) -> &'a Matrix {
        tensor
            .index
            .checked_sub(FIRST_INDEX)
            .map_or_else(|| &own[tensor.index], |at| &self.matrices[at])
    }
}

fn tensor(at: usize, [rows, columns]: [usize; 2]) -> Tensor {
    Tensor { index: FIRST_INDEX + at, rows, columns }
}

fn bands_of(matrices: &mut [Matrix]) -> Vec<(usize, Band<'_>)> {
    let bands = matrices.iter_mut().map(|matrix| matrix.bands(BAND_FLOATS)).enumerate();
    bands.flat_map(|(at, bands)| bands.map(move |band| (at, band))).collect()
}

fn copy_values((rows, slots): (Rows, &[u32]), offset: usize, mut to: &mut [f32]) {
    let mut column = offset % rows.width();
    for &slot in &slots[offset / rows.width()..] {
        let from = &rows.weights(slot)[std::mem::take(&mut column)..];
        match to.split_off_mut(..from.len()) {
            Some(to) => to.copy_from_slice(from),
            None => return to.copy_from_slice(&from[..to.len()]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_band_of_a_layer_gets_its_weights() {
        let layers =
            Vec::from_iter(LayerShape::stack([[3, 1], [211, 157], [70, 300]]).map(|it| (4, it)));
        let (rows, width) = (layers[2].1.bias().end.div_ceil(128), 128);
        // The table's rows are in reverse order, and each has a float of state.
        let slots = Vec::from_iter((0..rows as u32).rev());
        let row = |slot: usize| {
            (0..=width).map(move |column| ((rows - 1 - slot) * width + column) as f32)
        };
        let floats = Vec::from_iter((0..rows).flat_map(row));
        let mut shared = SharedWeights::new(&layers, |_| [rows, width]);
        let team = &mut Team::on_os_threads(3, 3).unwrap();
        shared.load(|_| (Rows::new(&floats, width, width + 1), &slots), SimdLevel::best(), team);
        let at =
            |tensor, row, column: usize| shared.read(&[], tensor).row(row).as_flattened()[column];
        let dense = shared.table(4).unwrap();
        assert!(
            (0..rows * width).all(|place| at(dense, place / width, place % width) == place as f32)
        );
        for (_, LayerShape { offset, inputs, outputs }) in layers {
            let [weight, transposed] = shared.layer(dense, offset, [outputs, inputs]).unwrap();
            for (row, column) in (0..outputs * inputs).map(|place| (place / inputs, place % inputs))
            {
                let expected = (offset + row * inputs + column) as f32;
                assert_eq!([at(weight, row, column), at(transposed, column, row)], [expected; 2]);
            }
        }
    }
}
