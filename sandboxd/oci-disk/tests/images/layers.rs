//! What layers may hold, and what they may not.

use std::io::{Read, Write};

use oci_disk::Access;
use serde_json::json;
use tar::EntryType::{Directory, Fifo, Link, Regular, Symlink};

use crate::made::*;

/// A layer with one file of zeros, and the digest of its archive unless that is to be refused anyway.
fn zeros(size: u64, with_digest: bool) -> Layer {
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_mode(0o644);
    header.set_size(size);
    header.set_cksum();
    let archive = || header.as_bytes().chain(std::io::repeat(0).take(size + 1024));
    let mut plain = Vec::new();
    if with_digest {
        archive().read_to_end(&mut plain).unwrap();
    }
    Layer { stored: zstd::encode_all(archive(), 1).unwrap(), diff_id: digest(&plain) }
}

#[test]
fn e2fsck_finds_no_fault_with_large_files_large_directories_and_attributes() {
    let names: Vec<_> =
        (0..5000).map(|number| format!("many/{number:0width$}", width = number % 250)).collect();
    let mut entries: Vec<_> = names.iter().map(|name| (Regular, name.as_str(), "text")).collect();
    let long = "t".repeat(60);
    entries.extend([(Directory, "lost+found", ""), (Symlink, "long", &long), (Symlink, "short", &long[1..])]);
    entries.extend([(Regular, "empty", ""), (Link, "a/b/c", "empty"), (Fifo, "pipe", "")]);
    let mut attributed = tar::Builder::new(Vec::new());
    let acl = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\x0a\0\0\0\x04\0\x04\0\xff\xff\xff\xff\
                \x10\0\x04\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";
    let attributes: [(_, &[u8]); 3] = [
        ("SCHILY.xattr.user.lines", b"one\ntwo"),
        ("SCHILY.xattr.user.none", b""),
        ("SCHILY.xattr.system.posix_acl_access", acl),
    ];
    attributed.append_pax_extensions(attributes).unwrap();
    let mut header = tar::Header::new_ustar();
    header.set_mode(0o640);
    header.set_size(0);
    attributed.append_data(&mut header, "marked", &[][..]).unwrap();
    let layers = [tar(&entries), attributed.into_inner().unwrap(), tar(&[(Regular, "many/.wh.0", "")])];
    let mut layers = Vec::from_iter(layers.map(|archive| Layer::gzipped(&archive)));
    layers.push(zeros(520 << 20, true));

    let disk = Made::from_layers(layers).disk().unwrap();
    disk.check();
    assert_eq!(disk.names("many").len(), 4999);
    assert_eq!(disk.ask("cat many/1"), "text");
    assert!(disk.ask("stat zeros").contains("Size: 545259520"));
    assert!(disk.ask("ea_list marked").contains("6f 6e 65 0a 74 77 6f"));
}

#[test]
fn a_whiteout_hides_lower_layers_alone_in_any_order_and_form() {
    let lower = tar(&["a/old", "a/d/old", "b/old", "gone", "linked"].map(|path| (Regular, path, "old")));
    let upper = tar(&[
        (Regular, "a/d/new", ""),
        (Regular, "a/.wh..wh..opq", ""),
        (Regular, "b/new", ""),
        (Regular, ".wh.b", ""),
        (Regular, ".wh.gone", ""),
        (Link, ".wh.linked", ".wh.gone"),
        (Link, "empty", ".wh.gone"),
        (Regular, "absent/.wh.x", ""),
    ]);
    let disk = Made::plain(&[lower, upper]).disk().unwrap();
    assert_eq!(["/", "a", "a/d", "b"].map(|dir| disk.names(dir).join(" ")), ["a b empty", "d", "new", "new"]);
}

