// One query's attention laid over the image: what it does not look at goes dark.

function loadPicture(picture) {
  picture.loading ??= inflate(picture.pixels).then((rgb) => {
    const { width, height } = picture;
    const image = new ImageData(width, height);
    for (let i = 0; i < image.data.length; i++) image.data[i] = i % 4 === 3 ? 255 : rgb[i - (i >> 2)];
    picture.canvas = Object.assign(document.createElement("canvas"), { width, height });
    picture.canvas.getContext("2d").putImageData(image, 0, 0);
  });
  return picture.loading;
}

// A difference is tinted too, blue or red by its sign.
function veilOf(step, strength) {
  if (!data.signBit) return [8, 10, 24, 235 * (1 - strength)];
  const tint = isNegative(step) ? [178, 24, 43] : [33, 102, 172];
  return [...tint.map((value) => value * strength), 235 - 107 * strength];
}

function paintOverlay(pen, map, query, ...box) {
  const { canvas, rows, columns, first } = map.keys.picture;
  const steps = map.steps.subarray(query * map.columns + first, (query + 1) * map.columns);
  const peak = steps.reduce((most, step) => Math.max(most, sizeOf(step)), 1);
  const veil = new ImageData(columns, rows);
  steps.forEach((step, patch) => {
    veil.data.set(step === data.notANumber ? NAN_COLOUR : veilOf(step, shade(step, peak)), 4 * patch);
  });
  const layer = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  layer.getContext("2d").putImageData(veil, 0, 0);
  pen.drawImage(canvas, ...box);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(layer, ...box);
}

// As large as fits in a box, with the query's own patch outlined. Gives the size drawn.
function paintFittedOverlay(pen, map, query, boxWidth, boxHeight) {
  const { picture } = map.keys;
  const scale = Math.min(boxWidth / picture.width, boxHeight / picture.height);
  const [width, height] = [picture.width * scale, picture.height * scale];
  paintOverlay(pen, map, query, 0, 0, width, height);
  const patch = query - picture.first;
  if (map.queries === map.keys && patch >= 0) {
    const [wide, high] = [width / picture.columns, height / picture.rows];
    const [row, column] = [Math.floor(patch / picture.columns), patch % picture.columns];
    Object.assign(pen, { strokeStyle: "#ff8a3d", lineWidth: 2 });
    pen.strokeRect(column * wide + 1, row * high + 1, wide - 2, high - 2);
  }
  return { width, height };
}

// The query's weight on the class token and its like, which the picture cannot show.
function offImageText(map, query) {
  const off = map.steps.subarray(query * map.columns, query * map.columns + map.keys.picture.first);
  const share = Math.round((100 * off.reduce((sum, step) => sum + numberOf(step), 0)) / ONE);
  return off.length && share <= 100 ? `, ${share}% on [CLS]${off.length > 1 ? " etc" : ""}` : "";
}

class Overlay {
  constructor(onPick) {
    this.canvas = $("overlay");
    const hover = (event) => {
      const key = this.patchAt(event);
      if (key === null) tooltip.hide();
      else tooltip.showWeight(event.clientX, event.clientY, this.map, this.query, key);
    };
    this.canvas.addEventListener("pointermove", hover);
    this.canvas.addEventListener("pointerleave", () => tooltip.hide());
    this.canvas.addEventListener("click", (event) => {
      const patch = this.patchAt(event);
      if (this.map.queries === this.map.keys && patch !== null) onPick(patch);
      hover(event);
    });
    $("overlay-reset").onclick = () => onPick(0);
  }

  patchAt({ offsetX, offsetY }) {
    const { rows, columns, first } = this.map.keys.picture;
    const { width, height } = this.size;
    const [row, column] = [Math.floor((offsetY / height) * rows), Math.floor((offsetX / width) * columns)];
    return row >= 0 && row < rows && column >= 0 && column < columns ? first + row * columns + column : null;
  }

  show(map, query) {
    Object.assign(this, { map, query });
    const hint = query ? "" : map.queries === map.keys ? ". Click a patch." : ". Click a row.";
    const label = element("bdi", "", map.queries.labels[query]);
    $("overlay-caption").replaceChildren("Seen from ", label, offImageText(map, query), hint);
    $("overlay-reset").disabled = query === 0;
    const { pen, width, height } = blank(this.canvas);
    this.size = paintFittedOverlay(pen, map, query, width, height);
  }
}
