// The icicle chart: each block is as wide as its share, with its parts below it.

const LEVEL_HEIGHT = 30;
const MOST_LEVELS = 8;
const NARROWEST_BLOCK = 5;
const BUNDLE_WIDTH = 40;

// A colour only tells types of module apart.
const GREY = 4;
const COLOURS = [0, 2, 3, 1, 5];
const typeOf = (node) => node.detail.split(" ")[0];
const TYPES = new Set(MERGED_TREE.filter((node) => node.kind === "module").map(typeOf));
const SERIES_OF_TYPE = new Map([...TYPES].map((type, index) => [type, COLOURS[index % COLOURS.length]]));

class Icicle {
  constructor(section) {
    this.chart = section.querySelector(".icicle");
    this.trail = section.querySelector(".trail");
    this.readout = section.querySelector(".readout");
    this.switches = [...section.querySelectorAll("[data-measure]")];
    for (const each of this.switches) each.addEventListener("click", () => this.measureBy(each));
    this.chart.addEventListener("keydown", (event) => this.onKey(event));
    onWidthChange(this.chart, () => this.draw());
    onEscape(section, () => this.top.parent, () => this.zoom(this.top.parent));
    this.top = MERGED_TREE[0];
    this.measureBy(this.switches[0]);
  }

  // The zoom stays. Merging and then parting again comes back to the same one of like blocks.
  show(tree) {
    while (this.top.kind === "bundle") this.top = this.top.parent;
    const next = this.before?.merged === this.top ? this.before : counterpart(this.top, tree);
    this.before = this.top;
    this.top = next;
    while (this.top.parent && !this.size(this.top)) this.top = this.top.parent;
    this.draw();
  }

  measureBy(chosen) {
    for (const each of this.switches) each.setAttribute("aria-pressed", each === chosen);
    this.column = COLUMNS.findIndex((column) => column.label === chosen.dataset.measure);
    while (this.top.parent && (this.top.kind === "bundle" || !this.size(this.top))) this.top = this.top.parent;
    this.draw();
  }

  size(node) {
    return node.kind === "bundle" ? node.size : (sizeOf(node, this.column) ?? 0);
  }

  zoom(node) {
    if (!node) return;
    this.top = node;
    this.draw();
    this.focus(this.levels[0][0]);
  }

  draw() {
    const width = this.chart.clientWidth;
    this.levels = [[{ node: this.top, left: 0, width }]];
    while (this.levels.length < MOST_LEVELS) {
      const level = this.levels.at(-1).flatMap((block) => this.blocksUnder(block));
      if (!level.length) break;
      this.levels.push(level);
    }
    const buttons = this.levels.flatMap((level, depth) => level.map((block) => this.buttonFor(block, depth, width)));
    buttons[0].tabIndex = 0;
    this.chart.replaceChildren(...buttons);
    // The chart only grows, so that zooming does not move the page under the pointer.
    this.chart.style.height = `${Math.max(this.chart.clientHeight, this.levels.length * LEVEL_HEIGHT)}px`;
    const steps = lineage(this.top).map((node) => button({ class: "link name" }, () => this.zoom(node), node.name));
    this.trail.replaceChildren(...steps);
    this.describe(this.top);
  }

  // Neighbours too narrow to see become one bundle, which zooms like any block. That bounds the number of blocks.
  blocksUnder(parent) {
    if (parent.node.kind === "bundle" && parent.node !== this.top) return [];
    const scale = parent.width / this.size(parent.node);
    const groups = [];
    const children = [...parent.node.children];
    if (children[0]?.kind === "operator") children.sort((one, other) => this.size(other) - this.size(one));
    for (const child of children) {
      const width = this.size(child) * scale;
      if (!(width > 0)) continue;
      const isNarrow = width < NARROWEST_BLOCK;
      const last = groups.at(-1);
      if (isNarrow && last?.isNarrow && last.width < BUNDLE_WIDTH) {
        last.members.push(child);
        last.width += width;
      } else groups.push({ members: [child], width, isNarrow });
    }
    let right = parent.left;
    return groups
      .map(({ members, width }) => {
        right += width;
        return { node: members.length > 1 ? this.bundle(members, parent.node) : members[0], left: right - width, width, parent };
      })
      .filter((block) => block.width >= 2);
  }

  bundle(members, parent) {
    const size = members.reduce((sum, member) => sum + this.size(member), 0);
    const name = `${members[0].name} … ${members.at(-1).name}`;
    return { kind: "bundle", name, detail: `${members.length} small parts`, parent, children: members, size };
  }

  buttonFor(block, depth, chartWidth) {
    const { node } = block;
    const figure = node.kind === "bundle" ? node.detail : cellOf(node, this.column).text;
    const tint = node.kind === "module" ? (SERIES_OF_TYPE.get(typeOf(node)) ?? GREY) : GREY;
    const place = `left:${(100 * block.left) / chartWidth}%;width:${(100 * block.width) / chartWidth}%;top:${depth * LEVEL_HEIGHT}px`;
    block.depth = depth;
    block.button = button(
      { class: `${node.kind} series-${tint}`, style: place, tabindex: -1, "aria-label": `${fullName(node)}, ${figure}` },
      () => this.zoom(node === this.top ? node.parent : node),
      block.width > (node.kind === "bundle" ? 80 : 26) && element("span", {}, node.name.replace(/^aten::/, "")),
      block.width > 7 * (node.name.length + figure.length) + 16 && element("small", {}, figure),
    );
    for (const type of ["pointerenter", "focus"]) block.button.addEventListener(type, () => this.describe(node));
    return block.button;
  }

  describe(node) {
    const figures = node.kind === "bundle" ? ["Zoom in to see them."] : COLUMNS.flatMap((column, index) => {
      const { size, text, share } = cellOf(node, index);
      const words = text.includes(column.label) ? text : `${column.label} ${text}`;
      return size ? `${words}${index === this.column ? ` (${share})` : ""}` : [];
    });
    const name = element("b", { class: "name" }, fullName(node));
    this.readout.replaceChildren(name, ` ${node.detail}`, element("br"), figures.join(" · "));
  }

  focus(block) {
    if (!block) return;
    this.chart.querySelector('[tabindex="0"]').tabIndex = -1;
    block.button.tabIndex = 0;
    block.button.focus({ preventScroll: true });
  }

  onKey(event) {
    const block = this.levels.flat().find((each) => each.button === event.target);
    const level = this.levels[block.depth];
    const action = {
      ArrowLeft: () => this.focus(level[level.indexOf(block) - 1]),
      ArrowRight: () => this.focus(level[level.indexOf(block) + 1]),
      ArrowUp: () => this.focus(block.parent),
      ArrowDown: () => this.focus(this.levels[block.depth + 1]?.find((each) => each.parent === block)),
    }[event.key];
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }
}
