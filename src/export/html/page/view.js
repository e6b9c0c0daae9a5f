// The view in the address's fragment, so that a link, a reload and the Back button all keep it.

/** @param {boolean} wantsWaits */
function documentFor(wantsWaits) {
  return wantsWaits ? (page.waits ?? page.cpu) : (page.cpu ?? page.waits);
}

/**
 * Returns the range that a text such as `10-20` spells, if the timeline has it.
 * @param {string | null} text
 * @returns {StepRange | null}
 */
function parseRange(text) {
  const [first, end] = (text ?? "").split("-").map(Number);
  return Number.isInteger(first) && Number.isInteger(end) && first < end && end <= stepCount ? [first, end] : null;
}

/**
 * Returns the view in the fragment. What makes no sense there has its default.
 * @returns {View}
 */
function readView() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const wantsWaits = fields.has("show") ? fields.get("show") === "waits" : page.starts_with_waits;
  const stacks = documentFor(wantsWaits);
  /** @param {string | null} text */
  const parseNames = (text) => (text ?? "").split(".").filter((name) => stacks?.names[Number(name)] !== undefined && name !== "").map(Number);
  const workload = page.workloads.findIndex(({ name }) => name === fields.get("workload"));
  return {
    waits: stacks !== null && stacks === page.waits,
    workload: workload < 0 ? null : workload,
    range: parseRange(fields.get("range")),
    base: parseRange(fields.get("base")),
    search: fields.get("search") ?? "",
    zoom: parseNames(fields.get("zoom")),
    chosen: parseNames(fields.get("function"))[0] ?? null,
    sort: fields.get("sort") ?? "",
    ascending: fields.has("ascending"),
  };
}

/** @param {View} view */
function toFragment(view) {
  const fields = {
    show: view.waits === page.starts_with_waits ? "" : view.waits ? "waits" : "cpu",
    workload: view.workload === null ? "" : page.workloads[view.workload].name,
    range: view.range?.join("-") ?? "",
    base: view.base?.join("-") ?? "",
    search: view.search,
    zoom: view.zoom.join("."),
    function: String(view.chosen ?? ""),
    sort: view.sort,
    ascending: view.ascending ? "1" : "",
  };
  return `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== ""))}`;
}

/**
 * Changes the view and draws it. A small step, such as a typed letter, gets no entry in the history.
 * @param {Partial<View>} change
 * @param {boolean} isSmallStep
 */
function changeView(change, isSmallStep = false) {
  const before = readView();
  const view = { ...before, ...change };
  // Each event numbers its names by itself, and the flame graph's roots follow these two.
  if (view.waits !== before.waits) Object.assign(view, { zoom: [], chosen: null });
  if (view.workload !== before.workload || !view.base !== !before.base) view.zoom = [];
  history[isSmallStep ? "replaceState" : "pushState"](null, "", toFragment(view));
  render();
}
