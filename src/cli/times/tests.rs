//! Tests of the spellings of times, and of the days that they are taken on.

use super::*;

const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

/// Returns a time in 2026, from its `MM-DDTHH:MM:SS` in UTC.
fn utc(text: &str) -> UnixNs {
    UnixNs::from_timestamp(format!("2026-{text}Z").parse().unwrap())
}

fn utc_window(since: &str, until: &str) -> TimeWindow {
    TimeWindow { since: utc(since), until: utc(until) }
}

/// Parses a window in Berlin on Friday, 25 December, for a recording between two UTC times.
fn parse(recorded: [&str; 2], since: &str, until: Option<&str>) -> Result<ParsedWindow> {
    let recorded = TimeSpan::new(utc(recorded[0]), utc(recorded[1]));
    TimeParser::new(TimeZone::posix(BERLIN).unwrap(), utc("12-25T13:12:30"), Some(recorded))
        .parse_window(Some(since), until)
}

fn parse_since(recorded: [&str; 2], since: &str) -> UnixNs {
    parse(recorded, since, None).unwrap().window.since
}

fn error_of(parsed: Result<ParsedWindow>) -> String {
    parsed.err().expect("it should be refused").to_string()
}

const NOON: [&str; 2] = ["12-25T13:00:00", "12-25T13:05:00"];

#[test]
fn every_spelling_means_the_same_instant() {
    let spellings = [
        "14:02:30",
        "2026-12-25 14:02:30",
        "2026-12-25T14:02:30",
        "2026-12-25T08:02:30-05:00",
        "2026-12-25t13:02:30.000z",
        "13:02:30 UTC",
        "5:02:30-08",
        "@1798203750",
        "10m ago",
        "10 minutes ago",
        "-10m",
        "today 14:02:30",
        "Fri 14:02:30",
        "FRIDAY at 2:02:30 p.m.",
        "2:02:30pm",
        "2:02:30\u{202f}PM today",
        "Dec 25 14:02:30",
        "Dec 25 14:02:30.000000",
        "I1225 14:02:30.000000",
        "ts=2026-12-25T13:02:30Z",
        "time=\"2026-12-25T13:02:30Z\"",
        "2026-12-25T14:02:30+0100",
        "2026-12-25T14:02:30+01:00[Europe/Berlin]",
        "Fri 2026-12-25 14:02:30 CET; 10min ago",
        "Fri 2026-12-25 05:02:30 PST",
        "Fri Dec 25 13:02:30 UTC 2026",
        "Fri Dec 25 02:02:30 PM CET 2026",
        "Fri 25 Dec 2026 02:02:30 PM CET",
        "Fri 25 Dec 13:02:30 GMT 2026",
        "Fri Dec 25 14:02:30 2026 +0100",
        "Fri, 25 Dec 2026 13:02:30 GMT",
        "Fri, 25 Dec 2026 18:32:30 +0530",
        "2026/12/25 14:02:30",
        "2026-12-25 18:32:30.000000000 +0530 IST m=+0.000012",
        "[25/Dec/2026:13:02:30 +0000]",
        "25/Dec/2026 14:02:30",
        "2026-12-25 14:02:30,000",
        "December 25, 2026 2:02:30 PM",
        "Dec 25, 2026 @ 14:02:30.000",
        "25.12.2026 14:02:30",
        "12/25/2026, 2:02:30 PM",
        "25/12/2026 14:02:30",
        " 1798203750 ",
        "1798203750000",
        "1798203750000000000",
        "10m",
        "now-10m",
        "NOW - 10M",
    ];
    let expected = TimeWindow { since: utc("12-25T13:02:30"), until: UnixNs::MAX };
    for text in spellings {
        let parsed = parse(NOON, text, None).unwrap();
        assert_eq!(parsed.window, expected, "{text}");
        assert!(parsed.warnings.is_empty(), "{text}");
    }
}

#[test]
fn days_count_back_from_now_and_an_epoch_may_have_a_fraction() {
    assert_eq!(parse_since(NOON, "last tuesday 14:02"), utc("12-22T13:02:00"));
    assert_eq!(parse_since(NOON, "last friday 14:02"), utc("12-18T13:02:00"));
    assert_eq!(parse_since(NOON, "yesterday"), utc("12-23T23:00:00"));
    assert_eq!(parse_since(NOON, "@1798203750.5"), utc("12-25T13:02:30.5"));
}

#[test]
fn other_text_is_not_a_time() {
    let texts = ["", "25:00", "14", "1402", "14:02 Mars/Olympus", "Mon 2026-12-25", "last 14:02"];
    for text in texts.into_iter().chain(["@", "@-1", "soon ago", "é:é"]) {
        assert!(error_of(parse(NOON, text, None)).contains("is not a time"), "{text}");
    }
}

