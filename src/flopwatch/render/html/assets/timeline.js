// The timeline: a canvas for the axis, the steps, the device and each stream. Drawing costs by the pixel, not by the event.

const TICK_ROOM = 30;
const NARROWEST_KERNEL = 4;
const NARROWEST_NAME = 36;
const TIME_UNITS = [["ns", 1], ["us", 1e3], ["ms", 1e6], ["s", 1e9]];

function unitFor(time) {
  return TIME_UNITS.find(([, size]) => time < 999.5 * size) ?? TIME_UNITS.at(-1);
}

// A length, as units.py writes it. Going by way of seconds makes it round alike.
function lengthText(length) {
  const [unit, size] = unitFor(length);
  const value = length / 1e9 / (size / 1e9);
  return `${value < 99.95 ? value.toPrecision(3) : Math.round(value).toLocaleString("en")} ${unit}`;
}

// A moment, with the decimals that tell it from one `step` later.
function momentText(time, step, [unit, size] = unitFor(time)) {
  const decimals = Math.max(Math.ceil(Math.log10(size / Math.max(step, 1)) - 1e-9), 0);
  return time ? `${(time / size).toFixed(decimals)} ${unit}` : "0";
}

function shareText(share) {
  if (share > 1 - 1e-9) return "100%";
  return share < 0.0005 ? "<0.1%" : share >= 0.9995 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}

class Timeline {
  constructor(section, data, streams) {
    this.data = data;
    this.chart = section.querySelector(".timeline");
    this.list = section.querySelector(".streams");
    this.readout = section.querySelector(".readout");
    this.status = section.querySelector(".in-view");
    this.keys = [...section.querySelectorAll(".legend li")];
    this.axis = section.querySelector(".axis canvas");
    this.steps = section.querySelector(".steps canvas");
    this.hint = this.readout.textContent;
    this.choices = [...section.querySelectorAll("select")];
    this.view = new Viewport(data.span, this.chart, this.axis, () => this.onMove());
    onEscape(section, () => this.view.length < data.span, () => this.view.reset());

    this.device = new Lane(data.whole, streams);
    const lanes = streams.map((stream) => new Lane(stream.name, [stream]));
    lanes.sort((one, other) => other.busy.sums.at(-1) - one.busy.sums.at(-1));
    this.canvases = new Map();
    this.list.before(this.rowFor(this.device, "device"));
    this.list.append(...lanes.map((lane) => this.rowFor(lane, "stream")));

    for (const each of section.querySelectorAll("[data-zoom]")) each.addEventListener("click", () => this.view.zoom(Number(each.dataset.zoom)));
    section.querySelector("[data-reset]").addEventListener("click", () => this.view.reset());
    this.offer(section.querySelector("[name=step]"), data.steps, (step) => step.name, (step) => this.showStep(step));
    const label = (gap) => `${lengthText(gap.end - gap.start)}: ${gap.cause}`;
    this.offer(section.querySelector("[name=gap]"), data.gaps, label, (gap) => this.showGap(gap));
    this.list.addEventListener("scroll", () => this.drawSoon());
    onWidthChange(this.chart, () => this.drawSoon());
    onThemeChange(() => this.drawSoon());
    this.draw();
  }

  rowFor(lane, kind) {
    const canvas = element("canvas");
    this.canvases.set(lane, canvas);
    for (const type of ["pointermove", "pointerdown"]) canvas.addEventListener(type, (event) => this.point(lane, event.clientX));
    canvas.addEventListener("dblclick", (event) => this.view.show(this.find(lane, this.view.timeAt(event.clientX)), 1.5));
    const busy = `${shareText(lane.busy.sums.at(-1) / this.data.span)} busy`;
    const label = element("div", { title: `${lane.name}: ${busy}` }, element("span", {}, lane.name), element("small", { class: "wide" }, busy));
    return element("div", { class: `lane ${kind}` }, label, canvas);
  }

  offer(select, items, label, show) {
    for (const item of items) select.append(element("option", {}, label(item)));
    select?.addEventListener("change", () => {
      const index = select.selectedIndex;
      if (!index) return this.view.reset();
      show(items[index - 1]);
      select.selectedIndex = index;
    });
  }

