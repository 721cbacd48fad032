//! Lays out the fused kernel's shared memory, as the C++ types that `fused.cu` uses.

use std::ops::Range;

use sparsemill_cuda::constants;

use super::arguments::Group;
use crate::shape::{Linear, Shape};

const QUAD: usize = 4;

pub struct Tiling {
    floats: usize,
    source: String,
}

impl Tiling {
    pub fn new(shape: &Shape, group_len: usize, tile: usize) -> Self {
        // A tile may begin and end in the middle of a group.
        let straddling = if tile.is_multiple_of(group_len) { 0 } else { group_len - 1 };
        let groups = (tile + straddling).div_ceil(group_len).next_multiple_of(QUAD);
        let (direct, half) = match shape.layers.is_empty() {
            true => (shape.row_width(), 0),
            false => (shape.factors, shape.tower_columns),
        };
        let source = "template <int, int, int, int> struct Shared;\ntemplate <int> struct Layer;\n";
        let mut tiling = Self { floats: 0, source: source.into() };
        for (name, rows, columns) in [
            ("Groups", 1, groups * size_of::<Group>() / size_of::<f32>()),
            ("ItemSlots", 1, tile),
            ("Places", 1, tile + groups),
            ("LogitGradients", 1, tile),
            ("Head", 1, shape.head.inputs + 1),
            ("HeadGradients", 1, shape.head.inputs + 1),
            ("UserRows", groups, direct),
            ("ItemRows", tile, direct),
            ("UserInput", groups, half),
            ("ItemInput", tile, half),
        ] {
            tiling.add_matrix(name, rows, columns);
        }
        let mut input = "ItemInput".to_owned();
        for (index, layer) in (0..).zip(&shape.layers) {
            let mut part = layer.clone();
            if index == 0 {
                part.inputs = half;
                tiling.add_layer(
                    -1,
                    "UserInput",
                    groups,
                    &Linear { bias: 0..0, ..part.clone() },
                    layer,
                );
                part.weights.start += half;
            }
            tiling.add_layer(index, &input, tile, &part, layer);
            input = format!("Layer<{index}>::Output");
        }
        tiling.source += &format!("using Top = {input};\n");
        let sizes = [("TILE", tile), ("TILE_GROUPS", groups), ("SHARED_FLOATS", tiling.floats)];
        tiling.source += &constants(sizes);
        tiling
    }

    pub fn bytes(&self) -> usize {
        self.floats * size_of::<f32>()
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// `part` is `whole`, or those of its inputs that come from one of the two rows.
    fn add_layer(&mut self, index: i32, input: &str, rows: usize, part: &Linear, whole: &Linear) {
        let (inputs, outputs) = (part.inputs, part.outputs);
        self.source += &format!(
            "template <> struct Layer<{index}> {{\nstatic constexpr int WEIGHTS_AT = {}, \
             WEIGHTS_PITCH = {}, BIAS_AT = {};\nusing Input = {input};\n",
            part.weights.start,
            whole.inputs,
            start_if_any(&part.bias),
        );
        self.add_matrix("Output", rows, outputs);
        self.add_matrix("Weights", outputs.next_multiple_of(QUAD), inputs);
        self.add_matrix("Gradients", outputs.next_multiple_of(QUAD), inputs);
        self.add_matrix("Transposed", inputs.next_multiple_of(QUAD), outputs);
        self.add_matrix("Bias", 1, part.bias.len());
        self.add_matrix("BiasGradients", 1, part.bias.len());
        self.source += "};\n";
    }

    fn add_matrix(&mut self, name: &str, rows: usize, columns: usize) {
        let padded = columns.next_multiple_of(QUAD);
        let pitch = if rows > 1 && columns > 0 { padded | QUAD } else { padded };
        let at = self.floats;
        self.source += &format!("using {name} = Shared<{at}, {rows}, {columns}, {pitch}>;\n");
        self.floats += rows * pitch;
    }
}

/// Where some dense weights start, or -1 if the model has none of them.
pub fn start_if_any(range: &Range<usize>) -> i32 {
    if range.is_empty() { -1 } else { range.start as i32 }
}
