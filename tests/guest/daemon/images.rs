//! Tenants' sandboxes from a registry's image.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::server::{Server, string};
use crate::fixtures::*;

/// Writes an image of one file. Each part is named by its digest, and the manifest `latest`.
const MAKE_IMAGE: &str = r#"
    store() { digest=sha256:$(sha256sum <part | cut -c-64); size=$(wc -c <part); mv part "$digest"; }
    describe() { echo "{\"mediaType\": \"application/vnd.oci.image.$1\", \"digest\": \"$digest\", \"size\": $size}"; }
    echo hello >note; tar -cf part note; store; layer=$(describe layer.v1.tar)
    echo "{\"os\": \"linux\", \"architecture\": \"amd64\", \"rootfs\": {\"type\": \"layers\", \"diff_ids\": [\"$digest\"]}}" >part; store
    echo "{\"schemaVersion\": 2, \"config\": $(describe config.v1+json), \"layers\": [$layer]}" >latest"#;

fn start_registry(dir: PathBuf) -> SocketAddr {
    fs::create_dir(&dir).unwrap();
    sh_on_host(&format!("cd {dir:?}; {MAKE_IMAGE}"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut request = [0; 4096];
            let length = client.read(&mut request).unwrap_or(0);
            let request = String::from_utf8_lossy(&request[..length]);
            let name = Path::new(request.split(' ').nth(1).unwrap_or_default()).file_name();
            let body = fs::read(dir.join(name.unwrap_or_default())).unwrap_or_default();
            let head =
                format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = client.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    address
}

#[test]
fn each_tenant_pulls_within_its_quota_and_boots_an_image_once() {
    let dir = tempfile::tempdir().unwrap();
    let image = format!("{}/tiny", start_registry(dir.path().join("registry")));
    let server = Server::start(dir.path(), &["--allow-private", "127.0.0.1/32"]);
    let key = |tenant| server.cli(&["key", "create", "--tenant", tenant]);
    let body = json!({ "image": image, "memoryMB": 128 }).to_string();
    let create = |key: &str| server.call_as(key, "POST /sandboxes", &body);
    let images_of = |tenant| dir.path().join("data/tenants").join(tenant).join("images");

    let [one, other] = ["one", "other"].map(key);
    let ids = [&one, &other, &one].map(|key| {
        let answer = create(key);
        assert_eq!(answer.status, 201, "{answer:?}");
        string(&answer.body["sandboxID"])
    });
    let boots = || server.log().matches("booting the template").count();
    assert_eq!(boots(), 2);
    assert_eq!(server.call_as(&other, &format!("DELETE /sandboxes/{}", ids[1]), "").status, 204);
    server.cli(&["gc"]);
    let count = |tenant| paths_in(images_of(tenant)).iter().filter(|path| path.is_dir()).count();
    assert_eq!([count("one"), count("other")], [1, 0]);
    assert_eq!((create(&one).status, boots()), (201, 2));

    server.cli(&["key", "create", "--tenant", "one", "--quota", "storage=1"]);
    let pull = json!({ "image": format!("{image}:absent") }).to_string();
    assert_eq!(server.call_as(&one, "POST /sandboxes", &pull).status, 429);
}
