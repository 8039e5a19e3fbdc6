"""Every format gives back the weights that went in, and every kind of damage is named."""

import dataclasses
import json
import pickle
from fractions import Fraction

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import gpt1
from gpt1 import GPT
from tests.model.support import CLASSES, SIZES, tiny_gpt, tiny_stock, tokens

TABLE, BIAS = "transformer.tokens_embed.weight", "transformer.h.1.mlp.c_fc.bias"


@pytest.fixture
def model():
    return tiny_gpt()


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def assert_same_weights(found, expected):
    assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def as_bin(folder, state, **options):
    (folder / "model.safetensors").unlink()
    torch.save(state, folder / "pytorch_model.bin", **options)
    return folder / "pytorch_model.bin"


def as_release(model, folder):
    arrays = [model.transformer.positions_embed.weight, model.transformer.tokens_embed.weight]
    for block in model.transformer.h:
        for part in (block.attn.c_attn, block.attn.c_proj, block.ln_1, block.mlp.c_fc, block.mlp.c_proj, block.ln_2):
            arrays += [part.weight[None] if part.weight.ndim == 2 else part.weight, part.bias]
    (folder / "params_shapes.json").write_text(json.dumps([array.shape for array in arrays]))
    values = torch.cat([array.detach().flatten() for array in arrays]).numpy()
    for index, part in enumerate(np.array_split(values, 10)):
        np.save(folder / f"params_{index}.npy", part)
    return folder


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


# Writing


def test_round_trip(model, folder):
    random_state = torch.get_rng_state()
    loaded = GPT.from_pretrained(folder)
    assert_same_weights(loaded, model)
    assert loaded.config == model.config and loaded.fused and not loaded.training
    assert loaded.lm_head.weight is loaded.transformer.tokens_embed.weight
    assert torch.equal(torch.get_rng_state(), random_state)
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    changed = GPT.from_pretrained(str(folder), fused=False, attn_pdrop=0.3)
    assert not changed.fused and changed.transformer.h[0].attn.attn_dropout.p == 0.3


def test_saving_over_the_folder_it_came_from(model, folder):
    (folder / "notes.txt").write_text("kept")
    loaded = GPT.from_pretrained(folder)
    loaded.resize_token_embeddings(70)
    loaded.save_pretrained(folder)
    assert_same_weights(GPT.from_pretrained(folder), loaded)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors", "notes.txt"]


def test_half_precision_is_stored_as_it_is(model, tmp_path):
    model.bfloat16().save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors")[TABLE].dtype == torch.bfloat16
    assert_same_weights(GPT.from_pretrained(tmp_path), model.float())


@pytest.mark.parametrize("name", ["AutoModelForCausalLM", *CLASSES])
def test_transformers_loads_it(name, model, folder):
    stock = getattr(pytest.importorskip("transformers"), name).from_pretrained(folder)
    ids = tokens(2, 6)
    assert_same_weights(stock.base_model, model.transformer)
    if hasattr(stock, "lm_head"):
        assert_close(stock(ids).logits, model(ids).logits)


def test_exact_gelu_is_kept_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="no exact GELU") as caught:
        tiny_gpt(afn="gelu_exact").save_pretrained(tmp_path)
    assert caught[0].filename == __file__
    assert GPT.from_pretrained(tmp_path).config.afn == "gelu_exact"
    assert pytest.importorskip("transformers").AutoModel.from_pretrained(tmp_path).config.afn == "gelu"


def test_a_full_disk_leaves_the_last_checkpoint(model, folder, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    monkeypatch.setattr("gpt1.io.tensor_files.save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"cannot write the weights to .*No space"):
        tiny_gpt(n_layer=1).save_pretrained(folder)
    assert_same_weights(GPT.from_pretrained(folder), model)


def test_what_could_not_be_loaded_is_not_saved(model, folder):
    untied = tiny_gpt()
    untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight + 1)
    with pytest.raises(ValueError, match=r"lm_head\.weight differs"):
        untied.save_pretrained(folder)
    assert_same_weights(GPT.from_pretrained(folder), model)


def test_a_save_that_was_killed_after_its_commit_is_finished(folder):
    newer = tiny_gpt(n_layer=1)
    newer.save_pretrained(folder / ".committed")
    (folder / ".committed/config.json").replace(folder / "config.json")
    assert_same_weights(GPT.from_pretrained(folder), newer)


# Reading


def test_format_1(model, tmp_path):
    """Written out here, so that a change to the writer cannot hide that old folders no longer open."""
    (tmp_path / "config.json").write_text(
        """{"gpt1_format": 1, "model_type": "openai-gpt", "architectures": ["OpenAIGPTLMHeadModel"],
        "dtype": "float32", "vocab_size": 61, "n_positions": 24, "n_embd": 32, "n_layer": 2, "n_head": 2,
        "afn": "gelu", "resid_pdrop": 0.1, "embd_pdrop": 0.2, "attn_pdrop": 0.3, "layer_norm_epsilon": 1e-06,
        "initializer_range": 0.01, "gpt1_afn": "gelu_exact"}"""
    )
    save_file(dict(model.named_parameters()), tmp_path / "model.safetensors")
    loaded = GPT.from_pretrained(tmp_path)
    assert_same_weights(loaded, model)
    assert dataclasses.astuple(loaded.config)[:11] == (61, 24, 32, 2, 2, "gelu_exact", 0.1, 0.2, 0.3, 1e-6, 0.01)


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
@pytest.mark.parametrize("name", CLASSES)
def test_each_of_transformers_classes(name, shard_size, tmp_path):
    stock = tiny_stock(name)
    stock.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "40KB")
    assert_same_weights(GPT.from_pretrained(tmp_path).transformer, stock.base_model)


