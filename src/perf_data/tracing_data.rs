//! The tracing data of a perf.data, which holds the `format` file of each recorded tracepoint.

use super::constants::TRACING_MAGIC;
use super::events::RecordedEvents;
use super::header::bounded_text;
use crate::records::Cursor;

const MAX_FORMAT_BYTES: usize = 16 << 10;

/// Reads a string and its NUL.
fn take_c_string<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    cursor.take(cursor.peek_c_string().len() as u64 + 1)
}

/// Reads a file's size and then its contents.
fn take_file<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let size = cursor.u64()?;
    cursor.take(size)
}

/// Gives the tracepoints among `events` their names and formats. Returns `None` where it is cut.
pub fn read_tracing_data(data: &[u8], events: &mut RecordedEvents) -> Option<()> {
    let mut cursor = Cursor::new(data.strip_prefix(TRACING_MAGIC)?);
    let _version = take_c_string(&mut cursor)?;
    let _byte_order_and_sizes = cursor.take(6)?;
    // `header_page` and `header_event` describe ftrace's own buffer.
    for _ in 0..2 {
        take_c_string(&mut cursor)?;
        take_file(&mut cursor)?;
    }
    read_group(&mut cursor, "ftrace", events)?;
    for _ in 0..cursor.u32()? {
        let group = bounded_text(take_c_string(&mut cursor)?);
        read_group(&mut cursor, &group, events)?;
    }
    Some(())
}

/// Reads the formats of one group of tracepoints, such as `sched`.
fn read_group(cursor: &mut Cursor<'_>, group: &str, events: &mut RecordedEvents) -> Option<()> {
    for _ in 0..cursor.u32()? {
        let format = String::from_utf8_lossy(take_file(cursor)?);
        let value_of = |key: &str| format.lines().take(2).find_map(|line| line.strip_prefix(key));
        let name = value_of("name: ")?;
        let id = value_of("ID: ")?.parse().ok()?;
        if format.len() <= MAX_FORMAT_BYTES {
            events.describe_tracepoint(id, &format!("{group}:{name}"), &format);
        }
    }
    Some(())
}
