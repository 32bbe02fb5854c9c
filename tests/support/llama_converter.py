"""Runs llama.cpp's convert_hf_to_gguf.py, from the source tree in LLAMA_CPP_DIR.

The converter brings its own version of the `gguf` package, so it runs in a child process: one for all models, since
its imports take longer than a small model's conversion.
"""

import json
import os
import sys
from unittest import mock

from processes import run_command


def convert_checkpoints(jobs):
    """Run the converter for each pair of its command-line arguments and a pre-tokenizer's name.

    The converter identifies a pre-tokenizer by a hash of token IDs, which no synthetic vocabulary matches. If the name
    is not None, the converter writes that instead.
    """
    run_command([sys.executable, __file__, json.dumps(jobs, default=str)], timeout=900)


def _run_converter(jobs):
    sys.path.insert(0, os.environ["LLAMA_CPP_DIR"])
    import convert_hf_to_gguf
    from conversion.base import ModelBase, TextModel
    from conversion.gpt2 import GPT2Model

    # The converter fails on the causal masks in GPT-2's checkpoint, which its comments say that it skips.
    GPT2Model.filter_tensors = staticmethod(lambda item: None if item[0].endswith(".attn.bias") else item)
    identify_pre_tokenizer = TextModel.get_vocab_base_pre
    for arguments, pre_tokenizer in jobs:
        sys.argv[1:] = arguments
        TextModel.get_vocab_base_pre = (
            mock.Mock(return_value=pre_tokenizer) if pre_tokenizer else identify_pre_tokenizer
        )
        convert_hf_to_gguf.main()
        for model_class in ModelBase._model_classes[convert_hf_to_gguf.ModelType.TEXT].values():
            model_class.no_mtp = False  # main() stores this option in the class


if __name__ == "__main__":
    _run_converter(json.loads(sys.argv[1]))
