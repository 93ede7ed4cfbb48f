import json
from pathlib import Path

import h5py
import pandas as pd
import pytest

import ppl_models as ppl
from helpers import byte_tokenizer, save_network, stories
from ppl_models.cli import demo
from ppl_models.cli.main import main
from ppl_models.cli.parser import build_parser
from ppl_models.cli.printing import numbered
from ppl_models.text.tokenizer import Tokenizer

TEXTS = stories(60)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"text": TEXTS, "title": [text[:5] for text in TEXTS], "stars": 3})
    frame[:50].to_json("train.jsonl", orient="records", lines=True)
    frame[50:].to_csv("test.csv", index=False)


@pytest.fixture
def train(command, decoder):
    def run(model="ht-hvae", *flags, data="train.jsonl", out="run", steps=3, **expected):
        budget = [] if steps is None else ["--steps", steps]
        return command(
            "train", model, data, "--out", out, "--decoder", decoder, *budget, *flags, **expected
        )

    return run


@pytest.mark.parametrize("titled", [False, True])
@pytest.mark.parametrize("model", ["ht-hvae", "ht-vae", "lm"])
def test_train_evaluate_generate(command, train, model, titled):
    trained = train(model, *["--title-field", "title"] * titled)
    assert trained["steps"] == 3
    assert trained["tokens"] > 0 < trained["seconds"]
    assert 4 < trained["loss"] < 8  # about log(330), the tiny vocabulary
    assert "tokens/s" in command.stderr
    assert ("KL global" in command.stderr) == (model != "lm")
    scores = command(
        "evaluate", "run", "test.csv", "--particles", 2, "--estimator", "is", "--out", "scores.csv"
    )
    corpus = ppl.Corpus.read("test.csv", title_field="title" if titled else None)
    assert (
        ppl.load("run").evaluate(corpus, particles=2, estimator="is").to_dict().items()
        <= scores.items()
    )
    assert pd.read_csv("scores.csv").log_likelihood.sum() == pytest.approx(scores["log_likelihood"])
    assert "trained on" not in command.stderr
    texts = command("generate", "run", "-n", 2, "--max-length", 5, *["--title", "A dog"] * titled)
    assert len(texts["texts"]) == 2


def test_steps_0_saves_the_plain_decoder(command, train, decoder):
    assert train("lm", steps=0)["loss"] is None
    wanted = ppl.Run(ppl.LM(decoder)).evaluate(TEXTS[:50]).perplexity
    assert command("evaluate", "run", "train.jsonl")["perplexity"] == pytest.approx(wanted)
    assert "trained on" not in command.stderr


def test_evaluate_limits_warns_and_compares(command, train):
    train(steps=13)
    train("lm", out="plain")
    flags = ["--limit", 5, "--particles", 1, "--min-tokens", 12]
    scores = command("evaluate", "run", "train.jsonl", *flags, "--against", "plain")
    assert scores["documents"] == 5
    assert scores["skipped_reasons"] == {"under 12 tokens": scores["skipped"]}
    assert f"warning: The run trained on {scores['trained_on']} of these 5" in command.stderr
    plain = command("evaluate", "plain", "train.jsonl", *flags)["perplexity"]
    assert scores["against"]["ratio"] == pytest.approx(scores["perplexity"] / plain)


def test_a_prepared_corpus_is_data(command, train, decoder, monkeypatch):
    flags = ["--decoder", decoder, "--title-field", "title"]
    made = command("prepare", "train.jsonl", "--out", "corpus", "--split", "60,20,20", *flags)
    assert sum(made["parts"].values()) == made["documents"] == 50
    assert made["sentences"] == "".join(TEXTS[:50]).count(".")
    assert list(ppl.Corpus.read("corpus")) == list(
        ppl.Corpus.read("train.jsonl", title_field="title")
    )
    encode = Tokenizer._encode

    def only_blanks(tokenizer, documents):
        """From here on, only the stored tokens can serve."""
        assert not any(each.text for each in documents)
        return encode(tokenizer, documents)

    monkeypatch.setattr(Tokenizer, "_encode", only_blanks)
    again = command("prepare", "corpus", "--decoder", decoder)
    assert again == made
    trained = train(data="corpus")
    assert [trained["documents"], trained["valid_documents"]] == list(made["parts"].values())[:2]
    scores = command("evaluate", "run", "corpus", "--particles", 1, "--estimator", "is")
    assert (scores["documents"], scores["trained_on"]) == (made["parts"]["test"], 0)
    assert (
        command(
            "evaluate", "run", "corpus", "--part", "all", "--particles", 1, "--estimator", "is"
        )["tokens"]
        == made["tokens"]
    )


def test_another_tokenizers_tokens_are_not_used(command, train, llama):
    train("lm")
    command("prepare", "test.csv", "--out", "test.h5", "--decoder", llama)
    scores = command("evaluate", "run", "test.h5")
    assert "another tokenizer" in command.stderr
    assert scores == command("evaluate", "run", "test.csv")


