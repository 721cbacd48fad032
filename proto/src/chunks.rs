//! Cuts large requests and replies into parts that any gRPC client accepts by default.

use bytes::Bytes;

use crate::streaming::{encode, encode_with};
use crate::wire::{ExchangeReply, ExchangeRequest, Pull, Push};

const PART_BYTES: usize = 2 << 20;
const KEY_BYTES: usize = size_of::<u64>();
const COUNT_BYTES: usize = size_of::<u32>();
const VALUES_TAG: u32 = 1;

impl ExchangeReply {
    /// The pieces of its messages. Several parts are copied one at a time, since the last to be written
    /// would otherwise keep all the rows, after the budget has let them go.
    pub fn encoded(mut self) -> Box<dyn Iterator<Item = Bytes> + Send> {
        if !(1..=PART_BYTES).contains(&self.values.len()) {
            return Box::new(self.into_parts().map(|part| encode(&part)));
        }
        let values = std::mem::take(&mut self.values);
        Box::new(encode_with(&self, (VALUES_TAG, values)).into_iter())
    }

    fn into_parts(mut self) -> impl Iterator<Item = Self> {
        let len = self.values.len();
        (0..len.max(1)).step_by(PART_BYTES).map(move |start| {
            let end = len.min(start + PART_BYTES);
            let notices = if end < len { Vec::new() } else { std::mem::take(&mut self.notices) };
            Self { values: self.values.slice(start..end), more: end < len, notices, ..self }
        })
    }
}

impl ExchangeRequest {
    pub fn into_parts(self) -> Vec<Self> {
        self.split(PART_BYTES)
    }

    /// Appends the part that follows this one.
    pub fn absorb(&mut self, next: Self) {
        self.pushes.extend(next.pushes);
        self.pulls.extend(next.pulls);
        self.watches.extend(next.watches);
        self.read_ahead.extend(next.read_ahead);
        self.step = self.step.or(next.step);
        self.await_step = self.await_step.max(next.await_step);
        self.more = next.more;
    }

    pub fn payload_bytes(&self) -> usize {
        let pushed = self.pushes.iter().map(|push| {
            push.keys.len() * KEY_BYTES + push.updates.len() * COUNT_BYTES + push.values.len()
        });
        let pulls = self.pulls.iter().chain(&self.read_ahead);
        pushed.chain(pulls.map(|pull| pull.keys.len() * KEY_BYTES)).sum()
    }

    fn split(self, part_bytes: usize) -> Vec<Self> {
        if self.payload_bytes() <= part_bytes {
            return vec![self];
        }
        let blank = Self {
            header: self.header,
            step: self.step,
            await_step: self.await_step,
            more: true,
            ..Self::default()
        };
        let mut parts = Vec::new();
        for mut push in self.pushes {
            let row_bytes = push.values.len() / push.keys.len().max(1);
            let rows = (part_bytes / (KEY_BYTES + COUNT_BYTES + row_bytes)).max(1);
            let mut updates = push.updates.chunks(rows);
            for keys in push.keys.chunks(rows) {
                let part = Push {
                    table: push.table.clone(),
                    keys: keys.into(),
                    values: push.values.split_to(keys.len() * row_bytes),
                    updates: updates.next().unwrap_or_default().into(),
                    ..push
                };
                parts.push(Self { pushes: vec![part], ..blank.clone() });
            }
        }
        let cut = |pulls: Vec<Pull>| {
            let parts = pulls.iter().flat_map(|pull| {
                let part =
                    |keys: &[u64]| Pull { table: pull.table.clone(), keys: keys.into(), ..*pull };
                pull.keys.chunks(part_bytes / KEY_BYTES).map(part)
            });
            Vec::from_iter(parts.map(|part| vec![part]))
        };
        parts.extend(cut(self.pulls).into_iter().map(|pulls| Self { pulls, ..blank.clone() }));
        parts.extend(
            cut(self.read_ahead).into_iter().map(|read_ahead| Self { read_ahead, ..blank.clone() }),
        );
        parts.push(Self { more: false, watches: self.watches, ..blank });
        parts
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn parts_are_small_and_add_up_to_the_request(rows in 0..60u64, width in 1..9usize) {
            let keys: Vec<u64> = (0..rows).collect();
            let values: Bytes = keys.iter().flat_map(|&key| vec![key as u8; 4 * width]).collect();
            let counts = Vec::from_iter((0..rows as u32).filter(|_| width % 2 == 0));
            let push = Push { keys: keys.clone(), values: values.clone(), ..Push::default() };
            let parts = ExchangeRequest {
                pushes: vec![Push { updates: counts.clone(), ..push }],
                pulls: vec![Pull { keys: keys.clone(), ..Pull::default() }],
                watches: vec![Default::default()],
                ..ExchangeRequest::default()
            }
            .split(100);
            let mut whole = ExchangeRequest { more: true, ..ExchangeRequest::default() };
            for part in parts {
                prop_assert!(whole.more && part.payload_bytes() <= 100);
                prop_assert!(part.pushes.iter().all(|p| p.values.len() == p.keys.len() * 4 * width));
                whole.absorb(part);
            }
            prop_assert!(!whole.more);
            prop_assert!(whole.pushes.iter().flat_map(|push| &push.keys).eq(&keys));
            prop_assert!(whole.pushes.iter().flat_map(|push| &push.values).eq(&values));
            prop_assert!(whole.pulls.iter().flat_map(|pull| &pull.keys).eq(&keys));
            prop_assert!(whole.pushes.iter().flat_map(|push| &push.updates).eq(&counts));
            prop_assert_eq!(whole.watches.len(), 1);
        }
    }
}