#[test]
fn a_bare_time_is_on_the_recordings_day_even_across_midnight() {
    let night = ["12-20T22:50:00", "12-20T23:10:00"];
    let parsed = parse(night, "23:59", Some("00:01")).unwrap();
    assert_eq!(parsed.window, utc_window("12-20T22:59:00", "12-20T23:01:00"));
    assert!(parsed.warnings.is_empty());
    assert_eq!(parse_since(night, "00:05"), utc("12-20T23:05:00"));
    assert_eq!(parse_since(night, "23:00"), utc("12-20T22:00:00"));
    assert!(error_of(parse(night, "23:59", Some("23:59"))).contains("not after"));

    let parsed = parse(["12-18T00:00:00", "12-22T10:00:00"], "14:02", Some("14:03")).unwrap();
    assert_eq!(parsed.window, utc_window("12-21T13:02:00", "12-21T13:03:00"));
    assert_eq!(parsed.warnings.len(), 1);
}

#[test]
fn an_end_before_the_start_is_never_silently_a_whole_day_later() {
    let swapped = error_of(parse(NOON, "14:02:40", Some("14:02:30")));
    assert!(swapped.contains("not after"), "{swapped}");
    assert!(error_of(parse(NOON, "18:00", Some("09:00"))).contains("'2026-12-26 09:00'"));
    let parsed = parse(["12-23T12:00:00", "12-24T12:00:00"], "18:00", Some("09:00")).unwrap();
    assert_eq!(parsed.window, utc_window("12-23T17:00:00", "12-24T08:00:00"));
    assert!(parsed.warnings[0].contains("taken on 2026-12-24"), "{:?}", parsed.warnings);
}

#[test]
fn daylight_saving_changes_are_never_guessed() {
    let fold = error_of(parse(["10-25T00:00:00", "10-25T02:00:00"], "02:30", None));
    assert!(fold.contains("2026-10-25T02:30:00+02:00"), "{fold}");
    assert!(fold.contains("2026-10-25T02:30:00+01:00"), "{fold}");

    let second_hour = ["10-25T01:20:00", "10-25T01:40:00"];
    assert_eq!(parse_since(second_hour, "02:30"), utc("10-25T01:30:00"));

    let parsed = parse(["10-24T23:00:00", "10-25T03:00:00"], "01:30", Some("03:30")).unwrap();
    assert_eq!(parsed.window, utc_window("10-24T23:30:00", "10-25T02:30:00"));
    assert!(parsed.warnings.is_empty());

    let gap = error_of(parse(["03-29T00:00:00", "03-29T02:00:00"], "02:30", None));
    assert!(gap.contains("does not exist"), "{gap}");
}

#[test]
fn an_ambiguous_time_gets_its_reason() {
    let date = error_of(parse(NOON, "01/02/2026 14:02", None));
    assert!(date.contains("either number can be the month"), "{date}");
    assert!(date.contains("2026-01-02 or 2026-02-01"), "{date}");
    assert!(error_of(parse(NOON, "14:02 IST", None)).contains("'IST' is ambiguous"));
    assert!(error_of(parse(NOON, "+30s", None)).contains("counts from a start"));
}

#[test]
fn a_log_of_last_december_is_not_of_the_coming_one() {
    let expected = UnixNs::from_timestamp("2025-12-31T22:59:00Z".parse().unwrap());
    assert_eq!(parse_since(["01-01T00:00:00", "01-01T01:00:00"], "Dec 31 23:59:00"), expected);
}

#[test]
fn a_range_is_one_time_or_two_whatever_commas_they_have() {
    let recorded = Some(TimeSpan::new(utc(NOON[0]), utc(NOON[1])));
    let parser =
        || TimeParser::new(TimeZone::posix(BERLIN).unwrap(), utc("12-25T13:12:30"), recorded);
    let cases = [
        ("14:02", "13:02:00", "13:03:00"),
        ("2:02pm", "13:02:00", "13:03:00"),
        ("2pm", "13:00:00", "14:00:00"),
        ("2026-12-25 14:02:30,123", "13:02:30", "13:02:31"),
        ("14:02,+30s", "13:02:00", "13:02:30"),
        ("14:02:10,14:02:20", "13:02:10", "13:02:20"),
        ("14:02 to 14:04", "13:02:00", "13:04:00"),
        ("Fri, 25 Dec 2026 13:02:30 GMT,+1m", "13:02:30", "13:03:30"),
        ("2026-12-25 14:02:30,500,2026-12-25 14:02:31,250", "13:02:30.5", "13:02:31.25"),
        ("now-10m,now", "13:02:30", "13:12:30"),
    ];
    for (text, since, until) in cases {
        let expected = utc_window(&format!("12-25T{since}"), &format!("12-25T{until}"));
        assert_eq!(parser().parse_range(text).unwrap().window, expected, "{text}");
    }
    let day = parser().parse_range("yesterday").unwrap().window;
    assert_eq!(day, utc_window("12-23T23:00:00", "12-24T23:00:00"));
    assert_eq!(parser().parse_range("10m").unwrap().window.until, UnixNs::MAX);
    assert_eq!(parser().parse_range(",14:02").unwrap().window.since, UnixNs::MIN);
    assert!(error_of(parser().parse_range("14:02,soon")).contains("'soon' is not a time"));
}
