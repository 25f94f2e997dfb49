// Colours and canvases.

const theme = {
  read() {
    const style = getComputedStyle(document.body);
    for (const name of ["page", "rule", "ink", "soft", "accent", "line", "negative"])
      this[name] = style.getPropertyValue(`--${name}`);
    this.font = style.fontFamily;
    const ramps = ["--ramp", "--negative-ramp"].flatMap((name) => rampOf(style.getPropertyValue(name)));
    this.pixels = new Uint32Array(Uint8Array.from([...ramps, NAN_COLOUR].flat()).buffer);
  },

  pixel(step, peak) {
    return this.pixels[step === data.notANumber ? 512 : 256 * isNegative(step) + Math.round(255 * shade(step, peak))];
  },
};

// 256 colours, through those that `text` lists.
function rampOf(text) {
  const stops = text.match(/\w{6}/g).map((hex) => hex.match(/../g).map((pair) => parseInt(pair, 16)));
  return Array.from({ length: 256 }, (_, level) => {
    const at = (level / 256) * (stops.length - 1);
    const [from, to] = stops.slice(Math.floor(at));
    return [...from.map((value, channel) => value + (to[channel] - value) * (at % 1)), 255];
  });
}

const NAN_COLOUR = [230, 40, 160, 255];

// Blue for a positive score and red for a negative one, with ink that can be read on it.
function scoreColours(score) {
  const share = Math.abs(score) / data.scores.reach;
  const full = score < 0 ? [178, 24, 43] : [33, 102, 172];
  return { backgroundColor: `rgb(${full} / ${share})`.replaceAll(",", " "), color: share > 0.6 ? "#fff" : "" };
}

// The square root keeps small weights visible beside a sink that takes nearly everything.
const shade = (step, peak) => Math.sqrt(sizeOf(step) / peak);

// Paint `rows` by `columns` weights from (top, left) on, `merge` of them a pixel each way. A pixel shows its
// largest weight, so that a line one weight wide survives at any size.
function paintWeights(canvas, map, top, left, rows, columns, merge) {
  const [height, width] = [Math.ceil(rows / merge[0]), Math.ceil(columns / merge[1])];
  const { steps, sizes } = map;
  const [largest, shown] = [new Uint16Array(height * width), new Uint16Array(height * width)];
  const pixelOf = Uint32Array.from({ length: columns }, (_, column) => column / merge[1]);
  for (let row = 0; row < rows; row++) {
    const [from, to] = [(top + row) * map.columns + left, Math.floor(row / merge[0]) * width];
    for (let column = 0; column < columns; column++) {
      const pixel = to + pixelOf[column];
      if (sizes[from + column] <= largest[pixel]) continue;
      largest[pixel] = sizes[from + column];
      shown[pixel] = steps[from + column];
    }
  }
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let i = 0; i < shown.length; i++) pixels[i] = theme.pixel(shown[i], map.peak);
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
}

// The colours of the weights from the lowest to the largest, a pixel high.
function paintRamp(canvas) {
  const stepAt = (at) => (!data.signBit ? at : at < 32 ? data.signBit + 63 - 2 * at : 2 * at - 63);
  const colours = Uint32Array.from({ length: 64 }, (_, at) => theme.pixel(stepAt(at), 63));
  Object.assign(canvas, { width: 64, height: 1 });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(colours.buffer), 64), 0, 0);
  return canvas;
}

// Clear a canvas and give it `ratio` pixels to each CSS pixel. Drawing is then in CSS pixels.
function blank(canvas, width = canvas.clientWidth, height = canvas.clientHeight, ratio = devicePixelRatio) {
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = `12px ${theme.font}`;
  pen.textBaseline = "middle";
  return { pen, width, height };
}

const widths = new WeakMap();

// The width of an axis's widest label, in the font that `blank` sets.
function labelWidth(axis) {
  if (!widths.has(axis)) {
    const { pen } = blank(element("canvas"));
    widths.set(axis, Math.ceil(axis.labels.reduce((most, label) => Math.max(most, pen.measureText(label).width), 0)));
  }
  return widths.get(axis);
}

function shorten(pen, text, room) {
  if (pen.measureText(text).width <= room) return text;
  const letters = [...text].slice(0, 80);
  while (letters.length > 1 && pen.measureText(`${letters.join("")}…`).width > room) letters.pop();
  return `${letters.join("")}…`;
}
