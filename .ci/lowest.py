"""Print the lowest version of each dependency that pyproject.toml admits, as pip requirements."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
optional = [requirement for name in ("orbax", "keras", "tensorflow", "tsne", "dask") for requirement in extras[name]]
wanted = [*project["dependencies"], *optional, extras["lab"][0]]
print(*(requirement.replace(">=", "==") for requirement in wanted), sep="\n")
print("jupyterlab_widgets<3")  # the front end for ipywidgets 7
