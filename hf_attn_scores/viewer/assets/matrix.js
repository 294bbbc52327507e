// The matrix: a map to pan and zoom, from pooled bins down to single cells with their tokens.
const CLOSEST = 6, PIXELS_A_BIN = 2, PIXELS_A_LABEL = 11, MOST_TILES = 256;
const UNCLIPPED = 0.99, MOST_SAMPLED = 4096; // the share of the cells in sight that a fitted scale covers, and those it reads

// What is in sight in a box of this size. Each pair is for the rows and then the keys.
function geometry(width, height) {
  const axes = axesOf(sheet()), lengths = axes.map((axis) => axis.length), longest = Math.max(...lengths);
  const span = clamp(state.view?.[2] ?? longest, Math.min(CLOSEST, longest), longest);
  const spans = lengths.map((length) => Math.min(length, span));
  const starts = spans.map((own, a) => clamp((state.view?.[a] ?? 0) - own / 2, 0, lengths[a] - own));
  const margins = [66, 72], sizes = [height - margins[0] - 1, width - margins[1] - 1];
  const scales = sizes.map((size, a) => size / spans[a]); // pixels a token
  const steps = scales.map((scale) => 2 ** Math.max(0, Math.ceil(Math.log2(PIXELS_A_BIN / scale))));
  const pixel = (a, token) => margins[a] + (token - starts[a]) * scales[a];
  const token = (a, at) => starts[a] + (at - margins[a]) / scales[a];
  return { axes, lengths, span, spans, starts, margins, sizes, scales, steps, pixel, token };
}

// Each label, with its place along axis `a`: the tokens if they fit, and otherwise round positions.
function labelsAlong({ axes, starts, spans, scales, pixel }, a) {
  const areTokens = scales[a] >= PIXELS_A_LABEL, rough = 48 / scales[a], decade = 10 ** Math.floor(Math.log10(rough));
  const every = areTokens ? 1 : decade * [1, 2, 5, 10].find((each) => each * decade >= rough), labels = [];
  for (let index = Math.ceil((starts[a] - 0.5) / every) * every; index + 0.5 <= starts[a] + spans[a]; index += every) {
    const letters = [...(areTokens ? labelOf(axes[a], index + 0) : positionText(axes[a], index + 0))];
    labels.push([pixel(a, index + 0.5), letters.length > 10 ? `${letters.slice(0, 9).join("")}\u2026` : letters.join("")]);
  }
  return labels;
}

// The pooled picture that came with a head, in the form of a Block that has been read.
function pooledBlock(own) {
  if (own.pooled && !own.pooled.block) {
    const [row_step, key_step] = own.pooled.steps, [rows, keys] = axesOf(own).map(({ length }, a) => Math.ceil(length / own.pooled.steps[a] - 1e-9));
    const bins = { row: 0, rows, row_step, key: 0, keys, key_step };
    own.pooled.block = { bins, sums: unpacked(own.pooled.values ?? own.detail.arrays.values), done: 1, progress: 1, rowFactor: () => 1, isPooled: true };
  }
  return own.pooled?.block;
}

// A sample of the sizes of the values in sight, in order, without the zeros.
function sizesInSight(blocks, { starts, spans }) {
  const sizes = [];
  for (const block of blocks) {
    const { row, rows, row_step, key, keys, key_step } = block.bins;
    const [[top, bottom], [left, right]] = [[row, rows, row_step], [key, keys, key_step]].map(([first, length, step], a) =>
      [Math.floor((starts[a] - first) / step), Math.ceil((starts[a] + spans[a] - first) / step)].map((each) => clamp(each, 0, length)));
    const width = right - left, cells = (bottom - top) * width, taken = Math.min(cells, MOST_SAMPLED);
    for (let n = 0; n < taken; n++) {
      const cell = taken === cells ? n : Math.floor(((n * 0.6180339887) % 1) * cells), bin = top + Math.floor(cell / width);
      const size = Math.abs(block.sums[bin * keys + left + (cell % width)] * block.rowFactor(bin));
      if (size > 0 && size < Infinity) sizes.push(size);
    }
  }
  return Float32Array.from(sizes).sort();
}

// Up to 1, 2 or 5 times a power of ten, so that the colours hold still while the view moves a little.
function roundedUp(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 5, 10].find((each) => each * decade >= value * (1 - 1e-6));
}

