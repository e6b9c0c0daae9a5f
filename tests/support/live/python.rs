//! Readers and validators from PyPI.

use crate::common::TestDir;

impl TestDir {
    /// Installs `packages` in a virtual environment that lasts between tests, and returns the
    /// directory of its programs.
    pub fn pip_install(&self, packages: &str) -> String {
        let environment = concat!(env!("CARGO_TARGET_TMPDIR"), "/python");
        self.run(&format!(
            "[ -d {environment} ] || python3 -m venv {environment}
             {environment}/bin/pip -q install {packages}"
        ));
        format!("{environment}/bin")
    }
}
