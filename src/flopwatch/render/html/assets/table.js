// The module tree as a table that sorts, searches and folds. Only one page of its rows is in the document at a time.
// In place of the tree it can show a selection: the figure behind a link, with its parts (selections.py).

const PAGE_ROWS = 100;
const FIRST_ROWS = 24;
const SELECTIONS = new Map(Object.entries(DATA.selections));
// A selection is made of work, and these belong to modules.
const MODULE_COLUMNS = ["Parameters", "Memory"];

class ModuleTable {
  // `onChange` hears when the reader changes the state.
  constructor(section, onChange) {
    this.section = section;
    this.body = section.querySelector("tbody");
    this.search = section.querySelector("input[type=search]");
    this.status = section.querySelector("[role=status]");
    this.banner = section.querySelector(".selected");
    this.parents = section.querySelector(".parents bdi");
    this.headers = [...section.querySelectorAll("th")];
    this.pageButtons = [...section.querySelectorAll("[data-page]")];
    this.chooser = new ColumnChooser(section.querySelector("table"));
    section.querySelector(".above").append(this.chooser.menu);
    this.tree = MERGED_TREE;
    this.folds = firstLevels(this.tree[0]);

    const change = (fields) => {
      this.enter({ ...this.state, ...fields });
      onChange();
    };
    this.search.addEventListener("input", () => change({ find: this.search.value, show: null, column: null }));
    this.headers.forEach((header, index) => header.addEventListener("click", () => change({ order: this.nextOrder(index - 1) })));
    this.body.addEventListener("click", (event) => this.onClick(event));
    this.body.addEventListener("keydown", (event) => this.onKey(event));
    for (const each of this.pageButtons) each.addEventListener("click", () => this.turnPage(Number(each.dataset.page)));
    section.querySelector("#unfold").addEventListener("click", () => this.unfold(this.nodes));
    section.querySelector("#fold").addEventListener("click", () => this.unfold([this.nodes[0]]));
    for (const type of ["scroll", "resize"]) addEventListener(type, () => this.nameParents(), { passive: true });
    this.enter({});
  }

  // The state is plain data, for the browser's history: a search or a selection's key, a column to point out, an order.
  enter({ find = "", show = null, column = null, order = null }) {
    const isSame = this.state?.find === find && this.state.show === show;
    this.state = { find, show, column, order };
    if (this.search.value !== find) this.search.value = find;
    for (const header of this.headers) header.removeAttribute("aria-sort");
    if (order) this.headers[order.column + 1].setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
    this.pointedOut = COLUMNS.findIndex((each) => each.label === column);
    if (!isSame) {
      if (this.pointedOut >= 0) this.chooser.wanted = this.pointedOut + 1;
      this.choose();
    }
    this.list();
    this.draw(0);
  }

  // Picks the nodes for the state, and which of them are unfolded.
  choose() {
    const { find, show, column } = this.state;
    this.selection = SELECTIONS.get(show);
    // A link's figure is that of the merged blocks.
    this.found = this.selection ? null : search(find, column ? MERGED_TREE : this.tree);
    this.nodes = this.selection ? linked(this.selection.entries) : (this.found?.tree ?? this.tree);
    this.marked = this.found?.matches ?? new Set(this.nodes[0].children.filter((node) => node.name === this.selection?.marked));
    const marked = [...this.marked];
    this.linked = marked.find((node) => fullName(node) === find) ?? marked[0] ?? this.nodes[0];
    if (this.selection) this.open = new Set([this.nodes[0], ...this.marked]);
    else this.open = this.found ? new Set(this.found.ancestors) : this.folds;
    this.chooser.absent = [...COLUMNS.keys()]
      .filter((index) => this.selection && MODULE_COLUMNS.includes(COLUMNS[index].label))
      .map((index) => index + 1);
    this.banner.hidden = show === null;
    this.banner.firstChild.textContent = this.selection ? "One figure, and the parts that it adds up." : "This report has no such figure.";
  }

