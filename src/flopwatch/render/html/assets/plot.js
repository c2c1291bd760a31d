// Draws a Plot of plots.py into each element that has data-plot, from DATA.plots.

function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function scaleOf(axis, start, end) {
  const stretch = axis.log ? Math.log : (value) => value;
  const [low, high] = [stretch(axis.low), stretch(axis.high)];
  return (value) => start + ((stretch(value) - low) / (high - low)) * (end - start);
}

class Plot {
  constructor(host, plot) {
    this.plot = plot;
    this.chosen = -1;
    this.svg = shape("svg", { role: "img", tabindex: 0, "aria-label": `${plot.y.title} against ${plot.x.title}` });
    this.readout = element("p", { class: "readout", "aria-live": "polite" }, plot.hint);
    this.keys = plot.legend.map(([label, series]) => element("li", { class: `key series-${series}` }, label));
    this.legend = element("ul", { class: "legend" });
    host.append(this.legend, this.svg, this.readout);

    for (const type of ["pointermove", "pointerdown"]) this.svg.addEventListener(type, (event) => this.point(event));
    // The hint says what the plot leaves out, so it comes back. A finger leaves whenever it is lifted.
    this.svg.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && this.chooseNone());
    this.svg.addEventListener("keydown", (event) => this.step(event));
    onWidthChange(host, () => this.draw());
    this.draw();
  }

  draw() {
    const { plot, svg } = this;
    const width = svg.clientWidth;
    const left = 12 + 6.4 * Math.max(...plot.y.ticks.map(([, label]) => label.length));
    const box = { left, right: width - 14, top: 24, bottom: plot.height - (plot.x.ticks.length ? 38 : 22) };
    this.x = scaleOf(plot.x, box.left, box.right);
    this.y = scaleOf(plot.y, box.bottom, box.top);
    this.dots = plot.dots.map((dot) =>
      shape("circle", { class: `dot series-${dot.series}`, cx: this.x(dot.x), cy: this.y(dot.y), r: dot.radius }),
    );
    svg.setAttribute("height", plot.height);
    // The first dots matter most, so they are drawn last, on top.
    const lines = plot.lines.flatMap((line) => this.line(line, box));
    svg.replaceChildren(...this.axes(box), ...this.bands(), ...lines, ...[...this.dots].reverse());
    this.legend.replaceChildren(...this.keys);
    for (const line of plot.lines) if (line.label) this.label(line, box);
    this.dots[this.chosen]?.classList.add("chosen");
  }

  axes({ left, right, top, bottom }) {
    const { x, y, height } = this.plot;
    const parts = [
      shape("text", { x: 0, y: 11 }, y.title),
      shape("text", { x: (left + right) / 2, y: height - 4, "text-anchor": "middle" }, x.title),
    ];
    for (const [value, label] of y.ticks) {
      const at = this.y(value);
      parts.push(shape("line", { class: "grid", x1: left, x2: right, y1: at, y2: at }));
      parts.push(shape("text", { x: left - 6, y: at + 4, "text-anchor": "end" }, label));
    }
    let labelledUpTo = -Infinity;
    for (const [value, label] of x.ticks) {
      const [at, half] = [this.x(value), 3.2 * label.length];
      const centre = Math.min(at, right + 14 - half);
      parts.push(shape("line", { class: "grid", x1: at, x2: at, y1: top, y2: bottom }));
      if (centre - half < labelledUpTo + 6) continue;
      parts.push(shape("text", { x: centre, y: bottom + 16, "text-anchor": "middle" }, label));
      labelledUpTo = centre + half;
    }
    return parts;
  }

  bands() {
    const edge = (levels) => levels.map((level, position) => [this.x(position), this.y(level)]);
    let floor = null;
    return this.plot.bands.map(({ heights, series }) => {
      const below = floor ?? heights.map(() => 0);
      floor = heights.map((height, position) => below[position] + height);
      return shape("polygon", { class: `band series-${series}`, points: [...edge(floor), ...edge(below).reverse()].join(" ") });
    });
  }

  line(line, { bottom }) {
    const points = line.points.map(([x, y]) => [this.x(x), this.y(y)]);
    const [first, last] = [points[0], points.at(-1)];
    const series = line.series === null ? "limit" : `series-${line.series}`;
    return [
      line.filled && shape("polygon", { class: `area ${series}`, points: [[first[0], bottom], ...points, [last[0], bottom]].join(" ") }),
      shape("polyline", { class: `line ${series}${line.dashed ? " dashed" : ""}`, points: points.join(" ") }),
    ].filter(Boolean);
  }

  // A level line's label takes the nearest place by it that is free of dots and text, or else goes into the legend.
  label(line, { left, right, bottom }) {
    const taken = [...this.svg.querySelectorAll(".dot, text")].map((each) => each.getBBox());
    const text = this.svg.appendChild(shape("text", { class: "label" }, line.label));
    const { y: rise, width, height } = text.getBBox();
    const [start, level] = [this.x(line.points[0][0]), this.y(line.points[0][1])];
    const places = [];
    for (let x = Math.max(left + 4, start - width - 16); x <= right - width; x += 4) places.push(x);
    // A curve starts low, so a limit's label is clear of it on the left.
    if (line.series !== null) places.reverse();
    const isFree = (x, top) =>
      top + height <= bottom &&
      taken.every((box) => box.x > x + width + 2 || box.x + box.width < x - 2 || box.y > top + height || box.y + box.height < top);
    for (const y of [level - 6, level + 14, level - 17, level + 25]) {
      const x = places.find((each) => y + rise >= 0 && isFree(each, y + rise));
      if (x !== undefined) return filled(text, { x, y }, []);
    }
    text.remove();
    this.legend.append(element("li", { class: "faint" }, `Dashed line, ${line.label}`));
  }

  point(event) {
    const frame = this.svg.getBoundingClientRect();
    const [x, y] = [event.clientX - frame.left, event.clientY - frame.top];
    const distances = this.plot.dots.map((dot) => Math.hypot(this.x(dot.x) - x, this.y(dot.y) - y));
    const nearest = Math.min(...distances);
    if (nearest < 40) this.choose(distances.indexOf(nearest));
  }

  step(event) {
    const direction = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!direction || !this.dots.length) return;
    event.preventDefault();
    this.choose(Math.min(Math.max(this.chosen + direction, 0), this.dots.length - 1));
  }

  chooseNone() {
    this.dots[this.chosen]?.classList.remove("chosen");
    this.chosen = -1;
    this.readout.replaceChildren(this.plot.hint);
  }

  choose(index) {
    if (index === this.chosen) return;
    this.dots[this.chosen]?.classList.remove("chosen");
    this.chosen = index;
    this.dots[index].classList.add("chosen");
    const { name, text } = this.plot.dots[index];
    this.readout.replaceChildren(element("b", { class: "name" }, name), element("br"), text);
  }
}

for (const host of document.querySelectorAll("[data-plot]")) new Plot(host, DATA.plots[host.dataset.plot]);
