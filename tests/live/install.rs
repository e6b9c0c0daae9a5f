//! An installed program needs nothing from the checkout.

use crate::common::*;
use crate::live::*;

live_tests! {
    installs_from_git_and_from_the_packaged_crate:
        [Root, Slow, Program("git"), Program("cargo")],
}

/// Installs into `from-git` and `from-crate`, and removes the sources. `$1` is the tests' own
/// target directory, whose compiled dependencies keep both builds short.
const INSTALL_SCRIPT: &str = r#"
export CARGO_TARGET_DIR=$PWD/target CARGO_INCREMENTAL=0
mkdir target repository
tar -cC "$1" --exclude='*nsrecord*' --exclude='live-*' --exclude='integration-*' \
    --exclude=incremental debug | tar -xC target
tar -cC "$PROJECT" --exclude=target --exclude=.git --exclude=./fuzz . | tar -xC repository
(
    cd repository
    git init -q
    git add .
    git -c user.name=test -c user.email=test@example.org commit -qm test
    cargo package -q --no-verify
)
tar -xf target/package/nsrecord-*.crate
install() {
    cargo install -q --locked --debug --config profile.dev.package.nsrecord.opt-level=0 "$@"
}
install --root from-git --git "file://$PWD/repository" nsrecord
install --root from-crate --path nsrecord-*/
rm -rf repository nsrecord-*/
"#;

fn installs_from_git_and_from_the_packaged_crate() {
    let dir = TestDir::new();
    dir.write("install.sh", INSTALL_SCRIPT);
    dir.run(concat!("bash -eo pipefail install.sh ", env!("CARGO_TARGET_TMPDIR"), "/.."));

    for root in ["from-git", "from-crate"] {
        let program = format!("{root}/bin/nsrecord");
        dir.run(&format!("{program} -a -e {MARKER_TRACEPOINT} -o out.bin -- workload emit 5"));
        let report = dir.run(&format!("{program} report -s comm --format json")).json();
        assert_eq!(event_rows(&report["events"][0], "comm"), counts([("workload", 5)]), "{root}");
    }
}
