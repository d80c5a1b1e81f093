"""A verdict in words, and as a self-contained web page."""

import math
from html import escape

from torchless.porting.compare.verdict import EXPLANATIONS, Verdict

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 340, 56, 12, 44
_LOWEST = -9  # the exponent at which the chart shows exact results
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 920px; margin: 2em auto; padding: 0 1em; color: #1c2430 }
h1 { font-size: 1.35em } h2 { font-size: 1.1em; margin-top: 1.6em }
th { text-align: left; padding-right: 1.5em; white-space: nowrap; vertical-align: top }
td, code { font: 13px/1.7 ui-monospace, monospace; overflow-wrap: anywhere }
svg { width: 100% } text { font-size: 12px; fill: #556 } line { stroke: #e2e5ea }
circle { fill: #2563b0 } circle.after { fill: #c2362b } line.mark { stroke: #c2362b; stroke-dasharray: 5 4 }
"""


def headline(verdict: Verdict, status: int) -> str:
    if verdict.divergence:
        return f"torchless diverges from PyTorch at call {verdict.divergence.index} of {verdict.compared}."
    if status:
        return f"The script exited with status {status} under torchless, after {verdict.compared} calls that agree."
    return f"torchless agrees with PyTorch on all {verdict.compared} calls."


def details(verdict: Verdict) -> list[tuple[str, str]]:
    notes = [("not compared", f"{verdict.unmatched} calls that only one side made")] if verdict.unmatched else []
    if rise := verdict.sharpest_rise:
        notes += [
            ("sharpest rise", f"{rise.factor:.0f} times, to {rise.error:.2g}, at call {rise.index}: {rise.label}")
        ]
    if not (first := verdict.divergence):
        largest = [("largest error", f"{verdict.largest_error:.2g} (tolerance {verdict.tolerance:g})")]
        return largest + notes if verdict.tolerance else notes
    error = (
        first.error and f"{first.error:.2g} (tolerance {first.tolerance:g}; at most {first.earlier_error:.2g} before)"
    )
    rows = {
        "module": f"{first.module} ({first.module_type})" if first.module else "none",
        "op": first.op or "the module as a whole; --ops looks inside it",
        "your code": first.user_source,
        "called at": first.source != first.user_source and first.source,
        "input shapes": ", ".join(map(str, first.input_shapes)),
        "outputs": ", ".join(first.outputs),
        "PyTorch's outputs": first.outputs != first.expected_outputs and ", ".join(first.expected_outputs),
        "relative error": error,
        "reading": EXPLANATIONS[first.kind],
    }
    return [(label, text) for label, text in rows.items() if text] + notes


def page(verdict: Verdict, status: int, command: list[str]) -> str:
    rows = "".join(f"<tr><th>{escape(label)}<td>{escape(text)}" for label, text in details(verdict))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>torchless compare</title>
<style>{_STYLE}</style>
<h1>{escape(headline(verdict, status))}</h1>
<p><code>{escape(" ".join(command))}</code>
<table>{rows}</table>
<h2>Relative error against depth</h2>
{_chart(verdict)}
<p>Point at a dot to see its module. A step up is a wrong op, and a steady climb is drift.
</html>
"""


def _chart(verdict: Verdict) -> str:
    highest = max(0, math.ceil(math.log10(verdict.largest_error or 1)))
    base = _HEIGHT - _BOTTOM

    def x(index: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - 24) * index / max(1, verdict.compared), 1)

    def y(error: float) -> float:
        exponent = max(_LOWEST, math.log10(error)) if error else _LOWEST
        return round(base - (base - _TOP) * (exponent - _LOWEST) / (highest - _LOWEST), 1)

    def level(error: float, style: str = "") -> str:
        return f'<line class="{style}" x1="{_LEFT}" x2="{_WIDTH}" y1="{y(error)}" y2="{y(error)}"/>'

    def label(left: float, top: float, anchor: str, text: object) -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{text}</text>'

    parts = [label(_WIDTH / 2, _HEIGHT - 4, "middle", "calls, in the order in which they returned")]
    for exponent in range(_LOWEST, highest + 1, math.ceil((highest - _LOWEST) / 12)):
        text = f"{'≤' * (exponent == _LOWEST)}1e{exponent}"
        parts += [level(10.0**exponent), label(_LEFT - 8, y(10.0**exponent) + 4, "end", text)]
    parts += [
        label(x(index), base + 20, "middle", index) for index in sorted({verdict.compared * n // 5 for n in range(6)})
    ]
    parts += [level(verdict.tolerance, "mark"), label(_LEFT + 4, y(verdict.tolerance) - 5, "start", "tolerance")]
    first = verdict.divergence.index if verdict.divergence else None
    if first is not None:
        parts.append(f'<line class="mark" x1="{x(first)}" x2="{x(first)}" y1="{_TOP}" y2="{base}"/>')
    for point in verdict.curve:
        style = "after" if first is not None and point.index >= first else "before"
        title = f"<title>{escape(point.label)}: {point.error:.2g}</title>"
        parts.append(f'<circle class="{style}" cx="{x(point.index)}" cy="{y(point.error)}" r="2.5">{title}</circle>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">\n' + "\n".join(parts) + "\n</svg>"
