//! Describes routes as an OpenAPI 3.0 document.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::exchange::Problem;
use super::routes::{Callers, Route};

pub(super) fn document(routes: Vec<Route>) -> Value {
    let (mut generator, mut paths) = (SchemaSettings::openapi3().into_generator(), json!({}));
    let content = |schema: Schema| json!({ "application/json": { "schema": schema } });
    for Route { method, path, summary, callers, queries, body, answer: (status, answer), .. } in routes {
        let names = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let in_path =
            |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
        let mut parameters = Vec::from_iter(names.map(in_path));
        for query in queries.into_iter().map(|describe| describe(&mut generator)) {
            let fields = query.get("properties").and_then(Value::as_object).into_iter().flatten();
            let kind = |schema: &Value| schema["type"].get(0).unwrap_or(&schema["type"]).clone();
            parameters.extend(fields.map(
                |(name, schema)| json!({ "name": name, "in": "query", "schema": { "type": kind(schema) } }),
            ));
        }
        let mut success = json!({ "description": "Done" });
        answer.into_iter().for_each(|describe| success["content"] = content(describe(&mut generator)));
        let failure =
            json!({ "description": "Refused", "content": content(generator.subschema_for::<Problem>()) });
        let mut operation = json!({
            "summary": summary,
            "parameters": parameters,
            "responses": { status.to_string(): success, "default": failure },
            "security": Vec::from_iter((callers != Callers::Anyone).then(|| json!({ "key": [] }))),
        });
        body.into_iter().for_each(|describe| {
            operation["requestBody"] = json!({ "content": content(describe(&mut generator)) })
        });
        paths[path][method.as_str().to_ascii_lowercase()] = operation;
    }
    json!({
        "openapi": "3.0.3",
        "info": { "title": "sandboxd", "version": env!("CARGO_PKG_VERSION") },
        "paths": paths,
        "components": {
            "schemas": generator.take_definitions(true),
            "securitySchemes": { "key": { "type": "apiKey", "in": "header", "name": "X-API-Key" } },
        },
    })
}
