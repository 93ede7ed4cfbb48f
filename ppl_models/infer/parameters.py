"""A module that owns what a Pyro program registers, so that it trains and saves as any other.

The program runs with a parameter store of its own, in which Pyro does all that it usually does.
Only a call shows what it registers, so the module gets its weights at the first one. Their names
say where they came from:

    param:NAME    a `pyro.param`, as Pyro keeps it, without its constraint
    part:PATH     a `pyro.module` at this path in the module that the program is a method of
    module:NAME   any other `pyro.module`
    rest:PATH     any other tensor of that module, such as a frozen weight. It is only saved
"""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import transform_to

from ppl_models.errors import InputError
from ppl_models.infer.mode import SelfRegistering, register, switched_to
from ppl_models.infer.traces import Program, Site
from ppl_models.isolation import isolated


class OwnsItsParameters(SelfRegistering):
    """`partner` is another such module. What both programs register is the partner's."""

    program: Program
    partner: Any
    owner: nn.Module | None

    def __init__(self, program: Program, partner: "OwnsItsParameters | None" = None) -> None:
        super().__init__()
        bare = poutine.unwrap(program)
        owner = bare.__self__ if inspect.ismethod(bare) else bare
        owner = owner if isinstance(owner, nn.Module) else None
        vars(self).update(program=program, partner=partner, owner=owner)  # none is a part of it
        self._is_a_module = bare is owner
        self._store = _copy_of(pyro.get_param_store().get_state())
        self._names: set[str] = set()  # in the store, of all that the program has registered
        self._waiting: dict[str, Tensor] = {}  # stored weights that no call has shown the place of
        self._stored: set[str] | None = None  # the names of all that were loaded
        self._pyro_names: dict[nn.Parameter, str] = {}
        self._keys: dict[str, nn.Parameter] = {}  # of those weights, in the state
        self._dependants: list[nn.Module] = []  # those whose partner it is
        if partner is not None:
            partner._dependants.append(self)
        self._fixed = _fixed_parts(owner)
        self._has_run = self._is_training_them = False
        self.register_state_dict_post_hook(_with_all_that_it_keeps)

    def call(self, batch: Any) -> Any:
        """Run the program."""
        raise NotImplementedError

    def first_call(self) -> AbstractContextManager[object]:
        """Around the call that shows the weights."""
        raise NotImplementedError

    def forward(self, batch: Any) -> Any:
        if self._waiting or not self._has_run:
            self._find_weights(batch)
            register(self)  # the hook that did so came too early
        result, found = self._watched(batch, self.training)
        if found.names - self._names:
            if self._is_training_them and torch.is_grad_enabled():
                raise InputError(
                    f'The parameter "{min(found.names - self._names)}" first appeared after '
                    "training had begun, so it would not train. Register it in every call."
                )
            if not self._is_training_them:
                self._adopt(found)
        return result

    def make_weights(self, batch: Any) -> None:
        self._find_weights(batch)
        self._is_training_them = True

    def expect_weights(self, weights: Mapping[str, Tensor]) -> None:
        """The parts of the user's own module are found at once, so that it too is loaded."""
        keys = {name.partition(".")[0] for name in weights}
        paths = {} if self.owner is None else dict(self.owner.named_modules())
        for path, module in paths.items():
            if _key("part", path) in keys:
                self.add_module(_key("part", path), module)
        self._waiting = {name: each.clone() for name, each in weights.items()}
        self._stored = set(weights)
        self._fill()

    def pyro_names(self) -> dict[nn.Parameter, str]:
        return self._pyro_names

    def params(self) -> dict[str, Tensor]:
        """The present value of each `pyro.param` of the program, within its constraint."""
        if not self._has_run:
            raise InputError(_NOT_YET)
        params, bounds = self._store["params"], self._store["constraints"]
        names = sorted(name for name in self._names & params.keys() if _IN_A_MODULE not in name)
        return {name: transform_to(bounds[name])(params[name]).detach().clone() for name in names}

    @isolated()
    def _find_weights(self, batch: Any) -> None:
        """By a call that no handler sees, and that changes no random stream or running mean."""
        if self.partner is not None:
            self.partner._find_weights(batch)
            for part, entries in self.partner._store.items():
                self._store[part] |= {k: entries[k] for k in entries.keys() & self.partner._names}
        with torch.random.fork_rng([]), torch.no_grad(), poutine.block():
            with pyro.validation_enabled(False), self.first_call():
                _, found = self._watched(batch, training=False)
            self._adopt(found)
        self._has_run = True
        self._fill()

    def _watched(self, batch: Any, training: bool) -> tuple[Any, "_Registered"]:
        store = pyro.get_param_store()
        with _Registered(self._names, training) as found, store.scope(self._store):
            for module in (self.owner, *self.children()):
                found.put_in_mode(module, training)
            for module in self._fixed:
                found.put_in_mode(module, training=False)
            result = self.call(batch)
        if torch.is_grad_enabled():
            dict(store.items())  # a scope cuts the links by which `SVI` finds the outer store's
        return result, found

    def _adopt(self, found: "_Registered") -> None:
        if self._is_a_module:
            found.modules = {"": self.owner} | found.modules
        paths = {} if self.owner is None else {m: path for path, m in self.owner.named_modules()}
        for name, module in found.modules.items():
            key = _key("part", paths[module]) if module in paths else _key("module", name)
            weights, theirs = {*module.parameters()}, self._weights_of(self.partner)
            if not weights <= theirs | self._weights_of(self):
                (self.partner if weights & theirs else self).add_module(key, module)
            for path, weight in module.named_parameters():
                self._pyro_names[weight] = pyro.params.param_with_module_name(name, path)
        params, owned = self._store["params"], self._weights_of(self, self.partner)
        new = found.names - self._names
        for name in sorted(name for name in new & params.keys() if _IN_A_MODULE not in name):
            weight = found.given.get(name, params[name])
            if not isinstance(weight, nn.Parameter):
                weight = nn.Parameter(weight.detach().clone())
            params[name], self._pyro_names[weight] = weight, name
            if weight not in owned:
                self.register_parameter(_key("param", name), weight)
        self._names |= found.names
        self._keys = dict(self.named_parameters())

    @staticmethod
    def _weights_of(*modules: nn.Module | None) -> set[nn.Parameter]:
        return {weight for each in modules if each is not None for weight in each.parameters()}

    def _rest(self) -> dict[str, Tensor]:
        """The tensors of the user's module that neither program registers."""
        is_partners = self.partner is not None and self.partner.owner is self.owner
        if self.owner is None or self._is_a_module or is_partners:
            return {}
        holders = nn.ModuleList([self, *self._dependants])
        held = {*holders.parameters(), *holders.buffers()}
        tensors = self.owner.state_dict(keep_vars=True).items()
        rest = {_key("rest", path): each for path, each in tensors if each not in held}
        return rest if self._stored is None else {k: rest[k] for k in rest.keys() & self._stored}

    @torch.no_grad()
    def _fill(self) -> None:
        """Give the weights that have been found their stored values."""
        weights = dict(self.named_parameters())
        if self._stored is not None and (new := weights.keys() - self._stored):
            raise InputError(f"The saved weights do not fit: the run has no {min(new)}.")
        live = weights | dict(self.named_buffers()) | self._rest()
        for name in live.keys() & self._waiting.keys():
            if (shape := self._waiting[name].shape) != live[name].shape:
                raise InputError(
                    f"The saved weights do not fit: {name} is {list(shape)} in the run, and "
                    f"{list(live[name].shape)} here."
                )
            live[name].copy_(self._waiting.pop(name))


