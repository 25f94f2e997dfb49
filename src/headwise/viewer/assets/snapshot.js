// The whole of the chosen head as a PNG file. It is drawn afresh, so it is the same on any screen, at any zoom.

const SNAPSHOT = {
  ratio: 2,
  margin: 20,
  line: 20, // of text
  side: 640, // of the heat map and the image, where the tokens allow
  mostLabelled: 128,
  longestLabel: 240,
  linesWidth: 160,
  mostPixels: 2800, // of weights, each way: a phone's canvas holds 16 million in all
};

function saveSnapshot(map, query) {
  const { margin, line, side, ratio } = SNAPSHOT;
  const plot = wholePlot(map);
  const { picture } = map.keys;
  const views = [plot];
  if (picture) views.unshift(overlayView(map, query));
  else if (Math.max(map.rows, map.columns) <= MOST_LABELLED) views.push(linesView(plot.plot));

  const canvas = element("canvas");
  const width = Math.max(
    side,
    views.reduce((sum, view) => sum + view.width + margin, -margin),
  );
  const captions = [
    [`600 18px ${theme.font}`, $("name").textContent],
    ...[$("title"), $("prediction"), $("measures"), ...$("roles").children]
      .filter((part) => !part.hidden)
      .map((part) => [`13px ${theme.font}`, part.textContent]),
  ];
  if (picture)
    captions.push([`13px ${theme.font}`, `Seen from ${map.queries.labels[query]}${offImageText(map, query)}`]);
  const rows = captions.flatMap(([font, text]) => wrapped(text, font, width).map((row) => [font, row]));
  const height = (rows.length + 2) * line + Math.max(...views.map((view) => view.height));

  const { pen } = blank(canvas, width + 2 * margin, height + 2 * margin, ratio);
  pen.fillStyle = theme.page;
  pen.fillRect(0, 0, width + 2 * margin, height + 2 * margin);
  pen.translate(margin, margin);
  pen.fillStyle = theme.ink;
  for (const [font, row] of rows) {
    pen.font = font;
    pen.fillText(row, 0, line / 2);
    pen.translate(0, line);
  }
  pen.font = `12px ${theme.font}`;
  pen.fillStyle = theme.soft;
  const left = Math.ceil(pen.measureText(lowestText(map)).width) + 7;
  pen.fillText(lowestText(map), 0, line);
  pen.drawImage(paintRamp(element("canvas")), left, line - 4, 80, 8);
  pen.fillText(`${weightText(map.peak)}     Rows are queries and columns are keys.`, left + 86, line);
  pen.translate(0, 2 * line);
  for (const view of views) {
    pen.save();
    view.paint(pen);
    pen.restore();
    pen.translate(view.width + margin, 0);
  }
  Object.assign(element("a"), { href: canvas.toDataURL(), download: `attention-${map.name}.png` }).click();
}

// Every cell takes a whole number of pixels, and has room for its word unless there are too many.
function wholePlot(map) {
  const { side, ratio, mostLabelled, mostPixels, longestLabel } = SNAPSHOT;
  const plot = new Plot(longestLabel);
  plot.setMap(map);
  const most = Math.max(...plot.counts);
  const [height, width] = plot.counts.map((count, axis) => {
    const pixels = Math.ceil((ratio * side) / most) / Math.ceil(most / mostPixels);
    const cell = count <= mostLabelled ? clamp(Math.floor(side / most), 12, LARGEST_CELL) : pixels / ratio;
    return plot.corner[axis] + count * cell + 2;
  });
  plot.fit(width, height, ratio);
  return { width, height, plot, paint: (pen) => plot.paint(pen) };
}

function overlayView(map, query) {
  const { side } = SNAPSHOT;
  return { width: side, height: side, paint: (pen) => paintFittedOverlay(pen, map, query, side, side) };
}

// Each query is level with its row of the heat map.
function linesView({ map, corner, cell, longestLabel }) {
  const [row, left] = [cell[0], corner[1]];
  const right = left + SNAPSHOT.linesWidth;
  const paint = (pen) => {
    pen.translate(0, corner[0]);
    paintLines(pen, map, linesFrom(map, 0, map.rows), left, right, row, 0.9);
    pen.fillStyle = theme.ink;
    for (const [{ labels }, x, textAlign] of [
      [map.queries, left - 5, "right"],
      [map.keys, right + 5, "left"],
    ]) {
      pen.textAlign = textAlign;
      labels.forEach((label, index) => pen.fillText(shorten(pen, label, longestLabel), x, (index + 0.5) * row));
    }
  };
  return { width: right + corner[0], height: corner[0] + row * Math.max(map.rows, map.columns), paint };
}

// Broken at spaces, and inside a word that is too long for a row.
function wrapped(text, font, width) {
  const pen = Object.assign(blank(element("canvas")).pen, { font });
  const fits = (row) => pen.measureText(row).width <= width;
  const rows = [];
  for (const piece of (text.match(/\S+\s*/g) ?? []).flatMap((word) => (fits(word) ? word : [...word]))) {
    if (rows.length && fits(rows.at(-1) + piece)) rows[rows.length - 1] += piece;
    else rows.push(piece);
  }
  return rows;
}
