//! DNS, answered here. No query is passed on, and an answer is only a token for the name.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::link::Sandbox;
use crate::policy::{Query, Use, normal_name};
use crate::{Error, lock};

const NO_ERROR: u8 = 0;
const MALFORMED: u8 = 1;
const FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;

/// The names that a guest has looked up. The nth has the nth address of 198.18.0.0/16, for good.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub struct Names {
    list: Vec<Arc<str>>,
    numbers: HashMap<Arc<str>, u16>,
}

impl Names {
    pub(crate) fn name(&self, address: Ipv4Addr) -> Option<&str> {
        let [198, 18, high, low] = address.octets() else { return None };
        self.list.get(usize::from(u16::from_be_bytes([high, low])).checked_sub(1)?).map(|name| &**name)
    }

    fn address(&mut self, name: &str, limit: usize) -> Option<Ipv4Addr> {
        if !self.numbers.contains_key(name) {
            let number = u16::try_from(self.list.len() + 1).ok().filter(|_| self.list.len() < limit)?;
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
            let fresh = normal_name(&name).as_ref() == Some(&name) && !names.numbers.contains_key(&*name);
            if !fresh || names.address(&name, usize::MAX).is_none() {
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

/// The question's name, if it is a host's, and the question's bytes.
fn question(body: &[u8]) -> Option<(Option<String>, &[u8])> {
    let (mut at, mut labels) = (0, Vec::new());
    while let length @ 1.. = usize::from(*body.get(at)?) {
        labels.push(body.get(at + 1..at + 1 + length).filter(|_| length < 64 && at + length < 255)?);
        at += 1 + length;
    }
    let name = String::from_utf8(labels.join(&b'.')).ok();
    let name = name.filter(|_| !labels.iter().any(|label| label.contains(&b'.')));
    Some((name.as_deref().and_then(normal_name), body.get(..at + 5)?))
}

pub fn answer(sandbox: &Sandbox, message: &[u8]) -> Option<Vec<u8>> {
    let (header, body) = message.split_at_checked(12).filter(|(header, _)| header[2] & 0x80 == 0)?;
    let reply = |code: u8, question: &[u8], address: Option<Ipv4Addr>| {
        let counts = [0, u8::from(!question.is_empty()), 0, u8::from(address.is_some()), 0, 0, 0, 0];
        let mut reply = [&header[..2], &[0x80 | (header[2] & 0x79), 0x80 | code], &counts, question].concat();
        if let Some(address) = address {
            // A pointer to the question's name, type A, class IN, 60 seconds, four bytes.
            reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].into_iter().chain(address.octets()));
        }
        Some(reply)
    };
    let Some((name, question)) = question(body).filter(|_| header[2] & 0x78 == 0 && header[4..6] == [0, 1])
    else {
        return reply(MALFORMED, &[], None);
    };
    let Some(name) = name else { return reply(NO_SUCH_NAME, question, None) };
    let query = Query { name: Some(name.clone()), claimed: None, address: None, port: 0, usage: Use::Lookup };
    let (decision, wants_address) = (sandbox.decide(&query), question.ends_with(&[0, 1, 0, 1]));
    if !decision.is_allowed() {
        // Resolvers ask for AAAA along with A, and one record of that is enough.
        if !question.ends_with(&[0, 28, 0, 1]) {
            sandbox.audit(&query, false, decision);
        }
        return reply(NO_SUCH_NAME, question, None);
    }
    if !wants_address {
        return reply(NO_ERROR, question, None);
    }
    let limit = sandbox.gateway.settings().limits.names;
    let address = lock(&sandbox.names).address(&name, limit);
    match address {
        Some(_) => sandbox.audit(&query, true, decision),
        None => sandbox.audit(&query, false, format_args!("denied: the limit of {limit} names is reached")),
    }
    reply(if address.is_some() { NO_ERROR } else { FAILURE }, question, address)
}
