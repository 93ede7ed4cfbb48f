"""Any causal model of transformers, as three steps: embed, run the body, apply the head."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GradientCheckpointingLayer
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from ppl_models.errors import InputError, first_line
from ppl_models.isolation import isolated
from ppl_models.text.checkpoints import context_length
from ppl_models.text.decoders.attention import use_lean_attention
from ppl_models.text.decoders.cross_entropy import Added, capped, target_log_probs
from ppl_models.text.pretrained import Pretrained, Source

_LONG = 1024  # positions. SmolLM2-135M keeps 2 MB of each for its gradient, and takes 8,192


class CausalLM(Pretrained):
    def __init__(self, source: Source, dropout: float) -> None:
        super().__init__(source, AutoModelForCausalLM, dropout)
        use_lean_attention(self.network)
        config = self.network.config.get_text_config()
        self.context = context_length(config)
        self.vocabulary, self.output_width = self.head.weight.shape
        self.input_width = self.embedding.weight.shape[1]
        # What some architectures do to the head's output: Cohere and Granite scale, Gemma caps.
        self.scale = (getattr(config, "logit_scale", 1) or 1) / getattr(config, "logits_scaling", 1)
        self.cap = getattr(config, "final_logit_softcapping", None)
        with self._probing():
            self._probe()
        self.require_all_weights()

    @property
    def embedding(self) -> nn.Embedding:
        return self.network.get_input_embeddings()

    @property
    def head(self) -> nn.Linear:
        return self.network.get_output_embeddings()

    def layer_lists(self) -> list[nn.ModuleList]:
        """What FSDP may shard. Each layer runs once for a batch, in every process alike."""
        lists = (each for each in self.network.modules() if isinstance(each, nn.ModuleList))
        return [e for e in lists if len(e) and isinstance(e[0], GradientCheckpointingLayer)]

    def states(self, inputs: Tensor) -> Tensor:
        """[rows, positions, input_width] -> what the head would be given at each position."""
        is_long = inputs.shape[1] > _LONG and self.network.supports_gradient_checkpointing
        with self.checkpointed() if is_long and torch.is_grad_enabled() else nullcontext():
            return self._run(inputs, use_cache=False)[0]

    def step(self, inputs: Tensor, cache: Any, **options: Any) -> tuple[Tensor, Any]:
        """As `states`, but it goes on from `cache`, which is None at first, and returns it too."""
        # Given several positions at once, transformers' Mamba silently forgets its past.
        recurrent = any(
            isinstance(layer, LinearAttentionCacheLayerMixin)
            for layer in getattr(cache, "layers", ())
        )
        states = []
        for part in inputs.split(1, 1) if recurrent else [inputs]:
            new, output = self._run(part, use_cache=True, cache=cache, **options)
            states.append(new)
            cache = output.get("cache")
        return torch.cat(states, 1), cache

    def logits(self, states: Tensor, added: Tensor | float = 0.0) -> Tensor:
        # Never in 16 bits: GPT-2's logits lie near -100, where bfloat16 steps by 0.5.
        own = nn.functional.linear(states * self.scale, self.head.weight, self.head.bias)
        return capped(own + added, self.cap)

    def log_probs(
        self,
        states: Tensor,
        targets: Tensor,
        added: Added | None = None,
        evenly_weighted: bool = True,
    ) -> Tensor:
        """log softmax(self.logits(states, added))[targets], in bounded memory."""
        weight, bias = self.head.weight, self.head.bias
        with self.autocast(states.device):
            return target_log_probs(
                states * self.scale, weight, bias, targets, self.cap, added, evenly_weighted
            )

    def _run(self, inputs: Tensor, **options: Any) -> tuple[Tensor, Any]:
        taken = []

        def take_states(_: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
            taken.append(arguments[0])
            return (arguments[0][:, :0],)  # the head gets no positions, and so does no work

        with self.head.register_forward_pre_hook(take_states), self.autocast(inputs.device):
            output = self.network(inputs_embeds=inputs, **options)
        return taken[0].to(inputs.dtype), output

    def require_free_inputs(self) -> None:
        """Refuse a network that takes only its own embeddings, to which no plan can be added."""
        with self._probing("it does not take embeddings with a latent added to them"):
            inputs = self.embedding(torch.tensor([[1, 2]]) % self.vocabulary)
            self.states(inputs + 0.01)

    @contextmanager
    def _probing(self, fault: str = "it fails on a few tokens") -> Iterator[None]:
        self.eval()
        try:
            with isolated(), torch.no_grad():
                yield
        except InputError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            cause = f"{fault} ({first_line(error)})"
            raise InputError(f"{self.source} cannot be this model's decoder: {cause}.") from error
        finally:
            self.train()

    def _probe(self) -> None:
        """Refuse a network that would give wrong numbers with no error, such as BERT."""
        tokens = torch.tensor([[1, 2, 0], [1, 2, 3]]) % self.vocabulary
        own = self.network(input_ids=tokens, use_cache=False).logits
        inputs = self.embedding(tokens)
        stepped, _ = self.step(inputs[:, 2:], self.step(inputs[:, :2], None)[1])
        pairs = {
            "it sees later tokens, so it is not a causal model": (own[0, :2], own[1, :2]),
            "its logits are not those of its output layer": (self.logits(self.states(inputs)), own),
            "it does not continue from a cache": (self.logits(stepped), own[:, 2:]),
        }
        for fault, (one, other) in pairs.items():
            if (one - other).abs().max() > 1e-4 * own.abs().max():
                raise InputError(f"{self.source} cannot be a decoder: {fault}.")
