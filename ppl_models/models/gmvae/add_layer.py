"""`Layer` and `add_layer`: a GMVAE inside any network, kept as a run."""

import inspect
import os
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from ppl_models import processes
from ppl_models.errors import InputError, warn
from ppl_models.guides import GMVAEGuide
from ppl_models.infer.mode import device_of
from ppl_models.models.gmvae.config import ConditionalConfig, GMVAETrainConfig, LayerConfig
from ppl_models.models.gmvae.density import LogDensity, log_density
from ppl_models.models.gmvae.layer import StochasticLayer
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.models.gmvae.networks import Standardiser
from ppl_models.models.gmvae.record import Call, record_states, weights_below
from ppl_models.models.gmvae.start import width_keeping
from ppl_models.models.gmvae.tap import USUAL_MASK, Argument, Place, Side
from ppl_models.protocol import kind_of, require_guide
from ppl_models.run.fit import fit
from ppl_models.run.run import Run, load
from ppl_models.seeding import seeded
from ppl_models.settings import without_none

_A_FUNCTION = {"function": True}  # what a run keeps in place of one
_KEPT_VARIANCE = 0.999
_ROWS = 20_000  # on which that is measured


class Layer:
    """The GMVAE of `run`, in place of the output or the input of the submodule `at`.

    It does nothing until `attach(network)`. `remove()` takes it out again, and `save(path)` and
    `Layer.load(path)` store it.

    Args:
        run: That of a GMVAE.
        at: The submodule's name.
        side, mask, condition: As for `record_states`.
        freeze: The names of the weights or submodules that do not train while it is attached.
        output: As for `Run.reconstruct`, or "read", with which it changes nothing and only gives
            `log_density`.
        straight_through: Pass the gradient on as if the layer were not there. Otherwise none
            passes.

    Examples:
        >>> network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 2))
        >>> ppl.Layer(gmvae_run, "0").attach(network)
        <Layer at "0">
    """

    def __init__(
        self,
        run: Run,
        at: str,
        *,
        side: Side = "output",
        mask: Argument = USUAL_MASK,
        condition: Argument = None,
        freeze: bool | Sequence[str] = (),
        output: str = "sample",
        straight_through: bool = False,
    ) -> None:
        if not isinstance(run.model, GMVAE):
            raise InputError(f"A layer is the run of a GMVAE, not of {kind_of(run.model)}.")
        pair = run.model, require_guide(run.guide)
        if freeze is True:
            raise InputError("freeze takes names here. Only add_layer finds the weights below.")
        self.run, self.freeze = run, [freeze] if isinstance(freeze, str) else list(freeze or ())
        place = Place(at, mask, condition, side)
        self._layer = StochasticLayer(*pair, place, output, straight_through)
        self._network: nn.Module | None = None
        self._frozen: list[torch.Tensor] = []
        self._hooks: list[Any] = []
        self._is_saved = False

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, guide: Any = None, **changes: Any) -> Self:
        """Open a saved one.

        Args:
            path: The run that `save` wrote.
            guide: Its custom guide, as for `ppl.load`.
            changes: Arguments of `Layer`. One that was a function must be given again.
        """
        run = load(path, guide=guide, device="cpu")
        stored = run.settings.get("layer")
        arguments = (stored if isinstance(stored, dict) else {}) | changes
        if "at" not in arguments:
            raise InputError(f"{path} was not saved as a layer. Say where it goes, with at=.")
        if functions := [name for name, value in arguments.items() if value == _A_FUNCTION]:
            raise InputError(
                f"This layer's {functions[0]} was a function, which a run does not keep. Pass it."
            )
        layer = cls(run, **arguments)
        layer._is_saved = True
        return layer

    @property
    def output(self) -> str:
        return self._layer.output

    @output.setter
    def output(self, kind: str) -> None:
        self._layer.output = LayerConfig.parse({"output": kind}).output

    def attach(self, network: nn.Module) -> Self:
        """The layer is a hook, so the network's own weights and their names stay as they are.

        Args:
            network: The module to put the layer into.
        """
        named = dict(network.named_parameters(remove_duplicate=False))
        weights = []
        for wanted in self.freeze:
            found = [w for name, w in named.items() if f"{name}.".startswith(f"{wanted}.")]
            if not found:
                raise InputError(f'The network has no weight "{wanted}" to freeze.')
            weights += found
        self._layer.attach(network)
        self._network = network
        self._frozen = [weight.requires_grad_(False) for weight in weights if weight.requires_grad]
        self._hooks = [network.register_state_dict_pre_hook(self._remind)]
        for part in network.modules():  # a frozen BatchNorm would still move its statistics
            if getattr(part, "track_running_stats", False) and {*part.parameters()} & {*weights}:
                self._hooks.append(part.register_forward_pre_hook(_in_evaluation))
        return self

    def remove(self) -> None:
        """Take it out of the network, and let the weights that it froze train again."""
        self._layer.remove()
        self._network = None
        while self._frozen:
            self._frozen.pop().requires_grad_(True)
        while self._hooks:
            self._hooks.pop().remove()

    def log_density(
        self, batches: Iterable[Any], *, call: Call | None = None, seed: int = 0
    ) -> LogDensity:
        """How likely the GMVAE finds what the network makes of these batches.

        Args:
            batches, call: As for `record_states`. A batch's first dimension runs over its texts.
            seed: Of the draws that estimate each density.

        Returns:
            A table of `tokens`, with each vector's `row`, `position` and `log_density`, and the
            mean for each row in `texts`.

        Examples:
            >>> network = torch.nn.Sequential(torch.nn.Linear(3, 8))
            >>> reader = ppl.Layer(gmvae_run, "0", output="read").attach(network)
            >>> len(reader.log_density([torch.zeros(2, 5, 3)]).texts)
            2
        """
        if self._network is None:
            raise InputError("This layer is in no network. Call attach(network) first.")
        self._layer.to(device_of(self._network, self._layer))
        return log_density(self._layer, self._network, batches, call, seed)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a run, which `Layer.load`, `load` and the command open.

        Args:
            path: The run's folder.
            overwrite: Whether a run that is there may be replaced.
        """
        place = self._layer.place._asdict()
        self.run.settings["layer"] = {
            **{name: _A_FUNCTION if callable(each) else each for name, each in place.items()},
            "freeze": self.freeze,
            "output": self.output,
            "straight_through": self._layer.straight_through,
        }
        self.run.save(path, overwrite=overwrite)
        self._is_saved = True

    def __repr__(self) -> str:
        return f'<Layer at "{self._layer.place.at}">'

    def _remind(self, *_: object) -> None:
        if not self._is_saved and self.output != "read":
            warn(
                f'The layer at "{self._layer.place.at}" is not among the network\'s weights, and '
                "has not been saved. Call its save(), and later Layer.load(path).attach(network)."
            )


def _in_evaluation(part: nn.Module, _: object) -> None:
    part.eval()


def add_layer(
    network: nn.Module,
    at: str,
    batches: Iterable[Any],
    *,
    side: Side = "output",
    mask: Argument = USUAL_MASK,
    condition: Argument = None,
    call: Call | None = None,
    freeze: bool | Sequence[str] | None = None,
    output: str = "sample",
    straight_through: bool = False,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    z_dim: int | None = None,
    components: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **settings: Any,
) -> Layer:
    """Record the outputs of the submodule `at`, fit a GMVAE to them, and attach it there.

    Args:
        network, at, batches, side, mask, condition, call: As for `record_states`.
        freeze: True freezes every weight that those outputs depend on. That is the default, unless
            the layer only reads. Or give names, as for `Layer`.
        output, straight_through: As for `Layer`.
        steps, epochs, minutes, seed, progress: As for `fit`.
        z_dim: If it is not given, as many dimensions as keep 99.9% of the vectors' variance.
        components: As for `GMVAE`.
        settings: Any other arguments of `GMVAE` and of `fit`.

    Returns:
        The layer, attached.

    Examples:
        >>> network = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 2))
        >>> ppl.add_layer(network, "0", vectors.split(32), steps=2, components=2)
        <Layer at "0">
    """
    named = {"steps": steps, "epochs": epochs, "minutes": minutes, "z_dim": z_dim, "seed": seed}
    settings |= without_none(named | {"components": components})
    options = {
        name: settings.pop(name) for name in ConditionalConfig.model_fields & settings.keys()
    }
    # Checked now, since recording can take long.
    only_fits = inspect.signature(fit).parameters.keys() - GMVAETrainConfig.model_fields.keys()
    only_fits.add("objective")  # which may be an object
    GMVAETrainConfig.parse({k: v for k, v in settings.items() if k not in only_fits})
    ConditionalConfig.parse(options), LayerConfig.parse({"output": output})
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        raise InputError("There is no batch to record.")
    where: dict[str, Any] = {"side": side, "mask": mask, "condition": condition}
    freeze = output != "read" if freeze is None else freeze
    if isinstance(freeze, bool):
        freeze = weights_below(network, Place(at, **where), first, call) if freeze else []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "states.h5"
        states = record_states(network, at, chain([first], batches), file, call=call, **where)
        if options.get("preset") != "paper" and options.get("z_dim") is None:
            x, standard = states.rows(states.spread(_ROWS)).x, Standardiser(states.dim)
            standard.start_from(x)
            options["z_dim"] = width_keeping(standard(x), _KEPT_VARIANCE)
        with seeded(seed, torch.device("cpu")):
            model = GMVAE(states.dim, condition_dim=states.condition_dim, **options)
            guide = GMVAEGuide(model)
        with processes.alone():  # a script that is distributed has its own batches in each process
            run = fit(model, guide, states, progress=progress, **settings)
    how: dict[str, Any] = {"freeze": freeze, "output": output, "straight_through": straight_through}
    return Layer(run, at, **where, **how).attach(network)
