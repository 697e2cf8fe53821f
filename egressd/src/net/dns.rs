//! Answers the guest's DNS queries. No query is passed on, and an answer is only a token for the name.

use hickory_resolver::proto::op::{self, Header, Message, MessageType, OpCode, ResponseCode};
use hickory_resolver::proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_resolver::proto::serialize::binary::BinDecodable;

use crate::link::Sandbox;
use crate::lock;
use crate::policy::{Query, Use, normal_name};

pub const PORT: u16 = 53;
const HEADER_LENGTH: usize = 12;
const TTL_SECONDS: u32 = 60;

/// The reply to `message`, or `None` if the message is no query. Only its header and question are parsed.
pub fn answer(sandbox: &Sandbox, message: &[u8]) -> Option<Vec<u8>> {
    let (header, body) = message.split_at_checked(HEADER_LENGTH)?;
    let Header { metadata: request, counts, .. } = Header::from_bytes(header).ok()?;
    if request.message_type != MessageType::Query {
        return None;
    }
    let mut reply = Message::response(request.id, request.op_code);
    reply.metadata.recursion_desired = request.recursion_desired;
    reply.metadata.recursion_available = true;
    // A compression pointer must point backwards, so parsing the body on its own refuses every pointer.
    match op::Query::from_bytes(body) {
        Ok(question) if request.op_code == OpCode::Query && counts.queries == 1 => {
            match answer_question(sandbox, &question) {
                Ok(record) => reply.answers.extend(record),
                Err(code) => reply.metadata.response_code = code,
            }
            reply.add_query(question);
        }
        _ => reply.metadata.response_code = ResponseCode::FormErr,
    }
    reply.to_vec().ok()
}

/// An allowed name has an IPv4 address, and no record of any other type.
fn answer_question(sandbox: &Sandbox, question: &op::Query) -> Result<Option<Record>, ResponseCode> {
    let name = host_name(question.name()).ok_or(ResponseCode::NXDomain)?;
    let asks_for =
        |record_type| question.query_type() == record_type && question.query_class() == DNSClass::IN;
    let query = Query { name: Some(name.clone()), claimed: None, address: None, port: 0, usage: Use::Lookup };
    let decision = sandbox.decide(&query);
    if !decision.is_allowed() {
        // Resolvers ask for AAAA along with A, and one audit record for the pair is enough.
        if !asks_for(RecordType::AAAA) {
            sandbox.audit(&query, false, decision);
        }
        return Err(ResponseCode::NXDomain);
    }
    if !asks_for(RecordType::A) {
        return Ok(None);
    }
    let limit = sandbox.gateway.settings().limits.names;
    // The next gateway would give an address that the journal lacks to another name.
    let gets_new_address = lock(&sandbox.names).would_add(&name, limit);
    if gets_new_address && let Err(error) = sandbox.journal_name(&name) {
        sandbox.audit(&query, false, format_args!("failed: the host cannot store the name: {error}"));
        return Err(ResponseCode::ServFail);
    }
    let Some(address) = lock(&sandbox.names).assign_address(&name, limit) else {
        sandbox.audit(&query, false, format_args!("denied: the limit of {limit} names is reached"));
        return Err(ResponseCode::ServFail);
    };
    sandbox.audit(&query, true, decision);
    Ok(Some(Record::from_rdata(question.name().clone(), TTL_SECONDS, RData::A(address.into()))))
}

/// `None` if `name` cannot be a host's name.
fn host_name(name: &Name) -> Option<String> {
    let labels: Vec<&[u8]> = name.iter().collect();
    // A dot inside a label would pass for a separator.
    if labels.iter().any(|label| label.contains(&b'.')) {
        return None;
    }
    normal_name(str::from_utf8(&labels.join(&b'.')).ok()?)
}
