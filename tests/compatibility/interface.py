"""Lists the product's interface, in the line format of documented/VERSION/interface.txt.

Each function yields pairs of a subject and its names. No line has the name of a class or a
function of the product, so that those can change without a change to the recorded lists.
"""

import ast
import json
import pkgutil
import re
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import typer
import yaml
from prometheus_client import REGISTRY
from pydantic import BaseModel

import cognition_protocols
from cognition_protocols.base.settings import Settings

PACKAGE_DIRECTORY = Path(cognition_protocols.__file__).parent
ROOT = PACKAGE_DIRECTORY.parents[1]


@cache
def import_all_modules():
    for module in pkgutil.walk_packages([str(PACKAGE_DIRECTORY)], "cognition_protocols."):
        if not module.name.endswith(("__main__", "_process")):
            import_module(module.name)


def find_subclasses(base):
    import_all_modules()
    subclasses = base.__subclasses__()
    for subclass in subclasses:
        subclasses += subclass.__subclasses__()
    return [cls for cls in subclasses if cls.__module__.startswith("cognition_protocols.")]


def list_commands():
    """Each command's flags, and the values of those that have a fixed set."""
    for script in metadata.distribution("cognition-protocols").entry_points:
        if script.group == "console_scripts":
            command = typer.main.get_command(import_module(script.module).app)
            yield from _walk_commands(script.name, command)


def _walk_commands(name, command):
    context = typer.Context(command)
    flags = []
    for parameter in command.params:
        if parameter.param_type_name == "option":
            flags += parameter.opts + parameter.secondary_opts
            choices = re.search(r"[\w-]+(\|[\w-]+)+", parameter.display_type(context))
            if choices:
                flags += [f"{parameter.opts[0]}={value}" for value in choices[0].split("|")]
    yield name, flags
    if isinstance(command, typer.core.TyperGroup):
        for subcommand in command.list_commands(context):
            subcommand_name = f"{name} {subcommand}"
            yield from _walk_commands(subcommand_name, command.get_command(context, subcommand))


def list_variables():
    for settings in find_subclasses(Settings):
        for name in settings.model_fields:
            for variable in settings.list_variables(name):
                yield variable, []


def list_records():
    """The JSON or YAML keys of each model. The subject is empty, since its name is internal."""
    for model in find_subclasses(BaseModel):
        yield "", list_keys(model)


def list_keys(model):
    model.model_rebuild()
    fields = model.model_fields | model.model_computed_fields
    return [field.alias or name for name, field in fields.items()]


def list_resources():
    for path in sorted((ROOT / "crds").glob("*.yaml")):
        spec = yaml.safe_load(path.read_bytes())["spec"]
        names = spec["names"]
        yield names["kind"], [names["plural"], *names.get("shortNames", ())]
        for version in spec["versions"]:
            prefix = f"{spec['group']}/{version['name']}/{names['kind']}"
            yield from _walk_schema(prefix, version["schema"]["openAPIV3Schema"])


def list_chart_values():
    schema = json.loads((ROOT / "manifests" / "chart" / "values.schema.json").read_bytes())
    return _walk_schema("values", schema, schema)


def _walk_schema(path, schema, root=None):
    """Each object with its property names, and each enumeration with its values."""
    if reference := schema.get("$ref"):
        _, section, name = reference.split("/")
        schema = root[section][name] | schema
    if names := schema.get("properties") or schema.get("enum"):
        yield path, [str(name) for name in names if name]
    for name, child in schema.get("properties", {}).items():
        if isinstance(child, dict):
            yield from _walk_schema(f"{path}.{name}", child, root)
    if "items" in schema:
        yield from _walk_schema(f"{path}[]", schema["items"], root)


def list_prometheus_metrics():
    """The metrics that are registered on import, with their label names."""
    import_all_modules()
    for collector in set(REGISTRY._names_to_collectors.values()):
        if getattr(collector, "_name", "").startswith("cognition_protocols_"):
            yield collector._name, collector._labelnames


def list_literals():
    """The words of string literals, and the names of exceptions, which become reasons.

    This covers condition reasons, metric names, graph labels, headers and entry-point groups.
    """
    words = {cls.__name__ for cls in find_subclasses(Exception)}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                words.update(re.findall(r"\w+(?:[-.]\w+)*", str(node.value)))
                words.update(re.findall(r"\w+", str(node.value)))
    return [(word, []) for word in words]


def list_routes(client):
    """Each route's query parameters. The names of path parameters are not part of a URL."""
    for path, operations in client.json("/openapi.json")["paths"].items():
        for method, operation in operations.items():
            parameters = operation.get("parameters", ())
            query = [parameter["name"] for parameter in parameters if parameter["in"] == "query"]
            yield f"{method.upper()} {re.sub(r'{.*?}', '{}', path)}", query


def list_mcp_tools(client):
    """Each tool's arguments, and the keys of its result."""
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    accept = {"Accept": "application/json, text/event-stream"}
    body = client.post("/mcp", json=request, headers=accept).text
    for tool in json.loads(body[body.index("{") :])["result"]["tools"]:
        yield tool["name"], tool["inputSchema"]["properties"]
        yield f"{tool['name']} result", tool["outputSchema"]["properties"]
