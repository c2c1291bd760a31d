// What ran when. After one pass over the events, every question about a time is a binary search.

const LAYERS = [0, 1, 2];

// How many of the ascending values are at most `limit`. The first `low` are known to be.
function countUpTo(values, limit, low = 0) {
  let high = values.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (values[middle] <= limit) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The time that some intervals cover, as stretches that do not touch.
class Cover {
  // `add` takes at most `most` intervals, in the order of their starts, and `close` follows the last.
  constructor(most) {
    this.starts = new Float64Array(most);
    this.ends = new Float64Array(most);
    this.count = 0;
    this.knownSums = null;
  }

  add(start, end) {
    const { count, ends } = this;
    if (count && start <= ends[count - 1]) ends[count - 1] = Math.max(ends[count - 1], end);
    else if (end > start) {
      this.starts[count] = start;
      ends[this.count++] = end;
    }
  }

  close() {
    this.starts = this.starts.subarray(0, this.count);
    this.ends = this.ends.subarray(0, this.count);
    return this;
  }

  static union(covers) {
    const filled = covers.filter((cover) => cover.count);
    if (filled.length < 2) return filled[0] ?? covers[0];
    const half = filled.length >> 1;
    const [one, other] = [Cover.union(filled.slice(0, half)), Cover.union(filled.slice(half))];
    const both = new Cover(one.count + other.count);
    for (let i = 0, j = 0; i < one.count || j < other.count; ) {
      if (j === other.count || (i < one.count && one.starts[i] <= other.starts[j])) both.add(one.starts[i], one.ends[i++]);
      else both.add(other.starts[j], other.ends[j++]);
    }
    return both.close();
  }

  // The time in the first 0, 1, 2... stretches. Most covers are only parts of a union, and never need these.
  get sums() {
    if (this.knownSums) return this.knownSums;
    const { count, starts, ends } = this;
    const sums = new Float64Array(count + 1);
    for (let index = 0; index < count; index++) sums[index + 1] = sums[index] + ends[index] - starts[index];
    return (this.knownSums = sums);
  }

  // The covered share of each of `columns` equal parts of a stretch.
  shares({ start, end }, columns) {
    const { starts, ends, sums } = this;
    const shares = new Float64Array(columns);
    const step = (end - start) / columns;
    for (let column = 0, begun = 0, before = 0; column <= columns; column++) {
      const time = start + column * step;
      if (starts[begun] <= time) begun = countUpTo(starts, time, begun);
      const covered = begun && sums[begun] - Math.max(ends[begun - 1] - time, 0);
      if (column) shares[column - 1] = (covered - before) / step;
      before = covered;
    }
    return shares;
  }

  // The stretch around a time that is not covered.
  gapAround(time, span) {
    const begun = countUpTo(this.starts, time);
    return { start: this.ends[begun - 1] ?? 0, end: this.starts[begun] ?? span };
  }
}

class Stream {
  // `content` holds the three columns of `Stream.packed`, in report/device_time.py.
  constructor(name, content, count, kernels) {
    if (content.byteLength !== 24 * count) throw new RangeError("the columns do not have the stated length");
    const view = new DataView(content);
    const read = (index) => view.getUint32(8 * index, true) + view.getInt32(8 * index + 4, true) * 2 ** 32;
    const [starts, ends] = [new Float64Array(count), new Float64Array(count)];
    // Kernels of one stream can overlap, so each event notes which one up to it ends last.
    const [numbers, lastToEnd, layers] = [new Uint32Array(count), new Uint32Array(count), new Uint8Array(count)];
    const sizes = [0, 0, 0];
    for (let index = 0, time = 0, last = 0; index < count; index++) {
      starts[index] = time += read(index);
      ends[index] = time + read(count + index);
      numbers[index] = read(2 * count + index);
      lastToEnd[index] = last = ends[index] >= ends[last] ? index : last;
      layers[index] = kernels[numbers[index]].layer;
      sizes[layers[index]]++;
    }
    Object.assign(this, { name, starts, ends, numbers, lastToEnd, kernels });
    const covers = sizes.map((size) => new Cover(size));
    for (let index = 0; index < count; index++) covers[layers[index]].add(starts[index], ends[index]);
    this.covers = covers.map((cover) => cover.close());
  }

  static async unpack({ name, events, packed }, kernels) {
    const text = atob(packed);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    const content = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
    return new Stream(name, await new Response(content).arrayBuffer(), events, kernels);
  }

  // The kernel that runs at a time, or null. `until` is when it ends or the next one starts.
  at(time) {
    const latest = countUpTo(this.starts, time) - 1;
    const index = this.ends[latest] > time ? latest : this.lastToEnd[latest];
    if (!(this.ends[index] > time)) return null;
    const [start, end] = [this.starts[index], this.ends[index]];
    const until = Math.min(end, this.starts[latest + 1] ?? end);
    return { kernel: this.kernels[this.numbers[index]], stream: this, start, end, until };
  }
}

// One stream, or all of them together.
class Lane {
  constructor(name, streams) {
    this.name = name;
    this.streams = streams;
    // Each holds its own layer and those below, so the last is all that ran.
    this.covers = [];
    for (const layer of LAYERS) {
      const own = Cover.union(streams.map((stream) => stream.covers[layer]));
      this.covers.push(Cover.union([own, ...this.covers.slice(-1)]));
    }
    this.busy = this.covers.at(-1);
  }

  // For each layer, the share of each column that it has together with those below.
  shares(stretch, columns) {
    const known = new Map([...new Set(this.covers)].map((cover) => [cover, cover.shares(stretch, columns)]));
    return this.covers.map((cover) => known.get(cover));
  }

  // The shares of each layer alone, and of idle time.
  split(stretch) {
    const tops = [...this.shares(stretch, 1).map(([share]) => share), 1];
    return tops.map((top, layer) => top - (tops[layer - 1] ?? 0));
  }

  // The kernels that run at a time, the lowest layer first.
  at(time) {
    const running = this.streams.map((stream) => stream.at(time)).filter(Boolean);
    return running.sort((one, other) => one.kernel.layer - other.kernel.layer);
  }
}
