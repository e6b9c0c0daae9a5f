//! The records of source lines and inlined functions.

use super::input::{Input, assert_exhausted};
use serde_json::{Map, Value};
use std::collections::HashMap;

struct SourceFrame {
    caller: u64,
    function: u64,
    file: u64,
    line: u64,
}

/// The source names, source frames and lines of one segment.
#[derive(Default)]
pub struct SourceLines {
    names: HashMap<u64, String>,
    frames: HashMap<u64, SourceFrame>,
    /// By binary and offset.
    innermost_frames: HashMap<[u64; 2], u64>,
}

impl SourceLines {
    pub fn decode_names(&mut self, body: &mut Input<'_>) {
        let [first_id, count] = [body.num(), body.num()];
        let [column] = body.columns();
        let names = column.rest().strip_suffix(&[0]).unwrap().split(|&byte| byte == 0);
        assert_eq!(names.clone().count() as u64, count);
        for (id, name) in (first_id..).zip(names) {
            self.names.insert(id, String::from_utf8_lossy(name).into());
        }
    }

    pub fn decode_frames(&mut self, body: &mut Input<'_>) {
        let [first_id, count] = [body.num(), body.num()];
        let [mut callers, mut functions, mut files, mut lines] = body.columns();
        for id in first_id..first_id + count {
            let distance = callers.varint();
            let frame = SourceFrame {
                caller: if distance == 0 { 0 } else { id - distance },
                function: functions.varint(),
                file: files.varint(),
                line: lines.varint(),
            };
            self.frames.insert(id, frame);
        }
        assert_exhausted([callers, functions, files, lines]);
    }

    pub fn decode_lines(&mut self, body: &mut Input<'_>) {
        let binary = body.num();
        assert!(body.byte() <= 4, "the page has no such reason");
        let count = body.num();
        let [mut offsets, mut frames] = body.columns();
        let [mut offset, mut frame] = [0, 0];
        for _ in 0..count {
            offset = offsets.zigzag_from(offset);
            frame = frames.zigzag_from(frame);
            self.innermost_frames.insert([binary, offset], frame);
        }
        assert_exhausted([offsets, frames]);
    }

    /// Adds the fields `file`, `line` and `inlined` to the frame of `dump` at a location.
    pub fn describe(&self, binary: u64, offset: u64, dumped: &mut Value) {
        let Some(id) = self.innermost_frames.get(&[binary, offset]) else { return };
        let mut frame = &self.frames[id];
        let mut inlined = Vec::new();
        while frame.caller != 0 {
            let mut fields = self.place(frame);
            let name = self.names.get(&frame.function).map_or("[inlined]", String::as_str);
            fields.insert("sym".into(), name.into());
            inlined.push(Value::from(fields));
            frame = &self.frames[&frame.caller];
        }
        dumped.as_object_mut().unwrap().extend(self.place(frame));
        if !inlined.is_empty() {
            dumped["inlined"] = inlined.into();
        }
    }

    fn place(&self, frame: &SourceFrame) -> Map<String, Value> {
        let mut fields = Map::new();
        if frame.file != 0 {
            fields.insert("file".into(), self.names[&frame.file].as_str().into());
        }
        if frame.line != 0 {
            fields.insert("line".into(), frame.line.into());
        }
        fields
    }
}
