//! The live view, on a real terminal.

use crate::common::*;
use crate::live::*;
use std::time::Duration;

live_tests! {
    top_drills_down_follows_resizes_and_pauses: [Root, Program("tmux")],
    top_restores_the_terminal_however_it_ends: [Root, Program("tmux")],
}

/// A shell in a tmux server of the test's own, beside a container `web` that keeps a CPU busy.
struct Terminal {
    _server: Process,
    _workload: Process,
    cgroup: Cgroup,
    dir: TestDir,
}

impl Terminal {
    fn new() -> Self {
        let dir = TestDir::new();
        let cgroup = Cgroup::new();
        write_docker_config(&dir, &container_id(0), "web");
        let container = cgroup.child(&format!("docker/{}", container_id(0)));
        let workload =
            dir.start_workload(&format!("join {container} spawn (name spinner burn 100000) pause"));
        let server = dir.spawn("env LC_ALL=C.UTF-8 tmux -S socket -f /dev/null -D");
        wait_until("tmux is up", || dir.path("socket").exists());
        let terminal = Self { _server: server, _workload: workload, cgroup, dir };
        terminal.tmux("new-session -d -x 100 -y 20 'bash --norc'");
        terminal
    }

    /// Runs a tmux command, and returns what it prints.
    fn tmux(&self, command: &str) -> String {
        self.dir.run(&format!("LC_ALL=C.UTF-8 tmux -S socket {command}")).stdout
    }

    #[track_caller]
    fn wait_for_screen(&self, phrases: &[&str]) {
        wait_until(&format!("the screen shows {phrases:?}"), || {
            let screen = self.tmux("capture-pane -p");
            phrases.iter().all(|phrase| screen.contains(phrase))
        });
    }

    /// Starts `top`, whose pid is then in the file `pid`, and waits for its first screen.
    fn start_top(&self) {
        self.dir.write(
            "run-top",
            format!(
                "clear
                 stty -g >settings
                 sh -c 'echo $$ >pid; exec nsrecord top -G {} --host-root host'
                 stty -g | cmp - settings && echo restored",
                self.cgroup.path
            ),
        );
        self.tmux("send-keys '. ./run-top' Enter");
        self.wait_for_screen(&["workloads", "web", "█"]);
    }

    /// Waits for `top` to end, and asserts that the terminal's settings and modes are as before.
    #[track_caller]
    fn assert_restored(&self) {
        self.wait_for_screen(&["restored"]);
        let modes = self.tmux("display-message -p '#{alternate_on} #{cursor_flag} #{wrap_flag}'");
        assert_eq!(modes.trim(), "0 1 1");
    }
}

fn top_drills_down_follows_resizes_and_pauses() {
    let terminal = Terminal::new();
    terminal.start_top();
    terminal.tmux("send-keys Enter");
    terminal.wait_for_screen(&["web > processes", "spinner"]);
    terminal.tmux("send-keys Enter");
    terminal.wait_for_screen(&["spinner > functions", "burn_cycles"]);

    terminal.tmux("resize-window -x 3 -y 2");
    std::thread::sleep(Duration::from_millis(300));
    terminal.tmux("resize-window -x 50 -y 8");
    terminal.wait_for_screen(&["last 10 s", "q quit"]);

    terminal.tmux("resize-window -x 100 -y 20 ';' send-keys BSpace BSpace Left");
    terminal.wait_for_screen(&["workloads", "last 20 s", "PAUSED"]);
    terminal.tmux("send-keys '?'");
    terminal.wait_for_screen(&["Help", "Go an hour back"]);
    terminal.tmux("send-keys q");
    terminal.assert_restored();
}

fn top_restores_the_terminal_however_it_ends() {
    let terminal = Terminal::new();
    for quit in ["tmux -S socket send-keys q", "tmux -S socket send-keys C-c", "kill $(cat pid)"] {
        terminal.start_top();
        terminal.dir.run(quit);
        terminal.assert_restored();
    }
}
