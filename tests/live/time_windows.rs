//! `--since`, `--until` and `--time` select exactly the samples of that wall-clock time.

use crate::common::*;
use crate::live::*;
use serde_json::Value;
use std::ops::Range;

live_tests! {
    a_window_of_one_second_selects_exactly_its_hits: [Root],
}

const SECOND: u64 = 1_000_000_000;
/// An offset that is no whole number of hours shows a time that was read in the wrong zone.
const ODD_TIME_ZONE: &str = "'<+0545>-5:45'";

fn now_millis() -> u64 {
    jiff::Timestamp::now().as_millisecond() as u64
}

/// A recording with hits close to both ends of one second, and to the seconds on either side.
struct ThreeSeconds {
    dir: TestDir,
    /// What the workload logged. A hit that came late counts in the second in which it came.
    emitted: Vec<Value>,
    /// The middle second, in Unix time.
    second: u64,
}

impl ThreeSeconds {
    fn record() -> Self {
        let dir = TestDir::new();
        let recorder = dir.start_marker_recorder("-a");
        let first = now_millis() / 1000 + 1;
        let mut emitted = Vec::new();
        for (count, millis) in (1..).zip([20, 960, 1020, 1960, 2020]) {
            wait_until("the next hit is due", || now_millis() >= first * 1000 + millis);
            emitted.extend(dir.run_workload(&format!("name at-{millis} emit_logged {count}")));
        }
        recorder.stop();
        Self { dir, emitted, second: first + 1 }
    }

    /// Returns the hits by comm that the workload emitted in `window`, in nanoseconds of Unix time.
    fn emitted_in(&self, window: Range<u64>) -> Counts {
        count_by(self.emitted.iter().filter(|hit| window.contains(&number(&hit["from"]))), "comm")
    }

    /// Returns the hits by comm that `window_args` select, which are expanded in [`ODD_TIME_ZONE`].
    fn selected_by(&self, window_args: &str) -> Counts {
        let output = self.dir.run(&format!(
            "export TZ={ODD_TIME_ZONE}
             nsrecord report -s comm --format json {window_args}"
        ));
        event_rows(&output.json()["events"][0], "comm")
    }

    fn check_absolute_times(&self) {
        let expected = self.emitted_in(self.second * SECOND..(self.second + 1) * SECOND);
        assert!(!expected.is_empty() && expected.len() < 5, "{expected:?}");
        for format in ["+%T", "'+%F %T'", "+%FT%T%:z", "-u +%FT%TZ", "+@%s", "-u '+%T UTC'"] {
            let since = format!("$(date -d @{} {format})", self.second);
            let until = format!("$(date -d @{} {format})", self.second + 1);
            let selected = self.selected_by(&format!(r#"--since "{since}" --until "{until}""#));
            assert_eq!(selected, expected, "{format}");
        }
    }

    /// A relative time counts from the start of the program, so this takes the window that the
    /// report states.
    fn check_relative_times(&self) {
        for template in ["'{}ms ago'", "-{}ms"] {
            let relative =
                |second: u64| template.replace("{}", &(now_millis() - second * 1000).to_string());
            let since = relative(self.second);
            let until = relative(self.second + 1);
            let report = self.dir.report(&format!("-s comm --since {since} --until {until}"));
            let window = unix_nanos(&report["start"])..unix_nanos(&report["end"]);
            let start = self.second * SECOND;
            assert!((start..start + SECOND / 2).contains(&window.start), "{report}");
            assert_eq!(event_rows(&report["events"][0], "comm"), self.emitted_in(window));
        }
    }

    fn check_whole_minute(&self) {
        let minute = self.second / 60 * 60;
        let since = format!("$(date -d @{minute} +%R)");
        let until = format!("$(date -d @{} +%R)", minute + 60);
        assert_eq!(
            self.selected_by(&format!("--time {since},{until}")),
            self.emitted_in(minute * SECOND..(minute + 60) * SECOND)
        );
    }
}

fn a_window_of_one_second_selects_exactly_its_hits() {
    let recording = ThreeSeconds::record();
    recording.check_absolute_times();
    recording.check_relative_times();
    recording.check_whole_minute();
}
