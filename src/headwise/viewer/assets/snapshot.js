// What is on the screen, as a PNG file: the canvases, backgrounds and text, without the controls.

const SNAPSHOT_SCALE = 2;

function saveSnapshot(name) {
  const { width, height, left, top } = document.body.getBoundingClientRect();
  const canvas = Object.assign(element("canvas"), { width: width * SNAPSHOT_SCALE, height: height * SNAPSHOT_SCALE });
  const pen = canvas.getContext("2d");
  pen.scale(SNAPSHOT_SCALE, SNAPSHOT_SCALE);
  pen.translate(-left, -top);
  pen.textBaseline = "middle";
  copyTo(pen, document.body);
  Object.assign(element("a"), { href: canvas.toDataURL(), download: `${name}.png` }).click();
}

function copyTo(pen, node) {
  if (node.matches("script, noscript, [hidden], label, #tooltip, #help, header button, figcaption button")) return;
  const style = getComputedStyle(node);
  const { x, y, width, height } = node.getBoundingClientRect();
  pen.save();
  pen.fillStyle = style.backgroundColor;
  pen.fillRect(x, y, width, height);
  pen.imageSmoothingEnabled = style.imageRendering !== "pixelated";
  if (node instanceof HTMLCanvasElement && node.width && node.height) pen.drawImage(node, x, y, width, height);
  if (node.matches('.removed, [aria-selected="true"]')) {
    pen.strokeStyle = node.matches(".removed") ? theme.soft : theme.accent;
    pen.strokeRect(x, y, width, width);
  }
  if (style.overflowY !== "visible") {
    pen.beginPath();
    pen.rect(x, y, width, height);
    pen.clip();
  }
  for (const child of node.childNodes) {
    if (child instanceof Element) copyTo(pen, child);
    if (child instanceof Text) copyText(pen, child, style);
  }
  pen.restore();
}

// Word by word, each where the browser put it.
function copyText(pen, text, style) {
  Object.assign(pen, { font: `${style.fontWeight} ${style.fontSize} ${style.fontFamily}`, fillStyle: style.color });
  const range = new Range();
  for (const word of text.data.matchAll(/\S+/g)) {
    range.setStart(text, word.index);
    range.setEnd(text, word.index + word[0].length);
    const [box] = range.getClientRects();
    if (box) pen.fillText(word[0], box.x, box.y + box.height / 2);
  }
}
