"""The progress bar that every long piece of work shows."""

import sys
from typing import Any

from tqdm.auto import tqdm

from ppl_models import processes


def progress_bar(**options: Any) -> tqdm:
    """On standard error. In a log file it is redrawn seldom. Only the first process has one."""
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    options["disable"] = options.get("disable") or not processes.is_first()
    return tqdm(mininterval=0.5 if is_live else 30, miniters=0, **options)
