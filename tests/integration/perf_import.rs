//! Every reading command takes a perf.data. These tests write their own, with known contents.

use crate::common::*;
use crate::fixtures::elf::{self, FUNCTION_BYTES, TEXT_OFFSET};
use crate::fixtures::perf_data::*;
use crate::fixtures::{MILLISECOND, SECOND, shop};
use nsrecord::Recording;
use serde_json::{Value, json};
use std::os::unix::fs::MetadataExt;

const INPUT: &str = "-i perf.data";
const INIT: Thread = process(1);
const APP: Thread = process(40);
const HOST_NAMESPACES: [u64; 7] = [1, 2, 3, 4, 5, 6, 7];

/// Returns the monotonic time `millis` after 14:00:00.
fn at(millis: u64) -> u64 {
    START + millis * MILLISECOND
}

/// Returns a perf.data of `events` that begins as perf's own do, with what it found in /proc.
fn with_events(events: Vec<Event>) -> PerfData {
    let mut perf = PerfData::new(events);
    perf.cgroup(0, 1, "/");
    for (thread, comm) in [(INIT, "init"), (APP, "app")] {
        perf.rename(0, thread, comm);
        perf.namespaces(0, thread, HOST_NAMESPACES);
    }
    perf
}

fn with_clock() -> PerfData {
    with_events(vec![Event::cpu_clock()])
}

/// Returns a directory whose `perf.data` has these bytes.
fn dir_with(file: Vec<u8>) -> TestDir {
    let dir = TestDir::new();
    dir.write("perf.data", file);
    dir
}

/// Returns the fields `names` of each sample, as one JSON array for each.
fn sample_fields(dir: &TestDir, names: &[&str]) -> Value {
    let select = |sample: &Value| names.iter().map(|name| sample[name].clone()).collect::<Value>();
    dir.dump_samples(INPUT).iter().map(select).collect()
}

/// Returns the records of a dump without the one of the segment, whose id depends on the bytes.
fn records(dir: &TestDir, input: &str) -> Vec<Value> {
    dir.dump(input).into_iter().filter(|record| record["type"] != "segment").collect()
}

mod file_layouts {
    use super::*;

    #[test]
    fn a_file_has_its_samples_host_and_wall_clock() {
        let mut perf = with_clock();
        perf.sample(Sample { cpu: 3, period: 1111, ..Sample::new(at(250), APP) });
        perf.sample(Sample { cpu: 0, period: 2222, ..Sample::new(at(1500), INIT) });
        let dir = dir_with(perf.file());

        assert_eq!(
            sample_fields(&dir, &["time", "event", "cpu", "pid", "comm", "period"]),
            json!([
                ["2026-12-25T14:00:00.250000000Z", "cpu-clock", 3, 40, "app", 1111],
                ["2026-12-25T14:00:01.500000000Z", "cpu-clock", 0, 1, "init", 2222],
            ])
        );
        let info = dir.info(&format!("--verify {INPUT}"));
        let run = &info["runs"][0];
        assert_eq!(
            row_label(run, "host,kernel,machine,writer"),
            "perf-host|5.15.0|x86_64|perf 6.1"
        );
        assert_eq!(run["cpus"], json!([0, 1, 2, 3]));
        assert_eq!(info["seconds"], 1.25);
        assert_eq!(info["events"][0]["frequency"], 1000);
        assert_eq!(info["events"][0]["call_graph"], "fp");
        assert_eq!(info["unfinished"], json!([]));
    }

