//! The `nsrecord` program.

fn main() -> std::process::ExitCode {
    nsrecord::cli::main()
}
