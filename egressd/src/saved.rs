//! What the gateway must be given back when a guest is restored.

use serde::{Deserialize, Serialize};

use crate::net::{Connections, Names};

/// The addresses that a guest has been given, and the connections that it may think are open. The default value
/// suits a new guest. Store it in any self-describing serde format; later releases can read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saved {
    #[serde(default)]
    network_format: Format,
    pub(crate) names: Names,
    #[serde(default)]
    pub(crate) connections: Connections,
}

/// A later release's format is an unknown variant, which serde refuses by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "1")]
    First,
}

impl Saved {
    pub(crate) fn new(names: Names, connections: Connections) -> Self {
        Self { network_format: Format::First, names, connections }
    }
}