    #[test]
    fn a_pipe_and_both_kinds_of_compression_have_the_same_records_as_a_file() {
        let perf = every_kind_of_record();
        let dir = dir_with(perf.file());
        let expected = records(&dir, INPUT);
        assert_eq!(count_by(&expected, "type")["sample"], EVERY_KIND_SAMPLES);

        let compressed = perf.compressed(kind::COMPRESSED);
        let padded = perf.compressed(kind::COMPRESSED2);
        for (name, bytes) in [
            ("pipe", perf.pipe()),
            ("compressed-file", compressed.file()),
            ("compressed-pipe", compressed.pipe()),
            ("padded-file", padded.file()),
            ("padded-pipe", padded.pipe()),
        ] {
            dir.write(name, bytes);
            assert_eq!(records(&dir, &format!("-i {name}")), expected, "{name}");
            assert_eq!(records(&dir, &format!("-i - < <(cat {name})")), expected, "{name}");
            dir.run(&format!("nsrecord info --verify -i {name}"));
        }
    }

    #[test]
    fn the_files_of_a_directory_of_threads_are_merged_by_time() {
        let dir = TestDir::new();
        dir.write("perf.data/data", with_clock().file());
        let mut first = PerfData::new(vec![Event::cpu_clock()]);
        let mut second = first.clone();
        first.sample(Sample::new(at(1), APP));
        second.rename(at(2), APP, "renamed");
        first.sample(Sample::new(at(3), APP));
        second.sample(Sample::new(at(4), APP));
        dir.write("perf.data/data.0", first.records.concat());
        dir.write("perf.data/data.1", second.compressed(kind::COMPRESSED).records.concat());
        assert_eq!(dir.rows("comm", INPUT), counts([("app", 1), ("renamed", 2)]));
    }

    /// perf writes one CPU's ring after another, so a record can come long after later ones.
    #[test]
    fn records_are_put_in_time_order() {
        let mut perf = with_clock();
        for index in 0..10_000 {
            perf.sample(Sample::new(at(index), APP));
        }
        perf.rename(at(3000) - 1, APP, "renamed");
        let dir = dir_with(perf.file());
        assert_eq!(dir.rows("comm", INPUT), counts([("app", 3000), ("renamed", 7000)]));
    }

    #[test]
    fn a_long_file_becomes_several_segments_that_keep_their_names() {
        let mut perf = with_clock();
        for second in 0..700 {
            perf.sample(Sample::new(START + second * SECOND, APP));
        }
        let dir = dir_with(perf.file());
        assert_eq!(dir.info(INPUT)["segments"], 3);
        assert_eq!(dir.rows("cgroup,comm,netns", INPUT), counts([("/|app|1", 700)]));
        let last_minute = dir.rows("comm", &format!("{INPUT} --time 14:10,14:11"));
        assert_eq!(last_minute, counts([("app", 60)]));
    }

    /// Old versions of perf put no time on other records, so their position in the file stands in.
    #[test]
    fn without_sample_ids_records_apply_in_file_order() {
        let fields = field::IP | field::TID | field::TIME;
        let mut perf =
            with_events(vec![Event { fields, flags: 0, rate: 5000, ..Event::cpu_clock() }]);
        perf.sample(Sample::new(at(1), APP));
        perf.rename(0, APP, "renamed");
        perf.sample(Sample::new(at(2), APP));
        assert_eq!(
            sample_fields(&dir_with(perf.file()), &["comm", "cpu", "period", "cgroup"]),
            json!([["app", null, 5000, null], ["renamed", null, 5000, null]])
        );
    }
}

mod tasks {
    use super::*;

    #[test]
    fn a_sample_has_the_comm_that_its_thread_had_then() {
        let child = process(50);
        let thread = Thread { pid: 50, tid: 51 };
        let mut perf = with_clock();
        perf.fork(at(1), child, APP);
        perf.sample(Sample::new(at(2), child));
        perf.exec(at(3), child, "shell");
        perf.fork(at(4), thread, child);
        perf.sample(Sample::new(at(5), thread));
        perf.rename(at(6), thread, "worker");
        perf.sample(Sample::new(at(7), thread));
        perf.sample(Sample::new(at(8), child));
        perf.exit(at(9), thread);
        perf.exit(at(10), child);
        // The pid is used again, and one task has no record at all.
        perf.fork(at(11), child, INIT);
        perf.sample(Sample::new(at(12), child));
        perf.sample(Sample::new(at(13), process(60)));

        assert_eq!(
            sample_fields(&dir_with(perf.file()), &["pid", "tid", "comm"]),
            json!([
                [50, 50, "app"],
                [50, 51, "shell"],
                [50, 51, "worker"],
                [50, 50, "shell"],
                [50, 50, "init"],
                [60, 60, null],
            ])
        );
    }

