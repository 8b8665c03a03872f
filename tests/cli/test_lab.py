from pathlib import Path

from workbench.cli import lab


def test_copies_are_added_and_updated_but_edits_are_never_lost(tmp_path):
    shipped, folder = [tmp_path / name for name in ("a.ipynb", "b.ipynb", "c.ipynb")], tmp_path / "new" / "mine"
    for path in shipped:
        path.write_text(f"old {path.stem}")
    lab.copy_notebooks(shipped, folder)
    (folder / "a.ipynb").write_text("edited")
    (folder / "c.ipynb").unlink()
    for path in shipped:
        path.write_text(f"new {path.stem}")
    for _ in range(2):
        lab.copy_notebooks(shipped, folder)
    assert [(folder / path.name).read_text() for path in shipped] == ["edited", "new b", "new c"]


def test_a_file_that_was_there_before_is_left_alone(tmp_path):
    (tmp_path / lab.TOUR).write_text("mine")
    lab.copy_notebooks(lab.shipped_notebooks(), tmp_path)
    assert (tmp_path / lab.TOUR).read_text() == "mine"


def test_jupyter_gets_its_own_arguments_and_keeps_its_defaults():
    command = lab.jupyter_command(Path("here"), ["--port", "8890"])
    assert command[-2:] == ["--port", "8890"]
    assert any(word.endswith(lab.TOUR) for word in command)
    assert not any(setting in word for word in command[1:] for setting in ("token", "ip=", "password"))


def test_no_option_is_given_twice():
    theirs = ["--notebook-dir=/data", "--allow-root"]
    assert lab.jupyter_command(Path("here"), theirs)[3:] == theirs
