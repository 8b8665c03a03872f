"""The top-level keys of a training checkpoint, which holds a model's weights among other things."""

import re

# These hold the weights, and no module is called so.
CONTAINER = re.compile(r"(\w+_)?(state_dict|state)(_\w+)?|params|batch_stats|weights|checkpoint")
# With those that a module may be called too. They show a container only where they are a whole key.
BARE_CONTAINER = re.compile(rf"{CONTAINER.pattern}|model|module|net|network")
# A mapping under one of these is a network's weights, or a copy of them.
WEIGHTS_KEYS = frozenset({"model", "module", "net", "network", "weights", "params", "state", "ema", "generator"})
NO_WEIGHTS = ("opt", "args", "config", "cfg", "meta", "arch", "version", "lr", "scaler")