    /// perf writes an EXIT for each event, and a task runs on for a moment after it.
    #[test]
    fn a_sample_after_two_exit_records_keeps_its_comm() {
        let mut perf = with_clock();
        perf.exit(at(1), APP);
        perf.exit(at(2), APP);
        perf.sample(Sample::new(at(3), APP));
        assert_eq!(sample_fields(&dir_with(perf.file()), &["comm"]), json!([["app"]]));
    }

    #[test]
    fn a_cgroups_path_names_its_container_or_unit() {
        let id = "ab12".repeat(16);
        let mut perf = with_clock();
        perf.cgroup(0, 20, "/system.slice/db.service");
        perf.cgroup(at(1), 21, &format!("/system.slice/docker-{id}.scope"));
        for (millis, cgroup) in [(2, 1), (3, 20), (4, 20), (5, 21), (6, 21), (7, 21), (8, 99)] {
            perf.sample(Sample { cgroup, ..Sample::new(at(millis), APP) });
        }
        let dir = dir_with(perf.file());

        assert_eq!(
            dir.rows("workload,runtime", INPUT),
            counts([("/|-", 1), ("db.service|-", 2), ("ab12ab12ab12|docker", 3), ("-|-", 1)])
        );
        let [container] = &dir.containers(INPUT)[..] else { panic!("there is one container") };
        assert_eq!(container["container_id"], id);
        assert_eq!(container["kernel_cgroup_id"], 21);
        assert_eq!(container["started"], "2026-12-25T14:00:00.001000000Z");
    }

    #[test]
    fn a_sample_has_the_namespaces_that_its_thread_had_then() {
        let mut perf = with_clock();
        perf.sample(Sample::new(at(1), APP));
        perf.namespaces(at(2), APP, [11, 2, 3, 4, 5, 6, 17]);
        perf.sample(Sample::new(at(3), APP));
        perf.sample(Sample::new(at(4), APP));
        let dir = dir_with(perf.file());
        assert_eq!(
            dir.rows("netns,utsns,cgroup_id,timens", INPUT),
            counts([("1|2|4/0x7|-", 1), ("11|2|4/0x11|-", 2)])
        );
    }

    #[test]
    fn a_reused_namespace_inode_is_a_new_namespace() {
        let mut perf = with_clock();
        for (pid, start) in [(50, 1000), (51, 9000)] {
            let child = process(pid);
            perf.fork(at(start), child, APP);
            perf.namespaces(at(start + 1), child, [11, 2, 3, 4, 5, 6, 7]);
            perf.sample(Sample::new(at(start + 2), child));
            perf.exit(at(start + 3), child);
        }
        let rows = dir_with(perf.file()).rows("pid,netns", INPUT);
        assert_eq!(rows, counts([("50|11", 1), ("51|11#2", 1)]));
    }
}

mod events {
    use super::*;

    fn samples_by_event(dir: &TestDir) -> Counts {
        count_by(array(&dir.report(INPUT)["events"]), "event")
    }

    /// Returns a perf.data in which the event at index N has N + 1 samples.
    fn with_rising_counts(events: Vec<Event>) -> PerfData {
        let mut perf = with_events(events);
        for event in 0..perf.events.len() {
            for index in 0..=event {
                perf.sample(Sample { event, ..Sample::new(at(index as u64), APP) });
            }
        }
        perf
    }

