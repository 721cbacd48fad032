//! Every table on the servers. A step is one message to each: this step's gradients, and the
//! keys of the next step's rows.

use std::ops::Range;

use bytes::Bytes;
use sparsemill_core::Failure;
use sparsemill_core::settings::Consistency;
use sparsemill_core::sharding::server_of;
use sparsemill_kernels::{Distinct, Floats, Rows, RowsMut, Rule, Team, Updater};
use sparsemill_model::folder::ReadRows;
use sparsemill_model::{DENSE, Slice, TABLES, initial_dense, table_specs};
use sparsemill_proto::wire::{self, ExchangeRequest, Pull, Push, push::Kind};
use sparsemill_store::TableSpec;

use super::{Computed, Home};
use crate::Assignment;
use crate::servers::Servers;

/// The rows of one table that are here for the moment, with each server's side by side.
struct Staged {
    spec: TableSpec,
    keys: Vec<Vec<u64>>,
    weights: Floats,
    distinct: Distinct,
    /// For each distinct id, its server and its place among that server's keys.
    places: Vec<(u32, u32)>,
    first_slots: Vec<u32>,
}

impl Staged {
    fn stage(&mut self, ids: impl Iterator<Item = u32> + Clone) {
        self.distinct.reset(ids.clone().count());
        ids.for_each(|id| _ = self.distinct.place(id));
        self.keys.iter_mut().for_each(Vec::clear);
        self.places.clear();
        for &id in self.distinct.values() {
            let server = server_of(id.into(), self.keys.len());
            self.places.push((server as u32, self.keys[server].len() as u32));
            self.keys[server].push(id.into());
        }
        self.first_slots.truncate(1);
        for keys in &self.keys {
            self.first_slots.push(self.first_slots[self.first_slots.len() - 1] + keys.len() as u32);
        }
        self.weights.set_len(self.places.len() * self.spec.width);
    }

    fn slot(&mut self, id: u32) -> u32 {
        let (server, place) = self.places[self.distinct.place(id) as usize];
        self.first_slots[server as usize] + place
    }

    fn floats_of(&self, server: usize) -> Range<usize> {
        let start = |server: usize| self.first_slots[server] as usize * self.spec.width;
        start(server)..start(server + 1)
    }

    fn add_pulls(&self, requests: &mut [ExchangeRequest]) {
        for (request, keys) in
            requests.iter_mut().zip(&self.keys).filter(|(_, keys)| !keys.is_empty())
        {
            request.pulls.push(Pull {
                table: self.spec.name.clone(),
                keys: keys.clone(),
                with_state: false,
            });
        }
    }

    /// `values` has an equal run of floats for each staged row.
    fn add_pushes(&self, kind: Kind, values: Vec<f32>, requests: &mut [ExchangeRequest]) {
        let row_bytes = size_of_val(&values[..]) / self.places.len().max(1);
        let mut values = Bytes::from_owner(FloatBytes(values));
        for (request, keys) in
            requests.iter_mut().zip(&self.keys).filter(|(_, keys)| !keys.is_empty())
        {
            let (table, values) = (self.spec.name.clone(), values.split_to(keys.len() * row_bytes));
            request.pushes.push(Push { table, kind: kind.into(), keys: keys.clone(), values });
        }
    }
}

struct FloatBytes(Vec<f32>);

impl AsRef<[u8]> for FloatBytes {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

pub struct RemoteHome<'a> {
    servers: Servers<'a>,
    tables: [Staged; TABLES],
    updaters: Vec<Updater>,
    is_synchronous: bool,
}

impl<'a> RemoteHome<'a> {
    pub fn new(
        assignment: Assignment,
        servers: Servers<'a>,
        consistency: Consistency,
    ) -> Result<Self, Failure> {
        let Assignment { settings, level, threads, rank, .. } = assignment;
        let specs = table_specs(settings);
        specs.iter().try_for_each(|spec| servers.create_table(spec))?;
        let tables = specs.map(|spec| Staged {
            spec,
            keys: vec![Vec::new(); servers.count()],
            weights: Floats::default(),
            distinct: Distinct::default(),
            places: Vec::new(),
            first_slots: vec![0],
        });
        let updaters = (0..threads).map(|_| Updater::new(level)).collect();
        let mut home =
            Self { servers, tables, updaters, is_synchronous: consistency == Consistency::Bsp };
        if rank == 0 {
            home.assign_dense(&initial_dense(&settings.model.shape, settings.train.seed))?;
        }
        Ok(home)
    }

