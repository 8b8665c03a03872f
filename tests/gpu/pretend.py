"""CPU tensors that say they are on a GPU, and a record of what is done with them.

The product sees "cuda:0" and runs as it would there. As on a real one, mixing devices and reading a tensor as a NumPy
array are errors. The arithmetic is the CPU's.
"""

import weakref

from tests import needs
from workbench.core import gpu

torch = needs.package("torch")

HOST = torch.device("cpu")
_READS = {"item", "tolist", "nonzero", "__bool__", "__float__", "__int__"}  # each waits for the GPU
_TO_NUMPY = {"numpy", "__array__"}


class Resident(torch.Tensor):
    """A tensor on the pretended device `place`."""

    device = property(lambda self: self.place)
    is_cuda = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return Gpus.current.call(function, args, kwargs or {})


def _leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _place(tensor):
    return tensor.place if isinstance(tensor, Resident) else HOST


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _device(name):
    return torch.device("cuda:0" if str(name) == "cuda" else name)


class Gpus(torch.overrides.TorchFunctionMode):
    """As a mode it sees the calls that make a tensor on a device, and `Resident` sends it the rest from any thread."""

    current = None

    def __init__(self):
        super().__init__()
        Gpus.current, self.held, self._known = self, 0, set()
        self.capacity, self.has_float64 = float("inf"), True
        self.reset()

    def reset(self):
        self.launches = self.waits = self.to_host = self.largest_upload = self.peak = 0
        self._held_before = self.held

    def assert_cost(self, to_host, waits=None):
        assert self.to_host < to_host and self.peak < 1.01 * gpu.WORK_BYTES
        assert waits is None or self.waits <= waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self.call(function, args, kwargs or {})

    def call(self, function, args, kwargs):
        with torch._C.DisableTorchFunction():
            name, inputs = function.__name__, _leaves([*args, *kwargs.values()])
            if name == "cpu" or (name == "to" and isinstance(args[-1], str | torch.device)):
                return self._move(args[0], HOST if name == "cpu" else _device(args[-1]))
            places = {_place(tensor) for tensor in inputs}
            if name == "copy_" and len(places) > 1:
                self._note_transfer(args[1], _place(args[0]))
                places = {_place(args[0])}
            assert len(places) <= 1, f"{name} mixes tensors on {places}"
            place = next(iter(places), HOST)
            assert place == HOST or name not in _TO_NUMPY, "NumPy cannot read a GPU"
            if place != HOST and name in _READS:
                self.waits += 1
                self.to_host += 0 if name == "nonzero" else args[0].nbytes
            if kwargs.get("device") is not None and _device(kwargs["device"]).type in ("cuda", "cpu"):
                place, kwargs = _device(kwargs["device"]), kwargs | {"device": HOST, "pin_memory": False}
            result = function(*args, **kwargs)
            if place == HOST or not _leaves(result):
                return result
            is_view = {_address(tensor) for tensor in _leaves(result)} <= {_address(tensor) for tensor in inputs}
            self.launches += name.endswith("_") and not name.endswith("__") if is_view else 1
            if isinstance(result, torch.Tensor):
                return self._on(place, result)
            return type(result)([self._on(place, tensor) for tensor in result])

    def _move(self, tensor, place):
        if place == _place(tensor):
            return tensor
        self._note_transfer(tensor, place)
        return tensor.clone() if place == HOST else self._on(place, tensor.clone())

    def _note_transfer(self, tensor, place):
        if place == HOST:
            self.waits += 1
            self.to_host += tensor.nbytes
        elif _place(tensor) == HOST:
            self.largest_upload = max(self.largest_upload, tensor.nbytes)

    def _on(self, place, tensor):
        if isinstance(tensor, Resident):
            return tensor
        if tensor.dtype == torch.float64 and not self.has_float64:
            tensor.zero_()
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        if address not in self._known:
            if self.held + size > self.capacity:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory")
            self._known.add(address)
            self.held += size
            self.peak = max(self.peak, self.held - self._held_before)
            weakref.finalize(storage, self._free, address, size)
        resident = tensor.as_subclass(Resident)
        resident.place = place
        return resident

    def _free(self, address, size):
        self._known.discard(address)
        self.held -= size
