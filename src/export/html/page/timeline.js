// The timeline: rates stacked by workload, lanes of counters below them, and the ranges that are selected.

const WORKLOAD_COLORS = ["#3f7fdb", "#e8863a", "#35a67c", "#b264cf", "#d9b327", "#3aaec4", "#df6491", "#8a9a3b"];
const PLOT = { left: 84, right: 10, top: 18, height: 130, laneHeight: 24, laneGap: 5, axisHeight: 18 };

/** @typedef {{ workload: number | null, name: string, color: string, rates: number[] }} Band */
/** @typedef {{ title: string, values: number[], top: number, limit: number | null, color: string, format: (value: number) => string }} Lane */

/** What the timeline last drew, for the pointer. */
const drawnTimeline = {
  /** @type {Band[]} */ bands: [],
  /** @type {Lane[]} */ lanes: [],
  /** @type {Counters["kills"]} */ kills: [],
  stepWidth: 1,
  highest: 1,
  height: 0,
};

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {string} text
 */
function svgElement(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.textContent = text;
  return node;
}

/** @param {number} step */
function stepX(step) {
  return PLOT.left + step * drawnTimeline.stepWidth;
}

/**
 * Joins lists by step, of which some may be empty.
 * @param {number[][]} lists
 * @param {(a: number, b: number) => number} join
 */
function joinSteps(lists, join) {
  const known = lists.filter((list) => list.length > 0);
  return known.length === 0 ? [] : known.reduce((sums, list) => sums.map((sum, step) => join(sum, list[step])));
}

/**
 * Returns the bands of the chart from the bottom up. The busiest workloads have a color each.
 * @param {StacksDocument} data
 * @returns {Band[]}
 */
function allBands(data) {
  /** @param {number[]} weights */
  const toRates = (weights) => data.recorded_seconds.map((seconds, step) => (seconds > 0 ? ((weights[step] ?? 0) * data.scale) / seconds : 0));
  const sums = data.series.map((weights) => weights.reduce((sum, weight) => sum + weight, 0));
  const order = sums.map((_, workload) => workload).filter((workload) => sums[workload] > 0).sort((a, b) => sums[b] - sums[a]);
  const colored = order.slice(0, WORKLOAD_COLORS.length).sort((a, b) => a - b);
  /** @type {Band[]} */
  const bands = colored.map((workload, index) => ({
    workload, name: page.workloads[workload].name, color: WORKLOAD_COLORS[index], rates: toRates(data.series[workload]),
  }));
  const others = order.slice(colored.length).map((workload) => data.series[workload]);
  if (others.length > 0) {
    bands.push({ workload: null, name: `${others.length} more`, color: "var(--other)", rates: toRates(joinSteps(others, (a, b) => a + b)) });
  }
  return bands;
}

/**
 * Returns the lanes that have a value above zero: of one workload, or of the host and its worst workloads.
 * @param {Counters[]} workloads
 * @param {Counters | null} host
 * @returns {Lane[]}
 */
function lanesOf(workloads, host) {
  /** @type {(title: string, field: "throttled" | "cpu_pressure" | "memory_pressure" | "io_pressure", color: string) => Lane} */
  const percentLane = (title, field, color) => ({
    title, color, top: 100, limit: null, format: (value) => `${value}%`,
    values: joinSteps(workloads.concat(host ?? []).map((counters) => counters[field]), Math.max),
  });
  const memory = host?.memory_mib ?? joinSteps(workloads.map((counters) => counters.memory_mib), (a, b) => a + b);
  const limit = host?.memory_limit_mib ?? (workloads.length === 1 ? workloads[0].memory_limit_mib : null);
  /** @type {Lane} */
  const memoryLane = {
    title: "memory", color: "#6f87b0", values: memory, limit, top: Math.max(limit ?? 0, ...memory),
    format: (mib) => (mib < 1024 ? `${mib} MiB` : `${(mib / 1024).toFixed(1)} GiB`),
  };
  return [
    percentLane("throttled", "throttled", "#d9534f"),
    percentLane("CPU pressure", "cpu_pressure", "#d9922e"),
    percentLane("mem pressure", "memory_pressure", "#a56cc1"),
    percentLane("I/O pressure", "io_pressure", "#3aa0a8"),
    memoryLane,
  ].filter((lane) => lane.values.length > 0);
}

/**
 * Returns the area between two heights by step.
 * @param {number[]} upper
 * @param {number[]} lower
 * @param {string} color
 */
function area(upper, lower, color) {
  const forth = upper.map((y, step) => `V${y.toFixed(1)}H${stepX(step + 1).toFixed(1)}`);
  const back = lower.map((y, step) => `V${y.toFixed(1)}H${stepX(step).toFixed(1)}`).reverse();
  return svgElement("path", { d: `M${PLOT.left} ${lower[0]}${forth.join("")}${back.join("")}Z`, style: `fill:${color}` });
}