    #[test]
    fn samples_are_told_apart_by_their_identifier_or_their_id() {
        let with_identifier = Event::cpu_clock().fields;
        let with_id = with_identifier & !field::IDENTIFIER | field::ID | field::ADDR;
        for fields in [with_identifier, with_id] {
            let perf = with_rising_counts(vec![
                Event { fields, ..Event::cpu_clock() },
                Event { name: "cycles:u", perf_type: 0, fields, ..Event::cpu_clock() },
                Event { name: "my-faults", config: 2, fields, ..Event::cpu_clock() },
            ]);
            let expected = counts([("cpu-clock", 1), ("cycles:u", 2), ("my-faults", 3)]);
            assert_eq!(samples_by_event(&dir_with(perf.file())), expected);
            assert_eq!(samples_by_event(&dir_with(perf.pipe())), expected);
        }
    }

    #[test]
    fn two_events_of_one_name_stay_apart() {
        let perf = with_rising_counts(vec![Event::cpu_clock(), Event::cpu_clock()]);
        let expected = counts([("cpu-clock", 1), ("cpu-clock#2", 2)]);
        assert_eq!(samples_by_event(&dir_with(perf.file())), expected);
    }

    #[test]
    fn the_dummy_event_carries_records_and_is_not_listed() {
        let dummy = Event { name: "dummy:HG", config: 9, ..Event::cpu_clock() };
        let mut perf = with_events(vec![dummy, Event::cpu_clock()]);
        perf.sample(Sample { event: 1, ..Sample::new(at(1), APP) });
        let dir = dir_with(perf.file());
        assert_eq!(samples_by_event(&dir), counts([("cpu-clock", 1)]));
        assert_eq!(dir.rows("comm", INPUT), counts([("app", 1)]));
    }

    #[test]
    fn a_tracepoint_has_its_fields() {
        let mut perf = with_events(vec![Event::order_tracepoint()]);
        perf.sample(Sample { payload: shop::ORDER_PAYLOAD, ..Sample::new(at(1), APP) });
        let expected = json!([["shop:order", 1, {"item": "tea", "cart": "0xbeef", "count": -2}]]);
        for bytes in [perf.file(), perf.pipe()] {
            assert_eq!(sample_fields(&dir_with(bytes), &["event", "period", "fields"]), expected);
        }
    }
}

mod losses {
    use super::*;

    fn with_two_events() -> PerfData {
        let mut perf = with_events(vec![Event::cpu_clock(), Event::order_tracepoint()]);
        perf.sample(Sample::new(at(0), APP));
        perf.sample(Sample::new(at(900), APP));
        perf
    }

    #[test]
    fn lost_records_are_counted_for_no_event() {
        let mut perf = with_two_events();
        perf.lost(at(100), 7);
        perf.lost(at(200), 5);
        let info = dir_with(perf.file()).info(INPUT);
        assert_eq!(info["other_losses"], json!({"ring": 12}));
        assert_eq!(info["events"][0]["lost"], 0);
        assert_contains(&info["notices"].to_string(), &["perf lost records"]);
    }

    #[test]
    fn the_totals_at_the_end_replace_the_lost_records() {
        let mut perf = with_two_events();
        perf.lost(at(100), 12);
        perf.lost_samples(0, 0, 0, 4);
        perf.lost_samples(0, 1, 0, 8);
        let info = dir_with(perf.file()).info(INPUT);
        assert_eq!(info["other_losses"], json!({}));
        assert_eq!(info["events"][0]["losses"], json!({"ring": 4}));
        assert_eq!(info["events"][1]["losses"], json!({"ring": 8}));
    }

    #[test]
    fn what_the_hardware_dropped_is_lost_and_what_a_filter_dropped_is_not() {
        let mut perf = with_two_events();
        perf.lost_samples(at(100), 0, 0, 3);
        perf.lost_samples(at(200), 0, misc::LOST_SAMPLES_BPF, 1000);
        let event = &dir_with(perf.file()).info(INPUT)["events"][0];
        assert_eq!(event["losses"], json!({"hardware": 3}));
        assert_eq!(event["lost"], 3);
    }

