"""The Helm chart's values: their defaults, what each accepts, and that each has an effect."""

import json

from tools import CommandError, parse_yaml, run, tool

# Turns every template on, and leaves out the secrets that the chart would draw at random.
EVERYTHING = {
    "insecure": True,
    "trainer.enabled": True,
    "tls.mutual": True,
    "tls.existingSecret": "a",
    "tls.existingClientSecret": "b",
    "tokens.existingSecret": "c",
    "monitoring.serviceMonitor": True,
    "monitoring.prometheusRule": True,
    "monitoring.dashboard": True,
}
# For the values that cannot go with those.
LITTLE = EVERYTHING | {
    "tls.mutual": False,
    "tokens.enabled": False,
    "monitoring.prometheusRule": False,
}
ACCEPTS = ": accepts "


def leaves(tree, inner, path=""):
    if not inner(tree):
        yield path, tree
        return
    for name, child in inner(tree).items():
        yield from leaves(child, inner, f"{path}.{name}".lstrip("."))


def defaults(chart):
    [values] = parse_yaml((chart / "values.yaml").read_text())
    return dict(leaves(values, lambda tree: isinstance(tree, dict) and tree))


def examples(schema, default):
    """Values that a leaf of the schema allows, with its bounds among them."""
    if "enum" in schema:
        return schema["enum"]
    kind = schema.get("type", "integer")
    if kind == "integer":
        lowest = schema.get("minimum", 0)
        return [lowest, schema.get("maximum", lowest + 7)]
    if kind == "string":
        return ["7Gi" if "Gi" in str(default) else "7s"] if "pattern" in schema else ["other"]
    if kind == "array":
        return [["other" if schema["items"]["type"] == "string" else {"name": "other"}]]
    return [True, False] if kind == "boolean" else [{"other": "other"}]


def settings_allowed_by(chart):
    schema = json.loads((chart / "values.schema.json").read_text())
    usual = defaults(chart)
    return [
        (path, value)
        for path, leaf in leaves(schema, lambda tree: tree.get("properties"))
        for value in examples(leaf, usual.get(path))
    ]


def settings_in(lines):
    pairs = (line.split(ACCEPTS) for line in lines if ACCEPTS in line)
    return [(path, json.loads(text)) for path, text in pairs]


def render(chart, settings):
    """Returns None if the chart refuses them."""
    values = {}
    for path, value in settings.items():
        *parents, last = path.split(".")
        branch = values
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    try:
        return run(tool("helm"), "template", "e", chart, "--values=-", input=json.dumps(values))
    except CommandError:
        return None


def describe(chart, settings):
    lines = {f"{path}: defaults to {json.dumps(value)}" for path, value in defaults(chart).items()}
    if render(chart, {}):
        lines.add("the chart: renders with no values")
    bases = [(base, render(chart, base)) for base in (EVERYTHING, LITTLE)]
    for base, before in bases:
        assert before == render(chart, base), "the chart is random, so any value would seem to work"
    for path, value in settings:
        for base, before in bases:
            if after := render(chart, base | {path: value}):
                lines.add(f"{path}{ACCEPTS}{json.dumps(value)}")
                if after != before:
                    lines.add(f"{path}: has an effect")
                break
    return lines
