//! The table of the names that a guest has looked up, and of the made-up addresses that stand for them.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::policy::normal_name;

/// The names that a guest has looked up. The nth name keeps the nth address of 198.18.0.0/16.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub struct Names {
    list: Vec<Arc<str>>,
    numbers: HashMap<Arc<str>, u16>,
}

impl Names {
    pub(crate) fn name(&self, address: Ipv4Addr) -> Option<&str> {
        let [198, 18, high, low] = address.octets() else { return None };
        let number = u16::from_be_bytes([high, low]);
        let index = usize::from(number).checked_sub(1)?;
        self.list.get(index).map(Arc::as_ref)
    }

    pub(super) fn would_add(&self, name: &str, limit: usize) -> bool {
        !self.numbers.contains_key(name) && self.list.len() < limit.min(u16::MAX.into())
    }

    /// The address of `name`. `None` if the name is new and the table already holds `limit` names.
    pub(crate) fn assign_address(&mut self, name: &str, limit: usize) -> Option<Ipv4Addr> {
        if !self.numbers.contains_key(name) {
            if self.list.len() >= limit {
                return None;
            }
            let number = u16::try_from(self.list.len() + 1).ok()?;
            let name = Arc::<str>::from(name);
            self.list.push(name.clone());
            self.numbers.insert(name, number);
        }
        let [high, low] = self.numbers.get(name)?.to_be_bytes();
        Some(Ipv4Addr::new(198, 18, high, low))
    }
}

impl TryFrom<Vec<String>> for Names {
    type Error = Error;

    fn try_from(list: Vec<String>) -> Result<Self, Error> {
        let mut names = Self::default();
        for name in list {
            let is_normal = normal_name(&name).as_ref() == Some(&name);
            let is_duplicate = names.numbers.contains_key(&*name);
            if !is_normal || is_duplicate || names.assign_address(&name, usize::MAX).is_none() {
                return Err(Error::invalid(
                    "saved name",
                    &name,
                    "the saved state is damaged; use another copy",
                ));
            }
        }
        Ok(names)
    }
}

impl From<Names> for Vec<String> {
    fn from(names: Names) -> Self {
        names.list.iter().map(ToString::to_string).collect()
    }
}
