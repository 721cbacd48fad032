//! A click model as an ONNX graph. It takes each field as a bag of weighted rows, as `network.rs` does.

use sparsemill_core::{Result, machine};
use sparsemill_family::onnx::{Dimension, Element, Graph};
use sparsemill_nn::LayerShape;

use crate::architecture::Architecture;
use crate::saved::{EMBEDDING_NAME, Saved};
use crate::settings::Kind;

struct Builder<'a> {
    graph: Graph,
    architecture: &'a Architecture,
    dense: Vec<f32>,
}

pub fn graph(saved: &Saved) -> Result<Graph> {
    let architecture = &saved.architecture;
    let mut builder = Builder { graph: Graph::default(), architecture, dense: saved.dense()? };
    let &Architecture { kind, factors, head, .. } = architecture;
    let rows = builder.pool(saved)?;
    let fields = (factors > 0).then(|| builder.graph.columns(&rows, 0..factors));
    let mut terms = vec![match fields.as_deref().filter(|_| kind.is_deep()) {
        Some(fields) => builder.through_layers(fields),
        None => builder.graph.weights("bias", &[1], &builder.dense[head.bias()]),
    }];
    let mut graph = builder.graph;
    if kind.is_wide() {
        let weights = graph.columns(&rows, factors..factors + 1);
        terms.push(graph.sum(&weights, 1));
    }
    if let Some(fields) = fields.filter(|_| kind.factorizes() && architecture.fields > 1) {
        let products = pair_products(&mut graph, &fields, architecture.fields);
        terms.push(graph.row_sums(&products));
    }
    let logit = graph.apply("Sum", &Vec::from_iter(terms.iter().map(String::as_str)));
    let probability = graph.apply("Sigmoid", &[&logit]);
    graph.output("probability", &probability);
    Ok(graph)
}

impl Builder<'_> {
    /// Gives batch × fields × the row's width.
    fn pool(&mut self, saved: &Saved) -> Result<String> {
        let (count, width, mut table) =
            (saved.description.keys as usize, self.architecture.row_width(), Vec::new());
        let bytes = 2 * count * width * size_of::<f32>();
        machine::check_fits("the export", bytes as u64, "use a machine with more memory")?;
        table.reserve((count + 1) * width);
        saved.for_each_run(0..count as u64, |_, weights| {
            table.extend_from_slice(weights);
            Ok(())
        })?;
        // A last row of zeros, which the index -1 names, stands for a value that has none.
        table.resize((count + 1) * width, 0.0);
        let (graph, bags) = (
            &mut self.graph,
            [Dimension::Fixed(self.architecture.fields), Dimension::Named("values")],
        );
        let rows = graph.input("rows", Element::Int64, &bags);
        let weights = graph.input("weights", Element::Float, &bags);
        let table = graph.weights(EMBEDDING_NAME, &[count + 1, width], &table);
        let (rows, last) = (graph.apply("Gather", &[&table, &rows]), graph.integers(&[3]));
        let weights = graph.apply("Unsqueeze", &[&weights, &last]);
        let weighted = graph.apply("Mul", &[&rows, &weights]);
        Ok(graph.sum(&weighted, 2))
    }

    fn through_layers(&mut self, fields: &str) -> String {
        let Architecture { kind, cross, deep, head, .. } = self.architecture;
        let flat = self.graph.apply("Flatten", &[fields]);
        let input = if *kind == Kind::Dlrm { self.pair(&flat) } else { flat.clone() };
        let mut top = self.mlp("deep", deep, input);
        if *kind == Kind::Dcn {
            let mut crossed = flat.clone();
            for (at, &layer) in cross.iter().enumerate() {
                let linear = self.linear(&format!("cross.{at}"), layer, &crossed);
                let product = self.graph.apply("Mul", &[&flat, &linear]);
                crossed = self.graph.apply("Add", &[&product, &crossed]);
            }
            top = self.graph.concatenate(&[&crossed, &top]);
        }
        self.linear("head", *head, &top)
    }

    fn pair(&mut self, flat: &str) -> String {
        let Architecture { fields, factors, numbers, bottom, .. } = self.architecture;
        let bottom = (*numbers > 0).then(|| {
            let input = self.graph.input("numbers", Element::Float, &[Dimension::Fixed(*numbers)]);
            self.mlp("bottom", bottom, input)
        });
        let (graph, count) = (&mut self.graph, fields + bottom.iter().len());
        let paired =
            graph.concatenate(&Vec::from_iter(bottom.as_deref().into_iter().chain([flat])));
        let paired = graph.reshape(&paired, &[0, count as i64, *factors as i64]);
        let products = pair_products(graph, &paired, count);
        graph.concatenate(&Vec::from_iter(bottom.as_deref().into_iter().chain([&*products])))
    }

    fn mlp(&mut self, name: &str, layers: &[LayerShape], input: String) -> String {
        layers.iter().enumerate().fold(input, |input, (at, &layer)| {
            let output = self.linear(&format!("{name}.{at}"), layer, &input);
            self.graph.apply("Relu", &[&output])
        })
    }

    fn linear(&mut self, name: &str, layer: LayerShape, input: &str) -> String {
        let weights =
            [layer.offset..layer.bias().start, layer.bias()].map(|span| &self.dense[span]);
        self.graph.linear(name, input, layer.inputs, weights)
    }
}

/// The dot product of each of `count` vectors with every earlier one.
fn pair_products(graph: &mut Graph, vectors: &str, count: usize) -> String {
    let transposed = graph.swap_last_axes(vectors);
    let square = graph.apply("MatMul", &[vectors, &transposed]);
    let square = graph.apply("Flatten", &[&square]);
    let places =
        (0..count).flat_map(|row| (0..row).map(move |column| (row * count + column) as i64));
    let places = graph.integers(&Vec::from_iter(places));
    graph.apply_with("Gather", &[&square, &places], &[("axis", 1)])
}
