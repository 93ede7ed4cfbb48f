"""Runs on the Hugging Face Hub: finding one by its name, and what is shared of one."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from ppl_models.errors import InputError, first_line, warn
from ppl_models.run.schema import COMMIT, HUB_NAME
from ppl_models.train.logs import summarise
from ppl_models.train.snapshots import INDEX

_NAME = re.compile(r"(?P<sure>hf://)?(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?")
_FILES = [INDEX, "snapshot-*/*"]
_README, _CARD = "README.md", "run-card.md"
_SIGNATURE = "\n<!-- A push by ppl-models renews this card, unless you have edited it. "
_OF_THE_MACHINE = ("device", "track")


def located(path: Any, revision: str | None = None) -> Path:
    """The run's folder. A string such as user/run is the Hub's, unless there is a folder user."""
    local, found = Path(path).expanduser(), _NAME.fullmatch(path) if isinstance(path, str) else None
    # With its parent here, a missing run is a mistyped path, and not a stranger's upload.
    if found is None or (not found["sure"] and local.parent.is_dir()):
        if revision is not None:
            raise InputError(f"revision is for a run on the Hub, and {path} is a local path.")
        return local
    if revision and found["revision"]:
        raise InputError(f"{path} names a revision already.")
    from huggingface_hub import snapshot_download

    try:
        revision = revision or found["revision"]
        return Path(snapshot_download(found["name"], revision=revision, allow_patterns=_FILES))
    except Exception as error:  # its classes are those of whichever HTTP library it has
        raise InputError(
            f"{path} is not a run: it does not exist here, and the Hub did not give it "
            f"({first_line(error)}). For a private run, first log in with `hf auth login`."
        ) from error


def upload(folder: Path, name: str, private: bool, card: str) -> str:
    """Make `folder` the repository's run. Returns the address of the commit."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        name = api.create_repo(name, private=private, exist_ok=True).repo_id
        about = api.model_info(name)
        if private and not about.private:
            raise InputError(f"{name} exists and is public. To push to it, pass private=False.")
        files = {each.rfilename for each in about.siblings or ()}
        if files - {".gitattributes", _README} and INDEX not in files:
            raise InputError(f"{name} holds files that are not a run's. Choose another name.")
        keeps_readme = _README in files and not _has_our_card(name)
        (folder / (_CARD if keeps_readme else _README)).write_text(_signed(card), encoding="utf-8")
        commit = api.upload_folder(
            repo_id=name,
            folder_path=folder,
            delete_patterns=[*_FILES, _CARD],
            commit_message="Upload a run of ppl-models",
        )
        # `create_repo` leaves an existing one as it is. Last, so that a failed push opens nothing.
        if about.private and not private:
            api.update_repo_settings(name, private=False)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot push to {name}: {first_line(error)}. To push, log in with `hf auth login` and "
            "a token that has write access."
        ) from error
    if keeps_readme:
        warn(
            f"{name} keeps its {_README}, which may hold your own words. This run's model card is "
            f"in {_CARD} beside it."
        )
    return commit.commit_url


def _signed(card: str) -> str:
    """The last line shows whether anyone has edited the others since."""
    digest = hashlib.sha256(card.encode()).hexdigest()[:16]
    return f"{card}{_SIGNATURE}{digest} -->\n"


def _has_our_card(name: str) -> bool:
    """Whether the repository's README is just as a push left it."""
    from huggingface_hub import hf_hub_download

    text = Path(hf_hub_download(name, _README)).read_text(encoding="utf-8", errors="replace")
    return text == _signed(text.rpartition(_SIGNATURE)[0])


