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

function paintOverlay(pen, map, query, ...box) {
  const { canvas, rows, columns, first } = map.keys.picture;
  const steps = map.steps.subarray(query * map.columns + first, (query + 1) * map.columns);
  const peak = steps.reduce((most, step) => Math.max(most, step), 1);
  const veil = new ImageData(columns, rows);
  steps.forEach((step, patch) => {
    veil.data.set(step === data.notANumber ? NAN_COLOUR : [8, 10, 24, 235 * (1 - shade(step, peak))], 4 * patch);
  });
  const layer = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  layer.getContext("2d").putImageData(veil, 0, 0);
  pen.drawImage(canvas, ...box);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(layer, ...box);
}

class Overlay {
  constructor(onPick) {
    this.canvas = $("overlay");
    this.query = 0;
    const pick = (query) => {
      this.query = query;
      this.draw();
      onPick();
    };
    const hover = (event) => {
      const key = this.patchAt(event);
      if (key === null) tooltip.hide();
      else tooltip.showWeight(event.clientX, event.clientY, this.map, this.query, key);
    };
    this.canvas.addEventListener("pointermove", hover);
    this.canvas.addEventListener("pointerleave", () => tooltip.hide());
    this.canvas.addEventListener("click", (event) => {
      if (this.map.queries === this.map.keys && this.patchAt(event) !== null) pick(this.patchAt(event));
      hover(event);
    });
    $("overlay-reset").onclick = () => pick(0);
  }

  show(map) {
    this.map = map;
    this.query = Math.min(this.query, map.rows - 1);
    this.draw();
  }

  patchAt({ offsetX, offsetY }) {
    const { rows, columns, first } = this.map.keys.picture;
    const [row, column] = [Math.floor((offsetY / this.height) * rows), Math.floor((offsetX / this.width) * columns)];
    return row >= 0 && row < rows && column >= 0 && column < columns ? first + row * columns + column : null;
  }

  draw(query = this.query) {
    const { pen, width, height } = blank(this.canvas);
    const { map } = this;
    const { picture } = map.keys;
    const scale = Math.min(width / picture.width, height / picture.height);
    [this.width, this.height] = [picture.width * scale, picture.height * scale];
    paintOverlay(pen, map, query, 0, 0, this.width, this.height);
    const patch = query - picture.first;
    if (map.queries === map.keys && patch >= 0) {
      const [wide, high] = [this.width / picture.columns, this.height / picture.rows];
      Object.assign(pen, { strokeStyle: "#ff8a3d", lineWidth: 2 });
      pen.strokeRect(
        (patch % picture.columns) * wide + 1,
        Math.floor(patch / picture.columns) * high + 1,
        wide - 2,
        high - 2,
      );
    }
    const hint = map.queries === map.keys && query === 0 ? ". Click a patch." : "";
    const off = map.steps.subarray(query * map.columns, query * map.columns + picture.first);
    const share = Math.round((100 * off.reduce((sum, step) => sum + step, 0)) / ONE);
    const unseen = off.length && share <= 100 ? `, ${share}% on [CLS]${off.length > 1 ? " etc" : ""}` : "";
    $("overlay-caption").replaceChildren("Seen from ", element("bdi", "", map.queries.labels[query]), unseen, hint);
    $("overlay-reset").disabled = this.query === 0;
  }
}
