"""A stand-in for Triton's tuner, and NumPy kernels that are launched through it or through the real one."""

import sys

import numpy as np

MODULE = "triton.runtime.autotuner"
BLOCKS, WARPS = (8, 16, 32, 64), (1, 2, 4)


class OutOfResources(Exception):
    pass


class Config:
    def __init__(self, kwargs, num_warps, pre_hook=None):
        self.kwargs, self.num_warps, self.pre_hook = kwargs, num_warps, pre_hook

    def all_kwargs(self):
        return {**self.kwargs, "num_warps": self.num_warps, "num_ctas": 1, "num_stages": 3}


class Autotuner:
    """It has those of Triton's attributes that refops uses."""

    def __init__(self, fn, arg_names, configs, key, reset_to_zero, restore_value, prune_configs_by, do_bench):
        self.fn, self.base_fn, self.arg_names, self.configs, self.keys = fn, fn.fn, arg_names, configs, key
        self.zeroed, self.do_bench, self.cache, self.cache_results = reset_to_zero or (), do_bench, {}, False
        self.early_config_prune, self.disk = (prune_configs_by or {}).get("early_config_prune"), {}

    def prune_configs(self, kwargs):
        return self.early_config_prune(self.configs, self.nargs, **kwargs) if self.early_config_prune else self.configs

    def _launch(self, config, args, kwargs):
        if config.pre_hook:
            config.pre_hook(self.nargs)
        self.fn.run(*args, **kwargs, **config.all_kwargs())

    def _bench(self, *args, config, **kwargs):
        try:
            return self.do_bench(lambda: self._launch(config, args, kwargs), quantiles=())
        except OutOfResources:
            return [np.inf]
        finally:
            for name in self.zeroed:
                self.nargs[name].zero_()

    def check_disk_cache(self, key, configs, time_them):
        if key not in self.disk:
            time_them()
            self.disk[key] = self.cache[key]
        self.cache[key] = self.disk[key]

    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        key = tuple(self.nargs[name] for name in self.keys)

        def time_them():
            self.cache[key] = min(self.prune_configs(kwargs), key=lambda own: self._bench(*args, config=own, **kwargs))

        if len(self.configs) > 1 and key not in self.cache:
            self.check_disk_cache(key, self.configs, time_them) if self.cache_results else time_them()
        self.best_config = self.cache[key] if len(self.configs) > 1 else self.configs[0]
        self._launch(self.best_config, args, kwargs)


def install():
    """For a worker process."""
    sys.modules.setdefault(MODULE, sys.modules[__name__])


class Buffer(np.ndarray):
    def zero_(self):
        self[...] = 0


class Doubling:
    """Twice its argument, with 12 configurations. `spoil(y, block, warps)` plants a fault. The fastest is (16, 2)."""

    def __init__(self, spoil=None, name="double", prune=None, reset=None, hook=None, kind=None):
        module, self.spoil, self.launches, self.timed = sys.modules[MODULE], spoil, [], []

        def fn():
            pass

        fn.__name__, fn.__code__, self.fn = name, fn.__code__.replace(co_name=name), fn
        configs = [module.Config({"BLOCK": b}, num_warps=w, pre_hook=hook) for b in BLOCKS for w in WARPS]
        options = {"prune_configs_by": prune and {"early_config_prune": prune}, "do_bench": self._time}
        self.tuner = (kind or module.Autotuner)(self, ["x", "y", "width"], configs, ["width"], reset, None, **options)

    def _time(self, launch, quantiles):
        launch()
        self.timed.append(self.launches[-1][0])
        return [float(self.launches[-1][1:] != (16, 2))]

    def store(self, y, values):
        y[...] = values

    def run(self, x, y, width, *, BLOCK, num_warps, warmup=False, **others):
        if not warmup:
            self.launches.append((x.shape, BLOCK, num_warps))
            self.store(y, 2 * x)
            if self.spoil:
                self.spoil(y, BLOCK, num_warps)

    def __call__(self, x):
        y = np.zeros(x.shape, x.dtype).view(Buffer)
        self.tuner.run(x, y, x.shape[-1])
        return np.asarray(y)


def off_in(*configs, factor=1.5, when=lambda y: True):
    def spoil(y, *config):
        if config in configs and when(y):
            y *= factor

    return spoil