  onMove() {
    for (const select of this.choices) select.selectedIndex = 0;
    this.readout.replaceChildren(this.hint);
    this.drawSoon();
  }

  showStep(step) {
    this.view.show({ start: step.start - step.wait, end: step.end });
    this.say(step.name, "", this.when(step), step.wait && `after ${lengthText(step.wait)} in which the device waited for it`);
  }

  showGap(gap) {
    this.view.show(gap, 1.5);
    this.describe(this.device, this.find(this.device, (gap.start + gap.end) / 2));
  }

  // The kernel at a time or, if there is none, the gap.
  find(lane, time) {
    const [first, ...others] = lane.at(time);
    return first ? { ...first, others } : lane.busy.gapAround(time, this.data.span);
  }

  point(lane, clientX) {
    const pixel = { start: this.view.timeAt(clientX), end: this.view.timeAt(clientX + 1) };
    if (pixel.start < this.view.start || pixel.start >= this.view.end) return;
    const found = this.find(lane, pixel.start);
    const isCrowded = (found.until ?? found.end) < Math.min(pixel.end, this.data.span);
    this.describe(lane, found, isCrowded && `this pixel holds more: ${this.splitText(lane, pixel)}`);
  }

  describe(lane, found, remark) {
    if (found.kernel) {
      const { kernel, stream, others } = found;
      const beside = others.length && `beside ${others[0].kernel.name}${others.length > 1 ? ` and ${others.length - 1} more` : ""}`;
      return this.say(kernel.name, `${kernel.kind}, on ${stream.name}`, this.when(found), beside, remark);
    }
    const middle = (found.start + found.end) / 2;
    const gap = lane === this.device && this.data.gaps.find(({ start, end }) => start <= middle && middle < end);
    const cause = gap && [`(${gap.cause})`, gap.during && `while the host was in ${gap.during}`].filter(Boolean).join(" ");
    this.say("Idle", cause || (lane === this.device ? "" : `on ${lane.name}`), this.when(found), remark);
  }

  say(name, kind, ...facts) {
    this.readout.replaceChildren(element("b", { class: "name" }, name), ` ${kind}`, element("br"), facts.filter(Boolean).join(" · "));
  }

  when({ start, end }) {
    return `${lengthText(end - start)}, from ${momentText(start, (end - start) / 10)}`;
  }

  splitText(lane, stretch) {
    const name = (layer) => (lane === this.device ? this.data.parts[layer] : this.keys[layer].textContent);
    return lane.split(stretch).flatMap((share, layer) => (share > 1e-9 ? `${shareText(share)} ${name(layer)}` : [])).join(", ");
  }

  // Many moves can come between two frames.
  drawSoon() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  draw() {
    const style = getComputedStyle(this.axis);
    this.width = this.axis.clientWidth;
    this.font = style.font;
    this.colours = {
      layers: this.keys.map((key) => getComputedStyle(key, "::before").backgroundColor),
      text: style.color,
      card: style.backgroundColor,
    };
    const frame = this.list.getBoundingClientRect();
    const shown = [...this.canvases].filter(([lane, canvas]) => {
      const { top, bottom } = canvas.getBoundingClientRect();
      return lane === this.device || (bottom > frame.top - frame.height / 4 && top < frame.bottom + frame.height / 4);
    });
    this.drawAxis(this.pen(this.axis));
    if (this.steps) this.drawSteps(this.pen(this.steps));
    for (const [lane, canvas] of shown) {
      const pen = this.pen(canvas);
      this.drawShares(pen, lane);
      if (lane !== this.device) this.drawNames(pen, lane.streams[0]);
    }
    this.status.textContent = `${lengthText(this.view.length)} in view: ${this.splitText(this.device, this.view)}.`;
    this.chart.removeAttribute("aria-busy");
  }

