"""The report's map: each passage as a point near those like it, with its topic's name beside."""

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.preprocessing import normalize

from ppl_models.analysis.reading import excerpt
from ppl_models.analysis.topics import Topics
from ppl_models.seeding import sample_places

MOST_POINTS = 1500  # so that the page stays small, and takes seconds
_CHARACTERS = 1200  # of each passage
_LEAST_FOR_TSNE = 40
_LABEL = (17.0, 3.6)  # about its width and height, in percent of the map's


class Point(NamedTuple):
    """`x` and `y` are in percent of the map, from its top left."""

    x: float
    y: float
    colour: str
    topic: int
    heading: str
    text: str = ""


class CorpusMap(NamedTuple):
    documents: list[Point]
    labels: list[Point]


def corpus_map(topics: Topics, seed: int) -> CorpusMap:
    texts = topics.texts
    places = sample_places(len(texts.passages), MOST_POINTS, seed)
    points = _layout(normalize(texts.mean[places] - texts.mean.mean(0)), seed)
    owners = topics.by_passage[places].argmax(1)
    # The dark shades first, then the light ones.
    colours = [to_hex(colormaps["tab20"](2 * at % 20 + at // 10 % 2)) for at in range(topics.k)]
    documents = [
        Point(
            x,
            y,
            colours[topic],
            topic,
            f"Row {texts.rows[texts.owners[at]]}, in topic {topic} ({topics.names[topic]}).",
            excerpt(texts.passage(at), _CHARACTERS),
        )
        for at, (x, y), topic in zip(places, points.tolist(), owners.tolist(), strict=True)
    ]
    labels: list[Point] = []
    for topic in np.unique(owners).tolist():
        own = points[owners == topic]
        x, y = own[np.linalg.norm(own - np.median(own, 0), axis=1).argmin()].tolist()
        x = min(max(x, _LABEL[0] / 2), 100 - _LABEL[0] / 2)
        heights = (y + step * _LABEL[1] / 2 for step in (0, 1, -1, 2, -2, 3, -3, 4, -4))
        y = next((each for each in heights if _is_free(x, each, labels)), y)
        name = excerpt(topics.names[topic], 26)
        labels.append(Point(x, y, colours[topic], topic, name))
    return CorpusMap(documents, labels)


def _is_free(x: float, y: float, labels: list[Point]) -> bool:
    return 1 < y < 99 and all(abs(x - e.x) > _LABEL[0] or abs(y - e.y) > _LABEL[1] for e in labels)


def _layout(directions: np.ndarray, seed: int) -> np.ndarray:
    # A little noise, so that copies of a text can each be pointed at.
    size, random = directions.shape[1] + 1, np.random.default_rng(seed % 2**63)
    vectors = np.pad(directions, [(0, 0), (0, 1)]) + random.normal(0, 1e-3, (len(directions), size))
    points = PCA(2, random_state=0).fit_transform(vectors) if len(vectors) > 1 else vectors[:, :2]
    if len(vectors) >= _LEAST_FOR_TSNE:
        perplexity, start = min(30, len(vectors) / 4), points * 1e-4 / points.std()
        points = TSNE(perplexity=perplexity, init=start, max_iter=500).fit_transform(vectors)
    return 3 + 94 * (points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)
