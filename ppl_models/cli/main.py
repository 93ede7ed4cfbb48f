"""The entry point: run a command, and turn a user's mistake into one message."""

import io
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

from ppl_models.allocator import keep_freed_memory
from ppl_models.cli.parser import parse
from ppl_models.errors import InputError

_SHARED = ("train", "evaluate", "compare", "encode")
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc", re.I)
_LESS = "Try shorter documents (--max-tokens), fewer (--limit), or another --device."
_LESS_MEMORY = {
    "train": "Any checkpoint is whole. Most models can --resume with --micro-batch-size or "
    "--gradient-checkpointing. Or start with smaller batches or networks, or --lora-rank.",
    **dict.fromkeys(["generate", "interpolate", "rewrite"], "Try a smaller --batch-size."),
}


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whose encoding, such as cp1252, may lack letters
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    keep_freed_memory()
    try:
        given = parse(sys.argv[1:] if argv is None else argv)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    name, as_json = given.pop("command"), given.pop("json", False)
    from ppl_models import processes  # it imports torch, which --help does without

    speaks = processes.is_first()
    try:
        if processes.count() > 1 and name not in _SHARED:
            raise InputError(
                f"{name} runs in one process. These take several: {', '.join(_SHARED)}."
            )
        # Whatever a library or a user's guide prints is not part of the result.
        with warnings.catch_warnings(), redirect_stdout(sys.stderr if speaks else io.StringIO()):
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
            command = import_module(f"ppl_models.cli.{name}")
            result = command.run(given)
        if speaks:
            public = {key: value for key, value in result.items() if key[0] != "_"}  # `show`'s own
            print(json.dumps(public) if as_json else command.show(result), flush=True)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except FloatingPointError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch has no class of error for this.
        if not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        print(
            f"error: There is not enough memory. {_LESS_MEMORY.get(name, _LESS)}", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0 if result.get("finished", True) else 130
