//! Bare names for people, made when a recording is read.

use super::table::LONGEST_NAME;
use crate::text;
use std::fmt::{self, Write};

/// Refuses to grow without end, as a forged name can make a demangler's output do.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > 4 * LONGEST_NAME {
            Err(fmt::Error)
        } else {
            self.0.write_str(text)
        }
    }
}

fn rust_or_cpp(name: &str) -> Option<String> {
    let mut bare = Bounded(String::new());
    match rustc_demangle::try_demangle(name) {
        Ok(symbol) => write!(bare, "{symbol:#}").ok()?,
        // A clone's suffix, such as `.cold` or `.isra.0`, is no part of the function's name.
        Err(_) => cpp_demangle::Symbol::new(name.split('.').next()?)
            .ok()?
            .structured_demangle(
                &mut bare,
                &cpp_demangle::DemangleOptions::new().no_params().no_return_type(),
            )
            .ok()?,
    }
    // An empty parameter pack leaves its comma behind.
    Some(bare.0.replace(", >", ">"))
}

/// A symbol of an ELF file or the kernel, without parameters, hash or version.
pub fn demangle(name: &[u8]) -> String {
    let name = text::from_bytes(name);
    let (name, stub) = name.strip_suffix("@plt").map_or((&*name, ""), |name| (name, "@plt"));
    // Go has `@` inside paths, which always have more after the version.
    let is_version =
        |version: &str| version.starts_with(|c: char| c == '@' || c.is_ascii_uppercase());
    let name = name
        .split_once('@')
        .filter(|(_, version)| is_version(version))
        .map_or(name, |(name, _)| name);
    let is_mangled = name.starts_with("_Z") || name.starts_with("_R");
    is_mangled.then(|| rust_or_cpp(name)).flatten().unwrap_or_else(|| name.into()) + stub
}
