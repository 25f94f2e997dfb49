// A head's weights as a labelled heat map, on any canvas. Pairs here are [row, column].

const LARGEST_CELL = 64;
const LABEL_HEIGHT = 11.5;
const SMALLEST_LABELLED = 9; // the cell of a token whose word can be read

class Plot {
  cells = element("canvas");
  zoom = 1;
  origin = [0, 0];
  cursor = null;

  constructor(longestLabel) {
    this.longestLabel = longestLabel;
  }

  setMap(map) {
    this.map = map;
    this.counts = [map.rows, map.columns];
    this.corner = [map.keys, map.queries].map((axis) => Math.min(labelWidth(axis), this.longestLabel) + 8);
  }

  // Into a box of this size, with `ratio` of the canvas's pixels to each of its own.
  fit(width, height, ratio) {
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
    this.merge = this.cell.map((pixels) => Math.ceil(1 / (pixels * ratio)));
    paintWeights(this.cells, map, ...this.first, ...this.shown, this.merge);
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

  paint(pen) {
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
      pen.fillText(shorten(pen, text, this.longestLabel), 0, 0);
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
