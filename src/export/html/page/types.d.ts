// The document that mod.rs writes into the page. Lists by step have one entry for each step of the timeline.

interface Page {
  hosts: string[];
  window: string;
  filters: string;
  notes: string[];
  /** The start of each step, and then the last one's end. */
  times: string[];
  workloads: Workload[];
  host: Counters | null;
  findings: Finding[] | null;
  cpu: StacksDocument | null;
  waits: StacksDocument | null;
  starts_with_waits: boolean;
}

/** Each list is by step, or empty. Throttling and pressure are percentages. */
interface Counters {
  throttled: number[];
  cpu_pressure: number[];
  memory_pressure: number[];
  io_pressure: number[];
  memory_mib: number[];
  memory_limit_mib: number | null;
  kills: { step: number; text: string }[];
}

interface Workload extends Counters {
  name: string;
  image: string | null;
}

interface Finding {
  kind: string;
  text: string;
  time: string;
  workload_index: number;
  steps: StepRange;
}

interface StacksDocument {
  event: string;
  /** What a weight for each second is called, once it has been multiplied by `scale`. */
  unit: string;
  scale: number;
  /** By step. */
  recorded_seconds: number[];
  /** For each workload: its exact weights by step, or nothing; and the weight of one sample. */
  series: number[][];
  sample_weights: number[];
  /** For each name, its position in `binaries`, or a larger number. The first names are the workloads'. */
  names: string[];
  name_binaries: number[];
  binaries: string[];
  /** For each node, how far before it its caller is. The first nodes are the workloads', and have 0. */
  callers: number[];
  /** For each node, twice its name's position, plus one if its samples are its caller's own. */
  frames: number[];
  /** By step: pairs of a node, as its distance from the previous one, and its weight. */
  steps: number[][];
  notes: string[];
}

/** A first step, and the one after the last. */
type StepRange = [number, number];

/** What the user has chosen. It is kept in the address's fragment. */
interface View {
  waits: boolean;
  workload: number | null;
  range: StepRange | null;
  /** The range that `range` is compared with. */
  base: StepRange | null;
  search: string;
  /** The names from the flame graph's root to the frame that fills its width. */
  zoom: number[];
  /** The name whose callers and callees are shown. */
  chosen: number | null;
  sort: string;
  ascending: boolean;
}

/** The rates of some steps and workloads, in the event's unit. */
interface Rates {
  /** With what each node called. */
  byNode: Float64Array;
  ownByName: Float64Array;
  totalByName: Float64Array;
  sum: number;
  /** The rate that one sample adds. */
  sampleRate: number;
}

/** All that is drawn for a view. */
interface Scene {
  view: View;
  stacks: Stacks;
  rates: Rates;
  baseRates: Rates | null;
  /** For each name, whether the search finds it. */
  matches: Uint8Array | null;
}
