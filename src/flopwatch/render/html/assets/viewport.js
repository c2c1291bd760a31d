// The stretch of a span that is in view, and the ways to move it: wheel, drag, pinch and keys.

const SHORTEST_VIEW = 100;
const WHEEL_DOUBLING = 150;
const PAN_STEP = 0.25;

class Viewport {
  // `host` takes the events, and the view is as wide as `ruler`.
  constructor(span, host, ruler, onChange) {
    Object.assign(this, { span, ruler, onChange, start: 0, end: span });
    this.pointers = new Map();
    host.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    host.addEventListener("keydown", (event) => this.onKey(event));
    host.addEventListener("pointerdown", (event) => this.onPress(event));
    host.addEventListener("pointermove", (event) => this.onDrag(event));
    host.addEventListener("lostpointercapture", (event) => this.pointers.delete(event.pointerId));
  }

  get length() {
    return this.end - this.start;
  }

  // From 0 at the left edge to 1 at the right.
  placeOf(clientX) {
    const { left, width } = this.ruler.getBoundingClientRect();
    return (clientX - left) / width;
  }

  timeAt(clientX) {
    return this.start + this.placeOf(clientX) * this.length;
  }

  // Puts `time` at `place`, as far as the span allows.
  move(time, place, length) {
    length = Math.min(Math.max(length, SHORTEST_VIEW), this.span);
    this.start = Math.min(Math.max(time - place * length, 0), this.span - length);
    this.end = this.start + length;
    this.onChange();
  }

  show({ start, end }, room = 1) {
    this.move((start + end) / 2, 0.5, (end - start) * room);
  }

  zoom(factor, place = 0.5) {
    this.move(this.start + place * this.length, place, this.length / factor);
  }

  pan(widths) {
    this.move(this.start, -widths, this.length);
  }

  reset() {
    this.move(0, 0, this.span);
  }

  // A plain wheel is left to scroll the page. A trackpad's pinch arrives as a wheel with Ctrl.
  onWheel(event) {
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    if (event.ctrlKey || event.metaKey) this.zoom(2 ** ((-event.deltaY * pixels) / WHEEL_DOUBLING), this.placeOf(event.clientX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan((event.deltaX * pixels) / this.ruler.clientWidth);
    else return;
    event.preventDefault();
  }

  onKey(event) {
    const action = {
      "+": () => this.zoom(2),
      "=": () => this.zoom(2),
      "-": () => this.zoom(0.5),
      ArrowLeft: () => this.pan(-PAN_STEP),
      ArrowRight: () => this.pan(PAN_STEP),
    }[event.key];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  onPress(event) {
    if (event.button || !event.target.matches("canvas")) return;
    event.target.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, event.clientX);
  }

  // What lies under one finger, or under each of two, stays there.
  onDrag(event) {
    const from = this.pointers.get(event.pointerId);
    if (from === undefined || from === event.clientX) return;
    this.pointers.set(event.pointerId, event.clientX);
    const [, other] = [...this.pointers].find(([id]) => id !== event.pointerId) ?? [];
    const apart = (x) => Math.max(Math.abs(x - other), 10);
    const length = other === undefined ? this.length : (this.length * apart(from)) / apart(event.clientX);
    this.move(this.timeAt(from), this.placeOf(event.clientX), length);
  }
}
