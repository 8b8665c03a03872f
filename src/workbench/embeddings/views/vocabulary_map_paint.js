// Drawing the map of every row. A `scene` has the points, the tokens, their colouring, the view and the theme, as
// vocabulary_map.js sets them. Each frame goes through every point again, which takes milliseconds and needs no index.

const MOST_DISCS = 2500; // more points than this in view are written straight into an image
const LABEL_HEIGHT = 14;
const CELL = 7; // pixels, in the grid of the room that labels have taken
const REACH = 10; // how near the pointer must be to a point

/** Work out each point's pixel, and list those in view, in the order in which they are offered a label. */
function locate(scene) {
  const { points, pixels, order, inView, width, height, view } = scene;
  const [left, top, scale] = [width / 2 - view.x * view.scale, height / 2 + view.y * view.scale, view.scale];
  let count = 0;
  for (let at = 0; at < order.length; at++) {
    const id = order[at];
    const x = (pixels[2 * id] = left + points[2 * id] * scale);
    const y = (pixels[2 * id + 1] = top - points[2 * id + 1] * scale);
    if (x >= 0 && x < width && y >= 0 && y < height) inView[count++] = id;
  }
  scene.visible = inView.subarray(0, count);
}

const pixelOf = (scene, id) => [scene.pixels[2 * id], scene.pixels[2 * id + 1]];
const isPlaced = ({ points }, id) => Boolean(points) && !Number.isNaN(points[2 * id] + points[2 * id + 1]);
const isChosen = ({ marks }, id) => id === marks.current || marks.pinned.includes(id);
const colourOf = ({ colouring }, id) => colouring.palette[colouring.shades[id]];

/** Where colour shows position, a mark keeps its row's colour: any other would pass for another position. */
const markColour = (scene, usual) => (id) => (scene.colouring.key ? colourOf(scene, id) : usual);

function isInView(scene, id) {
  const [x, y] = pixelOf(scene, id);
  return x >= 0 && x < scene.width && y >= 0 && y < scene.height;
}

function paintDiscs({ context, pixels }, ids, radius, fillOf) {
  for (const id of ids) {
    context.fillStyle = fillOf(id);
    context.beginPath();
    context.arc(pixels[2 * id], pixels[2 * id + 1], radius, 0, 2 * Math.PI);
    context.fill();
  }
}

/** Squares in an image. Each adds `opacity` to its pixels, so that crowded places are stronger. */
function paintSpecks({ image, pixels, ratio }, ids, side, opacity, { palette, shades }) {
  const cells = new Uint32Array(image.data.buffer);
  const [width, lastX, lastY] = [image.width, image.width - side, image.height - side];
  // A pixel's bytes are red, green, blue and opacity, so as one little-endian number they run backwards.
  const packed = palette.map((hex) => parseInt(hex.match(/\w\w/g).reverse().join(""), 16));
  for (let at = 0; at < ids.length; at++) {
    const id = ids[at];
    const x = Math.min(pixels[2 * id] * ratio, lastX) | 0;
    const y = Math.min(pixels[2 * id + 1] * ratio, lastY) | 0;
    const colour = packed[shades ? shades[id] : 0];
    for (let row = y; row < y + side; row++) {
      for (let cell = row * width + x; cell < row * width + x + side; cell++) {
        cells[cell] = (Math.min((cells[cell] >>> 24) + opacity, 255) << 24) | colour;
      }
    }
  }
}

