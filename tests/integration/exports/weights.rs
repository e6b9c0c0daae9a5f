//! Exports weigh samples as `report` does, and have the same events.

use crate::common::*;
use crate::fixtures::recording::{Event, Origin, Sample, SegmentWriter};
use crate::fixtures::shop::{self, CPU_CLOCK, ORDER};
use crate::fixtures::{MILLISECOND, SECOND, TWO_PM};
use crate::readers::flame_graph::boxes;
use crate::readers::pprof::Profile;

/// Returns a directory in which `tar` has one sample of 90 ms and `nginx` three of 10 ms. `node`
/// has two hits of a tracepoint.
fn dir_with_different_periods() -> TestDir {
    static SLOW_CLOCK: Event = Event { period: 90 * MILLISECOND, ..CPU_CLOCK };
    let mut writer = SegmentWriter::new(shop::ORIGIN, &[&CPU_CLOCK, &ORDER]);
    writer.sample(&Sample { event: &SLOW_CLOCK, ..shop::clock_sample(0, 0, &shop::TAR, &[]) });
    for millis in 1..4 {
        writer.sample(&shop::clock_sample(millis, 0, &shop::NGINX, &[]));
    }
    for millis in 4..6 {
        writer.sample(&Sample { event: &ORDER, ..shop::clock_sample(millis, 0, &shop::NODE, &[]) });
    }
    writer.seal(shop::START + SECOND);
    let dir = TestDir::new();
    dir.write("out.bin", writer.finish());
    dir
}

fn export(dir: &TestDir, format: &str, args: &str) -> String {
    dir.run(&format!("nsrecord export --format {format} -o - -s comm {args}")).stdout
}

#[test]
fn folded_stacks_have_periods_only_where_those_differ() {
    let dir = dir_with_different_periods();
    let all = export(&dir, "folded", "").replace(";[incomplete]", "");
    assert_eq!(all, "cpu-clock;tar 90000000\ncpu-clock;nginx 30000000\nshop:order;node 2\n");
    assert!(export(&dir, "folded", "--event cpu-clock --comm nginx").ends_with(" 3\n"));
}

#[test]
fn a_flame_graph_has_the_shares_of_the_report() {
    let dir = dir_with_different_periods();
    assert_eq!(dir.report("-s comm")["events"][0]["rows"][0]["percent"], 75.0);
    let svg = export(&dir, "flamegraph", "--event cpu-clock");
    assert_contains(&svg, &["tar (90,000,000 ns, 75.00%)", "nginx (30,000,000 ns, 25.00%)"]);

    // Each of several events is as wide as its count of samples.
    let widths = boxes(&export(&dir, "flamegraph", ""));
    for expected in ["all;cpu-clock 40000", "all;cpu-clock;tar 30000", "all;shop:order 20000"] {
        assert!(widths.iter().any(|line| line == expected), "{widths:?}");
    }
}

#[test]
fn samples_whose_events_are_not_defined_keep_an_event_of_their_own() {
    let mut damaged = shop::recording();
    damaged[chunks::HEADER_BYTES] ^= 1;
    let later = Origin { segment_id: 0x900, unix_start: TWO_PM + 4 * SECOND, ..shop::ORIGIN };
    let dir = TestDir::new();
    dir.write("out.bin", [damaged, shop::recording_of(later)].concat());

    let mut roots = Counts::new();
    for line in export(&dir, "folded", "").lines() {
        let root = line.split(';').next().unwrap();
        let count: u64 = line.rsplit(' ').next().unwrap().parse().unwrap();
        *roots.entry(root.into()).or_default() += count;
    }
    let unknown = [("[unknown event 0]", 22), ("[unknown event 1]", 2)];
    assert_eq!(roots, counts([("cpu-clock", 22), ("shop:order", 2)].into_iter().chain(unknown)));

    dir.run("nsrecord export --format pprof -o out.pb.gz");
    let profile = Profile::read(&dir.read("out.pb.gz"));
    let sum = |index: usize| profile.sample.iter().map(|sample| sample.value[index]).sum::<i64>();
    assert_eq!(profile.type_name(&profile.sample_type[2]), "[unknown event 0]/count");
    assert_eq!([1, 2, 3, 4].map(sum), [220_000_000, 220_000_000, 2, 2]);

    let perf = dir.run("nsrecord export --format perf -o perf.data").stderr;
    assert_contains(&perf, &["cannot hold the 24 samples whose event's definition is damaged"]);
}
