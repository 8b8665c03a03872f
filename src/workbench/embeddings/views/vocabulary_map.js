// The controls of the map of every row. A view has the point at its centre, and a scale in pixels for the whole map.

const METHODS = { pca: "PCA", tsne: "t-SNE" };
const MOST_ZOOM = 10_000; // the coordinates are float32
const AROUND_A_TOKEN = 40; // points that stay in view on going to a token
const HELP = "Scroll to zoom · drag to pan · click a point to go to it";

/** The kernel's reply to "tokens", unpacked. Words get their labels first, and of those the lower, commoner ids. */
function readTokens({ count, kinds: names, data }) {
  const kinds = new Uint8Array(data, 0, count);
  const labels = new TextDecoder("utf-8", { ignoreBOM: true }).decode(new Uint8Array(data, count)).split("\n");
  const [words, longPieces, others, flagged] = [[], [], [], []];
  labels.forEach((label, id) => {
    if (kinds[id] === names.length - 1) flagged.push(id);
    else if (!/^␣?\p{L}{5,}$/u.test(label)) others.push(id);
    else (label.startsWith("␣") ? words : longPieces).push(id);
  });
  const present = new Set(kinds);
  return {
    labels,
    order: Int32Array.from(words.concat(longPieces, others, flagged)),
    widths: new Float32Array(count),
    colouring: {
      palette: names.map(([, colour]) => colour),
      shades: kinds,
      kinds: present.size > 1 ? names.filter((_, kind) => present.has(kind)) : [],
    },
  };
}

/** A position table's colours as a small picture, between the names of its first and last cells. */
function positionKey({ title, picture, ends: [first, last] }) {
  const [width, height] = [picture[0].length, picture.length];
  const cells = make("canvas", "", { width, height });
  const context = cells.getContext("2d");
  picture.forEach((row, y) => row.forEach((colour, x) => ((context.fillStyle = colour), context.fillRect(x, y, 1, 1))));
  const image = make("img", "", { src: cells.toDataURL(), alt: `colours from ${first} to ${last}` });
  return make("span", `wb-places ${height > 1 ? "wb-patches" : ""}`, {}, title, quiet(first), image, quiet(last));
}

function legendOf({ key, kinds }) {
  const dots = kinds.map(([name, colour]) => make("span", "wb-kind", { style: `--wb-tone: ${colour}` }, name));
  return key ? [positionKey(key), ...dots] : dots;
}

function readTheme(canvas) {
  const style = getComputedStyle(canvas);
  const named = (name) => style.getPropertyValue(`--wb-${name}`).trim();
  const colours = { accent: named("accent"), match: named("second"), pinned: named("ok") };
  return { ...colours, ink: style.color, ground: style.backgroundColor, font: `12px ${named("mono")}` };
}

