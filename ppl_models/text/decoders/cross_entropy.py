"""Each target's log-probability under a linear softmax, without holding all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ppl_models.infer.precision import may_sample_gradients

CHUNK_LOGITS = 2**25  # the most that are computed at a time: 667 positions of GPT-2's vocabulary
KEPT_BYTES = {"cpu": 2**26, "accelerator": 2**30}  # of logits, for the backward pass
_MEAN_STRIDE = 16
_SURE_COLUMNS = 1536  # of a chunk's gradient in the logits, if the others are sampled


class Added(NamedTuple):
    """A term for some of the tokens: logits[:, ids] += vectors @ table.T"""

    vectors: Tensor  # [positions, width]
    table: Tensor  # [some, width]
    ids: Tensor  # [some]


def target_log_probs(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    cap: float | None = None,
    added: Added | None = None,
    evenly_weighted: bool = True,
) -> Tensor:
    """log softmax(states @ weight.T + bias)[targets], in the precision of an enclosing autocast.

    states: [positions, width]; weight: [vocabulary, width]; targets and result: [positions].
    evenly_weighted: whether the loss will probably count all targets the same. It only saves work.
    """
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype
    vectors, table, ids = added or (None, None, None)
    leaves = [states, vectors, weight, table, bias]
    if not torch.is_grad_enabled():  # a Function is not told that no gradient will be asked for
        leaves = [None if each is None else each.detach() for each in leaves]
    with torch.autocast(kind, enabled=False):
        is_large = len(weight) > 8 * _SURE_COLUMNS and cap is None
        if is_large and kind == "cpu" and may_sample_gradients():  # a GPU would have to wait
            return _SampledColumns.apply(*leaves, ids, targets, dtype)
        return _TargetLogProbs.apply(*leaves, ids, targets, cap, dtype, evenly_weighted)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else cap * torch.tanh(logits / cap)


class _Head(NamedTuple):
    """The weights, with the operands of every position. `at` is a chunk of the positions.

    A slope is d(log p)/d(logits), with its sign turned: softmax - onehot, [chunk, vocabulary].
    """

    states: Tensor
    vectors: Any
    weight: Tensor
    table: Any
    bias: Tensor | None
    ids: Any
    targets: Tensor
    cap: float | None

    def score(self, at: slice, with_gradient: bool) -> tuple[Tensor, Any]:
        logits = functional.linear(self.states[at], self.weight, self.bias)
        if self.table is not None:
            term = self.vectors[at] @ self.table.T
            # Named again, since `render_model` follows only what an operation returns.
            logits = logits.scatter_add_(1, self.ids.expand_as(term), term)
        logits, wanted = capped(logits, self.cap), self.targets[at, None]
        if self.cap is None and logits.dtype == _precise(logits):
            log_probs = torch.log_softmax(logits, -1, out=logits)
        else:
            log_probs = logits.log_softmax(-1, dtype=_precise(logits))
        chosen = log_probs.gather(-1, wanted)
        if not with_gradient:
            return chosen[:, 0], None
        gradient = log_probs.exp_().scatter_(-1, wanted, chosen.expm1())
        if self.cap is not None:
            gradient *= 1 - (logits / self.cap) ** 2
        return chosen[:, 0], gradient if gradient.dtype == logits.dtype else logits.copy_(gradient)

    def of_added(self, gradient: Tensor) -> Any:
        return (
            None if self.table is None else gradient.gather(1, self.ids.expand(len(gradient), -1))
        )

    def add_gradients(self, sums: list[Any], at: slice, slopes: Any, scale: Tensor) -> None:
        """To those of the weight, the table and the bias that are not None. scale: [chunk, 1]"""
        (d_weight, d_table, d_bias), (gradient, of_added) = sums, slopes
        if d_weight is not None:
            d_weight.addmm_(gradient.T, (scale * self.states[at]).to(gradient.dtype))
        if d_table is not None:
            d_table.addmm_(of_added.T, (scale * self.vectors[at]).to(of_added.dtype))
        if d_bias is not None:
            d_bias += gradient.T @ scale[:, 0].to(gradient.dtype)

    def zeros(self, wanted: tuple[bool, ...]) -> list[Any]:
        bias = None if self.bias is None else self.bias.to(_precise(self.bias))
        weights: list[Any] = [self.weight, self.table, bias]
        pairs = zip(weights, wanted, strict=True)
        return [torch.zeros_like(weight) if is_wanted else None for weight, is_wanted in pairs]


class _TargetLogProbs(torch.autograd.Function):
    """Each chunk's slope is used while it is there.

    A position's own gradient is a multiple of slope @ weight, whatever comes from above. The
    weights' gradient is known as early only if all positions count the same, as in an ELBO. On a
    CPU, where checking costs no wait, that is assumed. The slopes that were not kept are computed
    again if it was wrong, and on other devices.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *leaves, ids, targets, ctx.cap, dtype, evenly_weighted = arguments
        cast: list[Any] = [None if each is None else each.to(dtype) for each in leaves]
        head = _Head._make([*cast, ids, targets, ctx.cap])
        if dtype != leaves[2].dtype and ctx.cap is None:
            # GPT-2's logits lie near -100, where bfloat16 steps by 0.5. Softmax ignores a shift of
            # all rows, and any near their mean brings the logits near 0.
            head.weight.sub_(head.weight[::_MEAN_STRIDE].mean(0))
        needs, count, size = ctx.needs_input_grad, len(targets), len(head.weight)
        on_cpu, trains = targets.device.type == "cpu", needs[2:5]
        # With the output layer frozen, the table's gradient needs its own columns alone.
        ctx.whole = needs[2] or needs[4] or head.table is None
        width = size if ctx.whole else max(1, len(head.table))
        keeps = KEPT_BYTES["cpu" if on_cpu else "accelerator"] // (width * dtype.itemsize)
        # In training, a chunk comes on top of all the layers' activations, and so sets the peak.
        most = min(CHUNK_LOGITS // size, keeps if any(trains) else count)
        most = min(most, CHUNK_LOGITS // 4 // size) if on_cpu and not any(needs) else most
        ctx.chunks = _chunks(count, max(1, most))
        ctx.assumed = head.zeros(trains) if on_cpu and count > keeps and evenly_weighted else None
        log_probs, d_states, d_vectors, kept = [], [], [], []
        for at in ctx.chunks:
            chosen, gradient = head.score(at, with_gradient=any(needs))
            log_probs.append(chosen)
            of_added = head.of_added(gradient) if any(needs) else None
            d_states += [gradient @ head.weight] if needs[0] else []
            d_vectors += [of_added @ head.table] if needs[1] else []
            is_kept = any(trains) and count - at.start <= keeps
            kept.append((gradient if ctx.whole else of_added) if is_kept else None)
            if ctx.assumed is not None and not is_kept:
                ones = chosen.new_ones(len(chosen), 1)
                head.add_gradients(ctx.assumed, at, (gradient, of_added), ones)
            del gradient, of_added  # before the next chunk's logits are made
        own = [torch.cat(each) if each else None for each in (d_states, d_vectors)]
        ctx.save_for_backward(*head[:-1], *own, *kept)
        return torch.cat(log_probs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, scale, trains = ctx.saved_tensors, -upstream[:, None], ctx.needs_input_grad[2:5]
        head, own, kept = _Head._make([*saved[:7], ctx.cap]), saved[7:9], saved[9:]
        sums, ctx.assumed = ctx.assumed, None  # it changes in place, so it serves once
        if was_right := sums is not None and bool((scale == scale[0]).all()):
            sums = [None if each is None else each.mul_(scale[0, 0]) for each in sums]
        else:
            sums = head.zeros(trains)
        for at, gradient in zip(ctx.chunks, kept, strict=True):
            if gradient is not None and not ctx.whole:
                head.add_gradients(sums, at, (None, gradient), scale[at])
            elif any(trains) and not (gradient is None and was_right):
                gradient = head.score(at, with_gradient=True)[1] if gradient is None else gradient
                head.add_gradients(sums, at, (gradient, head.of_added(gradient)), scale[at])
        return *(None if each is None else scale * each for each in own), *sums, *[None] * 5


class _SampledColumns(torch.autograd.Function):
    """The exact log-probabilities, with a gradient that is exact only in expectation.

    The backward pass is two thirds of the output layer's work, and nearly all tokens are unlikely
    at every position of a chunk. So each column of the slope is kept with a chance in proportion
    to its norm, and divided by that chance. The targets and all likely tokens are always kept.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *leaves, ids, targets, dtype = arguments
        cast: list[Any] = [None if each is None else each.to(dtype) for each in leaves]
        head = _Head._make([*cast, ids, targets, None])
        if dtype != leaves[2].dtype:
            head.weight.sub_(head.weight[::_MEAN_STRIDE].mean(0))
        log_probs, ctx.parts = [], []
        for at in _chunks(len(targets), max(1, CHUNK_LOGITS // 2 // len(head.weight))):
            chosen, slope = head.score(at, with_gradient=True)
            norms = slope.new_zeros(slope.shape[1], dtype=_precise(slope))
            for row in slope:  # far quicker than a norm along the first dimension
                norms.addcmul_(row, row)
            norms = norms.sqrt()
            chances = (norms / norms.topk(_SURE_COLUMNS).values[-1].clamp(min=1e-30)).clamp(max=1)
            kept = (torch.rand_like(chances) < chances).nonzero()[:, 0]
            slope = slope.gather(1, kept.expand(len(slope), -1)).div_(chances[kept])
            log_probs.append(chosen)
            ctx.parts.append((at, kept, slope))
        ctx.save_for_backward(*head[:6])
        return torch.cat(log_probs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (*leaves, ids), needs = ctx.saved_tensors, ctx.needs_input_grad
        states, vectors, weight, table, _ = leaves
        grads: list[Any] = [torch.zeros_like(e) if needs[n] else None for n, e in enumerate(leaves)]
        # A true slope sums to 0, so it ignores what all rows share. A sampled one has to be told.
        mean = weight[::_MEAN_STRIDE].mean(0)
        for at, kept, slope in ctx.parts:
            slope = (slope * -upstream[at, None]).to(weight.dtype)
            if needs[0]:
                grads[0][at] = slope @ (weight.index_select(0, kept) - mean)
            if needs[2]:
                grads[2].index_add_(0, kept, slope.T @ states[at])
            if needs[4]:
                grads[4].index_add_(0, kept, slope.sum(0))
            if needs[1] or needs[3]:
                place = kept.new_full([len(weight)], -1)
                place[kept] = torch.arange(len(kept))
                rows = (place[ids] >= 0).nonzero()[:, 0]
                slope = slope.gather(1, place[ids[rows]].expand(len(slope), -1))
            if needs[1]:
                grads[1][at] = slope @ table.index_select(0, rows)
            if needs[3]:
                grads[3].index_add_(0, rows, slope.T @ vectors[at])
        return *grads, None, None, None


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _chunks(count: int, most: int) -> list[slice]:
    """Of about one size, since each reads all of the weight, however short it is."""
    size = max(1, -(-count // max(1, -(-count // most))))
    return [slice(start, start + size) for start in range(0, max(count, 1), size)]
