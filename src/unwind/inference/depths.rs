//! The depth of the stack at each instruction: the bytes between its stack pointer and its
//! function's return address.
//!
//! An instruction and its successor differ in depth by what the first pushes. That ties
//! instructions into groups with known differences. The depth is zero at a function's start and at
//! its return, which fixes a whole group. A group in which two of these facts disagree has no
//! depths.
//!
//! A call may not return, and then what follows it is unrelated. So those ties are made last, and
//! only where they fit what is known, and the ABI's rule that calls are aligned to 16 bytes.

use super::decode::{Code, Flow, FramePointerEffect, StackEffect};

/// Returns whether a call at this depth has the alignment that the ABI demands.
fn is_aligned_call(depth: i64) -> bool {
    depth.rem_euclid(16) == 8
}

/// An instruction's place in its group, which is a tree.
#[derive(Clone, Copy)]
struct Link {
    parent: u32,
    /// Its depth less that of its parent.
    difference: i32,
}

/// What is known about a group. Depths and differences are those of its root.
#[derive(Clone, Copy, Default)]
struct Group {
    depth: Option<i32>,
    /// The depth of one of its calls less that of the root, modulo 16.
    call_difference: Option<u8>,
    is_contradictory: bool,
    /// Whether control can leave it, other than through a call.
    has_exit: bool,
}

/// An instruction's root, and its depth less that of the root.
#[derive(Clone, Copy)]
struct Position {
    root: usize,
    difference: i64,
}

/// The depths of all instructions of some [`Code`].
pub struct Depths {
    links: Vec<Link>,
    /// Indexed by roots.
    groups: Vec<Group>,
    /// Whether a direct call leads to the instruction.
    is_called: Vec<bool>,
    /// Whether another instruction of its function is known to lead to it.
    is_reached: Vec<bool>,
    is_returning_call: Vec<bool>,
}

impl Depths {
    /// Solves the depths of `code`.
    ///
    /// A first solution shows which functions never return, so that the second knows their calls.
    pub fn of(code: &Code) -> Self {
        let mut first = Self::solve(code, |_| true);
        let can_return: Vec<bool> =
            (0..code.instructions.len()).map(|index| first.has_exit(index)).collect();
        drop(first);
        Self::solve(code, |callee| can_return[callee])
    }

    /// `can_return` is given the index of a function's first instruction.
    fn solve(code: &Code, can_return: impl Fn(usize) -> bool) -> Self {
        let count = code.instructions.len();
        let mut depths = Self {
            links: (0..count as u32).map(|parent| Link { parent, difference: 0 }).collect(),
            groups: vec![Group::default(); count],
            is_called: vec![false; count],
            is_reached: vec![false; count],
            is_returning_call: vec![false; count],
        };
        for (index, instruction) in code.instructions.iter().enumerate() {
            if let Flow::Call(target) = instruction.flow {
                depths.groups[index].call_difference = Some(0);
                if let Some(callee) = target.and_then(|target| code.index_of(target)) {
                    depths.is_called[callee] = true;
                    depths.set_depth(callee, 0);
                }
            }
        }
        for index in 0..count {
            depths.add_certain_facts(code, index);
        }
        for index in 1..count {
            if depths.get(index).is_none() && depths.starts_with_prologue(code, index) {
                depths.set_depth(index, 0);
            }
        }
        let mut is_taken = vec![false; count];
        for index in code.taken_addresses.iter().filter_map(|&address| code.index_of(address)) {
            is_taken[index] = true;
        }
        // From the end, so that a function is tied to its own return before its predecessor's last
        // call is looked at.
        for index in (0..count).rev() {
            if let Flow::Call(target) = code.instructions[index].flow
                && target.and_then(|target| code.index_of(target)).is_none_or(&can_return)
                && let Some(next) = code.next(index)
                && !depths.is_called[next]
            {
                if depths.has_same_depth(index, next) {
                    depths.tie(index, next, 0);
                    depths.is_returning_call[index] = true;
                } else if depths.get(next).is_none()
                    && !code.instructions[next].is_padding
                    && !is_taken[next]
                {
                    // The callee may have popped its arguments, as V8's builtins do.
                    depths.is_reached[next] = true;
                    depths.is_returning_call[index] = true;
                }
            }
        }
        depths.start_functions_that_never_return(code, &is_taken);
        depths.reject_moved_return_addresses(code);
        depths
    }

    /// Returns the depth at an instruction, if it is known.
    pub fn get(&mut self, index: usize) -> Option<i64> {
        let Position { root, difference } = self.find(index);
        let group = self.groups[root];
        group.depth.filter(|_| !group.is_contradictory).map(|depth| i64::from(depth) + difference)
    }

