"""A `Store`'s lazy edits."""

from workbench.api.base import StoreBase


class Editing(StoreBase):
    pass
