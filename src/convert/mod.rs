//! Exports for other tools.

#[cfg(feature = "export")]
pub mod export;
