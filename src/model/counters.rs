//! The [`Counter`]s that the kernel keeps for each cgroup, and a set of their values: [`Counters`].

/// What one stored unit of a [`Counter`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterUnit {
    Count,
    /// A millisecond, or a thousandth of a CPU.
    Thousandth,
    /// This many bytes.
    Bytes(u64),
}

/// How the values of a [`Counter`] in consecutive intervals combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterKind {
    /// The kernel's value only grows, and an interval has its increase.
    Sum,
    /// An interval has the value at its end.
    Last,
    /// An interval has the highest value that is known within it.
    Peak,
}

/// The unit of memory, which divides every page size.
pub const MEMORY_UNIT_BYTES: u64 = 4096;
/// The unit of I/O, which is the kernel's sector.
pub const IO_UNIT_BYTES: u64 = 512;

const MEMORY: CounterUnit = CounterUnit::Bytes(MEMORY_UNIT_BYTES);
const IO: CounterUnit = CounterUnit::Bytes(IO_UNIT_BYTES);

macro_rules! counters {
    ($($(#[$doc:meta])* $variant:ident, $name:literal, $kind:ident, $unit:expr;)*) => {
        /// One number about a cgroup and its descendants. Their order is the format: only append.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $($(#[$doc])* $variant,)*
        }

        impl Counter {
            /// All counters, in the order of their numbers in a file.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// Returns its name in JSON, CSV and Parquet.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// Returns how its intervals combine.
            pub fn kind(self) -> CounterKind {
                match self {
                    $(Self::$variant => CounterKind::$kind,)*
                }
            }

            /// Returns what one stored unit stands for.
            pub fn unit(self) -> CounterUnit {
                use CounterUnit::{Count, Thousandth};
                match self {
                    $(Self::$variant => $unit,)*
                }
            }
        }
    };
}

counters! {
    CpuTime, "cpu_seconds", Sum, Thousandth;
    /// The lowest limit of the cgroup and its ancestors. For the host, its online CPUs.
    CpuLimit, "cpu_limit_cores", Last, Thousandth;
    /// This and the next two are those of the cgroup that [`Self::LimitLevel`] names.
    Periods, "periods", Sum, Count;
    ThrottledPeriods, "throttled_periods", Sum, Count;
    ThrottledTime, "throttled_seconds", Sum, Thousandth;
    CpuPressure, "cpu_pressure_seconds", Sum, Thousandth;
    MemoryPressure, "memory_pressure_seconds", Sum, Thousandth;
    IoPressure, "io_pressure_seconds", Sum, Thousandth;
    Memory, "memory_bytes", Last, MEMORY;
    MemoryPeak, "memory_peak_bytes", Peak, MEMORY;
    /// The lowest limit of the cgroup and its ancestors. For the host, all its memory.
    MemoryLimit, "memory_limit_bytes", Last, MEMORY;
    OomKills, "oom_kills", Sum, Count;
    MajorFaults, "major_faults", Sum, Count;
    IoRead, "io_read_bytes", Sum, IO;
    IoWritten, "io_write_bytes", Sum, IO;
    Pids, "pids", Last, Count;
    /// The pages that were read back soon after they had been reclaimed.
    Refaults, "refaults", Sum, Count;
    /// How many levels above the cgroup its CPU limit is set. Zero is the cgroup itself.
    LimitLevel, "cpu_limit_level", Last, Count;
}

impl Counter {
    /// The counters that a CPU limit drives.
    pub const THROTTLING: [Self; 3] = [Self::Periods, Self::ThrottledPeriods, Self::ThrottledTime];

    /// Returns a stored value in the unit of its [name](Self::name).
    pub fn scale(self, stored: f64) -> f64 {
        match self.unit() {
            CounterUnit::Count => stored,
            CounterUnit::Thousandth => stored / 1000.0,
            CounterUnit::Bytes(bytes) => stored * bytes as f64,
        }
    }
}

/// A value for each [`Counter`] that is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters<T = u64> {
    values: [T; Counter::ALL.len()],
    known_mask: u32,
}

impl<T: Copy + Default> Counters<T> {
    /// Returns a counter's value, if it is known.
    pub fn get(&self, counter: Counter) -> Option<T> {
        (self.known_mask >> counter as u32 & 1 != 0).then(|| self.values[counter as usize])
    }

    /// Sets a counter's value, or makes it unknown.
    pub fn set(&mut self, counter: Counter, value: Option<T>) {
        self.values[counter as usize] = value.unwrap_or_default();
        self.known_mask &= !(1 << counter as u32);
        self.known_mask |= u32::from(value.is_some()) << counter as u32;
    }

    /// Sets a counter's value, unless it has one.
    pub fn fill(&mut self, counter: Counter, value: Option<T>) {
        self.set(counter, self.get(counter).or(value));
    }

    /// Returns one bit for each counter that is known, at the counter's number.
    pub fn known_mask(&self) -> u32 {
        self.known_mask
    }
}

impl Counters {
    /// Adds the values of the interval that follows its own.
    pub fn add_later(&mut self, later: &Self) {
        for counter in Counter::ALL {
            let both = self.get(counter).into_iter().chain(later.get(counter));
            let value = match counter.kind() {
                CounterKind::Sum => both.reduce(u64::saturating_add),
                CounterKind::Peak => both.max(),
                CounterKind::Last => both.last(),
            };
            self.set(counter, value);
        }
    }
}

impl<T: Copy + Default> FromIterator<(Counter, T)> for Counters<T> {
    fn from_iter<I: IntoIterator<Item = (Counter, T)>>(values: I) -> Self {
        let mut counters = Self::default();
        for (counter, value) in values {
            counters.set(counter, Some(value));
        }
        counters
    }
}
