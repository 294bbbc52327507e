// Reads weights: from what the page holds, or from Python. A block of bins is read a few rows at a time, so that a
// picture of any size appears at once and then sharpens.
const LIMITS = data.limits ?? { side: 128, read: 1 << 19, held: 1 << 22 };
const ARRAYS = { int16: Int16Array, uint16: Uint16Array, int32: Int32Array, uint8: Uint8Array, float32: Float32Array };
const HALVES = Float32Array.from({ length: 1 << 16 }, (_, bits) => {
  const exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024, sign = bits >> 15 ? -1 : 1;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? 2 ** (exponent - 15) * (1 + fraction) : 2 ** -14 * fraction);
});

function unpacked(array) {
  if (!array.values) {
    const text = atob(array.bytes), bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    array.values = array.type === "float16"
      ? Float32Array.from(new Uint16Array(bytes.buffer), (bits) => HALVES[bits] * array.scale)
      : new ARRAYS[array.type](bytes.buffer);
  }
  return array.values;
}

const isExact = (own) => Boolean(data.live) || ["cells", "factors"].includes(own.detail?.kind);
const hasWeights = (own) => Boolean(data.live || own.detail);

// For each way that a head is held, makes a function that shows `visit` the weights of some keys in a row.
const ROW_READERS = {
  cells: (_, { values }, keys) => (row, from, to, visit) => {
    for (let key = from; key < to; key++) visit(key, values[row * keys + key]);
  },
  largest: ({ width }, { values, places }) => (row, from, to, visit) => {
    for (let at = row * width; at < (row + 1) * width; at++) if (places[at] >= from && places[at] < to) visit(places[at], values[at]);
  },
  factors({ scale, softcap }, { q, k, centre, widths, heights, offsets, start, end, valid }) {
    const size = centre.length, query = new Float64Array(size);
    return (row, from, to, visit) => {
      let shared = 0;
      for (let d = 0; d < size; d++) {
        query[d] = q[row * size + d] * heights[row] * scale;
        shared += (query[d] / widths[d]) * centre[d];
      }
      for (let key = Math.max(from, start?.[row] ?? 0), last = Math.min(to, end?.[row] ?? to); key < last; key++) {
        if (valid && !valid[key]) continue;
        let logit = shared;
        for (let d = 0, at = key * size; d < size; d++) logit += query[d] * k[at + d];
        visit(key, Math.exp((softcap ? softcap * Math.tanh(logit / softcap) : logit) - offsets[row]));
      }
    };
  },
};

function sumsFromPage({ sheet: { detail }, shape }, tile) {
  const arrays = Object.fromEntries(Object.entries(detail.arrays).map(([name, array]) => [name, unpacked(array)]));
  const readRow = ROW_READERS[detail.kind](detail, arrays, shape[1]), sums = new Float32Array(tile.rows * tile.keys);
  const end = Math.min(shape[1], tile.key + tile.keys * tile.key_step);
  for (let bin = 0; bin < tile.rows; bin++) {
    const top = tile.row + bin * tile.row_step, at = bin * tile.keys;
    const visit = (key, weight) => (sums[at + Math.floor((key - tile.key) / tile.key_step)] += weight);
    for (let row = top + tile.first; row < Math.min(shape[0], top + tile.last); row++) readRow(row, tile.key, end, visit);
  }
  return sums;
}

const PATIENCE = 4000;
const SILENCE = {
  server: "Waiting for the server, which is still computing.",
  widget: "Waiting for the kernel. If no cell is running, it has stopped or restarted: run this cell again.",
};
const awaited = new Map();
let requests = 0;
addEventListener("message", ({ source, data: reply }) => {
  if (source !== parent || !awaited.has(reply?.id)) return;
  awaited.get(reply.id)(reply);
  awaited.delete(reply.id);
});

// A kernel that is busy cannot be told from one that has gone, so a long wait is only reported.
async function ask(request) {
  const timer = setTimeout(() => warn(SILENCE[data.live]), PATIENCE);
  try {
    return await (data.live === "server" ? askServer : askKernel)(request);
  } finally {
    clearTimeout(timer);
  }
}

async function askServer(request) {
  const response = await fetch(`ask?${encodeURIComponent(JSON.stringify(request))}`).catch(() => {
    throw new Error("the server has stopped. Start it again, and open the address that it prints");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.arrayBuffer();
}

async function askKernel(request) {
  const reply = await new Promise((resolve) => {
    awaited.set(++requests, resolve);
    parent.postMessage({ id: requests, request }, "*");
  });
  if (reply.error) throw new Error(reply.error);
  return reply.content;
}

function warn(message) {
  byId("fault").hidden = !(byId("fault").textContent = message);
}

// `rows` x `keys` bins of the present head. A bin's value is the mean, over its rows, of their weight on its keys.
class Block {
  constructor(bins) {
    Object.assign(this, { bins, item: state.item, sheet: sheet(), done: 0 });
    this.shape = axesOf(this.sheet).map((axis) => axis.length);
    this.sums = new Float32Array(bins.rows * bins.keys);
    this.depth = Math.min(bins.row_step, this.shape[0] - bins.row);
  }

  get progress() {
    return this.done / this.depth;
  }

  rowFactor(bin) {
    return 1 / Math.max(1, Math.min(this.done, this.shape[0] - this.bins.row - bin * this.bins.row_step));
  }

  async advance() {
    const { rows, keys, key_step } = this.bins;
    const span = this.sheet.detail?.width ?? Math.min(keys * key_step, this.shape[1]);
    const most = this.done || rows === 1 ? Math.floor(Math.min(LIMITS.read / (rows * span), LIMITS.held / (rows * keys))) : 1;
    const tile = { ...this.bins, first: this.done, last: Math.min(this.depth, this.done + Math.max(1, most)) };
    const { layer, head } = this.sheet;
    const sums = data.live ? new Float32Array(await ask({ item: this.item, layer, head, ...tile })) : sumsFromPage(this, tile);
    sums.forEach((sum, cell) => (this.sums[cell] += sum));
    this.done = tile.last;
  }
}

// Each offers its next piece of work, or nothing. The first that has any is served.
const workers = [];
let isWorking = false;

function breathe() {
  const { port1, port2 } = new MessageChannel(); // unlike a timer, it is not slowed in a frame
  return new Promise((resolve) => ((port1.onmessage = resolve), port2.postMessage(0)));
}

async function work() {
  if (isWorking) return;
  isWorking = document.body.ariaBusy = true;
  try {
    for (let rested = 0; ; ) {
      if (performance.now() - rested > 15) await breathe(), (rested = performance.now());
      const next = workers.reduce((found, offer) => found || offer(), null);
      if (!next) break;
      await next();
      warn("");
    }
  } catch (error) {
    warn(`No weights could be read: ${error.message.replace(/\.$/, "")}.`);
  }
  isWorking = document.body.ariaBusy = false;
}
