"""The embedding explorer's map of all rows, in real JupyterLab."""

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
