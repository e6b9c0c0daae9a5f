//! Turning a symbol into the bare name that reports show. This happens when a recording is read.

use super::table::MAX_NAME_BYTES;
use crate::util::text;
use cpp_demangle::DemangleOptions;
use std::fmt::{self, Write};

/// A string that refuses to grow without end, as a forged name can make a demangler's output do.
#[derive(Default)]
struct BoundedString(String);

impl Write for BoundedString {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > 4 * MAX_NAME_BYTES {
            Err(fmt::Error)
        } else {
            self.0.write_str(text)
        }
    }
}

/// Returns a symbol of an ELF file or of the kernel without its parameters, hash or version.
pub fn demangle(symbol: &[u8]) -> String {
    let symbol = text::from_bytes(symbol);
    match symbol.strip_suffix("@plt") {
        Some(target) => demangle_text(target) + "@plt",
        None => demangle_text(&symbol),
    }
}

fn demangle_text(symbol: &str) -> String {
    // A version follows as `@GLIBC_2.14` or `@@GLIBC_2.14`. Go has `@v1.2.3` inside its paths.
    let name = match symbol.split_once('@') {
        Some((name, version))
            if version.starts_with(|c: char| c == '@' || c.is_ascii_uppercase()) =>
        {
            name
        }
        _ => symbol,
    };
    if name.starts_with("_Z") || name.starts_with("_R") {
        demangle_rust_or_cpp(name).unwrap_or_else(|| name.into())
    } else {
        name.into()
    }
}

fn demangle_rust_or_cpp(name: &str) -> Option<String> {
    let mut bare = BoundedString::default();
    if let Ok(symbol) = rustc_demangle::try_demangle(name) {
        write!(bare, "{symbol:#}").ok()?;
    } else {
        // The suffix of a clone, such as `.cold` or `.isra.0`, is no part of the function's name.
        let symbol = cpp_demangle::Symbol::new(name.split('.').next()?).ok()?;
        symbol
            .structured_demangle(&mut bare, &DemangleOptions::new().no_params().no_return_type())
            .ok()?;
    }
    // An empty parameter pack leaves its comma behind.
    Some(bare.0.replace(", >", ">"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_bare() {
        for [symbol, bare] in [
            ["_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"],
            ["_RNvCs1234_7mycrate3foo", "mycrate::foo"],
            ["_ZN2v88internal4Heap7CollectEiPKc.cold", "v8::internal::Heap::Collect"],
            ["_Z3maxIiET_S0_S0_", "max<int>"],
            ["_Znwm@plt", "operator new@plt"],
            ["memcpy@@GLIBC_2.14", "memcpy"],
            ["main.(*Server).handle.func1", "main.(*Server).handle.func1"],
            ["_Zbroken", "_Zbroken"],
        ] {
            assert_eq!(demangle(symbol.as_bytes()), bare);
        }
    }
}