    /// Returns whether a direct call leads to an instruction, so that a function starts there.
    pub fn is_called(&self, index: usize) -> bool {
        self.is_called[index]
    }

    /// Returns whether an instruction is a call after which its function goes on.
    pub fn is_returning_call(&self, index: usize) -> bool {
        self.is_returning_call[index]
    }

    fn has_exit(&mut self, index: usize) -> bool {
        let root = self.find(index).root;
        self.groups[root].has_exit
    }

    fn set_has_exit(&mut self, index: usize) {
        let root = self.find(index).root;
        self.groups[root].has_exit = true;
    }

    fn add_certain_facts(&mut self, code: &Code, index: usize) {
        let instruction = code.instructions[index];
        if matches!(instruction.flow, Flow::Return | Flow::JumpThroughSlot | Flow::ComputedJump)
            || !matches!(instruction.stack, StackEffect::Grow(_))
        {
            self.set_has_exit(index);
        }
        match instruction.flow {
            Flow::Return => self.set_depth(index, 0),
            Flow::JumpThroughSlot if !enters_lazy_binder(code, index) => self.set_depth(index, 0),
            Flow::Branch(target) | Flow::Jump(target) => match code.index_of(target) {
                Some(target) => self.follow(index, target, 0),
                // A jump to code that has a table is a tail call.
                None if !code.contains(target) => self.set_tail_call(index, 0),
                None => {}
            },
            _ => {}
        }
        if let Flow::Next | Flow::Branch(_) = instruction.flow
            && let Some(next) = code.next(index)
        {
            match instruction.stack {
                StackEffect::Grow(bytes) => self.follow(index, next, bytes.into()),
                StackEffect::Replace => self.is_reached[next] = true,
                StackEffect::GrowByUnknown => {
                    self.is_reached[next] = true;
                    let root = self.find(next).root;
                    self.groups[root].is_contradictory = true;
                }
            }
        }
    }

    /// Returns whether an instruction begins `push %rbp; mov %rsp, %rbp`, and no code leads to it.
    ///
    /// Such a function ends in `leave`, so its return says nothing about the depths before that.
    fn starts_with_prologue(&self, code: &Code, index: usize) -> bool {
        let effect = |index: usize| code.instructions[index].frame_pointer;
        effect(index) == FramePointerEffect::Push
            && (!self.is_reached[index] || code.instructions[index - 1].is_padding)
            && code.next(index).map(effect) == Some(FramePointerEffect::SetToStackPointer)
    }

    /// Notes that `to` runs after `from`, with a stack that is deeper by `bytes`.
    fn follow(&mut self, from: usize, to: usize, bytes: i64) {
        // Two functions stay two groups, so that a fault in one leaves the other its rules.
        if self.is_called[to] {
            self.set_tail_call(from, -bytes);
        } else {
            self.tie(from, to, bytes);
        }
    }

    /// Returns whether the instruction `next` can have the depth of the `call` before it.
    fn has_same_depth(&mut self, call: usize, next: usize) -> bool {
        match (self.get(call), self.get(next)) {
            (Some(before), Some(after)) => before == after,
            (None, Some(after)) => is_aligned_call(after),
            (_, None) => self.distance_to_call(next).is_none_or(|bytes| bytes % 16 == 0),
        }
    }

    /// Returns by how much, modulo 16, a call of an instruction's group is deeper than it.
    fn distance_to_call(&mut self, index: usize) -> Option<i64> {
        let Position { root, difference } = self.find(index);
        Some(i64::from(self.groups[root].call_difference?) - difference)
    }

    /// Fixes the groups that have neither a direct call to them nor a return, such as a thread's
    /// first function. Their first instruction is a function's start if that aligns their calls,
    /// or without calls, if its address is taken or it is a stub of the PLT.
    fn start_functions_that_never_return(&mut self, code: &Code, is_taken: &[bool]) {
        let count = code.instructions.len();
        let mut binder_roots = Vec::new();
        for index in (0..count).filter(|&index| enters_lazy_binder(code, index)) {
            binder_roots.push(self.find(index).root);
        }
        binder_roots.sort_unstable();
        for (index, &is_taken) in is_taken.iter().enumerate() {
            let root = self.find(index).root;
            let is_start = match self.distance_to_call(index) {
                Some(bytes) => is_aligned_call(bytes),
                None => is_taken || binder_roots.binary_search(&root).is_ok(),
            };
            if is_start && !self.is_reached[index] && self.groups[root].depth.is_none() {
                self.set_depth(index, 0);
            }
        }
    }