  show(tree) {
    this.tree = tree;
    this.folds = new Set([...this.folds].map((node) => counterpart(node, tree)));
    if (this.selection) return;
    this.state.column = null;
    this.choose();
    this.enter(this.state);
  }

  unfold(nodes) {
    this.open.clear();
    for (const node of nodes) this.open.add(node);
    this.list();
    this.draw(0);
  }

  update(active) {
    this.list();
    const index = this.rows.indexOf(active);
    this.draw(index);
    this.moveTo(index);
  }

  // Brings up what a link has opened.
  reveal() {
    this.section.scrollIntoView();
    if (this.rows.length) this.moveTo(this.rows.indexOf(this.linked));
  }

  // Column -1 is the name. Clicks go from the useful direction, to the other, to the model's own order.
  nextOrder(column) {
    const { order } = this.state;
    const first = column < 0 ? 1 : -1;
    const again = order?.column === column;
    return again && order.sign !== first ? null : { column, sign: again ? -first : first };
  }

  // With an order, the matches of a search leave the tree and are ranked against each other.
  list() {
    const { found } = this;
    const { order } = this.state;
    this.isRanked = Boolean(found && order);
    const name = (node) => this.nameOf(node);
    const sorted = (nodes) => (order ? nodes.sort((one, other) => order.sign * compare(one, other, order.column, name)) : nodes);
    const pending = this.isRanked || found?.matches.size === 0 ? sorted([...found.matches]).reverse() : [this.nodes[0]];
    this.rows = [];
    while (pending.length) {
      const node = pending.pop();
      this.rows.push(node);
      if (!this.open.has(node)) continue;
      const isShown = (child) => !found?.ancestors.has(node) || found.matches.has(child) || found.ancestors.has(child);
      for (const child of sorted(node.children.filter(isShown)).reverse()) pending.push(child);
    }
  }

  nameOf(node) {
    return this.isRanked && this.marked.has(node) ? fullName(node) : node.name;
  }

  depthOf(node) {
    return node.depth - (this.isRanked ? lineage(node).find((each) => this.marked.has(each)).depth : 0);
  }

  draw(active) {
    const total = this.rows.length;
    this.start = active - (active % PAGE_ROWS);
    const page = this.rows.slice(this.start, this.start + PAGE_ROWS);
    this.body.replaceChildren(...page.map((node, index) => this.rowFor(node, this.start + index === active)));
    this.chooser.fit();
    this.nameParents();

    const number = (value) => value.toLocaleString("en");
    const matches = this.found?.matches.size;
    const words = [
      this.found && (matches ? `${number(matches)} ${matches === 1 ? "match" : "matches"}.` : "Nothing matches."),
      this.found?.tree === FULL_TREE && this.tree !== FULL_TREE && "The search tells like blocks apart, so they are not merged.",
      total > PAGE_ROWS && `Rows ${number(this.start + 1)} to ${number(this.start + page.length)} of ${number(total)}.`,
    ];
    this.status.replaceChildren(words.filter(Boolean).join(" "), ...(matches === 0 ? this.linksElsewhere() : []));
    for (const each of this.pageButtons) each.hidden = total <= PAGE_ROWS;
  }

  // Some names, such as a kernel's, are in another section and not in the tree.
  linksElsewhere() {
    const name = this.state.find.trim().toLowerCase();
    const holds = (link) => [...document.querySelectorAll(`${link.hash} td.text`)].some((cell) => cell.textContent.toLowerCase().includes(name));
    const links = [...document.querySelectorAll(".bar a")].filter(holds);
    return links.flatMap((link, index) => [index ? ", " : " It is under ", link.cloneNode(true)]);
  }

  // The path of the first row that the header leaves in view.
  nameParents() {
    const edge = this.headers[0].getBoundingClientRect().bottom;
    const { rows } = this.body;
    const row = [...rows].find((each) => each.getBoundingClientRect().bottom > edge + 8) ?? rows[rows.length - 1];
    const node = row && this.rows[this.start + row.sectionRowIndex];
    const parents = node ? lineage(node.parent ?? node) : [];
    this.parents.textContent = parents.map((each) => each.name).join(" › ");
  }

