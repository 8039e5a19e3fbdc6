"""Loading by hub name, through the real client, from a mirror on loopback that serves files and no listing."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants

from gpt1 import GPT, Config, Tokenizer

NAME = "owner/gpt"


class Mirror(BaseHTTPRequestHandler):
    """Answers /owner/gpt/resolve/REVISION/FILE from the server's folder, which has a subfolder for each revision."""

    def do_HEAD(self):
        server = self.server
        revision, _, name = self.path.removeprefix(f"/{NAME}/resolve/").partition("/")
        path = server.folder / revision / name
        found = self.path.startswith(f"/{NAME}/resolve/") and path.is_file()
        allowed = self.headers.get("Authorization") == server.authorization and name != server.forbidden
        content = path.read_bytes() if found and allowed else b""
        server.requests.append((self.command, name))
        self.send_response(403 if not allowed else 200 if found else 404)
        if allowed and not found and server.error_codes:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def publish(folder, size=150):
    tokenizer = Tokenizer.train(["the quick brown fox jumps over the lazy dog"], size)
    model = GPT(Config(vocab_size=len(tokenizer), n_positions=8, n_embd=8, n_layer=1, n_head=1))
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return model


def sizes(source=NAME, **options):
    return GPT.from_pretrained(source, **options).config.vocab_size, len(Tokenizer.from_pretrained(source, **options))


def downloads(hub):
    return sorted(name for command, name in hub.requests if command == "GET")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder, server.requests = tmp_path / "mirror", []
        server.authorization, server.forbidden, server.error_codes = None, None, True
        server.model = publish(server.folder / "main")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("error_codes", [True, False], ids=["the hub's 404", "a plain 404"])
@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_only_the_needed_files_are_fetched_and_only_once(hub, weights, error_codes):
    hub.error_codes, folder = error_codes, hub.folder / "main"
    torch.save(hub.model.state_dict(), folder / "pytorch_model.bin")
    if weights == "pytorch_model.bin":
        (folder / "model.safetensors").unlink()
    publish(folder / "runs")
    (folder / "results.json").write_text("{}")
    assert sizes() == sizes() == (150, 150)
    assert downloads(hub) == ["config.json", weights, "tokenizer.json", "tokenizer_config.json"]


def test_shards_are_fetched_by_the_names_in_their_index(hub):
    folder, state = hub.folder / "main", hub.model.state_dict()
    (folder / "model.safetensors").unlink()
    shards = {name: f"part{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(shards.values()):
        torch.save({name: state[name] for name in state if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    torch.testing.assert_close(GPT.from_pretrained(NAME).state_dict(), state)


def test_revision_and_subfolder(hub):
    publish(hub.folder / "v2", 145)
    publish(hub.folder / "v2/runs/best", 140)
    assert sizes(revision="v2") == (145, 145)
    assert sizes(revision="v2", subfolder="runs/best") == sizes("mirror/v2", subfolder="runs/best") == (140, 140)
    with pytest.raises(ValueError, match="only a hub model has revisions"):
        sizes("mirror/v2", revision="v2")


@pytest.mark.parametrize("load", [GPT.from_pretrained, Tokenizer.from_pretrained])
def test_token(hub, load):
    hub.authorization = "Bearer made-up"
    with pytest.raises(FileNotFoundError, match="owner/gpt is not a folder, and the hub did not supply it: 403"):
        load(NAME)
    assert load(NAME, token="made-up")


def test_cache_dir_and_local_files_only(hub, tmp_path, monkeypatch):
    assert sizes(cache_dir=tmp_path / "mine") == (150, 150)
    assert not (tmp_path / "cache").exists()
    hub.requests.clear()
    assert sizes(cache_dir="mine", local_files_only=True) == (150, 150)
    for load in GPT.from_pretrained, Tokenizer.from_pretrained:
        with pytest.raises(FileNotFoundError, match=r"did not supply it: .*local_files_only"):
            load(NAME, local_files_only=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sizes(cache_dir="mine") == (150, 150)
    assert not hub.requests


def test_another_architecture_is_refused_on_its_config(hub):
    (hub.folder / "main/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match=r"a 'gpt2' model.* gpt1\.fuse"):
        GPT.from_pretrained(NAME)
    assert downloads(hub) == ["config.json"]


def test_a_folder_named_like_the_owner_does_not_hide_the_hub(hub, tmp_path):
    (tmp_path / "owner").mkdir()
    assert sizes() == (150, 150)


def test_a_file_that_the_server_withholds_is_not_taken_for_absent(hub):
    """This one says which ids the tokenizer gives."""
    hub.forbidden = "tokenizer_config.json"
    with pytest.raises(FileNotFoundError, match="403"):
        Tokenizer.from_pretrained(NAME)
