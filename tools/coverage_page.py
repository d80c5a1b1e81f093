"""Prints docs/coverage.md. `make coverage` runs it."""

import textwrap

from torchless.porting.pytorch_names import pytorch_names
from torchless.porting.support import Support, support_of

_INTRODUCTION = """# Coverage

Which public functions and classes of PyTorch 2.13 torchless serves. `make coverage` generates this page from the op
registry and the facade. `torchless scan` gives the same answers for your own code, in any namespace
([porting](porting.md)).

A *refusing* name imports, and raises `UnsupportedError` when it is used ([names](names.md)).

A name that is served may still refuse an argument or a dtype, with an `UnsupportedError`. One that *may leave the
GPU* copies `cuda` tensors to the CPU and back, for some arguments or for all. PyTorch's namespaces also hold many names
that are not in its manual, such as the kernels for cuDNN and for quantised and sparse tensors, and those are counted
too.
"""
_TITLES = {Support.REFUSING: "Refusing", Support.UNSUPPORTED: "Absent", Support.LEAVES_GPU: "May leave the GPU"}


def page() -> str:
    table = ["| Namespace | In PyTorch | Served | Of those, may leave the GPU | Refusing |", "|---|--:|--:|--:|--:|"]
    sections = []
    for namespace, names in pytorch_names().items():
        found = {name: support_of(f"{namespace}.{name}") for name in sorted(names)}
        groups = {title: [name for name in found if found[name] is kind] for kind, title in _TITLES.items()}
        refusing, absent, leaving = map(len, groups.values())
        table.append(f"| `{namespace}` | {len(names)} | {len(names) - refusing - absent} | {leaving} | {refusing} |")
        lists = [_listed(title, group) for title, group in groups.items() if group]
        sections += [f"## `{namespace}`", *lists] if lists else []
    return "\n\n".join([_INTRODUCTION.rstrip(), "\n".join(table), *sections])


def _listed(title: str, names: list[str]) -> str:
    return textwrap.fill(f"**{title}:** " + ", ".join(f"`{name}`" for name in names), 120)


if __name__ == "__main__":
    print(page())
