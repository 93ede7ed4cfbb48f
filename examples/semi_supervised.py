"""HT-HVAE whose z_t also explains a label, for those documents that have one."""

import pyro
import torch
from pyro.distributions import Categorical
from torch import nn

import ppl_models as ppl


class SemiSupervised(ppl.HTHVAE):
    def __init__(self, labels, field="category", weight=10.0, **options):
        super().__init__(**options)
        self.options |= {"labels": labels, "field": field, "weight": weight}
        self.numbers = {label: number for number, label in enumerate(labels)}
        self.classifier = nn.Linear(self.global_dim, len(labels))

    def forward(self, batch):
        found = [self.numbers.get(each.get(self.options["field"]), -1) for each in batch.fields]
        labels = torch.tensor(found, device=self.device)  # -1 for a document with none
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", self.global_prior(batch))
            chain = ppl.MarkovChain(
                self.transition, self.z_0, z_t.unsqueeze(-2), batch.sentence_mask
            )
            z = pyro.sample("z", chain)
            pyro.sample("tokens", self.likelihood(batch, self.planner(z_t, z)), obs=batch.tokens)
            classes = Categorical(logits=self.classifier(z_t))
            pyro.deterministic("classes", classes.probs, event_dim=1)
            # Beside hundreds of tokens one label counts for little, so training weighs it more.
            with pyro.poutine.scale(scale=self.options["weight"]):
                pyro.sample("label", classes.mask(labels >= 0), obs=labels.clamp(min=0))