  // An empty canvas with the screen's own pixels, on which lengths are the page's.
  pen(canvas) {
    const [width, height] = [this.width, canvas.clientHeight].map((length) => Math.round(length * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const pen = canvas.getContext("2d");
    pen.reset();
    pen.scale(width / this.width, height / canvas.clientHeight);
    return Object.assign(pen, { font: this.font, textBaseline: "middle", fillStyle: this.colours.text });
  }

  x(time) {
    return ((time - this.view.start) / this.view.length) * this.width;
  }

  drawAxis(pen) {
    const { start, end, length } = this.view;
    const longest = pen.measureText(momentText(end, length / 10)).width;
    const least = (length * (longest + TICK_ROOM)) / this.width;
    const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
    for (let tick = Math.ceil(start / step); tick * step <= end; tick++) {
      const [x, label] = [Math.round(this.x(tick * step)), momentText(tick * step, step, unitFor(end))];
      pen.fillRect(x, 4, 1, pen.canvas.clientHeight);
      if (x + 4 + pen.measureText(label).width <= this.width) pen.fillText(label, x + 4, 10);
    }
  }

  drawSteps(pen) {
    const height = pen.canvas.clientHeight;
    for (const { name, start, end } of this.data.steps) {
      const [left, right] = [Math.max(this.x(start), -2), Math.min(this.x(end), this.width + 2)];
      if (right <= left) continue;
      pen.fillRect(left, height - 2, right - left, 2);
      if (right - left < NARROWEST_KERNEL) continue;
      for (const x of [left, right - 1]) pen.fillRect(x, height - 7, 1, 7);
      const label = [name, name.split(" ").at(-1)].find((each) => pen.measureText(each).width + 6 < right - left);
      if (label) pen.fillText(label, Math.max(left, 0) + 4, height / 2 - 1);
    }
  }

  // Each column of pixels is filled from below, as far as its time was busy.
  drawShares(pen, lane) {
    const { width, height } = pen.canvas;
    const tops = lane.shares(this.view, width);
    pen.save();
    pen.resetTransform();
    // Layers that share a pixel add up, with no seam between them.
    pen.globalCompositeOperation = "lighter";
    for (const layer of LAYERS) {
      const [top, bottom] = [tops[layer], tops[layer - 1] ?? new Float64Array(width)];
      pen.fillStyle = this.colours.layers[layer];
      for (let left = 0, right = 1; left < width; left = right++) {
        while (Math.abs(top[right] - top[left]) + Math.abs(bottom[right] - bottom[left]) < 1e-4) right++;
        if (top[left] > bottom[left]) pen.fillRect(left, (1 - top[left]) * height, right - left, (top[left] - bottom[left]) * height);
      }
    }
    pen.restore();
  }

  // Kernels that are wide enough get their names, and a notch that tells them from the next.
  drawNames(pen, stream) {
    const height = pen.canvas.clientHeight;
    pen.fillStyle = this.colours.card;
    for (let x = 0; x < this.width; x += NARROWEST_KERNEL) {
      const found = stream.at(this.view.start + (x / this.width) * this.view.length);
      if (!found || this.x(found.until) - this.x(found.start) < 2 * NARROWEST_KERNEL) continue;
      const [left, right] = [Math.max(this.x(found.start), x - NARROWEST_KERNEL, 0), Math.min(this.x(found.until), this.width)];
      if (right < this.width && stream.at(found.until)) pen.fillRect(right - 1, 0, 1, height);
      if (right - left >= NARROWEST_NAME) {
        pen.save();
        pen.beginPath();
        pen.rect(left, 0, right - left - 3, height);
        pen.clip();
        pen.fillText(found.kernel.name, left + 3, height / 2);
        pen.restore();
      }
      x = Math.max(x, right - NARROWEST_KERNEL + 0.01);
    }
  }
}

async function startTimeline(section, data) {
  let streams;
  try {
    streams = await Promise.all(data.streams.map((stream) => Stream.unpack(stream, data.kernels)));
  } catch {
    const message = "The timeline's events cannot be read. Make the page again from the trace, and open it in a browser from 2024 or later.";
    return section.replaceChildren(element("p", { class: "alert" }, message));
  }
  new Timeline(section, data, streams);
}

startTimeline(document.getElementById("timeline"), DATA.timeline);
