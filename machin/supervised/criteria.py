"""What can be known of a criterion from its settings."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from machin.capture import watch
from machin.frame.update.weighting import PADDING, holds_class

_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_FEW_LABELS = 256


def setting(criterion: Any, name: str, default: Any = None) -> Any:
    """An attribute of a module, or a keyword that `functools.partial` gives a function."""
    if isinstance(criterion, partial) and name in criterion.keywords:
        return criterion.keywords[name]
    return getattr(criterion, name, default)


def _is_class_loss(criterion: Any) -> bool:
    """Whether it is PyTorch's own. A subclass with another `forward` may take any mean."""
    if isinstance(criterion, _CLASS_LOSSES):
        return any(type(criterion).forward is cls.forward for cls in _CLASS_LOSSES)
    function = criterion.func if isinstance(criterion, partial) else criterion
    return function is functional.cross_entropy or function is functional.nll_loss


def count_targets(criterion: Any, targets: Any) -> int | Tensor | None:
    """What a loss over classes divides by, as PyTorch documents it. None for other criteria."""
    if not (isinstance(targets, Tensor) and targets.numel() and _is_class_loss(criterion)):
        return None
    reduction = setting(criterion, "reduction", "mean")
    if reduction == "sum":
        return None
    if targets.is_floating_point():  # probabilities, for which class weights do not change the mean
        return targets.numel() // targets.shape[1] if targets.ndim > 1 else None
    if reduction == "none":  # a learner takes the mean of all the elements
        return targets.numel()
    weight, ignored = setting(criterion, "weight"), setting(criterion, "ignore_index", PADDING)
    if weight is None:
        return _count_others(targets, ignored)
    classes = targets.to(weight.device).long()
    # A class that is out of range is left for the criterion to refuse.
    return (weight.detach()[classes.clamp(0, len(weight) - 1)].float() * (classes != ignored)).sum()


def _count_others(classes: Tensor, ignored: int) -> int | Tensor:
    """Python counts a few labels faster than PyTorch does, which shows in a small model's step."""
    is_short = classes.is_cpu and classes.ndim == 1 and classes.shape[0] <= _FEW_LABELS
    if is_short and not watch.current():  # a compiled step must count each batch anew
        labels = classes.tolist()
        return len(labels) - labels.count(ignored)
    return (classes.long() != ignored).sum()


def may_weigh_unevenly(criterion: Any, targets: Any) -> bool:
    """Whether a criterion that cannot be counted has class weights, or is given padding."""
    modules = criterion.modules() if isinstance(criterion, nn.Module) else ()
    inside = [module for module in modules if isinstance(module, _CLASS_LOSSES)]
    if any(module.weight is not None and module.reduction == "mean" for module in inside):
        return True
    ignored = {PADDING, *(setting(item, "ignore_index") for item in (criterion, *inside))}
    return holds_class(targets, [index for index in ignored if isinstance(index, int)])
