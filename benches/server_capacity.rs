//! A server's memory and speed at 5 and 50 million rows of width 16 under SGD. Linux only.
//!
//! The two servers are real processes, and take turns. A request pushes gradients for random rows
//! and pulls as many others.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use bytes::Bytes;
use sparsemill_core::random::{Stream, mix};
use sparsemill_proto::Access;
use sparsemill_proto::transport::{self, AuthChannel};
use sparsemill_proto::wire::parameter_server_client::ParameterServerClient;
use sparsemill_proto::wire::{CreateTableRequest, ExchangeRequest, Pull, Push, Step};

type Outcome<T> = Result<T, Box<dyn Error>>;

const SIZES: [u32; 2] = [5_000_000, 50_000_000];
const ROW_BYTES: usize = 16 * size_of::<f32>();
const KEYS_PER_LIST: u64 = 8192;
const REQUESTS_PER_ROUND: u64 = 300;
const ROUNDS: u64 = 7;

struct Server {
    process: Child,
    client: ParameterServerClient<AuthChannel>,
    rows: u32,
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Server {
    async fn filled_with(rows: u32) -> Outcome<Self> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sparsemill"));
        let mut process = command
            .args(["serve", "--allow-no-token"])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let stdout = BufReader::new(process.stdout.take().ok_or("no stdout")?);
        let address = stdout.lines().next().ok_or("no address")??;
        let channel =
            transport::dial("the server", &address, Duration::from_secs(60), &Access::default())
                .await;
        let channel = channel.map_err(|setback| format!("{setback:?}"))?;
        let mut server = Self { process, client: ParameterServerClient::new(channel), rows };
        server
            .client
            .create_table(CreateTableRequest { name: "t".into(), width: 16, ..Default::default() })
            .await?;
        let firsts = (0..u64::from(rows)).step_by(KEYS_PER_LIST as usize);
        let keys = move |first: u64| {
            (first..u64::from(rows).min(first + KEYS_PER_LIST)).map(mix).collect()
        };
        server.exchange(firsts.map(move |first| request(keys(first), Vec::new()))).await?;
        Ok(server)
    }

    async fn exchange(
        &mut self,
        requests: impl Iterator<Item = ExchangeRequest> + Send + 'static,
    ) -> Outcome<()> {
        let mut replies = self.client.exchange(tokio_stream::iter(requests)).await?.into_inner();
        while replies.message().await?.is_some() {}
        Ok(())
    }

    async fn rows_per_second(&mut self, round: u64) -> Outcome<f64> {
        let keys = |list: u64| {
            let stream = Stream::new(round, "keys").fork(list);
            (0..KEYS_PER_LIST).map(|at| mix(stream.below(at, self.rows).into())).collect()
        };
        let requests =
            Vec::from_iter((0..REQUESTS_PER_ROUND).map(|n| request(keys(2 * n), keys(2 * n + 1))));
        let start = Instant::now();
        self.exchange(requests.into_iter()).await?;
        Ok((2 * KEYS_PER_LIST * REQUESTS_PER_ROUND) as f64 / start.elapsed().as_secs_f64())
    }

    fn peak_bytes(&self) -> Outcome<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let kibibytes =
            status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
        Ok(kibibytes.ok_or("no VmHWM")?.parse::<f64>()? * 1024.0)
    }
}

fn request(pushed: Vec<u64>, pulled: Vec<u64>) -> ExchangeRequest {
    static GRADIENTS: [u8; KEYS_PER_LIST as usize * ROW_BYTES] = [0x3C; _];
    let values = Bytes::from_static(&GRADIENTS[..pushed.len() * ROW_BYTES]);
    ExchangeRequest {
        pushes: vec![Push { table: "t".into(), keys: pushed, values, ..Push::default() }],
        pulls: vec![Pull { table: "t".into(), keys: pulled, ..Pull::default() }],
        step: Some(Step { number: 1, lr: 0.1, samples: 1, synchronous: false }),
        ..ExchangeRequest::default()
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Outcome<()> {
    transport::runtime("client", 1)?.block_on(async {
        let mut servers = [Server::filled_with(SIZES[0]).await?, Server::filled_with(SIZES[1]).await?];
        let mut rounds = Vec::new();
        for round in 0..ROUNDS {
            rounds.push([servers[0].rows_per_second(round).await?, servers[1].rows_per_second(round).await?]);
        }
        for (index, server) in servers.iter().enumerate() {
            let (peak, raw) = (server.peak_bytes()?, f64::from(server.rows) * ROW_BYTES as f64);
            println!(
                "{} rows: peak {:.2} GB, {:.2} times their raw size; {:.1} M rows/s, {:.2} of the smaller server's",
                server.rows,
                peak / 1e9,
                peak / raw,
                median(rounds.iter().map(|speeds| speeds[index])) / 1e6,
                median(rounds.iter().map(|speeds| speeds[index] / speeds[0])),
            );
        }
        Ok(())
    })
}
