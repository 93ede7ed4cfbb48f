import gc
import json

import pyro
import pytest
import torch
from hypothesis import settings

import helpers
import ppl_models as ppl
from ppl_models.cli.main import main
from ppl_models.guides import MeanField

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the networks are tiny
gc.set_threshold(20_000)  # traces make many small objects, and few cycles


# Whole trainings, other processes and the experiments. `make test-slow` runs them.
SLOW = """
    experiments/ analysis/ cli/test_kills cli/test_commands guides/test_exact models/test_imputers
    runs/test_processes runs/test_steering runs/test_swap runs/test_safe_training
    infer/test_pyros_own test_docs.py test_install test_other_machines
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(tuple(SLOW.split())):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that torch and transformers define


@pytest.fixture(autouse=True)
def fresh_state():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    return helpers.save_network(tmp_path_factory.mktemp("gpt2"), "gpt2", helpers.byte_tokenizer())


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return helpers.save_network(folder, "llama", helpers.byte_tokenizer(310))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return helpers.save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return helpers.save_masked_lm(tmp_path_factory.mktemp("masked"))


@pytest.fixture
def make_pair(decoder):
    """A model and its guide, the same for the same arguments."""

    def make(model_class=ppl.HTHVAE, shaken=False, **options):
        torch.manual_seed(0)
        if model_class is ppl.LM:
            return ppl.LM(decoder, **options), None
        model = model_class(decoder, **helpers.SMALL | options)
        guide = MeanField(model, **helpers.SMALL_GUIDE)
        if shaken:
            helpers.shake(model, guide)
        return model, guide

    return make


@pytest.fixture
def command(capsys):
    """Run the command in this process. Returns its JSON, or its error if `fails`."""

    def run(*words, fails=False):
        capsys.readouterr()
        try:
            code = main([*map(str, words), "--json"])
        except SystemExit as stop:
            code = stop.code
        out, run.stderr = capsys.readouterr()
        assert code == (2 if fails else 0), run.stderr
        if fails:
            assert out == ""
            assert "Traceback" not in run.stderr
            return run.stderr[run.stderr.index("error: ") :]
        return json.loads(out)

    return run
