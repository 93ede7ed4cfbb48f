import copy
import subprocess
import sys

import pyro
import pytest
import torch
import transformers
from pyro.distributions import Delta
from torch import nn

import ppl_models as ppl
from helpers import blobs, same_weights, save_masked_lm, snapshot, stories

SMALL = {"hidden": 8, "components": 2, "steps": 2, "progress": False}
X = blobs(300)[0]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(9, 6), nn.GRU(6, 6, batch_first=True)
        self.side, self.head = nn.Linear(2, 6), nn.Linear(6, 9)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, style=None):
        states = self.rnn(self.embedding(tokens))[0]
        return self.head(states if style is None else states + self.side(style)[:, None])


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Dropout(), nn.Linear(12, 4))


def is_real(tokens, style=None):
    return tokens > 0


def test_states_are_recorded_in_order_without_padding_or_dropout(tmp_path):
    network, tokens, style = Tagger(), torch.randint(9, [10, 5]), torch.randn(10, 2)
    batches = [{"tokens": tokens[:4], "style": style[:4]}, (tokens[4:], style[4:])]
    where = {"mask": is_real, "condition": "style"}
    rows = ppl.record_states(network, "rnn", batches, tmp_path / "a.h5", **where).rows()
    torch.testing.assert_close(rows.x, network.rnn(network.embedding(tokens))[0][tokens > 0])
    assert torch.equal(rows.condition, style.repeat_interleave((tokens > 0).sum(1), 0))
    network = mlp()
    rows = ppl.record_states(network, "2", X.split(64), tmp_path / "b.h5").rows()
    torch.testing.assert_close(rows.x, network[:2](X))
    assert network.training


@pytest.mark.parametrize("output", ["sample", "mean"])
def test_a_layer_runs_inside_the_plates_of_a_users_program(output):
    network = mlp().eval()
    ppl.add_layer(network, "1", [X], output=output, **SMALL)

    def program():
        with pyro.plate("particles", 2, dim=-2), pyro.plate("vectors", 5):
            return pyro.sample("y", Delta(network(X[:5]), event_dim=1))

    trace = pyro.poutine.trace(pyro.poutine.seed(program, 0)).get_trace()
    assert trace.stochastic_nodes == ["particles", "vectors", "y"]
    torch.testing.assert_close(trace.nodes["y"]["value"][1], pyro.poutine.seed(network, 0)(X[:5]))


def test_a_failed_recording_loses_nothing(tmp_path):
    file, network = tmp_path / "states.h5", mlp()
    ppl.record_states(network, "1", [X], file)
    for arguments, options, message in (
        (("1", [X]), {"overwrite": False}, "exists"),
        (("relu", [X]), {}, 'no submodule "relu"'),
        (("1", []), {}, "gave no vector"),
        (("1", [X]), {"mask": "lengths"}, 'argument "lengths"'),
        (("1", [X]), {"mask": lambda x: x > 0}, "The mask has shape"),
    ):
        with pytest.raises(ppl.InputError, match=message):
            ppl.record_states(network, *arguments, file, **{"overwrite": True, **options})
    assert (len(ppl.Vectors.read(file)), list(tmp_path.iterdir())) == (300, [file])
    assert not network[1]._forward_hooks


def test_the_layer_gives_the_gmvaes_reconstruction_and_comes_out_again():
    network = mlp().eval()
    before, weights = network(X), snapshot(network)
    layer = ppl.add_layer(network, "1", iter(X.split(64)), **SMALL)
    assert not torch.equal(network(X), network(X))
    layer.output = "mean"
    wanted = network[3](layer.run.reconstruct(network[0](X).relu(), output="mean"))
    torch.testing.assert_close(network(X), wanted)
    torch.testing.assert_close(copy.deepcopy(network)(X), wanted)
    assert [weight.requires_grad for weight in network.parameters()] == [False, False, True, True]
    with pytest.raises(ppl.InputError, match="in a network already"):
        layer.attach(network)
    layer.remove()
    assert torch.equal(network(X), before)
    assert same_weights(weights, snapshot(network))
    assert all(weight.requires_grad for weight in network.parameters())


def test_what_lies_below_is_frozen_with_its_ties_and_padding_is_skipped(tmp_path):
    network, batch = Tagger(), (torch.randint(9, [40, 5]), torch.randn(40, 2))
    before, real = network(*batch), batch[0] > 0
    layer = ppl.add_layer(network, "rnn", [batch], mask=is_real, condition="style", **SMALL)
    training = [name for name, weight in network.named_parameters() if weight.requires_grad]
    assert training == ["side.weight", "side.bias", "head.bias"]
    assert torch.equal(((network(*batch) - before).abs() > 1e-4).any(-1), real)
    with pytest.raises(ppl.InputError, match="and no condition"):
        network(batch[0])
    layer.save(tmp_path / "layer")
    with pytest.raises(ppl.InputError, match="mask was a function"):
        ppl.Layer.load(tmp_path / "layer")
    assert ppl.Layer.load(tmp_path / "layer", mask=is_real).freeze == layer.freeze


