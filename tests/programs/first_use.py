"""Interrupts a process's first ops at evenly spaced calls, each in a fork: `python first_use.py DEVICE COUNT`."""

import itertools
import os
import signal
import sys
import traceback

import torch


def first_ops(device):
    torch.manual_seed(0)
    x = torch.rand(300, 300).to(device).requires_grad_()
    (x.tanh() @ x).sum().backward()
    return x.grad[0, 0].item(), torch.fft.fftshift(torch.arange(3)).tolist()


def interrupted(device, at):
    """Returns how many calls were made, and what the ops give when they are run again."""
    calls = itertools.count()

    def count(frame, event, argument):
        if event == "call" and next(calls) == at:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        first_ops(device)
        assert at is None or next(calls) <= at, "the interrupt was lost"
    except KeyboardInterrupt:
        pass
    sys.setprofile(None)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return next(calls), first_ops(device)


def in_child(*arguments):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(100)
            os.write(writing, repr(interrupted(*arguments)).encode())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, arguments
    return eval(os.read(reading, 1000))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    device, count = sys.argv[1], int(sys.argv[2])
    in_child(device, None)  # fills the cache on disk, after which each child makes the same calls
    calls, expected = in_child(device, None)
    for at in range(calls // count // 2, calls, calls // count):
        assert in_child(device, at)[1] == expected
