//! Micro-batches and what comes back for them, to and from their messages.

use bytemuck::{Pod, pod_collect_to_vec};
use bytes::Bytes;
use sparsemill_proto::wire::{MicroBatchGradients, MicroBatchMessage, StageStep};

use crate::batch::Batch;
use crate::cpu::{Inputs, Returns};
use crate::shape::{ITEMS, Shape, USERS};

/// gRPC's own limit is 4 GiB.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// Names a micro-batch through all stages. Under `bsp`, gradients are summed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MicroBatchId {
    pub number: u64,
    pub worker: u32,
}

/// With no step it is empty, and ends its worker's step range.
#[derive(Default)]
pub struct MicroBatch {
    pub step: Option<StageStep>,
    pub inputs: Inputs,
}

struct Owned<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

fn to_bytes<T: Pod + Send>(values: Vec<T>) -> Bytes {
    Bytes::from_owner(Owned(values))
}

impl MicroBatch {
    pub fn into_message(
        self,
        MicroBatchId { number, worker }: MicroBatchId,
        incarnation: u64,
    ) -> MicroBatchMessage {
        let Inputs { batch, rows: [user_rows, item_rows], activations, products } = self.inputs;
        let ids = [batch.users, batch.items, batch.lone_positives].map(to_bytes);
        let floats = [user_rows, item_rows, activations, products].map(to_bytes);
        let tensors = [&ids[..], &[to_bytes(batch.serials)], &floats].concat();
        MicroBatchMessage { incarnation, worker, number, step: self.step, tensors }
    }

    /// `None` unless its lengths fit a stage that begins with the layer `first_layer`.
    pub fn read(
        message: &MicroBatchMessage,
        shape: &Shape,
        group_len: usize,
        first_layer: usize,
    ) -> Option<Self> {
        let [users, items, lone_positives, serials, floats @ ..] =
            <&[Bytes; 8]>::try_from(&message.tensors[..]).ok()?;
        let [users, items, lone_positives] =
            [users, items, lone_positives].map(|ids| pod_collect_to_vec(ids));
        let batch =
            Batch { group_len, users, items, serials: pod_collect_to_vec(serials), lone_positives };
        let [users, items, activations, products] =
            floats.each_ref().map(|floats| pod_collect_to_vec(floats));
        let (groups, samples, rows) = (batch.users.len(), batch.items.len(), [users, items]);
        let is_listed = |table: usize, places: &[u32]| {
            let (floats, width) = (rows[table].len(), shape.row_width());
            floats % width == 0 && places.iter().all(|&place| (place as usize) < floats / width)
        };
        let lengths = [activations.len(), products.len()];
        let has_its_inputs = match first_layer {
            0 => {
                is_listed(USERS, &batch.users)
                    && is_listed(ITEMS, &batch.items)
                    && lengths == [0; 2]
            }
            _ => {
                lengths
                    == [shape.layers[first_layer].inputs, shape.factors]
                        .map(|width| width * samples)
                    && rows.iter().all(Vec::is_empty)
            }
        };
        let is_in_groups = samples == groups * group_len
            && batch.serials.len() == groups
            && batch.lone_positives.len() <= groups;
        (has_its_inputs && is_in_groups).then_some(Self {
            step: message.step,
            inputs: Inputs { batch, rows, activations, products },
        })
    }
}

pub fn returns_to_message(returns: Returns, network_bytes: u64) -> MicroBatchGradients {
    let Returns { loss, rows: [users, items], input_gradients, logit_gradients, product_weights } =
        returns;
    let tensors = [users, items, input_gradients, logit_gradients, product_weights].map(to_bytes);
    MicroBatchGradients { loss, tensors: tensors.into(), network_bytes }
}

pub fn returns_from_message(
    MicroBatchGradients { loss, tensors, .. }: &MicroBatchGradients,
) -> Returns {
    let [users, items, input_gradients, logit_gradients, product_weights] =
        std::array::from_fn(|at| {
            tensors.get(at).map(|floats| pod_collect_to_vec(floats)).unwrap_or_default()
        });
    Returns { loss: *loss, rows: [users, items], input_gradients, logit_gradients, product_weights }
}
