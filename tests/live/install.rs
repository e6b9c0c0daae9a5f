//! An installed program needs nothing from the checkout.

use crate::support::*;

crate::tests![Kernel Consent; installs_from_git_and_from_the_packaged_crate: "git" "cargo"];

/// Both installs start from a copy of the tests' own dependencies, which keeps them quick.
fn installs_from_git_and_from_the_packaged_crate() {
    let scene = Scene::new();
    let script = format!(
        "export CARGO_TARGET_DIR=$PWD/target CARGO_INCREMENTAL=0
         mkdir -p $CARGO_TARGET_DIR; tar -cC {built} --exclude='*nsrecord*' --exclude='live-*' --exclude=incremental debug | tar -xC $CARGO_TARGET_DIR
        mkdir repository; (cd $PROJECT; tar -c --exclude=target --exclude=.git --exclude=./fuzz .) | tar -xC repository
         (cd repository; git init -q; git add .; git -c user.name=test -c user.email=test@example.org commit -qm test; cargo package -q --no-verify)
         tar -xf $CARGO_TARGET_DIR/package/nsrecord-*.crate
         install() {{ cargo install -q --locked --debug --config profile.dev.package.nsrecord.opt-level=0 \"$@\"; }}
         install --root from-git --git file://$PWD/repository nsrecord
         install --root from-crate --path nsrecord-*/
         rm -rf repository nsrecord-*/",
        built = concat!(env!("CARGO_TARGET_TMPDIR"), "/..")
    );
    scene.sh(&script).ok();
    for root in ["from-git", "from-crate"] {
        let report = scene.sh(&format!("{root}/bin/nsrecord -a -e {RARE} -o out.bin -- workload storm 5; {root}/bin/nsrecord report -s comm --format json")).json();
        assert_eq!(rows_of(&report["events"][0], "comm"), counts([("workload", 5)]));
    }
}
