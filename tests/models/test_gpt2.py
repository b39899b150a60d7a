import json
import re
import shutil

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import posjax
from posjax.baselines.gpt2 import greedy_decode
from posjax.baselines.gpt2_prompts import tokenize_examples
from posjax.baselines.pretrained import Pretrained
from posjax.cli.main import main
from posjax.tasks.tokens import mixed
from posjax.tasks.tokens.prompt_text import EXAMPLE, prompt_texts
from support import random_normal, results_of

WIDTH = 16
RUN = ["run", "--task=mixed_min", "--model=gpt2", "--train_samples=64", "--eval_samples=4"]


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A folder laid out like a published GPT-2, with random weights and one token per character."""
    folder = tmp_path_factory.mktemp("gpt2")
    characters = ["<end>", *map(chr, range(32, 127))]
    vocabulary = {character: index for index, character in enumerate(characters)}
    tokenizer = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "decoder": {"type": "Fuse"},
    }
    sizes = {"vocab_size": 96, "n_positions": 200, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
    config = sizes | {"layer_norm_epsilon": 1e-5, "eos_token_id": 0}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"wte": (96, WIDTH), "wpe": (200, WIDTH)}
    shapes |= dict.fromkeys(["ln_f", "h.0.ln_1", "h.0.ln_2"], (WIDTH,))
    shapes |= {"h.0.attn.c_attn": (WIDTH, 3 * WIDTH), "h.0.attn.c_proj": (WIDTH, WIDTH)}
    shapes |= {"h.0.mlp.c_fc": (WIDTH, 4 * WIDTH), "h.0.mlp.c_proj": (4 * WIDTH, WIDTH)}
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        weights[f"transformer.{name}.weight"] = random_normal(seed, *shape) / np.float32(2)
        weights[f"transformer.{name}.bias"] = random_normal(seed, shape[-1]) / np.float32(10)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def load(source):
    pretrained, one = Pretrained(str(source)), np.ones((1, 1), np.int32)
    shapes = jax.eval_shape(lambda: pretrained.model.init(jax.random.key(0), one, one > 0))
    return pretrained.model, {"params": pretrained.params(shapes["params"])}


def test_it_sees_neither_the_future_nor_the_padding(tiny_gpt2):
    model, variables = load(tiny_gpt2)
    tokens = np.int32([[5, 6, 7, 8, 9], [5, 6, 7, 50, 50], [70, 70, 5, 6, 7]])
    logits, _ = jax.jit(model.apply)(variables, tokens, tokens != 70)
    np.testing.assert_array_equal(logits[0, :3], logits[1, :3])
    np.testing.assert_allclose(logits[0, :3], logits[2, 2:], atol=1e-5)
    assert not np.allclose(logits[0, 3:], logits[1, 3:])


def test_decoding_from_the_cache_is_greedy(tiny_gpt2):
    model, variables = load(tiny_gpt2)
    prompts = np.int32([[5, 6, 7, 8], [-1, -1, 30, 31]])
    decoded = np.asarray(greedy_decode(model, variables, prompts.clip(0), prompts >= 0, 8))
    whole = np.hstack([prompts, decoded])
    logits, _ = jax.jit(model.apply)(variables, whole.clip(0), whole >= 0)
    np.testing.assert_array_equal(decoded, logits[:, 3:-1].argmax(axis=-1))
    assert len(np.unique(decoded)) > 3


def test_a_training_text_is_the_prompt_and_a_padded_answer(tiny_gpt2):
    pretrained = Pretrained(str(tiny_gpt2))
    examples = mixed.sample_examples(np.random.default_rng(0), 4, ["sum"], scale=4)
    texts = tokenize_examples(pretrained, examples)
    assert not texts.real.all()
    for tokens, real, in_answer, prompt, (target,) in zip(
        *texts, prompt_texts(examples.inputs), examples.targets, strict=True
    ):
        assert pretrained.tokenizer.decode(tokens[real & ~in_answer]) == prompt + ". Answer:"
        answer = re.fullmatch(
            r" (\d{3}\.\d\d)<end>", pretrained.tokenizer.decode(tokens[in_answer])
        )
        assert float(answer[1]) == pytest.approx(target, abs=0.0051)


@pytest.mark.slow
def test_trials_are_ranked_by_the_cross_entropy(tiny_gpt2, tmp_path, capsys):
    flags = ["--steps=20", "--trials=2", "--batch_size=4", "--scales=1"]
    assert main([*RUN, *flags, f"--pretrained={tiny_gpt2}", f"--workdir={tmp_path}"]) == 0
    assert "trial 2 scores" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fine_tuned_run_learns_the_format_and_needs_no_download(tiny_gpt2, tmp_path, capsys):
    source, workdir = shutil.copytree(tiny_gpt2, tmp_path / "source"), tmp_path / "run"
    recipe = ["--steps=150", "--learning_rate=0.02", "--batch_size=4", "--scales=1"]
    flags = [*recipe, f"--pretrained={source}", f"--workdir={workdir}"]
    assert main([*RUN, *flags]) == 0
    assert "share unparsed" in capsys.readouterr().out
    scores = results_of(workdir)["metrics"]["scale"]["1"]
    assert (scores["unparsed"], scores["mse"] < 25) == (0, True)
    shutil.rmtree(source)
    assert 0 <= posjax.load(workdir)(EXAMPLE) < 10


def test_a_model_that_cannot_be_fetched_says_what_to_do(monkeypatch, refusal, tmp_path):
    def offline(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    line = refusal(*RUN, f"--workdir={tmp_path}")
    assert "--pretrained=distilbert/distilgpt2" in line
    assert "into a folder and pass that" in line
    assert not list(tmp_path.iterdir())


def sharded_in_bfloat16(source, folder):
    shutil.copytree(source, folder)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        part = {k: v.astype(jnp.bfloat16) for k, v in weights.items() if shards[k] == shard}
        safetensors.numpy.save_file(part, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_weights_may_be_sharded_and_in_bfloat16(on_the_hub, tiny_gpt2, tmp_path, monkeypatch):
    folder = sharded_in_bfloat16(tiny_gpt2, tmp_path / "source")

    def download(_, name):
        if not (folder / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    source = "someone/gpt2" if on_the_hub else folder
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype("f4"), load(tiny_gpt2)[1])
    jax.tree.map(
        lambda *pair: np.testing.assert_array_equal(*pair, strict=True), load(source)[1], rounded
    )
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has no part-1\.safetensors$"):
        load(source)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match=r"has no model\.safetensors or model\.safetensors\.index"):
        load(source)


def test_a_bucket_is_read_as_a_folder_and_its_errors_are_its_own(tiny_gpt2, bucket, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("the Hub"))
    url = "gs://bucket/gpt2"
    with pytest.raises(ValueError, match=r"the folder has no config\.json"):
        load(url)
    bucket.objects |= {f"gpt2/{path.name}": path.read_bytes() for path in tiny_gpt2.iterdir()}
    jax.tree.map(np.testing.assert_array_equal, load(url)[1], load(tiny_gpt2)[1])
    bucket.fails = lambda verb, name: name.endswith("safetensors")
    with pytest.raises(RuntimeError, match=f"503: could not read {url}/model.safetensors"):
        load(url)
    bucket.permissions = set()
    with pytest.raises(RuntimeError, match=r"does not have storage\.objects\..* could not read"):
        load(url)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"model_type": "bert"}', "its model_type is bert"),
        ("tokenizer.json", b"{", "must be a GPT-2"),
        ("model.safetensors", b"torn", "model.safetensors cannot be read"),
        ("model.safetensors", safetensors.numpy.save({}), "has no h.0.attn.c_attn.bias"),
    ],
)
def test_a_damaged_folder_is_named(name, content, message, tiny_gpt2, tmp_path):
    source = shutil.copytree(tiny_gpt2, tmp_path / "source")
    (source / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load(source)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
@pytest.mark.exhaustive
def test_logits_match_transformers_on_the_real_weights(name):
    """Downloads the model."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model, variables = load(name)
    tokens = np.int32([Pretrained(name).tokenizer.encode(EXAMPLE).ids])
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(EXAMPLE).input_ids
    ours, _ = jax.jit(model.apply)(variables, tokens, tokens >= 0)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(name)
    with torch.no_grad():
        single = theirs(torch.tensor(tokens)).logits.numpy()
        double = theirs.double()(torch.tensor(tokens)).logits.numpy()
    pairs = {"ours to float32": (ours, single), "their float32 to float64": (single, double)}
    for label, (first, second) in {"ours to float64": (ours, double), **pairs}.items():
        print(f"{name}, {label}: {np.abs(np.asarray(first) - second).max():.1e}")
    # The float32 logits of `transformers` for gpt2 are themselves over 1e-3 from its float64 ones.
    np.testing.assert_allclose(ours, double, rtol=0, atol=1e-3)
