//! What to open on every CPU, given what this kernel supports.

use super::pmu_support::{self, PmuSupport};
use super::{EventSpec, PerfEvent, Sampling, Target, attr, describe_open_error};
use crate::error::{Result, ResultExt};
use crate::format::records::EventInfo;
use crate::model::{CpuId, EventId};
use crate::records::{DEFAULT_MAX_STACK, SampleFields, SampleFormat};
use crate::sys;

/// One of the user's events, with the format that its samples will have.
#[derive(Debug)]
pub struct PlannedEvent {
    pub id: EventId,
    pub spec: EventSpec,
    pub format: SampleFormat,
    pub support: PmuSupport,
}

/// The events of a recording, and the settings that they are opened with on each CPU.
#[derive(Debug)]
pub struct EventPlan {
    pub events: Vec<PlannedEvent>,
    pub sampling: Sampling,
    /// Whether events count their own lost records, as they can since Linux 6.0.
    pub counts_lost: bool,
    /// The CPUs to sample, or `None` for all.
    pub cpus: Option<Vec<CpuId>>,
}

impl EventPlan {
    /// Makes a plan by trying the kernel's features on `online_cpus`. It fails if the kernel lacks
    /// one that is essential, no CPU can count an event, or the process lacks the privilege.
    pub fn probe(
        specs: Vec<EventSpec>,
        sampling: Sampling,
        cpus: Option<Vec<CpuId>>,
        online_cpus: &[CpuId],
    ) -> Result<Self> {
        let probe_cpu = online_cpus[0];
        let try_fields = |fields: SampleFields| {
            let mut attr = attr::sideband(false);
            attr.sample_type |= fields.bits();
            PerfEvent::open(attr, Target::AllTasks, probe_cpu)
        };
        try_fields(SampleFields::CGROUP).map_err(|errno| describe_open_error(errno, None))?;
        let counts_lost = PerfEvent::open(attr::dummy(true), Target::AllTasks, probe_cpu)
            .ok_or_debug("cannot use PERF_FORMAT_LOST")
            .is_some();
        // `SampleFormat::decode_sample` explains the spare field, which needs Linux 5.11.
        let has_spare_field = sampling.call_graph.stack_copy_bytes().is_some()
            && try_fields(SampleFields::CGROUP | SampleFields::DATA_PAGE_SIZE)
                .ok_or_debug("cannot use PERF_SAMPLE_DATA_PAGE_SIZE")
                .is_some();

        let shares_ring = specs.len() > 1;
        let max_stack = sys::sysctl("perf_event_max_stack").and_then(|depth| depth.try_into().ok());
        let sampled_cpus = cpus.as_deref().unwrap_or(online_cpus);
        let mut events = Vec::new();
        for (id, mut spec) in (0..).map(EventId).zip(specs) {
            let mut format = attr::sample_format(&spec, &sampling, shares_ring);
            format.fields.set(SampleFields::DATA_PAGE_SIZE, has_spare_field);
            format.max_stack = max_stack.unwrap_or(DEFAULT_MAX_STACK);
            let open = |spec: &EventSpec, cpu: CpuId| {
                let attr = attr::sample(spec, &sampling, &format, counts_lost);
                PerfEvent::open(attr, Target::AllTasks, cpu).map(drop)
            };
            let mut support = PmuSupport::default();
            if spec.is_hardware() || spec.pmu_cpus.is_some() {
                support = pmu_support::probe(&mut spec, sampled_cpus, open)
                    .map_err(|errno| describe_open_error(errno, Some(&spec)))?;
            }
            events.push(PlannedEvent { id, spec, format, support });
        }
        Ok(Self { events, sampling, counts_lost, cpus })
    }

    /// Returns the plan as it would be on a kernel before 6.0, so that tests can reach that path.
    pub fn without_lost_counters(self) -> Self {
        Self { counts_lost: false, ..self }
    }

    /// Returns whether samples are taken on `cpu`. Sideband records are read on all CPUs.
    pub fn samples_cpu(&self, cpu: CpuId) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu))
    }

    /// Returns what a recording says about each event.
    pub fn event_infos(&self) -> Vec<EventInfo> {
        self.events
            .iter()
            .map(|event| event.spec.to_info(event.id, self.sampling.call_graph))
            .collect()
    }
}
