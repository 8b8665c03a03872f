"""What can go wrong on a device, and how the worker's refusals become this package's errors."""

from typing import TYPE_CHECKING

from workbench.core.errors import AccessError, ArgumentError, ExistsError, NotFoundError, WorkbenchError
from workbench.core.text import printable_lines

if TYPE_CHECKING:
    from workbench.axera.generation import Generation


class DeviceError(AccessError):
    """The device, its worker or the link to it failed."""


class DeviceTimeoutError(DeviceError, TimeoutError):
    """The device did not answer in time."""


class ContextError(ArgumentError):
    """More tokens than the model's context holds. `generation` has what was generated until then, if anything."""

    generation: "Generation | None" = None


class ProtocolError(ArgumentError):
    """A compiled model's inputs and outputs are not those that the generation loop drives."""


_KINDS = {
    "argument": ArgumentError,
    "context": ContextError,
    "exists": ExistsError,
    "missing": NotFoundError,
    "protocol": ProtocolError,
}


def refused(kind: str, message: str) -> WorkbenchError:
    return _KINDS.get(kind, DeviceError)(printable_lines("\n".join(message.splitlines())))
