"""`Vectors`: the rows of a matrix of any size, in order or shuffled, in bounded memory."""

import copy
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ppl_models.data.finite import NotFinite
from ppl_models.data.matrices import StoredMatrix, find_matrices
from ppl_models.errors import InputError, counted
from ppl_models.seeding import sample_places

_POOL_NUMBERS = 2**24  # that are shuffled together: 64 MB
_POOL_BLOCKS = 512  # runs of neighbouring rows in a pool, each from anywhere in the file


@dataclass(frozen=True, repr=False)
class Rows:
    """What a GMVAE and its guide are called with."""

    x: Tensor  # [vectors, dim]
    condition: Tensor | None = None  # [vectors, condition_dim]

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        conditions = [part.condition for part in parts if part.condition is not None]
        x = torch.cat([part.x for part in parts])
        return Rows(x, torch.cat(conditions) if conditions else None)

    def to(self, like: Tensor) -> "Rows":
        return Rows(self.x.to(like), None if self.condition is None else self.condition.to(like))

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        return Rows(self.x[index], None if self.condition is None else self.condition[index])

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"<Batch of {counted(len(self), 'vector')}>"

    @property
    def documents(self) -> list["Rows"]:
        return [self[row : row + 1] for row in range(len(self))]

    @property
    def token_count(self) -> int:
        """Training reports its loss for each of these."""
        return len(self)

    @property
    def device(self) -> torch.device:
        return self.x.device


class Vectors:
    """The rows of a matrix, as data. `Vectors.read` opens a file instead.

    Args:
        x: A [vectors, dim] array or tensor.
        condition: A matrix with a row for each vector, for a conditional GMVAE.

    Examples:
        >>> ppl.Vectors(torch.zeros(100, 8))[:10]
        <10 vectors of 8 dimensions>
    """

    skipped = ()  # unlike a corpus, since a bad row is an error

    def __init__(self, x: Any, condition: Any = None) -> None:
        self._x, self._condition = _as_matrix(x), _as_matrix(condition)
        count, self.dim = _shape(self._x, "vectors")
        self.condition_dim, self._range = 0, range(count)
        if self._condition is not None:
            conditions, self.condition_dim = _shape(self._condition, "conditions")
            if conditions != count:
                raise InputError(f"There are {count:,} vectors, but {conditions:,} conditions.")

    @classmethod
    def read(
        cls, path: str | os.PathLike[str], dataset: str | None = None, condition: str | None = None
    ) -> Self:
        """Open a .npy or HDF5 file. Its rows are read only as they are needed.

        Args:
            path: The file.
            dataset: The matrix's name, if an HDF5 file has several.
            condition: The name of another matrix in that file, or another file.

        Returns:
            The vectors.

        Examples:
            >>> import numpy as np
            >>> np.save("matrix.npy", np.zeros((100, 8)))
            >>> ppl.Vectors.read("matrix.npy").dim
            8
        """
        condition = None if condition is None else os.fspath(condition)
        return cls(*find_matrices(Path(path).expanduser().absolute(), dataset, condition))

    def shuffled(self, size: int, *, seed: int = 0) -> "Epoch":
        """One epoch of batches, each with `x` and `condition`.

        It is also a dataset for `DataLoader(..., batch_size=None, num_workers=n)`.

        Args:
            size: The rows in a batch.
            seed: Of their order.
        """
        return Epoch(self, size, seed, np.empty(0, dtype=int))

    def rows(self, index: np.ndarray | None = None) -> Rows:
        """Rows, in memory and in float32.

        Args:
            index: The rows' numbers, from 0. All rows if it is None.
        """
        index = np.arange(len(self)) if index is None else index
        at = self._range.start + self._range.step * index
        condition = None if self._condition is None else _take(self._condition, at, "conditions")
        return Rows(_take(self._x, at, "vectors"), condition)

    def spread(self, most: int) -> np.ndarray:
        """The indices of up to `most` evenly spaced rows."""
        return np.linspace(0, len(self), min(most, len(self)), endpoint=False).astype(int)

    def parts(self, size: int) -> list[Self]:
        return [self[at : at + size] for at in range(0, len(self), size)]

    def head(self, n: int) -> Self:
        return self[:n]

    def take(self, places: Any) -> "Vectors":
        """These rows, in memory."""
        rows = self.rows(np.asarray(places, dtype=int))
        return Vectors(rows.x, rows.condition)

    def sample(self, n: int, seed: int) -> "Vectors":
        """Up to `n` rows at random, in their order."""
        return self if n >= len(self) else self.take(sample_places(len(self), n, seed))

    @property
    def source_count(self) -> int:
        return len(self)

    @property
    def files(self) -> set[Path]:
        """All that the rows are read from."""
        return {each.path for each in (self._x, self._condition) if isinstance(each, StoredMatrix)}

    def fingerprint(self) -> str:
        """SHA-256 of all rows. A row with NaN is an error."""
        digest = hashlib.sha256(str(len(self)).encode())
        size = max(1, _POOL_NUMBERS // (self.dim + self.condition_dim))
        for rows in map(Vectors.rows, self.parts(size)):
            for part in (rows.x, rows.condition):
                digest.update(b"" if part is None else part.numpy().tobytes())
        return digest.hexdigest()

    def __getitem__(self, index: slice) -> Self:
        if not isinstance(index, slice):
            raise TypeError("Vectors take a slice. For their numbers, use rows().x.")
        part = copy.copy(self)
        part._range = self._range[index]
        return part

    def __len__(self) -> int:
        return len(self._range)

    def __iter__(self) -> Iterator["Rows"]:
        """Each vector as a batch of one."""
        return (each for part in self.parts(1024) for each in part.rows().documents)

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'vector')} of {counted(self.dim, 'dimension')}>"


