//! What a finished command printed, and assertions about it.

use serde_json::Value;

/// The exit status and the text of a finished command.
pub struct Output {
    /// The exit status, or -1 if a signal ended the command.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        Self {
            status: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }
}

impl Output {
    /// Asserts that the exit status is 0, and returns the output.
    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert_eq!(self.status, 0, "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that the exit status is `status`, and that standard error contains all `phrases`.
    #[track_caller]
    pub fn assert_failure(self, status: i32, phrases: &[&str]) {
        assert_eq!(self.status, status, "{}", self.stderr);
        assert_contains(&self.stderr, phrases);
    }

    /// Returns standard output, parsed as one JSON document.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Returns the lines of standard output that are JSON objects.
    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        let objects = self.stdout.lines().filter(|line| line.starts_with('{'));
        objects.map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Asserts that `text` contains each of `phrases`.
#[track_caller]
pub fn assert_contains(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}
