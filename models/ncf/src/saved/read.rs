//! Reads a saved NCF model, trusting nothing in it.

use std::collections::HashMap;

use safetensors::Dtype;
use serde_json::Value;
use sparsemill_core::orders::DataIdentity;
use sparsemill_core::settings::Settings;
use sparsemill_core::{Failure, Result, machine};
use sparsemill_datasets::Dataset;
use sparsemill_family::folder::{DESCRIPTION_FILE, Ids, SavedModel, TensorFile, WEIGHTS_FILE};
use sparsemill_store::tensors::Tensor;

use super::{ID_FILES, Seen, TITLES_FILE, ids_of};
use crate::settings::SCHEMA;
use crate::shape::{ITEMS, Shape, TABLE_NAMES, TABLES, USERS};

#[derive(Clone, Copy)]
pub struct NcfModel<'a>(pub &'a SavedModel);

impl NcfModel<'_> {
    pub fn settings(&self) -> Result<Settings> {
        self.0.settings(&[SCHEMA])?.resolve()
    }

    /// The data that it was trained on.
    pub fn data(&self) -> DataIdentity {
        let fingerprint = self.0.description.get("split_fingerprint").and_then(Value::as_str);
        let counts = ["users", "items", "interactions"].map(|field| self.0.count(field));
        Dataset::identity_of(fingerprint.unwrap_or_default().into(), counts)
    }

    /// Of the users, and of the items.
    pub fn ids(&self) -> Result<[Ids; 2]> {
        let [users, items] = [USERS, ITEMS].map(|table| Ids::read(&self.0.files, ID_FILES[table]));
        Ok([users?, items?])
    }

    /// By item id; empty if the data had none.
    pub fn titles(&self) -> Result<HashMap<String, String>> {
        if self.0.files.has(TITLES_FILE) {
            self.0.files.json(TITLES_FILE)
        } else {
            Ok(HashMap::new())
        }
    }

    /// `rows` are the counts of the ids.
    pub fn seen(&self, rows: [usize; 2]) -> Result<Seen> {
        Seen::open(&self.0.files, rows)
    }

    /// Refuses a model that is too large for `threads` threads to score with.
    pub fn check_fits(&self, shape: &Shape, threads: usize) -> Result<()> {
        let weights = self.0.files.file(WEIGHTS_FILE)?.metadata();
        let weights = weights.map_err(|cause| self.0.files.fault(WEIGHTS_FILE, cause))?.len();
        // A thread has the dense weights in two layouts, and room for their gradient.
        let bytes = weights + (threads * 3 * shape.dense_len() * size_of::<f32>()) as u64;
        machine::check_fits("the model", bytes, "give it more memory, or fewer cores or threads")
    }

    /// The weights of each table, in the model's own order. The dense ones are not padded.
    pub fn tables(&self, shape: &Shape, rows: [usize; 2]) -> Result<[Vec<f32>; TABLES]> {
        let (file, tensors) = (
            TensorFile::open(&self.0.files, WEIGHTS_FILE)?,
            shape.tensors(rows.map(|rows| 0..rows as u32)),
        );
        if let Some(extra) =
            file.names().iter().find(|name| tensors.iter().all(|t| t.name != **name))
        {
            return Err(
                file.fault(format!("{DESCRIPTION_FILE} describes a model with no tensor {extra}"))
            );
        }
        let places =
            tensors.iter().map(|tensor| file.find(&tensor.name, Dtype::F32, &tensor.dimensions));
        let places: Vec<_> = places.collect::<Result<_, _>>()?;
        let sizes = [
            (rows[USERS], shape.row_width()),
            (rows[ITEMS], shape.row_width()),
            (1, shape.dense_len()),
        ];
        let mut weights = sizes.map(|(rows, width)| vec![0.0; rows * width]);
        for (Tensor { table, columns, .. }, place) in tensors.into_iter().zip(places) {
            let (rows, width) = sizes[table];
            let values = file.read(place, 0..rows * columns.len())?;
            if columns.len() == width {
                weights[table] = values;
                continue;
            }
            let pairs = weights[table].chunks_mut(width).zip(values.chunks(columns.len()));
            pairs.for_each(|(row, values)| row[columns.clone()].copy_from_slice(values));
        }
        Ok(weights)
    }

    /// As `tables`, with the rows matched to `data` by their original ids.
    pub fn weights(&self, shape: &Shape, data: &Dataset) -> Result<[Vec<f32>; TABLES]> {
        let (ids, width) = (self.ids()?, shape.row_width());
        let mut tables = self.tables(shape, ids.each_ref().map(Ids::count))?;
        for table in [USERS, ITEMS] {
            let mut matched = Vec::new();
            for id in ids_of(data, table) {
                let row = ids[table].row_of(id).ok_or_else(|| {
                    Failure::input(format!(
                        "the data has {} {id:?}, which {} does not list; evaluate on the data that \
                         the model was trained on, or on a part of it",
                        TABLE_NAMES[table],
                        self.0.files.path(ID_FILES[table]).display()
                    ))
                })?;
                matched.extend_from_slice(&tables[table][row * width..][..width]);
            }
            tables[table] = matched;
        }
        Ok(tables)
    }
}
