//! The library's public way to read a recording.

use crate::common::*;
use crate::fixtures::perf_data::{EVERY_KIND_SAMPLES, every_kind_of_record};
use crate::fixtures::shop;
use nsrecord::{Key, Recording};
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

#[test]
fn each_sample_has_its_time_event_period_keys_and_stack() {
    let dir = shop::dir();
    let mut unread = BTreeMap::new();
    for sample in shop::samples() {
        let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(shop::unix_time(sample.time));
        unread.insert(time, sample);
    }

    let missing = Recording::open(dir.path("out.bin")).unwrap().for_each_sample(|sample| {
        let expected = unread.remove(&sample.time()).unwrap();
        assert_eq!(sample.event(), expected.event.name);
        assert_eq!(sample.period(), expected.event.period);
        assert_eq!(sample.get(Key::Cpu), Some(expected.cpu.to_string()));
        assert_eq!(sample.get(Key::Tid), Some(expected.task.tid.to_string()));
        assert_eq!(sample.get(Key::Comm).unwrap(), expected.task.comm);
        assert_eq!(sample.get(Key::Cgroup).unwrap(), expected.task.cgroup.path);
        assert_eq!(sample.get(Key::Sym).as_deref(), shop::function_name(&expected.frames[0]));
        assert_eq!(sample.stack(), shop::frame_names(&expected));
    });

    assert!(unread.is_empty());
    let missing = missing.unwrap();
    assert_eq!(missing.lost_samples, shop::LOST_SAMPLES);
    assert_eq!(missing.gaps, 1);
    assert_eq!(missing.damaged_parts, 0);
    assert_eq!(missing.unfinished_files, 0);
}

#[test]
fn a_store_and_a_perf_data_open_like_a_file() {
    let dir = TestDir::new();
    dir.write("store/a.bin", shop::recording());
    dir.write("perf.data", every_kind_of_record().file());
    let count = |name: &str| {
        let mut count = 0;
        Recording::open(dir.path(name)).unwrap().for_each_sample(|_| count += 1).unwrap();
        count
    };
    assert_eq!(count("store"), shop::samples().len() as u64);
    assert_eq!(count("perf.data"), EVERY_KIND_SAMPLES);
}

#[test]
fn an_error_states_its_cause_and_its_remedy() {
    let dir = TestDir::new();
    let Err(error) = Recording::open(dir.path("missing")) else { panic!("it was opened") };
    let error: Box<dyn std::error::Error + Send + Sync> = error.into();
    assert_contains(&error.to_string(), &["cannot read", "No such file", "nsrecord -a"]);
}

/// Programs can rely on these traits without naming them, so losing one would break them.
#[test]
fn the_public_types_keep_their_auto_traits() {
    use std::panic::{RefUnwindSafe, UnwindSafe};
    fn crosses_threads<T: Send + Sync + Unpin>() {}
    fn crosses_panics<T: Clone + UnwindSafe + RefUnwindSafe>() {}
    crosses_threads::<nsrecord::Error>();
    crosses_threads::<nsrecord::RecordOptions>();
    crosses_threads::<nsrecord::Recorder>();
    crosses_threads::<nsrecord::Summary>();
    crosses_threads::<Recording>();
    crosses_panics::<nsrecord::Error>();
    crosses_panics::<nsrecord::RecordOptions>();
    crosses_panics::<nsrecord::Summary>();
}
