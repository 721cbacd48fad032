//! NCF as an ONNX graph, from the rows of users and items to their scores.

use sparsemill_family::onnx::{Element, Graph};

use crate::shape::{DENSE, ITEMS, Linear, Shape, TABLE_NAMES, TABLES, USERS};

pub fn graph(shape: &Shape, tables: &[Vec<f32>; TABLES]) -> Graph {
    let (mut graph, width) = (Graph::default(), shape.row_width());
    let rows = [USERS, ITEMS].map(|table| {
        let (name, values) = (TABLE_NAMES[table], &tables[table]);
        let input = graph.input(name, Element::Int64, &[]);
        let all = graph.weights(&format!("{name}.rows"), &[values.len() / width, width], values);
        graph.apply("Gather", &[&all, &input])
    });
    let halves =
        |graph: &mut Graph, start, end| rows.each_ref().map(|row| graph.columns(row, start..end));
    let dense =
        |layer: &Linear| [&layer.weights, &layer.bias].map(|span| &tables[DENSE][span.clone()]);
    let mut parts = Vec::new();
    if shape.factors > 0 {
        let [user, item] = halves(&mut graph, 0, shape.factors);
        parts.push(graph.apply("Mul", &[&user, &item]));
    }
    if shape.tower_columns > 0 {
        let [user, item] = halves(&mut graph, shape.factors, shape.embedding_width());
        let mut top = graph.concatenate(&[&user, &item]);
        for (at, layer) in shape.layers.iter().enumerate() {
            top = graph.linear(&format!("mlp.{at}"), &top, layer.inputs, dense(layer));
            top = graph.apply("Relu", &[&top]);
        }
        parts.push(top);
    }
    let top = graph.concatenate(&Vec::from_iter(parts.iter().map(String::as_str)));
    // The head of `mf` only adds up.
    let ([weights, bias], ones) = (dense(&shape.head), vec![1.0; shape.head.inputs]);
    let weights = if weights.is_empty() { &ones } else { weights };
    let mut score = graph.linear("head", &top, shape.head.inputs, [weights, bias]);
    if shape.row_bias {
        let [user, item] = halves(&mut graph, shape.embedding_width(), width);
        score = graph.apply("Sum", &[&score, &user, &item]);
    }
    graph.output("score", &score);
    graph
}