/**
 * @param {Band[]} bands
 * @param {string} unit
 */
function chartShapes(bands, unit) {
  const highest = Math.max(0.001, ...joinSteps(bands.map((band) => band.rates), (a, b) => a + b));
  const power = 10 ** Math.floor(Math.log10(highest / 2));
  const tick = power * ([1, 2, 5].find((factor) => factor * power * 4 >= highest) ?? 10);
  drawnTimeline.highest = Math.ceil(highest / tick - 0.1) * tick;
  /** @param {number} rate */
  const y = (rate) => PLOT.top + PLOT.height * (1 - rate / drawnTimeline.highest);
  const shapes = [svgElement("text", { x: 0, y: PLOT.top + 4 }, unit)];
  for (let rate = 0; rate <= drawnTimeline.highest * 1.001; rate += tick) {
    shapes.push(svgElement("line", { class: "grid", x1: PLOT.left, x2: stepX(stepCount), y1: y(rate), y2: y(rate) }));
    shapes.push(svgElement("text", { x: PLOT.left - 6, y: y(rate) + 3, "text-anchor": "end" }, String(Number(rate.toPrecision(3)))));
  }
  let lower = new Array(stepCount).fill(0);
  for (const band of bands) {
    const upper = lower.map((sum, step) => sum + band.rates[step]);
    shapes.push(area(upper.map(y), lower.map(y), band.color));
    lower = upper;
  }
  return shapes;
}

/**
 * @param {Lane} lane
 * @param {number} top
 * @param {boolean} isOfHost
 */
function laneShapes(lane, top, isOfHost) {
  const [right, bottom] = [stepX(stepCount), top + PLOT.laneHeight];
  const highest = `up to ${lane.format(Math.max(...lane.values))}${lane.limit === null ? "" : ` of ${lane.format(lane.limit)}`}`;
  const shapes = [
    svgElement("rect", { class: "lane", x: PLOT.left, y: top, width: right - PLOT.left, height: PLOT.laneHeight }),
    area(lane.values.map((value) => bottom - PLOT.laneHeight * Math.min(value / lane.top, 1)), lane.values.map(() => bottom), `${lane.color}99`),
    svgElement("text", { x: 0, y: top + 16 }, lane.title),
    svgElement("text", { class: "figure", x: PLOT.left + 5, y: top + 16 }, isOfHost ? `whole host: ${highest}` : highest),
  ];
  if (lane.limit !== null) shapes.push(svgElement("line", { class: "limit", x1: PLOT.left, x2: right, y1: top, y2: top }));
  return shapes;
}

/**
 * @param {StepRange} range
 * @param {string} className
 */
function rangeShape([first, end], className) {
  const height = drawnTimeline.height - PLOT.axisHeight - PLOT.top;
  return svgElement("rect", { class: className, x: stepX(first), y: PLOT.top, width: stepX(end) - stepX(first), height });
}

function axisShapes() {
  const labelWidth = page.times[0].length * 7 + 30;
  const stride = [1, 2, 3, 6, 10, 20, 30, 60, 120].find((steps) => steps * drawnTimeline.stepWidth >= labelWidth) ?? stepCount;
  const shapes = [];
  for (let step = 0; stepX(step) + labelWidth - 30 <= stepX(stepCount); step += stride) {
    const [x, y] = [stepX(step), drawnTimeline.height - PLOT.axisHeight];
    shapes.push(svgElement("line", { class: "grid", x1: x, x2: x, y1: y, y2: y + 14 }));
    shapes.push(svgElement("text", { x: x + 3, y: y + 13 }, page.times[step].replace(/\.00$/, "")));
  }
  return shapes;
}

/**
 * @param {View} view
 * @param {StacksDocument | null} data
 */
function renderTimeline(view, data) {
  const svg = byId("timeline");
  const all = data ? allBands(data) : [];
  const { workload } = view;
  const own = data && workload !== null ? allBands({ ...data, series: data.series.map((weights, index) => (index === workload ? weights : [])) }) : null;
  const color = all.find((band) => band.workload === workload)?.color ?? "var(--accent)";
  const bands = own?.map((band) => ({ ...band, color })) ?? all;
  const workloads = workload === null ? page.workloads : [page.workloads[workload]];
  const lanes = lanesOf(workloads, workload === null ? page.host : null);
  const kills = workloads.flatMap(({ name, kills }) => kills.map(({ step, text }) => ({ step, text: `${name}: ${text}` })));
  const laneTop = (/** @type {number} */ index) => PLOT.top + PLOT.height + 8 + index * (PLOT.laneHeight + PLOT.laneGap);
  const height = laneTop(lanes.length) - PLOT.laneGap + PLOT.axisHeight;
  const stepWidth = (svg.clientWidth - PLOT.left - PLOT.right) / stepCount;
  Object.assign(drawnTimeline, { bands, lanes, kills, stepWidth, height });

  const shapes = chartShapes(bands, data?.unit ?? "").concat(lanes.flatMap((lane, index) => laneShapes(lane, laneTop(index), workload === null && page.host !== null && lane.title !== "throttled")), axisShapes());
  data?.recorded_seconds.forEach((seconds, step) => seconds === 0 && shapes.push(rangeShape([step, step + 1], "gap")));
  for (const step of new Set(kills.map((kill) => kill.step))) {
    shapes.push(svgElement("path", { class: "kill", d: `M${stepX(step + 0.5)} ${PLOT.top - 2}l-6 -11h12Z` }));
  }
  if (kills.length > 0) shapes.push(svgElement("text", { x: stepX(Math.min(...kills.map((kill) => kill.step)) + 0.5) - 9, y: 13, "text-anchor": "end" }, "OOM kill"));
  if (view.base) shapes.push(rangeShape(view.base, "base"));
  if (view.range) shapes.push(rangeShape(view.range, "range"));
  svg.setAttribute("height", String(height));
  svg.replaceChildren(...shapes);
  byId("legend").replaceChildren(...all.map((band) => legendButton(band, view)));
}

