//! Cuts a list into pages. The token for the next page is the sort key of this page's last item, so items
//! that come or go between two requests shift nothing.

use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::extract::Json;
use crate::schema::{NEXT_TOKEN, Paging};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;

/// Orders items by their time of creation, and then by their id.
pub(super) fn sort_key(created: i64, id: &str) -> String {
    format!("{created:016}-{id}")
}

/// The time of creation and the id that a [`sort_key`] was made of.
pub(super) fn parse_sort_key(key: &str) -> Option<(i64, String)> {
    let (created, id) = key.split_once('-')?;
    Some((created.parse().ok()?, id.into()))
}

pub(super) fn is_ascending(paging: &Paging) -> bool {
    paging.order.as_deref().is_some_and(|order| order.eq_ignore_ascii_case("asc"))
}

pub(super) fn page_size(paging: &Paging) -> usize {
    paging.limit.unwrap_or(DEFAULT_LIMIT).clamp(1, MAX_LIMIT)
}

pub(super) struct Page<T> {
    items: Vec<T>,
    /// The sort key of the last item; `None` if the page is empty.
    last_key: Option<String>,
    /// Whether another page follows.
    pub has_more: bool,
}

impl<T> Page<T> {
    /// Selects the page that `paging` asks for. `key_of` gives an item's [`sort_key`].
    pub(super) fn select(mut items: Vec<T>, paging: &Paging, key_of: impl Fn(&T) -> String) -> Self {
        let ascending = is_ascending(paging);
        items.sort_by_cached_key(&key_of);
        if !ascending {
            items.reverse();
        }
        if let Some(token) = &paging.next_token
            && !token.is_empty()
        {
            items.retain(|item| if ascending { key_of(item) > *token } else { key_of(item) < *token });
        }
        let limit = page_size(paging);
        let has_more = items.len() > limit;
        items.truncate(limit);
        Self { last_key: items.last().map(key_of), items, has_more }
    }

    /// Answers with a JSON array of what `describe` makes of each item.
    pub(super) fn respond<S: Serialize>(self, describe: impl Fn(T) -> S) -> Response {
        let described: Vec<S> = self.items.into_iter().map(describe).collect();
        let mut response = Json(described).into_response();
        if self.has_more
            && let Some(key) = &self.last_key
            && let Ok(token) = HeaderValue::from_str(key)
        {
            response.headers_mut().insert(NEXT_TOKEN, token);
        }
        response
    }
}
