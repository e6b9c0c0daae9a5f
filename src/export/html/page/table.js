// The table of functions, and the callers and callees of the one that is chosen.

const MAX_ROWS = 60;
const MAX_RELATIVES = 8;

/**
 * @typedef {object} Column
 * @property {string} id
 * @property {string} title
 * @property {(name: number) => number | string} sortValue
 * @property {(name: number) => HTMLElement} cell
 */

/**
 * Returns the columns. The first is the default for sorting.
 * @param {Scene} scene
 * @param {number} rowCount
 * @returns {Column[]}
 */
function tableColumns({ stacks, rates, baseRates }, rowCount) {
  /** @type {(id: string, title: string, values: Float64Array, format?: (rate: number) => string) => Column} */
  const rateColumn = (id, title, values, format = formatRate) => ({
    id, title, sortValue: (name) => values[name], cell: (name) => element("td", "number", format(values[name])),
  });
  /** @type {(id: string, title: string, field: "ownByName" | "totalByName", base: Rates) => Column} */
  const changeColumn = (id, title, field, base) => ({
    id, title,
    sortValue: (name) => Math.abs(rates[field][name] - base[field][name]),
    cell: (name) => {
      const change = rates[field][name] - base[field][name];
      const isMarked = isSignificant([base[field][name], rates[field][name]], [base, rates], rowCount);
      return element("td", `number ${!isMarked ? "noise" : change > 0 ? "up" : "down"}`, (isMarked ? "" : "~ ") + formatChange(change));
    },
  });
  const figures = baseRates
    ? [
      changeColumn("change", "Δ self", "ownByName", baseRates),
      rateColumn("base", "base", baseRates.ownByName),
      rateColumn("self", "new", rates.ownByName),
      changeColumn("total-change", "Δ total", "totalByName", baseRates),
    ]
    : [
      rateColumn("self", "self", rates.ownByName),
      rateColumn("share", "share", rates.ownByName, (rate) => formatShare(rate, rates.sum)),
      rateColumn("total", "total", rates.totalByName),
    ];
  /** @param {number} name */
  const nameCell = (name) => element("td", "", nameButton("row", name, stacks));
  return [
    ...figures,
    { id: "function", title: "function", sortValue: (name) => stacks.lowerCaseNames[name], cell: nameCell },
    { id: "binary", title: "binary", sortValue: (name) => stacks.binaryOf(name), cell: (name) => element("td", "binary name", stacks.binaryOf(name)) },
  ];
}

/**
 * @param {string} place
 * @param {number} name
 * @param {Stacks} stacks
 */
function nameButton(place, name, stacks) {
  const onClick = () => changeView(name < stacks.workloadCount ? { workload: name } : { chosen: name });
  const node = button(`${place} ${name}`, onClick, stacks.data.names[name]);
  node.className = "name";
  node.title = stacks.data.names[name];
  return node;
}

/**
 * Returns the first `count` of `items` in the order of `compare`, without sorting all of them.
 * @param {number[]} items
 * @param {number} count
 * @param {(a: number, b: number) => number} compare
 */
function firstInOrder(items, count, compare) {
  /** @type {number[]} */
  let first = [];
  /** @type {number | undefined} */
  let worst;
  for (const item of items) {
    if (worst !== undefined && compare(item, worst) >= 0) continue;
    first.push(item);
    if (first.length > 4 * count) {
      first = first.sort(compare).slice(0, count);
      worst = first[count - 1];
    }
  }
  return first.sort(compare).slice(0, count);
}

/** @param {Scene} scene */
function renderTable(scene) {
  const { view, stacks, rates, baseRates, matches } = scene;
  const sampled = [];
  for (let name = stacks.workloadCount; name < stacks.data.names.length; name++) {
    if (rates.totalByName[name] > 0 || (baseRates && baseRates.totalByName[name] > 0)) sampled.push(name);
  }
  const names = matches ? sampled.filter((name) => matches[name]) : sampled;
  const columns = tableColumns(scene, sampled.length);
  const sorted = columns.find((column) => column.id === view.sort) ?? columns[0];
  const shown = firstInOrder(names, MAX_ROWS, (a, b) => {
    const [first, second] = [sorted.sortValue(a), sorted.sortValue(b)];
    if (first === second) return rates.totalByName[b] - rates.totalByName[a];
    return first < second === view.ascending ? -1 : 1;
  });

  const titles = columns.map((column) => {
    const isText = column.id === "function" || column.id === "binary";
    const onClick = () => changeView({ sort: column.id, ascending: column === sorted ? !view.ascending : isText });
    const cell = element("th", isText ? column.id : "number", button(`sort ${column.id}`, onClick, column.title));
    cell.scope = "col";
    if (column === sorted) cell.setAttribute("aria-sort", view.ascending ? "ascending" : "descending");
    return cell;
  });
  const rows = shown.map((name) => {
    const row = element("tr", name === view.chosen ? "chosen" : "", ...columns.map((column) => column.cell(name)));
    row.addEventListener("click", (event) => event.target instanceof HTMLButtonElement || changeView({ chosen: name }));
    return row;
  });
  const [head, body] = byId("table").children;
  head.replaceChildren(element("tr", "", ...titles));
  body.replaceChildren(...rows);
  const count = shown.length < names.length ? `The first ${shown.length} of ${names.length.toLocaleString("en")}; search for others. ` : "";
  byId("table-status").textContent = `${count}Figures are ${stacks.data.unit}.${baseRates ? " ~ marks what sampling noise explains." : ""}`;
  renderRelatives(scene, view.chosen ?? shown[0]);
}

/**
 * @param {Scene} scene
 * @param {number | undefined} name
 */
function renderRelatives({ stacks, rates }, name) {
  if (name === undefined) return byId("relatives").replaceChildren(element("p", "", "No function is in this selection."));
  const { callers, callees } = stacks.relatives(name, rates);
  const total = rates.totalByName[name];
  /** @type {(title: string, sums: Map<number, number>) => HTMLElement[]} */
  const list = (title, sums) => {
    const items = [...sums].sort((a, b) => b[1] - a[1]).slice(0, MAX_RELATIVES).map(([other, rate]) => {
      const item = element("li", "", nameButton(title, other, stacks), element("span", "number", formatRate(rate)));
      item.style.background = `linear-gradient(to right, var(--soft) ${formatShare(rate, total)}, transparent 0)`;
      return item;
    });
    if (sums.size > items.length) items.push(element("li", "noise", `${sums.size - items.length} more`));
    return [element("h3", "", title), items.length > 0 ? element("ul", "", ...items) : element("p", "", "None")];
  };
  byId("relatives").replaceChildren(
    element("h2", "name", stacks.data.names[name]),
    element("p", "", `${formatRate(rates.ownByName[name])} ${stacks.data.unit} by itself, ${formatRate(total)} with its callees`),
    ...list("Callers", callers),
    ...list("Callees", callees),
  );
}
