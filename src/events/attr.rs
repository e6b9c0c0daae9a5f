//! The `perf_event_attr` of each event that the recorder opens.
//!
//! Each CPU has three sorts: one event that owns each of its two rings, one that writes the
//! sideband records, and the user's events, which write samples.

use super::{CallGraph, EventSpec, Rate, Sampling};
use crate::records::{SampleFields, SampleFormat};
use perf_event_open_sys::bindings::{self, perf_event_attr};

/// The format of the records of [`sideband`] events.
pub const SIDEBAND_FORMAT: SampleFormat = SampleFormat {
    fields: SampleFields::TID.union(SampleFields::TIME),
    read_format: 0,
    branch_sample_type: 0,
    regs_user: 0,
    regs_intr: 0,
    sample_id_all: true,
    period: 0,
    max_stack: 0,
};

/// The mask of the user registers that unwinding needs: x29, the link register, sp and pc.
#[cfg(target_arch = "aarch64")]
pub const UNWIND_REGS_MASK: u64 = 0b1111 << 29;
/// The mask of the user registers that unwinding needs: ip and all general ones, since any of
/// those can hold the address of a frame.
#[cfg(not(target_arch = "aarch64"))]
pub const UNWIND_REGS_MASK: u64 = 0xff_01ff;

/// Returns the attributes of a disabled event that counts nothing, on which the others build.
///
/// With `counts_lost`, reading the event also gives its lost records, which needs Linux 6.0.
pub fn dummy(counts_lost: bool) -> perf_event_attr {
    let lost_format = if counts_lost { bindings::PERF_FORMAT_LOST } else { 0 };
    let times = bindings::PERF_FORMAT_TOTAL_TIME_ENABLED | bindings::PERF_FORMAT_TOTAL_TIME_RUNNING;
    let mut attr = perf_event_attr {
        // With the default of zero, the kernel would stop reading before `clockid`, and would put
        // the wall clock in the records.
        size: size_of::<perf_event_attr>() as u32,
        type_: bindings::PERF_TYPE_SOFTWARE,
        config: bindings::PERF_COUNT_SW_DUMMY.into(),
        read_format: u64::from(times | lost_format),
        // The only kind of clock that PMUs driven by NMI accept.
        clockid: libc::CLOCK_MONOTONIC,
        ..perf_event_attr::default()
    };
    attr.set_disabled(1);
    attr.set_use_clockid(1);
    attr
}

/// Returns the attributes of an event that owns a ring, and becomes readable at `wakeup_bytes`.
///
/// It writes nothing itself, so the ring outlives the events that an offline CPU loses.
pub fn ring_owner(wakeup_bytes: usize) -> perf_event_attr {
    let mut attr = dummy(false);
    attr.set_watermark(1);
    attr.__bindgen_anon_2.wakeup_watermark = wakeup_bytes as u32;
    attr
}

/// Returns the attributes of the event that writes a CPU's sideband records.
pub fn sideband(counts_lost: bool) -> perf_event_attr {
    let mut attr = dummy(counts_lost);
    attr.sample_type = SIDEBAND_FORMAT.fields.bits();
    attr.set_sample_id_all(1);
    // `namespaces` and `cgroup` deliver nothing without a bit such as `task`, nor `mmap2` without
    // `mmap`. `build_id` stays off: on Linux 5.12 it corrupted the records of other profilers.
    attr.set_task(1);
    attr.set_comm(1);
    attr.set_comm_exec(1);
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_namespaces(1);
    attr.set_cgroup(1);
    attr.set_ksymbol(1);
    attr
}

/// Returns the format of an event's samples. `shares_ring` says whether there are other events.
pub fn sample_format(event: &EventSpec, sampling: &Sampling, shares_ring: bool) -> SampleFormat {
    use SampleFields as F;
    let copies_stack = sampling.call_graph.stack_copy_bytes().is_some();
    let mut fields = F::IP | F::TID | F::TIME | F::CGROUP;
    fields.set(F::IDENTIFIER, shares_ring);
    // On a tracepoint, asking for the period would turn a fixed period into one sample a hit.
    fields.set(F::PERIOD, event.fixed_period().is_none());
    fields.set(F::CALLCHAIN, sampling.call_graph != CallGraph::None);
    fields.set(F::RAW, event.is_tracepoint());
    // On arm64 only the link register has the caller of a leaf function.
    let needs_registers = copies_stack
        || (cfg!(target_arch = "aarch64") && sampling.call_graph == CallGraph::FramePointer);
    fields.set(F::REGS_USER, needs_registers);
    fields.set(F::STACK_USER, copies_stack);
    SampleFormat {
        fields,
        regs_user: if needs_registers { UNWIND_REGS_MASK } else { 0 },
        period: event.fixed_period().unwrap_or(1),
        ..SampleFormat::default()
    }
}

/// Returns the attributes of one of the user's events.
pub fn sample(
    event: &EventSpec,
    sampling: &Sampling,
    format: &SampleFormat,
    counts_lost: bool,
) -> perf_event_attr {
    let mut attr = dummy(counts_lost);
    attr.type_ = event.perf_type;
    attr.config = event.config[0];
    attr.__bindgen_anon_3.config1 = event.config[1];
    attr.__bindgen_anon_4.config2 = event.config[2];
    match event.rate {
        Some(Rate::Period(period)) => attr.__bindgen_anon_1.sample_period = period,
        Some(Rate::Frequency(hertz)) => {
            attr.__bindgen_anon_1.sample_freq = hertz;
            attr.set_freq(1);
        }
        None => {}
    }
    attr.sample_type = format.fields.bits();
    attr.sample_regs_user = format.regs_user;
    attr.sample_stack_user = sampling.call_graph.stack_copy_bytes().unwrap_or(0);
    // As in perf, a modifier of a group excludes those of the group that are not given.
    let excludes = |modifier: char, group: &str| {
        let names_any = event.modifiers.contains(|c| group.contains(c));
        u64::from(names_any && !event.modifiers.contains(modifier))
    };
    attr.set_exclude_user(excludes('u', "ukh"));
    attr.set_exclude_kernel(excludes('k', "ukh"));
    attr.set_exclude_hv(excludes('h', "ukh"));
    attr.set_exclude_host(excludes('H', "GH"));
    attr.set_exclude_guest(excludes('G', "GH"));
    attr.set_precise_ip(event.modifiers.matches('p').count() as u64);
    attr.set_exclude_idle((event.is_clock() && !sampling.includes_idle).into());
    attr
}
