//! Names from the runtimes' files, here laid out by hand under a host root of the test's own.

use crate::support::*;
use serde_json::json;

crate::tests![Kernel;
    a_pod_is_named_from_each_source,
    bad_metadata_leaves_the_id,
    twenty_containers_in_a_row_give_twenty_rows,
    namespaces_alone_make_a_container,
    a_window_of_one_second_selects_exactly_its_hits,
    top_drills_down_follows_resizes_and_restores_the_terminal: "tmux",
];

const UID: &str = "7c1e9a52-03bd-4f6e-8a11-5d2c9e40b7f3";

pub fn id(seed: u32) -> String {
    format!("{:08x}", seed.wrapping_add(1).wrapping_mul(0x9e37_79b9)).repeat(8)
}

pub fn docker_config(scene: &Scene, id: &str, name: &str) {
    let config = json!({"Name": format!("/{name}"), "Args": ["--key=hunter2"], "Config": {"Image": "shop/web:1.4", "Env": ["KEY=hunter2"], "Labels": {"tier": "front"}}});
    scene.write(&format!("host/var/lib/docker/containers/{id}/config.v2.json"), config.to_string());
}

fn a_pod_is_named_from_each_source() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let containerd = |id: &str, annotations| {
        scene.write(
            &format!("host/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}/config.json"),
            json!({"annotations": annotations}).to_string(),
        )
    };
    let [name, namespace, kind] = ["sandbox-name", "sandbox-namespace", "container-type"]
        .map(|key| format!("io.kubernetes.cri.{key}"));
    containerd(
        &id(1),
        json!({&name: "cart-0", &namespace: "shop", &kind: "container", "io.kubernetes.cri.container-name": "app", "io.kubernetes.cri.image-name": "cart:7"}),
    );
    containerd(
        &id(2),
        json!({&name: "cart-0", &namespace: "shop", &kind: "sandbox", "io.kubernetes.cri.sandbox-uid": UID}),
    );
    let labels = |name: &str| json!({"io.kubernetes.pod.name": "cart-0", "io.kubernetes.pod.namespace": "shop", "io.kubernetes.container.name": name});
    scene.write(
        &format!("host/run/containers/storage/overlay-containers/{}/userdata/config.json", id(3)),
        json!({"annotations": labels("crio")}).to_string(),
    );
    scene.write(
        &format!("host/var/lib/docker/containers/{}/config.v2.json", id(4)),
        json!({"Name": "/k8s_x", "Config": {"Labels": labels("dockerd")}}).to_string(),
    );
    scene.sh(&format!("mkdir -p host/var/log/containers host/var/log/pods/shop_cart-0_{UID}")).ok();
    let recorder = scene.record(&format!("-G {} -e {RARE} --host-root host", top.path));
    for (count, prefix) in (1..).zip(["cri-containerd-", "", "crio-", "", "", "", ""]) {
        scene.work(&format!(
            "join {} storm {count}",
            top.child(&format!("kubepods/burstable/pod{UID}/{prefix}{}", id(count)))
        ));
    }
    std::thread::sleep(std::time::Duration::from_millis(1500));
    let long = "x".repeat(218);
    scene
        .sh(&format!(
            "cd host/var/log/containers; ln -s /gone cart-0_shop_late-{}.log; ln -s /gone cart-0_shop_{long}-{}.log",
            id(5),
            &id(6)[..20]
        ))
        .ok();
    wait_until("the late link is seen", || {
        scene.rows("container", "").contains_key("shop/cart-0/late")
    });
    recorder.stop();
    let unnamed = &id(7)[..12];
    let expected = ["app", "POD", "crio", "dockerd", "late", &long, unnamed]
        .into_iter()
        .zip(1..)
        .map(|(name, count)| (format!("shop/cart-0/{name}|cart-0|shop|{UID}"), count));
    assert_eq!(scene.rows("container,pod,namespace,pod_uid", ""), counts(expected));
    assert_eq!(
        scene.rows("image,runtime", "--container app --pod shop/cart-*"),
        counts([("cart:7|containerd", 1)])
    );
}