    /// Rejects the groups that pop their return address, and so may put it back elsewhere. A new
    /// thread has none, and pops its argument after it has cleared the frame pointer.
    fn reject_moved_return_addresses(&mut self, code: &Code) {
        let mut is_in_new_thread = false;
        for (index, instruction) in code.instructions.iter().enumerate() {
            match self.get(index) {
                Some(..0) if !is_in_new_thread => {
                    let root = self.find(index).root;
                    self.groups[root].is_contradictory = true;
                }
                Some(0) if instruction.frame_pointer == FramePointerEffect::Clear => {
                    is_in_new_thread = true
                }
                _ => is_in_new_thread &= matches!(instruction.flow, Flow::Next | Flow::Call(_)),
            }
        }
    }

    fn set_tail_call(&mut self, index: usize, depth: i64) {
        self.set_has_exit(index);
        self.set_depth(index, depth);
    }

    fn set_depth(&mut self, index: usize, depth: i64) {
        let Position { root, difference } = self.find(index);
        let group = &mut self.groups[root];
        match i32::try_from(depth - difference) {
            Ok(of_root) => group.is_contradictory |= *group.depth.get_or_insert(of_root) != of_root,
            Err(_) => group.is_contradictory = true,
        }
    }

    /// Joins the groups of two instructions, of which `to` is deeper by `bytes`.
    fn tie(&mut self, from: usize, to: usize, bytes: i64) {
        self.is_reached[to] = true;
        let kept = self.find(from);
        let joined = self.find(to);
        let difference = kept.difference + bytes - joined.difference;
        let Some(link_difference) =
            i32::try_from(difference).ok().filter(|_| kept.root != joined.root)
        else {
            self.groups[kept.root].is_contradictory |= difference != 0;
            return;
        };
        let old = self.groups[joined.root];
        self.links[joined.root] = Link { parent: kept.root as u32, difference: link_difference };
        let group = &mut self.groups[kept.root];
        group.is_contradictory |= old.is_contradictory;
        group.has_exit |= old.has_exit;
        let moved_call =
            old.call_difference.map(|call| (i64::from(call) + difference).rem_euclid(16) as u8);
        group.call_difference = group.call_difference.or(moved_call);
        if let Some(depth) = old.depth {
            self.set_depth(joined.root, depth.into());
        }
    }

    /// Returns an instruction's position, and shortens the way to its root for the next time.
    fn find(&mut self, mut index: usize) -> Position {
        let mut difference = 0;
        while self.links[index].parent as usize != index {
            let link = self.links[index];
            let above = self.links[link.parent as usize];
            let shortcut = Link {
                parent: above.parent,
                difference: link.difference.saturating_add(above.difference),
            };
            self.links[index] = shortcut;
            difference += i64::from(shortcut.difference);
            index = shortcut.parent as usize;
        }
        Position { root: index, difference }
    }
}

/// Returns whether an instruction is the jump at the head of a PLT, which follows a push. It is no
/// tail call, because the dynamic linker takes its arguments from the stack.
fn enters_lazy_binder(code: &Code, index: usize) -> bool {
    code.instructions[index].flow == Flow::JumpThroughSlot
        && index > 0
        && code.instructions[index - 1].stack == StackEffect::Grow(8)
}

/// Returns the depth at one instruction of `code`, which is one function with a frame pointer.
///
/// It is `None` unless all paths from the function's start to the instruction agree.
pub fn depth_from_start(code: &Code, wanted: usize) -> Option<i64> {
    if !code.instructions.iter().take(2).any(|it| it.frame_pointer == FramePointerEffect::Push) {
        return None;
    }
    // An instruction that has been reached has `Some(None)` if its depth is unknown.
    let mut depths: Vec<Option<Option<i64>>> = vec![None; code.instructions.len()];
    let mut pending = vec![(0, Some(0))];
    while let Some((index, depth)) = pending.pop() {
        let depth = depth.filter(|_| depths[index].is_none_or(|known| known == depth));
        if depths[index].replace(depth) == Some(depth) {
            continue;
        }
        let instruction = code.instructions[index];
        let after = match instruction.stack {
            StackEffect::Grow(bytes) => depth.map(|depth| depth + i64::from(bytes)),
            StackEffect::Replace | StackEffect::GrowByUnknown => None,
        };
        if let Flow::Branch(target) | Flow::Jump(target) = instruction.flow {
            pending.extend(code.index_of(target).map(|target| (target, after)));
        }
        match instruction.flow {
            Flow::Next | Flow::Branch(_) => pending.extend(code.next(index).map(|it| (it, after))),
            Flow::Call(_) => pending.extend(code.next(index).map(|next| (next, depth))),
            _ => {}
        }
    }
    depths[wanted]?
}