#[test]
fn a_link_leads_no_entry_out_of_the_image() {
    let outside = tempfile::tempdir().unwrap();
    let target = outside.path().to_str().unwrap();
    let climbing = format!("../../../..{target}");
    let layer =
        [(Symlink, "a", target), (Regular, "a/x", "1"), (Symlink, "b", &climbing), (Regular, "b/y", "2")];
    assert_eq!(Made::plain(&[tar(&layer)]).disk().unwrap().names(target), ["x", "y"]);
    assert_eq!(outside.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_hostile_layer_is_refused_with_its_cause() {
    let long = "n".repeat(256);
    let huge = "n/".repeat(1 << 20);
    let cases: [(&[_], _); 9] = [
        (&[(Regular, "a/../../etc/x", "")], "escapes the image's root"),
        (&[(Link, "a", "../etc/passwd")], "escapes the image's root"),
        (&[(Link, "a", "/etc/passwd")], "hard link to no file"),
        (&[(Directory, "d", ""), (Link, "d/a", "d")], "hard link to no file"),
        (&[(Symlink, "a", "a"), (Regular, "a/x", "")], "loop of links"),
        (&[(Regular, "a", ""), (Regular, "a/x", "")], "not a directory"),
        (&[(Regular, "a/.wh...", "")], "whiteout of no name"),
        (&[(Regular, &long, "")], "too long"),
        (&[(Regular, &huge, "")], "over the limit of 1 MiB"),
    ];
    for (entries, cause) in cases {
        let error = Made::plain(&[tar(entries)]).disk().unwrap_err();
        assert!(error.contains(cause) && error.contains("layer 1 of 1"), "{cause}: {error}");
    }
    assert!(
        Made::from_layers(vec![zeros(2 << 30, false)]).disk().unwrap_err().contains("decompression bomb")
    );
}

#[test]
fn a_layer_may_end_with_its_last_byte_and_an_index_may_list_an_artifact_first() {
    let mut made = Made::plain(&[tar(&[(Regular, "a", "text")])[..3 * 512 + 4].into()]);
    made.index["manifests"][0].as_object_mut().unwrap().remove("platform");
    assert_eq!(made.disk().unwrap().ask("cat a"), "text");
}

#[test]
fn a_part_that_is_not_what_its_digest_says_is_refused() {
    let layers = [tar(&[(Regular, "a", "text")])];
    for name in Made::plain(&layers).blobs.keys() {
        let mut made = Made::plain(&layers);
        made.blobs.get_mut(name).unwrap()[4] ^= 1;
        assert!(made.disk().unwrap_err().contains(&format!("wrong digest: it should be {name}")));
    }
    let mislabelled = Layer { stored: gzip(&layers[0]), diff_id: digest(b"") };
    assert!(Made::from_layers(vec![mislabelled]).disk().unwrap_err().contains("wrong digest"));
    let mut made = Made::plain(&layers);
    made.index["manifests"][1]["digest"] = "sha256:../../../etc/passwd".into();
    assert!(made.disk().unwrap_err().contains("is not a SHA-256"));
    made.index["manifests"].as_array_mut().unwrap().pop();
    assert!(made.disk().unwrap_err().contains("no build for linux/amd64"));
}

#[test]
fn a_saved_archive_is_read_by_its_tags_with_linked_layers_and_compressed() {
    let layer = String::from_utf8(tar(&[(Regular, "a", "text")])).unwrap();
    let made = Made::plain(&[layer.clone().into(), layer.clone().into()]);
    let config = format!("{}.json", made.config.trim_start_matches("sha256:"));
    let text = str::from_utf8(&made.blobs[&made.config]).unwrap();
    let saved = |tag, layer| json!({ "Config": config, "RepoTags": [tag], "Layers": ["1/layer.tar", layer] });
    let manifest = json!([
        saved("example.com/app:v1", "2/layer.tar"),
        saved("team/app:v3", "absent"),
        saved("app:v3", "2/layer.tar"),
        saved("other:v2", "absent")
    ])
    .to_string();
    let archive = tar(&[
        (Symlink, "2/layer.tar", "../1/layer.tar"),
        (Regular, "1/layer.tar", &layer),
        (Regular, &config, text),
        (Regular, "./manifest.json", &manifest),
    ]);
    for bytes in [gzip(&archive), archive] {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&bytes).unwrap();
        let open =
            |tag| Disk::of(&format!("docker-archive:{}{tag}", file.path().display()), Access::default());
        assert_eq!(open(":app:v1").unwrap().ask("cat a"), "text");
        assert_eq!(open(":app:v3").unwrap().ask("cat a"), "text");
        assert!(open(":v2").unwrap_err().contains("lacks \"absent\""));
        assert!(open("").unwrap_err().contains("other:v2"));
    }
}