/** The canvas, with zooming, panning and pointing. `pick` hears of a click, and `drawn` of each frame. */
function mapCanvas(scene, pick, drawn) {
  const canvas = make("canvas", "", { tabIndex: 0, role: "img", "aria-label": "map of all rows" });
  let [zoom, centre, extent] = [1, [0, 0], [1, 1]];
  let drag = null;
  let waiting = false;
  let scrolledAt = -Infinity;

  const wholeScale = () => Math.min(Math.max(scene.width - 60, 1) / extent[0], (scene.height - 40) / extent[1]);

  function drawNow() {
    if (!scene.points || !scene.width) return;
    scene.view = { x: centre[0], y: centre[1], scale: zoom * wholeScale() };
    paintMap(scene);
    drawn();
  }

  function draw() {
    if (waiting) return;
    waiting = true;
    requestAnimationFrame(() => ((waiting = false), drawNow()));
  }

  function look(newZoom, newCentre) {
    zoom = clamp(newZoom, 1, MOST_ZOOM);
    centre = newCentre.map((place, side) => clamp(place, -extent[side] / 2, extent[side] / 2));
    hover(null);
    draw();
  }

  /** From the canvas's centre to a pixel, in the map's units, at a zoom. */
  const offset = ([x, y], at) => [x - scene.width / 2, scene.height / 2 - y].map((far) => far / at / wholeScale());

  function zoomBy(factor, about = [scene.width / 2, scene.height / 2]) {
    const wanted = clamp(zoom * factor, 1, MOST_ZOOM);
    const [before, after] = [offset(about, zoom), offset(about, wanted)];
    look(wanted, wanted === 1 ? [0, 0] : centre.map((place, side) => place + before[side] - after[side]));
  }

  function panBy(across, down) {
    const scale = zoom * wholeScale();
    look(zoom, [centre[0] + across / scale, centre[1] - down / scale]);
  }

  const placeOf = (id) => Array.from(scene.points.subarray(2 * id, 2 * id + 2));

  /** Zoom in on a token until its surroundings can be read. */
  function goTo(id) {
    if (!isPlaced(scene, id)) return;
    const [x, y] = placeOf(id);
    const from = (other) => Math.hypot(scene.points[2 * other] - x, scene.points[2 * other + 1] - y);
    const distances = Float32Array.from(scene.order, from).filter((distance) => distance > 0).sort();
    const radius = distances[AROUND_A_TOKEN] ?? Infinity;
    look(Math.min(scene.width, scene.height) / 2 / radius / wholeScale(), [x, y]);
  }

  /** A token that was chosen elsewhere is brought into view. */
  function follow(id) {
    if (isPlaced(scene, id) && scene.view && !isInView(scene, id)) look(zoom, placeOf(id));
  }

  function setPoints(points) {
    const { order } = scene.tokens;
    Object.assign(scene, { points, order, view: null, pixels: new Float32Array(points.length), inView: order.slice() });
    const reach = (side) => order.reduce((most, id) => Math.max(most, points[2 * id + side] || 0), 1e-3);
    extent = [2 * reach(0), 2 * reach(1)];
    look(1, [0, 0]);
  }

  function restyle() {
    const [width, height, ratio] = [canvas.clientWidth, canvas.clientHeight, window.devicePixelRatio || 1];
    if (!width) return;
    Object.assign(canvas, { width: Math.round(width * ratio), height: Math.round(height * ratio) });
    const [context, image] = [canvas.getContext("2d"), new ImageData(canvas.width, canvas.height)];
    context.scale(ratio, ratio);
    Object.assign(scene, { width, height, ratio, context, image, theme: readTheme(canvas) });
    drawNow(); // sizing a canvas wipes it, and this frame is about to be shown
  }

  function hover(id) {
    canvas.classList.toggle("wb-pointing", id !== null);
    if (id !== scene.hovered) ((scene.hovered = id), draw());
  }

  const pixel = (event) => [event.offsetX, event.offsetY];
  const under = (event) => (scene.view ? tokenAt(scene, pixel(event)) : null);
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    drag = { from: pixel(event), moved: false };
    canvas.setPointerCapture(event.pointerId);
  };
  keepPresses(canvas);
  canvas.onpointermove = (event) => {
    if (!drag) return hover(under(event));
    const moves = pixel(event).map((now, side) => drag.from[side] - now);
    if (!drag.moved && Math.hypot(...moves) < 4) return; // a click may wobble
    drag = { from: pixel(event), moved: true };
    panBy(...moves);
  };
  canvas.onpointerup = (event) => {
    const id = drag && !drag.moved ? under(event) : null;
    drag = null;
    if (id !== null) pick(id);
  };
  canvas.onpointercancel = () => (drag = null);
  canvas.onpointerleave = () => hover(null);

  function onWheel(event) {
    // A notebook that is being scrolled past the map goes on scrolling.
    if (!scene.view || event.timeStamp - scrolledAt < 300 || (event.deltaY >= 0 && zoom === 1)) return;
    event.preventDefault();
    zoomBy(2 ** -clamp((event.deltaY * (event.deltaMode ? 30 : 1)) / 200, -1, 1), pixel(event));
  }
  canvas.addEventListener("wheel", onWheel, { passive: false });
  const noteScroll = (event) => event.target.contains(canvas) && (scrolledAt = event.timeStamp);
  window.addEventListener("scroll", noteScroll, true);

  const reset = () => look(1, [0, 0]);
  onKeys(canvas, {
    ArrowUp: () => panBy(0, -80),
    ArrowDown: () => panBy(0, 80),
    ArrowLeft: () => panBy(-80, 0),
    ArrowRight: () => panBy(80, 0),
    "+": () => zoomBy(2),
    "=": () => zoomBy(2),
    "-": () => zoomBy(0.5),
    0: reset,
  });
  const stopRestyling = onRestyle(canvas, restyle);
  const close = () => (stopRestyling(), window.removeEventListener("scroll", noteScroll, true));
  return { canvas, draw, zoomBy, reset, goTo, follow, setPoints, close };
}

