"""Does the Markov link between sentence latents help, when the planner cannot stand in for it?

The usual planner is a GRU over all earlier latents, so even HT-VAE's plans form a chain.
"""

import pandas as pd
import torch
from torch import Tensor, nn

import ppl_models as ppl
from experiments.measures import perplexity, perplexity_ratio
from experiments.study import Rows, Study, kept

SEEDS = (0, 1)


class Memoryless(nn.Module):
    """The usual planner without its GRU: a linear map plus an MLP of [z_i, z_t]."""

    def __init__(self, width: int, plan_dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, plan_dim)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * plan_dim), nn.GELU(), nn.Linear(4 * plan_dim, plan_dim)
        )

    def forward(self, z_t: Tensor, z: Tensor) -> Tensor:
        joined = ppl.MarkovChain.join(z, z_t.unsqueeze(-2))
        return self.linear(joined) + self.mlp(joined)


def link(study: Study) -> Rows:
    rows = []
    for planner, has_memory in {"GRU": True, "no memory": False}.items():
        linked, apart = (
            [scored(study, has_link, has_memory, seed) for seed in SEEDS]
            for has_link in (True, False)
        )
        ratios = (perplexity(a) / perplexity(b) for a, b in zip(linked, apart, strict=True))
        rows.append(
            {
                "planner": planner,
                "perplexity with the link": ", ".join(f"{perplexity(e):.1f}" for e in linked),
                "without it": ", ".join(f"{perplexity(e):.1f}" for e in apart),
                "with over without": perplexity_ratio(sum(linked), sum(apart)),
                "by seed": ", ".join(f"{each:.3f}" for each in ratios),
                "KL of the z_i, with and without": ", ".join(
                    f"{sum(each).kl_local.mean() / len(SEEDS):.0f}" for each in (linked, apart)
                ),
            }
        )
    return rows


@kept
def scored(study: Study, has_link: bool, has_memory: bool, seed: int) -> pd.DataFrame:
    """Train the first stage alone, and score the test articles by its likelihood."""
    torch.manual_seed(seed)
    model = ppl.HTHVAE() if has_link else ppl.HTVAE()
    if not has_memory:
        model.planner = Memoryless(model.local_dim + model.global_dim, model.options["plan_dim"])
    articles = model.keep(ppl.Corpus.read(study.data / "cities/articles.jsonl.gz"), max_tokens=4000)
    train, valid, test = articles.split(0.75, 0.05, 0.2)
    settings = {"topic_steps": study.sized(160, trial=2), "steps": 0, "seed": seed}
    guide = ppl.guides.Amortized(model)
    run = ppl.fit(model, guide, train, valid=valid, skip_check=True, **settings)
    # Annealing thousands of latents is too slow here. Refining lessens what a guide's luck decides.
    with model.count_likelihood(train, bigrams=True):
        scores = run.evaluate(test, estimator="is", particles=8, refine=study.sized(10, trial=1))
    return scores.per_document[["tokens", "log_likelihood", "kl_local"]]
