"""The embedding explorer and the number-format widget, in real JupyterLab."""

from tests import needs

expect = needs.package("playwright.sync_api").expect
AWKWARD = ["<s>", "$x$", "$y$", "\n", "北京", "<img src=x onerror=window.broken=1>"]


def listed(output, noun):
    return output.get_by_role("grid", name=f"{noun}s").locator(".wb-rows .wb-row")


def test_search_for_a_token_and_click_a_neighbour(notebook):
    output = notebook.run("emb = wb.example().embeddings(); explorer = emb.explore(); explorer")
    current = output.locator(".wb-token")
    output.get_by_label("search").fill("kin")
    expect(listed(output, "token")).to_have_count(2)
    listed(output, "token").filter(has_text="␣king").click()
    expect(current).to_have_text("␣king")
    output.get_by_role("button", name="Pin", exact=True).click()

    expect(listed(output, "neighbour").first).to_contain_text("␣queen")
    neighbours = output.get_by_role("grid", name="neighbours")
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        neighbours.press(key)
    expect(listed(output, "neighbour").nth(1)).to_have_attribute("aria-selected", "true")
    assert notebook.value("emb.token(explorer.selected)") == "␣king"
    neighbours.press("ArrowUp")
    neighbours.press("Enter")
    expect(current).to_have_text("␣queen")
    expect(listed(output, "neighbour").filter(has_text="␣king")).to_have_count(1)
    expect(output.locator(".wb-chip")).to_have_count(2)
    assert notebook.value("explorer.selection['token'].tolist()") == ["␣queen", "␣king"]

    output.get_by_text("Its 128 numbers").click()
    expect(output.locator(".wb-numbers > span").nth(5)).to_have_text(
        "5" + notebook.value("f'{emb[\" queen\"][5]:.4g}'")
    )
    expect(output.locator(".wb-heatmap canvas")).to_have_attribute("aria-busy", "false")
    notebook.screenshots("embeddings", output)

    output.locator(".wb-map").get_by_label("␣girl", exact=True).locator("circle").click()
    expect(current).to_have_text("␣girl")
    output.get_by_role("button", name="Back").click()
    expect(current).to_have_text("␣queen")
    output.get_by_label("search").fill("#2")
    output.get_by_label("search").press("Enter")
    expect(current).to_have_text("<|im_end|>")
    assert notebook.value("explorer.selected") == 2


def test_awkward_tokens_stay_text(notebook):
    notebook.run(f"emb = wb.open({{'w': np.eye(6) + 1}}).embeddings(tokenizer={AWKWARD!r})")
    shown = [token.replace("\n", r"\n").replace(" ", "␣") for token in AWKWARD]
    outputs = [notebook.run(code) for code in ("emb", "emb.table", "emb.similarity(range(6))", "emb.explore()")]
    # Once a formula in a later cell is typeset, MathJax has been over these outputs too.
    expect(notebook.run("from IPython.display import HTML; HTML('$z$')").locator("mjx-container")).to_be_visible()
    for output in outputs:
        for token in shown:
            expect(output.get_by_text(token, exact=True).first).to_be_visible()
        expect(output.locator("mjx-container, s, img")).to_have_count(0)
    assert notebook.page.evaluate("window.broken") is None


def test_flip_a_bit_of_a_number(notebook):
    output = notebook.run(
        "from workbench import NumberFormats\n"
        "widget = NumberFormats(np.random.default_rng(0).normal(0, 0.1, 32), 2).explore(); widget"
    )
    number = output.get_by_label("number", exact=True)
    expect(number).to_be_visible()
    notebook.screenshots("number-formats", output)
    notebook.resize(620)
    notebook.screenshots("number-formats-narrow", output)
    assert output.locator(".wb-table").evaluate("(table) => table.scrollWidth <= table.clientWidth")
    number.fill("1.5")
    number.press("Enter")
    bits = output.locator("[data-format=float16]")
    expect(bits).to_have_text("0011111000000000")
    bits.locator("[data-flipped]").nth(7).click()
    expect(number).to_have_value("1.75")
    assert notebook.value("widget.formats.value") == 1.75
    number.fill("-9")  # now the block's largest value, which sets the scale
    number.press("Enter")
    code = output.locator("[data-format=Q4_0]")
    expect(code).to_have_text("0000")
    code.locator("[data-flipped]").nth(1).click()
    expect(code).to_have_text("0100")
    expect(number).to_have_value("-4.5")
    expect(output).to_contain_text("Q4_0 keeps the block's scale")
    number.fill("many")
    number.press("Enter")
    expect(output.get_by_role("alert")).to_contain_text("Give a number")
