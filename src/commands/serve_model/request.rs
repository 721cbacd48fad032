//! Reads a request into a question. Whatever is wrong with it is named by its field.

use axum::http::StatusCode;
use indexmap::IndexMap;
use serde_json::value::RawValue;
use sparsemill_datasets::clicks::{Field, Record};
use tokio::sync::OwnedSemaphorePermit;

const DEFAULT_K: usize = 10;
const MAX_K: usize = 1000;
const MAX_HISTORY: usize = 10_000;
const MAX_LISTED: usize = 100_000;
const MAX_ROWS: usize = 4096;
/// How much of a caller's text a message repeats.
const SHOWN_CHARS: usize = 60;

/// JSON text, or why there is none.
pub type Reply = Result<String, Refusal>;

#[derive(Clone)]
pub struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn bad(problem: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, problem.into())
    }

    pub fn not_found(problem: impl Into<String>) -> Self {
        Self(StatusCode::NOT_FOUND, problem.into())
    }

    pub fn busy(cause: &str) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("{cause}; try again shortly"))
    }
}

pub struct Question {
    pub asked: Asked,
    /// Its body's share of the memory for all of them.
    pub _room: Option<OwnedSemaphorePermit>,
}

pub enum Asked {
    Ranking(Ranking),
    Rows(Vec<Record>),
}

#[derive(Default)]
pub struct Ranking {
    /// With this, the list is of the items that are most like it.
    pub item: Option<String>,
    pub user: Option<String>,
    pub history: Vec<String>,
    pub k: usize,
    pub allow: Option<Vec<String>>,
    pub exclude: Vec<String>,
    pub includes_seen: bool,
}

impl Question {
    pub fn rows(&self) -> usize {
        if let Asked::Rows(rows) = &self.asked { rows.len() } else { 1 }
    }
}

/// `subject` is `user` or `item`.
pub fn ranking_in_query(subject: &str, query: &str) -> Result<Asked, Refusal> {
    let (mut ranking, mut names) = (Ranking { k: DEFAULT_K, ..Ranking::default() }, Vec::new());
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match (&*name, subject) {
            _ if names.contains(&name) => {
                return Err(Refusal::bad(format!("{name} is given twice")));
            }
            ("user", "user") => ranking.user = Some(value.into()),
            ("item", "item") => ranking.item = Some(value.into()),
            ("k", _) => ranking.k = k(&value)?,
            ("include_seen", "user") => ranking.includes_seen = flag(&name, &value)?,
            (_, "user") => return Err(unknown(&name, "user, k and include_seen")),
            _ => return Err(unknown(&name, "item and k")),
        }
        names.push(name);
    }
    match ranking.user.is_some() || ranking.item.is_some() {
        true => Ok(Asked::Ranking(ranking)),
        false => Err(Refusal::bad(format!("{subject} is missing"))),
    }
}

pub fn ranking_in_body(body: &[u8]) -> Result<Asked, Refusal> {
    let mut ranking = Ranking { k: DEFAULT_K, ..Ranking::default() };
    for (name, value) in fields(body)? {
        match &*name {
            "user" | "history" | "k" | "allow" | "exclude" | "include_seen"
                if value.get() == "null" => {}
            "user" => {
                ranking.user =
                    Some(id(value).ok_or(Refusal::bad("user must be a string or a whole number"))?)
            }
            "history" => ranking.history = ids(&name, value, MAX_HISTORY)?,
            "k" => ranking.k = k(value.get())?,
            "allow" => ranking.allow = Some(ids(&name, value, MAX_LISTED)?),
            "exclude" => ranking.exclude = ids(&name, value, MAX_LISTED)?,
            "include_seen" => ranking.includes_seen = flag(&name, value.get())?,
            _ => return Err(unknown(&name, "user, history, k, allow, exclude and include_seen")),
        }
    }
    Ok(Asked::Ranking(ranking))
}

pub fn rows_in_body(body: &[u8]) -> Result<Asked, Refusal> {
    let fields = fields(body)?;
    if let Some(name) = fields.keys().find(|name| *name != "rows") {
        return Err(unknown(name, "only rows"));
    }
    let rows = list("rows", fields.get("rows").ok_or(Refusal::bad("rows is missing"))?, MAX_ROWS)?;
    let record = |(at, row): (usize, &RawValue)| {
        let cells: IndexMap<String, &RawValue> = serde_json::from_str(row.get())
            .map_err(|_| Refusal::bad(format!("rows[{at}] must be an object")))?;
        let field = |(name, value): (String, &RawValue)| {
            let many = || {
                serde_json::from_str::<Vec<&RawValue>>(value.get())
                    .ok()?
                    .into_iter()
                    .map(cell)
                    .collect::<Option<_>>()
            };
            match cell(value).map(Field::One).or_else(|| many().map(Field::Many)) {
                Some(field) => Ok((name, field)),
                None => Err(Refusal::bad(format!(
                    "rows[{at}]: {} must be a plain value, or a list of such",
                    shown(&name)
                ))),
            }
        };
        cells.into_iter().map(field).collect()
    };
    rows.into_iter().enumerate().map(record).collect::<Result<_, _>>().map(Asked::Rows)
}

fn fields(body: &[u8]) -> Result<IndexMap<String, &RawValue>, Refusal> {
    serde_json::from_slice(body).map_err(|cause| {
        let cause =
            if cause.is_data() { "it is another kind of value".into() } else { cause.to_string() };
        Refusal::bad(format!("the body must be a JSON object: {cause}"))
    })
}

fn list<'a>(name: &str, value: &'a RawValue, most: usize) -> Result<Vec<&'a RawValue>, Refusal> {
    let values =
        serde_json::from_str(value.get()).ok().filter(|values: &Vec<_>| values.len() <= most);
    values.ok_or_else(|| Refusal::bad(format!("{name} must be a list of at most {most} entries")))
}

fn ids(name: &str, value: &RawValue, most: usize) -> Result<Vec<String>, Refusal> {
    let checked = |(at, value)| {
        id(value)
            .ok_or_else(|| Refusal::bad(format!("{name}[{at}] must be a string or a whole number")))
    };
    list(name, value, most)?.into_iter().enumerate().map(checked).collect()
}

/// A number keeps the digits that were written, however many.
fn id(value: &RawValue) -> Option<String> {
    let whole = value.get().strip_suffix(".0").unwrap_or(value.get());
    let is_whole = whole.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    if is_whole { Some(whole.into()) } else { serde_json::from_str(value.get()).ok() }
}

fn cell(value: &RawValue) -> Option<String> {
    match value.get().as_bytes() {
        b"null" => Some(String::new()),
        [b'"' | b'[' | b'{', ..] => serde_json::from_str(value.get()).ok(),
        _ => Some(value.get().into()),
    }
}

fn k(text: &str) -> Result<usize, Refusal> {
    let k =
        text.strip_suffix(".0").unwrap_or(text).parse().ok().filter(|k| (1..=MAX_K).contains(k));
    k.ok_or_else(|| Refusal::bad(format!("k must be a whole number from 1 to {MAX_K}")))
}

fn flag(name: &str, text: &str) -> Result<bool, Refusal> {
    text.parse().map_err(|_| Refusal::bad(format!("{name} must be true or false")))
}

fn unknown(name: &str, known: &str) -> Refusal {
    Refusal::bad(format!("{} is no field of this route, which takes {known}", shown(name)))
}

pub fn shown(text: &str) -> String {
    format!("{:?}", String::from_iter(text.chars().take(SHOWN_CHARS)))
}