  rowFor(node, isActive) {
    const depth = this.depthOf(node);
    const attributes = {
      class: `${node.kind}${this.marked.has(node) ? " match" : ""}`,
      tabindex: isActive ? 0 : -1,
      "aria-level": depth + 1,
      "aria-expanded": node.children.length ? this.open.has(node) : null,
    };
    const name = element(
      "td",
      { class: "text", style: `--depth:${Math.min(depth, 12)}`, title: fullName(node) },
      element("span", { class: "name" }, this.nameOf(node)),
      " ",
      element("span", { class: "detail" }, node.detail),
    );
    const figures = COLUMNS.map((_, column) => {
      const { size, text, share, exact } = cellOf(node, column);
      const style = share ? `--share:${(100 * size) / sizeOf(FULL_TREE[0], column)}%` : null;
      const title = [exact, share && `${share} of the total`].filter(Boolean).join(", ");
      const figure = node === this.linked && column === this.pointedOut ? element("mark", {}, text) : text;
      return element("td", { class: share ? "share" : size ? null : "faint", style, title: title || null }, figure);
    });
    return element("tr", attributes, name, ...figures);
  }

  turnPage(direction) {
    const first = this.start + direction * PAGE_ROWS;
    if (first >= 0 && first < this.rows.length) this.moveTo(first);
  }

  moveTo(index) {
    const active = Math.min(Math.max(index, 0), this.rows.length - 1);
    if (active < this.start || active >= this.start + PAGE_ROWS) this.draw(active);
    const row = this.body.rows[active - this.start];
    this.body.querySelector('[tabindex="0"]').tabIndex = -1;
    row.tabIndex = 0;
    row.focus({ preventScroll: true });
    row.scrollIntoView({ block: "nearest" });
  }

  toggle(index) {
    const node = this.rows[index];
    if (!this.open.delete(node)) this.open.add(node);
    this.update(node);
  }

  indexOf(event) {
    return this.start + event.target.closest("tr").sectionRowIndex;
  }

  onClick(event) {
    // Dragging over a name selects it for copying, and should not fold its row.
    if (getSelection().isCollapsed && event.target.closest("tr[aria-expanded]")) this.toggle(this.indexOf(event));
  }

  onKey(event) {
    const index = this.indexOf(event);
    const node = this.rows[index];
    const isOpen = node.children.length > 0 && this.open.has(node);
    const action = {
      ArrowDown: () => this.moveTo(index + 1),
      ArrowUp: () => this.moveTo(index - 1),
      ArrowRight: () => node.children.length && (isOpen ? this.moveTo(index + 1) : this.toggle(index)),
      ArrowLeft: () => (isOpen ? this.toggle(index) : this.depthOf(node) && this.moveTo(this.rows.indexOf(node.parent))),
      Home: () => this.moveTo(0),
      End: () => this.moveTo(this.rows.length - 1),
      Enter: () => this.toggle(index),
      " ": () => this.toggle(index),
    }[event.key];
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
}

// Opens whole levels of modules for as long as they fit on a screen.
function firstLevels(root) {
  const open = new Set([root]);
  let level = root.children;
  for (let shown = 1 + level.length; level.length; shown += level.length) {
    const parents = level.filter((node) => node.children.length && node.children[0].kind !== "operator");
    level = parents.flatMap((node) => node.children);
    if (shown + level.length > FIRST_ROWS) break;
    for (const node of parents) open.add(node);
  }
  return open;
}

const NAME_ORDER = new Intl.Collator("en", { numeric: true });

function compare(one, other, column, nameOf) {
  if (column < 0) return NAME_ORDER.compare(nameOf(one), nameOf(other));
  return (sizeOf(one, column) ?? -1) - (sizeOf(other, column) ?? -1);
}
