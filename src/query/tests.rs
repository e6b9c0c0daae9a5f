use super::aggregator::{Aggregator, Limits};
use super::profile::Entry;
use super::*;
use crate::model::{CpuId, Pid, UnixNs};
use crate::reader::test_recording::{TestSample, inputs_of};
use crate::reader::{Inputs, Notice, Segment};
use crate::testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

const WEB: &str = "/system.slice/web.service";
const DB: &str = "/system.slice/db.service";
const CONTAINER: &str = "/docker/0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";
const WITH_TREES: RowOptions = RowOptions { totals: true, call_trees: true, tree_base: None };

fn profile_of(inputs: &Inputs, grouping: &Grouping) -> Profile {
    aggregate(inputs, &Filter::default(), grouping.clone()).unwrap().profile
}

/// Returns a sample whose stack is written as in folded stacks.
fn sample_of(stack: &'static str, period: u64) -> TestSample {
    TestSample { stack: stack.split(';').collect(), period, ..TestSample::default() }
}

fn sample_in(cgroup: &'static str, period: u64) -> TestSample {
    TestSample { cgroup, period, ..TestSample::default() }
}

/// Returns the rows of the only event of `samples`, by function.
fn function_rows(samples: Vec<TestSample>, options: RowOptions) -> Vec<ReportRow> {
    let grouping = Grouping::new(&[Key::Sym], StackDetail::Functions);
    tabulate(&profile_of(&inputs_of(&[samples]), &grouping), options).remove(0).rows
}

/// Returns the first value of each row.
fn names(rows: &[ReportRow]) -> Vec<&str> {
    rows.iter().map(|row| row.values[0].as_deref().unwrap_or("-")).collect()
}

/// Returns a tree as `name:period(children)`.
fn outline(nodes: &[CallTreeNode]) -> String {
    let outline_node = |node: &CallTreeNode| {
        format!("{}:{}({})", node.name, node.weight.period, outline(&node.children))
    };
    nodes.iter().map(outline_node).collect::<Vec<_>>().join(" ")
}

/// Returns the call tree of `paths`, each of which stands for one sample with the period 1.
fn tree_of(paths: &[Vec<&str>]) -> Vec<CallTreeNode> {
    let mut rests: BTreeMap<&str, Vec<Vec<&str>>> = BTreeMap::new();
    for (first, rest) in paths.iter().filter_map(|path| path.split_first()) {
        rests.entry(first).or_default().push(rest.into());
    }
    let mut nodes = Vec::new();
    for (name, rests) in rests {
        let weight = Weight { samples: rests.len() as u64, period: rests.len() as u64 };
        nodes.push(CallTreeNode { name: name.into(), weight, children: tree_of(&rests) });
    }
    nodes.sort_by_key(|node| std::cmp::Reverse(node.weight.period));
    nodes
}

/// Returns all that a report can show of a profile, in a form that does not depend on its indices.
fn tables_by_event(profile: &Profile) -> BTreeMap<Arc<str>, EventTable> {
    profile.events().iter().cloned().zip(tabulate(profile, WITH_TREES)).collect()
}

prop_compose! {
    fn any_sample()(
        event in select(&["cycles", "faults"][..]),
        time in (0..8_u64).prop_map(Duration::from_secs),
        cpu in (0..2_u32).prop_map(CpuId),
        cgroup in select(&[WEB, DB, CONTAINER][..]),
        comm in select(&["a", "b"][..]),
        stack in vec(select(&["main", "read", "write"][..]), 0..4),
        period in 1..100_u64,
    ) -> TestSample {
        TestSample { event, time, cpu, cgroup, pid: Pid(1), comm, stack, period }
    }
}

