//! Runs each target on its stored corpus, and on every input that once made it fail.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn corpus(target: &str) -> Vec<Vec<u8>> {
    let file = File::open(format!("{ROOT}/corpus/{target}.tar.zst")).unwrap();
    let mut archive = tar::Archive::new(zstd::Decoder::new(file).unwrap());
    let mut inputs = Vec::new();
    for entry in archive.entries().unwrap() {
        let mut input = Vec::new();
        entry.unwrap().read_to_end(&mut input).unwrap();
        inputs.push(input);
    }
    inputs
}

fn findings(target: &str) -> Vec<Vec<u8>> {
    let dir = Path::new(ROOT).join("findings").join(target);
    // A target that has never failed has no directory.
    if !dir.exists() {
        return Vec::new();
    }
    fs::read_dir(dir).unwrap().map(|file| fs::read(file.unwrap().path()).unwrap()).collect()
}

#[test]
fn no_stored_input_makes_its_target_fail() {
    for fuzz::Target { name, .. } in fuzz::TARGETS {
        let mut inputs = corpus(name);
        assert!(inputs.len() >= 20, "{name} has {} inputs", inputs.len());
        inputs.extend(findings(name));
        println!("{name}: {} inputs", inputs.len());
        for input in &inputs {
            fuzz::run(name, input);
        }
    }
}