fn bad_metadata_leaves_the_id() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    docker_config(&scene, &id(0), "good");
    scene.write("outside.json", r#"{"Name": "/outside"}"#);
    let spoilers = [
        "true",
        "echo -n '{\"Name\": \"/hal' >$file",
        "truncate -s 100G $file",
        "mkfifo $file",
        "ln -s $PWD/outside.json $file",
        "printf '[%.0s' {1..99999} >$file",
        "echo '{\"Name\": 7}' >$file",
    ];
    let recorder = scene.record(&format!("-G {} -e {RARE} --host-root host", top.path));
    for (seed, spoil) in (1..).zip(spoilers).chain([(0, "true")]) {
        scene
            .sh(&format!(
                "file=host/var/lib/docker/containers/{}/config.v2.json; mkdir -p $(dirname $file); {spoil}",
                id(seed)
            ))
            .ok();
        scene.work(&format!("join {} storm 5", top.child(&format!("docker/{}/sub", id(seed)))));
    }
    recorder.stop();
    assert_eq!(
        scene.rows("container", ""),
        counts(
            (1..=7)
                .map(|seed| id(seed)[..12].to_owned())
                .chain(["good".into()])
                .map(|name| (name, 5))
        )
    );
    let listed = scene.sh("nsrecord containers good --format json; nsrecord dump").ok().out;
    assert!(listed.contains(r#""labels":{"tier":"front"}"#) && !listed.contains("hunter2"));
}

fn twenty_containers_in_a_row_give_twenty_rows() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-a -e {RARE}"));
    let fired: Vec<_> = (101..=120)
        .flat_map(|count| scene.work(&format!("join {} unshare c fire {count}", top.folder)))
        .collect();
    recorder.stop();
    let mut found: Vec<u64> = scene.rows("cgroup_id", "").into_values().collect();
    found.sort_unstable();
    println!("{} inodes", tally(&fired, "cgroupns").len());
    assert_eq!(found, (101..=120).collect::<Vec<_>>());
}

fn namespaces_alone_make_a_container() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    let recorder = scene.record(&format!("-G {} -e {RARE}", top.path));
    let fired = scene.work(&format!(
        "join {} storm 1 fork (unshare nu fire 2) fork (unshare nu storm 3)",
        top.folder
    ));
    recorder.stop();
    let rows = scene.rows("container", "");
    assert!(
        rows.len() == 3
            && rows["-"] == 1
            && rows.keys().filter(|name| name.starts_with("ns-")).count() == 2,
        "{rows:?}"
    );
    let (label, _) = scene.rows("netns", "").into_iter().find(|(_, count)| *count == 2).unwrap();
    assert!(label.starts_with(fired[0]["netns"].as_str().unwrap()));
    assert_eq!(
        scene.sh(&format!("nsrecord containers net:{label} --format json")).json()["containers"][0]
            ["samples"],
        2
    );
}

