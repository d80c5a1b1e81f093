"""Runs speed.py's workloads several times, and prints the table of docs/performance.md and draws its chart.

python benchmarks/report.py --reference TORCH_PYTHON [--workloads FILE] [--cold] [--openvino] [--chart SVG] [NAME ...]
"""

import argparse
import ast
import statistics
import sys
from pathlib import Path

import speed

WORKLOADS, PEERS = Path(__file__).with_name("workloads.py"), Path(__file__).with_name("peers.py")
ROW, LEFT, UNIT = 22, 150, 440  # pixels: a bar's row, the names' column, and a ratio of 1


def descriptions(file: Path) -> dict[str, str]:
    """Read without running the file, which imports torch."""
    functions = (node for node in ast.parse(file.read_text()).body if isinstance(node, ast.FunctionDef))
    return {
        function.name: ast.get_docstring(function) or ""
        for function in functions
        if ast.unparse(function.returns or ast.Name("")) == "Step" and not function.name.startswith("_")
    }


def chart(ratios: dict[str, float]) -> str:
    bottom, width = ROW * (len(ratios) + 1.5), LEFT + UNIT * max(1, *ratios.values()) + 60
    shapes = [
        f'<rect width="{width:.0f}" height="{bottom + ROW}" fill="white"/>',
        f'<text x="{LEFT}" y="18" font-weight="bold">Time over eager PyTorch\'s on the CPU; shorter is faster</text>',
        f'<path d="M{LEFT + UNIT} {ROW + 6}V{bottom}" stroke="#c33" stroke-dasharray="4"/>',
        f'<text x="{LEFT + UNIT}" y="{bottom + 14}" text-anchor="middle" fill="#c33">PyTorch</text>',
    ]
    for row, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: item[1])):
        top = ROW * (row + 1.5)
        shapes += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{ratio * UNIT:.0f}" height="{ROW - 5}" fill="#37a"/>',
            f'<text x="{LEFT + ratio * UNIT - 6:.0f}" y="{top + 13}" text-anchor="end" fill="white">{ratio:.2f}</text>',
        ]
    size = f'width="{width:.0f}" height="{bottom + ROW}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def _median(name: str, args: argparse.Namespace, metric: str) -> float:
    return statistics.median(speed.measure(name, args)[0][metric] for _ in range(args.runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, every workload in the file")
    parser.add_argument("--reference", required=True, help="a Python with PyTorch")
    parser.add_argument("--workloads", default=str(WORKLOADS))
    parser.add_argument("--cold", dest="also_cold", action="store_true", help="also start from an empty kernel cache")
    parser.add_argument("--openvino", action="store_true", help="also time peers.py. The reference needs OpenVINO")
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--steps", type=int, default=7, help="timed steps in a run")
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    parser.set_defaults(candidate=sys.executable, device="cpu")
    parser.set_defaults(cold=False, inductor=False, self_test=False)
    args = parser.parse_args()
    known = descriptions(Path(args.workloads))
    if unknown := set(args.names) - set(known):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")

    peers = descriptions(PEERS) if args.openvino else {}
    beside_openvino = argparse.Namespace(**vars(args) | {"workloads": str(PEERS)})
    from_cold = argparse.Namespace(**vars(args) | {"cold": True, "steps": 1})
    columns = [
        "PyTorch, s",
        "Steady",
        "Start",
        "Memory",
        *["Cold start"] * args.also_cold,
        *["Over OpenVINO"] * args.openvino,
    ]
    print(f"| Workload | What it is | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    steady = {}
    for name in args.names or known:
        runs = [speed.measure(name, args) for _ in range(args.runs)]
        ratios = {metric: statistics.median(run[0][metric] for run in runs) for metric in runs[0][0]}
        seconds, steady[name] = statistics.median(run[1]["steady"] for run in runs), ratios["steady"]
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios.values())
        if args.also_cold:
            cells += f" | {_median(name, from_cold, 'start'):.2f}"
        if name in peers:
            cells += f" | {_median(name, beside_openvino, 'steady'):.2f}"
        elif peers:
            cells += " |"
        print(f"| `{name}` | {known[name].removesuffix('.')} | {seconds:.2f} | {cells} |", flush=True)
    if args.chart:
        args.chart.write_text(chart(steady))


if __name__ == "__main__":
    main()
