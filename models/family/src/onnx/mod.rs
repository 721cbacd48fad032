//! Builds a graph of ONNX's standard operators, for `sparsemill export`.

mod wire;

use std::io::{self, Write};
use std::ops::Range;

use prost::Message;

const IR_VERSION: i64 = 8;
const OPERATOR_SET: i64 = 17;
/// The first dimension of every input and output.
const BATCH: &str = "batch";
/// Runtimes map a tensor from a file of its own only if it starts on a page.
const PAGE_BYTES: usize = 4096;
/// A shape must be in the model's own file, for a runtime to infer others from it.
const SMALL_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub enum Element {
    Float = 1,
    Int64 = 7,
}

#[derive(Clone, Copy)]
pub enum Dimension {
    Fixed(usize),
    Named(&'static str),
}

/// A value goes by its name.
#[derive(Default)]
pub struct Graph(wire::Graph);

impl Graph {
    /// `dimensions` are those after the batch's.
    pub fn input(&mut self, name: &str, element: Element, dimensions: &[Dimension]) -> String {
        self.0.inputs.push(describe(name, element, dimensions));
        name.into()
    }

    /// `column` has one float for each row of the batch.
    pub fn output(&mut self, name: &str, column: &str) {
        let flat = self.reshape(column, &[-1]);
        self.add_node("Identity", &[&flat], &[], name.into());
        self.0.outputs.push(describe(name, Element::Float, &[]));
    }

    pub fn weights(&mut self, name: &str, dimensions: &[usize], values: &[f32]) -> String {
        self.constant(name.into(), Element::Float, dimensions, bytemuck::cast_slice(values))
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        let name = format!("integers{}", self.0.initializers.len());
        self.constant(name, Element::Int64, &[values.len()], bytemuck::cast_slice(values))
    }

    pub fn apply(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.apply_with(operator, inputs, &[])
    }

    pub fn apply_with(
        &mut self,
        operator: &str,
        inputs: &[&str],
        attributes: &[(&str, i64)],
    ) -> String {
        let output = format!("{}{}", operator.to_lowercase(), self.0.nodes.len());
        self.add_node(operator, inputs, attributes, output)
    }

    /// A 0 in `shape` keeps that dimension.
    pub fn reshape(&mut self, value: &str, shape: &[i64]) -> String {
        let shape = self.integers(shape);
        self.apply("Reshape", &[value, &shape])
    }

    /// A part of the last dimension.
    pub fn columns(&mut self, value: &str, columns: Range<usize>) -> String {
        let [start, end, axis] =
            [columns.start as i64, columns.end as i64, -1].map(|number| self.integers(&[number]));
        self.apply("Slice", &[value, &start, &end, &axis])
    }

    /// For a value of three dimensions.
    pub fn swap_last_axes(&mut self, value: &str) -> String {
        let output = self.apply("Transpose", &[value]);
        let order = wire::Attribute {
            name: "perm".into(),
            integer: None,
            integers: vec![0, 2, 1],
            kind: wire::INTEGERS_ATTRIBUTE,
        };
        self.0.nodes.last_mut().into_iter().for_each(|node| node.attributes.push(order.clone()));
        output
    }

    /// Joins matrices side by side.
    pub fn concatenate(&mut self, values: &[&str]) -> String {
        self.apply_with("Concat", values, &[("axis", 1)])
    }

    /// Sums over an axis, which goes.
    pub fn sum(&mut self, value: &str, axis: i64) -> String {
        let axis = self.integers(&[axis]);
        self.apply_with("ReduceSum", &[value, &axis], &[("keepdims", 0)])
    }

    /// Sums each row of a matrix into a column.
    pub fn row_sums(&mut self, value: &str) -> String {
        let axis = self.integers(&[1]);
        self.apply("ReduceSum", &[value, &axis])
    }

    /// As `torch.nn.Linear`. `bias` may be empty.
    pub fn linear(
        &mut self,
        name: &str,
        input: &str,
        inputs: usize,
        [weights, bias]: [&[f32]; 2],
    ) -> String {
        let weights =
            self.weights(&format!("{name}.weight"), &[weights.len() / inputs, inputs], weights);
        let bias =
            (!bias.is_empty()).then(|| self.weights(&format!("{name}.bias"), &[bias.len()], bias));
        let operands = Vec::from_iter([input, &weights].into_iter().chain(bias.as_deref()));
        self.apply_with("Gemm", &operands, &[("transB", 1)])
    }

    pub fn weight_bytes(&self) -> usize {
        self.0.initializers.iter().map(|tensor| tensor.raw_data.len()).sum()
    }

    /// Moves the weights to `file`, which will lie beside the model under `name`.
    pub fn move_weights(&mut self, file: &mut impl Write, name: &str) -> io::Result<()> {
        let mut offset = 0;
        for tensor in self.0.initializers.iter_mut().filter(|it| it.raw_data.len() > SMALL_BYTES) {
            let bytes = std::mem::take(&mut tensor.raw_data);
            let padded = bytes.len().next_multiple_of(PAGE_BYTES);
            file.write_all(&bytes)?;
            file.write_all(&[0; PAGE_BYTES][..padded - bytes.len()])?;
            let place = [
                ("location", name.into()),
                ("offset", offset.to_string()),
                ("length", bytes.len().to_string()),
            ];
            tensor.external_data =
                place.map(|(key, value)| wire::Entry { key: key.into(), value }).into();
            tensor.data_location = wire::EXTERNAL;
            offset += padded;
        }
        Ok(())
    }

    pub fn into_bytes(self) -> Vec<u8> {
        let model = wire::Model {
            ir_version: IR_VERSION,
            producer_name: "sparsemill".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: Some(wire::Graph { name: "model".into(), ..self.0 }),
            operator_sets: vec![wire::OperatorSet { version: OPERATOR_SET }],
        };
        model.encode_to_vec()
    }

    fn constant(
        &mut self,
        name: String,
        element: Element,
        dimensions: &[usize],
        bytes: &[u8],
    ) -> String {
        self.0.initializers.push(wire::Tensor {
            dimensions: dimensions.iter().map(|&len| len as i64).collect(),
            data_type: element as i32,
            name: name.clone(),
            raw_data: bytes.into(),
            ..wire::Tensor::default()
        });
        name
    }

    fn add_node(
        &mut self,
        operator: &str,
        inputs: &[&str],
        attributes: &[(&str, i64)],
        output: String,
    ) -> String {
        let attribute = |&(name, value): &(&str, i64)| wire::Attribute {
            name: name.into(),
            integer: Some(value),
            integers: Vec::new(),
            kind: wire::INTEGER_ATTRIBUTE,
        };
        self.0.nodes.push(wire::Node {
            inputs: inputs.iter().map(|&input| input.into()).collect(),
            outputs: vec![output.clone()],
            operator: operator.into(),
            attributes: attributes.iter().map(attribute).collect(),
        });
        output
    }
}

fn describe(name: &str, element: Element, dimensions: &[Dimension]) -> wire::ValueInfo {
    let dimensions = [Dimension::Named(BATCH)].iter().chain(dimensions).map(|it| match *it {
        Dimension::Fixed(len) => wire::Dimension { value: Some(len as i64), name: None },
        Dimension::Named(name) => wire::Dimension { value: None, name: Some(name.into()) },
    });
    let shape = Some(wire::Shape { dimensions: dimensions.collect() });
    let tensor = Some(wire::TensorType { element: element as i32, shape });
    wire::ValueInfo { name: name.into(), kind: Some(wire::Type { tensor }) }
}
