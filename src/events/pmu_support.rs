//! Finding out on which CPUs, and with which settings, a PMU accepts a hardware event.
//!
//! A hybrid host has a PMU for each kind of core, and each refuses the CPUs of the others.

use super::EventSpec;
use crate::model::CpuId;
use nix::errno::Errno;

/// What the host's PMUs accept of one event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PmuSupport {
    /// The CPUs that cannot count it.
    pub skipped_cpus: Vec<CpuId>,
    /// Whether it has been given `exclude_guest`, which the user did not ask for.
    pub excludes_guests: bool,
}

/// Returns whether `errno` says that a CPU's PMU lacks the event or one of its settings.
fn is_unsupported(errno: Errno) -> bool {
    use Errno::{EINVAL, ENODEV, ENOENT, ENXIO, EOPNOTSUPP};
    matches!(errno, ENOENT | EOPNOTSUPP | EINVAL | ENODEV | ENXIO)
}

/// Tries `spec` on each of `cpus` with `open`. It fails only if no CPU can count it.
///
/// Some PMUs, such as Apple's, demand `exclude_guest`, and others, such as AMD's IBS, refuse it. So
/// `spec` gets it only where that helps.
pub fn probe(
    spec: &mut EventSpec,
    cpus: &[CpuId],
    open: impl Fn(&EventSpec, CpuId) -> nix::Result<()>,
) -> nix::Result<PmuSupport> {
    let errno = match find_skipped_cpus(spec, cpus, &open) {
        Ok(skipped_cpus) => return Ok(PmuSupport { skipped_cpus, excludes_guests: false }),
        Err(errno) => errno,
    };
    if !is_unsupported(errno) || spec.modifiers.contains(['G', 'H']) {
        return Err(errno);
    }
    let host_only = EventSpec { modifiers: format!("{}H", spec.modifiers), ..spec.clone() };
    let skipped_cpus = find_skipped_cpus(&host_only, cpus, &open).map_err(|_| errno)?;
    *spec = host_only;
    Ok(PmuSupport { skipped_cpus, excludes_guests: true })
}

fn find_skipped_cpus(
    spec: &EventSpec,
    cpus: &[CpuId],
    open: impl Fn(&EventSpec, CpuId) -> nix::Result<()>,
) -> nix::Result<Vec<CpuId>> {
    let mut skipped_cpus = Vec::new();
    let mut refusal = Errno::ENOENT;
    for &cpu in cpus {
        let result = if spec.pmu_covers(cpu) { open(spec, cpu) } else { Err(Errno::ENOENT) };
        match result {
            Ok(()) => continue,
            Err(errno) if !is_unsupported(errno) => return Err(errno),
            // The PMU that knows the event says more about it than those that do not.
            Err(Errno::ENOENT) => {}
            Err(errno) => refusal = errno,
        }
        skipped_cpus.push(cpu);
    }
    if skipped_cpus.len() == cpus.len() { Err(refusal) } else { Ok(skipped_cpus) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CPUS: [CpuId; 4] = [CpuId(0), CpuId(1), CpuId(2), CpuId(3)];

    #[test]
    fn cpus_of_another_kind_are_skipped_whether_sysfs_or_the_kernel_says_so() {
        let mut spec = EventSpec { pmu_cpus: Some(CPUS[..3].into()), ..EventSpec::default() };
        let open = |_: &EventSpec, cpu: CpuId| if cpu.0 == 0 { Err(Errno::ENOENT) } else { Ok(()) };
        let expected =
            PmuSupport { skipped_cpus: vec![CpuId(0), CpuId(3)], excludes_guests: false };
        assert_eq!(probe(&mut spec, &CPUS, open), Ok(expected));
        assert_eq!(probe(&mut spec, &[CpuId(0), CpuId(3)], open), Err(Errno::ENOENT));
    }

    #[test]
    fn a_pmu_that_demands_exclude_guest_gets_it_unless_the_user_has_chosen() {
        let open = |spec: &EventSpec, _: CpuId| {
            if spec.modifiers.contains('H') { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
        };
        let mut spec = EventSpec { modifiers: "u".into(), ..EventSpec::default() };
        assert!(probe(&mut spec, &CPUS, open).unwrap().excludes_guests);
        assert_eq!(spec.modifiers, "uH");
        let mut guests_only = EventSpec { modifiers: "G".into(), ..EventSpec::default() };
        assert_eq!(probe(&mut guests_only, &CPUS, open), Err(Errno::EOPNOTSUPP));
    }

    #[test]
    fn an_error_that_is_not_the_pmus_skips_no_cpu() {
        let open = |_: &EventSpec, cpu: CpuId| if cpu.0 == 2 { Err(Errno::EMFILE) } else { Ok(()) };
        assert_eq!(probe(&mut EventSpec::default(), &CPUS, open), Err(Errno::EMFILE));
    }
}
