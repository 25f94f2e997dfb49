// The chosen head as a heat map. Pairs here are [row, column].

const LARGEST_CELL = 64;
const LABEL_HEIGHT = 11.5;
const LONGEST_LABEL = 130;
const SMALLEST_LABELLED = 9; // the cell of a token whose word can be read
const MOST_LABELLED = 64; // the page makes room for this many words on an axis

class HeatMap {
  constructor(onPoint) {
    this.onPoint = onPoint;
    this.canvas = $("heatmap");
    this.cells = document.createElement("canvas");
    this.cursor = this.pinned = null;
    const on = (type, handle) =>
      this.canvas.addEventListener(type, (event) => this.map && handle(event), { passive: false });
    const spot = (event) => [event.offsetY - this.corner[0], event.offsetX - this.corner[1]];

    on("pointerdown", (event) => {
      this.held = spot(event);
      this.canvas.setPointerCapture(event.pointerId);
      this.point(this.cellAt(spot(event)));
    });
    on("pointermove", (event) => {
      if (this.held && event.buttons) {
        this.origin = this.origin.map((at, axis) => at + (this.held[axis] - spot(event)[axis]) / this.cell[axis]);
        this.held = spot(event);
        this.layOut();
      }
      this.point(this.cellAt(spot(event)));
    });
    on("lostpointercapture", () => (this.held = null));
    // A cell that a click or a key chose stays, so that heads can be compared there.
    on("click", (event) => (this.pinned = this.cellAt(spot(event))));
    on("pointerleave", (event) => {
      if (event.pointerType === "touch") return;
      this.point(this.pinned);
      tooltip.hide();
    });
    on("blur", () => tooltip.hide());
    on("dblclick", (event) => this.zoomBy(2, spot(event)));
    on("wheel", (event) => {
      // A plain wheel is left to scroll the page or the notebook. A pinch arrives with ctrlKey set.
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoomBy(2 ** (-clamp(event.deltaY, -25, 25) / 60), spot(event));
    });
    on("keydown", (event) => this.press(event));
    $("zoom-in").onclick = () => this.zoomBy(2);
    $("zoom-out").onclick = () => this.zoomBy(0.5);
    $("zoom-fit").onclick = () => this.zoomBy(0);
  }

  // The zoom and the cursor stay while the axes do, so that heads can be compared at one place.
  show(map) {
    if (map.queries !== this.map?.queries || map.keys !== this.map?.keys) {
      Object.assign(this, { zoom: 1, origin: [0, 0], cursor: null, pinned: null });
    }
    this.map = map;
    this.counts = [map.rows, map.columns];
    $("peak").textContent = weightText(map.peak);
    const ramp = $("ramp").getContext("2d").createImageData(64, 1);
    ramp.data.set(Array.from({ length: 64 }, (_, at) => theme.ramp[Math.round(255 * shade(at, 63))]).flat());
    $("ramp").getContext("2d").putImageData(ramp, 0, 0);
    const { pen } = blank(this.canvas);
    this.corner = [map.keys, map.queries].map((axis) => Math.ceil(Math.min(labelWidth(pen, axis), LONGEST_LABEL)) + 8);
    ["height", "width"].forEach((side, axis) => {
      const cells = map.keys.picture || this.counts[axis] > MOST_LABELLED ? 0 : this.counts[axis];
      $("heatmap-panel").style.setProperty(`--least-${side}`, `${this.corner[axis] + 3 + cells * SMALLEST_LABELLED}px`);
    });
    this.layOut();
    this.draw();
  }

  layOut() {
    const { width, height } = blank(this.canvas);
    const { map, counts } = this;
    const room = [height - this.corner[0] - 2, width - this.corner[1] - 2].map((pixels) => Math.max(pixels, 1));
    // Cells are square, unless that would crush a short axis against a long one.
    const square = Math.min(room[0] / counts[0], room[1] / counts[1], LARGEST_CELL);
    const fit = counts.map((count, axis) =>
      counts[0] === counts[1] ? square : Math.max(square, Math.min(room[axis] / count, 18)),
    );
    this.deepest = LARGEST_CELL / Math.min(...fit);
    this.zoom = clamp(this.zoom, 1, this.deepest);
    this.cell = fit.map((pixels) => Math.min(pixels * this.zoom, LARGEST_CELL));
    // A zoomed map may end short of its room, so that a zoom never has to move the cell that it is centred on.
    this.origin = this.origin.map((at, axis) => clamp(at, 0, counts[axis] * (1 - fit[axis] / this.cell[axis])));
    this.size = counts.map((count, axis) => Math.min((count - this.origin[axis]) * this.cell[axis], room[axis]));
    this.first = this.origin.map(Math.floor);
    this.shown = counts.map(
      (count, axis) =>
        Math.min(count, Math.ceil(this.origin[axis] + this.size[axis] / this.cell[axis])) - this.first[axis],
    );
    this.merge = this.cell.map((pixels) => Math.ceil(1 / (pixels * devicePixelRatio)));
    paintWeights(this.cells, map, ...this.first, ...this.shown, this.merge);
    this.canvas.classList.toggle("zoomed", this.zoom > 1);
    $("zoom-out").disabled = $("zoom-fit").disabled = this.zoom === 1;
    $("zoom-in").disabled = this.zoom === this.deepest;
  }

  // Where a row (axis 0) or a column (axis 1) starts on the canvas.
  pixel(axis, index) {
    return this.corner[axis] + (index - this.origin[axis]) * this.cell[axis];
  }

  cellAt(spot) {
    if (spot.some((at, axis) => at < 0 || at >= this.size[axis])) return null;
    return spot.map((at, axis) =>
      Math.min(Math.floor(this.origin[axis] + at / this.cell[axis]), this.counts[axis] - 1),
    );
  }