def make_shareable(folder: Path, learned: Collection[str]) -> dict[str, Any]:
    """Take local paths and the data's fingerprints out of a run's files. Returns its index.

    The `learned` options hold the data's own words, which stay as they are.
    """
    index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
    local = [source for source in index["networks"] if not cached_snapshots(source)]
    names = {source: f"network-{index['networks'].index(source)}" for source in local}
    settings = {k: value for k, value in index["settings"].items() if k not in _OF_THE_MACHINE}
    if isinstance(settings.get("data"), dict):
        settings["data"] = {k: value for k, value in settings["data"].items() if k != "identity"}
    words = {k: each for k, each in index["model"]["options"].items() if k in learned}
    for about in filter(None, (index["model"], index["guide"])):
        for options in filter(None, (about["options"], about.get("arguments"))):
            options |= {
                k: names[v] for k, v in options.items() if isinstance(v, str) and v in names
            }
    index = _without_paths(index | {"settings": settings}, names)
    index["model"]["options"] |= words
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
    for file in folder.glob("snapshot-*/network-*/*config.json"):
        config = _without_paths(json.loads(file.read_text(encoding="utf-8")), names)
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")
    return index


def cached_snapshots(source: str) -> list[Path]:
    """The folder of each revision of a network in the Hub's cache, with the main branch's first.

    A local network has none. That also tells a name from a folder that has since been moved.
    """
    from huggingface_hub import constants, try_to_load_from_cache

    if not re.fullmatch(HUB_NAME, source) or Path(source).exists():
        return []
    # This is the cache's documented layout. `scan_cache_dir` would walk every other network too.
    folder = Path(constants.HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "snapshots")
    found = (each for each in folder.glob("*/") if re.fullmatch(COMMIT, each.name))
    main = try_to_load_from_cache(source, "config.json")
    return sorted(found, key=lambda each: (str(each / "config.json") != main, each.name))


def _is_path(text: str) -> bool:
    """Only one that shows where it lies. A word such as "/" or "." may be in a vocabulary."""
    return bool(re.match(r"(?:~\w*|\.\.?|[A-Za-z]:)?[/\\][^\n]*\w", text))


def _without_paths(value: Any, names: Mapping[str, str], key: str = "") -> Any:
    if key == "vocabulary" or key.endswith(("_token", "_tokens")):
        return value  # these are the data's own words
    if isinstance(value, dict):
        return {name: _without_paths(each, names, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each, names, key) for each in value]
    if not isinstance(value, str):
        return value
    if value in names and (key == "networks" or "path" in key or len(PurePath(value).parts) > 1):
        return names[value]
    is_file = (
        key == "condition"
        or _is_path(value)
        or (len(PurePath(value).parts) > 1 and Path(value).exists())
    )
    return PureWindowsPath(value).name if is_file else value


def model_card(name: str, index: Mapping[str, Any], history: Any, scores: Any) -> str:
    from huggingface_hub import ModelCardData

    model, guide, settings = index["model"], index["guide"], index["settings"]
    bases = [source for source in index["networks"] if not source.startswith("network-")]
    tags = ["pyro", "latent-variable-model", model["kind"]]
    header = ModelCardData(library_name="ppl-models", tags=tags, base_model=bases or None)
    own = [f", model={model.get('class', 'model')}"] if model["custom"] else []
    own += [f", guide={guide['name']}"] if guide and guide["custom"] else []
    summary = summarise(history)
    figures = {} if scores is None else scores.rows()
    if summary["valid_loss"] is not None:
        figures["validation loss"] = f"{summary['valid_loss']:.3f}, at step {summary['best_step']}"
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {name.rpartition('/')[2]}",
        f"This is a run of the model `{model['kind']}`"
        + (f" with the guide `{guide['name']}`" if guide else "")
        + f", saved by ppl-models {index['versions']['ppl-models']}. It holds weights, and no code."
        + (" To load it, you need its author's own classes." if own else ""),
        f'```python\nimport ppl_models as ppl\n\nrun = ppl.load("{name}"{"".join(own)})\n```',
        "## Scores",
        _block(figures) if figures else "None were given.",
        "## Settings",
        _block(model["options"] | (guide["options"] if guide else {})),
        "## Training",
        _block({k: v for k, v in settings.items() if k != "reading"} or {"by": "a script"}),
    ]
    return "\n\n".join(parts) + "\n"


def _block(values: Mapping[str, Any]) -> str:
    """Indented, so that no value is read as Markdown. Long lists are left to run.json."""
    lines = (f"{name}: {value}" for name, value in values.items() if value is not None)
    return "\n".join(f"    {' '.join(line.split())}" for line in lines if len(line) < 300)