def first_spelling(name):
    name = name.removeprefix("transformer.").replace("lm_head", "lm_head.decoder")
    return name.replace(".bias", ".b").replace(".weight", ".g" if ".ln_" in name else ".w")


SPELLINGS = {
    "today's": lambda name: name,
    "no prefix": lambda name: name.removeprefix("transformer."),
    "w, g and b": first_spelling,
    "gamma and beta": lambda name: name.replace("ln_1.weight", "ln_1.gamma").replace("ln_1.bias", "ln_1.beta"),
    "through DDP and compile": lambda name: f"module._orig_mod.{name}",
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_pytorch_model_bin(spelling, zipped, model, folder):
    buffers = {"transformer.h.0.attn.bias": torch.ones(1, 1, 24, 24), "transformer.position_ids": torch.arange(24)}
    state = {SPELLINGS[spelling](name): tensor for name, tensor in (model.state_dict() | buffers).items()}
    as_bin(folder, state, _use_new_zipfile_serialization=zipped)
    try:
        torch.load(folder / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:  # the newest PyTorch has no safe reader for its oldest format
        assert not zipped
        with pytest.raises(ValueError, match=r"before PyTorch 1\.6"):
            GPT.from_pretrained(folder)
    else:
        assert_same_weights(GPT.from_pretrained(folder), model)


def test_sharded_bin(model, folder):
    (folder / "model.safetensors").unlink()
    state = model.state_dict()
    shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(shards.values()):
        torch.save({name: state[name] for name in state if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same_weights(GPT.from_pretrained(folder), model)
    (folder / "pytorch_model-1.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"pytorch_model-1\.bin"):
        GPT.from_pretrained(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_oldest_config_as_an_editor_saves_it(encoding, model, folder):
    old = SIZES | {"vocab_size": 58, "n_special": 3, "n_ctx": 24, "summary_type": "cls_index"}
    (folder / "config.json").write_text(json.dumps(old, indent=2), encoding, newline="\r\n")
    assert_same_weights(GPT.from_pretrained(folder), model)


def test_the_2018_release(model, tmp_path):
    as_release(model, tmp_path)
    assert_same_weights(GPT.from_pretrained(tmp_path, n_head=2), model)
    with pytest.raises(ValueError, match="the model's n_head="):
        GPT.from_pretrained(tmp_path)


def test_the_2018_release_at_its_own_width_needs_no_settings(tmp_path):
    model = GPT(gpt1.Config(vocab_size=9, n_layer=1))
    loaded = GPT.from_pretrained(as_release(model, tmp_path))
    assert loaded.config == model.config
    assert_same_weights(loaded, model)


@pytest.mark.parametrize("width", [32, 768])
def test_weights_without_a_config_are_never_given_guessed_settings(width, tmp_path):
    settings = {"n_head": 4, "afn": "relu", "layer_norm_epsilon": 1e-6}
    model = GPT(gpt1.Config(vocab_size=9, n_positions=8, n_layer=1, n_embd=width, **settings))
    save_file(dict(model.named_parameters()), tmp_path / "model.safetensors")
    (tmp_path / "training_args.bin").touch()
    for left_out in settings:
        with pytest.raises(ValueError, match=rf"no config\.json.* the model's {left_out}="):
            GPT.from_pretrained(tmp_path, **{name: settings[name] for name in settings if name != left_out})
    loaded = GPT.from_pretrained(tmp_path, **settings)
    assert loaded.config == model.config
    assert_same_weights(loaded, model)


@pytest.mark.exhaustive
def test_the_released_weights():
    name = "openai-community/openai-gpt"
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs the released weights: hf download {name} config.json model.safetensors")
    stock = pytest.importorskip("transformers").OpenAIGPTLMHeadModel.from_pretrained(name)
    model, ids = GPT.from_pretrained(name), tokens(1, 8)
    assert_same_weights(model, stock)
    assert torch.equal(model.generate(ids, max_new_tokens=8), stock.generate(ids, max_new_tokens=8, do_sample=False))


# Damage


BAD_TENSORS = {
    f"lacks {BIAS}$": lambda state: state.pop(BIAS),
    f"lacks {TABLE}$": lambda state: state.pop(TABLE),
    rf"{BIAS} has shape \[3\].* \[128\]": lambda state: state.update({BIAS: torch.zeros(3)}),
    f"{BIAS} has dtype torch.int8": lambda state: state.update({BIAS: state[BIAS].char()}),
    "holds transformer.ln_f.bias, which": lambda state: state.update({"transformer.ln_f.bias": torch.zeros(3)}),
    f"{BIAS} under two spellings": lambda state: state.update({"h.1.mlp.c_fc.b": state[BIAS] + 1}),
    "lm_head.weight differs": lambda state: state.update({"lm_head.weight": state[TABLE] + 1}),
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_a_bad_tensor_is_named(message, model, folder):
    state = dict(model.named_parameters())
    BAD_TENSORS[message](state)
    save_file(state, folder / "model.safetensors")
    with pytest.raises(ValueError, match=rf"model\.safetensors.* {message}"):
        GPT.from_pretrained(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_layer": 3}, "lacks transformer.h.2.attn.c_attn.weight.* and 9 more"),
        ({"n_layer": 1}, "holds transformer.h.1.* no place"),
        ({"vocab_size": 60}, rf"{TABLE} has shape \[61, 32\].* \[60, 32\]"),
        ({"model_type": "gpt2"}, "config.json describes a 'gpt2' model"),
        ({"gpt1_format": 2}, "config.json has format 2.* upgrade"),
        ({"gpt1_format": "1"}, "config.json: gpt1_format is '1'"),
        ({"attn_pdrop": "0.1"}, "config.json: attn_pdrop is '0.1'"),
    ],
)
def test_a_config_that_does_not_fit_is_named(fields, message, folder):
    edit_config(folder, **fields)
    with pytest.raises(ValueError, match=message):
        GPT.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "is not valid JSON"),
        ("config.json", "[]", "holds a list"),
        ("model.safetensors", "", "is damaged"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("pytorch_model.bin", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("pytorch_model.bin", "", "is damaged"),
        ("model.safetensors.index.json", "{}", "has no weight_map"),
    ],
)
def test_a_file_of_something_else_is_named(name, content, message, folder):
    if name != "config.json":
        (folder / "model.safetensors").unlink()
    (folder / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        GPT.from_pretrained(folder)


@pytest.mark.parametrize("keep", [-1, 100])
def test_cut_safetensors(keep, folder):
    cut(folder / "model.safetensors", keep)
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged or cut short"):
        GPT.from_pretrained(folder)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("keep", [10, 1000, -1000])
def test_cut_bin(keep, zipped, model, folder):
    cut(as_bin(folder, model.state_dict(), _use_new_zipfile_serialization=zipped), keep)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is damaged"):
        GPT.from_pretrained(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [({BIAS: Fraction(1, 2)}, "objects other than tensors"), ({"model": {}, "step": 3}, "not a state dict")],
)
def test_a_bin_may_hold_only_tensors(content, message, folder):
    as_bin(folder, content)
    with pytest.raises(ValueError, match=message):
        GPT.from_pretrained(folder)


BAD_RELEASES = {
    r"holds no params_4\.npy": lambda folder: (folder / "params_4.npy").unlink(),
    r"params_4\.npy is damaged": lambda folder: cut(folder / "params_4.npy", -8),
    r"params_5\.npy is damaged": lambda folder: np.save(folder / "params_5.npy", np.array([Fraction(1, 2)])),
    "cut short in transformer.h.1.mlp.c_proj.weight": lambda folder: np.save(folder / "params_9.npy", np.zeros(3)),
    "more values than": lambda folder: np.save(folder / "params_9.npy", np.zeros(9000)),
    "lists 3 arrays": lambda folder: (folder / "params_shapes.json").write_text("[[1], [1], [1]]"),
    "the shape 7": lambda folder: (folder / "params_shapes.json").write_text(str([7] * 14)),
}


@pytest.mark.parametrize("message", BAD_RELEASES)
def test_a_bad_release_is_named(message, model, tmp_path):
    BAD_RELEASES[message](as_release(model, tmp_path))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        GPT.from_pretrained(tmp_path, n_head=2)


def test_a_wrong_path_is_named(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for path in (folder / "typo", "./typo"):
        with pytest.raises(FileNotFoundError, match="typo: no such folder"):
            GPT.from_pretrained(path)
    with pytest.raises(NotADirectoryError, match="pass the folder"):
        GPT.from_pretrained(folder / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"holds no model\.safetensors or "):
        GPT.from_pretrained(folder.parent)
