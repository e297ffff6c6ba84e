"""Stands in for the sweep's worker side, without PyTorch. A case's `head_num` says what happens to it."""

import os
import signal
import time

from tilewright._tools.sweep.results import ERROR, Result

PASSES, DIFFERS, CRASHES, HANGS, SPOILS_THE_GPU, GIVES_NAN = range(1, 7)


class Bench:
    gpu_name = "a scripted GPU"
    usable = True

    def prepare(self, cases):
        pass

    def is_usable(self):
        return self.usable

    def measure(self, case):
        """Its time is the worker's process number."""
        assert self.usable
        if case.head_num == CRASHES:
            os.kill(os.getpid(), signal.SIGKILL)
        if case.head_num == HANGS:
            time.sleep(600)
        if case.head_num == SPOILS_THE_GPU:
            self.usable = False
            return Result(status=ERROR, reason='=1+1;@A1,\n"illegal" access')
        cosine = {PASSES: 0.99999, DIFFERS: 0.99, GIVES_NAN: float("nan")}[case.head_num]
        return Result(cosine, 0.01, 0.001, time_us=os.getpid(), reference_time_us=2.0)
