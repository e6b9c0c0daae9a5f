//! Containers get their names from the runtimes' files, which these tests write themselves.

use crate::common::*;
use crate::live::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::Duration;

live_tests! {
    a_pod_is_named_from_each_source: [Root],
    bad_metadata_leaves_the_id: [Root],
    twenty_containers_in_a_row_have_twenty_rows: [Root],
    namespaces_alone_make_a_container: [Root],
}

const POD_UID: &str = "7c1e9a52-03bd-4f6e-8a11-5d2c9e40b7f3";

/// Returns the labels that the kubelet puts on a container of the pod `shop/cart-0`.
fn kubelet_labels(container_name: &str) -> Value {
    json!({
        "io.kubernetes.pod.name": "cart-0",
        "io.kubernetes.pod.namespace": "shop",
        "io.kubernetes.container.name": container_name,
    })
}

/// Writes the files of containers 1 and 2 as containerd does, of 3 as CRI-O does, and of 4 as
/// Docker does. All are in the pod `shop/cart-0`.
fn write_pod_metadata(dir: &TestDir) {
    let containerd_tasks = "host/run/containerd/io.containerd.runtime.v2.task/k8s.io";
    let app = json!({"annotations": {
        "io.kubernetes.cri.sandbox-name": "cart-0",
        "io.kubernetes.cri.sandbox-namespace": "shop",
        "io.kubernetes.cri.container-type": "container",
        "io.kubernetes.cri.container-name": "app",
        "io.kubernetes.cri.image-name": "cart:7",
    }});
    dir.write(&format!("{containerd_tasks}/{}/config.json", container_id(1)), app.to_string());
    let sandbox = json!({"annotations": {
        "io.kubernetes.cri.sandbox-name": "cart-0",
        "io.kubernetes.cri.sandbox-namespace": "shop",
        "io.kubernetes.cri.container-type": "sandbox",
        "io.kubernetes.cri.sandbox-uid": POD_UID,
    }});
    dir.write(&format!("{containerd_tasks}/{}/config.json", container_id(2)), sandbox.to_string());

    let crio_dir = format!("host/run/containers/storage/overlay-containers/{}", container_id(3));
    let crio = json!({"annotations": kubelet_labels("crio")});
    dir.write(&format!("{crio_dir}/userdata/config.json"), crio.to_string());

    let docker_dir = format!("host/var/lib/docker/containers/{}", container_id(4));
    let docker = json!({"Name": "/k8s_x", "Config": {"Labels": kubelet_labels("dockerd")}});
    dir.write(&format!("{docker_dir}/config.v2.json"), docker.to_string());

    dir.run(&format!("mkdir -p host/var/log/containers host/var/log/pods/shop_cart-0_{POD_UID}"));
}

fn a_pod_is_named_from_each_source() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    write_pod_metadata(&dir);
    let recorder = dir.start_marker_recorder(&format!("-G {} --host-root host", cgroup.path));
    // Container N has N samples.
    for (index, prefix) in (1..).zip(["cri-containerd-", "", "crio-", "", "", "", ""]) {
        let path = format!("kubepods/burstable/pod{POD_UID}/{prefix}{}", container_id(index));
        dir.run_workload(&format!("join {} emit {index}", cgroup.child(&path)));
    }

    // Containers 5 and 6 have only the kubelet's log links, which come late. The kubelet cuts a
    // link's name to 255 bytes, and with it the id. Nothing names container 7.
    std::thread::sleep(Duration::from_millis(1500));
    let long_name = "x".repeat(218);
    for link in [
        format!("cart-0_shop_late-{}.log", container_id(5)),
        format!("cart-0_shop_{long_name}-{}.log", &container_id(6)[..20]),
    ] {
        std::os::unix::fs::symlink("/gone", dir.path("host/var/log/containers").join(link))
            .unwrap();
    }
    wait_until("the late link is seen", || {
        dir.rows("container", "").contains_key("shop/cart-0/late")
    });
    recorder.stop();

    let short_id = &container_id(7)[..12];
    let names = ["app", "POD", "crio", "dockerd", "late", &long_name, short_id];
    let labels = names.map(|name| format!("shop/cart-0/{name}|cart-0|shop|{POD_UID}"));
    assert_eq!(dir.rows("container,pod,namespace,pod_uid", ""), counts(labels.iter().zip(1..)));
    assert_eq!(
        dir.rows("image,runtime", "--container app --pod shop/cart-*"),
        counts([("cart:7|containerd", 1)])
    );
}

