"""The embedding explorer's map of all rows, in real JupyterLab."""

import numpy as np
import pytest

from tests import needs

expect = needs.package("playwright.sync_api").expect

# Note the labels of the canvas's last frame, each with a pixel that lies in it.
WATCH_LABELS = """(canvas) => {
    const context = canvas.getContext("2d");
    const { clearRect, fillText } = context;
    context.clearRect = (...box) => ((canvas.labels = {}), clearRect.apply(context, box));
    context.fillText = (text, x, y) => ((canvas.labels[text] = { x: x + 4, y }), fillText.call(context, text, x, y));
}"""
NEXT_LABELS = """async (canvas) => {
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    return canvas.labels;
}"""


def test_zoom_the_map_and_click_a_token(notebook):
    needs.package("openTSNE")
    output = notebook.run("emb = wb.example().embeddings(); explorer = emb.explore(' red'); explorer")
    part, current = output.locator(".wb-vocabulary"), output.locator(".wb-token")
    canvas, count = part.locator("canvas"), part.locator(".wb-count")
    expect(count).to_have_text("512 of 512 in view")
    expect(part).to_contain_text("two components")
    canvas.evaluate(WATCH_LABELS)
    part.get_by_role("button", name="t-SNE").click()
    expect(part).to_contain_text("alike by cosine")
    canvas.scroll_into_view_if_needed()
    notebook.screenshots("map", part)

    far = canvas.evaluate(NEXT_LABELS)
    canvas.hover(position=far["␣red"])
    expect(part.locator(".wb-readout")).to_contain_text("␣red")
    notebook.page.wait_for_timeout(350)  # just after a scroll, the wheel is still the notebook's
    for _ in range(2):
        notebook.page.mouse.wheel(0, -200)
    expect(count).not_to_have_text("512 of 512 in view")
    part.get_by_role("button", name="Current").click()
    canvas.press("+")
    near = canvas.evaluate(NEXT_LABELS)
    token = min(near.keys() - far.keys())
    canvas.click(position=near[token])
    expect(current).to_have_text(token)
    assert notebook.value("emb.token(explorer.selected)") == token

    box, before = canvas.bounding_box(), canvas.evaluate(NEXT_LABELS)["␣red"]
    notebook.page.mouse.move(box["x"] + 100, box["y"] + 100)
    notebook.page.mouse.down()
    notebook.page.mouse.move(box["x"] + 130, box["y"] + 100)
    notebook.page.mouse.up()
    assert canvas.evaluate(NEXT_LABELS)["␣red"]["y"] == pytest.approx(before["y"], abs=15)
    assert canvas.evaluate(NEXT_LABELS)["␣red"]["x"] != before["x"]
    assert notebook.value("emb.token(explorer.selected)") == token  # a drag is no click

    find = part.get_by_label("find on the map")
    find.fill("king")
    find.press("Enter")
    expect(current).to_have_text("␣king")
    expect(output.get_by_label("search")).to_have_value("king")
    expect(count).to_contain_text("1 found")
    canvas.click()  # the point at the centre
    assert notebook.value("emb.token(explorer.selected)") == "␣king"
    assert "␣king" in canvas.evaluate(NEXT_LABELS)
    part.get_by_role("button", name="All").click()
    expect(count).to_contain_text("512 of 512 in view")


# The same for the discs: the colour of each.
WATCH_DISCS = """(canvas) => {
    const context = canvas.getContext("2d");
    const { clearRect, arc } = context;
    context.clearRect = (...box) => ((canvas.discs = []), clearRect.apply(context, box));
    context.arc = (...circle) => (canvas.discs.push(context.fillStyle), arc.apply(context, circle));
}"""
INKED_PIXELS = """(canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Uint32Array(data.buffer).filter(Boolean).length;
}"""
ROWS = "rows = np.random.default_rng(0).normal(size=(13, 8))\n"


