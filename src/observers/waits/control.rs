//! Enabling and disabling the events of all CPUs at a low cost: the [`Control`].
//!
//! The kernel does that on the event's own CPU, and the caller spins until it is done. That takes
//! microseconds, except for an idle CPU of a virtual machine, which its hypervisor may take
//! milliseconds to wake. There it is cheaper to move to that CPU, since a moving thread sleeps.

use crate::model::{CpuId, MonotonicNs};
use crate::observers::trace_ring::TraceRing;
use crate::sys::{self, clock};
use foldhash::HashMap;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use std::time::Duration;

/// The share of a CPU's time that enabling and disabling its events may take.
const MAX_SHARE: f64 = 0.002;
/// A call that takes this much CPU time shows that idle CPUs are slow to wake.
const SLOW_CALL: Duration = Duration::from_micros(400);
/// For how long that is remembered.
const SLOW_CALL_MEMORY: Duration = Duration::from_secs(600);
/// A CPU that a trace has shown idle is taken to be so for this long.
const IDLE_MEMORY: Duration = Duration::from_secs(5);
const THIS_THREAD: Pid = Pid::from_raw(0);

/// What is known of the cost of enabling and disabling.
#[derive(Default)]
pub struct Control {
    /// The CPU time that one call for one CPU has lately taken, on average.
    call_time: Duration,
    /// Until when the thread moves to idle CPUs.
    moves_until: MonotonicNs,
    idle_until: HashMap<CpuId, MonotonicNs>,
}

impl Control {
    /// Notes that `cpu` was idle at `time`.
    pub fn note_idle(&mut self, cpu: CpuId, time: MonotonicNs) {
        self.idle_until.insert(cpu, time + IDLE_MEMORY);
    }

    /// Returns the shortest time between windows at which their two calls stay cheap.
    pub fn affordable_period(&self) -> Duration {
        (2 * self.call_time).div_f64(MAX_SHARE)
    }

    /// Enables or disables the events of all `rings`.
    pub fn set_enabled(&mut self, rings: &[TraceRing], enabled: bool) {
        let now = clock::now();
        let allowed_cpus = sched_getaffinity(THIS_THREAD).ok().filter(|_| now < self.moves_until);
        let own_cpu = sched_getcpu().ok().map(|cpu| CpuId(cpu as u32));
        let (own, others): (Vec<_>, Vec<_>) = rings.iter().partition(|it| Some(it.cpu) == own_cpu);
        let mut total = Duration::ZERO;
        let mut began = clock::thread_cpu_time();
        for ring in own.into_iter().chain(others) {
            let is_idle = self.idle_until.get(&ring.cpu).is_some_and(|&until| now < until);
            let is_allowed = |cpus: &CpuSet| cpus.is_set(ring.cpu.0 as usize) == Ok(true);
            if is_idle && Some(ring.cpu) != own_cpu && allowed_cpus.as_ref().is_some_and(is_allowed)
            {
                // Where that is not allowed, the thread stays, and its call is only slower.
                sys::pin_thread(ring.cpu);
            }
            ring.set_enabled(enabled);
            let ended = clock::thread_cpu_time();
            let call_time = ended.saturating_sub(began);
            began = ended;
            if call_time > SLOW_CALL {
                self.moves_until = now + SLOW_CALL_MEMORY;
            }
            // A hypervisor's rare stalls must not make the windows rare for seconds.
            total += call_time.min(SLOW_CALL);
        }
        if let Some(cpus) = allowed_cpus {
            // It fails only if all of them have gone offline, and the kernel then chooses others.
            let _ = sched_setaffinity(THIS_THREAD, &cpus);
        }
        self.call_time = (self.call_time * 31 + total / rings.len().max(1) as u32) / 32;
    }
}
