from tests import needs


def test_a_click_shows_the_difference(notebook):
    expect = needs.package("playwright.sync_api").expect
    notebook.screenshots(
        "diff", notebook.run('changes = wb.diff(wb.example(), wb.example("tiny-llama-tuned")); changes')
    )
    output = notebook.run("explorer = changes.explore(); explorer")
    output.get_by_text("model.layers.4.self_attn.v_proj.weight").click()
    expect(output.get_by_text("The heatmap shows b − a.")).to_be_visible()
    assert notebook.value("explorer.current") == "model.layers.4.self_attn.v_proj.weight"
    notebook.screenshots("diff-explorer", output)
