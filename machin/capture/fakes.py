"""Fake tensors for a trace. This imports private parts of PyTorch, so only a trace imports it."""

from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.graph import increment_version


class AllFake(FakeTensorMode):
    """FakeTensorMode runs `real.add_(1)`, taking it for a constant. This one never does."""

    # Otherwise a CUDA build without a GPU registers a fake one. Autograd then starts a thread for
    # it, after which no forked process can compute a gradient.
    avoid_device_init = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self.lift_fns:
            args, kwargs = self._faked(args), {k: self._faked(v) for k, v in kwargs.items()}
        return super().dispatch(func, types, args, kwargs)

    def forget_values(self, changed: list[Tensor]) -> None:
        """These are no constants any more. The mode sees that itself, except inside a list."""
        for tensor in changed:
            if isinstance(tensor, FakeTensor) and tensor.constant is not None:
                self.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)
                increment_version(tensor)  # PyTorch 2.16 also remembers the value of each version

    def _faked(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if isinstance(value, FakeTensor) else self.from_tensor(value)
        return type(value)(map(self._faked, value)) if type(value) in (list, tuple) else value
