//! The ids by which a recording's records refer to each other.
//!
//! But for [`SegmentId`] and [`RunId`], an id has a meaning only within its segment, and 0, which
//! is the default, stands for something unknown.

use crate::model::{EventId, StackEnd, Truncation, id_types};

id_types! {
    /// One run of the recorder, from its start to its stop. The number is random.
    RunId(u64);

    /// A segment. A run counts its segments up from a random number.
    SegmentId(u64);

    /// A [`Comm`](super::records::Comm) of a segment.
    CommId(u32);

    /// A [`NamespaceSet`](super::records::NamespaceSet) of a segment.
    NamespaceSetId(u32);

    /// A [`Cgroup`](super::records::Cgroup) of a segment. It is not the kernel's id.
    CgroupId(u32);

    /// A [`TaskContext`](super::records::TaskContext) of a segment.
    ContextId(u32);

    /// A [`Binary`](super::records::Binary) of a segment.
    BinaryId(u32);

    /// A [`Location`](super::Location) of a segment.
    LocationId(u32);

    /// A stack of a segment: one of the three empty ones, or a [`StackNode`](super::StackNode).
    StackId(u32);

    /// A [`SourceName`](super::SourceName) of a segment.
    SourceNameId(u32);

    /// A [`SourceFrame`](super::SourceFrame) of a segment.
    SourceFrameId(u32);

    /// A [`WaitContext`](super::WaitContext) of a segment.
    WaitContextId(u32);
}

/// An id that an [`IdTable`](super::id_table::IdTable) can be indexed by.
pub trait TableId: Copy {
    /// Returns the id as a plain number.
    fn number(self) -> u32;
}

macro_rules! impl_table_id {
    ($($name:ident),*) => {$(
        impl TableId for $name {
            #[inline]
            fn number(self) -> u32 {
                self.0
            }
        }
    )*};
}

impl_table_id!(
    EventId,
    CommId,
    NamespaceSetId,
    CgroupId,
    ContextId,
    BinaryId,
    LocationId,
    StackId,
    WaitContextId
);
impl_table_id!(SourceNameId, SourceFrameId);

impl CgroupId {
    /// The id of a cgroup that is not known.
    pub const UNKNOWN: Self = Self(0);
}

impl BinaryId {
    /// The binary of an address that is in no known mapping.
    pub const UNKNOWN: Self = Self(0);
}

impl LocationId {
    /// The id of a location that is not known.
    pub const UNKNOWN: Self = Self(0);
}

impl StackId {
    /// The highest id of an empty stack. Stacks with frames have higher ones.
    pub const LAST_EMPTY: Self = Self(2);

    /// Returns the empty stack from which all stacks with this kind of outer end descend.
    pub const fn empty(end: StackEnd) -> Self {
        match end {
            StackEnd::Unknown => Self(0),
            StackEnd::Complete => Self(1),
            StackEnd::Truncated(_) => Self::LAST_EMPTY,
        }
    }

    /// Returns the caller to give the encoder for the outermost frame of a stack with this end.
    ///
    /// For a known cause of truncation, that is an id which is never written. It keeps stacks with
    /// the same frames and different causes apart.
    pub fn outside(end: StackEnd) -> Self {
        match end {
            StackEnd::Truncated(Truncation(cause @ 1..)) => Self(u32::MAX - u32::from(cause)),
            _ => Self::empty(end),
        }
    }

    /// Returns the cause that [`Self::outside`] has put in it, if any.
    pub(super) fn truncation(self) -> Option<Truncation> {
        u8::try_from(u32::MAX - self.0).ok().map(Truncation)
    }
}
