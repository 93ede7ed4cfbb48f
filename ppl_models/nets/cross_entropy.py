"""Each target's log-probability under a linear softmax, without holding all the logits."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

CHUNK_LOGITS = 2**25  # computed at a time: 667 positions of GPT-2's vocabulary
KEPT_BYTES = 2**28  # chunks up to this are kept for the backward pass; the rest are recomputed
_MEAN_STRIDE = 16


def target_log_probs(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None = None
) -> Tensor:
    """log softmax(states @ weight.T + bias)[targets], in the precision of an enclosing autocast.

    states: [positions, width]; weight: [vocabulary, width]; targets and result: [positions].
    """
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    budget = KEPT_BYTES if torch.is_grad_enabled() else 0
    with torch.autocast(kind, enabled=False):
        return _TargetLogProbs.apply(states, weight, bias, targets, cap, dtype, budget)


def capped_logits(states: Tensor, weight: Tensor, bias: Tensor | None, cap: float | None) -> Tensor:
    logits = functional.linear(states, weight, bias)
    return logits if cap is None else cap * torch.tanh(logits / cap)


def _chunk(
    states: Tensor,
    targets: Tensor,
    head: tuple[Tensor, Tensor | None, float | None],
    with_slope: bool,
) -> tuple[Tensor, Any]:
    """The log-probabilities and, if asked, d(-log p)/d(logits) = softmax - onehot."""
    logits = capped_logits(states, *head)
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    chosen = log_probs.gather(-1, targets[:, None])
    if not with_slope:
        return chosen[:, 0], None
    slope = log_probs.exp_().scatter_(-1, targets[:, None], chosen.expm1())
    if (cap := head[2]) is not None:
        slope *= 1 - (logits / cap) ** 2
    return chosen[:, 0], logits.copy_(slope)


class _TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cap: float | None,
        dtype: torch.dtype,
        budget: int,
    ) -> Tensor:
        ctx.weight_dtype, ctx.cap = weight.dtype, cap
        ctx.rows = max(1, CHUNK_LOGITS // len(weight))
        states, weight = states.to(dtype), weight.to(dtype)
        if dtype != ctx.weight_dtype and cap is None:
            # GPT-2's logits lie near -100, where bfloat16 steps by 0.5. Softmax ignores a shift of
            # all rows, and any near their mean brings the logits near 0.
            weight -= weight[::_MEAN_STRIDE].mean(0)
        bias = None if bias is None else bias.to(dtype)
        log_probs, slopes = [], []
        for part, wanted in zip(states.split(ctx.rows), targets.split(ctx.rows), strict=True):
            budget -= len(part) * len(weight) * dtype.itemsize
            chosen, slope = _chunk(part, wanted, (weight, bias, cap), with_slope=budget >= 0)
            log_probs.append(chosen)
            slopes.append(slope)
        ctx.save_for_backward(states, weight, bias, targets, *slopes)
        return torch.cat(log_probs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, *slopes = ctx.saved_tensors
        _, weight_trains, bias_trains = ctx.needs_input_grad[:3]
        d_states = []
        d_weight = torch.zeros_like(weight) if weight_trains else None
        d_bias = torch.zeros_like(bias, dtype=ctx.weight_dtype) if bias_trains else None
        parts = (whole.split(ctx.rows) for whole in (states, targets, -upstream[:, None]))
        for part, wanted, scale, slope in zip(*parts, slopes, strict=True):
            if slope is None:
                _, slope = _chunk(part, wanted, (weight, bias, ctx.cap), with_slope=True)
            d_states.append(scale * (slope @ weight))
            if d_weight is not None:
                d_weight.addmm_(slope.T, (scale * part).to(slope.dtype))
            if d_bias is not None:
                d_bias += slope.T @ scale[:, 0].to(slope.dtype)
        return torch.cat(d_states), d_weight, d_bias, None, None, None, None
