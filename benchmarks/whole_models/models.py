"""The models, each with the keywords that a new user would call it with."""

import torch
import transformers

TEXTS = ["The quick brown fox jumps over the lazy dog near the river bank today.", "Hello world, this is short."]
PRETRAINED = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "t5-small": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "bert": ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
}
LENGTH = 2048
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pretrained(name):
    repository, loader = PRETRAINED[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, return_tensors="pt", padding=True)
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return getattr(transformers, loader).from_pretrained(repository), batch


def llama():
    """Of Llama 3.2 1B's shape: 1.24 billion random parameters in bfloat16, on the GPU."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        tokens = torch.randint(config.vocab_size, (1, LENGTH))
    return model, {"input_ids": tokens, "labels": tokens}
