//! Cuts whole rows into each server's parts, and puts the replies together again.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use sparsemill_core::sharding::{Sharding, TablePlan};
use sparsemill_core::{Failure, Result};
use sparsemill_proto::wire::push::Kind;
use sparsemill_proto::wire::{ExchangeReply, ExchangeRequest, Pull, Push, Watch};
use sparsemill_store::TableSpec;

use super::push_pull::{PUSH_KINDS, PushPull};

struct Table {
    spec: TableSpec,
    plan: TablePlan,
    /// How many rows the exchange in flight pulls without state, and with it.
    pulled: [usize; 2],
    /// Whether it also asks for their counts of updates, and for the table's notices.
    with_updates: bool,
    is_watched: bool,
    without_creating: bool,
    /// By server, how many of the table's notices have been read.
    notices_read: Vec<u64>,
}

/// A part of one server's reply.
struct Expected {
    table: usize,
    with_state: bool,
    columns: Range<usize>,
    /// The places, among the table's pulled rows, of the rows that it has.
    places: Arc<[u32]>,
}

pub struct Router {
    tables: Vec<Table>,
    /// For each server.
    expected: Vec<Vec<Expected>>,
}

impl Router {
    pub fn new(specs: &[TableSpec], sharding: Sharding, servers: usize) -> Self {
        let table = |(index, spec): (usize, &TableSpec)| Table {
            spec: spec.clone(),
            plan: spec.plan(sharding, servers, index),
            pulled: [0; 2],
            with_updates: false,
            is_watched: false,
            without_creating: false,
            notices_read: vec![0; servers],
        };
        Self {
            tables: specs.iter().enumerate().map(table).collect(),
            expected: (0..servers).map(|_| Vec::new()).collect(),
        }
    }

    /// Each shard's server, and the table that it is there.
    pub fn shards(&self) -> impl Iterator<Item = (usize, TableSpec)> {
        self.tables.iter().flat_map(|table| {
            table.plan.shards.iter().map(|shard| (shard.server, table.spec.part(&shard.columns)))
        })
    }

    /// The table's name, and servers that between them have each of its keys once.
    pub fn holders_of_keys(&self, table: usize) -> (&str, impl Iterator<Item = usize>) {
        let Table { spec, plan, .. } = &self.tables[table];
        let first_columns = plan.shards.iter().filter(|shard| shard.columns.start == 0);
        (&spec.name, first_columns.map(|shard| shard.server))
    }

    /// Empties `push_pull` into one request for each server.
    pub fn route(&mut self, push_pull: &mut [PushPull]) -> Vec<ExchangeRequest> {
        let mut requests = vec![ExchangeRequest::default(); self.expected.len()];
        self.expected.iter_mut().for_each(Vec::clear);
        for (index, push_pull) in push_pull.iter_mut().enumerate() {
            let table = &mut self.tables[index];
            PUSH_KINDS
                .into_iter()
                .for_each(|kind| table.route_push(kind, push_pull, &mut requests));
            table.with_updates = push_pull.staleness.take().is_some();
            table.is_watched = std::mem::take(&mut push_pull.watches);
            table.without_creating = std::mem::take(&mut push_pull.without_creating);
            for server in
                table.plan.shards.iter().map(|shard| shard.server).filter(|_| table.is_watched)
            {
                let watch =
                    Watch { table: table.spec.name.clone(), since: table.notices_read[server] };
                requests[server].watches.push(watch);
            }
            for (server, _, places) in table.cut(&push_pull.read_ahead) {
                let (table, keys) = (table.spec.name.clone(), pick(&push_pull.read_ahead, &places));
                requests[server].read_ahead.push(Pull { table, keys, ..Pull::default() });
            }
            push_pull.read_ahead.clear();
            for with_state in [false, true] {
                self.route_pull(
                    index,
                    with_state,
                    &mut push_pull.pulls_mut(with_state).keys,
                    &mut requests,
                );
            }
        }
        requests
    }

    fn route_pull(
        &mut self,
        index: usize,
        with_state: bool,
        keys: &mut Vec<u64>,
        requests: &mut [ExchangeRequest],
    ) {
        let table = &mut self.tables[index];
        table.pulled[usize::from(with_state)] = keys.len();
        for (server, columns, places) in table.cut(keys) {
            let (keys, with_updates) = (pick(keys, &places), table.with_updates);
            let (table, without_creating) = (table.spec.name.clone(), table.without_creating);
            let pull = Pull { table, keys, with_state, with_updates, without_creating };
            requests[server].pulls.push(pull);
            self.expected[server].push(Expected { table: index, with_state, columns, places });
        }
        keys.clear();
    }

    /// Sizes the pulled values for the exchange in flight.
    pub fn make_room(&self, push_pull: &mut [PushPull]) {
        for (table, push_pull) in self.tables.iter().zip(push_pull) {
            push_pull.weights.values.resize(table.pulled[0] * table.spec.width, 0.0);
            push_pull.with_state.values.resize(table.pulled[1] * table.spec.stride(), 0.0);
            for (list, rows) in
                [&mut push_pull.weights, &mut push_pull.with_state].into_iter().zip(table.pulled)
            {
                list.updates.clear();
                list.updates.resize(if table.with_updates { rows } else { 0 }, u32::MAX);
            }
            push_pull.stale_keys.clear();
            push_pull.all_are_stale = false;
        }
    }

