"""The entry point: run a command, and turn a user's mistake into one message."""

import json
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

from ppl_models.cli.allocator import keep_freed_memory
from ppl_models.cli.parser import build_parser
from ppl_models.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    given = vars(build_parser().parse_args(argv))
    name, as_json = given.pop("command"), given.pop("json", False)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    keep_freed_memory()
    try:
        # Whatever a library or a user's guide prints is not part of the result.
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
            command = import_module(f"ppl_models.cli.{name}")
            result = command.run(given)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except FloatingPointError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(result) if as_json else command.show(result))
    return 0 if result.get("finished", True) else 130
