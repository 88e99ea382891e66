"""Triton's tuner, taken over for a while. Its launches are handed to a caller, who chooses their configuration.

A *label* is a configuration as text, such as "BLOCK=128, num_warps=4, num_stages=3".
"""

import contextlib
import contextvars
import copy
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from checks.core.devices import cores
from checks.core.patching import intercepted
from checks.frameworks.triton import SlowToCompile, is_a_static_assert

_DISCARDED = ("OutOfResources", "PTXASError")  # with a static assert, the errors for which Triton drops a configuration


class _Timed(Exception):
    """It leaves Triton's code between the timing and the writing of its result to disk."""


def does_not_fit(error: BaseException) -> bool:
    """Whether an error only says that this configuration is not for this device or size. Nothing has run then."""
    return type(error).__name__ in _DISCARDED or is_a_static_assert(error) or isinstance(error, SlowToCompile)


def label_of(config: Any) -> str:
    settings = config.all_kwargs().items()
    return ", ".join(f"{name}={value}" for name, value in settings if (name, value) != ("num_ctas", 1))


def _by_label(configs: Iterable[Any]) -> dict[str, Any]:
    return {label_of(config): config for config in configs}


@dataclasses.dataclass(frozen=True)
class Launch:
    """One launch of a tuned kernel, which has not been made yet."""

    tuner: Any
    configs: Mapping[str, Any]  # all that the tuner lists, by label
    run: Callable[..., Any]  # the method of the tuner's class
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def function(self) -> Any:
        """The Python function under the decorators."""
        return self.tuner.base_fn

    @property
    def _positional(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False))

    @property
    def sizes(self) -> list[int]:
        """Those for which Triton would tune or compile anew: the integers among its keys and constants."""
        constants = [name for name, kind in self.function.__annotations__.items() if "constexpr" in str(kind)]
        given = self._positional | self.kwargs
        return [given[name] for name in (*self.tuner.keys, *constants) if type(given.get(name)) is int]

    def allowed(self) -> Mapping[str, Any]:
        """The configurations that the author's pruning leaves for these arguments. Triton never prunes a single one."""
        if len(self.tuner.configs) == 1:
            return self.configs
        self.tuner.nargs = self._positional
        pruned = self.tuner.prune_configs(self.kwargs)
        return self.configs if pruned is self.tuner.configs else _by_label(pruned)

    def with_config(self, config: Any) -> Any:
        """Launches once, as the tuner does after it has chosen. So nothing has to be reset or restored."""
        listed, self.tuner.configs = self.tuner.configs, [config]
        try:
            return self.run(self.tuner, *self.args, **self.kwargs)
        finally:
            self.tuner.configs = listed

    def as_tuned(self, before_timing: Callable[[Any], None]) -> Any:
        """Lets the tuner choose. It reads its cache on disk, but adds nothing to it."""
        tuner, methods = self.tuner, type(self.tuner)

        def bench(*args: Any, config: Any, **kwargs: Any) -> Any:
            before_timing(config)
            return methods._bench(tuner, *args, config=config, **kwargs)

        def check_disk_cache(key: Any, configs: Any, time_them: Callable[[], None]) -> bool:
            def time_and_leave() -> None:
                time_them()
                raise _Timed

            try:
                return methods.check_disk_cache(tuner, key, configs, time_and_leave)
            except _Timed:
                return False

        tuner._bench, tuner.check_disk_cache = bench, check_disk_cache
        return self.run(tuner, *self.args, **self.kwargs)

    def compile_ahead(self, configs: Iterable[Any]) -> None:
        """Compiles them side by side, where this Triton can. One that fails here is compiled again at its launch."""

        def submit(pool: ThreadPoolExecutor) -> None:
            with sys.modules["triton"].AsyncCompileMode(pool, ignore_errors=True):
                for config in configs:
                    kwargs = self.kwargs | config.all_kwargs()
                    if config.pre_hook:  # it may set the blocks of a descriptor, which the compiler reads
                        config.pre_hook(self._positional | kwargs)
                    self.tuner.fn.run(*self.args, **kwargs | {"warmup": True})

        pool = ThreadPoolExecutor(cores())
        try:
            with contextlib.suppress(Exception):
                contextvars.copy_context().run(submit, pool)  # or an interrupt would leave that mode switched on
        finally:
            pool.shutdown(cancel_futures=True)


def load_triton() -> None:
    """A kernel that imports Triton only when it is called would escape in its first call."""
    with contextlib.suppress(ImportError):
        import triton  # noqa: F401


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


@contextlib.contextmanager
def taken_over(handle: Callable[[Launch], Any]) -> Iterator[None]:
    """Inside, `handle` gets each launch of a tuned kernel. Afterwards every tuner has the attributes that it had."""
    module = sys.modules.get("triton.runtime.autotuner")
    configs: dict[Any, Mapping[str, Any]] = {}
    launching, lock = set[Any](), threading.RLock()

    def put_back(tuner: Any, attributes: Mapping[str, Any]) -> None:
        vars(tuner).clear()
        vars(tuner).update(attributes)

    def hand_over(run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with lock:
            if tuner in launching:  # a subclass calls the method of its base
                return run(tuner, *args, **kwargs)
            if tuner not in configs:
                stack.callback(put_back, tuner, dict(vars(tuner)))
                configs[tuner], tuner.cache = _by_label(tuner.configs), copy.copy(tuner.cache)
            launching.add(tuner)
            try:
                return handle(Launch(tuner, configs[tuner], run, args, kwargs))
            finally:
                launching.remove(tuner)

    with contextlib.ExitStack() as stack:
        for kind in _with_subclasses(module.Autotuner) if module else ():
            if "run" in vars(kind):
                stack.enter_context(intercepted(kind, "run", hand_over, in_every_thread=True))
        yield