  // About `spot`, or else the cursor, or else the middle.
  zoomBy(factor, spot) {
    spot ??= this.cursor?.map((at, axis) => (at + 0.5 - this.origin[axis]) * this.cell[axis]);
    const anchor = (axis) => spot?.[axis] ?? this.size[axis] / 2;
    const fixed = this.origin.map((at, axis) => at + anchor(axis) / this.cell[axis]);
    this.zoom *= factor;
    this.layOut();
    this.origin = fixed.map((at, axis) => at - anchor(axis) / this.cell[axis]);
    this.layOut();
    this.point(this.cursor);
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const factor = { "+": 2, "=": 2, "-": 0.5, 0: 0 }[event.key];
    if (factor !== undefined) {
      this.zoomBy(factor);
    } else if (ARROWS[event.key]) {
      const stride = event.shiftKey ? 10 : 1;
      const cursor =
        this.cursor?.map((at, axis) => clamp(at + stride * ARROWS[event.key][axis], 0, this.counts[axis] - 1)) ??
        this.origin.map(Math.ceil);
      this.origin = this.origin.map((at, axis) =>
        clamp(at, cursor[axis] + 1 - this.size[axis] / this.cell[axis], cursor[axis]),
      );
      this.layOut();
      this.point((this.pinned = cursor));
    } else if (event.key === "Escape") {
      this.point((this.pinned = null));
    } else {
      return;
    }
    event.preventDefault();
  }

  point(cursor) {
    this.cursor = cursor;
    this.draw();
    this.onPoint(cursor?.[0] ?? null);
    if (!cursor) return tooltip.hide();
    const { left, top } = this.canvas.getBoundingClientRect();
    tooltip.showWeight(
      left + this.pixel(1, cursor[1] + 0.7),
      top + this.pixel(0, cursor[0] + 0.7),
      this.map,
      ...cursor,
    );
  }

  draw() {
    const { pen } = blank(this.canvas);
    const [[top, left], [height, width], { map, cell, cursor, cells, first, merge }] = [this.corner, this.size, this];
    pen.save();
    pen.rect(left, top, width, height);
    pen.clip();
    pen.imageSmoothingEnabled = false;
    pen.drawImage(
      cells,
      this.pixel(1, first[1]),
      this.pixel(0, first[0]),
      cells.width * merge[1] * cell[1],
      cells.height * merge[0] * cell[0],
    );
    if (cell[0] >= 16 && cell[1] >= 46) this.drawNumbers(pen);
    pen.fillStyle = pen.strokeStyle = theme.accent;
    if (map.queries.second) pen.fillRect(left, this.pixel(0, map.queries.second) - 0.5, width, 1);
    if (map.keys.second) pen.fillRect(this.pixel(1, map.keys.second) - 0.5, top, 1, height);
    if (cursor) {
      const [y, x] = cursor.map((at, axis) => this.pixel(axis, at));
      pen.lineWidth = 1.5;
      pen.strokeRect(x, y, cell[1], cell[0]);
      pen.globalAlpha = 0.13;
      pen.fillRect(left, y, x - left, Math.max(cell[0], 1));
      pen.fillRect(x, top, Math.max(cell[1], 1), y - top);
    }
    pen.restore();
    pen.strokeStyle = theme.rule;
    pen.strokeRect(left - 0.5, top - 0.5, width + 1, height + 1);
    this.drawLabels(pen, 0, map.queries);
    this.drawLabels(pen, 1, map.keys);
  }

  drawNumbers(pen) {
    const { map, first, shown } = this;
    pen.textAlign = "center";
    pen.font = `11px ${theme.font}`;
    for (let row = first[0]; row < first[0] + shown[0]; row++) {
      for (let column = first[1]; column < first[1] + shown[1]; column++) {
        const step = map.at(row, column);
        pen.fillStyle = shade(step, map.peak) > 0.55 ? theme.page : theme.ink;
        if (step) pen.fillText(weightText(step), this.pixel(1, column + 0.5), this.pixel(0, row + 0.5));
      }
    }
  }

  // Where tokens are too close to read, positions stand in for them.
  drawLabels(pen, axis, { labels }) {
    const crowded = this.cell[axis] < SMALLEST_LABELLED;
    const stride = crowded
      ? ([5, 10, 20, 50, 100, 200, 500, 1000, 5000].find((count) => count * this.cell[axis] >= 30) ?? 1e5)
      : 1;
    const chosen = this.cursor?.[axis];
    const write = (index, text, colour) => {
      const at = this.pixel(axis, index + 0.5);
      if (at < this.corner[axis] || at > this.corner[axis] + this.size[axis]) return;
      pen.save();
      pen.translate(...(axis ? [at, this.corner[0] - 5] : [this.corner[1] - 5, at]));
      pen.rotate((-axis * Math.PI) / 2);
      pen.font = `${crowded ? 11 : Math.min(12, this.cell[axis])}px ${theme.font}`;
      Object.assign(pen, { fillStyle: colour, textAlign: axis ? "left" : "right" });
      pen.fillText(shorten(pen, text, LONGEST_LABEL), 0, 0);
      pen.restore();
    };
    for (
      let index = Math.ceil(this.first[axis] / stride) * stride;
      index < this.first[axis] + this.shown[axis];
      index += stride
    ) {
      const covered = crowded ? Math.abs(index - chosen) * this.cell[axis] < LABEL_HEIGHT : index === chosen;
      if (!covered) write(index, crowded ? String(index) : labels[index], crowded ? theme.soft : theme.ink);
    }
    if (chosen !== undefined) write(chosen, labels[chosen], theme.accent);
  }
}
