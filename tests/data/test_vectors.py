import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ppl_models as ppl
from ppl_models.data import vectors as module

X = np.arange(3000.0).reshape(1000, 3)


def numbers(batches):
    return [int(row[0]) // 3 for batch in batches for row in batch.x]


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(module, "_POOL_NUMBERS", 800)
    monkeypatch.setattr(module, "_POOL_BLOCKS", 32)


@given(st.integers(1, 1000), st.integers(1, 300), st.integers(-9, 2**70))
def test_an_epoch_has_each_row_once_with_its_condition(count, size, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_POOL_NUMBERS", 800)
        epoch = ppl.Vectors(X, -X[:, :1])[:count].shuffled(size, seed=seed)
    batches = list(epoch)
    assert sorted(numbers(batches)) == list(range(count))
    assert len(batches) == len(epoch)
    assert all(len(b) <= size and torch.equal(b.condition, -b.x[:, :1]) for b in batches)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_an_epoch_of_a_file(tmp_path, small_pools, start):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["deep/x"] = X
    vectors = ppl.Vectors.read(tmp_path / "x.h5")
    workers = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
    order = numbers(DataLoader(vectors.shuffled(20), batch_size=None, **workers))
    assert sorted(order) == list(range(1000))
    assert abs(np.corrcoef(order, range(1000))[0, 1]) < 0.3
    assert numbers(vectors.shuffled(20, seed=1)) != numbers(vectors.shuffled(20))


def test_memory_is_bounded_by_the_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_POOL_NUMBERS", 2**16)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (2**12, 2**11), "float32")  # 34 MB
    tracemalloc.start()
    assert sum(map(len, ppl.Vectors.read(tmp_path / "x.h5").shuffled(8))) == 2**12
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6


@pytest.mark.parametrize("saved", [X.astype(">f8"), np.asfortranarray(X), X.astype("uint16")])
def test_matrices_as_people_save_them(tmp_path, saved):
    with (tmp_path / "X.NPY").open("wb") as file:
        np.save(file, saved)
    with h5py.File(tmp_path / "x.hdf5", "w") as file:
        file.create_dataset("a/b", data=saved, compression="gzip")
        file["labels"], file["h"] = np.arange(1000), X[:, :2]
    read = ppl.Vectors.read
    for vectors in (read(tmp_path / "X.NPY"), read(tmp_path / "x.hdf5", "/a/b")):
        assert vectors.rows().x.tolist() == X.tolist()
    assert read(tmp_path / "x.hdf5", condition="h").condition_dim == 2
    assert read(tmp_path / "x.hdf5", "h", tmp_path / "X.NPY").condition_dim == 3


def test_each_bad_matrix_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("cube.npy", np.zeros((2, 2, 2)))
    np.save("objects.npy", np.array([{}, {}]))
    np.save("nan.npy", np.where(X == 22, np.nan, X))
    np.save("short.npy", X[:5])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "nan.npy").read_bytes()[:500])
    (tmp_path / "x.csv").write_text("1,2")
    with h5py.File("two.h5", "w") as file:
        file["a"] = file["b"] = X
    for arguments, message in {
        ("cube.npy",): r"shape \[2, 2, 2\]",
        ("objects.npy",): "Cannot read a matrix",
        ("cut.npy",): "Cannot read a matrix",
        ("nan.npy",): "Row 7 in .* holds NaN",
        ("x.csv",): "neither a .npy nor an HDF5",
        ("none.h5",): "does not exist",
        ("two.h5",): "one of: a, b",
        ("two.h5", "c"): 'no matrix "c"',
        ("two.h5", "a", "c"): "neither a matrix in",
        ("two.h5", "a", "short.npy"): "but 5 conditions",
    }.items():
        with pytest.raises(ppl.InputError, match=message):
            ppl.Vectors.read(*arguments).rows()
