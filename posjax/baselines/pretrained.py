"""Loads a pretrained GPT-2 from a folder, local or `gs://`, or from the Hugging Face Hub."""

import dataclasses
import importlib.util
import json
import os
import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from posjax.baselines.gpt2 import GPT2
from posjax.errors import InputError, describe, named
from posjax.paths import Path, as_path, reading
from posjax.types import Params

_CONFIG, _TOKENIZER, _WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
_SHARD_INDEX = f"{_WEIGHTS}.index.json"
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_LIBRARIES = ("huggingface_hub", "safetensors", "tokenizers")
# Our GPT-2 supports only these values of the `transformers` settings. Every published GPT-2 has
# them.
_SUPPORTED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "n_inner": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Pretrained:
    """A pretrained GPT-2.

    The constructor reads the config and the tokenizer. The weights are read only when `params` is
    called.

    Attributes:
        model: the Flax module, with this model's sizes.
        tokenizer: a `tokenizers.Tokenizer`.
        end_token: the id of the end-of-text token.
        files: the contents of the config and the tokenizer, by file name. A run stores these files,
            so that the run can be loaded without access to the original model.
    """

    def __init__(self, source: str) -> None:
        if not all(map(importlib.util.find_spec, _LIBRARIES)):
            raise InputError("GPT-2 needs the `gpt2` extra: pip install '.[gpt2]'")
        import tokenizers

        self._source = source
        self.files = {name: _read(self._find(name)) for name in (_CONFIG, _TOKENIZER)}
        try:
            config = json.loads(self.files[_CONFIG])
            for name, assumed in _SUPPORTED_SETTINGS.items():
                if config.get(name, assumed) != assumed:
                    raise ValueError(f"its {name} is {config[name]}, not {assumed}")
            sizes = {field.name for field in dataclasses.fields(GPT2)} - {"name", "parent"}
            self.model = GPT2(**{name: config[name] for name in sizes})
            self.end_token: int = config["eos_token_id"]
            self.tokenizer: Any = tokenizers.Tokenizer.from_str(self.files[_TOKENIZER].decode())
        except Exception as error:  # `tokenizers` raises a bare Exception.
            raise self._refusal(f"must be a GPT-2 ({describe(error)})") from error
        if hasattr(self.tokenizer, "compile"):  # From version 1.0, a tokenizer must be compiled.
            self.tokenizer = self.tokenizer.compile() or self.tokenizer

    def params(self, shapes: Params) -> Params:
        """Reads the weights, and returns them in a tree with the same structure as `shapes`."""
        stored = {
            name.removeprefix("transformer."): array
            for path in self._weight_files()
            for name, array in self._read_weights(path).items()
        }
        params = {}
        for path_in_tree, wanted in traverse_util.flatten_dict(shapes).items():
            *modules, leaf = path_in_tree
            module = re.sub(r"\b(h|attn|mlp)_", r"\1.", ".".join(modules))
            name = f"{module}.{'bias' if leaf == 'bias' else 'weight'}"
            if name not in stored or stored[name].shape != wanted.shape:
                raise self._refusal(f"it has no {name} of shape {wanted.shape} in floats")
            params[path_in_tree] = stored[name].astype(np.float32, copy=False)
        return traverse_util.unflatten_dict(params)

    def _weight_files(self) -> list[Path]:
        path = self._find(_WEIGHTS, _SHARD_INDEX)
        if path.name == _WEIGHTS:
            return [path]
        try:
            shards = sorted(set(json.loads(_read(path))["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._refusal(f"its {_SHARD_INDEX} cannot be read ({describe(error)})") from error
        return list(map(self._find, shards))

    def _read_weights(self, path: Path) -> dict[str, np.ndarray]:
        """Reads a file's float tensors.

        The loader in `safetensors.numpy` is not used, because it does not support bfloat16.
        """
        import safetensors

        try:
            tensors = safetensors.deserialize(_read(path))
        except safetensors.SafetensorError as error:
            raise self._refusal(f"its {path.name} cannot be read ({error})") from error
        return {
            name: np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in tensors
            if tensor["dtype"] in _FLOATS
        }

    def _find(self, *names: str) -> Path:
        """Returns the path of the first of `names` that the model's folder or repository has."""
        folder, wanted = as_path(self._source), " or ".join(names)
        if not folder.is_local or os.path.isdir(folder):
            for name in names:
                with reading(folder / name):
                    if (folder / name).exists():
                        return folder / name
            raise self._refusal(f"the folder has no {wanted}")
        from huggingface_hub import errors, hf_hub_download

        failures = []
        for name in names:
            try:
                return as_path(hf_hub_download(self._source, name))
            except Exception as error:  # The Hub and its HTTP client raise many kinds of error.
                absent = isinstance(error, errors.EntryNotFoundError)
                if not absent or isinstance(error, errors.LocalEntryNotFoundError):
                    failures.append(error)
        if not failures:
            raise self._refusal(f"this model on Hugging Face has no {wanted}")
        raise self._refusal(
            f"is not a folder, and its {names[0]} is neither cached nor could be fetched from "
            f"Hugging Face ({type(failures[0]).__name__}). Check the name and the network, or copy "
            f"{_CONFIG}, {_TOKENIZER} and {_WEIGHTS} into a folder and pass that"
        ) from failures[0]

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{named('pretrained', self._source)}: {reason}")


def _read(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()
