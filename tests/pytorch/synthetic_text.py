"""A synthetic text, and tokenizers with which small models can read it."""

import numpy as np
import tokenizers
import transformers as hf

import nuqcodec as nq

WORDS = [f"w{token_id}" for token_id in np.random.default_rng(0).integers(3, 300, 3000)]
TEXT = "\n".join(" ".join(WORDS[start : start + 10]) for start in range(0, len(WORDS), 10))


def save_tokenizer(directory):
    vocabulary = {"<unk>": 0, "<s>": 1, "\n": 2} | {f"w{token_id}": token_id for token_id in range(3, 300)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\w+|[^ ]"), "removed", invert=True)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(directory)


def save_gguf(path, model):
    """Save a synthetic model with its tokenizer and its matrices scaled by 3, and return `path`."""
    tensors = {name: values * np.float32(3 if values.ndim > 1 else 1) for name, values in model.make_tensors().items()}
    nq.save(path, tensors, model.make_bpe_metadata())
    return path
