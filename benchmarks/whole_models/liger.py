"""The billion-parameter model against its Liger-patched copy: as it is, and with a fault in one of Liger's kernels.

Each fault is an edit of the installed kernel's source, and is used in one layer.

python -m benchmarks.whole_models.liger
"""

import importlib.util
import inspect
import pathlib
import tempfile
import time

from liger_kernel.ops import rms_norm, swiglu

import checks
from benchmarks.whole_models.cost import with_liger
from benchmarks.whole_models.models import llama


def edited(module, old, new, folder):
    source = inspect.getsource(module)
    assert old in source, f"{module.__name__} has changed"
    path = pathlib.Path(folder, f"edited_{module.__name__.rpartition('.')[2]}.py")
    path.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    other = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(other)
    return other


def in_the_gradient_of_swiglu(model, folder):
    function = edited(
        swiglu, "db_row = dc_row * silu_a", "db_row = dc_row * silu_a * 1.02", folder
    ).LigerSiLUMulFunction
    mlp = model.model.layers[11].mlp
    mlp.forward = lambda x: mlp.down_proj(function.apply(mlp.gate_proj(x), mlp.up_proj(x)))


def in_the_value_of_rms_norm(model, folder):
    function = edited(rms_norm, "mean_square + eps", "mean_square * 1.04 + eps", folder).LigerRMSNormFunction
    norm = model.model.layers[5].post_attention_layernorm
    norm.forward = lambda x: function.apply(x, norm.weight, norm.variance_epsilon)


def timed(label, call, *args, **options):
    start = time.perf_counter()
    found = call(*args, **options)
    print(f"{label}: {time.perf_counter() - start:.1f} s\n{found}\n", flush=True)


def main():
    model, batch = llama()
    timed("sound", checks.compare, with_liger(model), model, kwargs=batch)
    for plant in (in_the_gradient_of_swiglu, in_the_value_of_rms_norm):
        with tempfile.TemporaryDirectory() as folder:
            plant(faulty := with_liger(model), folder)
            timed(plant.__name__, checks.compare, faulty, model, kwargs=batch)
            if plant is in_the_gradient_of_swiglu:
                timed(f"audit, with a fault {plant.__name__}", checks.audit, faulty, kwargs=batch)


if __name__ == "__main__":
    main()
