"""Event files, one for each folder that TensorBoard shows as a run."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from torch._refusal import refusing
from torch.utils.tensorboard import summary

Step = int | None
Time = float | None


class FileWriter(EventFileWriter):
    def add_summary(self, summary: Summary, global_step: Step = None, walltime: Time = None) -> None:
        step, moment = int(global_step or 0), time.time() if walltime is None else walltime
        self.add_event(Event(summary=summary, step=step, wall_time=moment))


class SummaryWriter:
    add_graph = refusing(__name__, "SummaryWriter.add_graph", "it needs torch.jit.trace. Leave the call out.")

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: Step = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        self.log_dir = log_dir or os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{platform.node()}{comment}")
        self._options = max_queue, flush_secs, filename_suffix
        self._files: dict[str, FileWriter] = {}
        file = self._get_file_writer()
        if purge_step is not None:
            file.add_event(Event(step=purge_step, session_log=SessionLog(status=SessionLog.START)))

    def __enter__(self) -> SummaryWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def get_logdir(self) -> str | os.PathLike[str]:
        return self.log_dir

    def _get_file_writer(self, run: str = "") -> FileWriter:
        if run not in self._files:
            self._files[run] = FileWriter(os.path.join(self.log_dir, run), *self._options)
        return self._files[run]

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Step = None,
        walltime: Time = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        message = summary.scalar(tag, scalar_value, new_style, double_precision)
        self._get_file_writer().add_summary(message, global_step, walltime)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: Step = None, walltime: Time = None
    ) -> None:
        for tag, value in tag_scalar_dict.items():
            file = self._get_file_writer(f"{main_tag.replace('/', '_')}_{tag}")
            file.add_summary(summary.scalar(main_tag, value), global_step, walltime)

    def add_text(self, tag: str, text_string: str, global_step: Step = None, walltime: Time = None) -> None:
        self._get_file_writer().add_summary(text_pb(f"{tag}/text_summary", [text_string]), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Step = None,
        bins: Any = "tensorflow",
        walltime: Time = None,
        max_bins: int | None = None,
    ) -> None:
        self._get_file_writer().add_summary(summary.histogram(tag, values, bins, max_bins), global_step, walltime)

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Step = None, walltime: Time = None, dataformats: str = "CHW"
    ) -> None:
        self._get_file_writer().add_summary(summary.image(tag, img_tensor, dataformats), global_step, walltime)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Step = None, walltime: Time = None, dataformats: str = "NCHW"
    ) -> None:
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        hparam_domain_discrete: dict[str, list[Any]] | None = None,
        run_name: str | None = None,
        global_step: Step = None,
    ) -> None:
        with SummaryWriter(os.path.join(self.log_dir, run_name or str(time.time()))) as run:
            for message in summary.hparams(hparam_dict, metric_dict, hparam_domain_discrete):
                run._get_file_writer().add_summary(message, global_step)
            for tag, value in metric_dict.items():
                run.add_scalar(tag, value, global_step)
