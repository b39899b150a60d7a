"""A pretrained GPT-2's files, from a folder or from Hugging Face."""

import dataclasses
import importlib.util
import json
import re
from typing import Any

import numpy as np
from etils import epath
from flax import traverse_util

from posjax.baselines.gpt2 import GPT2
from posjax.errors import InputError, describe, named
from posjax.types import Params

_CONFIG, _TOKENIZER, _WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
_LIBRARIES = ("huggingface_hub", "safetensors", "tokenizers")
# Settings of `transformers` that no published GPT-2 changes, and that ours does not have.
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "n_inner": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Pretrained:
    """Reads the small files at once, and the weights only when asked.

    Attributes:
        model: the network that the weights fit.
        tokenizer: a `tokenizers.Tokenizer`.
        end_token: the id that ends a text.
        files: the two small files, by name. A folder of them gives all but the weights.
    """

    def __init__(self, source: str) -> None:
        if not all(map(importlib.util.find_spec, _LIBRARIES)):
            raise InputError("GPT-2 needs the `gpt2` extra: pip install '.[gpt2]'")
        import tokenizers

        self._source = source
        self.files = {name: self._find(name).read_bytes() for name in (_CONFIG, _TOKENIZER)}
        try:
            config = json.loads(self.files[_CONFIG])
            for name, assumed in _ASSUMED.items():
                if config.get(name, assumed) != assumed:
                    raise ValueError(f"its {name} is {config[name]}, not {assumed}")
            sizes = {field.name for field in dataclasses.fields(GPT2)} - {"name", "parent"}
            self.model = GPT2(**{name: config[name] for name in sizes})
            self.end_token: int = config["eos_token_id"]
            self.tokenizer: Any = tokenizers.Tokenizer.from_str(self.files[_TOKENIZER].decode())
        except Exception as error:  # `tokenizers` raises a bare Exception.
            raise self._refusal(f"must be a GPT-2 ({describe(error)})") from error
        if hasattr(self.tokenizer, "compile"):  # From tokenizers 1.0 on.
            self.tokenizer = self.tokenizer.compile() or self.tokenizer

    def params(self, shapes: Params) -> Params:
        """The weights, as a tree like `shapes`."""
        import safetensors.numpy

        path = self._find(_WEIGHTS)
        try:
            stored = safetensors.numpy.load(path.read_bytes())
        except (safetensors.SafetensorError, KeyError) as error:
            raise self._refusal(f"its {_WEIGHTS} cannot be read ({error})") from error
        stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
        params = {}
        for path_in_tree, wanted in traverse_util.flatten_dict(shapes).items():
            *modules, leaf = path_in_tree
            module = re.sub(r"\b(h|attn|mlp)_", r"\1.", ".".join(modules))
            name = f"{module}.{'bias' if leaf == 'bias' else 'weight'}"
            if name not in stored or stored[name].shape != wanted.shape:
                raise self._refusal(f"its {_WEIGHTS} has no {name} of shape {wanted.shape}")
            params[path_in_tree] = stored[name].astype(np.float32, copy=False)
        return traverse_util.unflatten_dict(params)

    def _find(self, name: str) -> epath.Path:
        folder = epath.Path(self._source).expanduser()
        if folder.is_dir():
            if not (folder / name).exists():
                raise self._refusal(f"the folder has no {name}")
            return folder / name
        import huggingface_hub

        try:
            return epath.Path(huggingface_hub.hf_hub_download(self._source, name))
        except Exception as error:  # Its own kinds, and those of its HTTP client.
            raise self._refusal(
                f"is not a folder, and its {name} is neither cached nor could be fetched from "
                f"Hugging Face ({type(error).__name__}). Check the name and the network, or copy "
                f"{_CONFIG}, {_TOKENIZER} and {_WEIGHTS} into a folder and pass that"
            ) from error

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{named('pretrained', self._source)}: {reason}")
