//! Runs each target on its stored corpus, and on every input that once made it fail.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

#[test]
fn no_stored_input_makes_its_target_fail() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for (name, _) in fuzz::TARGETS {
        let archive =
            File::open(root.join(format!("corpus/{name}.tar.zst"))).and_then(zstd::Decoder::new).unwrap();
        let mut inputs = Vec::new();
        for entry in tar::Archive::new(archive).entries().unwrap() {
            inputs.push(Vec::new());
            entry.unwrap().read_to_end(inputs.last_mut().unwrap()).unwrap();
        }
        assert!(inputs.len() >= 20, "{name} has {} inputs", inputs.len());
        let findings = fs::read_dir(root.join("findings").join(name)).into_iter().flatten();
        inputs.extend(findings.map(|file| fs::read(file.unwrap().path()).unwrap()));
        println!("{name}: {} inputs", inputs.len());
        inputs.iter().for_each(|input| fuzz::run(name, input));
    }
}
