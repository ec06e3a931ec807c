"""The public surface, found from the code: `python -m tests.public_api` records it.

It adds what is new to public_api.json, never takes anything out, and rewrites docs/api.md.
"""

import ast
import importlib
import inspect
import itertools
import json
import textwrap

import attrs
import click

import dataflow as df
from dataflow.cli.app import _SUBCOMMANDS
from dataflow.server import Application
from tests.shared import ROOT

LISTING = ROOT / "tests" / "public_api.json"
PAGE = ROOT / "docs" / "api.md"
MODULES = [
    "",
    ".flow",
    ".ops",
    ".signal",
    ".aio",
    ".testing",
    ".onnx_backend",
    ".server",
    ".cluster",
]
RESULTS = {
    "replay report": "dataflow.replaying.report.ReplayReport",
    "divergence": "dataflow.replaying.report.Divergence",
    "program report": "dataflow.compiler.report.Report",
    "turn": "dataflow.compiler.report.ScheduleEntry",
    "buffer": "dataflow.compiler.report.ChannelEntry",
    "region": "dataflow.compiler.report.RegionEntry",
    "loop": "dataflow.compiler.report.LoopEntry",
    "token type": "dataflow.graph.types.TokenType",
    "operator": "dataflow.graph.operator.Operator",
    "part": "dataflow.graph.query.Part",
    "counts": "dataflow.graph.query.Counts",
    "node statistics": "dataflow.actors.statistics.NodeStatistics",
    "stream statistics": "dataflow.actors.statistics.StreamStatistics",
    "supervisor statistics": "dataflow.actors.statistics.SupervisorStatistics",
    "stream options": "dataflow.streams.options.StreamOptions",
    "onnx model": "dataflow.onnx.load.OnnxOperator",
    "memorize": "dataflow.flow.memory.Memorize",
}
"""Classes that users meet, and never import or construct."""
NOT_CONSTRUCTED = {"Node", "Program", "StaticStream", "Stream", "Supervisor", "Value", "WorkerInfo"}
INTERNAL = {
    "Graph": {"contents"},
    "Node": {"operator", "label", "owner", "is_static", "hold_bodies", "rewire", "sample_rate"},
    "NaNWarning": {"at"},
    "Value": {"index", "type", "known", "is_delayed", "widen", "symbolic", "__iter__"},
}
ONLY = {"TokenType": {"shape", "dtype"}, "Operator": {"name"}}
CONSTANTS = {"NOTHING": "What a Python node gives in place of a token, to send none on that port."}
_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
OPERATORS = {
    f"__{name}__"
    for name in (
        *("getitem", "bool", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", *_BINARY),
        *(f"r{name}" for name in _BINARY),
    )
}
"""They are public on `Value` alone."""
AWAITED = {"__aenter__", "__aexit__", "__anext__"}
"""The language awaits their results, whether or not they are written with `async def`."""
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__iter__", "__next__", "__aiter__", *AWAITED}
"""They are listed, and the pages on each topic describe them."""
REQUIRED = "required"


def parameters_of(function):
    """Each parameter as [name, kind, default]."""
    return [
        [
            each.name,
            each.kind.name.lower(),
            REQUIRED if each.default is each.empty else shown(each.default),
        ]
        for each in inspect.signature(function).parameters.values()
    ]


def shown(default):
    if default is attrs.NOTHING:  # made by a factory
        return "..."
    return default.__name__ if callable(default) and hasattr(default, "__name__") else repr(default)


def stated_attributes(cls):
    """What the source says of each name that a class or its `__init__` assigns."""
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    blocks = [
        tree.body,
        *(each.body for each in tree.body if getattr(each, "name", "") == "__init__"),
    ]
    found = {}
    for block in blocks:
        for statement, following in itertools.pairwise([*block, None]):
            said = getattr(following.value, "value", "") if isinstance(following, ast.Expr) else ""
            targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
            for each in (part for one in targets for part in getattr(one, "elts", [one])):
                name = ast.unparse(each).removeprefix("self.") if each else ""
                if name.isidentifier() and (block is tree.body or isinstance(each, ast.Attribute)):
                    found[name] = said if isinstance(said, str) else ""
    return found


def members_of(cls, *, only=None):
    """An entry for each public method, attribute and protocol."""
    said = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("dataflow"):
            said = dict.fromkeys(vars(base), "") | said
            said |= {
                name: text
                for name, text in stated_attributes(base).items()
                if text or not said.get(name)
            }
    special = PROTOCOLS | OPERATORS if cls is df.Value else PROTOCOLS
    names = {name for name in said if not name.startswith("_") or name in special}
    names = only or names - INTERNAL.get(cls.__name__, set())
    return {
        name: entry(inspect.getattr_static(cls, name, None), member=True, said=said[name])
        for name in sorted(names)
    }


def entry(thing, *, constructed=True, member=False, said=""):
    skipped = int(member and not isinstance(thing, staticmethod))  # self or cls
    thing = getattr(thing, "__func__", thing) if member else thing
    described = inspect.isroutine(thing) or inspect.isclass(thing) or isinstance(thing, property)
    summary = said or ((inspect.getdoc(thing) or "") if described else "")
    is_called = inspect.isroutine(thing) or (inspect.isclass(thing) and constructed)
    return {
        "parameters": parameters_of(thing)[skipped:] if is_called else None,
        "async": inspect.iscoroutinefunction(thing) or getattr(thing, "__name__", "") in AWAITED,
        "summary": " ".join(summary.split("\n\n")[0].split()),
    }


def python_surface():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"dataflow{suffix}")
        for name in module.__all__:
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(thing):
                continue
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            constructed = not (is_error or name in NOT_CONSTRUCTED)
            found[full] = entry(thing, constructed=constructed, said=CONSTANTS.get(name, ""))
            members = members_of(thing) if inspect.isclass(thing) else {}
            found |= {f"{full}.{member}": each for member, each in members.items()}
    for title, path in RESULTS.items():
        module, _, name = path.rpartition(".")
        members = members_of(getattr(importlib.import_module(module), name), only=ONLY.get(name))
        found |= {f"<{title}>.{member}": each for member, each in members.items()}
    return found


