//! The `nsrecord` program.

fn main() -> std::process::ExitCode {
    nsrecord::internals::main()
}
