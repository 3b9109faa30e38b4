"""The page's templates, scripts and styles, shared by the exported file and the server."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader

from cognition_protocols.base.formatting import escape_unprintable, pluralize
from cognition_protocols.protocols.catalog import DEFAULT_PROFILE, Catalog


@cache
def get_template_environment() -> Environment:
    environment = Environment(loader=PackageLoader(__package__, "page"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(printable=escape_unprintable, pluralize=pluralize)
    environment.globals.update(styles=build_stylesheet)
    return environment


def get_page_context(catalog: Catalog) -> dict[str, Any]:
    """Return the variables of ``page.html`` that depend on the protocols."""
    return {"script": build_script(catalog), "glossary": _build_glossary(catalog)}


def get_metric_titles(catalog: Catalog, protocol: str) -> dict[str, str]:
    return {**DEFAULT_PROFILE.metric_titles, **catalog.get_profile(protocol).metric_titles}


def build_script(catalog: Catalog) -> str:
    """Return all scripts as one module. ``dom.js`` must load first, and ``main.js`` starts it."""
    # Each protocol's script has its own scope, so that their names cannot clash.
    views = "".join(
        f"[{json.dumps(name)}, (() => {{\n{path.read_text('utf-8')}\n"
        "return renderDetails; })()],\n"
        for name in catalog.evaluators.names()
        if (path := catalog.get_profile(name).view_script)
    )
    page = _concatenate_files(".js", first="dom.js", last="main.js")
    return f"const PROTOCOL_VIEWS = new Map([\n{views}]);\n{page}"


def build_stylesheet() -> str:
    return _concatenate_files(".css", first="page.css")


def _concatenate_files(suffix: str, first: str, last: str = "") -> str:
    paths = [path for path in (files(__package__) / "page").iterdir() if path.name.endswith(suffix)]
    paths.sort(key=lambda path: (path.name != first, path.name == last, path.name))
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def _build_glossary(catalog: Catalog) -> dict[str, Any]:
    """Return the title and formula of each metric that has a title."""
    glossary = {}
    for protocol in catalog.evaluators.names():
        titles = get_metric_titles(catalog, protocol)
        for name, metric in catalog.describe_metrics(protocol, titles).items():
            glossary[name] = {"title": titles[name], "formula": metric.formula if metric else ""}
    return glossary
