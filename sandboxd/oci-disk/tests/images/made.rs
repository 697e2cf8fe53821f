//! Makes images, and reads the disks that come of them. tests/fuzz includes this file too.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use oci_disk::{Access, Image};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

pub fn digest(bytes: &[u8]) -> String {
    let sum = ring::digest::digest(&ring::digest::SHA256, bytes);
    let hex: String = sum.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("sha256:{hex}")
}

/// Each entry is a type, a path, and a file's text or a link's target. Nothing is checked.
pub fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, path, text) in entries {
        let is_link = kind.is_symlink() || kind.is_hard_link();
        let mut records = vec![("path", path.as_bytes())];
        if is_link {
            records.push(("linkpath", text.as_bytes()));
        }
        builder.append_pax_extensions(records).unwrap();
        let mut header = Header::new_ustar();
        let data = if is_link { "" } else { text };
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub struct Layer {
    pub stored: Vec<u8>,
    /// The digest of its archive, once decompressed.
    pub diff_id: String,
}

impl Layer {
    pub fn gzipped(archive: &[u8]) -> Self {
        Self { stored: gzip(archive), diff_id: digest(archive) }
    }
}

/// An image's blobs by their digests, and an index of it for two platforms.
pub struct Made {
    pub blobs: BTreeMap<String, Vec<u8>>,
    pub index: Value,
    pub config: String,
    pub layers: Vec<String>,
}

impl Made {
    pub fn from_layers(layers: Vec<Layer>) -> Self {
        let mut blobs = BTreeMap::new();
        let mut add = |bytes: Vec<u8>| {
            let descriptor = json!({ "digest": digest(&bytes), "size": bytes.len() });
            blobs.insert(digest(&bytes), bytes);
            descriptor
        };
        let diff_ids: Vec<_> = layers.iter().map(|layer| layer.diff_id.clone()).collect();
        let stored: Vec<_> = layers.into_iter().map(|layer| add(layer.stored)).collect();
        let config = json!({ "os": "linux", "architecture": "amd64", "config": { "Cmd": ["go"], "Env": null }, "rootfs": { "diff_ids": diff_ids } });
        let config = add(config.to_string().into());
        let mut ours = add(json!({ "config": config, "layers": stored }).to_string().into());
        ours["platform"] = json!({ "os": "linux", "architecture": "amd64" });
        let other = json!({ "digest": digest(b"absent"), "size": 6, "platform": { "os": "linux", "architecture": "arm64" } });
        let name = |descriptor: &Value| descriptor["digest"].as_str().unwrap().to_owned();
        Self {
            blobs,
            index: json!({ "manifests": [other, ours] }),
            config: name(&config),
            layers: stored.iter().map(name).collect(),
        }
    }

    pub fn plain(layers: &[Vec<u8>]) -> Self {
        Self::from_layers(layers.iter().map(|archive| Layer::gzipped(archive)).collect())
    }

    /// Writes the image as an OCI layout, and makes a disk of that.
    pub fn disk(&self) -> Result<Disk, String> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("blobs/sha256")).unwrap();
        for (name, bytes) in &self.blobs {
            std::fs::write(dir.path().join("blobs").join(name.replace(':', "/")), bytes).unwrap();
        }
        std::fs::write(dir.path().join("index.json"), self.index.to_string()).unwrap();
        Disk::of(&format!("oci:{}", dir.path().display()), Access::default())
    }
}

#[derive(Debug)]
pub struct Disk {
    path: PathBuf,
    _dir: TempDir,
}

fn tool(name: &str) -> Command {
    Command::new(Path::new("/sbin").join(name))
}

impl Disk {
    /// Asserts that a failure leaves nothing.
    pub fn of(source: &str, access: Access) -> Result<Self, String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("disk");
        let made = source.parse().and_then(|source| Image::open(&source, access)?.write_disk(&path, &|_| {}));
        assert_eq!(dir.path().read_dir().unwrap().count(), usize::from(made.is_ok()));
        made.map(|()| Self { path, _dir: dir }).map_err(|error| error.to_string())
    }

    /// The image must have a lost+found.
    pub fn check(&self) {
        let output = tool("e2fsck").arg("-fn").arg(&self.path).output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && !said.contains("? no"), "{said}");
    }

    pub fn ask(&self, request: &str) -> String {
        let output = tool("debugfs").args(["-R", request]).arg(&self.path).output().unwrap();
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn names(&self, dir: &str) -> Vec<String> {
        let listing = self.ask(&format!("ls -p {dir}"));
        listing.lines().filter_map(|line| line.split('/').nth(5)).skip(2).map(String::from).collect()
    }
}
