"""An accelerator that is not there: tensors stay on the CPU, but claim a device and obey its rules.

    with pretend("mps") as faults:
        ppl.fit(...)
    assert not faults

A tensor's storage carries the mark, so its views are on the device too. No real kernel runs, and
backward passes are not checked. On CUDA, two rules say which kernel torch would have chosen.
"""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

# These take tensors from any devices, and their result is where the first one is.
_ACROSS = {
    *("copy_", "expand_as", "view_as", "broadcast_tensors", "backward", "grad", "lstm", "__set__"),
    *("_has_compatible_shallow_copy_type", "_pack_padded_sequence", "_pad_packed_sequence"),
    *("__getitem__", "__setitem__"),
}
_UNTOUCHED = {"device", "_parse_to", "untyped_storage", "Generator"}
# Operators that torch has no MPS kernel for, and that a model like ours might reach for.
_NOT_ON_MPS = {"logspace", "linalg_eigh", "linalg_eig", "linalg_svd", "svd_lowrank"}
_RNNS = {"gru", "lstm", "rnn_tanh", "rnn_relu"}
# torch caches this, and must not first do so while transformers has patched torch.linspace.
_device._device_constructors()


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _is_marked(tensor):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "pretends")


def _mark(tensor):
    if tensor.layout == torch.strided:
        tensor.untyped_storage().pretends = True


class _Pretending(TorchFunctionMode):
    def __init__(self, kind, is_default):
        super().__init__()
        self.device, self.is_default, self.faults = torch.device(kind, 0), is_default, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _UNTOUCHED:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda") and "meta" not in map(str, _devices(args, kwargs)):
            return self._moved(name, args, kwargs)
        given = _tensors((args, kwargs))
        wanted = kwargs.get("device")
        if wanted is None and self.is_default and function in _device._device_constructors():
            wanted = _device.CURRENT_DEVICE or self.device  # unless in `with torch.device(...)`
        if wanted is None:
            on_device = self._checked(name, args, given)
            if on_device and self.device.type == "cuda":
                self._check_kernel(name, args, given)
        else:
            on_device = torch.device(wanted).type == self.device.type
            kwargs["device"] = "cpu" if on_device else wanted
            if function is torch.as_tensor:  # a change of device is a copy
                args = (args[0].clone() if given else torch.tensor(args[0]), *args[1:])
        result = function(*args, **kwargs)
        if on_device:
            on_host = [each.untyped_storage() for each in given if each.layout == torch.strided]
            on_host = {each._cdata for each in on_host if not hasattr(each, "pretends")}
            for each in _tensors(result)[
                : 1 if "packed_seq" in name or "padded_seq" in name else None
            ]:
                if each.layout == torch.strided and each.untyped_storage()._cdata not in on_host:
                    self._place(each, name)
        return result

    def _attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if name == "grad" and value is not None and _is_marked(tensor):
            _mark(value)
        return self.device if name == "device" and _is_marked(tensor) else value

    def _moved(self, name, args, kwargs):
        tensor, dtype, on_device = args[0], kwargs.get("dtype"), name == "cuda"
        if name == "to":
            on_device = _is_marked(tensor)
            for each in (*args[1:], kwargs.get("device")):
                if isinstance(each, torch.Tensor):
                    on_device, dtype = _is_marked(each), each.dtype
                elif isinstance(each, torch.dtype):
                    dtype = each
                elif isinstance(each, str | torch.device):
                    on_device = torch.device(each).type == self.device.type
        copy = kwargs.get("copy", False) or on_device != _is_marked(tensor)
        result = tensor.to(dtype=dtype or tensor.dtype, copy=copy)
        if on_device:
            self._place(result, name)
        return result

    def _checked(self, name, args, given):
        """Whether the result is on the device."""
        marked = [_is_marked(each) for each in given]
        if not any(marked):
            return False
        if name in ("numpy", "__array__"):
            self._fault("NumPy is given a tensor on the device")
        indices = _tensors(args[1]) if name in ("__getitem__", "__setitem__") else []
        if not marked[0] and any(_is_marked(each) and each.dim() for each in indices):
            self._fault("a CPU tensor has an index on the device")
        if name in _ACROSS or name.startswith("new_"):
            return marked[0]
        on_host = [each for each, is_marked in zip(given, marked, strict=True) if not is_marked]
        in_place = name.endswith("_") and not name.endswith("__") and not marked[0]
        if (
            any(each.dim() for each in on_host)
            or in_place
            or (on_host and name in ("cat", "stack"))
        ):
            self._fault(f"{name} mixes devices")
        return True

    def _check_kernel(self, name, args, given):
        if name in _RNNS:
            is_training = [each for each in args if isinstance(each, bool)][1]  # after has_biases
            takes_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in given)
            if takes_gradient and torch.backends.cudnn.enabled and not is_training:
                self._fault("cuDNN's RNN has no backward pass in evaluation mode")
        if name == "scaled_dot_product_attention":
            query, key = args[:2]
            if query.shape[1] != key.shape[1] and query.shape[2] > 1 and query.itemsize > 2:
                self._fault("grouped queries take quadratic memory in float32")

    def _place(self, tensor, name):
        _mark(tensor)
        if self.device.type == "mps" and tensor.dtype == torch.float64:
            self._fault(f"{name} gives float64")
        if self.device.type == "mps" and name in _NOT_ON_MPS:
            self._fault(f"{name} has no kernel")

    def _fault(self, what):
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals["__name__"].startswith("ppl_models"):
            frame = frame.f_back
        self.faults.add(f"{frame.f_globals['__name__']}:{frame.f_lineno}: {what}")


def _devices(args, kwargs):
    return [
        each for each in (*args[1:], kwargs.get("device")) if isinstance(each, str | torch.device)
    ]


class _TorchWith:
    def __init__(self, **parts):
        vars(self).update(parts)

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def pretend(kind, is_default=False):
    """Yields the set of faults, by line. `is_default` acts as `torch.set_default_device` does."""
    streams = _TorchWith(
        Generator=lambda _: torch.Generator(),
        get_device_module=lambda _: mock.Mock(),
        random=SimpleNamespace(fork_rng=lambda *_, **__: torch.random.fork_rng([])),
    )
    hardware = _TorchWith(
        cuda=SimpleNamespace(
            device_count=lambda: kind == "cuda",
            is_bf16_supported=lambda **_: False,
            get_device_capability=lambda _: (6, 0),  # so that it computes in float32
        ),
        backends=SimpleNamespace(mps=SimpleNamespace(is_available=lambda: kind == "mps")),
    )
    with ExitStack() as stack:
        stack.enter_context(mock.patch("ppl_models.seeding.torch", streams))
        stack.enter_context(mock.patch("ppl_models.hardware.torch", hardware))
        mode, load = _Pretending(kind, is_default), PreTrainedModel.from_pretrained.__func__

        def loaded_on_the_device(cls, *args, **kwargs):  # transformers would start the real one
            with mock.patch.object(mode, "is_default", False):
                network, about = load(cls, *args, **kwargs)
            return network.to(mode.device if is_default else "cpu"), about

        loading = classmethod(loaded_on_the_device)
        stack.enter_context(mock.patch.object(PreTrainedModel, "from_pretrained", loading))
        yield stack.enter_context(mode).faults
