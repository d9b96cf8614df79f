"""A small language model made of the package's modules, and a way to compare two functions in both passes."""

import types
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from flash_attn.modules.block import Block
from flash_attn.modules.embedding import GPT2Embeddings
from flash_attn.modules.mha import MHA
from flash_attn.modules.mlp import GatedMlp
from flash_attn.utils.generation import GenerationMixin

VOCABULARY = 50


class LanguageModel(nn.Module, GenerationMixin):
    def __init__(self, layers=2, use_flash_attn=True, **attention):
        super().__init__()
        self.embeddings = GPT2Embeddings(128, VOCABULARY, 64)
        mixer = partial(MHA, num_heads=2, causal=True, use_flash_attn=use_flash_attn, **attention)
        mlp = partial(GatedMlp, hidden_features=64, multiple_of=8, activation=F.silu)
        self.layers = nn.ModuleList(Block(128, partial(mixer, layer_idx=index), mlp) for index in range(layers))
        self.head = nn.Linear(128, VOCABULARY)
        self.calls = 0

    def allocate_inference_cache(self, *arguments):
        caches = (layer.allocate_inference_cache(*arguments).fill_(torch.nan) for layer in self.layers)
        return dict(enumerate(caches))

    def forward(self, input_ids, position_ids=None, inference_params=None, num_last_tokens=0):
        self.calls += 1
        x, residual = self.embeddings(input_ids, position_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, mixer_kwargs={"inference_params": inference_params})
        return types.SimpleNamespace(logits=self.head(x + residual)[:, -num_last_tokens:])


def randomised(module):
    """Norms start as ones and zeros, which would hide a mix-up between two of them."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def both_passes(function, inputs, parameters=()):
    """The floating-point results, then the gradients of the inputs and the parameters under fixed cotangents."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(x.shape, generator=generator).to(x) for x in results]
    return [*results, *torch.autograd.grad(results, [*leaves, *parameters], cotangents)]


assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
