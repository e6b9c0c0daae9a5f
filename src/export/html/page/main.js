// The parts that never change, the controls, and the start.

const FINDINGS_SHOWN_AT_FIRST = 4;
/** The kinds of finding whose evidence is in the waits. */
const WAITING_KINDS = ["neighbour", "disk", "lock", "io"];

/** @type {Map<StacksDocument, Stacks>} */
const preparedStacks = new Map();

/** Draws all that depends on the view. */
function render() {
  const view = readView();
  const data = documentFor(view.waits);
  const focusedKey = /** @type {HTMLElement | null} */ (document.activeElement)?.dataset?.key;
  renderControls(view);
  renderTimeline(view, data);
  if (data) {
    const stacks = preparedStacks.get(data) ?? new Stacks(data);
    preparedStacks.set(data, stacks);
    const rates = stacks.rates(view.range ?? [0, stepCount], view.workload);
    const baseRates = view.base && view.range && stacks.rates(view.base, view.workload);
    const scene = { view, stacks, rates, baseRates, matches: stacks.search(view.search) };
    renderFlame(scene);
    renderTable(scene);
  } else {
    byId("flame-status").textContent = "No samples match the filters.";
  }
  const notes = page.notes.concat(data?.notes ?? []);
  byId("notes").replaceChildren(...notes.map((note) => element("li", "", note)));
  byId("notes-section").hidden = notes.length === 0;
  if (focusedKey) /** @type {HTMLElement | null} */ (document.querySelector(`[data-key="${focusedKey}"]`))?.focus();
}

/** @param {View} view */
function renderControls({ waits, workload, range, base, search }) {
  byId("show-cpu").setAttribute("aria-pressed", String(!waits));
  byId("show-waits").setAttribute("aria-pressed", String(waits));
  /** @type {HTMLSelectElement} */ (byId("workload")).selectedIndex = (workload ?? -1) + 1;
  const searchBox = /** @type {HTMLInputElement} */ (byId("search"));
  if (searchBox.value !== search) searchBox.value = search;
  let selection = range ? formatRange(range) : "Drag to select a range";
  if (base) selection = `${range ? selection : "Now drag the range to compare"} against ${formatRange(base)}`;
  byId("selection").textContent = selection;
  const compare = byId("compare");
  compare.textContent = base ? "Stop comparing" : "Compare";
  compare.title = base ? "" : "Keep the selected range as the base, and select another";
  compare.toggleAttribute("disabled", !base && !range);
}

/** @param {number} count */
function renderFindings(count) {
  const findings = page.findings ?? [];
  const items = findings.slice(0, count).map(({ kind, text, time, workload_index: workload, steps }, index) => {
    const waits = page.waits !== null && WAITING_KINDS.includes(kind);
    const sentence = element("span", "", element("strong", "", page.workloads[workload].name), element("span", "when", time), text);
    const onClick = () => changeView({ workload, range: steps, base: null, waits });
    return element("li", "", button(`finding ${index}`, onClick, element("span", "kind", kind.replace("oom_", "OOM ")), sentence));
  });
  if (items.length === 0) items.push(element("li", "none", "Nothing was found to have hurt a workload in this window. Slower code is no finding: for that, compare two ranges below."));
  byId("findings").replaceChildren(...items);
  byId("findings-section").hidden = page.findings === null;
  byId("more-findings").hidden = findings.length <= count;
  byId("more-findings").textContent = `Show ${findings.length - count} more`;
}

/** @param {boolean} isDark */
function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  byId("theme").textContent = isDark ? "Light" : "Dark";
}

function listenToControls() {
  const workloads = /** @type {HTMLSelectElement} */ (byId("workload"));
  workloads.append(new Option("All workloads"), ...page.workloads.map(({ name }) => new Option(name)));
  workloads.addEventListener("change", () => changeView({ workload: workloads.selectedIndex > 0 ? workloads.selectedIndex - 1 : null }));
  const searchBox = /** @type {HTMLInputElement} */ (byId("search"));
  searchBox.addEventListener("input", () => changeView({ search: searchBox.value }, true));
  byId("show-cpu").addEventListener("click", () => changeView({ waits: false }));
  byId("show-waits").addEventListener("click", () => changeView({ waits: true }));
  byId("compare").addEventListener("click", () => {
    const { base, range } = readView();
    changeView(base ? { base: null } : { base: range, range: null });
    byId("timeline").focus();
  });
  byId("reset").addEventListener("click", () => changeView({ workload: null, range: null, base: null, search: "", zoom: [], chosen: null, sort: "", ascending: false }));
  byId("more-findings").addEventListener("click", () => renderFindings(Infinity));
  byId("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === searchBox) return;
    event.preventDefault();
    searchBox.focus();
  });
  window.addEventListener("hashchange", render);
  window.addEventListener("resize", render);
}

function start() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  setTheme(prefersDark.matches);
  prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
  const hosts = page.hosts.length > 3 ? `${page.hosts.length} hosts` : page.hosts.join(", ") || "nsrecord";
  document.title = `${hosts}, ${page.window}`;
  byId("hosts").textContent = hosts;
  byId("window").textContent = page.window;
  byId("filters").textContent = page.filters;
  if (page.cpu && page.cpu.unit !== "cores") byId("show-cpu").textContent = page.cpu.event;
  byId("show-cpu").toggleAttribute("disabled", page.cpu === null);
  byId("show-waits").toggleAttribute("disabled", page.waits === null);
  byId("show-waits").title = page.waits ? "" : "This page has no waits. They are recorded with --waits.";
  renderFindings(FINDINGS_SHOWN_AT_FIRST);
  listenToControls();
  listenToTimeline();
  listenToFlame();
  render();
}

start();
