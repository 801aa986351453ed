"""The interface of fedstride, a line for each thing on offer. The release runs it as a script."""

import importlib
import inspect

import fedstride
from fedstride.cli import fedstride as commands
from fedstride.common.algorithm import Block, GlobalRound, LocalRound


def options():
    for name, command in commands.commands.items():
        for parameter in command.params:
            default = parameter.to_info_dict()["default"]
            for flag in parameter.opts:
                yield f"fedstride {name} {flag} = {default}"
                if flag != "--set":  # whose variable the job's reader takes, and not click
                    yield f"fedstride {name} {flag} is ${parameter.envvar}"


def keys(schema, definitions, path="job"):
    for choice in (schema, *schema.get("anyOf", ())):
        table = definitions.get(choice.get("$ref", "").rpartition("/")[2], choice)
        for value in table.get("enum", ()):
            yield f"{path} accepts {value}"
        for key, inner in table.get("properties", {}).items():
            yield f"{path}.{key}" + " is required" * (key in table.get("required", ()))
            yield from keys(inner, definitions, f"{path}.{key}")


def names(name, thing):
    yield name
    if inspect.isfunction(thing):
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            place = "by name" if each.kind >= each.KEYWORD_ONLY else place
            yield f"{name}({each.name}), {place}" + ", required" * (each.default is each.empty)
    elif inspect.isclass(thing) or inspect.ismodule(thing):
        members = dict.fromkeys(inspect.get_annotations(thing)) | dict(vars(thing))
        for key, member in members.items():
            home = getattr(member, "__module__", thing.__name__)
            is_own = inspect.isclass(thing) or (
                inspect.isfunction(member) and home == thing.__name__
            )
            if is_own and not key.startswith("_"):
                yield from names(f"{name}.{key}", member)


def interface(job_module):
    yield from options()
    schema = importlib.import_module(job_module).Job.model_json_schema()
    yield from keys(schema, schema["$defs"])
    for name in fedstride.__all__:
        yield from names(f"fedstride.{name}", getattr(fedstride, name))
    for given in (LocalRound, Block, GlobalRound):
        yield from names(given.__name__, given)


if __name__ == "__main__":
    print(*interface("fedstride.common.job"), sep="\n")