    #[test]
    fn throttling_is_a_gap_on_its_cpu() {
        let mut perf = with_two_events();
        perf.cpu = 1;
        perf.throttle(at(100)..at(400));
        perf.cpu = 2;
        perf.throttle(at(200)..at(300));
        let gap = |cpu: u32, from: u32, to: u32| {
            let time = |millis: u32| format!("2026-12-25T14:00:00.{millis}000000Z");
            json!({
                "from": time(from), "to": time(to), "cause": "throttled", "cpu": cpu,
                "host": "perf-host", "event": null, "outage": false, "count": 1,
                "seconds": f64::from(to - from) / 1000.0,
            })
        };
        let info = dir_with(perf.file()).info(INPUT);
        assert_eq!(info["gaps"], json!([gap(1, 100, 400), gap(2, 200, 300)]));
    }
}

mod function_names {
    use super::*;

    const BUILD_ID: [u8; 20] = [0xab; 20];
    const OTHER_BUILD_ID: [u8; 20] = [0xcd; 20];
    /// A mapping of all the code of [`app_binary`], at a path that no machine has.
    const CODE: Mapping<'_> = Mapping {
        start: 0x7000_0000,
        size: 2 * FUNCTION_BYTES,
        offset: TEXT_OFFSET,
        path: "/nonexistent/app",
        inode: 99,
        build_id: None,
    };

    fn app_binary() -> Vec<u8> {
        elf::executable(&BUILD_ID, &["main", "_ZN3app4workEv"])
    }

    fn other_binary() -> Vec<u8> {
        elf::executable(&OTHER_BUILD_ID, &["other_main", "other_work"])
    }

    /// Returns a sample in the second function, which the last instruction of the first has called.
    fn sample_in_work(time: u64, thread: Thread) -> Sample {
        let second_function = CODE.start + FUNCTION_BYTES;
        Sample {
            user_stack: vec![second_function + 8, second_function],
            ..Sample::new(time, thread)
        }
    }

    /// Returns a perf.data with one sample in `mapping`, for whose path it lists [`BUILD_ID`].
    fn with_listed_id(mapping: Mapping<'_>) -> PerfData {
        let mut perf = with_clock();
        perf.build_ids.insert(mapping.path.into(), BUILD_ID.into());
        perf.mmap(at(1), APP.pid, mapping);
        perf.sample(sample_in_work(at(2), APP));
        perf
    }

    /// Returns a directory with `perf.data`, and with both binaries in `debug`.
    fn dir_with_binaries(file: Vec<u8>) -> TestDir {
        let dir = dir_with(file);
        dir.write("debug/a", app_binary());
        dir.write("debug/deep/b", other_binary());
        dir
    }

    const WITH_DEBUG_DIR: &str = "-i perf.data --debug-dir debug";

    #[test]
    fn a_listed_build_id_finds_its_binary_in_a_debug_dir() {
        let perf = with_listed_id(CODE);
        for bytes in [perf.file(), perf.pipe()] {
            assert_eq!(
                dir_with_binaries(bytes).dump_samples(WITH_DEBUG_DIR)[0]["stack"],
                json!([
                    {"sym": "app::work", "dso": "app", "offset": "0x1108"},
                    {"sym": "main", "dso": "app", "offset": "0x10ff"},
                ])
            );
        }
    }

    #[test]
    fn another_build_lends_no_names() {
        let dir = dir_with(with_listed_id(CODE).file());
        dir.write("debug/app", other_binary());
        assert_eq!(dir.rows("sym,address", WITH_DEBUG_DIR), counts([("-|app+0x1108", 1)]));
        assert_eq!(dir.info(WITH_DEBUG_DIR)["symbols"]["unknown"][0]["reason"], "no_binary");
    }

    #[test]
    fn the_binary_at_its_own_path_is_used_while_it_has_that_build_id() {
        let dir = TestDir::new();
        dir.write("app", app_binary());
        let path = dir.path("app");
        let inode = path.metadata().unwrap().ino();
        let mapping = Mapping { path: path.to_str().unwrap(), inode, ..CODE };
        dir.write("perf.data", with_listed_id(mapping).file());
        assert_eq!(dir.rows("sym", INPUT), counts([("app::work", 1)]));
        dir.write("app", other_binary());
        assert_eq!(dir.rows("sym", INPUT), counts([("-", 1)]));
    }

    #[test]
    fn perfs_cache_of_binaries_is_searched() {
        let dir = dir_with(with_listed_id(CODE).file());
        dir.write(&format!(".debug/.build-id/ab/{}/elf", "ab".repeat(19)), app_binary());
        let report = dir.run("HOME=$PWD nsrecord report -i perf.data -s sym --format json").json();
        assert_eq!(event_rows(&report["events"][0], "sym"), counts([("app::work", 1)]));
    }

    #[test]
    fn a_listed_build_id_is_not_used_for_a_path_that_was_two_files() {
        let mut perf = with_listed_id(CODE);
        perf.mmap(at(3), INIT.pid, Mapping { inode: 100, ..CODE });
        perf.sample(sample_in_work(at(4), INIT));
        let rows = dir_with_binaries(perf.file()).rows("dso,sym", WITH_DEBUG_DIR);
        assert_eq!(rows, counts([("app|-", 2)]));
    }

    /// perf reads build ids when it ends, and then takes the host's file for a container's.
    #[test]
    fn a_listed_build_id_is_not_used_for_a_container_that_had_exited() {
        let mut perf = with_listed_id(CODE);
        perf.namespaces(at(0), APP, [1, 2, 3, 4, 5, 16, 7]);
        let rows = dir_with_binaries(perf.file()).rows("sym", WITH_DEBUG_DIR);
        assert_eq!(rows, counts([("app::work", 1)]));

        perf.exit(at(3), APP);
        let rows = dir_with_binaries(perf.file()).rows("sym", WITH_DEBUG_DIR);
        assert_eq!(rows, counts([("-", 1)]));
    }

    #[test]
    fn a_build_id_in_a_mapping_tells_two_files_at_one_path_apart() {
        let clock = Event::cpu_clock();
        let mut perf = with_events(vec![Event { flags: clock.flags | flag::BUILD_ID, ..clock }]);
        for (thread, id) in [(APP, &BUILD_ID), (INIT, &OTHER_BUILD_ID)] {
            perf.mmap(at(1), thread.pid, Mapping { build_id: Some(id), ..CODE });
            perf.sample(sample_in_work(at(2), thread));
        }
        assert_eq!(
            dir_with_binaries(perf.file()).rows("comm,sym", WITH_DEBUG_DIR),
            counts([("app|app::work", 1), ("init|other_work", 1)])
        );
    }

    #[test]
    fn a_child_inherits_mappings_and_an_exec_ends_them() {
        let child = process(50);
        let mut perf = with_listed_id(CODE);
        perf.fork(at(3), child, APP);
        perf.sample(sample_in_work(at(4), child));
        perf.exec(at(5), child, "other");
        perf.sample(sample_in_work(at(6), child));
        assert_eq!(
            dir_with_binaries(perf.file()).rows("pid,comm,sym", WITH_DEBUG_DIR),
            counts([("40|app|app::work", 1), ("50|app|app::work", 1), ("50|other|-", 1)])
        );
    }

    #[test]
    fn kernel_addresses_belong_to_a_bpf_program_a_module_or_the_kernel() {
        let mut perf = with_clock();
        let module =
            Mapping { start: 0xffff_ffff_c010_0000, path: "/lib/modules/xfs.ko.xz", ..CODE };
        perf.mmap(0, u32::MAX, module);
        perf.ksymbol(at(1), 0xffff_ffff_c000_0000, 0x80, "bpf_prog_1_filter");
        let kernel_stack =
            vec![0xffff_ffff_c000_0010, 0xffff_ffff_c010_0021, 0xffff_ffff_8100_0031];
        perf.sample(Sample { kernel_stack, user_stack: vec![], ..Sample::new(at(2), APP) });

        let frames = dir_with(perf.file()).dump_samples(INPUT)[0]["stack"].clone();
        let frames: Vec<String> =
            array(&frames).iter().map(|frame| row_label(frame, "dso,sym,offset")).collect();
        assert_eq!(
            frames,
            [
                "bpf_prog_1_filter|bpf_prog_1_filter|0xffffffffc0000010",
                "[xfs]|-|0xffffffffc0100020",
                "[kernel.kallsyms]|-|0xffffffff81000030",
            ]
        );
    }
}

