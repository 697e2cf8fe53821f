//! Describes the routes as an OpenAPI 3.0 document. The schemas are derived from the types in `crate::schema`.

use std::collections::BTreeMap;

use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde::Serialize;
use serde_json::{Map, Value};

use super::access::Access;
use super::routes::Route;
use super::scope::AcrossTenants;
use crate::schema::Problem;

// The names of the document's security schemes.
const API_KEY_SCHEME: &str = "key";
const VOLUME_SCHEME: &str = "volume";

#[derive(Serialize)]
pub(super) struct Document {
    openapi: &'static str,
    info: Info,
    /// By path, and then by method.
    paths: BTreeMap<&'static str, BTreeMap<String, Operation>>,
    components: Components,
}

#[derive(Serialize)]
struct Info {
    title: &'static str,
    version: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Components {
    schemas: Map<String, Value>,
    security_schemes: BTreeMap<&'static str, SecurityScheme>,
}

#[derive(Clone, Copy, Serialize)]
struct SecurityScheme {
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(rename = "in")]
    location: &'static str,
    name: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Operation {
    summary: &'static str,
    parameters: Vec<Parameter>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_body: Option<RequestBody>,
    /// By status.
    responses: BTreeMap<String, Response>,
    /// Each entry maps the name of a security scheme to the scopes that are needed.
    security: Vec<BTreeMap<&'static str, Vec<String>>>,
}

#[derive(Serialize)]
struct Parameter {
    name: String,
    #[serde(rename = "in")]
    location: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    required: Option<bool>,
    schema: Schema,
}

#[derive(Serialize)]
struct RequestBody {
    content: Content,
}

#[derive(Serialize)]
struct Response {
    description: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Content>,
}

#[derive(Serialize)]
enum Content {
    #[serde(rename = "application/json")]
    Json { schema: Schema },
}

pub(super) fn document(routes: &[Route]) -> Document {
    let mut generator = SchemaSettings::openapi3().into_generator();
    let mut paths: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
    for route in routes {
        let method = route.method.as_str().to_ascii_lowercase();
        paths.entry(route.path).or_default().insert(method, operation(route, &mut generator));
    }
    let api_key = SecurityScheme { kind: "apiKey", location: "header", name: "X-API-Key" };
    Document {
        openapi: "3.0.3",
        info: Info { title: "sandboxd", version: env!("CARGO_PKG_VERSION") },
        paths,
        components: Components {
            schemas: generator.take_definitions(true),
            security_schemes: BTreeMap::from([
                (API_KEY_SCHEME, api_key),
                (VOLUME_SCHEME, SecurityScheme { name: "Authorization", ..api_key }),
            ]),
        },
    }
}

fn operation(route: &Route, generator: &mut SchemaGenerator) -> Operation {
    let mut parameters = path_parameters(route.path);
    for schema_of in &route.queries {
        parameters.extend(query_parameters(&schema_of(generator)));
    }
    if route.access == Access::Tenants {
        parameters.push(tenant_parameter(route.across_tenants));
    }
    let request_content = route.body.map(|schema_of| Content::Json { schema: schema_of(generator) });
    let answer_content = route.answer.map(|schema_of| Content::Json { schema: schema_of(generator) });
    let error_content = Content::Json { schema: generator.subschema_for::<Problem>() };
    let responses = BTreeMap::from([
        (route.status.to_string(), Response { description: "Done", content: answer_content }),
        ("default".to_owned(), Response { description: "Refused", content: Some(error_content) }),
    ]);
    let scheme = match route.access {
        Access::Anyone => None,
        Access::VolumeToken => Some(VOLUME_SCHEME),
        Access::Tenants | Access::Administrators => Some(API_KEY_SCHEME),
    };
    let security = scheme.into_iter().map(|scheme| BTreeMap::from([(scheme, Vec::new())])).collect();
    Operation {
        summary: route.summary,
        parameters,
        request_body: request_content.map(|content| RequestBody { content }),
        responses,
        security,
    }
}

/// The header with which an administrator acts for another tenant.
fn tenant_parameter(across_tenants: AcrossTenants) -> Parameter {
    let of_all = match across_tenants {
        AcrossTenants::Refuses => "",
        AcrossTenants::FollowsSandbox => ", or `*` for the sandbox's own tenant",
        AcrossTenants::Lists => ", or `*` for all tenants",
    };
    Parameter {
        name: "Sandboxd-Tenant".into(),
        location: "header",
        description: Some(format!("For administrators: the tenant to act as{of_all}.")),
        required: None,
        schema: json_schema!({ "type": "string" }),
    }
}

/// One parameter for each `{name}` in the path.
fn path_parameters(path: &str) -> Vec<Parameter> {
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let parameters = names.map(|name| Parameter {
        name: name.to_owned(),
        location: "path",
        description: None,
        required: Some(true),
        schema: json_schema!({ "type": "string" }),
    });
    parameters.collect()
}

/// One parameter for each field of a query's struct.
fn query_parameters(query: &Schema) -> Vec<Parameter> {
    let Some(fields) = query.get("properties").and_then(Value::as_object) else {
        return Vec::new();
    };
    let mut parameters = Vec::new();
    for (name, field) in fields {
        // An optional field's type is `[TYPE, "null"]`, and a query has no null.
        let kind = field["type"].get(0).unwrap_or(&field["type"]);
        parameters.push(Parameter {
            name: name.clone(),
            location: "query",
            description: field["description"].as_str().map(String::from),
            required: None,
            schema: json_schema!({ "type": kind }),
        });
    }
    parameters
}
