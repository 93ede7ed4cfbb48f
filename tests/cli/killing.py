"""A command that is killed half way through writing a file of a checkpoint."""

import itertools
import os
import signal

import torch

from ppl_models.cli.main import main
from ppl_models.run import storage


def run(words, fatal_file):
    torch.set_num_threads(1)
    save, count = storage._save, itertools.count(1)

    def save_or_die(tensors, path):
        save(tensors, path)
        if next(count) == fatal_file:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    storage._save = save_or_die
    main(words)
