//! The sentences of `why`.

use crate::model::Counter;
use crate::query::stats::NamedKill;
use crate::query::why::{Diagnosis, Finding, FunctionShare, Harm, Subject, WorkloadId};
use crate::reader::ScanSummary;
use crate::util::units;
use crate::view::losses::known_name;
use crate::view::stats::{memory_use, percent, size, throttled_share};

/// A wait for a lock or a socket that has not risen is mentioned from this many threads on.
const MIN_STEADY_THREADS: f64 = 0.2;
/// From this many runnable threads on, neighbours are not ruled out, though none is accused.
const MAX_HARMLESS_RUNNABLE: f64 = 0.15;
/// The same for the share of periods in which it was throttled.
const MAX_HARMLESS_THROTTLED: f64 = 0.25;

/// Returns a workload's name, with its host if there are several.
pub fn name(id: &WorkloadId, summary: &ScanSummary) -> String {
    match known_name(&id.host).filter(|_| summary.has_several_hosts()) {
        Some(host) => format!("{} on {host}", id.name),
        None => id.name.to_string(),
    }
}

/// Returns the sentence that introduces a workload.
pub fn cpu_use(subject: &Subject) -> String {
    let image = subject.image.as_ref().map(|image| format!(" ({image})")).unwrap_or_default();
    format!("{}{image} used {:.2} cores.", subject.id.name, subject.cores)
}

/// Returns the sentence on how busy the host was, if there is one host and that is known.
pub fn host_load(diagnosis: &Diagnosis) -> Option<String> {
    let [(_, load)] = diagnosis.host_load[..] else { return None };
    Some(format!("The host was {} busy.", percent(load)))
}

/// Returns an average number of waiting threads. Below one, that is a share of the time.
fn amount(threads: f64) -> String {
    if threads < 1.0 {
        format!("{} of the time", percent(threads))
    } else {
        format!("with {threads:.1} threads on average")
    }
}

/// Returns an earlier number of waiting threads, in the unit in which [`amount`] gives `now`.
fn before(threads: f64, now: f64) -> String {
    match threads {
        ..0.005 => "none".into(),
        _ if now < 1.0 => percent(threads),
        _ => format!("{threads:.1}"),
    }
}

/// Returns a workload as the subject of a sentence.
fn holder(workload: &str) -> &str {
    if workload == "/" { "Processes in the root cgroup" } else { workload }
}

/// Returns `, in F` for one function, or a list with their shares. It is empty for none.
fn in_functions(functions: &[FunctionShare]) -> String {
    match functions {
        [] => String::new(),
        [only] if only.share > 0.5 => format!(", in {}", only.name),
        _ => {
            let with_share = |it: &FunctionShare| format!("{} ({})", it.name, percent(it.share));
            format!(", in {}", functions.iter().map(with_share).collect::<Vec<_>>().join(", "))
        }
    }
}

fn oom_kill(finding: &Finding, count: u64, first: Option<&NamedKill>) -> String {
    let memory = memory_use(&finding.totals).map(|it| format!(" ({it})")).unwrap_or_default();
    let processes = if count == 1 { "a process".into() } else { format!("{count} processes") };
    let Some(kill) = first else {
        return format!("The kernel killed {processes} for lack of memory{memory}.");
    };
    let comm = kill.comm.as_deref().unwrap_or("a process");
    let pid = kill.pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default();
    let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
    let mut allocator = kill.allocator_comm.as_deref().unwrap_or("A process").to_owned();
    if let Some(workload) =
        kill.allocator_workload.as_ref().filter(|it| **it != finding.workload.name)
    {
        allocator += &format!(" of {workload}");
    }
    format!(
        "The kernel killed {comm}{pid}{others} for lack of memory{memory}. {allocator} was allocating{}.",
        in_functions(&finding.functions)
    )
}