fn a_window_of_one_second_selects_exactly_its_hits() {
    let scene = Scene::new();
    let recorder = scene.record(&format!("-a -e {RARE}"));
    let now = || jiff::Timestamp::now();
    let first = now().as_second() + 1;
    // Hits come close to both ends of three seconds in a row. One that is late is counted in the second that it reports.
    let mut fired = Vec::new();
    for (count, millis) in (1..).zip([20, 960, 1020, 1960, 2020]) {
        wait_until("its moment", || now().as_millisecond() >= first * 1000 + millis);
        fired.extend(scene.work(&format!("name at-{millis} fire {count}")));
    }
    recorder.stop();
    let second = first + 1;
    let expected = tally(
        fired.iter().filter(|hit| hit["from"].as_i64().unwrap() / 1_000_000_000 == second),
        "comm",
    );
    assert!(!expected.is_empty() && expected.len() < 5);
    let zone = "TZ='<+0545>-5:45'";
    for spelling in ["+%T", "'+%F %T'", "+%FT%T%:z", "-u +%FT%TZ", "+@%s", "-u '+%T UTC'"] {
        let window = format!(
            "--since \"$(date -d @{second} {spelling})\" --until \"$(date -d @{} {spelling})\"",
            second + 1
        );
        let report = scene
            .sh(&format!("export {zone}; nsrecord report -s comm --format json {window}"))
            .json();
        assert_eq!(rows_of(&report["events"][0], "comm"), expected, "{spelling}");
    }
    // A relative time is read against the moment that the program starts, so its window is checked by what it reports.
    for (before, after) in [("", " ago"), ("-", "")] {
        let ago =
            |second: i64| format!("'{before}{}ms{after}'", now().as_millisecond() - second * 1000);
        let report = scene
            .sh(&format!(
                "nsrecord report -s comm --format json --since {} --until {}",
                ago(second),
                ago(second + 1)
            ))
            .json();
        let [start, end] = ["start", "end"].map(|end| {
            report[end].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_nanosecond() as i64
        });
        assert!((0..500_000_000).contains(&(start - second * 1_000_000_000)), "{report}");
        assert_eq!(
            rows_of(&report["events"][0], "comm"),
            tally(
                fired.iter().filter(|hit| (start..end).contains(&hit["from"].as_i64().unwrap())),
                "comm"
            )
        );
    }
    let minute = scene
        .sh(&format!(
            "export {zone}; nsrecord report -s comm --format json --time $(date -d @{second} +%R),$(date -d @{} +%R)",
            second + 60
        ))
        .json();
    assert_eq!(
        rows_of(&minute["events"][0], "comm"),
        tally(
            fired
                .iter()
                .filter(|hit| hit["from"].as_i64().unwrap() / 60_000_000_000 == second / 60),
            "comm"
        )
    );
}

fn top_drills_down_follows_resizes_and_restores_the_terminal() {
    let (scene, top) = (Scene::new(), Cgroup::new());
    docker_config(&scene, &id(0), "web");
    let _busy = scene.work_until_pause(&format!(
        "join {} spawn (name spinner burn 100000) pause",
        top.child(&format!("docker/{}", id(0)))
    ));
    let _server = scene.spawn("env LC_ALL=C.UTF-8 tmux -S socket -f /dev/null -D");
    wait_until("tmux is up", || scene.path("socket").exists());
    let tmux =
        |command: &str| scene.sh(&format!("LC_ALL=C.UTF-8 tmux -S socket {command}")).ok().out;
    let shows = |words: &[&str]| {
        wait_until(&format!("the screen shows {words:?}"), || {
            words.iter().all(|word| tmux("capture-pane -p").contains(word))
        })
    };
    tmux("new-session -d -x 100 -y 20 'bash --norc'");
    for (round, quit) in
        ["send-keys q", "send-keys C-c", "run-shell 'kill $(cat pid)'"].into_iter().enumerate()
    {
        let run =
            format!("sh -c 'echo \\$\\$ >pid; exec nsrecord top -G {} --host-root host'", top.path);
        tmux(&format!(
            "send-keys \"clear; stty -g >before; {run}; stty -g | cmp - before && echo restored-\\$(({round}))\" Enter"
        ));
        shows(&["workloads", "web", "█"]);
        if round == 0 {
            tmux("send-keys Enter");
            shows(&["web > processes", "spinner"]);
            tmux("send-keys Enter");
            shows(&["spinner > functions", "burn_cycles"]);
            tmux("resize-window -x 3 -y 2; sleep 0.3; tmux -S socket resize-window -x 50 -y 8");
            shows(&["last 16 s", "q quit"]);
            tmux("resize-window -x 100 -y 20 ';' send-keys Left Left Space");
            shows(&["workloads", "last 33 s", "PAUSED"]);
        }
        tmux(&quit.replace("cat pid", &format!("cat {}", scene.path("pid").display())));
        shows(&[&format!("restored-{round}")]);
        assert_eq!(
            tmux("display-message -p '#{alternate_on} #{cursor_flag} #{wrap_flag}'").trim(),
            "0 1 1"
        );
    }
}
