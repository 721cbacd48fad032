//! Micro-batches and what comes back for them, to and from their messages.

use bytemuck::{Pod, pod_collect_to_vec};
use bytes::Bytes;
use sparsemill_core::shape::{ITEMS, Shape, USERS};
use sparsemill_kernels::{Batch, Inputs, Returns};
use sparsemill_proto::wire::{MicroBatch, MicroBatchReturns, StageStep};

/// gRPC's own limit is 4 GiB.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// Names a micro-batch through all stages. Under `bsp`, gradients are summed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub number: u64,
    pub worker: u32,
}

/// With no step it is empty, and ends its worker's step range.
#[derive(Default)]
pub struct Parcel {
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

impl Parcel {
    pub fn into_message(self, Ticket { number, worker }: Ticket, incarnation: u64) -> MicroBatch {
        let Inputs { batch, rows, activations, products } = self.inputs;
        let [user_rows, item_rows] = rows.map(to_bytes);
        MicroBatch {
            incarnation,
            worker,
            number,
            step: self.step,
            users: to_bytes(batch.users),
            items: to_bytes(batch.items),
            serials: to_bytes(batch.serials),
            lone_positives: to_bytes(batch.lone_positives),
            user_rows,
            item_rows,
            activations: to_bytes(activations),
            products: to_bytes(products),
        }
    }

    /// `None` unless its lengths fit a stage that begins with the layer `first_layer`.
    pub fn read(
        message: &MicroBatch,
        shape: &Shape,
        group_len: usize,
        first_layer: usize,
    ) -> Option<Self> {
        let batch = Batch {
            group_len,
            users: pod_collect_to_vec(&message.users),
            items: pod_collect_to_vec(&message.items),
            serials: pod_collect_to_vec(&message.serials),
            lone_positives: pod_collect_to_vec(&message.lone_positives),
        };
        let [users, items, activations, products] =
            [&message.user_rows, &message.item_rows, &message.activations, &message.products]
                .map(|bytes| pod_collect_to_vec(bytes));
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

pub fn returns_to_message(returns: Returns, network_bytes: u64) -> MicroBatchReturns {
    let Returns { loss, rows: [users, items], slopes, errors, product_weights } = returns;
    let [user_rows, item_rows, slopes, errors, product_weights] =
        [users, items, slopes, errors, product_weights].map(to_bytes);
    MicroBatchReturns { loss, user_rows, item_rows, slopes, errors, product_weights, network_bytes }
}

pub fn returns_from_message(message: &MicroBatchReturns) -> Returns {
    let [slopes, errors, product_weights] =
        [&message.slopes, &message.errors, &message.product_weights]
            .map(|bytes| pod_collect_to_vec(bytes));
    Returns { loss: message.loss, slopes, errors, product_weights, ..Returns::default() }
}