function render({ model, el }) {
  const scene = { hovered: null };
  const [error, failure] = [errorBanner(), errorBanner()]; // of a request, and of making a map
  const act = (what, details) => error.watch(ask(model, what, details));
  const [note, count, legend] = [quiet(), make("span", "wb-count wb-quiet"), make("div", "wb-foot")];
  const readout = make("div", "wb-readout wb-quiet", {}, HELP);
  const map = mapCanvas(scene, (token) => act("select", { token }), describe);

  const box = make("input", "", { type: "search", spellcheck: false, "aria-label": "find on the map" });
  box.placeholder = "Find on the map; Enter goes there";
  let enter = false;
  const search = oneAtATime(async () => {
    const wanted = { text: box.value, enter };
    const arrive = ({ current, isFound }) => wanted.enter && isFound && map.goTo(current);
    await error.watch(ask(model, "find", wanted).then(arrive));
  });
  box.oninput = () => ((enter = false), search());
  onKeys(box, { Enter: () => ((enter = true), search()) });

  const methods = Object.entries(METHODS).map(([method, name]) => [method, button(name, () => act("show", { method }))]);
  const toCurrent = button("Current", () => map.goTo(scene.marks.current), { title: "Zoom in on the current token" });
  const zoomButtons = [
    button("+", () => map.zoomBy(2), { "aria-label": "zoom in" }),
    button("−", () => map.zoomBy(0.5), { "aria-label": "zoom out" }),
    toCurrent,
    button("All", map.reset, { title: "Show the whole map" }),
  ];
  const progress = make("span");
  const stop = button("Stop", () => (map.canvas.focus({ preventScroll: true }), act("stop"))); // it is about to hide
  const working = make("div", "wb-working", { hidden: true }, progress, stop);
  const buttons = (each) => make("div", "wb-buttons", {}, ...each);
  const parts = [
    make("div", "wb-caption", {}, make("b", "", {}, "Map of all rows"), " ", note),
    make("div", "wb-bar", {}, box, buttons(methods.map(([, each]) => each)), buttons(zoomButtons)),
    failure.element,
    make("div", "wb-stage", {}, map.canvas, working),
  ];
  el.append(frame("wb-vocabulary tex2jax_ignore mathjax_ignore", ...parts, legend, readout, error.element));

  function describe() {
    const { hovered, tokens, marks, matches, visible } = scene;
    const matching = matches ? `${grouped(matches.length)} found · ` : "";
    count.textContent = `${matching}${grouped(visible.length)} of ${grouped(tokens.labels.length)} in view`;
    readout.classList.toggle("wb-quiet", hovered === null);
    toCurrent.disabled = !isPlaced(scene, marks.current);
    const named = (id) => make("bdi", "", {}, tokens.labels[id]); // a token may run from right to left
    if (hovered !== null) readout.replaceChildren(named(hovered), `  (id ${hovered})`);
    else if (!toCurrent.disabled) readout.replaceChildren(HELP);
    else readout.replaceChildren("The current row, ", named(marks.current), ", has no place on this map");
  }

  let loaded = "";
  const load = oneAtATime(async () => {
    const method = model.get("_status").shown;
    if (method === loaded) return;
    scene.tokens ??= readTokens(await ask(model, "tokens"));
    const reply = await ask(model, "points", { method });
    loaded = method;
    note.textContent = reply.note;
    scene.colouring = reply.positions ?? scene.tokens.colouring;
    legend.replaceChildren(...legendOf(scene.colouring), count);
    map.setPoints(new Float32Array(reply.data));
    for (const [each, element] of methods) element.setAttribute("aria-pressed", each === method);
  });

  function showStatus() {
    const status = model.get("_status");
    working.hidden = !status.making;
    progress.textContent = `${METHODS[status.making]} · ${status.progress}`;
    failure.show(status.error);
    for (const [, element] of methods) element.disabled = Boolean(status.making) && !status.shown;
    if (status.shown !== loaded) error.watch(load());
  }

  function showMarks() {
    const before = scene.marks?.current;
    scene.marks = model.get("_marks");
    if (scene.marks.current !== before) map.follow(scene.marks.current);
    map.draw();
  }

  function showFound() {
    const { text, ids } = model.get("_found");
    scene.matches = ids ? new Int32Array(ids.buffer.slice(ids.byteOffset, ids.byteOffset + ids.byteLength)) : null;
    if (document.activeElement !== box) box.value = text ?? "";
    map.draw();
  }

  for (const [trait, show] of Object.entries({ _marks: showMarks, _found: showFound, _status: showStatus })) {
    model.on(`change:${trait}`, show);
    show();
  }
  const { shown, making } = model.get("_status");
  if (!shown && !making) act("show", { method: "pca" });
  return map.close;
}

/** Called once for each widget, which may be shown in several places. */
export default function () {
  let views = 0;
  function renderCounted({ model, el }) {
    const close = render({ model, el });
    views++;
    return () => {
      close();
      views--;
      if (!views && model.get("_status").making === "tsne") ask(model, "stop"); // its cell was run again, or cleared
    };
  }
  return { render: inNotebook(renderCounted) };
}
