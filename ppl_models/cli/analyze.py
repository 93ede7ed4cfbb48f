"""`ppl-models analyze`"""

from typing import Any

from ppl_models.analysis import Topics, report
from ppl_models.cli.opening import open_run, output_of, read_for
from ppl_models.cli.printing import records, verdicts
from ppl_models.errors import InputError
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.run.config import ReportConfig

_VECTORS = 20_000


def run(given: dict[str, Any]) -> dict[str, Any]:
    options, out, loaded = ReportConfig.pick(given), output_of(given), open_run(given)
    lm = open_run(given, "lm", needs_guide=False) if "lm" in given else None
    settings = options.model_dump()
    if "using" in given:
        if "topics" in given:
            raise InputError("--using takes topics that exist already, so leave out --topics.")
        settings["topics"] = Topics.load(given["using"], loaded)
    of_vectors = isinstance(loaded.model, GMVAE)
    most = given.pop("limit", _VECTORS if of_vectors else None)
    data = read_for([each for each in (loaded, lm) if each is not None], given["data"], given)
    if most is not None and (size := data.source_count) > most:
        noun = "vectors" if of_vectors else "documents"
        print(f"Using a random sample of {most:,} of the {size:,} {noun}. See --limit and --seed.")
        data = data.sample(most, options.seed)
    found = report(loaded, data, out.path, lm=lm, overwrite=out.overwrite, **settings)
    tables = {name: records(table) for name, table in found.tables.items()}
    return {"verdicts": found, **tables, "documents": data.source_count, "out": str(out.path)}


def show(result: dict[str, Any]) -> str:
    return f"{verdicts(result['verdicts'])}\n\nWrote {result['out']}."