def command_surface():
    found = {}
    for name in _SUBCOMMANDS:
        command = importlib.import_module(f"dataflow.cli.{name}").command
        for option in (*getattr(command, "model_params", ()), *command.params):
            if isinstance(option, click.Option) and not option.hidden:
                summary = " ".join((option.help or "").split())
                for flag in (*option.opts, *option.secondary_opts):
                    choices = getattr(option.type, "choices", ())
                    for each in (flag, *(f"{flag} {choice}" for choice in choices)):
                        found[f"dataflow {name} {each}"] = entry(None) | {"summary": summary}
    return found


def route_surface():
    graph = df.Graph()
    graph.output("y", graph.input("x", ()))
    routes = Application({"model": df.compile(graph, "numpy")})._router.routes
    return {
        f"route {method} {route.path}": entry(None)
        for route in routes
        if not route.path.startswith(("/static", "/status"))  # the page's own
        for method in sorted(getattr(route, "methods", None) or ["WebSocket"])
        if method != "HEAD"
    }


def surface():
    return python_surface() | command_surface() | route_surface()


def breaks(old, new):
    """Why a call that fitted the old parameters might not mean the same now, or None."""
    if old is None or new is None:
        return None if old is None else "it can no longer be called"
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in by_name:
            return f"{name} is gone"
        new_place, new_kind, new_default = by_name[name]
        widened = new_kind == "positional_or_keyword" and not kind.startswith("var")
        if (new_kind != kind and not widened) or ("positional" in kind and new_place != place):
            return f"{name} has moved"
        if default not in (REQUIRED, new_default):
            return f"the default of {name} has changed"
    known = {name for name, _, _ in old}
    added = (
        n
        for n, kind, default in new
        if default == REQUIRED and "var" not in kind and n not in known
    )
    return next((f"{name} is new, and required" for name in added), None)


def signature(parameters):
    words, starred = [], False
    for name, kind, default in parameters:
        if kind == "keyword_only" and not starred:
            words.append("*")
        starred = starred or kind in ("keyword_only", "var_positional")
        stars = {"var_positional": "*", "var_keyword": "**"}.get(kind, "")
        words.append(f"{stars}{name}" + ("" if default == REQUIRED else f"={default}"))
    return f"({', '.join(words)})"


def is_on_page(name):
    return not (name.startswith("route ") or name.endswith("__"))


def page(found):
    sections = {}
    for full, each in found.items():
        if not is_on_page(full):
            continue
        if full.startswith("dataflow "):
            _, command, *flag = full.split()
            if len(flag) == 1:
                sections.setdefault(f"`dataflow {command}`", []).append((flag[0], each))
            continue
        homes = (f"dataflow{suffix}" for suffix in reversed(MODULES))
        home = next((home for home in homes if full.startswith(f"{home}.")), None)
        name = full.removeprefix(f"{home}.")
        sections.setdefault(f"`{home}`" if home else "Results", []).append((name, each))
    lines = ["# Reference", "", *textwrap.wrap(INTRODUCTION, 120)]
    for title, entries in sections.items():
        lines += ["", f"## {title}", "", "| Name | Meaning |", "| --- | --- |"]
        for name, each in entries:
            call = "" if each["parameters"] is None else signature(each["parameters"])
            cells = f"`{'await ' * each['async']}{name}{call}`", each["summary"]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


INTRODUCTION = (
    "Every public name and flag. Programs that use them keep working in later releases; anything "
    "else is internal. `**options` stands for the stream options under Results. This page is "
    "generated by `python -m tests.public_api`."
)


def main():
    found = surface()
    recorded = json.loads(LISTING.read_text()) if LISTING.exists() else {}
    for name, each in found.items():
        old = recorded.get(name)
        if old is None or (old[0] == each["async"] and not breaks(old[1], each["parameters"])):
            recorded[name] = [each["async"], each["parameters"]]
    lines = (f"{json.dumps(name)}: {json.dumps(recorded[name])}" for name in sorted(recorded))
    LISTING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(page(found))


if __name__ == "__main__":
    main()
