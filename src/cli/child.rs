//! The command after `--`. It is forked first and held, so that events can attach before it execs.

use crate::error::{Error, ErrorKind, Result, ResultExt};
use crate::model::Pid;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, AccessFlags, ForkResult};
use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

/// The exit status by which shells say that a command could not be run.
const CANNOT_RUN: i32 = 127;

/// A forked child that execs its command when it is released.
pub struct Child {
    pid: unistd::Pid,
    /// A byte releases the child. If the pipe closes without one, it exits instead.
    release_pipe: PipeWriter,
}

/// Returns whether `program` is an executable file, by its path or in `PATH`.
fn can_run(program: &OsStr) -> bool {
    let is_executable =
        |path: &Path| path.is_file() && unistd::access(path, AccessFlags::X_OK).is_ok();
    if program.as_encoded_bytes().contains(&b'/') {
        return is_executable(Path::new(program));
    }
    let search_path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&search_path).any(|dir| is_executable(&dir.join(program)))
}

/// Runs in the child: waits to be released, and then execs `command`.
fn exec_when_released(mut release_pipe: PipeReader, mut command: Command) -> ! {
    if release_pipe.read_exact(&mut [0]).is_ok() {
        let error = command.exec();
        log::error!("cannot run '{}': {error}", command.get_program().display());
    }
    std::process::exit(CANNOT_RUN)
}

impl Child {
    /// Forks a child for a command. With `stdout_to_stderr`, its output goes to standard error.
    ///
    /// This must come before the process has other threads, and before it changes its limits or its
    /// signal mask, which the command would inherit.
    pub fn fork_held(program: &OsStr, args: &[OsString], stdout_to_stderr: bool) -> Result<Self> {
        if !can_run(program) {
            let cause = format!(
                "cannot run '{}': there is no such program, or it is not executable",
                program.display()
            );
            return Err(Error::of_kind(ErrorKind::NotFound, cause)
                .with_remedy("Check its name and PATH, which sudo resets."));
        }
        let mut command = Command::new(program);
        command.args(args);
        if stdout_to_stderr {
            command.stdout(io::stderr());
        }
        let (reader, writer) = io::pipe()?;
        // SAFETY: the process has one thread, so the child may run any code.
        match unsafe { unistd::fork() }.context("cannot start the command")? {
            ForkResult::Parent { child } => Ok(Self { pid: child, release_pipe: writer }),
            ForkResult::Child => {
                drop(writer);
                exec_when_released(reader, command)
            }
        }
    }

    /// Returns its pid.
    pub fn pid(&self) -> Pid {
        Pid(self.pid.as_raw() as u32)
    }

    /// Lets it exec.
    pub fn release(&mut self) {
        self.release_pipe.write_all(&[1]).ok_or_debug("the command was gone before its start");
    }

    /// Waits for its end, and returns its exit status as a shell would.
    pub fn wait(self) -> u8 {
        match waitpid(self.pid, None).ok_or_debug("cannot get the command's exit status") {
            Some(WaitStatus::Exited(_, status)) => status as u8,
            Some(WaitStatus::Signaled(_, signal, _)) => 128 + signal as u8,
            _ => 0,
        }
    }

    /// Sends it SIGTERM, and does not wait for it.
    pub fn terminate(self) {
        kill(self.pid, Signal::SIGTERM).ok_or_debug("cannot terminate the command");
    }
}