/**
 * @param {Band} band
 * @param {View} view
 */
function legendButton({ workload, name, color }, view) {
  const swatch = element("span", "swatch");
  swatch.style.background = color;
  const isPressed = workload !== null && workload === view.workload;
  const onClick = () => (workload === null ? byId("workload").focus() : changeView({ workload: isPressed ? null : workload }));
  const node = button(`legend ${workload}`, onClick, swatch, name);
  node.setAttribute("aria-pressed", String(isPressed));
  node.title = (workload !== null && page.workloads[workload].image) || name;
  return node;
}

/**
 * Returns the range after an arrow key, which moves it or with Shift changes its length.
 * @param {StepRange | null} range
 * @param {number} direction
 * @param {boolean} changesLength
 * @returns {StepRange}
 */
function rangeAfterKey(range, direction, changesLength) {
  const stride = Math.ceil(stepCount / 60);
  if (range === null) {
    const length = Math.ceil(stepCount / 10);
    return direction > 0 ? [0, length] : [stepCount - length, stepCount];
  }
  const [first, end] = range;
  if (changesLength) return [first, Math.min(Math.max(end + direction * stride, first + 1), stepCount)];
  const shift = Math.min(Math.max(direction * stride, -first), stepCount - end);
  return [first + shift, end + shift];
}

function listenToTimeline() {
  const svg = byId("timeline");
  /** @param {MouseEvent} event */
  const stepAt = (event) => {
    const step = Math.floor((event.clientX - svg.getBoundingClientRect().left - PLOT.left) / drawnTimeline.stepWidth);
    return Math.min(Math.max(step, 0), stepCount - 1);
  };
  /** @type {{ start: MouseEvent, range: StepRange | null } | null} */
  let drag = null;

  svg.addEventListener("pointerdown", (event) => {
    drag = event.button === 0 ? { start: event, range: null } : null;
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", (event) => {
    const step = stepAt(event);
    if (drag && (drag.range || Math.abs(event.clientX - drag.start.clientX) > 3)) {
      drag.range = [Math.min(stepAt(drag.start), step), Math.max(stepAt(drag.start), step) + 1];
      svg.querySelector(".range")?.remove();
      svg.append(rangeShape(drag.range, "range"));
      showTooltip(event, [formatRange(drag.range)]);
      return;
    }
    const { bands, lanes, kills } = drawnTimeline;
    showTooltip(event, [
      formatRange([step, step + 1]),
      ...bands.filter((band) => band.rates[step] > 0).reverse().map((band) => `${formatRate(band.rates[step])}  ${band.name}`),
      ...lanes.map((lane) => `${lane.title} ${lane.format(lane.values[step])}`),
      ...kills.filter((kill) => Math.abs(stepX(kill.step) - stepX(step)) <= 6).slice(0, 5).map((kill) => kill.text),
    ]);
  });
  svg.addEventListener("pointerup", (event) => {
    const ended = drag;
    drag = null;
    if (ended?.range) return changeView({ range: ended.range });
    let rate = (1 - (event.clientY - svg.getBoundingClientRect().top - PLOT.top) / PLOT.height) * drawnTimeline.highest;
    const band = rate >= 0 ? drawnTimeline.bands.find(({ rates }) => (rate -= rates[stepAt(event)]) < 0) : undefined;
    if (ended) changeView(band ? { workload: band.workload === readView().workload ? null : band.workload } : { range: null });
  });
  svg.addEventListener("pointercancel", () => (drag = null));
  svg.addEventListener("pointerleave", (event) => showTooltip(event, []));
  svg.addEventListener("keydown", (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") changeView({ range: null });
    if (direction === undefined) return;
    event.preventDefault();
    changeView({ range: rangeAfterKey(readView().range, direction, event.shiftKey) }, true);
  });
}