mod incomplete_files {
    use super::*;

    #[test]
    fn the_file_of_a_killed_perf_has_its_samples_and_says_what_it_lacks() {
        let perf = every_kind_of_record();
        for bytes in [perf.unfinished_file(), perf.compressed(kind::COMPRESSED).unfinished_file()] {
            let dir = dir_with(bytes);
            let report = dir.report(&format!("{INPUT} -s workload,comm"));
            let events = array(&report["events"]);
            assert_eq!(
                count_by(events, "event"),
                counts([("cpu-clock", 7), ("tracepoint:321", 2)])
            );
            assert_eq!(
                event_rows(&events[0], "workload,comm"),
                counts([("app.service|app", 6), ("app.service|worker", 1)])
            );
            assert_eq!(report["start"], "1970-01-01T00:00:50.001000000Z");
            assert_eq!(report["unfinished"], json!(["perf.data"]));
            let notices = report["notices"].to_string();
            assert_contains(&notices, &["perf did not finish this file", "count from 1970"]);
        }
    }

    #[test]
    fn a_file_cut_at_any_byte_of_its_records_has_the_complete_ones() {
        let mut perf = with_clock();
        let first_sample = perf.unfinished_file().len();
        for millis in 0..3 {
            perf.sample(Sample::new(at(millis), APP));
        }
        let sample_bytes = perf.records.last().unwrap().len();
        let file = perf.file();

        let dir = TestDir::new();
        for size in first_sample..first_sample + 3 * sample_bytes {
            dir.write("perf.data", &file[..size]);
            let mut count = 0;
            let recording = Recording::open(dir.path("perf.data")).unwrap();
            let missing = recording.for_each_sample(|_| count += 1).unwrap();
            assert_eq!(count, (size - first_sample) / sample_bytes, "cut at {size}");
            assert_eq!(missing.unfinished_files, 1, "cut at {size}");
        }
    }

