//! Decodes a tracepoint's payload by the format that was recorded with it.

use crate::format::entries::EventInfo;
use crate::text;
use serde_json::{Map, Value};
use tracepoint_decode::{PerfByteReader, PerfEventFormat, PerfFieldArray, PerfFieldFormat};

pub struct TracepointFormat(PerfEventFormat);

fn integer(bytes: &[u8], signed: bool) -> Value {
    let unsigned = bytes.iter().rfold(0_u64, |value, &byte| value << 8 | u64::from(byte));
    let spare_bits = 64 - 8 * bytes.len() as u32;
    if signed { ((unsigned << spare_bits) as i64 >> spare_bits).into() } else { unsigned.into() }
}

fn decode(field: &PerfFieldFormat, bytes: &[u8]) -> Value {
    let (declaration, signed) = (field.field(), field.signed() == Some(true));
    let is_pointer = declaration.contains('*');
    match (field.array(), bytes.len()) {
        // Many JSON readers hold numbers as doubles, which would round an address.
        (PerfFieldArray::None, 1..=8) => match integer(bytes, signed && !is_pointer) {
            Value::Number(number) if is_pointer || number.as_u64() > Some(1 << 53) => {
                format!("{:#x}", number.as_u64().unwrap_or(0)).into()
            }
            number => number,
        },
        _ if declaration.contains("char") && !declaration.contains("unsigned") && !is_pointer => {
            text::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
        }
        _ if (2..=8).contains(&field.element_size()) => bytes
            .chunks_exact(field.element_size().into())
            .map(|element| integer(element, signed))
            .collect(),
        _ => text::hex(bytes).into(),
    }
}

impl TracepointFormat {
    pub fn of(event: &EventInfo) -> Option<Self> {
        // The format comes from the file, and the parser was written for the kernel's: a second list of fields trips it.
        let (text, is_list) = (event.format.split("\nprint fmt:").next()?, |line: &&str| {
            line.trim_start().starts_with("format:")
        });
        if text.split(['\n', '\r']).filter(is_list).count() != 1 {
            return None;
        }
        std::panic::catch_unwind(|| PerfEventFormat::parse(true, "", text)).ok().flatten().map(Self)
    }

    /// The event's own fields, in their order. One that the payload does not hold is null.
    pub fn fields(&self, payload: &[u8]) -> Map<String, Value> {
        let value = |field: &PerfFieldFormat| {
            field
                .get_field_bytes(payload, PerfByteReader::new(false))
                .map_or(Value::Null, |bytes| decode(field, bytes))
        };
        self.0
            .fields()
            .iter()
            .skip(self.0.common_field_count())
            .map(|field| (field.name().to_owned(), value(field)))
            .collect()
    }
}
