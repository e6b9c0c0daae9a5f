//! Every export of the [`shop`] recording has exactly its samples, according to another reader.

mod flame_graph;
mod folded;
mod parquet;
mod perf;
mod pprof;
mod weights;

use crate::fixtures::shop;

const FILE_FORMATS: [&str; 4] = ["folded", "flamegraph", "pprof", "perf"];

#[test]
fn an_exported_file_is_private_and_replaces_the_old_one() {
    let dir = shop::dir();
    for format in FILE_FORMATS {
        dir.write("exported", "earlier");
        dir.run(&format!("umask 0; nsrecord export --format {format} -o exported"));
        assert_ne!(dir.read("exported"), b"earlier", "{format}");
        assert_eq!(dir.run("stat -c %a exported; ls -A").stdout, "600\nexported\nout.bin\n");
    }
}

#[test]
fn an_export_does_not_overwrite_its_input() {
    let dir = shop::dir();
    for format in FILE_FORMATS {
        dir.try_run(&format!("nsrecord export --format {format} -o ./out.bin"))
            .assert_failure(2, &["is one of the inputs"]);
    }
    assert_eq!(dir.read("out.bin"), shop::recording());
}