/// Returns what a finding says, with its figures and functions.
pub fn finding(finding: &Finding) -> String {
    let functions = in_functions(&finding.functions);
    let totals = &finding.totals;
    let value = |counter: Counter| totals.get(counter).unwrap_or(0.0);
    let count = |counter: Counter| units::count(value(counter).round() as u64);
    let seconds = finding.span.duration().as_secs_f64().max(0.001);
    let ran = functions.strip_prefix(',').map(|it| format!(" It ran{it}.")).unwrap_or_default();
    match &finding.harm {
        Harm::OomKill { count, first } => oom_kill(finding, *count, first.as_ref()),
        Harm::Throttled { limited_by } => format!(
            "Was throttled in {} of {} periods, for {:.1} s, by {} limit of {:.2} cores{}.{ran}",
            count(Counter::ThrottledPeriods),
            count(Counter::Periods),
            value(Counter::ThrottledTime),
            if limited_by.is_some() { "the" } else { "its" },
            value(Counter::CpuLimit),
            limited_by.as_ref().map(|path| format!(" on {path}")).unwrap_or_default(),
        ),
        Harm::Neighbour { threads, blocker, blocker_share } => format!(
            "Waited for a CPU {}. {} held it for {} of that{functions}.",
            amount(*threads),
            holder(blocker),
            percent(*blocker_share)
        ),
        Harm::Memory => {
            let mut figures = Vec::from_iter(memory_use(totals));
            if let Some(pressure) = totals.get(Counter::MemoryPressure) {
                figures.push(format!("pressure {}", percent((pressure / seconds).min(1.0))));
            }
            if value(Counter::Refaults) > 0.0 {
                figures.push(format!("{} pages read back", count(Counter::Refaults)));
            }
            format!("Lost time to the reclaim of its memory ({}){functions}.", figures.join(", "))
        }
        Harm::Disk { threads } => {
            let traffic = size(totals, Counter::IoRead).zip(size(totals, Counter::IoWritten));
            let traffic =
                traffic.map(|(read, written)| format!(" It read {read} and wrote {written}."));
            format!(
                "Waited for the disk {}{functions}.{}",
                amount(*threads),
                traffic.unwrap_or_default()
            )
        }
        Harm::Lock { threads, threads_before } => format!(
            "Waited for a lock {}, up from {}{functions}.",
            amount(*threads),
            before(*threads_before, *threads)
        ),
        Harm::Io { threads, threads_before } => format!(
            "Waited on a socket or a pipe {}, up from {}{functions}.",
            amount(*threads),
            before(*threads_before, *threads)
        ),
        Harm::CpuSpike { cores, cores_before } => {
            format!("Used {cores:.2} cores, up from {cores_before:.2}{functions}.")
        }
        Harm::CpuShortage { threads, is_behind_itself: true } => {
            format!("Waited for a CPU behind its own threads {}.{ran}", amount(*threads))
        }
        Harm::CpuShortage { threads, .. } => {
            format!("Waited for a CPU {}. Only --waits records who held it.{ran}", amount(*threads))
        }
    }
}

/// Returns the sentences on what was measured for a workload, and has not hurt it.
pub fn ruled_out(subject: &Subject, diagnosis: &Diagnosis, with_name: bool) -> Vec<String> {
    let findings = diagnosis.findings.iter().filter(|finding| finding.workload == subject.id);
    let kinds: Vec<&str> = findings.map(|finding| finding.harm.kind()).collect();
    let is_clear = |accused: &[&str]| !accused.iter().any(|kind| kinds.contains(kind));
    let totals = &subject.totals;
    let mut innocent = Vec::new();
    let is_seldom_throttled = throttled_share(totals).unwrap_or(0.0) < MAX_HARMLESS_THROTTLED;
    if is_clear(&["throttled"]) && is_seldom_throttled && totals.get(Counter::Periods).is_some() {
        innocent.push(match (totals.get(Counter::CpuLimit), throttled_share(totals)) {
            (None, _) => "a CPU limit (it has none)".into(),
            (_, None | Some(0.0)) => "its CPU limit (never throttled)".into(),
            (_, Some(share)) => {
                format!("its CPU limit (throttled in {} of periods)", percent(share))
            }
        });
    }
    if is_clear(&["neighbour", "throttled", "cpu"])
        && diagnosis.has_waits
        && subject.runnable_threads < MAX_HARMLESS_RUNNABLE
    {
        innocent
            .push(format!("neighbours (it waited for a CPU {})", amount(subject.runnable_threads)));
    }
    if let Some(memory) = memory_use(totals).filter(|_| is_clear(&["memory", "oom_kill"])) {
        innocent.push(format!("memory ({memory})"));
    }
    let knows_disk = diagnosis.has_waits || totals.get(Counter::IoPressure).is_some();
    if is_clear(&["disk", "memory"]) && knows_disk {
        innocent.push("the disk".into());
    }
    let steady = subject.steady_wait.as_ref().filter(|_| is_clear(&["lock", "io"]));
    let steady = steady.filter(|(_, threads)| *threads >= MIN_STEADY_THREADS);
    if is_clear(&["lock", "io"]) && diagnosis.has_waits && steady.is_none() {
        innocent.push("locks and sockets".into());
    }

    let whose = if with_name { format!(" for {}", subject.id.name) } else { String::new() };
    let mut sentences = Vec::new();
    if !innocent.is_empty() {
        sentences.push(format!("Not the cause{whose}: {}.", innocent.join(", ")));
    }
    if let Some((function, threads)) = steady {
        sentences.push(format!(
            "{} waited in {function} {}, which is not known to have risen.",
            if with_name { &subject.id.name } else { "It" },
            amount(*threads)
        ));
    }
    sentences
}

/// Returns the sentences on what the recording cannot tell.
pub fn unknowns(diagnosis: &Diagnosis) -> Vec<String> {
    let mut sentences = Vec::new();
    if !diagnosis.has_counters {
        sentences
            .push("Unknown: throttling, memory and OOM kills, as this has no counters.".into());
    }
    if !diagnosis.has_waits {
        sentences.push("Unknown: neighbours, locks and sockets; record with --waits.".into());
    }
    sentences
}