    #[test]
    fn a_cut_file_or_pipe_is_a_warning_and_fails_verify() {
        let perf = every_kind_of_record();
        let in_last_record = |mut bytes: Vec<u8>, end: usize| {
            bytes.truncate(end - 5);
            bytes
        };
        let compressed = perf.compressed(kind::COMPRESSED).pipe();
        for bytes in [
            in_last_record(perf.file(), perf.unfinished_file().len()),
            in_last_record(perf.pipe(), perf.pipe().len()),
            in_last_record(compressed.clone(), compressed.len()),
        ] {
            let dir = dir_with(bytes);
            assert_eq!(dir.dump_samples(INPUT).len() as u64, EVERY_KIND_SAMPLES);
            let warnings = dir.run("nsrecord report -i perf.data").stderr;
            assert_contains(&warnings, &["perf.data is unfinished"]);
            assert_eq!(dir.try_run("nsrecord info --verify -i perf.data").status, 1);
        }
    }

    #[test]
    fn a_sample_of_no_known_event_is_left_out_with_a_notice() {
        let mut perf = with_events(vec![Event::cpu_clock(); 3]);
        for event in 0..3 {
            perf.sample(Sample { event, ..Sample::new(at(1), APP) });
        }
        perf.events.pop();
        let dir = dir_with(perf.file());
        assert_eq!(dir.dump_samples(INPUT).len(), 2);
        assert_contains(&dir.info(INPUT)["notices"].to_string(), &["of no known event"]);
    }

