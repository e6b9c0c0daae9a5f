//! Which of a stack's native and managed frames a command sees: its [`FrameView`].
//!
//! A recording has both. The table of stacks is rewritten once for each segment, so that no query
//! needs to know about either. Each stack keeps its id.

use crate::format::records::BinaryKind;
use crate::format::{Dictionary, LocationId, StackId, StackNode, managed};
use crate::model::{Language, MissingFrames, Truncation};

/// The frames that stacks are read with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FrameView {
    /// Managed frames, in place of their runtime's own.
    #[default]
    Managed,
    /// The same, with the stacks of the file kept beside them for a copy.
    Copying,
    Both,
    /// Only the frames of machine code.
    #[cfg_attr(not(feature = "export"), expect(dead_code))]
    Native,
}

/// Whether a stack in a runtime has its managed frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ManagedStatus {
    Named(Language),
    Missing(MissingFrames),
}

/// What a location is to a view.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Managed(ManagedStatus),
    RuntimeCode,
    Other,
}

/// A stack after it has been rewritten.
#[derive(Clone, Copy)]
struct Rewritten {
    /// The stack that has its frames, which is itself unless its innermost one is left out.
    shown: StackId,
    /// The same without the runtime's own frames at its inner end.
    outside_runtime: StackId,
    /// Why its outermost frames are missing.
    truncation: Option<Truncation>,
    status: Option<ManagedStatus>,
}

fn role_of(dictionary: &Dictionary, location: LocationId) -> Option<Role> {
    let location = dictionary.locations.get(location)?;
    let binary = dictionary.binaries.get(location.binary)?;
    if binary.kind != BinaryKind::MANAGED {
        return dictionary.runtime_code.contains(&binary.id).then_some(Role::RuntimeCode);
    }
    let language =
        Language::ALL.into_iter().find(|it| it.binary_path().as_bytes() == binary.path)?;
    let missing = managed::missing_at(language, location.offset);
    Some(Role::Managed(missing.map_or(ManagedStatus::Named(language), ManagedStatus::Missing)))
}

impl FrameView {
    /// Rewrites the stacks of `dictionary`, and returns the status of each, by its index. The list
    /// is empty if the segment has no runtime.
    pub fn apply(self, dictionary: &mut Dictionary) -> Vec<Option<ManagedStatus>> {
        if dictionary.binaries.entries().iter().all(|binary| binary.kind != BinaryKind::MANAGED) {
            return Vec::new();
        }
        if self == Self::Copying {
            dictionary.stored_stacks = Some(dictionary.stacks.entries().into());
            return Self::Managed.apply(dictionary);
        }
        let ids: Vec<StackId> = dictionary.stacks.ids().map(StackId).collect();
        let mut stacks: Vec<Rewritten> = Vec::with_capacity(ids.len());
        for (index, id) in ids.into_iter().enumerate() {
            let node = dictionary.stacks.entries()[index];
            let caller = match dictionary.stacks.index(node.caller) {
                Some(caller) => stacks[caller],
                None => Rewritten {
                    shown: node.caller,
                    outside_runtime: node.caller,
                    truncation: dictionary.truncations.get(&id).copied(),
                    status: None,
                },
            };
            let role = role_of(dictionary, node.location).unwrap_or(Role::Other);
            let is_in_managed = matches!(caller.status, Some(ManagedStatus::Named(_)));
            let new_caller = match (role, self) {
                (Role::Managed(ManagedStatus::Missing(_)), _)
                | (Role::Managed(_), Self::Native) => None,
                (Role::RuntimeCode, Self::Managed) if is_in_managed => None,
                (Role::Managed(_), Self::Managed) => Some(caller.outside_runtime),
                _ => Some(caller.shown),
            };
            let new_node = match new_caller {
                Some(caller) => Some(StackNode { caller, ..node }),
                None => dictionary.stacks.get(caller.shown).copied(),
            };
            let unknown = StackNode { caller: caller.shown, location: LocationId::UNKNOWN };
            let new_node = new_node.unwrap_or(unknown);
            dictionary.stacks.entries_mut()[index] = new_node;
            if let Some(cause) =
                caller.truncation.filter(|_| new_node.caller <= StackId::LAST_EMPTY)
            {
                dictionary.truncations.insert(id, cause);
            }
            let is_outside_runtime = new_caller.is_some() && role != Role::RuntimeCode;
            stacks.push(Rewritten {
                shown: if new_caller.is_some() { id } else { caller.shown },
                outside_runtime: if is_outside_runtime { id } else { caller.outside_runtime },
                truncation: caller.truncation,
                status: if let Role::Managed(status) = role { Some(status) } else { caller.status },
            });
        }
        stacks.into_iter().map(|stack| stack.status).collect()
    }
}