def drawn_map(output):
    part = output.locator(".wb-vocabulary")
    expect(part.locator(".wb-count")).to_contain_text("in view")
    return part, part.locator("canvas")


def redraw(canvas):
    canvas.press("0")
    canvas.evaluate(NEXT_LABELS)


@pytest.mark.parametrize(
    ("grid", "key"),
    [(None, "position (row of the table)012"), ((3, 4), "place in the picture0,02,3extra")],
)
def test_a_position_table_has_the_colours_of_its_plot(notebook, grid, key):
    output = notebook.run(ROWS + f"emb = wb.open({{'wpe.weight': rows}}).embeddings(grid={grid}); emb.explore()")
    part, canvas = drawn_map(output)
    expect(part.locator(".wb-foot")).to_contain_text(key)
    expect(part.locator(".wb-places img")).to_be_visible()
    canvas.evaluate(WATCH_DISCS)
    redraw(canvas)
    notebook.screenshots("map-of-patches" if grid else "map-of-positions", part)
    on_the_map = [list(bytes.fromhex(colour[1:])) for colour in canvas.evaluate("(canvas) => canvas.discs")[:13]]

    notebook.run("dots = emb.project().plot().axes[0].collections")
    in_the_plot = notebook.value("[colour[:3].tolist() for each in dots[::-1] for colour in each.get_facecolors()]")
    np.testing.assert_allclose(on_the_map, np.multiply(in_the_plot, 255), atol=3)  # matplotlib's ramp has 256 steps


def test_the_map_is_never_blank_as_it_is_resized(notebook):
    _, canvas = drawn_map(notebook.run(ROWS + "wb.open({'w': rows}).embeddings().explore()"))
    # This observer is called after the map's own, and just before the frame is shown.
    inked = canvas.evaluate(
        f"""(canvas) => new Promise((resolve) => {{
            new ResizeObserver(() => resolve(({INKED_PIXELS})(canvas))).observe(canvas);
            canvas.style.width = "400px";
        }})"""
    )
    assert inked > 0


def test_a_row_with_no_place_says_so_and_has_no_lines(notebook):
    needs.package("openTSNE")
    output = notebook.run(ROWS + "rows[0] = 0; explorer = wb.open({'w': rows}).embeddings().explore(0); explorer")
    part, canvas = drawn_map(output)
    output.get_by_label("metric").select_option("euclidean")  # by which a zero row has neighbours
    expect(output.get_by_role("grid", name="neighbours").locator(".wb-rows .wb-row").first).to_be_visible()
    part.get_by_role("button", name="t-SNE").click()
    expect(part).to_contain_text("1 row left out")
    canvas.evaluate("(canvas) => void (canvas.getContext('2d').lineTo = () => (canvas.hasLines = true))")
    redraw(canvas)
    assert not canvas.evaluate("(canvas) => canvas.hasLines")
    expect(part.locator(".wb-readout")).to_contain_text("0, has no place on this map")
    expect(part.get_by_role("button", name="Current")).to_be_disabled()


def test_work_goes_on_until_the_last_view_is_removed(notebook):
    notebook.run(
        ROWS + "import threading\n"
        "emb = wb.open({'w': rows}).embeddings(); explorer = emb.explore(); widget = explorer._vocabulary_map"
    )
    views = [notebook.run("explorer") for _ in range(2)]
    for view in views:
        drawn_map(view)
    notebook.run("held = threading.Event(); emb._whole_map = lambda *_: held.wait(60); explorer.show_map('tsne')")
    expect(views[0].locator(".wb-working")).to_be_visible()
    for cell, left, making in ((-2, 1, "tsne"), (-3, 0, "")):
        notebook.page.evaluate("(cell) => panel.content.widgets.at(cell).model.outputs.clear()", cell)
        expect(notebook.page.locator(".wb-vocabulary")).to_have_count(left)
        assert notebook.value("widget._status['making']") == making
    notebook.run("held.set()")