_IN_A_MODULE = pyro.params.param_with_module_name("", "")  # what such a weight's name has in it
_NOT_YET = (
    "A program from from_pyro shows its parameters only when it is called, and this one has not "
    "been. First train it, or score or check it on a few documents."
)


def _key(kind: str, name: str) -> str:
    return f"{kind}:{name.replace('.', '/')}"  # torch keeps the dot for paths


def _copy_of(state: Mapping[str, Any]) -> Any:
    """A module's weights stay as they are, since the module holds them itself."""
    params = {
        name: each if _IN_A_MODULE in name else nn.Parameter(each.detach().clone())
        for name, each in state["params"].items()
    }
    return {"params": params, "constraints": state["constraints"]}


def _fixed_parts(owner: nn.Module | None) -> list[nn.Module]:
    """Those that the user has frozen and put in evaluation mode, such as a pretrained network."""
    parts = [] if owner is None else [part for part in owner.modules() if not part.training]
    return [part for part in parts if {each.requires_grad for each in part.parameters()} == {False}]


def _with_all_that_it_keeps(
    module: OwnsItsParameters, state: dict[str, Tensor], prefix: str, _: object
) -> None:
    if not module._has_run and module._stored is None:
        raise InputError(_NOT_YET)
    # A `PyroModule` that the user calls takes the weights of the user's store in place of its own.
    held = dict(module.named_parameters())
    swapped = {key: each for key, each in module._keys.items() if held.get(key, each) is not each}
    for key, each in (swapped | module._rest() | module._waiting).items():
        state[prefix + key] = each


class _Registered(Messenger):
    """What a program registers in one call. No handler outside this one sees those parameters.

    Attributes:
        names: Of all of them.
        modules: Those that `pyro.module` was given, if any of their names is not `known`.
        given: The `nn.Parameter`s that `pyro.param` was given to register.
    """

    def __init__(self, known: set[str], training: bool) -> None:
        super().__init__()
        self.known, self.training, self.modes = known, training, ExitStack()
        self.names: set[str] = set()
        self.modules: dict[str, Any] = {}
        self.given: dict[str, nn.Parameter] = {}

    def put_in_mode(self, module: nn.Module | None, training: bool) -> None:
        """Until the call ends."""
        if module is not None and module.training != training:
            self.modes.enter_context(switched_to(training, module))

    def __exit__(self, *error: Any) -> None:
        self.modes.close()
        super().__exit__(*error)

    def _pyro_param(self, site: Site) -> None:
        site["stop"] = True
        self.names.add(name := site["name"])
        if name in self.known:
            return
        if _IN_A_MODULE in name:
            self.modules.update(called := _module_being_registered())
            for module in called.values():
                self.put_in_mode(module, self.training)
        is_free = site["kwargs"].get("constraint", constraints.real) is constraints.real
        for each in site["args"][1:2]:
            if isinstance(each, nn.Parameter) and is_free:
                self.given[name] = each


def _module_being_registered() -> dict[str, nn.Module]:
    """By its name. `pyro.module` tells handlers only of the parameters, and a module's buffers and
    mode matter too. So this reads the arguments of the call that is under way."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not pyro.module.__code__:
        frame = frame.f_back
    return {} if frame is None else {frame.f_locals["name"]: frame.f_locals["nn_module"]}
