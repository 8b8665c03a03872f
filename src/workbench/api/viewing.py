"""How a `Store` is shown."""

from workbench.api.base import StoreBase


class Viewing(StoreBase):
    pass
