"""A user's module under another version of JAX or Flax than the one that it was trained with."""

import tarfile

import flax.linen as nn
import jax
import numpy as np
import pytest

import posjax
from support import DATA, run_python

VALUES = np.float32([1, 2, 3])
OUTPUTS = [1.2531392574310303, 2.058474540710449, 1.6703102588653564]  # As computed by JAX 0.12.1.
REMEDY = r"Use the JAX that wrote it, or pass the module, a flax\.linen\.linear:Dense, to"

LINEN_WITHOUT_NNX = """
import sys

sys.modules["flax.nnx"] = None  # Importing it now raises ImportError.
import flax.linen as nn
import numpy as np
import posjax

folder, module = sys.argv[1], nn.Dense(3)
sizes = {"n": 3, "steps": 2, "train_samples": 128, "eval_samples": 4, "scales": (1,)}
trained = posjax.fit("cumsum", model=module, optimizer="sgd", progress=False, **sizes)
trained.save(folder)
for loaded in posjax.load(folder), posjax.load(folder, model=module):
    np.testing.assert_allclose(loaded([1, 2, 3]), trained([1, 2, 3]), atol=1e-5)
try:
    posjax.fit("cumsum", model=object())
except ValueError as error:
    assert "a Linen or NNX module's instance" in str(error)
else:
    raise AssertionError("an object was taken for a module")
"""


@pytest.fixture
def saved(tmp_path):
    """The folder of a predictor that JAX 0.12.1 saved."""
    with tarfile.open(DATA / "jax_0.12.1_module.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "saved"


@pytest.mark.slow
def test_a_linen_module_needs_no_nnx(tmp_path):
    run_python(LINEN_WITHOUT_NNX, tmp_path)


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="needs a JAX older than the file")
def test_a_copy_from_a_newer_jax_is_refused_when_it_is_loaded(saved, refusal):
    with pytest.raises(ValueError, match=rf"JAX {jax.__version__} cannot run .*{REMEDY}"):
        posjax.load(saved)
    assert "A newer JAX" in refusal("predict", f"--workdir={saved}", "--values=1,2,3")


def test_the_module_itself_opens_it_and_saves_a_copy_for_this_jax(saved, tmp_path):
    predictor = posjax.load(saved, model=nn.Dense(3))
    np.testing.assert_allclose(predictor(VALUES), OUTPUTS, rtol=1e-5)

    predictor.save(tmp_path / "again")
    again = posjax.load(tmp_path / "again")
    np.testing.assert_allclose(jax.jit(again)(VALUES), OUTPUTS, rtol=1e-5)
    slopes = predictor.variables["params"]["kernel"].sum(axis=1)
    np.testing.assert_allclose(jax.grad(lambda x: again(x).sum())(VALUES), slopes, rtol=1e-5)


def test_a_copy_with_a_custom_call_that_this_jax_lacks_is_refused(saved):
    """Such a program is valid StableHLO, and fails only when it is compiled."""
    target = "a_kernel_of_a_later_jaxlib"

    def apply(params, inputs, lengths):
        return jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(inputs.shape, inputs.dtype))(inputs)

    unchecked = [jax.export.DisabledSafetyCheck.custom_call(target)]
    export = jax.export.export(jax.jit(apply), disabled_checks=unchecked)
    program = export({"bias": VALUES, "kernel": np.eye(3, dtype="float32")}, VALUES[None], None)
    (saved / "module" / "exported.bin").write_bytes(program.serialize())
    with pytest.raises(ValueError, match=rf"(?s){target}.*{REMEDY}"):
        posjax.load(saved)


def test_a_gradient_that_this_jax_cannot_read_is_refused_under_grad(saved, tmp_path):
    posjax.load(saved, model=nn.Dense(3)).save(tmp_path / "again")
    file = tmp_path / "again" / "module" / "exported.bin"
    gradient = jax.export.deserialize(bytearray(file.read_bytes())).vjp().mlir_module_serialized
    file.write_bytes(file.read_bytes().replace(gradient, b"?" * len(gradient)))

    predictor = posjax.load(tmp_path / "again")
    np.testing.assert_allclose(predictor(VALUES), OUTPUTS, rtol=1e-5)
    with pytest.raises(ValueError, match=f"(?s)cannot run .*{REMEDY}"):
        jax.jit(jax.grad(lambda x: predictor(x).sum()))(VALUES)
