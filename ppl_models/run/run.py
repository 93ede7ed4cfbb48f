"""A model with its guide, and all that can be done with the pair."""

import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ppl_models.data.config import Policy
from ppl_models.data.corpus import Texts
from ppl_models.data.document import Document
from ppl_models.data.files import OutputFile, PathLike
from ppl_models.data.seen import digests_of_texts, trained_on
from ppl_models.errors import InputError
from ppl_models.infer.config import Estimator
from ppl_models.infer.traces import Guide
from ppl_models.protocol import kind_of, learned_options_of, offered, optional_method, require_model
from ppl_models.run.clusters import clusters
from ppl_models.run.codes import embed
from ppl_models.run.config import GenerationConfig, PosteriorConfig, SamplingConfig, settings_of
from ppl_models.run.documents import kept_by
from ppl_models.run.encode import encode
from ppl_models.run.evaluate import evaluate
from ppl_models.run.hub import make_shareable, model_card, upload
from ppl_models.run.latents import posterior
from ppl_models.run.posterior import Posterior
from ppl_models.run.storage import StoredRun, check_owns_parameters, write_run
from ppl_models.train.logs import MetricsFile
from ppl_models.train.snapshots import METRICS, claim, files_of_run

_GENERATION, _SAMPLING = GenerationConfig.model_construct(), SamplingConfig.model_construct()

