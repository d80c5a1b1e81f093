"""Static figures of the kernels that full-size models would launch on a card. Exits with 1 if one is past its limit.

    python benchmarks/gpu/figures.py h100 [WORD ...]   # only the figures whose names have one of the words

They stand in for time: nothing runs on a GPU.
"""

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import idle_card
import launches
import workloads


class Figure(NamedTuple):
    name: str
    find: Callable[[], float]
    most: float | None = None
    least: float | None = None
    nvidia_only: bool = False  # its limit, which counts NVIDIA's instructions


@functools.cache
def step(workload, compiled=False):
    return idle_card.launches(getattr(workloads, workload), compiled)


def main_kernel(workload):
    """The launch with the most multiplications, or else bytes."""
    return max(step(workload), key=lambda launch: (launch.block_work * launch.blocks, launch.nbytes))


def gigabytes(workload):
    return sum(launch.nbytes for launch in step(workload)) / 1e9


def transposed(workload, compiled=False):
    return idle_card.transposed_bytes(step(workload, compiled)) / 1e9


def in_new_process(workload, *options):
    return float(subprocess.check_output([sys.executable, launches.__file__, sys.argv[1], workload, *options]))


def spilled(workload, compiled):
    return max(each.code.spilled for each in step(workload, compiled) if each.block_work)


def host_milliseconds(workload):
    """None for AMD, whose mock driver has no launcher to time."""
    return in_new_process(workload, "--compile", "--host") if CARD.arch.startswith("sm") else None


FIGURES = [
    Figure("float8 FLUX's launches, over bfloat16's", lambda: len(step("flux_fp8")) / len(step("flux")), 1.3),
    Figure("float8 FLUX's bytes, over bfloat16's", lambda: gigabytes("flux_fp8") / gigabytes("flux"), 1.3),
    Figure("The default tile's blocks on a multiprocessor", lambda: main_kernel("linear").resident, least=2),
    Figure("The default tile's stores, in bytes", lambda: main_kernel("linear").code.widest("store"), least=16),
    Figure("The default tile's instructions for an mma", lambda: main_kernel("linear").code.per("mma")),
    Figure("The share of SDXL's waves that tiles fill", lambda: idle_card.wave_fill(step("sdxl")), least=0.9),
    Figure("Divisions in the convolution kernel", lambda: main_kernel("convolution").code.count("division"), 12),
    Figure("The convolution kernel's instructions for an mma", lambda: main_kernel("convolution").code.per("mma")),
    Figure("Transposing copies in a VAE decode, in GB", lambda: transposed("vae"), 1),
    Figure("Transposing copies in a compiled SDXL step, in GB", lambda: transposed("sdxl", True), 0.3),
    *(
        Figure(
            f"Attention's instructions for an mma, at head {head}",
            lambda head=head: main_kernel(f"attention_{head}").code.per("mma"),
            most,
            nvidia_only=True,
        )
        for head, most in ((128, 4.5), (64, 6.5))
    ),
    Figure("Launches in attention's backward pass", lambda: len(step("attention_backward")), 6),
    *(
        Figure(f"Loads of {name}, in bytes", lambda name=name: main_kernel(name).code.widest("load"), least=16)
        for name in ("layer_norm", "group_norm", "softmax", "gemv", "quantised_gemv")
    ),
    *(
        Figure(f"Stores of {name}, in bytes", lambda name=name: main_kernel(name).code.widest("store"), least=16)
        for name in ("linear_160", "linear_backward", "softmax")
    ),
    Figure("Elementwise instructions for a byte of rotary", lambda: launches.per_byte(step("rotary"))),
    *(
        Figure(
            f"Elementwise instructions for a byte of {name}",
            lambda name=name: launches.per_byte(step(name)),
            4,
            None,
            True,
        )
        for name in ("gated_residual", "gelu")
    ),
    Figure("Bytes that the tiles of a compiled SDXL step spill", lambda: spilled("sdxl", True), 0),
    Figure("Launches in a LoRA training step of FLUX", lambda: len(step("flux_lora"))),
    Figure("GB moved in a LoRA training step of FLUX", lambda: gigabytes("flux_lora")),
    Figure("The share of FLUX's work that two runs tune", lambda: in_new_process("flux", "--tuned"), least=0.9),
    Figure("The share of SDXL's work that two runs tune", lambda: in_new_process("sdxl", "--tuned"), least=0.9),
    Figure("The host's ms for a replayed FLUX step", lambda: host_milliseconds("flux"), 3),
    Figure("The host's ms for a replayed SDXL step", lambda: host_milliseconds("sdxl"), 3),
]

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in idle_card.CARDS:
        sys.exit(f"{__doc__}\nThe cards are {', '.join(idle_card.CARDS)}.")
    CARD, words, failed = idle_card.CARDS[sys.argv[1]], [word.lower() for word in sys.argv[2:]], False
    if not (chosen := [each for each in FIGURES if not words or any(word in each.name.lower() for word in words)]):
        sys.exit("No figure's name has one of those words. The names are:\n" + "\n".join(each.name for each in FIGURES))
    idle_card.install(sys.argv[1])
    for name, find, most, least, nvidia_only in chosen:
        if (value := find()) is None:
            continue
        if nvidia_only and not CARD.arch.startswith("sm"):
            most = least = None
        is_past = (most is not None and value > most) or (least is not None and value < least)
        limit = f"at most {most}" if most is not None else f"at least {least}" if least else ""
        print(f"{name:60}{round(value, 2):8g}  {limit:14}{'PAST ITS LIMIT' * is_past}", flush=True)
        failed |= is_past
    sys.exit(failed)
