//! The `sandboxd` program.

fn main() -> std::process::ExitCode {
    sandboxd::cli::main()
}
