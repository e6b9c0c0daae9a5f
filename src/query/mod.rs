//! One pass over recordings that gives resolved samples, and the keys, filters and grouping on top of it.

mod backlog;
mod filter;
mod findings;
mod functions;
mod generations;
mod identity;
mod inputs;
mod keys;
mod profile;
mod scan;
mod segment;
mod table;
mod tracepoint;
mod when;

pub use backlog::{Backlog, KeptSample};
pub use filter::{Filter, NamespacePattern, Window, names};
pub use findings::{EventFindings, Findings, GapEntry};
pub use identity::Identity;
pub use inputs::Inputs;
pub use keys::{Key, Value};
pub use profile::{Branch, Frames, Profile};
pub use scan::{Hit, Visitor, scan};
pub use segment::Segment;
pub use table::{Buckets, EventTable, Row, Tabulator};
pub use tracepoint::TracepointFormat;
pub use when::Calendar;
