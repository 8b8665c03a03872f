import json

import pytest
from safetensors.numpy import save_file

from tests.models.shapes import arrays, llama, renamed
from workbench.cli import main


def test_exit_status_text_and_json(tmp_path, capsys):
    good, bad = (str(tmp_path / f"{name}.safetensors") for name in ("good", "bad"))
    save_file(arrays(llama()), good)
    save_file(arrays(renamed(llama(), ("", "module."))), bad)
    assert main(["diagnose", good, good]) == 0
    assert main(["diagnose", bad, good]) == 1
    assert 'store.rename({"module.*": "*"})' in capsys.readouterr().out
    assert main(["diagnose", bad, good, "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert (answer["causes"][0]["cause"], len(answer["tensors"])) == ("prefix", len(llama()))
    assert main(["diagnose", bad]) == main(["diagnose"]) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_error_saved_in_any_encoding(tmp_path, capsys, encoding):
    (tmp_path / "log").write_text("café\r\nembeddings.position_ids | UNEXPECTED |  |\r\n", encoding)
    assert main(["diagnose", "--error", str(tmp_path / "log")]) == 0
    assert "harmless: buffer" in capsys.readouterr().out
