"""Traces one call of an op into a variant. Only our own code runs, so its conditions are all that the op can see."""

from typing import Any

from torchless.capture.eager.source import Declined, Source
from torchless.capture.eager.stand_ins import Arguments
from torchless.capture.eager.tracer import Mark, Tracer
from torchless.core.forms.call_sites import Link, Site
from torchless.core.lazy import fusion, observing
from torchless.core.primitives import settings
from torchless.core.tensor import devices, dtypes
from torchless.core.tensor.shape_caches import charge
from torchless.core.tensor.thread_state import changed, mode, overridden
from torchless.engine.backends.cpu.cpu_device import host

_LINES_PER_ENTRY = 4  # of the shape caches


class _NoDefault:
    """Stands for the thread's default device, and notes whether an op asks for that."""

    was_read = False

    def __bool__(self) -> bool:
        self.was_read = True
        return False


def trace(site: Site, args: tuple[Any, ...], kwargs: Any) -> tuple[Link, bool] | None:
    """See `call_sites.trace`."""
    source = Source()
    try:
        arguments = Arguments(source, args, kwargs)
        with fusion.lock:  # or another thread might compute work that is deferred on the stand-ins
            _run(site, source, arguments)
        charge(len(source.lines) // _LINES_PER_ENTRY)
        return source.link(), arguments.has_numbers
    except (Declined, Exception):  # the call itself will raise what the program should see
        return None


def _run(site: Site, source: Source, arguments: Arguments) -> None:
    tracer, default = Tracer(source, arguments, mark := Mark(mode.inference)), _NoDefault()
    objects = tracer.objects
    try:
        with changed(inference=mark), overridden(devices.selection, default=default), observing.observed_by(tracer):
            result = site.function(*arguments.args, **arguments.kwargs)
        body = tracer.body(result)
    finally:
        tracer.close()
        fusion.abandon(tracer.made)
    if tracer.is_void:
        raise Declined
    source.lines = body

    thread = source.shared(mode)
    source.require(f"{thread}.inference", bool(mark))
    source.require(f"{source.shared(dtypes)}.default is {source.shared(dtypes.default)}")
    if any(given.storage.tracked for given in arguments.given):
        source.require(f"{thread}.enabled", mode.enabled)
    if objects.saves:
        source.require(f"{thread}.saved_hooks is None")
        if mode.transforming:  # which lets inference tensors be saved
            source.require(f"{thread}.transforming")
    if objects.backends - {host, None}:
        source.require(f"{source.shared(settings.for_gpus)}() == {source.constant(settings.for_gpus())}")
        source.require(f"{source.shared(devices.selection)}.current_gpu == {devices.selection.current_gpu}")
    if default.was_read:
        source.require(f"{source.shared(devices.has_chosen_default)}()", False)
