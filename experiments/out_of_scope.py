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
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import ppl_models as ppl
from experiments.measures import interval
from experiments.study import Rows, Study, kept

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 32


def detectors(study: Study) -> Rows:
    found = features(study)
    (train, _, intents), (x, logits, labels) = found["train"], found["test"]
    scores = {
        "Mahalanobis distance": mahalanobis(train, intents, x),
        "the classifier's softmax": logits.softmax(1).amax(1),
        "the layer's log-density": density(study, None),
        "the same, with a component for each intent": density(study, logits.shape[1]),
    }
    in_scope, first, rows = labels >= 0, scores["Mahalanobis distance"], []

    def lead(truth: np.ndarray, own: np.ndarray, other: np.ndarray) -> float:
        return 100 * (roc_auc_score(truth, own) - roc_auc_score(truth, other))

    for name, own in scores.items():
        rows.append({"score": name, "AUROC, %": f"{100 * roc_auc_score(in_scope, own):.1f}"})
        if own is not first:
            rows[-1]["minus the first row's"] = interval(lead, in_scope, own, first, style="+.1f")
    return rows


class Classifier(nn.Module):
    def __init__(self, encoder: str, intents: int) -> None:
        super().__init__()
        self.encoder, self.pooled = AutoModel.from_pretrained(encoder), nn.Identity()
        self.head = nn.Linear(self.encoder.config.hidden_size, intents)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        weights = attention_mask / attention_mask.sum(1, keepdim=True)
        return self.head(self.pooled((states * weights[..., None]).sum(1)))


def fine_tune(network: Classifier, batches: list[Any], labels: list[Tensor], steps: int) -> None:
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
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@kept
def features(study: Study) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
    """For each part of the data: the pooled states, the logits, and the intents or -1."""
    with gzip.open(study.data / "clinc150/data_full.json.gz") as file:
        data = json.load(file)
    intents = {name: at for at, name in enumerate(sorted({name for _, name in data["train"]}))}
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)

    def batched(rows: list[list[str]]) -> tuple[list[Any], list[Tensor]]:
        rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
        rows.sort(key=lambda row: len(row[0]) // 8)  # for little padding
        groups = [rows[at : at + BATCH] for at in range(0, len(rows), BATCH)]
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        return (
            [tokenizer([text for text, _ in group], **options) for group in groups],
            [torch.tensor([intents.get(name, -1) for _, name in group]) for group in groups],
        )

    parts = {"train": batched(data["train"]), "test": batched(data["test"] + data["oos_test"])}
    torch.manual_seed(0)
    network, found = Classifier(ENCODER, len(intents)), {}
    fine_tune(network, *parts["train"], steps=study.sized(470, trial=2))  # one epoch
    for name, (batches, labels) in parts.items():
        file = study.work / f"clinc {name}.h5"
        pooled = ppl.record_states(network, "pooled", batches, file, overwrite=True).rows().x
        found[name] = pooled, network.head(pooled).detach(), torch.cat(labels)
    return found


def mahalanobis(train: Tensor, labels: Tensor, x: Tensor) -> Tensor:
    """Minus the distance to the nearest intent's mean, under one shared covariance."""
    means = torch.stack([train[labels == each].mean(0) for each in range(labels.max() + 1)])
    precision = LedoitWolf(assume_centered=True).fit(train - means[labels]).precision_
    whiten = torch.linalg.cholesky(torch.from_numpy(precision).double()).float()
    return -torch.cdist(x @ whiten, means @ whiten).amin(1)


@kept
def density(study: Study, components: int | None) -> Tensor:
    """The pooled states are recorded already, so the layer goes on a network that passes them."""
    train, test = (features(study)[part][0].split(512) for part in ("train", "test"))
    settings = {"steps": study.sized(47, trial=2), "hidden": 16, "valid_size": 0}
    torch.manual_seed(0)
    network = nn.Sequential(nn.Identity())
    layer = ppl.add_layer(network, "0", train, output="read", components=components, **settings)
    return torch.tensor(layer.log_density(test).texts.to_numpy())