    pub fn deliver(
        &mut self,
        server: usize,
        ExchangeReply { values, notices, .. }: &ExchangeReply,
        push_pull: &mut [PushPull],
    ) -> Result<()> {
        let mut reply = &values[..];
        let wrong_length =
            || Failure::run(format!("server {server} sent a reply of the wrong length"));
        for Expected { table, with_state, columns, places } in &self.expected[server] {
            let spec = &self.tables[*table].spec;
            let row_len = if *with_state { spec.stride() } else { spec.width };
            let values = &mut push_pull[*table].pulls_mut(*with_state).values;
            for_each_range(places, (row_len, spec.width), columns, values.len(), |floats| {
                let to: &mut [u8] = bytemuck::cast_slice_mut(&mut values[floats]);
                reply
                    .split_off(..to.len())
                    .map(|from| to.copy_from_slice(from))
                    .ok_or_else(wrong_length)
            })?;
        }
        let counted =
            self.expected[server].iter().filter(|pull| self.tables[pull.table].with_updates);
        for Expected { table, with_state, places, .. } in counted {
            let counts =
                reply.split_off(..places.len() * size_of::<u32>()).ok_or_else(wrong_length)?;
            let updates = &mut push_pull[*table].pulls_mut(*with_state).updates;
            // The servers of a row's columns may differ for a moment, and the least count is safe.
            for (&place, &count) in places.iter().zip(counts.as_chunks().0) {
                updates[place as usize] = updates[place as usize].min(u32::from_le_bytes(count));
            }
        }
        let watched = self.tables.iter_mut().zip(push_pull).filter(|(table, _)| {
            table.is_watched && table.plan.shards.iter().any(|shard| shard.server == server)
        });
        let mut notices = notices.iter();
        for (table, push_pull) in watched {
            let notices = notices.next().ok_or_else(wrong_length)?;
            table.notices_read[server] = notices.next;
            push_pull.stale_keys.extend(&notices.keys);
            push_pull.all_are_stale |= notices.all;
        }
        if reply.is_empty() { Ok(()) } else { Err(wrong_length()) }
    }
}

impl Table {
    /// For each shard that has any of `keys`: its server, its columns, and the places of its keys.
    fn cut(&self, keys: &[u64]) -> Vec<(usize, Range<usize>, Arc<[u32]>)> {
        if keys.is_empty() {
            return Vec::new();
        }
        let groups: Vec<Arc<[u32]>> = if self.plan.row_groups == 1 {
            vec![(0..keys.len() as u32).collect()]
        } else {
            let mut groups = vec![Vec::new(); self.plan.row_groups];
            keys.iter()
                .zip(0..)
                .for_each(|(&key, place)| groups[self.plan.row_group_of(key)].push(place));
            groups.into_iter().map(Arc::from).collect()
        };
        let shards = self.plan.shards.iter().filter(|shard| !groups[shard.row_group].is_empty());
        shards
            .map(|shard| {
                (shard.server, shard.columns.clone(), Arc::clone(&groups[shard.row_group]))
            })
            .collect()
    }

    fn route_push(&self, kind: Kind, push_pull: &mut PushPull, requests: &mut [ExchangeRequest]) {
        let (staleness, list) = (push_pull.staleness, push_pull.pushes_mut(kind));
        let (row_len, parts) = (kind.floats_of(&self.spec).len(), self.cut(&list.keys));
        let is_whole = parts.len() == 1;
        for (server, columns, places) in parts {
            let keys = pick(&list.keys, &places);
            let is_counted =
                (staleness.is_some() || kind == Kind::Sight) && !list.updates.is_empty();
            let updates = if is_counted { pick(&list.updates, &places) } else { Vec::new() };
            let values = if is_whole {
                std::mem::take(&mut list.values)
            } else {
                let mut values =
                    Vec::with_capacity(places.len() * row_len / self.spec.width * columns.len());
                let Ok(()) = for_each_range(
                    &places,
                    (row_len, self.spec.width),
                    &columns,
                    list.values.len(),
                    |floats| {
                        values.extend_from_slice(&list.values[floats]);
                        Ok::<_, std::convert::Infallible>(())
                    },
                );
                values
            };
            let (table, values) = (self.spec.name.clone(), Bytes::from_owner(FloatBytes(values)));
            let (kind, keep) = (kind.into(), list.keep);
            requests[server].pushes.push(Push {
                table,
                kind,
                keys,
                values,
                updates,
                keep,
                staleness,
            });
        }
        list.keys.clear();
        list.values.clear();
        list.updates.clear();
        list.keep = 0.0;
    }
}

fn pick<T: Copy>(list: &[T], places: &[u32]) -> Vec<T> {
    places.iter().map(|&place| list[place as usize]).collect()
}

/// Visits a shard's floats among `total` that are rows of `row_len`, in the order in which the
/// shard has them: `columns` of the weights, and then of each run of state.
#[inline]
fn for_each_range<E>(
    places: &[u32],
    (row_len, width): (usize, usize),
    columns: &Range<usize>,
    total: usize,
    mut visit: impl FnMut(Range<usize>) -> Result<(), E>,
) -> Result<(), E> {
    let mut rows =
        places.iter().map(|&place| place as usize * row_len).map(|start| start..start + row_len);
    if columns.len() < width {
        rows.flat_map(|row| row.step_by(width))
            .try_for_each(|run| visit(run + columns.start..run + columns.end))
    } else if places.len() * row_len < total {
        rows.try_for_each(visit)
    } else {
        visit(0..total)
    }
}

struct FloatBytes(Vec<f32>);

impl AsRef<[u8]> for FloatBytes {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}
