// The flame graph, with callers above their callees. A frame stands for all nodes that have its path of names.

const FRAME_HEIGHT = 19;
const MIN_FRAME_WIDTH = 2;
/** With more frames than this, the narrowest are left out, so that a redraw stays quick. */
const MAX_FRAMES = 500;

/**
 * @typedef {object} FlameFrame
 * @property {number} name -1 for the root.
 * @property {number[]} nodes
 * @property {number} rate
 * @property {number} baseRate
 * @property {FlameFrame | null} caller
 * @property {number} depth
 * @property {number} left In pixels, as is the width.
 * @property {number} width
 */

/** What the flame graph last drew, for the pointer and the keys. */
const drawnFlame = {
  /** @type {FlameFrame[]} */ frames: [],
  /** @type {Scene | null} */ scene: null,
  cursor: 0,
};

/**
 * Returns the frames below one, the widest first. They have no place yet.
 * @param {FlameFrame} frame
 * @param {Scene} scene
 * @returns {FlameFrame[]}
 */
function calleeFrames(frame, { view, stacks, rates, baseRates }) {
  /** @param {number} node */
  const hasRate = (node) => rates.byNode[node] > 0 || (baseRates !== null && baseRates.byNode[node] > 0);
  // A deploy can rename a workload, so a comparison puts the stacks of all of them together.
  const showsWorkloads = frame.name < 0 && view.workload === null && baseRates === null;
  const groups = showsWorkloads ? new Map(frame.nodes.map((node) => [node, [node]])) : stacks.calleesByName(frame.nodes, hasRate);
  const frames = [];
  for (const [name, nodes] of groups) {
    let [rate, baseRate] = [0, 0];
    for (const node of nodes) {
      rate += rates.byNode[node];
      baseRate += baseRates?.byNode[node] ?? 0;
    }
    if (rate > 0) frames.push({ name, nodes, rate, baseRate, caller: frame, depth: frame.depth + 1, left: 0, width: 0 });
  }
  return frames.sort((a, b) => b.rate - a.rate);
}

/**
 * Returns the frames to draw: those that the zoom passes through, and then the widest below.
 * @param {Scene} scene
 * @param {number} width
 */
function layOutFlame(scene, width) {
  const { view, stacks, rates, baseRates } = scene;
  const nodes = view.workload === null ? stacks.data.series.map((_, node) => node) : [view.workload];
  /** @type {FlameFrame} */
  let zoomed = { name: -1, nodes, rate: rates.sum, baseRate: baseRates?.sum ?? 0, caller: null, depth: 0, left: 0, width };
  const frames = [];
  for (const name of view.zoom) {
    const callee = calleeFrames(zoomed, scene).find((frame) => frame.name === name);
    if (!callee) break;
    frames.push(zoomed);
    zoomed = { ...callee, width };
  }
  const outerCount = frames.length;
  // The widest is last.
  const pending = [zoomed];
  for (let frame = pending.pop(); frame && frames.length < MAX_FRAMES + outerCount; frame = pending.pop()) {
    frames.push(frame);
    let left = frame.left;
    for (const callee of calleeFrames(frame, scene)) {
      Object.assign(callee, { left, width: (width * callee.rate) / zoomed.rate });
      if (callee.width < MIN_FRAME_WIDTH) break;
      left += callee.width;
      const wider = pending.findIndex((other) => other.width > callee.width);
      pending.splice(wider < 0 ? pending.length : wider, 0, callee);
    }
  }
  return { frames, outerCount };
}

/**
 * Returns a frame's color: by its change in a comparison, and else by its kind of code and its name.
 * @param {FlameFrame} frame
 * @param {Scene} scene
 */
function frameColor({ name, rate, baseRate }, { stacks, baseRates }) {
  if (baseRates !== null) {
    const change = (rate - baseRate) / Math.max(rate, baseRate);
    const color = `hsl(${change > 0 ? 2 : 215} 85% calc(var(--frame-light) - 4%))`;
    return `color-mix(in srgb, ${color} ${Math.min(100, Math.abs(change) * 130).toFixed(0)}%, var(--neutral))`;
  }
  const binary = stacks.binaryOf(name);
  if (binary === "") return "var(--neutral)";
  const variation = [...stacks.data.names[name].slice(0, 24)].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 9973, 7) % 28;
  const hue = /^\[(python|java|javascript|jit)\]/.test(binary) ? 125 : binary.startsWith("[") ? 198 : 16;
  return `hsl(${hue + variation} ${hue === 16 ? 72 : 48}% var(--frame-light))`;
}

/**
 * @param {FlameFrame} frame
 * @param {Scene} scene
 */
function frameLabel({ name }, { view, stacks }) {
  return stacks.data.names[name] ?? (view.workload === null ? "all" : page.workloads[view.workload].name);
}

