"""Find CLINC150's out-of-scope requests by a read-only layer's log-density, and by two peers.

A classifier is fine-tuned on the 150 intents. No method sees an out-of-scope request in training.
"""

import gzip
import json
from typing import Any

import numpy as np
import torch
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score
from study import Study, signed
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import ppl_models as ppl
from ppl_models.cli.printing import markdown
from ppl_models.run.intervals import bootstrap

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = {"smoke": 2, "cpu": 470, "paper": 2350}  # of 32 requests; 470 are an epoch
BATCH = 32


class Classifier(nn.Module):
    def __init__(self, encoder: str, intents: int) -> None:
        super().__init__()
        self.encoder, self.pooled = AutoModel.from_pretrained(encoder), nn.Identity()
        self.head = nn.Linear(self.encoder.config.hidden_size, intents)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        weights = attention_mask / attention_mask.sum(1, keepdim=True)
        return self.head(self.pooled((states * weights[..., None]).sum(1)))


def fine_tune(network: Classifier, batches: list[Any], labels: list[Tensor], steps: int) -> Any:
    rates = ((network.encoder, 1e-4), (network.head, 1e-2))
    groups = [{"params": part.parameters(), "lr": rate} for part, rate in rates]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - step / steps)
    )
    order = torch.cat([torch.randperm(len(batches)) for _ in range(steps // len(batches) + 1)])
    network.train()
    for at in order[:steps]:
        nn.functional.cross_entropy(network(**batches[at]), labels[at]).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return network.state_dict()


def features(study: Study) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
    """For each part of the data: the pooled states, the logits, and the intents or -1."""
    with gzip.open(study.args.data / "clinc150" / "data_full.json.gz") as file:
        data = json.load(file)
    intents = {name: at for at, name in enumerate(sorted({name for _, name in data["train"]}))}
    encoder = study.args.encoder if study.preset == "smoke" else ENCODER
    tokenizer = AutoTokenizer.from_pretrained(encoder)

    def batched(rows: list[list[str]]) -> tuple[list[Any], list[Tensor]]:
        rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
        rows.sort(key=lambda row: len(row[0]) // 8)  # for little padding
        groups = [rows[at : at + BATCH] for at in range(0, len(rows), BATCH)]
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        return (
            [tokenizer([text for text, _ in group], **options) for group in groups],
            [torch.tensor([intents.get(name, -1) for _, name in group]) for group in groups],
        )

    parts = {"train": batched(data["train"])}
    parts |= {name: batched(data[name] + data[f"oos_{name}"]) for name in ("val", "test")}
    torch.manual_seed(0)
    network, found = Classifier(encoder, len(intents)), {}
    fine_tune(network, *parts["train"], STEPS[study.preset])
    for name, (batches, labels) in parts.items():
        file = study.out / f"clinc {name}.h5"
        pooled = ppl.record_states(network, "pooled", batches, file, overwrite=True).rows().x
        found[name] = pooled, network.head(pooled).detach(), torch.cat(labels)
    return found


def mahalanobis(train: Tensor, labels: Tensor, x: Tensor) -> Tensor:
    """Minus the distance to the nearest intent's mean, under one shared covariance."""
    means = torch.stack([train[labels == each].mean(0) for each in range(labels.max() + 1)])
    precision = LedoitWolf(assume_centered=True).fit(train - means[labels]).precision_
    whiten = torch.linalg.cholesky(torch.from_numpy(precision).double()).float()
    return -torch.cdist(x @ whiten, means @ whiten).amin(1)


def density(study: Study, train: Tensor, x: Tensor, **settings: Any) -> Tensor:
    """The pooled states are recorded already, so the layer goes on a network that passes them."""
    network = nn.Sequential(nn.Identity())
    settings |= {"steps": STEPS[study.preset] // 10, "hidden": 16, "valid_size": 0}
    layer = ppl.add_layer(network, "0", train.split(512), output="read", **settings)
    return torch.tensor(layer.log_density(x.split(512)).texts.to_numpy())


if __name__ == "__main__":
    study = Study(__doc__)
    found = study.once("clinc features", lambda: features(study))
    (train, _, intents), (x, logits, labels) = found["train"], found["test"]
    count = logits.shape[1]
    scores = {
        "Mahalanobis distance": mahalanobis(train, intents, x),
        "the classifier's softmax": logits.softmax(1).amax(1),
        "the layer's log-density": study.once("clinc layer", lambda: density(study, train, x)),
        "the same, with a component for each intent": study.once(
            "clinc layer by intent", lambda: density(study, train, x, components=count)
        ),
    }
    in_scope = (labels >= 0).numpy()

    def auroc(name: str, at: Any = slice(None)) -> float:
        return 100 * roc_auc_score(in_scope[at], scores[name].numpy()[at])

    def lead(name: str) -> str:
        peer = max([*scores][:2], key=auroc)
        return signed(bootstrap(lambda at: auroc(name, at) - auroc(peer, at), len(x), 0))

    accuracy = (logits.argmax(1) == labels)[in_scope].float().mean()
    print(f"The classifier is right on {accuracy:.1%} of the requests that are in scope.\n")
    rows = ([name, f"{auroc(name):.2f}", lead(name)] for name in scores)
    print(markdown(["", "AUROC, %", "minus the better peer's"], rows))
