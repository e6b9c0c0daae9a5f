//! The one error type: what went wrong, and what to do about it.

use std::fmt;

/// A failure, with its cause and, where one is known, its remedy.
#[derive(Debug, Clone)]
pub struct Error {
    cause: String,
    remedy: Option<String>,
    class: Class,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Failure,
    /// The caller asked for something that makes no sense on any host.
    Usage,
    /// Whoever read the output has gone, which is not worth a message.
    ClosedPipe,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(cause: impl fmt::Display) -> Self {
        Self { cause: cause.to_string(), remedy: None, class: Class::Failure }
    }

    pub(crate) fn usage(cause: impl fmt::Display) -> Self {
        Self { class: Class::Usage, ..Self::new(cause) }
    }

    pub(crate) fn remedy(self, remedy: impl fmt::Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    pub(crate) fn into_parts(self) -> (String, Option<String>) {
        (self.cause, self.remedy)
    }

    pub(crate) fn class(&self) -> Class {
        self.class
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)?;
        self.remedy.iter().try_for_each(|remedy| write!(formatter, "\n{remedy}"))
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let class = if error.kind() == std::io::ErrorKind::BrokenPipe {
            Class::ClosedPipe
        } else {
            Class::Failure
        };
        Self { class, ..Self::new(error) }
    }
}

/// Says what was being done when a foreign error happened.
pub(crate) trait Context<T> {
    fn context(self, doing: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> Context<T> for Result<T, E> {
    fn context(self, doing: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::new(format!("{doing}: {error}")))
    }
}
