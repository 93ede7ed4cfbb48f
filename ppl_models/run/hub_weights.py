"""Files of weights that name, and do not copy, the tensors that the Hugging Face Hub has.

Only content decides. A tensor is compared with the Hub's file in the local cache as it is saved,
so it does not matter what it is called, whether it is frozen, or how it came by its values.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ppl_models.errors import InputError, first_line
from ppl_models.run.hub import cached_snapshots
from ppl_models.run.schema import WEIGHTS_FILE, HubNetwork, HubNetworks, HubWeight, validated

# 16-bit training leaves the matrices under LoRA's adapters rounded.
_ROUNDINGS: tuple[Literal["bfloat16", "float16"] | None, ...] = (None, "bfloat16", "float16")
# For a smaller share, such as an unused pooler, a run is not worth tying to a download.
_LEAST_SHARE = 0.5
_WAY_OUT = "Or use a copy of the run that was saved with self_contained=True."


class Split(NamedTuple):
    """Tensors as a run keeps them: those that go into its file, and where the others are."""

    own: dict[str, Tensor]
    networks: list[HubNetwork]

    def save_list(self, file: Path) -> None:
        """Write, beside this file of weights, what it leaves out."""
        if self.networks:
            listed = [each.model_dump(exclude_none=True) for each in self.networks]
            _list_of(file).write_text(json.dumps(listed, indent=2), encoding="utf-8")


def split(tensors: Mapping[str, Tensor], sources: Mapping[str, str]) -> Split:
    """Leave out what the Hub has.

    Args:
        tensors: By their names in a run's file.
        sources: The source of each pretrained network, by its module's name.
    """
    own, networks = dict(tensors), []
    for module, source in sources.items():
        # A checkpoint puts a word such as "best" before a weight's name.
        inside = re.compile(rf"(\w+\.)?{re.escape(module)}\.")
        part = {name: each for name, each in own.items() if inside.match(name)}
        if part and (network := _on_the_hub(part, source)):
            networks.append(network)
            own = {name: each for name, each in own.items() if name not in network.weights}
    return Split(own, networks)


def _on_the_hub(tensors: Mapping[str, Tensor], source: str) -> HubNetwork | None:
    """The cached revision that has the most of these tensors, if it has enough of them."""

    def size(names: Iterable[str]) -> int:
        return sum(tensors[name].numel() for name in names)

    matches = {snapshot: _matches(tensors, snapshot) for snapshot in cached_snapshots(source)}
    snapshot = max(matches, key=lambda each: size(matches[each]), default=None)
    if snapshot is None or size(matches[snapshot]) <= _LEAST_SHARE * size(tensors):
        return None
    weights = matches[snapshot]
    files = {name: _sha256(snapshot / name) for name in sorted({e.file for e in weights.values()})}
    if any(_is_edited(snapshot / name, digest) for name, digest in files.items()):
        return None
    return HubNetwork(name=source, revision=snapshot.name, sha256=files, weights=weights)


def _matches(tensors: Mapping[str, Tensor], snapshot: Path) -> dict[str, HubWeight]:
    """Where this revision's files have each tensor that they have."""
    try:
        names = sorted(e.name for e in snapshot.iterdir() if re.match(WEIGHTS_FILE, e.name))
        files = {name: load_file(snapshot / name) for name in names}
    except (OSError, SafetensorError):  # a damaged cache must not cost a training its checkpoint
        return {}
    alike: dict[object, list[HubWeight]] = defaultdict(list)
    for rounded_to in _ROUNDINGS:
        for file, theirs in files.items():
            for key, tensor in theirs.items():
                if tensor.is_floating_point() and tensor.itemsize > 1:  # not a quantised one
                    place = HubWeight(file=file, key=key, rounded_to=rounded_to)
                    alike[tensor.shape, _start(tensor, rounded_to)].append(place)
    found = {}
    for name, tensor in tensors.items():
        for place in alike[tensor.shape, _start(tensor)]:
            original = files[place.file].get(place.key)
            if original is not None and torch.equal(
                tensor.cpu(), _rounded(original, place.rounded_to)
            ):
                found[name] = place
                del files[place.file][place.key]  # the limit on sizes counts each place once
                break
    return found


def _start(tensor: Tensor, rounded_to: str | None = None) -> tuple[float, ...]:
    """A few numbers tell most tensors apart, so few pairs are compared in full."""
    return tuple(_rounded(tensor.flatten()[:8], rounded_to).tolist())


def _rounded(tensor: Tensor, to: str | None) -> Tensor:
    return tensor if to is None else tensor.to(getattr(torch, to))


def _is_edited(file: Path, digest: str) -> bool:
    """The cache links to a large file by the hash that the Hub gave for it."""
    target = file.readlink().name if file.is_symlink() else ""
    return len(target) == len(digest) and target != digest


def _sha256(file: Path) -> str:
    about = file.stat()
    return _hashed(file.resolve(), about.st_size, about.st_mtime_ns, about.st_ctime_ns)


@lru_cache(maxsize=1024)
def _hashed(file: Path, *state: int) -> str:
    """A process reads a file once for all of its checkpoints, unless the file's `state` changes."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _list_of(file: Path) -> Path:
    return file.with_suffix(".hub.json")


def listed_beside(file: Path) -> list[HubNetwork]:
    """The networks that have what this file of weights leaves out. A ValueError if it is wrong."""
    if not (listing := _list_of(file)).exists():
        return []
    try:
        content = json.loads(listing.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {listing.name} is not JSON ({first_line(error)}).") from error
    return validated(HubNetworks, content, listing.name).root


def fetched(networks: Iterable[HubNetwork], rounded: bool) -> dict[str, Tensor]:
    """The tensors that were left out, by their names in the run.

    Names that share a place share a tensor, so a long list cannot take more memory than the files.

    Args:
        networks: As `listed_beside` gives them.
        rounded: Whether to round them as the run had them. Without that they are only mapped into
            memory, which is enough for their shapes.
    """
    files: dict[str, dict[str, Tensor]] = {}  # by their hashes
    places: dict[tuple[str, str, str | None], Tensor] = {}
    tensors = {}
    for network in networks:
        for file, digest in network.sha256.items():
            if digest not in files:
                files[digest] = load_file(_verified(network, file))
        for name, weight in network.weights.items():
            digest, to = network.sha256[weight.file], weight.rounded_to if rounded else None
            if (place := (digest, weight.key, to)) not in places:
                places[place] = _rounded(files[digest][weight.key], to)
            tensors[name] = places[place]
    return tensors


def _verified(network: HubNetwork, file: str) -> Path:
    """From the cache, or else from the Hub. A local folder of that name is never read."""
    from huggingface_hub import hf_hub_download

    needs = f'It needs the weights of "{network.name}" at revision {network.revision}'
    download = f"hf download {network.name} {file} --revision {network.revision}"
    try:
        path = Path(hf_hub_download(network.name, file, revision=network.revision))
        digest = _sha256(path)
    except Exception as error:  # its classes are those of whichever HTTP library it has
        raise InputError(
            f"{needs}, which are missing: {file} is not in the cache, and the Hub did not give it "
            f"({first_line(error)}). With a connection, run `{download}`, and for a private or "
            f"gated network first `hf auth login`. {_WAY_OUT}"
        ) from error
    if digest != network.sha256[file]:
        raise InputError(
            f"{needs}, which have changed: {path} has the SHA-256 {digest}, and the run was saved "
            f"with {network.sha256[file]}. Get the file again with `{download} --force-download`. "
            f"{_WAY_OUT}"
        )
    return path
