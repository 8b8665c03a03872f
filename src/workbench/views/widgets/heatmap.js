// The heatmap's controls. Pairs are [rows, columns] throughout, and a view is a [start, stop] for each.

const LARGEST_CELL = [44, 72]; // pixels, where zooming in ends
const STRIP = 64; // the greatest height of a row
const TRACE = 200; // the height of a vector, whose values are drawn as points above a band of colour
const MARKS = { nan: "NaN", inf: "Inf", peak: "largest" };
const HELP = "Drag or scroll to zoom · shift-drag to pan · double-click to reset";

function slider(spec, axis, moved) {
  const name = spec.labels[axis] || `axis ${axis}`;
  const input = make("input", "", { type: "range", min: -1, max: spec.shape[axis] - 1, "aria-label": name });
  const shown = make("output");
  const follow = () => (shown.textContent = input.value < 0 ? `all ${grouped(spec.shape[axis])}` : input.value);
  input.value = -1;
  input.oninput = () => (follow(), moved(axis, Number(input.value)));
  follow();
  return make("label", "wb-slider", {}, quiet(name), input, shown);
}

/** A vector's tile is four runs of one length. `values` has each cell's largest magnitude, as for a matrix. */
function vectorParts(data) {
  const count = data.length / 4;
  const [values, lows, highs, leastMagnitudes] = [0, 1, 2, 3].map((run) => data.subarray(run * count, (run + 1) * count));
  return { values, lows, highs, leastMagnitudes };
}