/** Every point in view in its colour. During a search they fade, and the `matches` stand out. */
function paintPoints(scene, matches) {
  const { context, image, visible, colouring, theme, ratio } = scene;
  const room = Math.sqrt((scene.width * scene.height) / (visible.length || 1)); // pixels from point to point
  const radius = clamp(room / 7, 1.8, 3.5);
  const manyMatches = matches?.length > MOST_DISCS;
  context.clearRect(0, 0, scene.width, scene.height);
  if (visible.length > MOST_DISCS) {
    const side = Math.max(Math.round(clamp(room / 2, 1, 3) * ratio), 1);
    const opacity = clamp(room * 30, 50, 190) * (matches ? 0.25 : 1);
    image.data.fill(0);
    paintSpecks(scene, visible, side, Math.round(opacity), colouring);
    if (manyMatches) paintSpecks(scene, matches, side, 255, colouring.key ? colouring : { palette: [theme.match] });
    context.putImageData(image, 0, 0);
  } else {
    const [faded, usual] = colouring.key ? [0.12, 1] : [0.45, 0.8];
    context.globalAlpha = matches ? faded : usual;
    paintDiscs(scene, visible, radius, (id) => colourOf(scene, id));
    context.globalAlpha = 1;
  }
  const matchRadius = clamp(40 / Math.sqrt(matches?.length), 1.3, 4);
  if (matches && !manyMatches) paintDiscs(scene, matches, matchRadius, markColour(scene, theme.match));
}

/** The current token with a line to each neighbour, the pins, and the point under the pointer. */
function paintMarks(scene) {
  const { context, marks, theme } = scene;
  Object.assign(context, { strokeStyle: theme.ink, lineWidth: 1, globalAlpha: 0.35 });
  context.beginPath();
  for (const id of isPlaced(scene, marks.current) ? marks.neighbours : []) {
    context.moveTo(...pixelOf(scene, marks.current));
    context.lineTo(...pixelOf(scene, id));
  }
  context.stroke();
  context.globalAlpha = 1;
  const ringed = (ids, radius, colour) => {
    paintDiscs(scene, ids, radius + 1.5, () => theme.ground);
    paintDiscs(scene, ids, radius, () => colour);
  };
  paintDiscs(scene, marks.neighbours, 4, () => (scene.colouring.key ? theme.ink : theme.ground));
  paintDiscs(scene, marks.neighbours, scene.colouring.key ? 3 : 2.5, markColour(scene, theme.ink));
  ringed(marks.pinned, 5, theme.pinned);
  ringed([marks.current], 6.5, theme.ink);
  paintDiscs(scene, [marks.current], 4.5, markColour(scene, theme.match));
  if (scene.hovered !== null) ringed([scene.hovered], 4, theme.ink);
}

/** Give labels to `leading` and then to `others`, in order, wherever one covers no other. */
function placeLabels(scene, leading, others) {
  const { pixels, tokens, context, width, height } = scene;
  const [columns, rows] = [Math.ceil(width / CELL), Math.ceil(height / CELL)];
  const taken = new Uint8Array(columns * rows);
  const cellOf = (pixel, count) => clamp(Math.floor(pixel / CELL), 0, count - 1);
  const cellAt = (id) => ((pixels[2 * id + 1] / CELL) | 0) * columns + ((pixels[2 * id] / CELL) | 0);
  const labels = new Map();
  // A position table's points form curves and clumps, which a label would cut into.
  const sparesPoints = Boolean(scene.colouring.key);
  const dotted = new Uint8Array(taken.length);
  if (sparesPoints) for (const id of scene.visible) dotted[cellAt(id)] = 1;

  function isFree(grid, left, top, right, bottom) {
    if (left < 0 || top < 0 || right > width || bottom > height) return false;
    const [first, last] = [cellOf(left, columns), cellOf(right, columns)];
    for (let row = cellOf(top, rows); row <= cellOf(bottom, rows); row++) {
      for (let column = first; column <= last; column++) if (grid[row * columns + column]) return false;
    }
    return true;
  }

  function take(left, top, right, bottom) {
    for (let row = cellOf(top, rows); row <= cellOf(bottom, rows); row++) {
      taken.fill(1, row * columns + cellOf(left, columns), row * columns + cellOf(right, columns) + 1);
    }
  }

  /** Try the right of the point, and with more `sides` its left, top and bottom. `gap` is then kept clear. */
  function offer(id, sides, gap) {
    if (labels.has(id)) return;
    const [x, y] = pixelOf(scene, id);
    const length = (tokens.widths[id] ||= context.measureText(tokens.labels[id]).width);
    const corners = [[x + 8, y - 5], [x - 8 - length, y - 5], [x - length / 2, y - 19], [x - length / 2, y + 9]];
    const clearOf = (grid) => ([left, top]) => isFree(grid, left, top, left + length, top + 10);
    const free = corners.slice(0, sides).filter(clearOf(taken));
    const corner = free.find(clearOf(dotted)) ?? (isChosen(scene, id) && free[0]);
    if (!corner) return;
    const [left, top] = corner;
    take(Math.min(left, x) - gap, top - gap, Math.max(left + length, x) + gap, top + 10 + gap);
    labels.set(id, { left, middle: top + 5, length });
  }

  for (const id of leading) if (isInView(scene, id)) offer(id, 4, 0);
  // In a crowd, labels keep apart so that the points show. As it thins they close up, until all have one.
  const gap = clamp(9 * Math.log2(others.length / 250), 0, 34);
  const tried = new Uint8Array(taken.length); // in a crowd, one try from each cell is enough
  for (let at = 0; at < others.length; at++) {
    const id = others[at];
    const cell = cellAt(id);
    if (gap && (taken[cell] || tried[cell])) continue;
    tried[cell] = 1;
    offer(id, gap && !sparesPoints ? 1 : 4, gap);
  }
  scene.labels = labels;
}

