//! The gRPC service: reads requests off each worker's stream and answers them in order.

use std::net::TcpListener;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, Stream, TryStreamExt};
use sparsemill_core::Result;
use sparsemill_proto::listener::Call;
use sparsemill_proto::streaming::{self, Messages};
use sparsemill_proto::wire::parameter_server_server::{
    ParameterServer, ParameterServerServer, SERVICE_NAME,
};
use sparsemill_proto::wire::{
    CreateTableReply, CreateTableRequest, ExchangeRequest, ListKeysReply, ListKeysRequest,
};
use sparsemill_proto::{Access, EXCHANGE_PATH, transport};
use tokio::task::{JoinHandle, spawn_blocking};
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::Server;
use crate::graph::{self, GraphLoader};
use crate::limits::{self, RequestSize};
use crate::tables::panicked;

/// Serves until it is dropped.
pub async fn serve(listener: TcpListener, server: Arc<Server>, access: Access) -> Result<()> {
    transport::serve(listener, SERVICE_NAME, table_routes(server), access).await
}

/// The same for a job's workers, which have one connection each. Each is served on one of `threads`.
pub async fn serve_workers(
    listener: TcpListener,
    server: Arc<Server>,
    (access, threads): (Access, usize),
) -> Result<()> {
    transport::serve_on_threads(listener, SERVICE_NAME, table_routes(server), (access, threads))
        .await
}

/// Serves the graph service too, whose calls wait until the loader has been given the parts.
pub fn serve_with_graph(
    listener: TcpListener,
    server: Arc<Server>,
    access: Access,
) -> (impl Future<Output = Result<()>>, GraphLoader) {
    let (graph, loader) = graph::service();
    (
        transport::serve(listener, SERVICE_NAME, table_routes(server).add_service(graph), access),
        loader,
    )
}

fn table_routes(server: Arc<Server>) -> Routes {
    let service = ParameterServerServer::new(Service(Arc::clone(&server)));
    let routes = Routes::new(service.max_decoding_message_size(limits::MESSAGE_BYTES));
    streaming::route(routes, EXCHANGE_PATH, move |request| exchange(Arc::clone(&server), request))
}

struct Service(Arc<Server>);

#[tonic::async_trait]
impl ParameterServer for Service {
    async fn create_table(
        &self,
        request: Request<CreateTableRequest>,
    ) -> Result<Response<CreateTableReply>, Status> {
        self.0.create_table(request.get_ref()).map(|()| Response::new(CreateTableReply {}))
    }

    async fn list_keys(
        &self,
        request: Request<ListKeysRequest>,
    ) -> Result<Response<ListKeysReply>, Status> {
        let call = Call::of(&request)?;
        call.end_request();
        call.reserve_reply(limits::LISTED_KEYS.most * size_of::<u64>()).await?;
        self.0.list_keys(request.get_ref()).map(Response::new)
    }
}

fn exchange(
    server: Arc<Server>,
    request: Request<Body>,
) -> Result<impl Stream<Item = Result<Bytes, Status>>, Status> {
    let call = Call::of(&request)?;
    let incoming = Messages::new(request.into_inner(), limits::MESSAGE_BYTES);
    let start = (server, call, incoming, 0, None::<JoinHandle<()>>);
    let replies =
        stream::try_unfold(start, |(server, call, mut incoming, count, reading)| async move {
            call.begin_request();
            let Some(request) = receive(&mut incoming, count).await? else {
                return Ok::<_, Status>(None);
            };
            call.end_request();
            // At most one of a stream's requests is being read ahead for.
            if let Some(reading) = reading {
                reading.await.map_err(panicked)?;
            }
            let (reply, coming) = server.answer_within(request, Some(&call)).await?;
            let reading = (!coming.is_empty()).then(|| {
                let server = Arc::clone(&server);
                spawn_blocking(move || server.tables.read_ahead(&coming))
            });
            Ok(Some((
                stream::iter(reply.encoded().map(Ok)),
                (server, call, incoming, count + 1, reading),
            )))
        });
    Ok(replies.try_flatten())
}

/// The whole request that follows `count` others, or `None` at the end of the stream.
async fn receive(incoming: &mut Messages, count: u64) -> Result<Option<ExchangeRequest>, Status> {
    let Some(mut request) = incoming.next::<ExchangeRequest>().await? else { return Ok(None) };
    if let Some(header) = request.header.filter(|h| h.session == 0 && h.sequence != count) {
        return Err(Status::failed_precondition(format!(
            "the header's sequence is {}, but this server expects {count}",
            header.sequence
        )));
    }
    let mut size = RequestSize::default();
    size.add(&request)?;
    while request.more {
        let cut_off = || Status::invalid_argument("the stream ended in the middle of a request");
        let part: ExchangeRequest = incoming.next().await?.ok_or_else(cut_off)?;
        if part.header != request.header {
            return Err(Status::invalid_argument("the parts of a request must have one header"));
        }
        size.add(&part)?;
        request.absorb(part);
    }
    Ok(Some(request))
}
