"""Calibration: runs a causal language model on a text, to get the statistics for GPTQ, bit allocation and an imatrix.

Notation: a weight matrix W has shape (N, K), its inputs X have shape (tokens, K), and its outputs are X @ W.T.

What is computed
----------------
GPTQ rounds the columns of W one at a time, and updates the remaining columns to compensate for each rounding error,
using the Hessian H = X.T @ X. This package supplies H and the weights to round. The Cholesky factorization and the
column order (by descending diagonal of H, in blocks of 256 columns) are in `nuqcodec.Hessian`, and the rounding loop is
in the backends' encoders. The statistics differ from the GPTQ paper's in three ways:

- Matrices are quantized in execution order within a layer too, so the inputs X_q of each come from a model in which
  every earlier matrix except embeddings is already quantized. H is X_q.T @ X_q, or X.T @ X for an expert.
- The objective is the original model's output: minimize |X_q @ W_q.T - X @ W.T|^2, where X comes from the original
  model. GPTQ therefore starts from target weights, W plus a least-squares correction for the error X - X_q (`gptq`).
- H is regularized far more strongly, since a calibration text is short: its diagonal is damped (`hessian_accumulator`),
  and its off-diagonal entries are shrunk according to the token count (`nuqcodec.Hessian`).

How it runs
-----------
1. `datasets` tokenizes the text into chunks of 512 tokens. By default, `session` selects 32 evenly spaced ones.
2. `language_model` opens a GGUF file or a model directory as a transformers model on the meta device, and
   `layerwise_model` loads each layer's weights on its first call and frees them after its last.
3. `tracing` runs a few tokens to find the execution order of the matrices, and the groups of matrices that share an
   input and hence a Hessian, such as the Q, K and V projections. So no architecture needs code of its own.
4. `forward_pass` runs each chunk through the model's own `forward` as a coroutine that pauses before each group.
5. `gptq` runs two such passes for each chunk, one on the original weights and one on the quantized weights. At each
   group it accumulates H over all chunks, and yields one task for each matrix. The caller, `nuqcodec.models.quantize`,
   encodes the matrix and returns the dequantized weights, which overwrite those in the model before the quantized
   passes resume.

Memory holds at most two layers' weights, one Hessian (plus one for each expert of a layer), and the activations of all
chunks at one point in the model.

`session` runs these steps in order. Two more measurements use the same model: `sensitivity` estimates how much an error
in each tensor increases the KL divergence, which guides bit allocation for a target size, and `imatrix` writes the
diagonal of each H, divided by the token count, in llama.cpp's format.
"""

from nuqcodec.torch.calibration.session import Calibration

__all__ = ["Calibration"]