function paintLabels(scene) {
  const { context, labels, tokens, theme, hovered } = scene;
  Object.assign(context, { fillStyle: theme.ground, globalAlpha: 0.72 });
  for (const { left, middle, length } of labels.values()) {
    context.fillRect(left - 1, middle - LABEL_HEIGHT / 2, length + 2, LABEL_HEIGHT);
  }
  context.globalAlpha = 1;
  for (const [id, { left, middle }] of labels) {
    context.font = isChosen(scene, id) ? `bold ${theme.font}` : theme.font;
    context.fillStyle = id === hovered ? theme.accent : theme.ink;
    context.fillText(tokens.labels[id], left, middle);
  }
}

function paintMap(scene) {
  const { context, marks, theme } = scene;
  Object.assign(context, { font: theme.font, textBaseline: "middle" });
  locate(scene);
  const matches = scene.matches?.filter((id) => isInView(scene, id));
  const chosen = [marks.current, ...marks.pinned];
  // A search's matches come first. Once the crowd has thinned, the rest are named too.
  if (matches && scene.visible.length > MOST_DISCS / 4) placeLabels(scene, chosen, matches);
  else placeLabels(scene, [...chosen, ...(matches ?? []), ...marks.neighbours], scene.visible);
  paintPoints(scene, matches);
  // A speck is too small to tell which one a label names.
  if (!matches && scene.visible.length > MOST_DISCS) paintDiscs(scene, scene.labels.keys(), 2, () => theme.ink);
  paintMarks(scene);
  paintLabels(scene);
}

/** The token whose label or point is at a pixel, or null. A match is preferred to the faded points around it. */
function tokenAt(scene, [x, y]) {
  function nearest(ids, reach) {
    let [best, least] = [null, reach ** 2];
    for (let at = 0; at < ids.length; at++) {
      const distance = (scene.pixels[2 * ids[at]] - x) ** 2 + (scene.pixels[2 * ids[at] + 1] - y) ** 2;
      if (distance < least) [best, least] = [ids[at], distance];
    }
    return best;
  }
  for (const [id, { left, middle, length }] of scene.labels) {
    if (x >= left && x <= left + length && Math.abs(y - middle) <= LABEL_HEIGHT / 2) return id;
  }
  const { current, pinned, neighbours } = scene.marks;
  const marked = nearest([current, ...pinned, ...neighbours], 4) ?? nearest(scene.matches ?? [], 4);
  return marked ?? nearest(scene.visible, REACH);
}