class Epoch(IterableDataset[Rows]):
    """Every row once, but for those `left_out`. A loader's workers share the pools out."""

    def __init__(self, vectors: Vectors, size: int, seed: int, left_out: np.ndarray) -> None:
        if size < 1:
            raise InputError(f"A batch has at least one vector, not {size}.")
        self.vectors, self.size, self.seed, self.left_out = vectors, size, seed % 2**63, left_out
        pool = max(size, _POOL_NUMBERS // (vectors.dim + vectors.condition_dim))
        self._block, self._blocks = -(-pool // _POOL_BLOCKS), min(pool, _POOL_BLOCKS)

    def __iter__(self) -> Iterator[Rows]:
        worker = get_worker_info()
        for number, index in enumerate(self._pools()):
            if len(index) and (worker is None or number % worker.num_workers == worker.id):
                rows = self.vectors.rows(index)
                order = np.random.default_rng([self.seed, number]).permutation(len(rows))
                yield from (rows[part] for part in torch.from_numpy(order).split(self.size))

    def __len__(self) -> int:
        return sum(-(-len(index) // self.size) for index in self._pools())

    def _pools(self) -> Iterator[np.ndarray]:
        starts = np.arange(0, len(self.vectors), self._block)
        np.random.default_rng(self.seed).shuffle(starts)
        for pool in np.array_split(starts, -(-len(starts) // self._blocks)):
            index = (np.sort(pool)[:, None] + np.arange(self._block)).ravel()
            yield index[(index < len(self.vectors)) & ~np.isin(index, self.left_out)]


def _as_matrix(given: Any) -> Any:
    if given is None or isinstance(given, StoredMatrix):
        return given
    if isinstance(given, str | os.PathLike):
        raise InputError("Vectors takes a matrix. To read a file, use Vectors.read.")
    return given.detach().cpu().float().numpy() if isinstance(given, Tensor) else np.asarray(given)


def _opened(matrix: Any) -> AbstractContextManager[Any]:
    return matrix.opened() if isinstance(matrix, StoredMatrix) else nullcontext(matrix)


def _where(matrix: Any) -> str:
    return f" in {matrix}" if isinstance(matrix, StoredMatrix) else ""


def _shape(matrix: Any, name: str) -> tuple[int, int]:
    with _opened(matrix) as array:
        if array.ndim != 2 or array.dtype.kind not in "fiub" or 0 in array.shape:
            raise InputError(
                f"The {name}{_where(matrix)} must be real numbers of shape [vectors, dimensions], "
                f"not {array.dtype} of shape {list(array.shape)}."
            )
        return array.shape


def _take(matrix: Any, at: np.ndarray, name: str) -> Tensor:
    """HDF5 is quick at slices and slow at lists of rows, so neighbours are read together."""
    runs = np.split(at, np.flatnonzero(np.diff(at) != 1) + 1)
    with _opened(matrix) as array, np.errstate(over="ignore"):  # the error below names the row
        taken = np.concatenate([array[run[0] : run[-1] + 1] for run in runs], dtype=np.float32)
    if len(bad := np.argwhere(~np.isfinite(taken))):
        row, column = at[bad[0, 0]], bad[0, 1]
        raise NotFinite(
            f"Row {row:,}{_where(matrix) or f' of the {name}'} holds NaN or infinity, in float32, "
            f"in column {column:,}. Mend it or leave it out."
        )
    return torch.from_numpy(taken)
