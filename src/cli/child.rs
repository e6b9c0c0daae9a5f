//! The command after `--`. It is forked first and held, so that events can attach before it execs.

use crate::error::{Context, Error, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{AccessFlags, ForkResult, Pid, access, fork};
use std::ffi::OsString;
use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

pub struct Child {
    pid: Pid,
    /// If it closes without a byte, the child ends without running the command.
    gate: PipeWriter,
}

fn can_run(program: &Path) -> bool {
    let is_program = |path: &Path| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    if program.as_os_str().as_encoded_bytes().contains(&b'/') {
        return is_program(program);
    }
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into()))
        .any(|folder| is_program(&folder.join(program)))
}

impl Child {
    /// Must be called before the process has threads, and before it changes limits or signal masks.
    /// With `keeps_off_stdout`, the command's output goes to standard error.
    pub fn hold(
        program: &OsString,
        arguments: &[OsString],
        keeps_off_stdout: bool,
    ) -> Result<Self> {
        if !can_run(Path::new(program)) {
            return Err(Error::new(format!(
                "cannot run '{}': there is no such program, or it is not executable",
                program.display()
            ))
            .remedy("Check its name and PATH, which sudo resets."));
        }
        let (mut waiting, gate) = io::pipe()?;
        // SAFETY: the process has one thread, so the child may run any code.
        match unsafe { fork() }.context("cannot start the command")? {
            ForkResult::Parent { child } => Ok(Self { pid: child, gate }),
            ForkResult::Child => {
                drop(gate);
                if waiting.read_exact(&mut [0]).is_ok() {
                    let mut command = Command::new(program);
                    if keeps_off_stdout {
                        command.stdout(io::stderr());
                    }
                    log::error!(
                        "cannot run '{}': {}",
                        program.display(),
                        command.args(arguments).exec()
                    );
                }
                std::process::exit(127)
            }
        }
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw() as u32
    }

    pub fn release(&mut self) {
        let _ = self.gate.write_all(&[1]);
    }

    /// The status of a command that has ended, as a shell would give it.
    pub fn status(self) -> u8 {
        match waitpid(self.pid, None) {
            Ok(WaitStatus::Exited(_, status)) => status as u8,
            Ok(WaitStatus::Signaled(_, signal, _)) => 128 + signal as u8,
            _ => 0,
        }
    }

    pub fn terminate(self) {
        let _ = kill(self.pid, Signal::SIGTERM);
    }
}
