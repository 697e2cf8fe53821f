//! The console's files are compiled into the program, and cargo does not notice a new one by itself.

fn main() {
    println!("cargo::rerun-if-changed=console");
}
