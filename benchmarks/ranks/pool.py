"""Ranks on this machine, joined by gloo. Starting one takes seconds, so a pool serves many calls."""

import datetime
import faulthandler
import multiprocessing.connection
import os
import tempfile
import traceback

_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel", "checks.models.compare"]


def _serve(rank, size, folder, seconds, connection):
    import torch

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    faulthandler.enable()
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=seconds)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    while True:
        function, args = connection.recv()
        torch.manual_seed(0)
        try:
            connection.send((function(*args), None))
        except Exception:
            connection.send((None, f"Rank {rank}: {traceback.format_exc()}"))


class Pool:
    """Use it inside `with`. A call that takes more than `seconds` counts as a hang."""

    def __init__(self, size, seconds=120):
        self.size, self._seconds = size, seconds
        self._processes, self._connections = [], []

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._stop()

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            given = rank, self.size, self._folder.name, self._seconds, theirs
            self._processes.append(context.Process(target=_serve, args=given, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def _stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._connections = [], []

    def run(self, function, *args):
        """What `function(*args)` returns on each rank, all seeded alike. After a failure the ranks are started anew."""
        if not self._processes:
            self._start()
        try:
            for connection in self._connections:
                connection.send((function, args))
            return self._answers()
        except BaseException:
            self._stop()
            raise

    def _answers(self):
        answers = {}
        while waiting := [one for one in self._connections if one not in answers]:
            ready = multiprocessing.connection.wait(waiting, self._seconds)
            if not ready:
                raise TimeoutError(f"{len(waiting)} of {self.size} ranks hang.")
            answers[ready[0]], error = ready[0].recv()
            if error:
                raise RuntimeError(error)
        return [answers[one] for one in self._connections]
