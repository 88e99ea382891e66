"""Small Hugging Face models of four kinds, each run in two ways. All should differ by rounding only.

python -m benchmarks.whole_models.two_ways [llama window experts mamba] [decoding prefill padding ...] [bfloat16]
python -m benchmarks.whole_models.two_ways billion    # on a GPU: 64 decoded tokens of a Llama of Llama 3.2 1B's shape
"""

import sys
import time
from unittest import mock

import torch
import transformers

import checks
from benchmarks.whole_models.models import llama

transformers.logging.set_verbosity_error()
VOCABULARY, LENGTH, PROMPT, DECODED = 128, 24, 8, 64
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 3}
ATTENTION = SIZES | {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "llama": lambda: transformers.LlamaConfig(**ATTENTION),
    "window": lambda: transformers.MistralConfig(**ATTENTION, sliding_window=6),
    "experts": lambda: transformers.MixtralConfig(**ATTENTION, num_local_experts=4, num_experts_per_tok=2),
    "mamba": lambda: transformers.MambaConfig(**SIZES, state_size=8),
}


def model_of(kind, dtype, device="cpu"):
    torch.manual_seed(0)
    config = MODELS[kind]()
    config.initializer_range = 0.1  # with the usual 0.02, attention is almost uniform
    return transformers.AutoModelForCausalLM.from_config(config).to(device, getattr(torch, dtype)).eval()


def in_steps(model, ids, sizes):
    name = "cache_params" if model.config.model_type == "mamba" else "past_key_values"
    cache, logits = None, []
    for part in ids.split(sizes, 1):
        result = model(part, use_cache=True, **{name: cache})
        cache = result[name]
        logits.append(result.logits)
    return torch.cat(logits, 1)


def decoding(model, ids):
    return lambda ids: in_steps(model, ids, [PROMPT] + [1] * (ids.shape[1] - PROMPT)), lambda ids: model(ids).logits


def prefill(model, ids):
    return lambda ids: in_steps(model, ids, 7), lambda ids: model(ids).logits


def padding(model, ids):
    starts = [0, 5, 11, 2]
    mask = torch.arange(ids.shape[1], device=ids.device) >= torch.tensor(starts, device=ids.device)[:, None]

    def padded(ids):
        return model(ids * mask, attention_mask=mask.long()).logits[mask]

    def one_by_one(ids):
        return torch.cat([model(row[None, start:]).logits[0] for row, start in zip(ids, starts, strict=True)])

    return padded, one_by_one


def accumulation(model, ids):
    def step(ids, pieces):
        losses = []
        for part in ids.chunk(pieces):
            losses.append(model(part, labels=part).loss / pieces)
            losses[-1].backward()
        return sum(losses)

    return lambda ids: step(ids, 4), lambda ids: step(ids, 1)


WAYS = {way.__name__: way for way in (decoding, prefill, padding, accumulation)}


def timed(title, *args, **options):
    start = time.perf_counter()
    found = checks.compare(*args, **options)
    print(f"{title}{time.perf_counter() - start:6.1f} s  {found!r}", flush=True)
    if not found.ok:
        print(found.origin or found.notes[0])


def billion():
    """The first call is cold. "Plain" is a run of each side with its backward pass, without refops."""
    model, given = llama()
    ids = given["input_ids"][:, : PROMPT + DECODED]
    sides = decoding(model.eval(), ids)
    timed("with gradients     ", *sides, ids)
    timed("the same again     ", *sides, ids)
    timed("values             ", *sides, ids, order=0)
    update = transformers.DynamicCache.update

    def narrow(cache, keys, values, layer, *args, **kwargs):
        if layer == 9 and keys.shape[2] == 1:
            keys, values = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values))
        return update(cache, keys, values, layer, *args, **kwargs)

    with mock.patch.object(transformers.DynamicCache, "update", narrow):
        timed("float8 in layer 9  ", *sides, ids, order=0)
    start = time.perf_counter()
    for side in sides:
        side(ids).float().sum().backward()
    torch.cuda.synchronize()
    print(f"both sides, plain  {time.perf_counter() - start:6.1f} s", flush=True)
    print(f"peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


def main(words):
    def among(names):
        return [name for name in names if name in words] or list(names)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(1, VOCABULARY, (4, LENGTH), generator=torch.Generator().manual_seed(0)).to(device)
    for kind in among(MODELS):
        for dtype in among(["float32", "bfloat16"]):
            for way in among(WAYS):
                order = 0 if (kind, way) == ("mamba", "decoding") else 1  # its cache is overwritten at each step
                timed(f"{kind:8}{dtype:9}{way:13}", *WAYS[way](model_of(kind, dtype, device), ids), ids, order=order)


if __name__ == "__main__":
    billion() if "billion" in sys.argv else main(sys.argv[1:])
