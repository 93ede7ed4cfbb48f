"""How a result shows itself: as a few lines of text, and as HTML. All text is escaped."""

import textwrap
from functools import cache
from typing import Any

import jinja2
import pandas as pd


class Shown:
    """A result. Its `repr` has the title, verdict and figures, and its HTML the tables too."""

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def verdict(self) -> str:
        """What the figures mean, in words."""
        return ""

    def figures(self) -> dict[str, str]:
        return {}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {}

    def __repr__(self) -> str:
        width = max(map(len, self.figures()), default=0)
        rows = [f"  {name:<{width}}  {value}" for name, value in self.figures().items()]
        return "\n".join([self.title, *textwrap.wrap(self.verdict, 88), *rows])

    def _repr_html_(self) -> str:
        return render("result.html", result=self)


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ppl_models"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["cell"] = lambda value: f"{value:.2f}" if isinstance(value, float) else value
    return templates
