//! Recording to standard output, which the command and the recorder's messages can share.

use crate::common::*;

live_tests! {
    a_commands_output_stays_out_of_standard_output_under_any_name: [Root],
    a_recording_is_not_mixed_with_the_recorders_messages: [Root],
}

fn a_commands_output_stays_out_of_standard_output_under_any_name() {
    let dir = TestDir::new();
    dir.run("ln -s /dev/stdout link");
    for name in
        ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "/dev//stdout", "link", "/dev/fd/3"]
    {
        for redirection in [">out.bin 3>&1", "3>&1 | cat >out.bin"] {
            let command = "sh -c 'echo hello; workload emit 5'";
            let output = dir.record_markers(&format!("-o {name} -- {command} {redirection}"));
            assert_contains(&output.stderr, &["hello\n"]);
            dir.run("nsrecord info --verify");
            assert_eq!(dir.rows("comm", ""), counts([("workload", 5)]), "{name} {redirection}");
        }
    }
    for name in ["other.bin", "/dev/null"] {
        assert_eq!(dir.record_markers(&format!("-o {name} -- echo hello")).stdout, "hello\n");
    }
}

fn a_recording_is_not_mixed_with_the_recorders_messages() {
    let dir = TestDir::new();
    for args in ["-o /dev/stderr -- true", "-o - -- true >&2"] {
        let output = dir.try_run(&format!("nsrecord {args}"));
        output.assert_failure(2, &["standard error would damage the recording"]);
    }
}
