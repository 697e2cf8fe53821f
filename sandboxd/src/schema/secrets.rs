//! Tenants' stored secrets. No answer holds a value.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::UnknownFields;

/// A request to store a secret.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[serde(expecting = "struct Create")]
pub(crate) struct NewSecret {
    /// Letter case is ignored.
    pub name: String,
    /// True gives the secret a random placeholder, and then no rule can use the secret by its name.
    pub randomized_placeholder: Option<bool>,
    #[serde(flatten)]
    pub content: SecretUpdate,
}

/// A secret's new value.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(expecting = "struct Update")]
pub(crate) struct SecretUpdate {
    /// Must be valid in an HTTP header.
    pub value: String,
    /// Labels. An update without them keeps the old labels.
    pub metadata: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A stored secret, without its value.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Secret {
    #[serde(rename = "secretID")]
    pub id: String,
    pub name: String,
    /// Starts at 1, and grows with each update.
    pub current_version: u64,
    pub metadata: BTreeMap<String, String>,
    pub created_at: String,
    pub updated_at: String,
    /// The text that stands for the secret in a network rule's header.
    pub placeholder: String,
    /// Whether the placeholder is random.
    pub randomized_placeholder: bool,
}
