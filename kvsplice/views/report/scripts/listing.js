// A table with filters, whose sorting, page and filters all live in the address.

const PAGE_SIZE = 15;

class Listing {
  /** `labels` names each select by its key in the query. `redraw` is called with the query after a control changes. */
  constructor(host, noun, labels, redraw) {
    Object.assign(this, { path: host.id, noun, redraw, query: {}, controls: {} });
    this.form = element("form", { class: "controls", autocomplete: "off" });
    for (const [name, label] of Object.entries({ ...labels, search: "Search" })) {
      const control = name === "search" ? element("input", { name, type: "search" }) : element("select", { name });
      this.controls[name] = control;
      this.form.append(element("label", {}, label, control));
    }
    this.form.addEventListener("submit", (event) => event.preventDefault());
    for (const kind of ["input", "change"]) this.form.addEventListener(kind, ({ target }) => this.#changed(target));
    this.count = element("p", { class: "quiet count", role: "status" });
    this.holder = element("div", { class: "listing" });
    host.append(this.form, this.count, this.holder);
  }

  /** Fills a select with [value, text] pairs, and returns `wanted` if it is among them, or else the first. */
  offer(name, options, wanted) {
    const select = this.controls[name];
    const key = JSON.stringify(options);
    if (select.dataset.options !== key) select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
    select.dataset.options = key;
    select.value = options.some(([value]) => value === wanted) ? wanted : options[0][0];
    select.parentElement.hidden = options.length < 2;
    return select.value;
  }

  /**
   * Shows the rows that `matches` and the search keep, and returns them. Each row has its text under `searched`.
   * `content` gives the columns and rows, and is called only when `key` has changed.
   */
  async show(query, key, content, matches) {
    this.query = query;
    const search = query.search ?? "";
    if (this.controls.search.value !== search) this.controls.search.value = search;
    if (key !== this.key) this.#build(key, content());
    await this.built;
    if (query !== this.query) return null;
    this.isApplying = true;
    const kept = (row) => matches(row) && row.searched.includes(search.toLowerCase());
    const sorted = this.table.getColumns().some((column) => column.getField() === query.sort);
    this.table.setFilter(kept);
    this.table.setSort(sorted ? [{ column: query.sort, dir: query.dir === "desc" ? "desc" : "asc" }] : []);
    await this.table.setPage(Math.max(1, Math.min(parseInt(query.page) || 1, this.table.getPageMax())));
    this.table.redraw(true);
    this.isApplying = false;
    const rows = this.table.getData("active");
    this.count.textContent = `${rows.length} of ${this.table.getDataCount()} ${this.noun}`;
    return rows;
  }

  #build(key, { columns, rows }) {
    this.key = key;
    const place = element("div");
    const earlier = this.table;
    this.built?.then(() => earlier.destroy());
    this.holder.replaceChildren(place);
    const table = new Tables.Tabulator(place, {
      data: rows,
      columns: columns.map(tabulatorColumn),
      layout: "fitColumns",
      renderVertical: "basic",
      nestedFieldSeparator: false,
      columnHeaderSortMulti: false,
      pagination: true,
      paginationSize: PAGE_SIZE,
      paginationCounter: "pages",
      placeholder: "Nothing matches.",
    });
    this.table = table;
    this.isApplying = true;
    this.built = new Promise((resolve) => table.on("tableBuilt", resolve));
    // Sorting also turns the page, and the two make one step of history.
    const record = () => table === this.table && !this.isApplying && queueMicrotask(() => this.#recordTable());
    table.on("dataSorted", record);
    table.on("pageLoaded", record);
  }

  #recordTable() {
    const [sorter] = this.table.getSorters();
    const page = this.table.getPage();
    this.query = { ...this.query, sort: sorter?.field, dir: sorter?.dir, page: page > 1 && page };
    recordAddress(this.path, this.query);
  }

  #changed({ name, value }) {
    if (value === (this.query[name] ?? "")) return;
    const isStillTyping = name === "search" && Boolean(this.query.search);
    const query = { ...this.query, [name]: value, page: "" };
    recordAddress(this.path, query, isStillTyping);
    this.redraw(query);
  }
}

/** `draw` takes a row, and gives a cell's content. A title is a button, so that the keyboard can sort. */
function tabulatorColumn({ field, title, draw, numeric, grow = 1, unlabelled }) {
  return {
    field,
    title,
    widthGrow: grow,
    minWidth: Math.min(170, Math.max(92, 8.5 * title.length + 36)),
    variableHeight: true,
    sorter: numeric ? "number" : "alphanum",
    sorterParams: { alignEmptyValues: "bottom" },
    titleFormatter: () => element("button", { type: "button" }, breakable(title)),
    formatter(cell) {
      if (!unlabelled) cell.getElement().dataset.label = title;
      return element("span", {}, draw(cell.getData()));
    },
  };
}
