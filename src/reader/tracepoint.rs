//! Decoding a tracepoint's payload by the `format` file that was recorded with its event.
//!
//! A [`TracepointFormat`] turns a payload into [`TracepointFields`], each with a [`FieldValue`].

use crate::util::{text, uint_from_le};
use indexmap::IndexMap;
use serde::Serialize;
use tracepoint_decode::{PerfByteReader, PerfEventFormat, PerfFieldArray, PerfFieldFormat};

/// The largest integer that is shown as a number. A larger positive scalar becomes hexadecimal
/// text. Many JSON readers hold numbers as doubles, which would round it.
const MAX_EXACT_INTEGER: i128 = 1 << 53;

/// A tracepoint's own fields by name, in the order of its format. The `common_` ones are left out.
pub type TracepointFields<'a> = IndexMap<&'a str, FieldValue>;

/// The value of one field of a tracepoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum FieldValue {
    /// The payload is too short to hold it.
    Missing,
    /// A signed or an unsigned integer of up to 64 bits.
    Integer(i128),
    Array(Vec<i128>),
    /// A string, or the hexadecimal digits of a pointer, a large number or other bytes.
    Text(String),
}

impl FieldValue {
    /// Returns it as the value of a sort key.
    pub fn to_text(&self) -> Option<String> {
        match self {
            Self::Missing => None,
            Self::Integer(number) => Some(number.to_string()),
            Self::Array(numbers) => Some(format!("{numbers:?}")),
            Self::Text(text) => Some(text.clone()),
        }
    }
}

/// The layout of one tracepoint's payloads.
pub struct TracepointFormat(PerfEventFormat);

impl TracepointFormat {
    /// Parses the text of a `format` file, or returns `None` if it is not one.
    pub fn parse(format: &str) -> Option<Self> {
        // The parser was written for the kernel's text, and this comes from a recording. A second
        // list of fields is known to make it panic, and other text might.
        let layout = format.split("\nprint fmt:").next()?;
        let starts_field_list = |line: &&str| line.trim_start().starts_with("format:");
        if layout.split(['\n', '\r']).filter(starts_field_list).count() != 1 {
            return None;
        }
        let long_is_64_bits = true;
        let parsed =
            std::panic::catch_unwind(|| PerfEventFormat::parse(long_is_64_bits, "", layout));
        parsed.ok().flatten().map(Self)
    }

    /// Returns the fields in one sample's payload.
    pub fn decode(&self, payload: &[u8]) -> TracepointFields<'_> {
        let is_big_endian = false;
        let mut fields = TracepointFields::new();
        for field in self.0.fields().iter().skip(self.0.common_field_count()) {
            let value = match field.get_field_bytes(payload, PerfByteReader::new(is_big_endian)) {
                Some(bytes) => decode_field(field, bytes),
                None => FieldValue::Missing,
            };
            fields.insert(field.name(), value);
        }
        fields
    }
}

/// Returns the value in a field's `bytes`, by the field's C declaration.
fn decode_field(field: &PerfFieldFormat, bytes: &[u8]) -> FieldValue {
    let declaration = field.field();
    let is_signed = field.signed() == Some(true);
    let is_pointer = declaration.contains('*');
    let is_scalar = matches!(field.array(), PerfFieldArray::None) && (1..=8).contains(&bytes.len());
    let is_string =
        declaration.contains("char") && !declaration.contains("unsigned") && !is_pointer;

    if is_scalar {
        let value = decode_integer(bytes, is_signed && !is_pointer);
        if is_pointer || value > MAX_EXACT_INTEGER {
            FieldValue::Text(format!("{value:#x}"))
        } else {
            FieldValue::Integer(value)
        }
    } else if is_string {
        FieldValue::Text(text::from_bytes(text::until_nul(bytes)).into())
    } else if (2..=8).contains(&field.element_size()) {
        let elements = bytes.chunks_exact(field.element_size().into());
        FieldValue::Array(elements.map(|element| decode_integer(element, is_signed)).collect())
    } else {
        FieldValue::Text(text::hex(bytes))
    }
}

/// Returns the integer in one to eight little-endian `bytes`.
fn decode_integer(bytes: &[u8], is_signed: bool) -> i128 {
    let unsigned = uint_from_le(bytes);
    if !is_signed {
        return unsigned.into();
    }
    let unused_bits = 64 - 8 * bytes.len() as u32;
    ((unsigned << unused_bits) as i64 >> unused_bits).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: &str = "name: example\nID: 1\nformat:\n\
        \tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n\n\
        \tfield:short delta;\toffset:2;\tsize:2;\tsigned:1;\n\
        \tfield:char comm[4];\toffset:4;\tsize:4;\tsigned:0;\n\
        \tfield:void * ptr;\toffset:8;\tsize:8;\tsigned:0;\n\
        \tfield:u16 ports[2];\toffset:16;\tsize:4;\tsigned:0;\n\
        \tfield:int beyond;\toffset:20;\tsize:4;\tsigned:1;\n\n\
        print fmt: \"\"\n";

    #[test]
    fn each_field_is_decoded_by_its_declaration() {
        let payload = [&[1, 0, 0xfe, 0xff][..], b"sh\0x", &16_u64.to_le_bytes(), &[80, 0, 0, 1]];
        let format = TracepointFormat::parse(FORMAT).unwrap();
        assert_eq!(
            serde_json::to_string(&format.decode(&payload.concat())).unwrap(),
            r#"{"delta":-2,"comm":"sh","ptr":"0x10","ports":[80,256],"beyond":null}"#
        );
    }

    #[test]
    fn text_without_exactly_one_list_of_fields_is_refused() {
        assert!(TracepointFormat::parse("").is_none());
        assert!(TracepointFormat::parse(&format!("format:\n{FORMAT}")).is_none());
    }
}
