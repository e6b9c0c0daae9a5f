use super::*;
use crate::records::SampleFields;
use perf_event_open_sys::bindings::perf_event_attr;
use std::fs;

/// The files of a PMU named `cpu` in sysfs.
const PMU_FILES: [[&str; 2]; 6] = [
    ["type", "4"],
    ["format/event", "config:0-7,32-35"],
    ["format/umask", "config:8-15"],
    ["format/inv", "config:23"],
    ["format/ldlat", "config1:0-15"],
    ["events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"],
];

fn attrs(list: &str, sampling: Sampling) -> Result<Vec<perf_event_attr>, String> {
    let pmu_dir = tempfile::tempdir().unwrap();
    for [name, text] in PMU_FILES {
        let path = pmu_dir.path().join("cpu").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let events = parse_events(&[list.into()], &sampling, pmu_dir.path())
        .map_err(|error| error.to_string())?;
    let attr_of =
        |event| attr::sample(event, &sampling, &attr::sample_format(event, &sampling, false), true);
    Ok(events.iter().map(attr_of).collect())
}

fn rate(attr: &perf_event_attr) -> Rate {
    // SAFETY: both members of the union are u64.
    let value = unsafe { attr.__bindgen_anon_1.sample_period };
    if attr.freq() == 1 { Rate::Frequency(value) } else { Rate::Period(value) }
}

fn config1(attr: &perf_event_attr) -> u64 {
    // SAFETY: all members of the union are u64.
    unsafe { attr.__bindgen_anon_3.config1 }
}

fn has_period_field(attr: &perf_event_attr) -> bool {
    SampleFields::from_bits_retain(attr.sample_type).contains(SampleFields::PERIOD)
}

/// The numbers are those of `linux/perf_event.h`.
#[test]
fn hardware_events_give_the_kernels_numbers() {
    let list = "cycles:u,branch-misses:kpp,LLC-load-misses,dTLB-stores,r01c2,\
        cpu/event=0x1c0,umask=2,inv/k,cpu/mem-loads,period=500/";
    let all = attrs(list, Sampling::default()).unwrap();
    let types: Vec<u32> = all.iter().map(|attr| attr.type_).collect();
    let configs: Vec<u64> = all.iter().map(|attr| attr.config).collect();
    assert_eq!(types, [0, 0, 3, 3, 4, 4, 4]);
    assert_eq!(configs, [0, 5, 0x1_0002, 0x103, 0x1c2, 0x1_0080_02c0, 0x1cd]);

    let levels: Vec<[u64; 3]> = all
        .iter()
        .map(|attr| [attr.exclude_user(), attr.exclude_kernel(), attr.precise_ip()])
        .collect();
    assert_eq!(levels[..3], [[0, 1, 0], [1, 0, 2], [0, 0, 0]]);
    assert_eq!(levels[5], [1, 0, 0]);

    assert_eq!([rate(&all[0]), rate(&all[6])], [Rate::Frequency(99), Rate::Period(500)]);
    assert_eq!([config1(&all[0]), config1(&all[6])], [0, 3]);
    assert_eq!([has_period_field(&all[0]), has_period_field(&all[6])], [true, false]);
    for attr in &all {
        assert_eq!(attr.use_clockid(), 1);
        assert_eq!(attr.clockid, libc::CLOCK_MONOTONIC);
        assert_eq!(attr.size as usize, size_of::<perf_event_attr>());
        assert_eq!(attr.exclude_idle(), 0);
    }
}

#[test]
fn a_frequency_leaves_counted_events_at_every_hit() {
    let sampling = Sampling { frequency: Some(999), ..Sampling::default() };
    let all = attrs("cpu-clock,page-faults", sampling).unwrap();
    assert_eq!([rate(&all[0]), rate(&all[1])], [Rate::Frequency(999), Rate::Period(1)]);
    assert_eq!([all[0].exclude_idle(), all[1].exclude_idle()], [1, 0]);
}

#[test]
fn wrong_events_say_what_would_be_right() {
    for [list, expected] in [
        ["cylces", "cycles"],
        ["cpu/evnt=1/", "event, inv"],
        ["gpu/event=1/", "It has: cpu"],
        ["cpu/umask=0x100/", "does not fit"],
        ["cpu/event=1", "is not an event"],
        ["cycles,", "is not an event"],
    ] {
        let message = attrs(list, Sampling::default()).err().unwrap();
        assert!(message.contains(expected), "{list}: {message}");
    }
}

/// Returns the name, type, config and CPUs of each event in `list` on one of Intel's hybrid CPUs.
fn on_hybrid_host(list: &str) -> Vec<String> {
    let pmu_dir = tempfile::tempdir().unwrap();
    for [name, text] in [
        ["cpu_core/type", "4"],
        ["cpu_core/cpus", "0-3"],
        ["cpu_core/format/event", "config:0-7"],
        ["cpu_core/events/cpu-cycles", "event=0x3c"],
        ["cpu_core/events/slots", "event=0x04"],
        ["cpu_atom/type", "10"],
        ["cpu_atom/cpus", "4-7"],
        ["cpu_atom/format/event", "config:0-7"],
        ["software/type", "1"],
    ] {
        let path = pmu_dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let describe = |event: EventSpec| {
        let cpus = event.pmu_cpus.map_or("all".into(), |cpus| crate::util::units::cpu_list(&cpus));
        format!("{} {} {:#x} {cpus}", event.name, event.perf_type, event.config[0])
    };
    let events = parse_events(&[list.into()], &Sampling::default(), pmu_dir.path()).unwrap();
    events.into_iter().map(describe).collect()
}

#[test]
fn on_a_hybrid_host_an_event_has_the_cpus_of_its_pmu() {
    assert_eq!(
        on_hybrid_host("cpu_core/cycles/,cpu_atom/r01c2/,r01c2,cycles"),
        [
            "cpu_core/cycles/ 4 0x3c 0-3",
            "cpu_atom/r01c2/ 10 0x1c2 4-7",
            "r01c2 4 0x1c2 0-3",
            "cycles 0 0x0 all"
        ]
    );
    assert_eq!(
        on_hybrid_host("cpu/event=0x3c/u,cpu/slots/"),
        [
            "cpu_atom/event=0x3c/u 10 0x3c 4-7",
            "cpu_core/event=0x3c/u 4 0x3c 0-3",
            "cpu_core/slots/ 4 0x4 0-3"
        ]
    );
}