const matrix = {
  tiles: new Map(), // the most recently used last
  wanted: [],
  behind: [], // the tiles of an earlier zoom, which show until the present ones have begun
  pointer: null,

  get geometry() {
    return geometry(byId("plot").clientWidth, byId("plot").clientHeight);
  },

  render() {
    const { lengths, starts, spans, steps } = this.geometry, own = sheet(), { side } = LIMITS, earlier = this.wanted;
    // Each row's largest weights leave some out, so the pooled picture serves for as long as it is as fine.
    const isFiner = !own.pooled || steps.some((step, a) => step < own.pooled.steps[a] / 4) || steps.every((step) => step === 1);
    const firsts = (a) => {
      const size = side * steps[a], first = Math.floor(starts[a] / size);
      return Array.from({ length: Math.ceil((starts[a] + spans[a]) / size - 1e-9) - first }, (_, n) => (first + n) * size);
    };
    const corners = isExact(own) || (own.detail && isFiner) ? firsts(0).flatMap((row) => firsts(1).map((key) => [row, key])) : [];
    this.wanted = corners.map((corner) => {
      const name = `${[state.item, state.sheet, steps, corner]}`;
      const [rows, keys] = corner.map((first, a) => Math.min(side, Math.ceil((lengths[a] - first) / steps[a])));
      const tile = this.tiles.get(name) ?? new Block({ row: corner[0], rows, row_step: steps[0], key: corner[1], keys, key_step: steps[1] });
      this.tiles.delete(name);
      this.tiles.set(name, tile);
      return tile;
    });
    for (const name of this.tiles.keys()) if (this.tiles.size > MOST_TILES) this.tiles.delete(name);
    if (earlier.length && earlier.every((tile) => tile.done)) this.behind = earlier;
    if (this.shownSheet !== own) [this.shownSheet, this.pointer, this.behind] = [own, null, []];
    byId("plot").classList.toggle("zoomed", Boolean(state.view));
    byId("colours").value = state.colours;
    byId("colours").lastElementChild.textContent = own.shares ? "0 to 100%" : "up to the largest";
    this.drawSoon();
  },

  drawSoon() {
    this.frame ??= requestAnimationFrame(() => ((this.frame = null), this.draw()));
    const progress = this.wanted.reduce((sum, tile) => sum + tile.progress / this.wanted.length, 0);
    byId("progress").value = progress;
    byId("progress").hidden = this.wanted.every((tile) => tile.progress === 1);
    this.describe();
  },

  scale(dark) {
    const blocks = (this.wanted.some((tile) => tile.done) ? this.wanted : [pooledBlock(sheet())]).filter((each) => each?.done);
    const isShare = sheet().shares, isSigned = [pooledBlock(sheet()), ...blocks].some((each) => each && hasNegative(each.sums));
    const sizes = sizesInSight(blocks, this.geometry), fitted = roundedUp(sizes[Math.floor(UNCLIPPED * sizes.length)]);
    const largest = isShare ? 1 : Math.max(0, ...[pooledBlock(sheet()), ...blocks].map((each) => (each ? largestOf(each.sums) * each.rowFactor(0) : 0)));
    const limit = state.colours === "view" && fitted < largest ? fitted : largest;
    return new Scale({ isShare, isSigned, limit, power: 0.4, isClipped: limit < largest, dark });
  },

  paint(pen, { margins, sizes, pixel }, scale) {
    pen.save();
    pen.beginPath();
    pen.rect(margins[1], margins[0], sizes[1], sizes[0]);
    pen.clip();
    pen.imageSmoothingEnabled = false;
    const isCovered = this.wanted.length && this.wanted.every((tile) => tile.done);
    for (const block of [...(isCovered ? [] : [pooledBlock(sheet()), ...this.behind]), ...this.wanted].filter((each) => each?.done)) {
      const { row, rows, row_step, key, keys, key_step } = block.bins, look = `${[block.done, scale.limit, scale.stops]}`;
      if (block.look !== look) {
        Object.assign(block, { look, canvas: block.canvas ?? new OffscreenCanvas(keys, rows) });
        block.canvas.getContext("2d").putImageData(scale.image(block.sums, keys, (bin) => block.rowFactor(bin)), 0, 0);
      }
      const [top, bottom] = [row, row + rows * row_step].map((each) => Math.round(pixel(0, each)));
      const [left, right] = [key, key + keys * key_step].map((each) => Math.round(pixel(1, each)));
      pen.drawImage(block.canvas, left, top, right - left, bottom - top);
    }
    pen.restore();
  },

  draw() {
    const plot = byId("plot"), pen = plot.getContext("2d"), style = getComputedStyle(plot), shape = this.geometry;
    const { margins, sizes, pixel } = shape, scale = this.scale();
    [plot.width, plot.height] = [plot.clientWidth * devicePixelRatio, plot.clientHeight * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.paint(pen, shape, scale);
    Object.assign(pen, { fillStyle: style.color, strokeStyle: style.color, font: "11px system-ui, sans-serif", textBaseline: "middle", textAlign: "right" });
    pen.strokeRect(margins[1] + 0.5, margins[0] + 0.5, sizes[1], sizes[0]);
    pen.fillText("keys \u2192", margins[1] - 10, margins[0] - 34);
    pen.fillText("queries \u2193", margins[1] - 10, margins[0] - 18);
    for (const [y, label] of labelsAlong(shape, 0)) pen.fillText(label, margins[1] - 5, y, margins[1] - 6);
    pen.save();
    pen.rotate(-Math.PI / 2);
    pen.textAlign = "left";
    for (const [x, label] of labelsAlong(shape, 1)) pen.fillText(label, 5 - margins[0], x, margins[0] - 6);
    pen.restore();
    pen.beginPath();
    pen.rect(margins[1], margins[0], sizes[1], sizes[0]);
    pen.clip();
    pen.strokeStyle = style.caretColor;
    for (const { x, y, width, height, thickness } of this.outlines(shape)) (pen.lineWidth = thickness), pen.strokeRect(x, y, width, height);
    byId("in-sight").textContent = this.inSight(shape);
    scale.showIn(byId("matrix-scale"));
  },

  // The boxes round the selection and the cursor.
  outlines({ axes, lengths, pixel }) {
    const chosen = state.direction === "from" ? [selection(), [0, lengths[1]]] : [[0, lengths[0]], selection()];
    return [axes[0] === text.panes[0].axis && chosen, this.binAt(this.pointer ?? state.cell)?.stretches].flatMap((stretches, n) => {
      const [[y, bottom], [x, right]] = (stretches || [[], []]).map((ends, a) => ends.map((end) => pixel(a, end)));
      return stretches ? { x, y, width: right - x, height: bottom - y, thickness: 1 + n } : [];
    });
  },

  inSight({ axes, starts, spans }) {
    const [rows, keys] = axes.map((axis, a) => stretchText(axis, [Math.floor(starts[a] + 1e-9), Math.ceil(starts[a] + spans[a] - 1e-9)]));
    return `Queries ${rows}, keys ${keys}`;
  },

  // The bin that is drawn at a row and a key: its stretch of each, its value, and the block that it is in.
  binAt(place) {
    const has = ({ bins }) => [["row", "rows", "row_step"], ["key", "keys", "key_step"]].every(([first, size, step], a) => place[a] >= bins[first] && place[a] < bins[first] + bins[size] * bins[step]);
    const block = place && (this.wanted.length ? this.wanted.find(has) : pooledBlock(sheet()));
    if (!block?.done) return null;
    const { row, row_step, key, keys, key_step } = block.bins, { lengths } = this.geometry;
    const bins = [Math.floor((place[0] - row) / row_step), Math.floor((place[1] - key) / key_step)];
    const stretches = [[row, row_step], [key, key_step]].map(([first, step], a) => [Math.floor(first + bins[a] * step), Math.min(lengths[a], Math.ceil(first + (bins[a] + 1) * step))]);
    return { block, stretches, value: block.sums[bins[0] * keys + bins[1]] * block.rowFactor(bins[0]) };
  },

  describe() {
    const line = byId("cell"), bin = this.binAt(this.pointer ?? state.cell), own = sheet(), axes = axesOf(own);
    const isFinal = bin?.block.progress === 1;
    line.className = bin ? "" : "quiet";
    for (const name of ["value", "rows", "keys"]) delete line.dataset[name];
    line.replaceChildren(bin ? "" : "Point at a cell for its weight. Scroll, pinch or press + and \u2212 to zoom; drag or use the arrow keys to move.");
    if (!bin) return;
    if (isFinal) Object.assign(line.dataset, { value: bin.value, rows: bin.stretches[0], keys: bin.stretches[1] });
    bin.stretches.forEach(([first, last], a) => {
      line.append(a ? " \u2192 " : "", last - first === 1 ? ["Query ", "key "][a] : ["Queries ", "keys "][a]);
      if (last - first === 1) addToken(line, axes[a], first);
      else line.append(stretchText(axes[a], [first, last]));
    });
    const isOneCell = bin.stretches.every(([first, last]) => last - first === 1), isPartial = !bin.block.isPooled && !isExact(own);
    const hedge = !isFinal || (bin.block.isPooled && own.pooled.sampled) ? "about " : isPartial && !isOneCell ? (own.shares ? "at least " : "about ") : "";
    line.append(": ");
    if (isPartial && !bin.value) line.append(notAmongTheLargest());
    else add(line, "b", hedge + weightText(bin.value, own.shares));
    if (bin.stretches[0][1] - bin.stretches[0][0] > 1) line.append(", on average");
  },

  // Zooms so that the row and the key of `fixed` stay where they are.
  zoom(factor, fixed) {
    const { lengths, starts, spans, span } = this.geometry, longest = Math.max(...lengths);
    const next = clamp(span / factor, Math.min(CLOSEST, longest), longest);
    const centres = starts.map((start, a) => {
      const at = fixed?.[a] ?? start + spans[a] / 2;
      return at + (0.5 - (at - start) / spans[a]) * Math.min(lengths[a], next);
    });
    update({ view: next < longest ? [...centres, next] : null });
  },

  pan(tokens) {
    const { starts, spans, span } = this.geometry;
    if (state.view) update({ view: [...starts.map((start, a) => start + spans[a] / 2 + tokens[a]), span] });
  },

  select(cell) {
    const index = cell[state.direction === "from" ? 0 : 1];
    if (axesOf(sheet())[0] === text.panes[0].axis) update({ anchor: index, cursor: index });
  },
};

function startMatrix() {
  const plot = byId("plot"), touches = new Map();
  let travel = 0;
  const placeOf = ({ offsetX, offsetY }) => [offsetY, offsetX].map((at, a) => matrix.geometry.token(a, at));
  const cellOf = (event) => {
    const place = placeOf(event), { starts, spans } = matrix.geometry;
    return place.every((at, a) => at >= starts[a] && at < starts[a] + spans[a]) ? place.map(Math.floor) : null;
  };
  const point = (cell) => ((matrix.pointer = cell), matrix.drawSoon());
  const zoomAtCursor = (factor) => {
    const { starts, spans } = matrix.geometry;
    const isInSight = state.cell?.every((at, a) => at + 1 > starts[a] && at < starts[a] + spans[a]);
    matrix.zoom(factor, isInSight ? state.cell.map((at) => at + 0.5) : undefined);
  };

  plot.onpointerdown = (event) => {
    plot.setPointerCapture(event.pointerId);
    touches.set(event.pointerId, [event.offsetY, event.offsetX]);
    travel = touches.size > 1 ? Infinity : 0;
  };
  plot.onpointermove = (event) => {
    const before = touches.get(event.pointerId), now = [event.offsetY, event.offsetX];
    if (!before) return point(cellOf(event));
    const other = [...touches.values()].find((each) => each !== before), { scales, token } = matrix.geometry;
    const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
    touches.set(event.pointerId, now);
    travel += distance(before, now);
    if (other) matrix.zoom(distance(now, other) / distance(before, other) || 1, other.map((at, a) => token(a, at)));
    else matrix.pan(now.map((at, a) => (before[a] - at) / scales[a]));
  };
  plot.onpointerup = (event) => {
    const cell = touches.delete(event.pointerId) && travel < 6 && cellOf(event);
    if (cell) update({ cell }), matrix.select(cell);
  };
  plot.onpointercancel = (event) => touches.delete(event.pointerId);
  plot.onpointerleave = () => point(null);
  plot.ondblclick = (event) => matrix.zoom(4, placeOf(event));
  plot.onwheel = (event) => {
    if (!state.view && event.deltaY > 0) return; // so that the page still scrolls
    event.preventDefault();
    matrix.zoom(2 ** (-event.deltaY / (event.deltaMode ? 6 : event.ctrlKey ? 60 : 200)), placeOf(event));
    point(cellOf(event));
  };
  plot.onkeydown = (event) => {
    const { lengths, starts, spans, steps } = matrix.geometry;
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    const factor = { "+": 2, "=": 2, "-": 0.5, 0: 1e-9 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(move || factor || event.key === "Enter")) return;
    event.preventDefault();
    matrix.pointer = null;
    const from = state.cell ?? starts.map((start, a) => Math.floor(start + spans[a] / 2));
    const stride = (a) => (matrix.wanted.length ? steps[a] : Math.ceil(sheet().pooled?.steps[a] ?? 1)) * (event.shiftKey ? 10 : 1);
    const cell = from.map((at, a) => clamp(at + (move?.[a] ?? 0) * stride(a), 0, lengths[a] - 1));
    update({ cell });
    matrix.pan(cell.map((at, a) => Math.min(0, at - starts[a]) + Math.max(0, at + 1 - starts[a] - spans[a])));
    if (factor) zoomAtCursor(factor);
    if (event.key === "Enter") matrix.select(cell);
  };
  byId("zoom-in").onclick = () => zoomAtCursor(2);
  byId("zoom-out").onclick = () => zoomAtCursor(0.5);
  byId("colours").onchange = ({ target }) => update({ colours: target.value });
  byId("zoom-fit").onclick = () => update({ view: null });
  views.push(() => matrix.render());
}

// The next rows of the tile that is furthest behind, if it is not yet this far.
function tileWork(below) {
  const tile = matrix.wanted.reduce((least, each) => (each.progress < (least?.progress ?? below) ? each : least), null);
  return tile && (() => tile.advance().then(() => matrix.drawSoon()));
}