    #[test]
    fn what_cannot_be_read_is_refused_with_its_cause() {
        let file = with_clock().file();
        let with_magic = |magic: &[u8]| [magic, &file[8..]].concat();
        for (bytes, cause) in [
            (with_magic(b"2ELIFREP"), "big-endian"),
            (with_magic(b"PERFFILE"), "version 1 of the perf.data format"),
            (with_magic(b"ELIFFREP"), "version 1 of the perf.data format"),
            (with_magic(b"PERFILE3"), "is not a recording"),
            (file[..60].to_vec(), "cut or damaged before its list of events"),
            (PerfData::new(vec![]).pipe(), "cut or damaged before its list of events"),
        ] {
            let output = dir_with(bytes).try_run("nsrecord report -i perf.data");
            output.assert_failure(1, &["perf.data", cause]);
        }
    }
}

mod notices {
    use super::*;

    /// Returns a perf.data of `event` that needs no notice for any other reason.
    fn complete(event: Event) -> PerfData {
        let mut perf = with_events(vec![event]);
        perf.build_ids.insert("/nonexistent/app".into(), vec![0xab; 20]);
        perf.cgroup(0, 20, "/last-field");
        perf
    }

    /// Appends a sample, and asserts that it is read and that there is one notice, with `phrase`.
    #[track_caller]
    fn assert_notice(mut perf: PerfData, phrase: &str) {
        perf.sample(Sample { cgroup: 20, ..Sample::new(at(1), APP) });
        let has_cgroups = perf.events[0].fields & field::CGROUP != 0;
        let dir = dir_with(perf.file());
        let row = if has_cgroups { "app|/last-field" } else { "app|-" };
        assert_eq!(dir.rows("comm,cgroup", INPUT), counts([(row, 1)]));
        let info = dir.info(INPUT);
        let [notice] = array(&info["notices"]) else { panic!("{}", info["notices"]) };
        assert_contains(notice.as_str().unwrap(), &[phrase]);
    }

    fn clock_with(field: u64) -> Event {
        let clock = Event::cpu_clock();
        Event { fields: clock.fields | field, ..clock }
    }

    fn clock_without(field: u64) -> Event {
        let clock = Event::cpu_clock();
        Event { fields: clock.fields & !field, ..clock }
    }

    #[test]
    fn a_complete_file_has_none() {
        let mut perf = complete(Event::cpu_clock());
        perf.sample(Sample::new(at(1), APP));
        assert_eq!(dir_with(perf.file()).info(INPUT)["notices"], json!([]));
    }

    #[test]
    fn fields_that_are_left_out_are_skipped_and_named() {
        assert_notice(complete(clock_with(field::STACK_USER)), "are not unwound");
        assert_notice(complete(clock_with(field::BRANCH_STACK)), "branch stacks");
        assert_notice(complete(clock_with(field::READ)), "other members of their group");
    }

    #[test]
    fn records_that_are_left_out_are_skipped_and_named() {
        let mut perf = complete(Event::cpu_clock());
        perf.auxtrace(&[0xff; 64]);
        assert_notice(perf, "hardware traces");

        let mut perf = complete(Event::cpu_clock());
        perf.user_record(kind::STAT, &[0; 5]);
        assert_notice(perf, "perf stat record");
    }

    #[test]
    fn what_perf_did_not_record_is_named() {
        assert_notice(complete(clock_without(field::CGROUP)), "--all-cgroups");
        assert_notice(complete(clock_without(field::TIME)), "have no times");

        let no_wall_clock = PerfData { has_wall_clock: false, ..complete(Event::cpu_clock()) };
        assert_notice(no_wall_clock, "perf record -k mono");

        let mut no_build_ids = complete(Event::cpu_clock());
        no_build_ids.build_ids.clear();
        assert_notice(no_build_ids, "--buildid-mmap");

        let clock = Event::cpu_clock();
        let overwriting = Event { flags: clock.flags | flag::WRITE_BACKWARD, ..clock };
        assert_notice(complete(overwriting), "--overwrite");
    }
}