Title = str | Sequence[str] | None
Fields = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclass(eq=False, repr=False)
class Run:
    """A model with its guide. `fit` and `load` return one.

    After a training script of your own, make one to save or score the pair.

    Args:
        model: Any `Model`.
        guide: Its guide, or None.
        trained_on: The texts that your script trained on, so that scoring them gives a warning.
            `fit`, and `SVI` with one of our objectives, note them without this.
        settings: Those of the training.
        history: A record for each step and validation.

    Examples:
        >>> ppl.Run(model, guide)
        <Run of ht-hvae with MeanField>
    """

    model: Any
    guide: Guide | None = None
    settings: dict[str, Any] = field(default_factory=dict, kw_only=True)
    history: list[dict[str, Any]] = field(default_factory=list, kw_only=True)
    trained_on: InitVar[Iterable[Any] | None] = field(default=None, kw_only=True)

    def __post_init__(self, texts: Iterable[Any] | None) -> None:
        require_model(self.model)
        self.folder: Path | None = None  # that it was loaded from, or trained into
        self.lacks_its_guide = False  # it was loaded without its custom guide
        if texts is not None:
            trained_on(self.model).update(digests_of_texts(kept_by(self.model, texts)))

    def __repr__(self) -> str:
        guide = "no guide" if self.guide is None else type(self.guide).__name__
        return f"<Run of {kind_of(self.model)} with {guide}>"

    @property
    def files(self) -> list[Path]:
        """Those that hold it, which no output may replace."""
        return files_of_run(self.folder)

    def evaluate(
        self,
        texts: Any,
        *,
        particles: int | None = None,
        estimator: Estimator | None = None,
        temperatures: int | None = None,
        refine: int | None = None,
        masking: Policy | None = None,
        output: Literal["sample", "noisy", "mean", "read"] | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Any:
        """Score documents by their likelihood, or for NoRBERT and seq2seq by filling masks.

        Args:
            texts: A corpus, or whatever else the model takes as data.
            particles: Draws of the latents for each document, or chains. If not given they are 32,
                but annealing takes 8 on a stand-in and 256 for a small model.
            estimator: "ais" for annealed importance sampling, "is" for plain importance sampling,
                or "smc". The default is "ais" for a model that has a stand-in for its likelihood,
                as HT-HVAE and most other text VAEs have, and "is" for any other.
            temperatures: For "ais". If not given, as many as each document needs, up to 200,
                or 1,000 for a small model.
            refine: First fit the guide to each document for this many steps.
            masking: For a model that fills masks, the policy; "low" if not given.
            output: For such a model, what its layer gives.
            seed: Of every random draw.
            progress: Whether to show a progress bar.

        Returns:
            The figures as attributes, such as `log_likelihood`, `elbo`, `kl` by site and, if the
            model counts tokens, `perplexity`. It also has `per_document`, `to_dict()` and
            `against(other)`.

        Examples:
            >>> run.evaluate(corpus[:2], particles=2).documents
            2
        """
        config = settings_of(self.model).evaluation.of(
            particles=particles,
            estimator=estimator,
            temperatures=temperatures,
            refine=refine,
            masking=masking,
            output=output,
            seed=seed,
            progress=progress,
        )
        return evaluate(self.model, self.guide, texts, config)

    def posterior(
        self,
        texts: Any,
        *,
        method: Literal["guide", "ais"] = "guide",
        draws: int = _SAMPLING.draws,
        seed: int = 0,
        progress: bool = True,
    ) -> Posterior:
        """Each document's posterior at every site: the guide's, or the model's true one.

        Args:
            texts: A corpus, or whatever else the model takes as data.
            method: "guide", or "ais" for the true posterior. That anneals a chain for each draw,
                or as many as `evaluate` would, and resamples them by their weights.
            draws: How many to keep for each document.
            seed: With a document's content, it decides that document's draws.
            progress: Whether annealing shows a progress bar.

        Returns:
            The `mean`, `scale` and `draws` of each site, as `posterior["h"]` or `posterior.h`,
            with `to_pandas` and `to_arviz`. By "ais" it also has its weights' `diagnostics`.

        Examples:
            >>> len(run.posterior(corpus[:3]).to_pandas())
            3
        """
        config = PosteriorConfig.of(method=method, draws=draws, seed=seed, progress=progress)
        return posterior(self.model, self.guide, texts, config)

    def embed(self, texts: Any, *, seed: int = 0) -> np.ndarray:
        """The posterior mean of each text's latent, with exactly one row for each, in their order.

        An empty text gets the prior's mean, and one that is too long for the model the mean of its
        pieces. The latent is the first that is one vector for each document, or the `code_site`.

        Args:
            texts: A list or a column of strings, a corpus, or whatever else the model takes.
            seed: Of the draws, for a guide whose mean has no closed form.

        Returns:
            [texts, dimensions], in float32.

        Examples:
            >>> run.embed(["The cat paints.", "", "A dog."]).shape
            (3, 3)
        """
        return embed(self.model, self.guide, texts, seed)

    def encode(
        self,
        texts: Any,
        out: PathLike,
        *,
        draws: int = _SAMPLING.draws,
        seed: int = 0,
        overwrite: bool = False,
        progress: bool = True,
    ) -> None:
        """Write the `posterior` to an HDF5 file, a block of documents at a time.

        Args:
            texts: A corpus, or whatever else the model takes as data.
            out: The file, whose layout docs/reference/formats.md gives.
            draws: How many to keep for each document.
            seed: As for `posterior`.
            overwrite: Whether to replace an existing file.
            progress: Whether to show a progress bar.

        Examples:
            >>> run.encode(corpus[:3], "posterior.h5")
        """
        file = OutputFile(out, overwrite, [*getattr(texts, "files", ()), *self.files])
        config = SamplingConfig.of(draws=draws, seed=seed)
        encode(self.model, self.guide, texts, file, config, progress)

    def clusters(self, texts: Any, *, seed: int = 0) -> Tensor:
        """How likely each document is to be from each component of the model's mixture prior.

        Args:
            texts: A corpus, or whatever else the model takes as data.
            seed: Of the guide's draws, which the probabilities are averaged over.

        Returns:
            [documents, components]

        Examples:
            >>> gmvae_run.clusters(vectors[:5]).shape
            torch.Size([5, 2])
        """
        return clusters(self.model, self.guide, texts, seed)

    def generate(
        self,
        n: int | None = None,
        *,
        title: Title = None,
        fields: Fields = None,
        like: Texts | None = None,
        keep: Literal["all", "global"] = "all",
        opening: str | None = None,
        shift: Tensor | None = None,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        guards: bool | None = None,
        guidance: float | None = None,
        precision: Literal["auto", "float32", "bfloat16"] = _GENERATION.precision,
        max_length: int = _GENERATION.max_length,
        batch_size: int = _GENERATION.batch_size,
    ) -> list[str]:
        """Generate texts, with latents from the prior that the model's `forward` states.

        Args:
            n: How many; one if not given.
            title: For a conditional model, one title for all texts or one for each.
            fields: For a model with covariates, one dict for all texts or one for each. A covariate
                that is not given is drawn as it occurred in training.
            like: In place of `n`, generate a text from each of these documents' posteriors.
            keep: What to take from those: "all" latents, or with "global" z_t alone.
            opening: Each text begins with this. Without `like`, the latents are from its posterior.
            shift: Is added to z_t. See `direction`.
            seed: Of every random draw. Without one, they come from torch's global stream.
            temperature: Divides the logits. 0 always takes the likeliest token.
            top_k: Draw from this many likeliest tokens, or with 0 from all. It is 50 if not given.
            top_p: Draw from the likeliest tokens that hold this probability.
            min_p: Draw from the tokens that have this share of the likeliest one's probability.
            repetition_penalty: Multiplies the log-probability of each token that has been used.
            no_repeat_ngram_size: Never repeat this many tokens in a row.
            guards: Against loops: the latents push less for a word each time that it is used, and
                no four tokens repeat. A sentence also ends only after a closing mark, and `like`
                takes a posterior's centre. If not given, they are on unless one of the six options
                before this one is given.
            guidance: Multiplies the latents' term in the logits, so that texts follow them more
                closely. It is 1 if not given.
            precision: Of the decoder's matrix products. "auto" is bfloat16 on a CPU that has it.
            max_length: Stop a text at this many tokens and markers.
            batch_size: How many texts are generated at once.

        Returns:
            The texts.

        Examples:
            >>> len(run.generate(2, seed=0, max_length=5))
            2
        """
        config = GenerationConfig.of(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            guards=guards,
            guidance=guidance,
            precision=precision,
            max_length=max_length,
            batch_size=batch_size,
        )
        generator = self._generator("generate", seed, config)
        return generator(
            n, title=title, fields=fields, like=like, keep=keep, opening=opening, shift=shift
        )

    def decode(
        self,
        z_t: Tensor | None = None,
        z: Sequence[Tensor] | Tensor | None = None,
        *,
        title: Title = None,
        fields: Fields = None,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        guards: bool | None = None,
        guidance: float | None = None,
        precision: Literal["auto", "float32", "bfloat16"] = _GENERATION.precision,
        max_length: int = _GENERATION.max_length,
        batch_size: int = _GENERATION.batch_size,
    ) -> list[str]:
        """Generate a text from each of these latents. The prior draws whatever is not given.

        Args:
            z_t: [texts, global_dim]. For a baseline, its codes.
            z: A [sentences, local_dim] tensor for each text.
            title, fields, seed, temperature, top_k, top_p, min_p: As for `generate`.
            repetition_penalty, no_repeat_ngram_size, guards, guidance: As for `generate`.
            precision, max_length, batch_size: As for `generate`.

        Returns:
            The texts.

        Examples:
            >>> len(run.decode(run.posterior(corpus[:2]).z_t.mean, max_length=5))
            2
        """
        config = GenerationConfig.of(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            guards=guards,
            guidance=guidance,
            precision=precision,
            max_length=max_length,
            batch_size=batch_size,
        )
        return self._generator("decode", seed, config)(z_t, z, title=title, fields=fields)

    def interpolate(
        self,
        start: str | Document | None = None,
        end: str | Document | None = None,
        *,
        n: int = 5,
        title: str | None = None,
        fields: Fields = None,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        guards: bool | None = None,
        guidance: float | None = None,
        precision: Literal["auto", "float32", "bfloat16"] = _GENERATION.precision,
        max_length: int = _GENERATION.max_length,
        batch_size: int = _GENERATION.batch_size,
    ) -> list[str]:
        """Generate texts along the line between two values of z_t.

        The texts share all other random numbers, so they differ by z_t alone.

        Args:
            start, end: Documents, whose posterior means are the ends. The prior draws an end that
                is not given.
            n: How many texts, with both ends.
            title, fields, seed, temperature, top_k, top_p, min_p: As for `generate`.
            repetition_penalty, no_repeat_ngram_size, guards, guidance: As for `generate`.
            precision, max_length, batch_size: As for `generate`.

        Returns:
            The texts, from `start` to `end`.

        Examples:
            >>> len(run.interpolate(corpus[0], corpus[1], n=3, max_length=5))
            3
        """
        config = GenerationConfig.of(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            guards=guards,
            guidance=guidance,
            precision=precision,
            max_length=max_length,
            batch_size=batch_size,
        )
        return self._generator("interpolate", seed, config)(
            start, end, n=n, title=title, fields=fields
        )

    def rewrite(
        self,
        text: str | Document,
        sentence: int,
        *,
        n: int = 1,
        title: str | None = None,
        fields: Fields = None,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        guards: bool | None = None,
        guidance: float | None = None,
        precision: Literal["auto", "float32", "bfloat16"] = _GENERATION.precision,
        max_length: int = _GENERATION.max_length,
        batch_size: int = _GENERATION.batch_size,
    ) -> list[str]:
        """Generate one sentence of a text anew, from a new z_i.

        Args:
            text: The whole text.
            sentence: Its number, from 0. The last is also -1.
            n: How many versions.
            title, fields, seed, temperature, top_k, top_p, min_p: As for `generate`.
            repetition_penalty, no_repeat_ngram_size, guards, guidance: As for `generate`.
            precision, max_length, batch_size: As for `generate`.

        Returns:
            Copies of the text, each with its own version of the sentence.

        Examples:
            >>> run.rewrite("The cat paints. A dog follows.", 1, max_length=5)[0][:15]
            'The cat paints.'
        """
        config = GenerationConfig.of(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            guards=guards,
            guidance=guidance,
            precision=precision,
            max_length=max_length,
            batch_size=batch_size,
        )
        return self._generator("rewrite", seed, config)(
            text, sentence, n=n, title=title, fields=fields
        )

    def direction(self, start: Texts, end: Texts) -> Tensor:
        """The way from one group of documents to another, as a `shift` for `generate`.

        Args:
            start, end: The two groups.

        Returns:
            The mean z_t of `end` minus that of `start`, [global_dim].

        Examples:
            >>> texts = run.generate(shift=run.direction(corpus[:2], corpus[2:4]), max_length=5)
        """
        return self._generator("direction", None, GenerationConfig.of())(start, end)

    def impute(
        self,
        texts: Texts,
        *,
        samples: int | None = None,
        temperature: float | None = None,
        top: int | None = None,
        masking: Literal["low", "medium", "high", "b1", "b2"] | None = None,
        rewrite: bool = False,
        output: Literal["sample", "noisy", "mean", "read"] | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> list[Any]:
        """Fill each [MASK] in texts, for NoRBERT or seq2seq.

        Args:
            texts: A corpus or strings.
            samples: Draw this many for each text. If not given, take the likeliest words.
            temperature: Of the samples.
            top: Also give this many alternatives for each mask.
            masking: First hide words by this policy.
            rewrite: Let the model change the other words too.
            output: What the layer gives, if not as in training.
            seed: Of every random draw.
            progress: Whether to show a progress bar.

        Returns:
            A result for each text or sample, with `row`, `template`, `text` and `alternatives`.

        Examples:
            >>> filler = ppl.Run(ppl.Seq2Seq(corpus, layer="none"))
            >>> filler.impute(["The [MASK] paints."])[0].template
            'The [MASK] paints.'
        """
        return self._offered("impute", "fill masks")(
            texts,
            samples=samples,
            temperature=temperature,
            top=top,
            masking=masking,
            rewrite=rewrite,
            output=output,
            seed=seed,
            progress=progress,
        )

    def log_density(self, texts: Texts, *, seed: int = 0) -> Any:
        """How likely the GMVAE of a NoRBERT or seq2seq finds the states of these texts.

        Args:
            texts: A corpus or strings. Nothing is masked.
            seed: Of the draws that estimate each density.

        Returns:
            A table of `tokens`, with each one's `row`, `position`, `token` and `log_density`, and
            the mean for each row in `texts`. An unusual text has a low one.

        Examples:
            >>> reader = ppl.Seq2Seq(corpus, attention=True, output="read", lstm_width=8)
            >>> list(ppl.fit(reader, None, corpus, steps=1).log_density(["A dog"]).tokens.token)
            ['a', 'dog']
        """
        return self._offered("log_density", "show what its layer is given")(texts, seed)

    def sample(
        self,
        n: int | None = None,
        *,
        condition: Any = None,
        noisy: bool = False,
        seed: int | None = None,
    ) -> Tensor:
        """Draw vectors from a GMVAE.

        Args:
            n: How many; one, or one for each condition, if not given.
            condition: A matrix with one row, or with one for each vector.
            noisy: Whether to add the decoder's noise to its means.
            seed: Of every random draw.

        Returns:
            [n, dim]

        Examples:
            >>> gmvae_run.sample(5).shape
            torch.Size([5, 8])
        """
        return self._offered("sample", "sample or reconstruct vectors")(n, condition, noisy, seed)

    def reconstruct(
        self,
        x: Any,
        *,
        output: Literal["sample", "noisy", "mean"] = "sample",
        seed: int | None = None,
    ) -> Tensor:
        """Pass vectors through a GMVAE's guide and decoder.

        Args:
            x: `Vectors`, or a matrix.
            output: "sample" is the decoder's mean at a draw of z, "noisy" adds the decoder's noise,
                and "mean" draws nothing.
            seed: Of every random draw.

        Returns:
            [vectors, dim]

        Examples:
            >>> gmvae_run.reconstruct(vectors[:5], output="mean").shape
            torch.Size([5, 8])
        """
        return self._offered("reconstruct", "sample or reconstruct vectors")(x, output, seed)

    def save(
        self, path: PathLike, *, overwrite: bool = False, self_contained: bool = False
    ) -> None:
        """Write a folder that `load` and the command open. It holds weights, and no code.

        Weights that still equal those of a network on the Hugging Face Hub are not copied. The run
        names the network, its revision and its files' hashes, and `load` gets them from there.

        Args:
            path: A new or empty folder.
            overwrite: Whether to replace a run that is there.
            self_contained: Copy those weights too, so that loading needs no Hub and no cache.

        Examples:
            >>> run.save("runs/saved")
            >>> run.save("runs/archived", self_contained=True)
        """
        self._require_whole()
        folder, pair = Path(path).expanduser(), (self.model, self.guide)
        with claim(folder, replace=overwrite):
            write_run(folder, *pair, self.settings, self.history, self_contained=self_contained)
            MetricsFile(folder / METRICS, self.history)

    def push_to_hub(
        self, name: str, *, private: bool = True, scores: Any = None, self_contained: bool = False
    ) -> str:
        """Share the run on the Hugging Face Hub, from where `load(name)` opens it.

        It gets a model card, which never replaces a README that you have written or edited. The
        optimiser's state, local paths and the hashes of the training texts are left out. An
        earlier run of that name stays in the repository's history.

        Args:
            name: Such as "user/name".
            private: Whether the repository is to be private. If so, a public one is refused. If
                not, a private one becomes public, with its whole history.
            scores: A result of `evaluate`, to show on the card.
            self_contained: As for `save`. Use it if others cannot download a network of the run.

        Returns:
            The address of the commit.

        Examples:
            >>> run.push_to_hub("user/name", scores=run.evaluate(corpus[:2]))  # doctest: +SKIP
        """
        self._require_whole()
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
            raise InputError(f'A name on the Hub has the form "user/name", unlike {name!r}.')
        with tempfile.TemporaryDirectory() as temporary:
            folder, pair = Path(temporary), (self.model, self.guide)
            write_run(
                folder,
                *pair,
                self.settings,
                self.history,
                with_digests=False,
                self_contained=self_contained,
            )
            card = model_card(
                name, make_shareable(folder, learned_options_of(self.model)), self.history, scores
            )
            return upload(folder, name, private, card)

    def _require_whole(self) -> None:
        if self.lacks_its_guide and self.guide is None:
            raise InputError(
                "This run was loaded without its custom guide, which saving would lose."
            )
        check_owns_parameters(self.model, self.guide)

    def _offered(self, name: str, ability: str) -> Callable[..., Any]:
        """The model's own version of a method that only some models have."""
        if (found := offered(self.model, name, self.guide)) is None:
            raise InputError(f"A model of the kind {kind_of(self.model)} cannot {ability}.")
        return found

    def _generator(self, method: str, seed: int | None, config: GenerationConfig) -> Any:
        if (generator_for := optional_method(self.model, "generator_for")) is None:
            raise InputError(f"A model of the kind {kind_of(self.model)} cannot generate text.")
        generator = generator_for(self.guide, seed, config)
        if not hasattr(generator, method):
            raise InputError(f"A model of the kind {kind_of(self.model)} cannot {method}.")
        return getattr(generator, method)


def load(
    path: PathLike,
    *,
    revision: str | None = None,
    model: Any = None,
    guide: Any = None,
    device: str | torch.device = "auto",
) -> Run:
    """Open a saved run, in evaluation mode. It runs no code from the run's files.

    Pretrained weights that the run only names come from the Hub's cache, or are downloaded.

    Args:
        path: The run's folder, or a string such as "user/name" for the Hugging Face Hub. That is
            taken for a path if there is a folder "user", unless it begins with "hf://". A `Path`
            is always local.
        revision: A branch, tag or commit of a run on the Hub.
        model: For a model of your own, or one with custom parts: one that is built as it was for
            training, or its class if that can be built from the run's options.
        guide: For a guide of your own: its class or an instance. Without it the run can still
            generate from the prior.
        device: Such as "cpu" or "cuda". "auto" takes an accelerator if there is one.

    Returns:
        The run, with its settings and history.

    Examples:
        >>> run.save("runs/example")
        >>> ppl.load("runs/example")
        <Run of ht-hvae with MeanField>
    """
    stored = StoredRun(path, revision)
    run = Run(*stored.build(model, guide, device), settings=stored.settings, history=stored.history)
    run.lacks_its_guide = run.guide is None and stored.index["guide"] is not None
    run.folder = stored.folder
    return run
