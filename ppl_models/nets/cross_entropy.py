"""Each target's log-probability under a linear softmax, without holding all the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

CHUNK_LOGITS = 2**25  # computed at a time: 667 positions of GPT-2's vocabulary
KEPT_BYTES = 2**28  # chunks up to this are kept for the backward pass; the rest are recomputed
_MEAN_STRIDE = 16


def target_log_probs(
    states: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    targets: Tensor,
    cap: float | None = None,
) -> Tensor:
    """log softmax(states @ weight.T + bias)[targets], in the precision of an enclosing autocast.

    states: [positions, width]; targets and result: [positions]. The weight, [vocabulary, width],
    is `weights` side by side. A block that does not train costs no gradient.
    """
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype
    budget = KEPT_BYTES if torch.is_grad_enabled() else 0
    with torch.autocast(kind, enabled=False):
        return _TargetLogProbs.apply(states, bias, targets, cap, dtype, budget, *weights)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


def _chunk(
    states: Tensor,
    targets: Tensor,
    head: tuple[Tensor, Tensor | None, float | None],
    with_slope: bool,
) -> tuple[Tensor, Any]:
    """The log-probabilities and, if asked, d(-log p)/d(logits) = softmax - onehot."""
    weight, bias, cap = head
    logits = capped(functional.linear(states, weight, bias), cap)
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    chosen = log_probs.gather(-1, targets[:, None])
    if not with_slope:
        return chosen[:, 0], None
    slope = log_probs.exp_().scatter_(-1, targets[:, None], chosen.expm1())
    if cap is not None:
        slope *= 1 - (logits / cap) ** 2
    return chosen[:, 0], logits.copy_(slope)


def _side_by_side(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(weights) == 1:
        return weights[0].to(dtype)
    widths = [block.shape[1] for block in weights]
    joined = weights[0].new_empty(len(weights[0]), sum(widths), dtype=dtype)
    for place, block in zip(joined.split(widths, 1), weights, strict=True):
        place.copy_(block)
    return joined


class _TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cap: float | None,
        dtype: torch.dtype,
        budget: int,
        *weights: Tensor,
    ) -> Tensor:
        ctx.weight_dtype, ctx.cap = weights[0].dtype, cap
        ctx.widths = [block.shape[1] for block in weights]
        ctx.rows = max(1, CHUNK_LOGITS // len(weights[0]))
        states, weight = states.to(dtype), _side_by_side(weights, dtype)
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
        _, bias_trains, _, _, _, _, *blocks_train = ctx.needs_input_grad
        d_states = []
        d_weights = [
            weight.new_zeros(len(weight), width) if trains else None
            for width, trains in zip(ctx.widths, blocks_train, strict=True)
        ]
        d_bias = torch.zeros_like(bias, dtype=ctx.weight_dtype) if bias_trains else None
        parts = (whole.split(ctx.rows) for whole in (states, targets, -upstream[:, None]))
        for part, wanted, scale, slope in zip(*parts, slopes, strict=True):
            if slope is None:
                _, slope = _chunk(part, wanted, (weight, bias, ctx.cap), with_slope=True)
            d_states.append(scale * (slope @ weight))
            for d_weight, block in zip(d_weights, part.split(ctx.widths, 1), strict=True):
                if d_weight is not None:
                    d_weight.addmm_(slope.T, (scale * block).to(slope.dtype))
            if d_bias is not None:
                d_bias += slope.T @ scale[:, 0].to(slope.dtype)
        return torch.cat(d_states), d_bias, None, None, None, None, *d_weights