    fn blank_requests(&mut self) -> Vec<ExchangeRequest> {
        vec![ExchangeRequest::default(); self.servers.count()]
    }

    fn unstage(&mut self) {
        self.tables.iter_mut().for_each(|table| table.stage(0..0));
    }

    fn assign_dense(&mut self, weights: &[f32]) -> Result<(), Failure> {
        let mut requests = self.blank_requests();
        let table = &mut self.tables[DENSE];
        let (width, stride) = (table.spec.width, table.spec.stride());
        table.stage(0..(weights.len() / width) as u32);
        let mut values = vec![0.0; weights.len() / width * stride];
        for (row, id) in weights.chunks(width).zip(0..) {
            values[table.slot(id) as usize * stride..][..width].copy_from_slice(row);
        }
        table.add_pushes(Kind::Assign, values, &mut requests);
        self.unstage();
        self.servers.send(requests)?;
        self.acquire().map(drop)
    }

    fn send_with_pulls(
        &mut self,
        mut requests: Vec<ExchangeRequest>,
        step: &mut [Slice],
    ) -> Result<(), Failure> {
        for (index, table) in self.tables.iter_mut().enumerate() {
            table.stage(step.iter().flat_map(|slice| slice.ids(index)).copied());
            table.add_pulls(&mut requests);
            step.iter_mut().for_each(|slice| slice.place(index, |id| table.slot(id)));
        }
        self.servers.send(requests)
    }
}

impl Home for RemoteHome<'_> {
    fn request(&mut self, step: &mut [Slice]) -> Result<(), Failure> {
        let requests = self.blank_requests();
        self.send_with_pulls(requests, step)
    }

    fn acquire(&mut self) -> Result<[Rows<'_>; TABLES], Failure> {
        for server in 0..self.servers.count() {
            let mut targets = self.tables.each_mut().map(|table| {
                let floats = table.floats_of(server);
                &mut table.weights[floats]
            });
            self.servers.receive(server, &mut targets)?;
        }
        Ok(self
            .tables
            .each_ref()
            .map(|table| Rows::new(&table.weights, table.spec.width, table.spec.width)))
    }

    fn release(
        &mut self,
        team: &mut Team,
        computed: Computed,
        next: &mut [Slice],
    ) -> Result<(), Failure> {
        let mut sums =
            self.tables.each_ref().map(|table| (vec![0.0; table.weights.len()], table.spec.width));
        let slabs = sums.each_mut().map(|(floats, width)| RowsMut::new(floats, *width, *width));
        team.each_sharing(&mut self.updaters, slabs, |_, updater, mut shares| {
            for (table, rows) in shares.iter_mut().enumerate() {
                updater.apply(rows, &Rule::ADD, computed.gradients(table));
            }
        });
        let mut requests = self.blank_requests();
        for (table, (sums, _)) in self.tables.iter().zip(sums) {
            table.add_pushes(Kind::Gradient, sums, &mut requests);
        }
        let (tick, synchronous) = (computed.tick, self.is_synchronous);
        let step =
            wire::Step { number: tick.step, lr: tick.lr, samples: tick.samples, synchronous };
        requests.iter_mut().for_each(|request| request.step = Some(step));
        self.send_with_pulls(requests, next)
    }

    fn network_bytes(&self) -> u64 {
        self.servers.bytes_moved()
    }
}

impl ReadRows for RemoteHome<'_> {
    fn read(&mut self, table: usize, ids: Range<u32>) -> Result<Vec<f32>, Failure> {
        let mut requests = self.blank_requests();
        self.unstage();
        self.tables[table].stage(ids.clone());
        self.tables[table].add_pulls(&mut requests);
        self.servers.send(requests)?;
        self.acquire()?;
        let table = &mut self.tables[table];
        let mut weights = Vec::with_capacity(table.weights.len());
        for id in ids {
            let start = table.slot(id) as usize * table.spec.width;
            weights.extend_from_slice(&table.weights[start..start + table.spec.width]);
        }
        Ok(weights)
    }
}
