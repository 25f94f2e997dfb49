// The chosen head's heat map on the page: pointing, zooming and panning. Pairs here are [row, column].

const LONGEST_LABEL = 130;
const LONGEST_CLICK = 10; // pixels that the pointer may move
const MOST_LABELLED = 64; // the page makes room for this many words on an axis

class HeatMap extends Plot {
  constructor(onPoint, onPin) {
    super(LONGEST_LABEL);
    Object.assign(this, { onPoint, onPin });
    this.canvas = $("heatmap");
    this.pinned = null;
    const on = (type, handle) =>
      this.canvas.addEventListener(type, (event) => this.map && handle(event), { passive: false });
    const spot = (event) => [event.offsetY - this.corner[0], event.offsetX - this.corner[1]];

    on("pointerdown", (event) => {
      this.held = this.pressed = spot(event);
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
    on("click", (event) => {
      const isDrag = this.pressed?.some((at, axis) => Math.abs(at - spot(event)[axis]) > LONGEST_CLICK);
      if (!isDrag) this.pin(this.cellAt(spot(event)));
    });
    on("pointerleave", () => {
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

  // The zoom and the cursor stay while the axes do, so that heads can be compared at one place. `query` is the row
  // that an image is seen from.
  show(map, query) {
    if (map.queries !== this.map?.queries || map.keys !== this.map?.keys) {
      Object.assign(this, { zoom: 1, origin: [0, 0], cursor: null, pinned: null });
    }
    this.setMap(map);
    this.query = map.keys.picture ? query : null;
    if (map.keys.picture && this.pinned && this.pinned[0] !== query)
      this.cursor = this.pinned = [query, this.pinned[1]];
    $("lowest").textContent = lowestText(map);
    $("peak").textContent = weightText(map.peak);
    paintRamp($("ramp"));
    ["height", "width"].forEach((side, axis) => {
      const cells = map.keys.picture || this.counts[axis] > MOST_LABELLED ? 0 : this.counts[axis];
      $("heatmap-panel").style.setProperty(`--least-${side}`, `${this.corner[axis] + 3 + cells * SMALLEST_LABELLED}px`);
    });
    this.layOut();
    this.draw();
  }

  layOut() {
    this.fit(this.canvas.clientWidth, this.canvas.clientHeight, devicePixelRatio);
    this.canvas.classList.toggle("zoomed", this.zoom > 1);
    $("zoom-out").disabled = $("zoom-fit").disabled = this.zoom === 1;
    $("zoom-in").disabled = this.zoom === this.deepest;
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
      const cursor = this.cursor?.map((at, axis) =>
        clamp(at + stride * ARROWS[event.key][axis], 0, this.counts[axis] - 1),
      ) ?? [this.query ?? Math.ceil(this.origin[0]), Math.ceil(this.origin[1])];
      this.origin = this.origin.map((at, axis) =>
        clamp(at, cursor[axis] + 1 - this.size[axis] / this.cell[axis], cursor[axis]),
      );
      this.layOut();
      this.pin(cursor);
    } else if (event.key === "Escape") {
      this.pin(null);
    } else {
      return;
    }
    event.preventDefault();
  }

  // A cell that a click or a key chose stays, so that heads can be compared there.
  pin(cell) {
    this.pinned = cell;
    if (cell) this.onPin(cell[0]);
    this.point(cell);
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
    this.paint(blank(this.canvas).pen);
  }
}
