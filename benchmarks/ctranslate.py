"""CTranslate2 at its best settings, each in a process of its own.

GNU OpenMP stops spinning once a process has more pooled threads than cores, and each thread that uses it keeps a pool.
Beside PyTorch, or even beside the thread that loaded its model, CTranslate2 then runs at half its speed.
"""

import math
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from operator import attrgetter

import numpy as np


class Peer:
    """A model, converted into `folder`. `kind` names its class in ctranslate2, such as "models.Whisper"."""

    def __init__(self, kind, source, folder, precision, **conversion):
        import ctranslate2
        import torch  # here, as the other processes must start without it

        from benchmarks.runtimes import cached

        convert = partial(
            ctranslate2.converters.TransformersConverter(source, **conversion).convert, quantization=precision
        )
        self._model = kind, str(cached(folder / f"ctranslate2-{precision}", convert)), precision
        self._threads, self._environments = torch.get_num_threads(), [()]
        if torch.backends.cpu.get_cpu_capability() == "AVX512":  # which it does not pick by itself
            self._environments.append((("CT2_FORCE_CPU_ISA", "AVX512"),))
        self._process = cache(self._start)

    def calls(self, method, inputs, *args, **options):
        """Ways to get each input's tokens, of which the fastest counts. Workers split a batch, and the threads."""
        splits = [1] if isinstance(inputs, np.ndarray) else sorted({1, math.gcd(len(inputs), self._threads)})
        return [
            self._process(workers, environment).call(
                method, inputs, args, options | ({"max_batch_size": len(inputs) // workers} if workers > 1 else {})
            )
            for workers in splits
            for environment in self._environments
        ]

    def _start(self, workers, environment):
        return _Process((*self._model, workers, self._threads // workers), dict(environment))


class _Process:
    def __init__(self, model, environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._child = subprocess.Popen([sys.executable, "-m", __name__], env=os.environ | environment, **pipes)
        weakref.finalize(self, self._child.communicate)
        self._job = None
        self._ask(model)

    def call(self, *job):
        """A job that is timed again and again crosses the pipe only once."""

        def run():
            is_repeat, self._job = job is self._job, job
            return self._ask(None if is_repeat else job)

        return run

    def _ask(self, message):
        _send(message, self._child.stdin)
        return pickle.load(self._child.stdout)


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def _serve(requests, answers):
    import ctranslate2

    kind, folder, precision, workers, threads = pickle.load(requests)
    settings = {"compute_type": precision, "inter_threads": workers, "intra_threads": threads}
    with ThreadPoolExecutor(1) as short_lived:
        model = short_lived.submit(attrgetter(kind)(ctranslate2), folder, **settings).result()
    _send(None, answers)
    job = None
    while requests.peek(1):
        method, inputs, args, options = job = pickle.load(requests) or job
        given = ctranslate2.StorageView.from_array(inputs) if isinstance(inputs, np.ndarray) else inputs
        results = getattr(model, method)(given, *args, **options)
        # A translator gives the tokens' names, and the others their ids.
        _send([(each.hypotheses if kind == "Translator" else each.sequences_ids)[0] for each in results], answers)


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
