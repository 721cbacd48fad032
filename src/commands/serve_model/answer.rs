//! One model's replies to a batch of questions.

use std::collections::HashMap;

use axum::http::StatusCode;
use indexmap::IndexSet;
use serde::Serialize;
use serde_json::json;
use sparsemill_core::text::escape_json_controls;
use sparsemill_core::{Failure, FailureKind, Result};
use sparsemill_datasets::clicks::{Field, Record};
use sparsemill_family::folder::SavedModel;
use sparsemill_family::{Query, Ranked, Recommender, Subject};

use super::request::{Asked, Question, Ranking, Refusal, Reply, shown};
use crate::answers::{Loaded, LoadedModel, rows_of};
use crate::cli::Overrides;
use crate::console;

pub struct ServedModel {
    pub model: LoadedModel,
    /// For a graph model: each node's place among the labels.
    nodes: HashMap<Box<str>, u32>,
    labels: IndexSet<String>,
}

/// A line of `recommend --format json`.
#[derive(Serialize)]
struct List<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    similar_to: Option<&'a str>,
    known: bool,
    items: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    item: &'a str,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    title: Option<&'a String>,
}

impl From<Failure> for Refusal {
    fn from(Failure { kind, message }: Failure) -> Self {
        Self(
            if kind == FailureKind::Input {
                StatusCode::BAD_REQUEST
            } else {
                StatusCode::INTERNAL_SERVER_ERROR
            },
            message,
        )
    }
}

impl ServedModel {
    /// It does beforehand what the first request would otherwise wait for.
    pub fn load(saved: SavedModel) -> Result<Self> {
        let (model, mut nodes, mut labels) =
            (LoadedModel::new(saved)?, HashMap::new(), IndexSet::new());
        match &model.loaded {
            Loaded::Recommender(recommender, catalogue) => {
                let subject =
                    Subject::Person { user: recommender.ids()[0].iter().next(), recent: &[] };
                let query =
                    Query { subject, k: 1, includes_seen: true, allowed: None, excluded: &[] };
                catalogue.rank(&[query], model.level)?;
            }
            Loaded::Clicks(_) => {}
            Loaded::Graph => {
                let notices = model.label_nodes(None, &Overrides::default(), &mut |rows| {
                    nodes.extend(rows.iter().map(|&[node, label]| {
                        (node.into(), labels.insert_full(label.to_owned()).0 as u32)
                    }));
                    Ok(true)
                })?;
                notices.iter().for_each(console::show);
            }
        }
        Ok(Self { model, nodes, labels })
    }

    pub fn answer(&self, questions: &[Question]) -> Vec<Reply> {
        let (mut rankings, mut tables) = (Vec::new(), Vec::new());
        for question in questions {
            match &question.asked {
                Asked::Ranking(ranking) => rankings.push(ranking),
                Asked::Rows(rows) => tables.push(&rows[..]),
            }
        }
        let each = |replies: Result<Vec<Reply>, Refusal>, count| {
            replies.unwrap_or_else(|refusal| vec![Err(refusal); count]).into_iter()
        };
        let mut lists = each(self.rank(&rankings), rankings.len());
        let mut predictions = each(self.predict(&tables), tables.len());
        let reply = |question: &Question| match question.asked {
            Asked::Ranking(_) => lists.next(),
            Asked::Rows(_) => predictions.next(),
        };
        questions.iter().filter_map(reply).collect()
    }

    fn rank(&self, rankings: &[&Ranking]) -> Result<Vec<Reply>, Refusal> {
        let (recommender, catalogue) =
            self.model.recommender().map_err(|it| Refusal::not_found(it.message))?;
        let [_, items] = recommender.ids();
        let rows = Vec::from_iter(rankings.iter().map(|it| {
            (
                rows_of(items, &it.history),
                it.allow.as_ref().map(|ids| rows_of(items, ids)),
                rows_of(items, &it.exclude),
            )
        }));
        let queries = Vec::from_iter(rankings.iter().zip(&rows).map(
            |(ranking, (recent, allowed, excluded))| {
                let person = Subject::Person { user: ranking.user.as_deref(), recent };
                let subject = ranking.item.as_deref().map_or(person, Subject::Item);
                Query {
                    subject,
                    k: ranking.k,
                    includes_seen: ranking.includes_seen,
                    allowed: allowed.as_deref(),
                    excluded,
                }
            },
        ));
        let lists = catalogue.rank(&queries, self.model.level)?;
        Ok(queries
            .iter()
            .zip(&lists)
            .map(|(query, list)| describe(&**recommender, query.subject, list))
            .collect())
    }

    fn predict(&self, tables: &[&[Record]]) -> Result<Vec<Reply>, Refusal> {
        match &self.model.loaded {
            Loaded::Recommender(..) => {
                Err(Refusal::not_found(self.model.refuse_to_predict().message))
            }
            Loaded::Graph => Ok(tables.iter().map(|rows| self.label(rows)).collect()),
            Loaded::Clicks(predictor) => {
                match (predictor.predict_records(tables, self.model.level), tables) {
                    (Ok(all), _) => Ok(all
                        .into_iter()
                        .map(|own| text(&json!({ "probabilities": own? })))
                        .collect()),
                    (Err(failure), [_]) => Err(failure.into()),
                    // One request's rows must not fail the others'.
                    (Err(_), _) => {
                        Ok(tables.iter().map(|&rows| self.predict(&[rows])?.remove(0)).collect())
                    }
                }
            }
        }
    }

    fn label(&self, rows: &[Record]) -> Reply {
        let label = |(at, row): (usize, &Record)| match row.iter().find(|(name, _)| name == "node")
        {
            Some((_, Field::One(node))) => match self.nodes.get(&**node) {
                Some(&label) => Ok(&self.labels[label as usize]),
                None => Err(Refusal::not_found(format!(
                    "rows[{at}]: the graph has no node {}",
                    shown(node)
                ))),
            },
            _ => Err(Refusal::bad(format!("rows[{at}]: node must be an id"))),
        };
        text(
            &json!({ "labels": rows.iter().enumerate().map(label).collect::<Result<Vec<_>, _>>()? }),
        )
    }
}

fn describe(recommender: &dyn Recommender, subject: Subject, ranked: &Ranked) -> Reply {
    let [users, items] = recommender.ids();
    let (user, similar_to, known) = match subject {
        Subject::Person { user, recent } => {
            (user, None, !recent.is_empty() || user.is_some_and(|id| users.row_of(id).is_some()))
        }
        Subject::Item(id) if items.row_of(id).is_some() => (None, Some(id), true),
        Subject::Item(id) => {
            return Err(Refusal::not_found(format!("the model does not know item {}", shown(id))));
        }
    };
    let entry = |&(row, score): &(u32, f64)| {
        let item = items.id(row as usize);
        Entry { item, score: score as f32, title: recommender.titles().get(item) }
    };
    text(&List { user, similar_to, known, items: ranked.iter().map(entry).collect() })
}

fn text(value: &impl Serialize) -> Reply {
    Ok(escape_json_controls(&serde_json::to_string(value).map_err(Failure::run)?))
}
