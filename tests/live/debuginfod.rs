//! Debug files from a debuginfod server, which here is a thread of the test.

use crate::common::*;
use crate::live::*;
use crate::source_lines::{build_c, share_in_inner_loop};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

live_tests! {
    debuginfod_is_asked_once_and_only_by_commands_that_need_it: [Root, Program("objcopy")],
    a_wrong_large_or_late_debug_file_is_not_used: [Root, Program("objcopy")],
}

/// A server on the loopback address, which stops when it is dropped.
struct MockServer {
    address: std::net::SocketAddr,
    /// The paths that were asked for.
    requests: Arc<Mutex<Vec<String>>>,
    thread: Option<JoinHandle<()>>,
}

impl MockServer {
    /// Starts a server that sends `response` for one build id, and then waits for the client to
    /// close if `stalls`.
    fn start(build_id: &str, response: Vec<u8>, stalls: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (log, known_path) = (requests.clone(), format!("/buildid/{build_id}/debuginfo"));
        let thread = std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
                // A connection without a request is the signal to stop.
                let Some(request) = lines.next() else { return };
                lines.find(String::is_empty);
                let path = request.split(' ').nth(1).unwrap().to_owned();
                let is_known = path == known_path;
                log.lock().unwrap().push(path);
                let not_found = b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n";
                _ = (&stream).write_all(if is_known { &response } else { not_found });
                if stalls && is_known {
                    lines.next();
                }
            }
        });
        Self { address, requests, thread: Some(thread) }
    }

    /// Returns the start of a command that uses this server.
    fn environment(&self) -> String {
        let url = format!("http://{}/", self.address);
        format!("NO_PROXY=127.0.0.1 DEBUGINFOD_URLS={url} DEBUGINFOD_CACHE_PATH=$PWD/cache")
    }

    fn request_count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        drop(TcpStream::connect(self.address));
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Returns a response whose end the client learns only when the connection closes.
fn response_with(body: &[u8]) -> Vec<u8> {
    [b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n", body].concat()
}

/// Builds a stripped `app` and its `app.debug`, and returns their build id.
fn build_stripped(dir: &TestDir) -> String {
    build_c(dir, "-g");
    dir.run("objcopy --only-keep-debug app app.debug; objcopy -S app; sleep 0.05");
    dir.run("readelf -n app | sed -n 's/.*Build ID: //p'").stdout.trim().into()
}

fn debuginfod_is_asked_once_and_only_by_commands_that_need_it() {
    let dir = TestDir::new();
    let build_id = build_stripped(&dir);
    let server = MockServer::start(&build_id, response_with(&dir.read("app.debug")), false);
    let nsrecord = format!("{} nsrecord", server.environment());
    for command in ["-F 999 -- ./app 200", "report -s comm,dso", "info", "containers"] {
        dir.run(&format!("{nsrecord} {command}"));
        assert_eq!(server.request_count(), 0, "{command}");
    }

    let rows = |keys: &str| {
        let report = dir.run(&format!("{nsrecord} report --format json -s {keys}")).json();
        event_rows(&report["events"][0], keys)
    };
    assert!(share(&rows("sym"), |sym| sym == "holder") > 0.5);
    assert!(share_in_inner_loop(&rows("srcline")) > 0.5);
    assert_eq!(dir.read(&format!("cache/{build_id}/debuginfo")), dir.read("app.debug"));
    rows("sym,srcline");
    let mut requests = server.requests.lock().unwrap().clone();
    requests.sort();
    requests.dedup();
    assert_eq!(requests.len(), server.request_count());
}

fn a_wrong_large_or_late_debug_file_is_not_used() {
    let dir = TestDir::new();
    build_c(&dir, "-g -O1");
    let other_build = dir.read("app");
    let build_id = build_stripped(&dir);
    let debug_file = dir.read("app.debug");
    dir.run("nsrecord -F 999 -- ./app 100");

    let assert_unused = |server: MockServer, setting: &str, warning: &str| {
        let began = Instant::now();
        let output =
            dir.run(&format!("{} {setting} nsrecord report -s sym,srcline", server.environment()));
        assert!(began.elapsed() < Duration::from_secs(10));
        assert_contains(&output.stderr, &[warning]);
        assert!(!output.stdout.contains("holder") && !output.stdout.contains("lines.c"));
        assert_eq!(dir.run("mkdir -p cache; find cache -type f -size +0").stdout, "");
    };
    let serve =
        |body: &[u8], stalls: bool| MockServer::start(&build_id, response_with(body), stalls);
    assert_unused(serve(&other_build, false), "", "no ELF file with that build id");
    assert_unused(serve(&debug_file, false), "DEBUGINFOD_MAXSIZE=1000", "more than 1000 bytes");
    assert_unused(
        serve(&debug_file[..1000], true),
        "DEBUGINFOD_TIMEOUT=1",
        "is not asked for more",
    );
}
