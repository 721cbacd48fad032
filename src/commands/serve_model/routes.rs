//! The routes, which `openapi.json` describes.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http_body_util::BodyExt;
use serde_json::json;
use sparsemill_core::text::escape_json_controls;
use tokio::sync::Semaphore;

use super::batcher::Batcher;
use super::metrics::Metrics;
use super::request::{self, Asked, Question, Refusal};

const MAX_BODY_BYTES: usize = 2 << 20;
/// For all the bodies that are being read, or wait for their answers.
const ALL_BODIES_BYTES: usize = 32 << 20;
const BODY_DEADLINE: Duration = Duration::from_secs(10);
/// A larger body is parsed off the network's threads.
const QUICK_BODY_BYTES: usize = 16 << 10;
const ROUTES: [&str; 6] =
    ["/v1/recommend", "/v1/similar", "/v1/predict", "/healthz", "/metrics", "/openapi.json"];

struct App {
    batcher: Arc<Batcher>,
    metrics: Arc<Metrics>,
    room_for_bodies: Arc<Semaphore>,
    checks_host: bool,
}

type Shared = State<Arc<App>>;

struct Json(String);

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        (
            [
                (header::CONTENT_TYPE, "application/json"),
                (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            ],
            self.0 + "\n",
        )
            .into_response()
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let text = escape_json_controls(&json!({ "error": self.1 }).to_string());
        let mut response = (self.0, Json(text)).into_response();
        if self.0 == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        response
    }
}

pub fn router(batcher: Arc<Batcher>, metrics: Arc<Metrics>, checks_host: bool) -> Router {
    let room_for_bodies = Arc::new(Semaphore::new(ALL_BODIES_BYTES));
    let app = Arc::new(App { batcher, metrics, room_for_bodies, checks_host });
    let [recommend, similar, predict, health, metrics, description] = ROUTES;
    let for_user = get(|app, uri| ask_by_query(app, "user", uri));
    Router::new()
        .route(
            recommend,
            for_user.post(|app, request| ask_by_body(app, request, request::ranking_in_body)),
        )
        .route(similar, get(|app, uri| ask_by_query(app, "item", uri)))
        .route(predict, post(|app, request| ask_by_body(app, request, request::rows_in_body)))
        .route(
            health,
            get(async |app: Shared| {
                app.batcher.check_running().map(|()| Json(json!({ "status": "ok" }).to_string()))
            }),
        )
        .route(metrics, get(show_metrics))
        .route(description, get(async || Json(include_str!("openapi.json").trim_end().into())))
        .fallback(async || Refusal::not_found("there is no such route; /openapi.json lists them"))
        .method_not_allowed_fallback(async || {
            Refusal(StatusCode::METHOD_NOT_ALLOWED, "the route does not take this method".into())
        })
        .layer(middleware::from_fn_with_state(Arc::clone(&app), admit_and_measure))
        .with_state(app)
}

async fn admit_and_measure(State(app): Shared, request: Request, next: Next) -> Response {
    let (start, route) =
        (Instant::now(), ROUTES.into_iter().find(|route| *route == request.uri().path()));
    let response = match app.checks_host && has_foreign_host(&request) {
        true => {
            let problem = "the Host header names another site; behind a proxy, give serve-model --allow-no-token";
            Refusal(StatusCode::FORBIDDEN, problem.into()).into_response()
        }
        false => next.run(request).await,
    };
    let route = route.unwrap_or("other");
    app.metrics.requests.with_label_values(&[route, response.status().as_str()]).inc();
    app.metrics.seconds.with_label_values(&[route]).observe(start.elapsed().as_secs_f64());
    response
}

/// A web page could point its own domain at loopback, and so read what needs no token there.
fn has_foreign_host(request: &Request) -> bool {
    let named = request
        .headers()
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    named.as_ref().or(request.uri().authority()).is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.contains('.') && host.parse::<IpAddr>().is_err() && !host.ends_with(".localhost")
    })
}

async fn ask_by_query(State(app): Shared, subject: &str, uri: Uri) -> Result<Json, Refusal> {
    let asked = request::ranking_in_query(subject, uri.query().unwrap_or_default())?;
    app.batcher.ask(Question { asked, _room: None }).await.map(Json)
}

async fn ask_by_body(
    State(app): Shared,
    request: Request,
    parse: fn(&[u8]) -> Result<Asked, Refusal>,
) -> Result<Json, Refusal> {
    let too_large = || {
        Refusal(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body has more than {MAX_BODY_BYTES} bytes; send fewer rows or ids"),
        )
    };
    let declared = request
        .headers()
        .get(header::CONTENT_LENGTH)
        .and_then(|len| len.to_str().ok()?.parse::<u64>().ok());
    let (mut body, mut bytes) = (request.into_body(), Vec::new());
    let take_room = |bytes| {
        let taken = Arc::clone(&app.room_for_bodies).try_acquire_many_owned(bytes as u32);
        taken.map_err(|_| Refusal::busy("too many bodies are waiting"))
    };
    let mut room = take_room(0)?;
    let read = async {
        if declared > Some(ALL_BODIES_BYTES as u64) {
            return Err(too_large());
        }
        // A body that is somewhat too large is read to its end, so that its sender gets to read the reply.
        let mut len = 0;
        while !body.is_end_stream()
            && len <= ALL_BODIES_BYTES
            && let Some(frame) = body.frame().await
        {
            let data = frame
                .map_err(|_| Refusal::bad("the body broke off"))?
                .into_data()
                .unwrap_or_default();
            len += data.len();
            if len <= MAX_BODY_BYTES {
                room.merge(take_room(data.len())?);
                bytes.extend_from_slice(&data);
            }
        }
        if len <= MAX_BODY_BYTES { Ok(()) } else { Err(too_large()) }
    };
    let too_slow = |_| Refusal(StatusCode::REQUEST_TIMEOUT, "the body came too slowly".into());
    tokio::time::timeout(BODY_DEADLINE, read).await.map_err(too_slow)??;
    let asked = match bytes.len() {
        ..=QUICK_BODY_BYTES => parse(&bytes),
        _ => tokio::task::block_in_place(|| parse(&bytes)),
    }?;
    drop(bytes);
    app.batcher.ask(Question { asked, _room: Some(room) }).await.map(Json)
}

async fn show_metrics(State(app): Shared) -> Result<impl IntoResponse, Refusal> {
    let page = app
        .metrics
        .page()
        .map_err(|cause| Refusal(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], page))
}
