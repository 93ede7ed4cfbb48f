"""Tiny texts, tokenizers and networks, all made here."""

import itertools
import random
from dataclasses import replace
from unittest import mock

import pyro
import torch
from pyro.distributions import Normal
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    PreTrainedTokenizerFast,
)

import ppl_models as ppl
from ppl_models import Corpus
from ppl_models.text.batch import pad
from ppl_models.train.optimizer import FusedAdamW
from ppl_models.train.weights import joined

END = "<|endoftext|>"
NOT_FIGURES = ("stage", "split", "seconds")
SMALL = {"global_dim": 3, "local_dim": 2, "plan_dim": 8}
SMALL_GUIDE = {"encoder_width": 16, "encoder_layers": 1}


def stories(n, seed=0):
    """`n` distinct documents of one to four sentences."""
    rng = random.Random(seed)
    words = [
        ["The cat", "A dog", "My neighbour", "The old sailor", "Her brother"],
        ["paints", "follows", "carries", "finds", "quietly mends"],
        ["a boat.", "the red door.", "some apples.", "a long rope.", "the map."],
    ]
    texts = {}
    while len(texts) < n:
        sentences = [" ".join(map(rng.choice, words)) for _ in range(rng.randint(1, 4))]
        texts[" ".join(sentences)] = None
    return list(texts)


def byte_tokenizer(size=330):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(stories(50), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def two_word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({END: 0, "a": 1, "b": 2}, unk_token="b"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def all_sequences(model, limit, title=None):
    """Over two words: every text that ends within the limit, and then every opening that passes it.

    It gives their batch, and those that end.
    """
    symbols = [1, 2, model.decoder.marker] if model.decoder.has_markers else [1, 2]
    ended = [[*body, 0] for n in range(limit) for body in itertools.product(symbols, repeat=n)]
    unended = [list(body) for body in itertools.product(symbols, repeat=limit)]
    tokens, _ = pad(ended + unended, "cpu")
    sentences = 1 + (tokens == model.decoder.marker).sum(1, keepdim=True)
    batch = batch_of(model, ["a"] * len(tokens), title and [title] * len(tokens))
    return replace(batch, tokens=tokens, sentence_mask=torch.arange(limit + 1) < sentences), ended


def save_network(folder, kind, tokenizer, auto_class=AutoModelForCausalLM, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {
        "max_position_embeddings": 128,
        "vocab_size": len(tokenizer),
        "initializer_range": 0.1,
    }
    sizes |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    torch.manual_seed(0)
    auto_class.from_config(AutoConfig.for_model(kind, **sizes | settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_encoder(folder):
    """A BERT that reads 14 positions at a time."""
    tokenizer = byte_tokenizer(300)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{END} $A {END}", special_tokens=[(END, 0)]
    )
    return save_network(folder, "bert", tokenizer, AutoModel, max_position_embeddings=16)


def shake(*modules):
    """Move the weights far from their start, so that the latents and markers matter."""
    with torch.no_grad():
        for module in modules:
            for name, parameter in module.named_parameters():
                if not name.startswith("decoder.lm."):
                    parameter += torch.randn_like(parameter) * 0.7 / parameter.shape[-1] ** 0.5


def batch_of(model, texts, titles=None):
    return model.collate(Corpus(texts, titles))


def token_log_probs(model, batch, **latents):
    trace = pyro.poutine.trace(pyro.condition(model, latents)).get_trace(batch)
    return trace.nodes["tokens"]["fn"].token_log_probs(batch.tokens).detach()


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


TOPICS = {
    "sea": ["boat", "rope", "sailor", "wave"],
    "farm": ["cow", "barn", "plough", "hay"],
    "sky": ["moon", "star", "comet", "cloud"],
}


def planted(n, seed=0):
    """`n` texts, and the topic of each. A text's nouns are all of its topic."""
    rng = random.Random(seed)
    names = [rng.choice(list(TOPICS)) for _ in range(n)]

    def sentence(name):
        return "The {} meets the {} by the {} .".format(*rng.choices(TOPICS[name], k=3))

    return [" ".join(sentence(name) for _ in range(rng.randint(3, 5))) for name in names], names


def topic_of(text):
    counts = {name: sum(map(text.split().count, nouns)) for name, nouns in TOPICS.items()}
    return max(counts, key=counts.get) if any(counts.values()) else None


def planted_tokenizer():
    words = [END, "The", "the", "meets", "by", ".", *TOPICS]
    words += [noun for nouns in TOPICS.values() for noun in nouns]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="by"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=END, eos_token=END)


def blobs(n, seed=0):
    """[n, 8] vectors around four far centres, and the number of each one's centre."""
    generator = torch.Generator().manual_seed(seed)
    centres = 5 * torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(4, [n], generator=generator)
    return centres[labels] + torch.randn(n, 8, generator=generator), labels


def save_masked_lm(folder, kind="bert"):
    """One of three layers that knows the words of `stories`, some of them in pieces."""
    marks = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    special = [*marks.values(), "[MASK]"]
    if kind == "roberta":
        rules = Tokenizer(models.BPE())
        rules.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        rules.decoder, letters = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            special_tokens=special, initial_alphabet=letters, show_progress=False
        )
        rules.train_from_iterator(stories(50), trainer)
    else:
        words = sorted({*" ".join(stories(50)).lower().replace(".", " .").split()} - {"quietly"})
        numbers = {word: at for at, word in enumerate([*special, *words, "quiet", "##ly"])}
        rules = Tokenizer(models.WordPiece(numbers, unk_token="[UNK]"))
        rules.normalizer, rules.decoder = normalizers.Lowercase(), decoders.WordPiece()
        rules.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    rules.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=rules, mask_token="[MASK]", **marks)
    sizes = {"num_hidden_layers": 3, "hidden_dim": 64, "pad_token_id": 0}
    return save_network(folder, kind, tokenizer, AutoModelForMaskedLM, **sizes)


def first_gradient(model, guide, data, **settings):
    """What `fit` is about to clip in its one step, by name, and that step's record."""
    networks, found = joined(model, guide), {}

    def note(*_):
        found.update(
            {n: w.grad.clone() for n, w in networks.named_parameters() if w.grad is not None}
        )

    with mock.patch.object(FusedAdamW, "_clip", note):
        settings |= {"steps": 1, "valid_size": 0, "precision": "float32", "device": "cpu"}
        (record,) = ppl.fit(model, guide, data, progress=False, **settings).history
    assert found
    return found, {name: value for name, value in record.items() if name not in NOT_FIGURES}


def reader(batch):
    """z_t is at the corner of a text's topic, and says nothing of a text that has none."""
    words = [each.text.split() for each in batch.documents]
    counts = [[sum(map(own.count, nouns)) for nouns in TOPICS.values()] for own in words]
    jitter = [
        [each.digest % prime / prime - 0.5 for prime in (97, 89, 83)] for each in batch.documents
    ]
    size = (counts := torch.tensor(counts).float()).sum(1, keepdim=True)
    loc = (2 * counts / size.clamp(min=1) - 2 / 3 + 0.2 * torch.tensor(jitter)) * (size > 0)
    with pyro.plate("documents", len(batch)):
        pyro.sample("z_t", Normal(loc, (1 + size).rsqrt()).to_event(1))
        pyro.sample("z", Normal(torch.zeros(*batch.sentence_mask.shape, 2), 1.0).to_event(2))