/** Everything for one array. Returns its element, and the function that redraws it. */
function heatmap(model, spec, preferences) {
  const axes = [null, null, ...spec.axes].slice(-2); // a vector has no row axis
  const size = axes.map((axis) => (axis === null ? 1 : spec.shape[axis]));
  const spare = spec.shape
    .map((_, axis) => axis)
    .filter((axis) => spec.slices && !axes.includes(axis) && spec.shape[axis] > 1);
  const titles = axes.map((axis) => (axis === null ? null : spec.labels[axis] || `axis ${axis}`));
  const isVector = size[0] === 1;
  const whole = () => size.map((length) => [0, length]);
  const at = {}; // the position on each spare axis that is not reduced
  const scene = { view: whole() };
  let overview = null;
  let tile = null;
  let drag = null;
  let pointer = null;
  let asked = "";
  let search = null; // the slices that Find goes through, its next step for each kind, and the kernel's counts

  const error = errorBanner();
  const canvas = make("canvas", "", { tabIndex: 0, role: "img", "aria-label": "heatmap" });
  const readout = make("span", "wb-readout");
  const legend = make("span", "wb-legend");
  const finders = Object.entries(MARKS).map(([kind, name]) => [kind, button(`Find ${name}`, () => findNext(kind))]);
  for (const [kind, find] of finders) find.hidden = kind !== "peak";
  const found = make("span", "wb-found wb-quiet");
  const reset = button("Reset", () => (canvas.focus({ preventScroll: true }), startAgain())); // it is about to be disabled
  const stop = button("Stop", () => ask(model, "stop"), { hidden: true });
  const absolute = button("Magnitude", null, { title: "Colour by magnitude alone" });
  absolute.onclick = () => ((preferences.magnitudes = !preferences.magnitudes), restyle());
  const sliders = spare.map((axis) => slider(spec, axis, hold));
  for (const each of sliders) each.addEventListener("input", endSearch);
  const tools = make("div", "wb-tools", {}, legend, found, stop, ...finders.map(([, find]) => find), absolute, reset);
  const foot = make("div", "wb-foot", {}, readout);
  const element = make("div", "", {}, tools, canvas, make("div", "wb-sliders", {}, ...sliders), foot, error.element);

  function restyle() {
    const [width, ratio] = [element.clientWidth, window.devicePixelRatio || 1];
    if (!width) return;
    const left = isVector ? 64 : 26 + 7 * String(size[0]).length;
    const height = Math.min(spec.height, isVector ? TRACE : STRIP * size[0]);
    scene.plot = { start: [10, left], size: [height, Math.max(width - left - 84, 40)] };
    Object.assign(canvas, { width: Math.round(width * ratio), height: Math.round((height + 46) * ratio) });
    canvas.style.height = `${height + 46}px`;
    scene.context = Object.assign(canvas.getContext("2d"), { font: FONT });
    scene.context.scale(ratio, ratio);
    Object.assign(scene, { ink: getComputedStyle(element).color, colours: palette(spec.colours, isDark(element)) });
    for (const each of new Set([overview, tile])) if (each) colour(each);
    absolute.setAttribute("aria-pressed", preferences.magnitudes);
    look(scene.view);
  }

  const colourCells = isVector ? colourVector : colourTile;
  const colour = (each) => (each.image = colourCells(each, scene.colours, preferences.magnitudes));
  const isWhole = (view) => view.every(([start, stop], side) => stop - start >= size[side]);

  /** Ask the kernel. A read that lasts says how far it is, and can be stopped. */
  function read(what, details) {
    const report = (text) => ((readout.textContent = text), (stop.hidden = false));
    return ask(model, what, details, report).finally(() => (stop.hidden = true));
  }

  const fetchTile = oneAtATime(async () => {
    const [rows, columns] = scene.view.map(([start, stop]) => [Math.floor(start), Math.ceil(stop)]);
    const wanted = { version: spec.version, at: { ...at }, cells: scene.plot.size, rows, columns };
    if (asked === JSON.stringify(wanted) || !element.isConnected) return;
    asked = JSON.stringify(wanted);
    canvas.setAttribute("aria-busy", true);
    try {
      const reply = await read("tile", wanted);
      const data = new (reply.wide ? Float64Array : Float32Array)(reply.data);
      tile = { ...reply, at: wanted.at, ...(isVector ? vectorParts(data) : { values: data }) };
      colour(tile);
      if (isWhole([rows, columns]) && JSON.stringify(at) === JSON.stringify(wanted.at)) overview = tile;
      describe();
      error.show("");
    } catch (failure) {
      error.show(failure.message);
    }
    canvas.setAttribute("aria-busy", false);
    draw();
  });

  /** The legend is of the part in view, and Find goes to what the whole holds. */
  function describe() {
    const kinds = ({ image }) => Object.entries(MARKS).filter(([kind]) => image.marks[kind].length);
    const key = ([kind, name]) => make("span", `wb-${kind}`, { style: `--wb-tone: ${spec.colours[kind]}` }, name);
    legend.replaceChildren(...kinds(tile).map(key));
    const seen = kinds(overview ?? tile).map(([kind]) => kind);
    const offered = [...Object.keys(MARKS).filter((kind) => seen.includes(kind) || search?.counts?.[kind]), "peak"];
    // A source that does not step knows one place only: that of the worst value.
    for (const [kind, find] of finders) find.hidden = spec.steps ? !offered.includes(kind) : kind !== offered[0];
  }

  function draw() {
    const { context, plot } = scene;
    context.clearRect(0, 0, element.clientWidth, plot.size[0] + 46);
    paintAxes(scene, isVector ? [null, titles[1]] : titles);
    if (tile) {
      const cells = isVector ? bandOf(scene) : scene;
      if (isVector) paintTrace(scene, tile, preferences.magnitudes);
      context.save();
      context.beginPath();
      context.rect(plot.start[1], plot.start[0], plot.size[1], plot.size[0]);
      context.clip();
      for (const each of new Set([overview, tile])) if (each) paintTile(cells, each);
      paintValues(cells, tile);
      if (spec.dividers) paintDividers(scene, axes.indexOf(spec.dividers.axis), spec.dividers.step);
      if (drag?.to && !drag.pans) {
        const box = [drag.from[1], drag.from[0], drag.to[1] - drag.from[1], drag.to[0] - drag.from[0]];
        Object.assign(context, { fillStyle: "rgba(128, 128, 128, 0.3)", strokeStyle: scene.ink }).fillRect(...box);
        context.strokeRect(...box);
      }
      context.restore();
      paintMarks(cells, tile);
      paintColourBar(scene, tile, preferences.magnitudes);
    }
    reset.disabled = isWhole(scene.view) && !Object.keys(at).length && error.element.hidden;
    say();
  }

  /** The read-out: the cell under the pointer, as the index that would read it in Python. */
  function say() {
    const cell =
      tile &&
      pointer?.map((pixel, side) => Math.floor((toPosition(scene, side, pixel) - tile.origin[side]) / tile.step[side]));
    const inside = cell?.every((index, side) => index >= 0 && index < tile.shape[side]);
    readout.classList.toggle("wb-quiet", !inside);
    if (!inside) return (readout.textContent = tile || !error.element.hidden ? HELP : `Reading ${spec.size}…`);
    const index = spec.shape
      .map((length, axis) => {
        const side = axes.indexOf(axis);
        if (side < 0) return String(tile.at[axis] ?? (length > 1 ? ":" : 0));
        const start = tile.origin[side] + cell[side] * tile.step[side];
        return tile.step[side] > 1 ? `${start}:${Math.min(start + tile.step[side], length)}` : String(start);
      })
      .join(", ");
    const value = tile.values[cell[0] * tile.shape[1] + cell[1]];
    const subject = spec.complex ? `abs([${index}])` : `[${index}]`;
    const text = (number) => valueText(number, tile.wide ? 15 : 7);
    let said = `peaks at ${text(value)}`;
    if (!index.includes(":")) said = `= ${text(value)}`;
    else if (!Number.isFinite(value)) said = `holds ${text(value)}`;
    else if (isVector) said = `runs from ${text(tile.lows[cell[1]])} to ${text(tile.highs[cell[1]])}`;
    readout.textContent = `${subject} ${said}`;
  }

  const shortest = (side) =>
    clamp((scene.plot.size[side] / LARGEST_CELL[side]) * spec.finest[side], 1, size[side]);

  function look(view) {
    scene.view = view.map(([start, stop], side) => {
      const length = clamp(stop - start, shortest(side), size[side]);
      const first = clamp((start + stop - length) / 2, 0, size[side] - length);
      return [first, first + length];
    });
    draw();
    fetchTile();
  }

  /** Zoom about a pixel. Going in, the more crowded side goes first, so that a long thin matrix opens out. */
  function zoom(factor, about = scene.plot.start.map((start, side) => start + scene.plot.size[side] / 2)) {
    const crowding = scene.view.map(([start, stop], side) => (stop - start) / shortest(side));
    look(
      scene.view.map(([start, stop], side) => {
        const target = factor > 1 ? crowding[side] * factor : clamp(Math.max(...crowding) * factor, 1, crowding[side]);
        const [fixed, scale] = [toPosition(scene, side, about[side]), target / crowding[side]];
        return [fixed + (start - fixed) * scale, fixed + (stop - fixed) * scale];
      }),
    );
  }

  function pan(view, shares) {
    look(view.map(([start, stop], side) => [start, stop].map((end) => end + shares[side] * (stop - start))));
  }

  function hold(axis, position) {
    if (position < 0) delete at[axis];
    else at[axis] = position;
    overview = null;
    fetchTile();
  }

  function moveSliders(positionOn) {
    spare.forEach((axis, place) => {
      const input = sliders[place].querySelector("input");
      input.value = positionOn(axis);
      input.oninput();
    });
  }

  function startAgain() {
    asked = ""; // a tile that failed is asked for again
    endSearch();
    look(whole());
    moveSliders(() => -1);
  }

  function endSearch() {
    search = null;
    found.textContent = "";
  }

  /** Each press goes to the next one, among the slices that were in view at the first press. */
  async function findNext(kind) {
    const current = (search ??= { at: { ...at }, steps: { nan: 0, inf: 0, peak: 0 } });
    const wanted = { version: spec.version, at: current.at, kind, step: current.steps[kind]++ };
    try {
      const { index, rank, counts } = await read("peak", wanted);
      if (current !== search) return;
      search.counts = counts;
      if (counts && kind === "peak") found.textContent = `largest finite, number ${rank + 1}`;
      else if (counts) found.textContent = `${MARKS[kind]} ${grouped(rank + 1)} of ${grouped(counts[kind])}`;
      const centre = axes.map((axis) => (index[axis] ?? 0) + 0.5);
      look(centre.map((middle) => [middle, middle]));
      moveSliders((axis) => index[axis]);
      pointer = centre.map((middle, side) => toPixel(scene, side, middle));
      say();
    } catch (failure) {
      error.show(failure.message);
    }
  }

  function place(event) {
    const { top, left } = canvas.getBoundingClientRect();
    return [event.clientY - top, event.clientX - left];
  }
  const inPlot = (point) =>
    point.every(
      (pixel, side) => pixel >= scene.plot.start[side] && pixel < scene.plot.start[side] + scene.plot.size[side],
    );

  canvas.onpointerdown = (event) => {
    if (event.button > 1) return;
    drag = { from: place(event), view: scene.view, pans: event.shiftKey || event.button === 1 };
    canvas.setPointerCapture(event.pointerId);
  };
  keepPresses(canvas);
  canvas.onpointermove = (event) => {
    pointer = inPlot(place(event)) ? place(event) : null;
    if (!drag) return say();
    drag.to = place(event);
    if (drag.pans)
      pan(
        drag.view,
        drag.from.map((pixel, side) => (pixel - drag.to[side]) / scene.plot.size[side]),
      );
    else draw();
  };
  canvas.onpointerup = canvas.onpointercancel = () => {
    const { from, to, pans } = drag ?? {};
    drag = null;
    if (!to || pans) return;
    // A drag along one side only leaves the other as it is.
    look(
      scene.view.map((span, side) => {
        const ends = [from[side], to[side]].sort((a, b) => a - b);
        return ends[1] - ends[0] < 5 ? span : ends.map((end) => clamp(toPosition(scene, side, end), ...span));
      }),
    );
  };
  canvas.onpointerleave = () => ((pointer = null), say());
  canvas.ondblclick = () => look(whole());
  canvas.addEventListener(
    "wheel",
    (event) => {
      // A notebook that is being scrolled past the heatmap goes on scrolling.
      const passing = event.timeStamp - preferences.scrolledAt < 300 || (event.deltaY > 0 && isWhole(scene.view));
      if (passing || !inPlot(place(event))) return;
      event.preventDefault();
      zoom(2 ** clamp((event.deltaY * (event.deltaMode ? 30 : 1)) / 200, -1, 1), place(event));
    },
    { passive: false },
  );
  const nudge =
    (...shares) =>
    () =>
      pan(scene.view, shares);
  onKeys(canvas, {
    ArrowUp: nudge(-0.2, 0),
    ArrowDown: nudge(0.2, 0),
    ArrowLeft: nudge(0, -0.2),
    ArrowRight: nudge(0, 0.2),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: () => look(whole()),
  });
  return { element, restyle };
}

function render({ model, el }) {
  const root = frame("wb-heatmap");
  const preferences = { magnitudes: false, scrolledAt: -Infinity }; // these outlast a change of array
  let current = null;

  function rebuild() {
    const spec = model.get("_spec");
    current = spec.shape ? heatmap(model, spec, preferences) : null;
    root.replaceChildren(...(current ? [current.element] : []));
    current?.restyle();
  }

  const noteScroll = (event) => event.target.contains(root) && (preferences.scrolledAt = event.timeStamp);
  window.addEventListener("scroll", noteScroll, true);
  el.append(root);
  const stop = onRestyle(root, () => current?.restyle());
  model.on("change:_spec", rebuild);
  rebuild();
  return () => (stop(), window.removeEventListener("scroll", noteScroll, true));
}

export default { render: inNotebook(render) };
