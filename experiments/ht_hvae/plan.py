"""The rows of the comparison, and the size of each preset."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import ppl_models as ppl


class Preset(NamedTuple):
    decoder: str
    budget: dict[str, Any]  # for every decoder
    rates: tuple[float, ...]  # the search
    validated: int  # documents
    tested: int
    particles: int
    written: int  # texts at each temperature
    temperatures: tuple[float, ...]
    pairs: int  # of documents to interpolate between
    titles: int
    encoder_steps: int  # of the first stage, where Transformer encoders are compared
    max_length: int = 400


PRESETS = {
    "smoke": Preset(
        "distilbert/distilgpt2", {"steps": 1}, (1e-4, 2e-4), 2, 3, 2, 3, (0.7, 1.0), 2, 3, 1, 6
    ),
    "cpu": Preset(
        "distilbert/distilgpt2",
        {"steps": 200, "batch_size": 4},
        (1e-4, 2e-4, 4e-4),
        *(48, 100, 8),
        *(48, (0.7, 0.85, 1.0)),
        *(10, 32, 500),
    ),
    "paper": Preset(
        "openai-community/gpt2",
        {"epochs": 3, "batch_size": 16},
        (5e-5, 1e-4, 2e-4),
        *(512, 3000, 128),
        *(1000, (0.6, 0.7, 0.8, 0.9, 1.0, 1.1)),
        *(100, 256, 5000),
    ),
}


class Row(NamedTuple):
    model: Any
    rate_of: str | None  # the row whose search gives its learning rate; None keeps the default
    options: Mapping[str, Any] = {}  # the model's
    encoder: str | None = None  # the guide's, if not the default
    seed: int = 0
    writes: bool = True
    titled: bool = False
    kl: float | None = None  # nats a document to hold it at


LM, MIXED, OURS = "lm", "lm with n-grams and a cache", "HT-HVAE"
SEARCHED = (LM, OURS)
ROWS = {
    LM: Row(ppl.LM, LM),
    OURS: Row(ppl.HTHVAE, OURS),
    f"{LM}, seed 1": Row(ppl.LM, LM, seed=1, writes=False),
    f"{OURS}, seed 1": Row(ppl.HTHVAE, OURS, seed=1, writes=False),
    "HT-VAE": Row(ppl.HTVAE, OURS),
    "HT-HVAE, the paper's recipe": Row(ppl.HTHVAE, LM, {"preset": "paper"}),
    "Optimus": Row(ppl.Optimus, LM),
    "hVAE": Row(ppl.HVAE, None),
    "ARAE": Row(ppl.ARAE, None),
    "hierarchical encoder": Row(ppl.HTHVAE, OURS, encoder="scratch", writes=False),
    "flat encoder": Row(ppl.HTHVAE, OURS, encoder="flat", writes=False),
    # Left to the ELBO, both carry almost nothing, and so have little in which to differ.
    "hierarchical encoder, KL held": Row(ppl.HTHVAE, OURS, encoder="scratch", writes=False, kl=34),
    "flat encoder, KL held": Row(ppl.HTHVAE, OURS, encoder="flat", writes=False, kl=34),
    f"{LM} with titles": Row(ppl.LM, LM, writes=False, titled=True),
    f"{OURS} with titles": Row(ppl.HTHVAE, OURS, writes=False, titled=True),
}


class Rescoring(NamedTuple):
    """A row that scores the run of another in a new way."""

    of: str
    mixed: bool = False
    refine: int = 0


REFINED, OURS_MIXED = f"{OURS}, refined", f"{OURS} with n-grams and a cache, refined"
RESCORED = {
    MIXED: Rescoring(LM, mixed=True),
    REFINED: Rescoring(OURS, refine=15),
    OURS_MIXED: Rescoring(OURS, mixed=True, refine=15),
}