/**
 * @param {FlameFrame} frame
 * @param {Scene} scene
 */
function describeFrame(frame, scene) {
  const { stacks, rates, baseRates } = scene;
  const before = baseRates && `${formatChange(frame.rate - frame.baseRate)} from ${formatRate(frame.baseRate)}`;
  const figures = `${formatRate(frame.rate)} ${stacks.data.unit}, ${before ?? formatShare(frame.rate, rates.sum)}`;
  return [frameLabel(frame, scene), stacks.binaryOf(frame.name), figures].filter((line) => line !== "");
}

/** @param {Scene} scene */
function renderFlame(scene) {
  const { view, stacks, rates, baseRates, matches } = scene;
  const flame = byId("flame");
  const { frames, outerCount } = rates.sum > 0 ? layOutFlame(scene, flame.clientWidth) : { frames: [], outerCount: 0 };
  Object.assign(drawnFlame, { frames, scene, cursor: outerCount });
  const nodes = frames.map((frame, index) => {
    const node = element("div", "frame", frame.width > 24 ? frameLabel(frame, scene) : "");
    node.style.cssText = `left:${frame.left}px;top:${frame.depth * FRAME_HEIGHT}px;width:${frame.width}px;background:${frameColor(frame, scene)}`;
    node.dataset.index = String(index);
    if (index < outerCount) node.classList.add("outer");
    if (index === outerCount) node.classList.add("cursor");
    if (frame.name === view.chosen) node.classList.add("chosen");
    if (matches?.[frame.name]) node.classList.add("match");
    return node;
  });
  flame.style.height = `${(Math.max(0, ...frames.map((frame) => frame.depth)) + 1) * FRAME_HEIGHT}px`;
  flame.replaceChildren(...nodes);

  const status = [rates.sum > 0 ? `${formatRate(rates.sum)} ${stacks.data.unit}` : "Nothing in this range"];
  if (baseRates) status.push(`${formatChange(rates.sum - baseRates.sum)} from the base. Red grew and blue shrank`);
  if (matches) status.push(`${formatShare(stacks.matchingRate(matches, rates), rates.sum)} match the search`);
  if (!baseRates && !matches && rates.sum > 0) status.push("click a frame to zoom in");
  byId("flame-status").textContent = status.join(", ");
  byId("unzoom").hidden = view.zoom.length === 0;
}

/** @param {FlameFrame} frame */
function zoomTo(frame) {
  const zoom = [];
  for (let outer = frame; outer.caller; outer = outer.caller) zoom.unshift(outer.name);
  changeView({ zoom, chosen: frame.name >= page.workloads.length ? frame.name : null });
}

/**
 * Returns the frame that an arrow key leads to.
 * @param {FlameFrame} from
 * @param {string} key
 */
function frameAfterKey(from, key) {
  const { frames } = drawnFlame;
  const row = frames.filter((frame) => frame.depth === from.depth).sort((a, b) => a.left - b.left);
  return {
    ArrowUp: from.caller,
    ArrowDown: frames.find((frame) => frame.caller === from),
    ArrowLeft: row[row.indexOf(from) - 1],
    ArrowRight: row[row.indexOf(from) + 1],
  }[key];
}

function listenToFlame() {
  const flame = byId("flame");
  /** @param {Event} event */
  const frameAt = (event) => drawnFlame.frames[Number(/** @type {HTMLElement} */ (event.target).dataset.index)];
  flame.addEventListener("click", (event) => frameAt(event) && zoomTo(frameAt(event)));
  flame.addEventListener("pointermove", (event) => showTooltip(event, frameAt(event) && drawnFlame.scene ? describeFrame(frameAt(event), drawnFlame.scene) : []));
  flame.addEventListener("pointerleave", (event) => showTooltip(event, []));
  flame.addEventListener("keydown", (event) => {
    const { frames, cursor, scene } = drawnFlame;
    if (!scene || frames.length === 0) return;
    if (event.key === "Enter") zoomTo(frames[cursor]);
    if (event.key === "Escape") changeView({ zoom: [] });
    if (!event.key.startsWith("Arrow")) return;
    event.preventDefault();
    const next = frameAfterKey(frames[cursor], event.key) ?? frames[cursor];
    drawnFlame.cursor = frames.indexOf(next);
    flame.children[cursor].classList.remove("cursor");
    flame.children[drawnFlame.cursor].classList.add("cursor");
    flame.children[drawnFlame.cursor].scrollIntoView({ block: "nearest" });
    byId("flame-status").textContent = describeFrame(next, scene).join(", ");
  });
  byId("unzoom").addEventListener("click", () => changeView({ zoom: [] }));
}
