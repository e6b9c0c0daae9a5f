//! Combining cgroups into the rows of `stats`, without counting anything twice.
//!
//! - A cgroup inside another of the same row is left out, since the outer one includes it.
//! - A bare cgroup that only holds other workloads, such as a slice or a pod's, has no row.
//! - Containers under one limit of their pod each have its throttling, and a row has that once.

use super::{CgroupStats, StatsRow, Totals};
use crate::model::{Counter, TimeSpan, UnixNs};
use crate::query::{Key, KeyValue};
use crate::reader::HostName;
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use std::sync::Arc;

/// Returns the paths of a cgroup's ancestors, the root first.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    let slashes = path.match_indices('/').filter(move |_| path != "/");
    slashes.map(|(slash, _)| &path[..slash.max(1)])
}

/// Returns the rows for `cgroups`, the busiest first.
pub(super) fn combine(mut cgroups: Vec<CgroupStats>, keys: &[Key]) -> Vec<StatsRow> {
    cgroups.retain(|cgroup| cgroup.row.span.is_some() || cgroup.kill_count > 0);
    let mut parents: HashSet<(HostName, Arc<str>)> = HashSet::default();
    for cgroup in &cgroups {
        parents.extend(ancestors(&cgroup.path).map(|path| (cgroup.host.clone(), path.into())));
    }
    // By any other key, the host's totals would pass for those of the tasks without a value.
    let shows_host = keys.iter().all(|key| [Key::Workload, Key::Cgroup, Key::Host].contains(key));
    cgroups.retain(|cgroup| match cgroup.row.is_host {
        true => shows_host,
        false => {
            let is_parent = parents.contains(&(cgroup.host.clone(), cgroup.path.clone()));
            keys.contains(&Key::Cgroup) || !(cgroup.is_bare && is_parent)
        }
    });

    let mut groups: IndexMap<Vec<KeyValue>, Vec<CgroupStats>> = IndexMap::new();
    for cgroup in cgroups {
        groups.entry(cgroup.row.values.clone()).or_default().push(cgroup);
    }
    let mut rows: Vec<StatsRow> =
        groups.into_values().filter_map(|members| add_up(outermost(members))).collect();
    let cpu = |row: &StatsRow| row.totals.get(Counter::CpuTime).unwrap_or(0.0);
    rows.sort_by(|a, b| {
        let by_use = b.is_host.cmp(&a.is_host).then(cpu(b).total_cmp(&cpu(a)));
        by_use.then_with(|| a.values.cmp(&b.values))
    });
    rows
}

fn overlap(one: Option<TimeSpan<UnixNs>>, other: Option<TimeSpan<UnixNs>>) -> bool {
    one.zip(other).is_some_and(|(one, other)| one.from < other.to && other.from < one.to)
}

/// Returns those of a row's cgroups that are in no other, with what only their descendants have.
fn outermost(mut members: Vec<CgroupStats>) -> Vec<CgroupStats> {
    members.sort_by_key(|member| member.path.len());
    let mut outer: Vec<CgroupStats> = Vec::new();
    let mut by_path: HashMap<(HostName, Arc<str>), Vec<usize>> = HashMap::default();
    for member in members {
        let container = ancestors(&member.path)
            .filter_map(|path| by_path.get(&(member.host.clone(), path.into())))
            .flatten()
            .copied()
            .find(|&index| {
                member.row.span.is_none() || overlap(outer[index].row.span, member.row.span)
            });
        match container {
            Some(index) => outer[index].absorb(member),
            None => {
                let place = (member.host.clone(), member.path.clone());
                by_path.entry(place).or_default().push(outer.len());
                outer.push(member);
            }
        }
    }
    outer
}

impl CgroupStats {
    /// Takes the kills of a descendant, and its CPU limit if that has throttled more.
    fn absorb(&mut self, inner: Self) {
        self.kill_count += inner.kill_count;
        self.row.kills.extend(inner.row.kills);
        let strictness = |totals: &Totals| {
            (
                totals.get(Counter::ThrottledTime).unwrap_or(0.0),
                totals.get(Counter::CpuLimit).is_some(),
            )
        };
        if !self.row.is_host && strictness(&inner.row.totals) > strictness(&self.row.totals) {
            self.row.totals.take_throttling(&inner.row.totals);
            self.row.limited_by = None;
            for (index, totals) in &inner.row.timeline {
                self.row.timeline.entry(*index).or_default().take_throttling(totals);
            }
        }
    }
}

/// Returns the row of cgroups of which none is in another.
fn add_up(mut members: Vec<CgroupStats>) -> Option<StatsRow> {
    // Of those under one limit, the longest-lived keeps its throttling.
    members.sort_by_key(|member| std::cmp::Reverse(member.row.span.map(|span| span.duration())));
    let mut limits: HashMap<(HostName, Arc<str>), Option<TimeSpan<UnixNs>>> = HashMap::default();
    for CgroupStats { host, row, kill_count, .. } in &mut members {
        row.totals.ensure_kills(*kill_count);
        let Some(limit) = row.limited_by.clone().map(|path| (host.clone(), path)) else { continue };
        match limits.get(&limit) {
            Some(&span) if overlap(span, row.span) => {
                row.totals.drop_throttling();
                row.timeline.values_mut().for_each(Totals::drop_throttling);
            }
            _ => drop(limits.insert(limit, row.span)),
        }
    }

    // Cgroups that ran at the same time add up. One that follows others, as a restart does,
    // replaces their memory and limits.
    members.sort_by_key(|member| member.row.span.map(|span| span.from));
    let mut rows = members.into_iter().map(|member| member.row);
    let mut sum = rows.next()?;
    let mut earlier = Totals::default();
    for row in rows {
        let is_beside = overlap(sum.span, row.span);
        if is_beside {
            sum.totals.add_beside(&row.totals);
        } else {
            earlier.add_later(&std::mem::replace(&mut sum.totals, row.totals));
        }
        for (index, totals) in row.timeline {
            let add = if is_beside { Totals::add_beside } else { Totals::add_later };
            sum.timeline.entry(index).and_modify(|sum| add(sum, &totals)).or_insert(totals);
        }
        sum.span = sum.span.into_iter().chain(row.span).reduce(TimeSpan::union);
        sum.covered.add_all(&row.covered);
        sum.limited_by = sum.limited_by.or(row.limited_by);
        sum.kills.extend(row.kills);
    }
    earlier.add_later(&sum.totals);
    sum.totals = earlier;
    sum.kills.sort_by_key(|kill| kill.time);
    Some(sum)
}
