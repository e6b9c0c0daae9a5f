// The stacks of one event, and their rates in a range. Nothing here touches the page.

class Stacks {
  /** @param {StacksDocument} data */
  constructor(data) {
    const count = data.callers.length;
    this.data = data;
    /** The first nodes and names are those of the workloads. */
    this.workloadCount = data.series.length;
    this.caller = Int32Array.from(data.callers, (distance, node) => (distance === 0 ? -1 : node - distance));
    this.name = Int32Array.from(data.frames, (frame) => frame >> 1);
    this.workload = new Int32Array(count);
    /** For each node, the name that its own samples count for. */
    this.owner = new Int32Array(count);
    this.firstCallee = new Int32Array(count).fill(-1);
    this.nextSibling = new Int32Array(count).fill(-1);
    for (let node = 0; node < count; node++) {
      const caller = this.caller[node];
      this.workload[node] = caller < 0 ? node : this.workload[caller];
      this.owner[node] = caller >= 0 && data.frames[node] & 1 ? this.owner[caller] : this.name[node];
      if (caller >= 0) {
        this.nextSibling[node] = this.firstCallee[caller];
        this.firstCallee[caller] = node;
      }
    }
    this.isOutermost = this.findOutermost();
    this.lowerCaseNames = data.names.map((name) => name.toLowerCase());
  }

  /** Returns for each node whether none of its callers has its name, so that recursion counts once. */
  findOutermost() {
    const isOutermost = new Uint8Array(this.caller.length);
    const depths = new Int32Array(this.data.names.length);
    // A node is entered as itself, and left as its complement.
    const pending = this.data.series.map((_, node) => node);
    for (let node = pending.pop(); node !== undefined; node = pending.pop()) {
      if (node < 0) {
        depths[this.name[~node]]--;
        continue;
      }
      isOutermost[node] = Number(depths[this.name[node]]++ === 0);
      pending.push(~node);
      for (let callee = this.firstCallee[node]; callee >= 0; callee = this.nextSibling[callee]) pending.push(callee);
    }
    return isOutermost;
  }

  /** @param {number} name */
  binaryOf(name) {
    return this.data.binaries[this.data.name_binaries[name]] ?? "";
  }

  /**
   * Returns the rates of one workload, or of all.
   * @param {StepRange} range
   * @param {number | null} workload
   * @returns {Rates}
   */
  rates([first, end], workload) {
    const { data, caller, name, owner, isOutermost } = this;
    const seconds = data.recorded_seconds.slice(first, end).reduce((sum, part) => sum + part, 0);
    const scale = seconds > 0 ? data.scale / seconds : 0;
    const byNode = new Float64Array(caller.length);
    const ownByName = new Float64Array(data.names.length);
    const totalByName = new Float64Array(data.names.length);
    for (const pairs of data.steps.slice(first, end)) {
      for (let index = 0, node = 0; index < pairs.length; index += 2) {
        node += pairs[index];
        if (workload !== null && this.workload[node] !== workload) continue;
        byNode[node] += pairs[index + 1] * scale;
        ownByName[owner[node]] += pairs[index + 1] * scale;
      }
    }
    let sum = 0;
    let weightedSampleRates = 0;
    for (let node = caller.length - 1; node >= 0; node--) {
      if (isOutermost[node]) totalByName[name[node]] += byNode[node];
      if (caller[node] >= 0) {
        byNode[caller[node]] += byNode[node];
      } else {
        sum += byNode[node];
        weightedSampleRates += byNode[node] * data.sample_weights[node] * scale;
      }
    }
    const sampleRate = sum > 0 ? weightedSampleRates / sum : data.sample_weights[workload ?? 0] * scale;
    return { byNode, ownByName, totalByName, sum, sampleRate };
  }

  /**
   * Returns the nodes that `nodes` have called and that have a rate, by their names.
   * @param {number[]} nodes
   * @param {(node: number) => boolean} hasRate
   */
  calleesByName(nodes, hasRate) {
    /** @type {Map<number, number[]>} */
    const groups = new Map();
    for (const node of nodes) {
      for (let callee = this.firstCallee[node]; callee >= 0; callee = this.nextSibling[callee]) {
        if (!hasRate(callee)) continue;
        const group = groups.get(this.name[callee]);
        if (group) group.push(callee);
        else groups.set(this.name[callee], [callee]);
      }
    }
    return groups;
  }

  /**
   * Returns the rates that pass from each caller of a name to it, and from it to each callee.
   * @param {number} name
   * @param {Rates} rates
   */
  relatives(name, { byNode }) {
    /** @type {Map<number, number>[]} */
    const [callers, callees] = [new Map(), new Map()];
    /** @type {(sums: Map<number, number>, key: number, rate: number) => void} */
    const add = (sums, key, rate) => void sums.set(key, (sums.get(key) ?? 0) + rate);
    for (let node = this.workloadCount; node < byNode.length; node++) {
      const caller = this.caller[node];
      if (byNode[node] === 0 || !this.isOutermost[node]) continue;
      if (this.name[node] === name) add(callers, this.name[caller], byNode[node]);
      if (this.name[caller] === name) add(callees, this.name[node], byNode[node]);
    }
    return { callers, callees };
  }

  /**
   * Returns for each name whether it has `text` in any letter case, or null for no text.
   * @param {string} text
   */
  search(text) {
    const wanted = text.trim().toLowerCase();
    return wanted === "" ? null : Uint8Array.from(this.lowerCaseNames, (name) => Number(name.includes(wanted)));
  }

  /**
   * Returns the rate of the stacks that have one of the names in `matches`.
   * @param {Uint8Array} matches
   * @param {Rates} rates
   */
  matchingRate(matches, { byNode }) {
    const isWithinMatch = new Uint8Array(byNode.length);
    let sum = 0;
    for (let node = 0; node < byNode.length; node++) {
      const isCounted = this.caller[node] >= 0 && isWithinMatch[this.caller[node]] === 1;
      isWithinMatch[node] = isCounted ? 1 : matches[this.name[node]];
      if (!isCounted && isWithinMatch[node]) sum += byNode[node];
    }
    return sum;
  }
}

/**
 * Returns whether two rates differ by more than sampling explains, in a table of `rowCount` rows.
 * It is the test of `nsrecord diff`, which query/diff/significance.rs explains.
 * @param {[number, number]} rates
 * @param {[Rates, Rates]} sides
 * @param {number} rowCount
 */
function isSignificant(rates, sides, rowCount) {
  if (Math.abs(rates[1] - rates[0]) < 0.05 * Math.max(...rates)) return false;
  const counts = rates.map((rate, side) => rate / sides[side].sampleRate);
  const commonRate = (counts[0] + counts[1]) / (1 / sides[0].sampleRate + 1 / sides[1].sampleRate);
  const terms = counts.map((count, side) => (count > 0 ? 2 * count * Math.log(rates[side] / commonRate) : 0));
  return terms[0] + terms[1] > 2 * Math.log(Math.max(rowCount, 8) / 0.05);
}
