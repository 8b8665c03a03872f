"""Takes the README's picture, only when named: `WORKBENCH_SCREENSHOT_SCALE=1.5 pytest tests/browser/screenshot.py`."""

from PIL import Image

from tests import needs

PICTURE = needs.ROOT / "docs" / "images" / "explorer.png"


def test_take_the_picture(notebook):
    needs.hub()
    notebook.resize(1240, 1300)
    output = notebook.run('wb.open("hf://HuggingFaceTB/SmolLM2-135M-Instruct").explore()')
    output.get_by_label("name", exact=True).fill("self_attn")
    output.get_by_text("120 of 272").wait_for()
    output.get_by_role("gridcell", name="model.layers.0.self_attn.q_proj.weight").click()
    output.locator("canvas[aria-busy=false]").hover(position={"x": 330, "y": 150})
    output.locator(".wb-profile").last.wait_for()
    PICTURE.parent.mkdir(exist_ok=True)
    box = notebook.page.locator(".jp-Cell").last.bounding_box()
    notebook.page.screenshot(path=PICTURE, clip=box | {"x": box["x"] + 20, "width": box["width"] - 16})
    with Image.open(PICTURE) as image:
        image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(PICTURE, optimize=True)
    assert PICTURE.stat().st_size < 600_000
    notebook.screenshots("smollm2", output)
