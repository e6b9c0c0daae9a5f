//! The crate's one error type, [`Error`]: what went wrong, and what to do about it.
//!
//! [`ResultExt`] adds what was being done to another library's error, or logs an error that the
//! caller can do without.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io};

/// A failure, with its cause and, where one is known, its remedy.
///
/// It displays as the cause, followed by the remedy on a line of its own. If a system call or
/// another library failed, [`source`](std::error::Error::source) returns that error.
///
/// ```
/// let error = nsrecord::Recording::open("no-such-file.bin").err().unwrap();
/// assert_eq!(error.kind(), nsrecord::ErrorKind::NotFound);
/// ```
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    cause: String,
    remedy: Option<String>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

// The source is never changed, so a panic cannot leave it half written.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// The category of an [`Error`], for programs that handle some failures themselves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The options are wrong, such as an unknown event. The program then exits with status 2.
    Usage,
    /// The process lacks a privilege, or may not open a file.
    PermissionDenied,
    /// A file, a process or a cgroup does not exist.
    NotFound,
    /// The kernel or the hardware cannot do what was asked.
    Unsupported,
    /// An input is not a recording that nsrecord can read.
    InvalidData,
    /// The program that was reading a command's output has closed the pipe, as `head` does.
    OutputClosed,
    /// Any other failure. A later release may give some of these a kind of their own.
    Other,
}

/// A result whose error is an [`Error`] unless another type is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Returns the category of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Creates an error of the kind [`ErrorKind::Other`].
    pub(crate) fn new(cause: impl fmt::Display) -> Self {
        Self::of_kind(ErrorKind::Other, cause)
    }

    /// Creates an error of the kind [`ErrorKind::Usage`].
    pub(crate) fn usage(cause: impl fmt::Display) -> Self {
        Self::of_kind(ErrorKind::Usage, cause)
    }

    /// Creates an error of the given kind.
    pub(crate) fn of_kind(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self { kind, cause: cause.to_string(), remedy: None, source: None }
    }

    /// Adds what the user can do about it, in whole sentences.
    pub(crate) fn with_remedy(self, remedy: impl fmt::Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    /// Adds the underlying error. An I/O error also sets the kind, unless one was given.
    pub(crate) fn with_source(
        self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        let source: Arc<dyn std::error::Error + Send + Sync> = Arc::new(source);
        let io_kind = source.downcast_ref::<io::Error>().map(io::Error::kind);
        let kind = match (self.kind, io_kind) {
            (ErrorKind::Other, Some(io::ErrorKind::PermissionDenied)) => {
                ErrorKind::PermissionDenied
            }
            (ErrorKind::Other, Some(io::ErrorKind::NotFound)) => ErrorKind::NotFound,
            (kind, _) => kind,
        };
        Self { kind, source: Some(source), ..self }
    }

    /// Returns what went wrong, without the remedy.
    pub(crate) fn message(&self) -> &str {
        &self.cause
    }

    /// Returns what the user can do about it, if that is known.
    pub(crate) fn remedy(&self) -> Option<&str> {
        self.remedy.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)?;
        if let Some(remedy) = &self.remedy {
            write!(formatter, "\n{remedy}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.source {
            Some(source) => Some(source.as_ref()),
            None => None,
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::BrokenPipe => ErrorKind::OutputClosed,
            _ => ErrorKind::Other,
        };
        Self::of_kind(kind, &error).with_source(error)
    }
}

/// The two things that are done with another library's error: report it, or log it and go on.
pub(crate) trait ResultExt<T, E> {
    /// Turns the error into an [`Error`] that reads `{failure}: {error}`.
    fn context(self, failure: impl fmt::Display) -> Result<T>
    where
        E: std::error::Error + Send + Sync + 'static;

    /// Returns the value, or logs `{failure}: {error}` at the debug level and returns `None`.
    ///
    /// This is for errors that the caller can do without. `-v` shows them.
    fn ok_or_debug(self, failure: impl fmt::Display) -> Option<T>
    where
        E: fmt::Display;
}

impl<T, E> ResultExt<T, E> for Result<T, E> {
    fn context(self, failure: impl fmt::Display) -> Result<T>
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        self.map_err(|error| Error::new(format!("{failure}: {error}")).with_source(error))
    }

    fn ok_or_debug(self, failure: impl fmt::Display) -> Option<T>
    where
        E: fmt::Display,
    {
        self.inspect_err(|error| log::debug!("{failure}: {error}")).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::error::Error as _;

    fn fail_with(errno: i32) -> Error {
        Err::<(), _>(io::Error::from_raw_os_error(errno)).context("cannot read x").unwrap_err()
    }

    #[test]
    fn an_io_error_keeps_its_errno_and_sets_the_kind() {
        let error = fail_with(libc::EACCES).with_remedy("Use sudo.");
        assert_eq!(error.to_string(), "cannot read x: Permission denied (os error 13)\nUse sudo.");
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
        let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.raw_os_error(), Some(libc::EACCES));
        assert_eq!(fail_with(libc::ENOENT).kind(), ErrorKind::NotFound);
        assert_eq!(fail_with(libc::EIO).kind(), ErrorKind::Other);
    }

    #[test]
    fn a_closed_pipe_is_harmless_only_where_nothing_was_said_about_it() {
        let bare = Error::from(io::Error::from_raw_os_error(libc::EPIPE));
        assert_eq!(bare.kind(), ErrorKind::OutputClosed);
        assert_eq!(fail_with(libc::EPIPE).kind(), ErrorKind::Other);
    }
}