fn bad_metadata_leaves_the_id() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let run_container = |id: &str| {
        dir.run_workload(&format!("join {} emit 5", cgroup.child(&format!("docker/{id}/sub"))));
    };
    write_docker_config(&dir, &container_id(0), "good");
    dir.write("outside.json", r#"{"Name": "/outside"}"#);
    let ways_to_write_a_bad_config = [
        "true",
        r#"echo -n '{"Name": "/hal' >$config"#,
        "truncate -s 100G $config",
        "mkfifo $config",
        "ln -s $PWD/outside.json $config",
        "printf '[%.0s' {1..99999} >$config",
        r#"echo '{"Name": 7}' >$config"#,
    ];

    let recorder = dir.start_marker_recorder(&format!("-G {} --host-root host", cgroup.path));
    let mut expected = counts([("good", 5)]);
    for (seed, write_bad_config) in (1..).zip(ways_to_write_a_bad_config) {
        let id = container_id(seed);
        dir.run(&format!(
            "config=host/var/lib/docker/containers/{id}/config.v2.json
             mkdir -p $(dirname $config)
             {write_bad_config}"
        ));
        run_container(&id);
        expected.insert(id[..12].to_owned(), 5);
    }
    run_container(&container_id(0));
    recorder.stop();

    assert_eq!(dir.rows("container", ""), expected);
    let listed = dir.run("nsrecord containers good --format json; nsrecord dump").stdout;
    assert_contains(&listed, &[r#""labels":{"tier":"front"}"#]);
    assert!(!listed.contains("hunter2"));
}

/// The kernel hands a freed namespace's inode to the next one, so the inode cannot tell them apart.
fn twenty_containers_in_a_row_have_twenty_rows() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_marker_recorder("-a");
    let mut counts_by_inode: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
    for count in 101..=120 {
        let emitted =
            dir.run_workload(&format!("join {} unshare c emit_logged {count}", cgroup.dir));
        let inode = emitted[0]["cgroupns"].as_str().unwrap().parse().unwrap();
        counts_by_inode.entry(inode).or_default().push(count);
    }
    recorder.stop();
    assert!(counts_by_inode.len() < 20, "no inode was reused, so this run proves nothing");

    let rows = dir.rows("cgroup_id", "");
    assert_eq!(rows.len(), 20, "{rows:?}");
    for (inode, expected) in counts_by_inode {
        let of_inode = rows.iter().filter(|(label, _)| label.contains(&format!("/{inode:#x}")));
        let mut found: Vec<u64> = of_inode.map(|(_, count)| *count).collect();
        found.sort_unstable();
        assert_eq!(found, expected, "{inode:#x} in {rows:?}");
    }
}

fn namespaces_alone_make_a_container() {
    let dir = TestDir::new();
    let cgroup = Cgroup::new();
    let recorder = dir.start_marker_recorder(&format!("-G {}", cgroup.path));
    let emitted = dir.run_workload(&format!(
        "join {} emit 1 fork (unshare nu emit_logged 2) fork (unshare nu emit 3)",
        cgroup.dir
    ));
    recorder.stop();

    let rows = dir.rows("container", "");
    assert_eq!(rows.len(), 3, "{rows:?}");
    assert_eq!(rows["-"], 1, "{rows:?}");
    assert_eq!(rows.keys().filter(|name| name.starts_with("ns-")).count(), 2, "{rows:?}");
    let (netns, _) = dir.rows("netns", "").into_iter().find(|(_, count)| *count == 2).unwrap();
    assert!(netns.starts_with(emitted[0]["netns"].as_str().unwrap()));
    assert_eq!(dir.containers(&format!("net:{netns}"))[0]["samples"], 2);
}