prop_compose! {
    fn any_grouping()(
        keys in proptest::sample::subsequence(
            &[Key::Workload, Key::Cpu, Key::Comm, Key::Dso, Key::Sym][..],
            0..=5,
        ),
        stack_detail in select(&[StackDetail::Leaf, StackDetail::Functions][..]),
        has_buckets in any::<bool>(),
    ) -> Grouping {
        let buckets = TimeBuckets::new(UnixNs(0), Duration::from_secs(2), 4);
        Grouping { buckets: has_buckets.then_some(buckets), ..Grouping::new(&keys, stack_detail) }
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn merging_the_profiles_of_parts_gives_the_profile_of_the_whole(
        files in vec(vec(any_sample(), 0..20), 1..4),
        grouping in any_grouping(),
    ) {
        let new_aggregator = || Aggregator::new(grouping.clone());
        let inputs = inputs_of(&files);
        let (sum, summary) =
            parallel::scan_in_parts(&inputs, &Filter::default(), new_aggregator, 3, 1).unwrap();
        let serial = aggregate(&inputs, &Filter::default(), grouping.clone()).unwrap().summary;
        prop_assert_eq!(format!("{summary:?}"), format!("{serial:?}"));
        let merged = sum.finish_scan(summary).profile;

        let samples: u64 = merged.entries().iter().map(|entry| entry.weight.samples).sum();
        prop_assert_eq!(samples, files.concat().len() as u64);
        // The whole is read both as those files and as a single segment.
        for whole in [inputs_of(&files), inputs_of(&[files.concat()])] {
            let whole = profile_of(&whole, &grouping);
            prop_assert_eq!(merged.entries().len(), whole.entries().len());
            prop_assert_eq!(tables_by_event(&merged), tables_by_event(&whole));
        }
    }

    #[test]
    fn totals_and_call_trees_are_those_of_the_samples_one_by_one(
        stacks in vec(vec(select(&["a", "b", "c"][..]), 0..6), 1..40),
    ) {
        let stacks: Vec<Vec<&str>> = stacks.iter().map(|inner| [&["main"], &inner[..]].concat()).collect();
        let to_sample = |stack: &Vec<_>| TestSample { stack: stack.clone(), ..TestSample::default() };
        for row in function_rows(stacks.iter().map(to_sample).collect(), WITH_TREES) {
            let mut callers = Vec::new();
            let mut callees = Vec::new();
            for stack in &stacks {
                let name = row.values[0].as_deref();
                if let Some(outermost) = stack.iter().position(|&frame| Some(frame) == name) {
                    callers.push(stack[..outermost].iter().rev().copied().collect());
                    callees.push(stack[outermost + 1..].to_vec());
                }
            }
            prop_assert_eq!(row.total_weight.samples, callers.len() as u64);
            prop_assert_eq!(&row.callers, &tree_of(&callers));
            prop_assert_eq!(&row.callees, &tree_of(&callees));
        }
    }

    #[test]
    fn flat_rows_do_not_depend_on_how_much_of_the_stacks_is_kept(
        samples in vec(any_sample(), 0..30),
        grouping in any_grouping(),
    ) {
        let inputs = inputs_of(&[samples]);
        let rows_with = |stack_detail| {
            let profile = profile_of(&inputs, &Grouping { stack_detail, ..grouping.clone() });
            tabulate(&profile, RowOptions::default())
        };
        prop_assert_eq!(rows_with(StackDetail::Leaf), rows_with(StackDetail::Functions));
    }
}

#[test]
fn a_profile_can_be_made_on_another_thread() {
    let inputs = inputs_of(&[vec![sample_in(WEB, 7)]]);
    let grouping = Grouping::new(&[Key::Unit], StackDetail::Leaf);
    let profile = std::thread::spawn(move || profile_of(&inputs, &grouping)).join().unwrap();
    assert_eq!(names(&tabulate(&profile, RowOptions::default())[0].rows), ["web.service"]);
}

#[test]
fn a_total_includes_callees_and_counts_a_recursion_once() {
    let samples = vec![sample_of("main;walk;walk;read", 5), sample_of("main;walk", 2)];
    let rows =
        function_rows(samples, RowOptions { totals: true, call_trees: false, tree_base: None });
    assert_eq!(names(&rows), ["walk", "main", "read"]);
    let periods = rows.iter().map(|row| [row.total_weight.period, row.self_weight.period]);
    assert_eq!(Vec::from_iter(periods), [[7, 2], [7, 0], [5, 5]]);
}

#[test]
fn call_trees_go_out_from_a_row_and_mark_missing_callers() {
    let samples = vec![
        sample_of("main;serve;read", 600),
        sample_of("serve;write", 399),
        // This is below half a percent.
        sample_of("main;serve;log", 1),
    ];
    let rows = function_rows(samples, WITH_TREES);
    assert_eq!(names(&rows)[0], "serve");
    assert_eq!(outline(&rows[0].callers), "main:601() [incomplete]:399()");
    assert_eq!(outline(&rows[0].callees), "read:600() write:399()");
}

#[test]
fn a_full_profile_stops_growing_and_keeps_each_functions_own_weight() {
    const FUNCTIONS: [&str; 4] = ["a", "b", "c", "d"];
    let sample_with = |bits: usize| {
        let inner = (0..5).map(|depth| FUNCTIONS[bits >> (2 * depth) & 3]);
        TestSample { stack: ["main"].into_iter().chain(inner).collect(), ..TestSample::default() }
    };
    let inputs = inputs_of(&[(0..1024).map(sample_with).collect()]);
    let few_nodes = Limits { nodes_for_whole_stacks: 40, nodes: 60, entries: usize::MAX };
    for limits in [few_nodes, Limits { entries: 10, ..Limits::default() }] {
        let grouping = Grouping::new(&[Key::Sym], StackDetail::Functions);
        let mut aggregator = Aggregator::with_limits(grouping, limits);
        let summary = scan(&inputs, &Filter::default(), &mut aggregator).unwrap();
        let Aggregated { profile, summary } = aggregator.finish_scan(summary);
        assert!(profile.nodes.len() <= limits.nodes + 2 + FUNCTIONS.len());
        assert!(profile.entries().len() <= limits.entries.min(limits.nodes) + FUNCTIONS.len());

        let rows = tabulate(&profile, WITH_TREES).remove(0).rows;
        for function in FUNCTIONS {
            let row = rows.iter().find(|row| row.values[0].as_deref() == Some(function)).unwrap();
            assert_eq!(row.self_weight.samples, 256);
        }
        let is_marker = |frame| profile.frame(frame).name.as_deref() == Some("[too many stacks]");
        let is_shortened = |entry: &&Entry| {
            profile.leaf_of(profile.caller_of(entry.key.stack)).is_some_and(is_marker)
        };
        let shortened = profile.entries().iter().filter(is_shortened);
        let samples = shortened.map(|entry| entry.weight.samples).sum();
        assert_eq!(Vec::from_iter(summary.notices), [Notice::TooManyStacks { samples }]);
    }
}

#[test]
fn a_filter_takes_any_value_of_one_flag_and_needs_all_flags() {
    let in_container = TestSample { comm: "nginx", ..sample_in(CONTAINER, 4) };
    let inputs = inputs_of(&[vec![sample_in(WEB, 1), sample_in(DB, 2), in_container]]);
    let flag = |key: Key, patterns: &str| NameFilter {
        key,
        patterns: patterns.split(' ').map(String::from).collect(),
    };
    let selected_period = |names: Vec<NameFilter>| {
        let filter = Filter { names, ..Filter::default() };
        let aggregated = aggregate(&inputs, &filter, Grouping::new(&[], StackDetail::Leaf));
        tabulate(&aggregated.unwrap().profile, RowOptions::default())[0].period
    };
    assert_eq!(selected_period(vec![flag(Key::Unit, "web db.*")]), 3);
    assert_eq!(selected_period(vec![flag(Key::Container, "0123")]), 4);
    assert_eq!(selected_period(vec![flag(Key::Container, "012")]), 0);
    assert_eq!(selected_period(vec![flag(Key::Cgroup, "/"), flag(Key::Comm, "app")]), 3);
}

#[test]
fn the_container_list_has_one_run_for_a_container_in_several_files() {
    let inputs = inputs_of(&[
        vec![sample_in(WEB, 1), sample_in(CONTAINER, 1)],
        vec![sample_in(CONTAINER, 1)],
    ]);
    let filter = Filter::default();
    let mut list = ContainerList::new(&filter, &[]);
    scan(&inputs, &filter, &mut list).unwrap();
    let [run] = &list.finish()[..] else { panic!("there should be one run") };
    assert_eq!(run.names.container.as_deref(), Some("0123456789ab"));
    assert_eq!(run.names.runtime.as_deref(), Some("docker"));
    assert_eq!(run.samples, 2);
}

#[test]
fn samples_of_different_cpus_are_put_in_time_order() {
    let sample_at = |seconds: u64| TestSample {
        time: Duration::from_secs(seconds),
        cpu: CpuId(seconds as u32 % 2),
        period: seconds,
        ..TestSample::default()
    };
    let inputs = inputs_of(&[(1..=4).map(sample_at).collect()]);
    let filter = Filter::default();
    let mut periods = Vec::new();
    let collect = |_: &mut dyn std::io::Write, _: &Segment, timed: &TimedRecord| {
        if let Record::Sample(sample) = &timed.record {
            periods.push(sample.period);
        }
        Ok(())
    };
    write_in_time_order(&inputs, &filter, collect, &mut std::io::sink()).unwrap();
    assert_eq!(periods, [1, 2, 3, 4]);
}

#[cfg(feature = "top")]
#[test]
fn top_ranks_by_the_last_seconds_and_narrows_to_the_row_that_is_opened() {
    use super::top::{Action, TopQuery};
    let early = TestSample { stack: vec!["vacuum"], ..sample_in(DB, 100) };
    let late = TestSample { time: Duration::from_secs(30), ..sample_in(WEB, 1) };
    let inputs = inputs_of(&[vec![early, late]]);
    let mut query = TopQuery::new(Filter::default());
    query.refresh(&inputs).unwrap();
    assert_eq!(names(query.rows()), ["web.service", "db.service"]);

    assert!(!query.apply(Action::Move(isize::MAX)));
    assert!(query.apply(Action::OpenFunctions));
    query.refresh(&inputs).unwrap();
    assert_eq!(names(query.rows()), ["vacuum"]);
    assert!(!query.apply(Action::Open));

    assert!(query.apply(Action::Back));
    query.refresh(&inputs).unwrap();
    assert_eq!(query.cursor(), 1);
}
