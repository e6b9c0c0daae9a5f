//! Turning the kernel's sideband records into the tracker's events.

use crate::binaries::{Image, ImageRef};
use crate::model::TaskId;
use crate::records::{RawMapping, RecordBody, Sideband, namespace_inodes};
use crate::track::{Mapping, TrackerEvent};

/// Returns the event that a record stands for, if the tracker has one for it.
///
/// For an MMAP2 record, `to_mapping` is given the thread that wrote it, and chooses the image.
pub fn to_tracker_event(
    record: Sideband<'_>,
    to_mapping: impl FnOnce(TaskId, RawMapping<'_>) -> Mapping<ImageRef>,
) -> Option<TrackerEvent<ImageRef>> {
    let event = match record.body {
        RecordBody::Fork { task, parent } => TrackerEvent::Fork { task, parent },
        RecordBody::Exit { task, .. } => TrackerEvent::Exit { task },
        RecordBody::Comm { task, is_exec } => {
            TrackerEvent::Comm { task, name: record.bytes.into(), is_exec }
        }
        RecordBody::Namespaces { task, is_fork } => TrackerEvent::Namespaces {
            task,
            inodes: namespace_inodes(record.bytes).collect(),
            is_fork,
        },
        RecordBody::Mmap { task, .. } => {
            TrackerEvent::Mmap { pid: task.pid, mapping: to_mapping(task, record.mapping()?) }
        }
        RecordBody::KernelSymbol { start, size, is_removed: true } => {
            TrackerEvent::KernelUnmap { start, end: start.saturating_add(size) }
        }
        RecordBody::KernelSymbol { start, size, is_removed: false } => {
            TrackerEvent::KernelMap(Image::generated_mapping(record.bytes, start, size))
        }
        RecordBody::Cgroup { .. }
        | RecordBody::Lost { .. }
        | RecordBody::LostSamples { .. }
        | RecordBody::Throttle { .. } => return None,
    };
    Some(event)
}
