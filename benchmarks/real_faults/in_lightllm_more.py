"""Another fault that LightLLM's history has mended, with the call that a user would have typed."""

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, WIDTH, randn
from benchmarks.real_faults.in_lightllm import fixed


@fixed(
    "66a5e8af9fdf23ce54f2821905d61b8b45fdcc2c",
    "Hidden states with an axis for the batch were refused.",
    parts=("models/vit/triton_kernel/rms_norm_vit.py",),
    stand_ins={"common/basemodel/layer_infer/cache_tensor_manager.py": "g_cache_manager = None"},
)
def lightllm_vision_rms_norm(verify):
    from lightllm.models.vit.triton_kernel.rms_norm_vit import rms_norm

    def kernel(x, weight, eps):
        return rms_norm(x, weight, eps)

    return verify(kernel, references.rms_norm, randn(*HIDDEN, grad=False), randn(WIDTH, grad=False), 1e-5)
