"""A model with its guide, and all that can be done with the pair."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppl_models.data.corpus import Texts
from ppl_models.data.files import OutputFile
from ppl_models.errors import InputError
from ppl_models.infer.traces import Guide
from ppl_models.models.text_model import Title
from ppl_models.recipes import recipe_for
from ppl_models.recipes.options import Drawing, Imputing
from ppl_models.runs import abilities, steering, vectors
from ppl_models.runs.encoding import encode
from ppl_models.runs.imputing import Imputation, impute
from ppl_models.runs.posterior import Posterior, clusters, posterior
from ppl_models.runs.steering import Keep, Text
from ppl_models.runs.store import StoredRun, check_owns_parameters, write_run
from ppl_models.train.logs import MetricsFile
from ppl_models.train.loop import Record
from ppl_models.train.snapshots import METRICS, claim, files_of_run


@dataclass(eq=False, repr=False)
class Run:
    """`fit` and `load` return one. After a training script of your own, make one to save or score.

    `history` has a record for each step and validation; `settings` are those of the training.
    """

    model: Any
    guide: Guide | None = None
    settings: dict[str, Any] = field(default_factory=dict, kw_only=True)
    history: list[Record] = field(default_factory=list, kw_only=True)

    def __post_init__(self) -> None:
        self._lacks_its_guide = False
        self.folder: Path | None = None  # that it was loaded from, or trained into
        self.recipe = recipe_for(self.model)

    def __repr__(self) -> str:
        guide = "no guide" if self.guide is None else type(self.guide).__name__
        return f"<Run of {self.model.kind} with {guide}>"

    @property
    def files(self) -> list[Path]:
        """Those that hold it, which no output may replace."""
        return files_of_run(self.folder)

    def evaluate(self, texts: Any, **scoring: Any) -> Any:
        """The likelihood, and for text the perplexity. A GMVAE takes vectors.

        The options are `particles`, `estimator` ("is" or "smc"), `refine`, `seed` and `progress`.
        NoRBERT and seq2seq are scored on filling holes, with `masking` and `output` in place of
        the first three.
        """
        options = self.recipe.scoring.parse(scoring)
        return self.recipe.evaluate(self.model, self.guide, texts, options)

    def generate(
        self,
        n: int | None = None,
        *,
        title: Title = None,
        like: Texts | None = None,
        keep: Keep = "all",
        opening: str | None = None,
        shift: Tensor | None = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> list[str]:
        """`n` texts (one, if not given) from the prior.

        like: instead, a text from each of these documents' posteriors; with keep="global", from
            its z_t alone.
        opening: each text begins with this. Without `like`, the latents are from its posterior.
        shift: is added to z_t. See `direction`.

        The options are `temperature`, `top_k`, `top_p`, `max_length` and `batch_size`.
        """
        return steering.generate(
            self.model, self.guide, n, title, like, keep, opening, shift, seed, sampling
        )

    def interpolate(
        self,
        start: Text | None = None,
        end: Text | None = None,
        *,
        n: int = 5,
        title: str | None = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> list[str]:
        """`n` texts along the line between two documents' z_t. The prior draws an end not given.

        The texts share all other random numbers, so they differ by z_t alone.
        """
        return steering.interpolate(self.model, self.guide, (start, end), n, title, seed, sampling)

    def rewrite(
        self,
        text: Text,
        sentence: int,
        *,
        n: int = 1,
        title: str | None = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> list[str]:
        """`n` copies of the text, each with this sentence (from 0) written from a new z_i."""
        return steering.rewrite(self.model, self.guide, text, sentence, n, title, seed, sampling)

    def direction(self, start: Texts, end: Texts) -> Tensor:
        """The mean z_t of the documents `end`, less that of `start`: a `shift` for `generate`."""
        return steering.direction(self.model, self.guide, start, end)

    def decode(
        self,
        z_t: Tensor | None = None,
        z: Sequence[Tensor] | Tensor | None = None,
        *,
        title: Title = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> list[str]:
        """A text for each row of `z_t`, with `generate`'s options.

        `z` has a [sentences, local_dim] tensor for each text. The prior draws what is not given.
        """
        return abilities.decode(self.model, z_t, z, title, seed, sampling)

    def posterior(self, texts: Texts, **options: Any) -> Posterior:
        """The mean, scale and draws of z_t and of each z_i. The options are `draws` and `seed`."""
        return posterior(self.model, self.guide, texts, Drawing.parse(options))

    def encode(
        self,
        texts: Texts,
        out: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> None:
        """Write the posterior to an HDF5 file, a block at a time. The options are the same."""
        file = OutputFile(out, overwrite, [*getattr(texts, "files", ()), *self.files])
        encode(self.model, self.guide, texts, file, Drawing.parse(options), progress)

    def clusters(self, texts: Any, *, seed: int = 0) -> Tensor:
        """[documents, clusters]: how likely each is to be from each part of a mixture prior."""
        return clusters(self.model, self.guide, texts, seed)

    def impute(self, texts: Texts, **options: Any) -> list[Imputation]:
        """Fill each [MASK], for NoRBERT or seq2seq: one result for each text, or each sample.

        The options are `samples`, `temperature`, `top`, `masking`, `rewrite`, `output`, `seed` and
        `progress`.
        """
        return impute(self.model, texts, Imputing.parse(options))

    def sample(
        self,
        n: int | None = None,
        *,
        condition: Any = None,
        noisy: bool = False,
        seed: int | None = None,
    ) -> Tensor:
        """`n` vectors from a GMVAE: the decoder's means, or if `noisy` draws around them.

        condition: a matrix with one row, or with one for each vector.
        """
        return vectors.sample(self.model, n, condition, noisy, seed)

    def reconstruct(self, x: Any, *, output: str = "sample", seed: int | None = None) -> Tensor:
        """Each vector, through a GMVAE's guide and decoder.

        output: "sample" is the decoder's mean at a draw of z, "noisy" adds the decoder's noise,
            and "mean" draws nothing.
        """
        return vectors.reconstruct(self.model, self.guide, x, output, seed)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder that `load` and the command open."""
        if self._lacks_its_guide and self.guide is None:
            raise InputError(
                "This run was loaded without its custom guide, which saving would lose."
            )
        check_owns_parameters(self.model, self.guide)
        folder = Path(path).expanduser()
        with claim(folder, replace=overwrite):
            write_run(folder, self.model, self.guide, self.settings, self.history)
            MetricsFile(folder / METRICS, self.history)


def load(
    path: str | os.PathLike[str],
    *,
    model: Any = None,
    guide: Any = None,
    device: str | torch.device = "auto",
) -> Run:
    """Open a saved run, in evaluation mode. It needs no network.

    A run keeps no code. For a model with custom parts, pass one built the same way. For a custom
    guide, pass its class or an instance; without it the run can still generate.
    """
    stored = StoredRun(path)
    run = Run(*stored.build(model, guide, device), settings=stored.settings, history=stored.history)
    run._lacks_its_guide = run.guide is None and stored.index["guide"] is not None
    run.folder = stored.folder
    return run
