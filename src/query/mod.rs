//! Selecting samples from recordings, and adding them up.
//!
//! [`scan()`] reads the inputs once, and passes each sample that a [`Filter`] accepts to a
//! [`Visitor`], as a [`SampleRef`]. Every reading command is a visitor:
//!
//! - The [`Aggregator`] groups samples by the values of some [`Key`]s and by their stacks, and
//!   gives a [`Profile`]. That holds no id of any segment, and profiles can be merged. Exports take
//!   it as it is. For `report` and `top`, [`tabulate`] turns it into sorted [`ReportRow`]s.
//! - [`write_in_time_order`] sorts samples and all other records by time, for `dump`.
//! - [`ContainerList`] and [`SymbolCoverage`] are the queries of `containers` and `info`.
//! - [`diff`] compares two profiles.
//! - [`stats`] adds up counters, and [`why`] draws conclusions from counters, waits and samples.
//!
//! [`scan_in_parallel`] does the same on all cores, for visitors whose results can be joined.
//!
//! Nothing here prints. That is the job of [`view`](crate::view).

mod aggregator;
mod buckets;
mod call_tree;
mod containers;
pub mod diff;
mod filter;
mod hardships;
mod keys;
mod line_coverage;
mod merge;
mod ordered;
mod parallel;
mod patterns;
mod profile;
mod profile_builder;
mod row_selection;
mod rows;
mod scan;
mod selector;
mod sort_keys;
mod spill;
mod stack_tree;
pub mod stats;
mod summarizer;
mod symbol_coverage;
#[cfg(test)]
mod tests;
#[cfg(feature = "top")]
pub mod top;
mod visitor;
mod waits;
pub mod why;

pub use aggregator::{Aggregated, Aggregator, aggregate, aggregate_with_counters};
pub use buckets::TimeBuckets;
pub use call_tree::CallTreeNode;
pub use containers::{ContainerList, ContainerRun};
pub use filter::{Filter, NameFilter, Source, TimeWindow};
pub use keys::{Key, KeyValue};
pub use merge::write_in_time_order;
#[cfg(feature = "export")]
pub use ordered::TaskEventFilter;
pub use ordered::{Record, TimedRecord};
pub use parallel::{JoinableVisitor, scan_in_parallel};
pub use patterns::{LabelPattern, NamespacePattern, matches_container};
#[cfg(feature = "export")]
pub use profile::{BinaryIdentity, Entry, Frame, FrameIndex, NodeIndex, TaskIndex};
pub use profile::{Grouping, Profile, StackDetail, Weight};
pub use row_selection::{RowOrder, RowSelection};
pub use rows::{EventTable, ReportRow, RowOptions, tabulate};
pub use scan::scan;
pub use sort_keys::SortKeys;
pub use symbol_coverage::{SamplesByBinary, SymbolCoverage};
pub use visitor::{Detail, OwnedSample, SampleRef, Visitor};
pub use waits::BusyWaits;
