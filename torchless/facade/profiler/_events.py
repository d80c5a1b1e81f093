"""What a profile holds. Times are in microseconds, under PyTorch's attribute names."""

from dataclasses import dataclass
from typing import NamedTuple

Shapes = tuple[tuple[int, ...], ...]


class Event(NamedTuple):
    name: str
    kind: str  # "op", "module", or "range" for `record_function`
    input_shapes: Shapes
    start: float
    cpu_time_total: float


@dataclass
class Average:
    """The sum of the events with one name. Self time leaves out the events inside, compile time does not."""

    key: str
    kind: str
    input_shapes: Shapes
    count: int = 0
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0
    device_time_total: float = 0.0  # spent waiting for the GPU to finish the event's kernels
    self_device_time_total: float = 0.0
    compile_time_total: float = 0.0
    read_backs: int = 0
    left_gpu: int = 0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count

    @property
    def device_time(self) -> float:
        return self.device_time_total / self.count

    def add(self, other: "Average") -> None:
        for name, value in vars(other).items():
            if isinstance(value, int | float):
                setattr(self, name, getattr(self, name) + value)


class Averages(list[Average]):
    @property
    def self_cpu_time_total(self) -> float:
        return sum(average.self_cpu_time_total for average in self)

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_name_column_width: int | None = 55,
        header: str | None = None,
    ) -> str:
        rows = list(self)
        if sort_by:
            rows.sort(key=lambda row: getattr(row, sort_by.replace("cuda", "device")), reverse=True)
        columns = {"Self CPU": "self_cpu_time_total", "CPU total": "cpu_time_total", "CPU time avg": "cpu_time"}
        if any(row.device_time_total for row in rows):
            columns["CUDA total"] = "device_time_total"
        columns["Compiling"] = "compile_time_total"
        has_shapes = any(row.input_shapes for row in rows)

        lines = [["Name", *columns, "# of Calls", "Input Shapes" if has_shapes else ""]]
        for row in rows if row_limit < 0 else rows[:row_limit]:
            times = [_duration(getattr(row, attribute)) for attribute in columns.values()]
            shapes = str(list(map(list, row.input_shapes))) if has_shapes else ""
            lines.append([row.key[:max_name_column_width], *times, str(row.count), shapes])
        widths = [max(map(len, column)) for column in zip(*lines)]
        text = ["  ".join(map(str.rjust, line, widths)).rstrip() for line in lines]
        total = f"Self CPU time total: {_duration(self.self_cpu_time_total)}"
        return "\n".join([*([header] if header else []), text[0], "-" * len(text[0]), *text[1:], total]) + "\n"


def _duration(microseconds: float) -> str:
    scale, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "us")
    return f"{microseconds / scale:.3f}{unit}"