@pytest.mark.parametrize("straight_through", [True, False])
def test_the_gradient_passes_straight_through_or_not_at_all(straight_through):
    network = mlp().eval()
    wanted = torch.autograd.grad(network(X).sum(), network[0].weight)[0]
    ppl.add_layer(network, "1", [X], freeze=False, straight_through=straight_through, **SMALL)
    with torch.autocast("cpu", torch.bfloat16):
        assert network(X).dtype == torch.bfloat16
    network(X).sum().backward()
    found = network[0].weight.grad
    assert torch.allclose(found, wanted) if straight_through else found is None


ELSEWHERE = """
import sys, torch, transformers, ppl_models as ppl
network = transformers.AutoModelForSequenceClassification.from_pretrained("classifier")
ppl.Layer.load("layer").attach(network)
torch.manual_seed(0)
torch.save(network(**torch.load("batch.pt")).logits, "logits.pt")
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_roberta_classifier_trained_by_trainer_opens_in_another_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save_masked_lm("roberta", "roberta")
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(folder), stories(64)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    before = snapshot(network)
    layer = ppl.add_layer(
        network, "roberta.encoder.layer.1.attention.output", [batch], z_dim=8, **SMALL
    )
    assert layer.run.settings["data"]["documents"] <= batch["attention_mask"].sum()
    rows = [{**tokenizer(text), "label": int("cat" in text)} for text in texts]
    settings = {"max_steps": 3, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    settings |= {"gradient_checkpointing": True, "weight_decay": 0.1}
    options = transformers.TrainingArguments("trainer", **settings)
    transformers.Trainer(network, options, train_dataset=rows, processing_class=tokenizer).train()
    with pytest.warns(UserWarning, match="has not been saved"):
        network.save_pretrained("classifier")
    layer.save("layer")
    moved = {
        name for name, each in snapshot(network).items() if not torch.equal(each, before[name])
    }
    assert not moved & set(layer.freeze)
    assert "roberta.encoder.layer.1.attention.output.LayerNorm.bias" in layer.freeze
    assert "roberta.encoder.layer.1.intermediate.dense.weight" in moved

    torch.save(batch, "batch.pt")
    subprocess.run([sys.executable, "-c", ELSEWHERE], check=True)
    torch.manual_seed(0)
    torch.testing.assert_close(torch.load("logits.pt"), network.eval()(**batch).logits)
    layer.remove()
    assert (torch.load("logits.pt") - network(**batch).logits).abs().max() > 0.01


def test_a_frozen_batch_norm_keeps_its_statistics(tmp_path):
    network = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.BatchNorm1d(6))
    seen = []
    own = {"out": tmp_path / "run", "callbacks": [seen.append], "objective": ppl.ComponentELBO()}
    layer = ppl.add_layer(network, "2", X.split(100), **own, **SMALL)
    assert seen == ppl.load(tmp_path / "run").history
    network.train()(X)
    assert [int(network[at].num_batches_tracked) for at in (1, 3)] == [0, 1]
    layer.remove()
    network.train()(X)
    assert network[1].num_batches_tracked == 1
    with pytest.raises(ppl.InputError, match="call=lambda"):
        ppl.add_layer(network, "2", [(X, X)], **SMALL)


def test_the_masks_of_torchs_transformer_and_of_an_encoder_with_a_decoder(tmp_path):
    real = torch.arange(6) < torch.tensor([[6], [4], [2]])
    network = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    batch = {"src": torch.randn(3, 6, 8), "src_key_padding_mask": ~real}
    where = {"mask": "src_key_padding_mask"}
    assert len(ppl.record_states(network, "layers.0", [batch], tmp_path / "a.h5", **where)) == 12
    assert network.use_nested_tensor

    sizes = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    t5, tokens = transformers.T5Model(transformers.T5Config(**sizes)), torch.randint(9, [3, 6])
    batch = {"input_ids": tokens, "attention_mask": real, "decoder_input_ids": tokens}
    counts = [
        len(ppl.record_states(t5, f"{at}.dropout", [each], tmp_path / "b.h5", overwrite=True))
        for at, each in (
            ("encoder.block.0.layer.1", batch),
            ("decoder.block.0.layer.2", batch),
            ("decoder.block.0.layer.2", batch | {"decoder_attention_mask": real | real[1]}),
        )
    ]
    assert counts == [12, 18, 14]


def test_a_decoder_with_a_layer_writes_the_same_with_its_cache(decoder):
    network = transformers.AutoModelForCausalLM.from_pretrained(decoder)
    batch = {"input_ids": torch.randint(99, [8, 7]), "attention_mask": torch.ones(8, 7).long()}
    ppl.add_layer(network, "transformer.h.0.mlp", [batch], output="mean", **SMALL)
    one, other = (network.generate(**batch, max_new_tokens=3, use_cache=on) for on in (True, False))
    assert torch.equal(one, other)