def test_resume_needs_only_the_data_and_a_longer_budget(command, train):
    train(
        "ht-hvae", "--title-field", "title", "--batch-size", 2, "--min-tokens", 9, "--local-dim", 4
    )
    again = ["train", "ht-hvae", "train.jsonl", "--out", "run", "--resume"]
    assert command(*again, "--steps", 5)["steps"] == 5
    assert command(*again)["steps"] == 5
    assert "local_dim was 4, and is now 6" in command(*again, "--local-dim", 6, fails=True)


def test_generated_texts_are_data(command, train):
    train()
    words = ["generate", "run", "--like", "test.csv", "--max-length", 9, "--out", "new.jsonl"]
    made = command(*words)
    written = [json.loads(line) for line in Path("new.jsonl").read_bytes().splitlines()]
    assert [(*each.values(),) for each in written] == [
        *zip(made["texts"], made["rows"], strict=True)
    ]
    assert command("bleu", "new.jsonl", "test.csv")["candidates"] == len(written)
    assert "--overwrite" in command(*words, fails=True)


def test_too_little_memory_gets_one_line(capsys, decoder):
    words = ["train", "ht-hvae", "train.jsonl", "--decoder", decoder, "--out", "run"]
    assert main([*words, "--plan-dim", str(10**15)]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: There is not enough memory.")


@pytest.mark.parametrize("flags", [["--preset", "paper"], ["--title-field", "title", "--rate", 3]])
def test_steering_commands_give_what_python_does(command, train, flags):
    train("ht-hvae", *flags)
    title = {"title": "A dog"} if "--title-field" in flags else {}
    run, short = ppl.load("run"), {"max_length": 6, "seed": 0}
    frame = pd.DataFrame({"text": TEXTS[:4], "title": "The cat", "stars": [1, 5, 5, 1]})
    frame.to_csv("four.csv", index=False)
    frame[:2].to_csv("two.csv", index=False)
    four = ppl.Corpus.read("four.csv", title_field="title" if title else None)
    shift = 40 * run.direction([four[0], four[3]], four[1:3])
    groups = [
        "--groups",
        "four.csv",
        "--by",
        "stars",
        "--from",
        "1",
        "--to",
        "5",
        "--strength",
        "40",
    ]
    for words, wanted in [
        (
            ["generate", "--like", "four.csv", "--limit", 3],
            run.generate(like=four[:3], **title, **short),
        ),
        (
            ["generate", "--like", "two.csv", "--keep", "global"],
            run.generate(like=four[:2], keep="global", **title, **short),
        ),
        (["generate", "--opening", "A dog"], run.generate(3, opening="A dog", **title, **short)),
        (["generate", *groups], run.generate(3, shift=shift, **title, **short)),
        (["interpolate"], run.interpolate(**title, **short)),
        (["interpolate", "--between", "two.csv"], run.interpolate(*four[:2], **title, **short)),
        (["interpolate", "--to", TEXTS[0]], run.interpolate(end=TEXTS[0], **title, **short)),
        (["rewrite", TEXTS[0], "--sentence", -1], run.rewrite(TEXTS[0], -1, n=3, **title, **short)),
    ]:
        titled = ["--title", "A dog"] * bool(title)
        assert command(words[0], "run", *words[1:], "--max-length", 6, *titled)["texts"] == wanted
    assert command("generate", "run", "--like", "two.csv", "--max-length", 2)["rows"] == [0, 1]
    for words, message in [
        (["generate", *groups, "--by", "genre"], 'no field "genre"'),
        (["generate", *groups, "--to", "3"], "Its values: 1, 5."),
        (["generate", *groups[:4]], "takes all of"),
        (["generate", "--keep", "global"], "goes with --like"),
        (["interpolate", "--between", "four.csv"], "this has 4"),
    ]:
        assert message in command(words[0], "run", *words[1:], fails=True)


def test_the_paper_preset_has_the_papers_parts_and_two_stages(train):
    train("ht-hvae", "--preset", "paper", "--plan-dim", 16)
    run = ppl.load("run")
    assert (run.model.global_dim, run.model.planner.gru.hidden_size) == (32, 16)
    assert (run.model.decoder.topics, run.guide.options["encoder"]) == (None, "scratch")
    assert {record["stage"] for record in run.history} == {"topics", "decoder"}


def test_flags_win_over_the_config_file(train):
    Path("settings.toml").write_text("epochs = 9\nbatch-size = 2\nglobal_dim = 5\nseed = 4\n")
    train("ht-hvae", "--config", "settings.toml", "--seed", 7)
    run = ppl.load("run")
    assert [run.settings[name] for name in ("steps", "batch_size", "seed")] == [3, 2, 7]
    assert run.model.global_dim == 5


GUIDES = """
from ppl_models.guides import MeanField
print("noise")

class Mine(MeanField):
    def __init__(self, model, encoder_layers=2):
        super().__init__(model, encoder_layers=encoder_layers)
        del self.options  # as in a guide that keeps none
"""


def test_a_guide_from_a_file(command, train):
    Path("guides.py").write_text(GUIDES)
    mine, evaluate = "guides.py:Mine", ["evaluate", "run", "test.csv"]
    assert "cannot be built" in train("ht-hvae", "--guide", mine, "--encoder", "x", fails=True)
    train("ht-hvae", "--guide", mine, "--encoder-layers", 1)
    assert "--guide FILE.py:Mine" in command(*evaluate, fails=True)
    evaluate += ["--guide", mine, "--against", "run", "--particles", 2]
    assert "--against-guide" in command(*evaluate, fails=True)
    assert command(*evaluate, "--against-guide", mine)["against"]["ratio"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train gpt train.jsonl --out x", "There is no model"),
        ("train lm missing.csv --out x", "missing.csv does not exist"),
        ("train lm test.csv --out x --text-field body", "(it has: text, title, stars)"),
        ("train lm test.csv --out x --steps 1 --minutes 1", "only one of"),
        ("train lm test.csv --out x --steps -1", "steps cannot be"),
        ("train lm test.csv --out x --learning-rate nan", "learning_rate cannot be"),
        ("train lm test.csv --out x --local-dim 4", "local_dim is not a setting"),
        ("train lm test.csv --out x --rate 5", "has no rate"),
        ("train ht-hvae test.csv --out x --rate 0", "rate cannot be"),
        ("train lm test.csv --out x --device tpu", 'no device "tpu"'),
        ("train lm test.csv --out x --min-tokens 900", "10 under 900 tokens"),
        ("train lm test.csv --out x --config test.csv", "is not TOML"),
        ("train lm test.csv --out test.csv", "is a file"),
        (
            "train ht-hvae test.csv --out x --guide planar",
            "one of: amortized, document, flow, gmvae, iterative",
        ),
        ("train ht-hvae test.csv --out x --guide no.py:Mine", "no.py does not exist"),
        ("prepare test.csv --out train.jsonl --overwrite", "exists already"),
        ("prepare test.csv --split 1,x", "two or three shares"),
        ("prepare test.csv --split 0,0", "shares of 0 or more"),
        ("prepare other.h5", "not one that `prepare` wrote"),
        ("evaluate . test.csv", "is not a run"),
        ("evaluate . test.csv --out train.jsonl", "pass --overwrite"),
        ("generate nowhere", "nowhere is not a run"),
        ("generate nowhere -n 0", "1 or more"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(command, decoder, words, message):
    h5py.File("other.h5", "w").close()
    before = sorted(Path().iterdir())
    flags = ["--decoder", decoder] if words.startswith(("train", "prepare")) else []
    error = command(*words.split(), *flags, fails=True)
    assert message in error
    assert error.count("\n") == 1
    assert sorted(Path().iterdir()) == before


def test_a_model_that_cannot_be_downloaded_gets_one_line(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    words = "train lm test.csv --out x --decoder no-such/model"
    (line,) = command(*words.split(), fails=True).splitlines()
    assert 'Cannot load the model "no-such/model"' in line
    assert not Path("x").exists()


def test_results_read_as_text_without_json(capsys, decoder):
    for words, expected in [
        (f"prepare test.csv --decoder {decoder}", "documents    10"),
        (f"train ht-hvae train.jsonl --out run --steps 2 --decoder {decoder}", "2 steps"),
        ("evaluate run test.csv --particles 2 --against run", "1.000 times"),
        ("generate run --max-length 4", "[3] "),
    ]:
        assert main(words.split()) == 0
        assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "default"), [("ht-hvae", "evidence for iterative"), ("hvae", "cnn)")]
)
def test_the_help_gives_one_default_and_it_is_the_models_own(model, default, capsys):
    with pytest.raises(SystemExit):
        build_parser(model).parse_args(["train", "--help"])
    _, encoder = " ".join(capsys.readouterr().out.split()).split("the guide's encoder: ")
    _, given = encoder.split("--encoder-width")[0].split("(default: ")
    assert given.startswith(default)


def test_control_characters_in_a_text_do_not_reach_the_terminal():
    assert numbered(["a\x1b[2J\nb"]) == "[1] a\\x1b[2J\nb"


def test_demo(command, capsys, tmp_path, monkeypatch):
    few = demo.python_docs().sample(300, 0)
    monkeypatch.setattr(demo, "python_docs", lambda: few)
    monkeypatch.setattr(demo, "_SCORED", 3)
    decoder = save_network(tmp_path / "d", "gpt2", byte_tokenizer(), max_position_embeddings=1024)
    assert main(["demo", "--decoder", decoder, "--minutes", "0.03", "--out", "demo"]) == 0
    printed = capsys.readouterr().out
    assert all(
        part in printed for part in ("untrained", "topics", "points)", "[wrote]", "error of")
    )
    assert "Is it collapsed?" in Path("demo/report.html").read_text(encoding="utf-8")
    assert json.loads(Path("demo/run.json").read_text())["state"]["step"] > 0
