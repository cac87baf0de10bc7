// A table with filters, whose sorting, page and filters all live in the address.
// A list has its selects' `options` and the values `chosen` of them, `matches(row)`, and `table()`, which gives its
// columns and rows anew whenever its `key` has changed. A row has an `address`, and its text under `searched`.

const PAGE_SIZE = 15;

/** For each select, the query's value if that is among its options, and else the first. */
function offered(options, query) {
  const choose = ([name, pairs]) => [name, pairs.some(([value]) => value === query[name]) ? query[name] : pairs[0][0]];
  return Object.fromEntries(Object.entries(options).map(choose));
}

function isKept(row, list, query) {
  return list.matches(row) && row.searched.includes((query.search ?? "").toLowerCase());
}

function direction(query) {
  return query.dir === "desc" ? "desc" : "asc";
}

const collator = new Intl.Collator("en", { numeric: true });

/** Empty values come last in either direction. For "desc", the caller exchanges the two. */
function compare(one, other, dir) {
  const [lacks, otherLacks] = [one, other].map((value) => value === "" || value === undefined);
  if (lacks || otherLacks) return (lacks - otherLacks) * (dir === "desc" ? -1 : 1);
  return typeof one === "number" && typeof other === "number" ? one - other : collator.compare(one, other);
}

/** The ways from a row's page to its neighbours in the list, and back to the list's page that holds it. */
function rowLinks(host, list, address, query) {
  const rows = list.table().rows.filter((row) => isKept(row, list, query));
  const [field, dir] = [query.sort, direction(query)];
  rows.sort((one, other) => (dir === "asc" ? compare(one[field], other[field], dir) : compare(other[field], one[field], dir)));
  const index = rows.findIndex((row) => row.address === address);
  const page = Math.floor(index / PAGE_SIZE) + 1;
  const step = (rel, text, row) => row && element("a", { rel, href: link(`${host.id}/${row.address}`, query) }, text);
  return element(
    "nav",
    { class: "steps screen-only", "aria-label": "The list" },
    element("a", { rel: "up", href: link(host.id, { ...query, shows: "", page: page > 1 && page }) }, "Back to the list"),
    index >= 0 && [
      step("prev", "Previous", rows[index - 1]),
      step("next", "Next", rows[index + 1]),
      element("span", { class: "quiet" }, `${index + 1} of ${rows.length} listed ${host.dataset.kind}`),
    ],
  );
}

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

  /** Shows the rows of `list` that its filters and the search keep, and returns them. */
  async show(query, list) {
    this.query = query;
    this.chosen = list.chosen;
    for (const [name, options] of Object.entries(list.options)) this.#offer(name, options, list.chosen[name]);
    const search = query.search ?? "";
    if (this.controls.search.value !== search) this.controls.search.value = search;
    if (list.key !== this.key) this.#build(list.key, list.table());
    await this.built;
    if (query !== this.query) return null;
    this.isApplying = true;
    const sorted = this.table.getColumns().some((column) => column.getField() === query.sort);
    this.table.setFilter((row) => isKept(row, list, query));
    this.table.setSort(sorted ? [{ column: query.sort, dir: direction(query) }] : []);
    await this.table.setPage(Math.max(1, Math.min(parseInt(query.page) || 1, this.table.getPageMax())));
    this.isApplying = false;
    this.layOut();
    const rows = this.table.getData("active");
    this.count.textContent = `${rows.length} of ${this.table.getDataCount()} ${this.noun}`;
    return rows;
  }

  /** Where the columns do not fit side by side, each row becomes a block of labelled lines. */
  layOut() {
    if (this.isApplying) return;
    const least = this.table.getColumnDefinitions().reduce((sum, column) => sum + column.minWidth, 0);
    this.holder.classList.toggle("stacked", this.holder.clientWidth < Math.max(least + 2, 600));
    this.isApplying = true;
    this.table.redraw(true);
    this.isApplying = false;
    this.#linkRows();
  }

  /** A row's link carries the list's filters and sorting, so that its page can lead on and back. */
  #linkRows() {
    for (const anchor of this.holder.querySelectorAll("a[data-row]")) {
      const { row, shows } = anchor.dataset;
      anchor.href = link(`${this.path}/${row}`, { ...this.query, ...this.chosen, shows });
    }
  }

  #offer(name, options, chosen) {
    const select = this.controls[name];
    const key = JSON.stringify(options);
    if (select.dataset.options !== key) select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
    select.dataset.options = key;
    select.value = chosen;
    select.parentElement.hidden = options.length < 2;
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

  async #recordTable() {
    const [sorter] = this.table.getSorters();
    const isResorted = sorter?.field !== this.query.sort || (sorter && sorter.dir !== direction(this.query));
    const page = isResorted ? 1 : this.table.getPage();
    this.query = { ...this.query, sort: sorter?.field, dir: sorter?.dir, page: page > 1 && page };
    recordAddress(this.path, this.query);
    if (isResorted) await this.redraw(this.query);
    else this.#linkRows();
    // The buttons stand below the rows, and the new page is read from its top.
    if (this.count.getBoundingClientRect().top < 0) this.count.scrollIntoView();
  }

  #changed({ name, value }) {
    if (value === (this.query[name] ?? "")) return;
    const isStillTyping = name === "search" && Boolean(this.query.search);
    const query = { ...this.query, [name]: value, page: "" };
    recordAddress(this.path, query, isStillTyping);
    this.redraw(query);
  }
}

/** `draw` takes a row and a maker of links to it, and gives a cell's content. A title is a button, so that the keyboard can sort. */
function tabulatorColumn({ field, title, draw, grow = 1, unlabelled }) {
  return {
    field,
    title,
    widthGrow: grow,
    minWidth: Math.min(170, Math.max(92, 8.5 * title.length + 36)),
    variableHeight: true,
    sorter: (one, other, _row, _otherRow, _column, dir) => compare(one, other, dir),
    titleFormatter: () => element("button", { type: "button" }, breakable(title)),
    formatter(cell) {
      if (!unlabelled) cell.getElement().dataset.label = title;
      const row = cell.getData();
      const linkTo = (content, shows = "") => element("a", { "data-row": row.address, "data-shows": shows }, content);
      return element("span", {}, draw(row, linkTo));
    },
  };
}
