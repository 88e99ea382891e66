"""`assert_gradients` on a pretrained model of Hugging Face, beside a plain forward and backward pass.

python benchmarks/model_gradients.py distilgpt2 --dtype bfloat16 --fault
"""

import argparse
import resource
import time

import torch
import transformers

import checks

# Each with the module behind which a fault is planted.
MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, "transformer.h.3.mlp.act"),
    "bert": ("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM, "bert.encoder.layer.7.intermediate"),
    "t5": ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, "encoder.block.2.layer.1.DenseReluDense.act"),
}
TEXTS = ["The quick brown fox jumps over the lazy dog.", "Gradients are hard."]


class TwoPercentOff(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, g):
        return 1.02 * g


def since(start):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{time.perf_counter() - start:.1f} s, peak of the process {peak:.1f} GiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--fault", action="store_true", help="make one backward pass 2%% wrong")
    options = parser.parse_args()
    name, kind, guilty = MODELS[options.model]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = kind.from_pretrained(name, dtype=getattr(torch, options.dtype))
    if options.fault:
        model.get_submodule(guilty).register_forward_hook(lambda module, args, y: TwoPercentOff.apply(y))
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    for _ in range(2):  # the first pass reads the weights from the disk
        start = time.perf_counter()
        model(**batch).loss.backward()
        model.zero_grad()
    print(f"Plain pass: {since(start)}")
    start = time.perf_counter()
    try:
        print(checks.assert_gradients(model, kwargs=batch))
    except AssertionError as error:
        print(error)
    print(f"assert_gradients: {since(start)}")


if __name__ == "__main__":
    main()
