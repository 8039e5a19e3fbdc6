import json
import pickle
import re
import string

import pytest
import tokenizers
import torch

from gpt1 import GPT, Config, Tokenizer
from gpt1.tokenizer import train

SAMPLE = "“Don’t,” said Mr. Grey—it's a café.\nThe <unk> object's</w> value"


@pytest.fixture
def pair(tokenizer, tmp_path):
    """The vocabulary alone, in transformers' two files."""
    tokenizer.save_pretrained(tmp_path / "whole")
    folder = tmp_path / "pair"
    folder.mkdir()
    tokenizers.Tokenizer.from_file(str(tmp_path / "whole/tokenizer.json")).model.save(str(folder))
    return folder


def transformers_tokenizer(folder):
    return pytest.importorskip("transformers").OpenAIGPTTokenizer.from_pretrained(folder)


def test_the_released_vocabulary_gives_the_recorded_ids(data):
    cases = [json.loads(line) for line in (data / "vocab/tokenizer_cases.jsonl").read_text("utf-8").splitlines()]
    for transformers_ids, key in [(None, "original_ids"), (True, "transformers_ids")]:
        released = Tokenizer.from_pretrained(data / "vocab", transformers_ids=transformers_ids)
        assert len(released) == 40_478
        assert released.encode_batch(case["text"] for case in cases) == [case[key] for case in cases]


def test_every_kind_of_folder_gives_the_same_ids(tokenizer, pair, tmp_path):
    transformers_tokenizer(pair).save_pretrained(tmp_path / "transformers")
    release = tmp_path / "release"
    release.mkdir()
    for name, release_name in [("vocab.json", "encoder_bpe_40000.json"), ("merges.txt", "vocab_40000.bpe")]:
        (release / release_name).write_text((pair / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    (tmp_path / "whole/tokenizer_config.json").unlink()
    for name in ["whole", "pair", "release", "transformers"]:
        loaded = Tokenizer.from_pretrained(tmp_path / name)
        assert (loaded.encode(SAMPLE), len(loaded)) == (tokenizer.encode(SAMPLE), len(tokenizer)), name


def test_transformers_ids_are_exact_and_remembered(tokenizer, pair, prose, tmp_path):
    texts = [SAMPLE, prose, "", "ÀÉ 中文 cafÃ© &amp; \x00"]
    expected = transformers_tokenizer(pair)(texts)["input_ids"]
    chosen = Tokenizer.from_pretrained(pair, transformers_ids=True)
    chosen.save_pretrained(tmp_path / "saved")
    loaded = Tokenizer.from_pretrained(tmp_path / "saved")
    assert chosen.encode_batch(texts) == loaded.encode_batch(texts) == expected
    assert loaded.fingerprint == chosen.fingerprint != tokenizer.fingerprint
    original = Tokenizer.from_pretrained(tmp_path / "saved", transformers_ids=False)
    assert original.encode(SAMPLE) == tokenizer.encode(SAMPLE) != expected[0]


@pytest.mark.parametrize("transformers_ids", [False, True])
def test_auto_tokenizer_loads_a_saved_one_beside_its_model(pair, prose, tmp_path, transformers_ids):
    transformers = pytest.importorskip("transformers")
    ours = Tokenizer.from_pretrained(pair, transformers_ids=transformers_ids)
    GPT(Config(vocab_size=len(ours), n_layer=1, n_embd=16, n_head=1), fused=False).save_pretrained(tmp_path / "run")
    ours.save_pretrained(tmp_path / "run")
    auto = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    texts = [SAMPLE.replace("<unk>", "<b>"), prose]
    encoded = auto(texts)
    assert encoded["input_ids"] == ours.encode_batch(texts)
    assert "token_type_ids" not in encoded
    assert len(auto) == len(ours)
    assert auto.decode(ours.encode("the value")) == "the value"
    auto.save_pretrained(tmp_path / "again")
    assert Tokenizer.from_pretrained(tmp_path / "again").encode(SAMPLE) == ours.encode(SAMPLE)


def test_an_added_end_token_is_a_token_in_transformers_and_text_here(tokenizer, tmp_path, caplog):
    tokenizer.save_pretrained(tmp_path)
    auto = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    auto.add_special_tokens({"eos_token": "<|end|>"})
    assert auto("the value<|end|>")["input_ids"] == [*tokenizer.encode("the value"), len(tokenizer)]
    auto.save_pretrained(tmp_path)
    assert Tokenizer.from_pretrained(tmp_path).encode("the value<|end|>") == tokenizer.encode("the value<|end|>")
    assert not caplog.records


def test_a_tokenizer_that_transformers_saved_gets_a_notice_until_a_choice_is_made(pair, tmp_path, caplog):
    transformers_tokenizer(pair).save_pretrained(folder := tmp_path / "tuned")
    Tokenizer.from_pretrained(folder)
    assert len(caplog.records) == 1 and "transformers_ids=True" in caplog.text
    Tokenizer.from_pretrained(pair)
    Tokenizer.from_pretrained(folder, transformers_ids=False)
    Tokenizer.from_pretrained(folder, transformers_ids=True).save_pretrained(folder)
    assert Tokenizer.from_pretrained(folder).transformers_ids and len(caplog.records) == 1


def test_decoding_a_batch(tokenizer):
    ids = torch.tensor([tokenizer.encode("the value")] * 2)
    assert tokenizer.decode(ids[:1]) == "the value" and tokenizer.decode_batch(ids) == ["the value"] * 2
    with pytest.raises(ValueError, match="decode_batch takes several"):
        tokenizer.decode(ids)


@pytest.mark.parametrize("files", ["tokenizer.json", "added_tokens.json"])
def test_the_spelling_of_a_special_token_stays_text(tokenizer, pair, files):
    if files == "tokenizer.json":
        theirs = transformers_tokenizer(pair)
        theirs.add_special_tokens({"cls_token": "[CLS]"})
        theirs.save_pretrained(pair)
    else:
        (pair / files).write_text(json.dumps({"[CLS]": len(tokenizer)}))
    loaded = Tokenizer.from_pretrained(pair)
    for copy in [loaded, pickle.loads(pickle.dumps(loaded))]:
        assert copy.encode("<unk> [CLS]") == tokenizer.encode("< unk > [ cls ]")
    assert len(loaded) == len(tokenizer) + 1
    assert loaded.decode([len(tokenizer), *loaded.encode("it")]) == "[CLS] it"
    assert Tokenizer.from_pretrained(pair, transformers_ids=True).encode("<unk> [CLS]") == [0, len(tokenizer)]


def test_saved_rules_outlive_the_built_in_ones(tokenizer, tmp_path, monkeypatch):
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr("gpt1.tokenizer.words._CUTS", [])
    loaded = Tokenizer.from_pretrained(tmp_path)
    assert (loaded.encode(SAMPLE), loaded.fingerprint) == (tokenizer.encode(SAMPLE), tokenizer.fingerprint)


def test_another_kind_of_tokenizer_is_used_as_it_stands(prose, tmp_path):
    other = tokenizers.ByteLevelBPETokenizer()
    other.train_from_iterator([prose], vocab_size=300, special_tokens=["<|end|>"], show_progress=False)
    other.enable_truncation(4)
    other.save(str(tmp_path / "tokenizer.json"))
    loaded = Tokenizer.from_pretrained(tmp_path)
    ids = loaded.encode(SAMPLE + "<|end|>")
    assert loaded.decode(ids) == SAMPLE + "<|end|>"
    assert other.token_to_id("<|end|>") not in ids


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.json", None, "holds no tokenizer.json or vocab.json"),
        ("merges.txt", None, "merges.txt"),
        ("vocab.json", '{"a": 1', "vocab.json is not valid JSON"),
        ("vocab.json", '{"Ġthe": 1}', "vocab.json is not a GPT-1 vocabulary"),
        ("vocab.json", '{"<unk>": 0, "a</w>": "1"}', "vocab.json: 'a</w>' has '1' in place of an id"),
        ("merges.txt", "q zz\n", "merges.txt: 'q zz' is not a merge"),
        ("tokenizer.json", '{"version": "1.0"', "tokenizer.json does not hold a usable tokenizer"),
        ("tokenizer_config.json", '{"gpt1_format": 2}', "format 2; upgrade"),
    ],
)
def test_a_missing_or_damaged_file_is_named(pair, name, content, message):
    if content is None:
        (pair / name).unlink()
    else:
        (pair / name).write_text(content, "utf-8")
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(message)):
        Tokenizer.from_pretrained(pair)


def test_lost_merges_are_reported(pair, caplog):
    Tokenizer.from_pretrained(pair)
    assert not caplog.messages
    (pair / "merges.txt").write_text("#version: 0.2\n")
    Tokenizer.from_pretrained(pair)
    assert "merges.txt may be cut short" in caplog.text


def test_odd_input(tokenizer, pair):
    assert tokenizer.encode_batch(["", " \n "]) == [[], []]
    assert tokenizer.encode("it \ud83d") == [*tokenizer.encode("it"), 0]
    assert Tokenizer.from_pretrained(pair, transformers_ids=True).encode("it \ud83d") == tokenizer.encode("it")
    with pytest.raises(TypeError, match="not bytes"):
        tokenizer.encode(b"it")
    with pytest.raises(TypeError, match="several texts"):
        tokenizer.encode_batch("it")


@pytest.mark.parametrize("transformers_ids", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        '"i can\'t," she said. "it\'s mr. grey\'s (well-known) fault!"',
        "he said, 'the end.' the boys' hats cost $1,000, or 50% more; we cannot pay.",
        "'it's _very_ odd,' and/or so: why?",
    ],
)
def test_decoding_restores_the_spacing(pair, text, transformers_ids):
    loaded = Tokenizer.from_pretrained(pair, transformers_ids=transformers_ids)
    assert loaded.decode(torch.tensor(loaded.encode(text))) == text


def test_each_paragraph_of_a_speech_opens_its_quotes(tokenizer):
    assert tokenizer.decode(tokenizer.encode("“One.\n\n“Two,” he said.")) == '"one.\n"two," he said.'


def test_an_id_with_no_token_decodes_as_unknown(tokenizer):
    assert tokenizer.decode([0, len(tokenizer), *tokenizer.encode("it")]) == "<unk> <unk> it"


def test_a_stream_gives_each_word_before_it_takes_the_next_id(tokenizer):
    ids = iter(tokenizer.encode("Zebras don't run."))
    stream = tokenizer.stream(ids)
    assert [next(stream) for _ in range(3)] == ["zebras", " do", "n't"]
    assert list(ids) == tokenizer.encode("run.")


def test_training_merges_the_commonest_pairs_first():
    trained = Tokenizer.train(["Cat cat, cat. dog dog bird"], train.MIN_VOCAB_SIZE + 4)
    assert [len(trained.encode(word)) for word in ["cat", "dog", "bird"]] == [1, 1, 4]


def test_training_is_repeatable_however_the_text_is_divided(tokenizer, prose):
    assert len(tokenizer) == 600
    for texts in [prose, prose.splitlines(), iter(prose.split())]:
        assert Tokenizer.train(texts, 600).fingerprint == tokenizer.fingerprint


def test_a_trained_vocabulary_knows_ascii_and_its_own_characters():
    trained = Tokenizer.train(["été"], 1000)
    assert len(trained) == train.MIN_VOCAB_SIZE + 2 + 2
    assert 0 not in trained.encode(string.printable + " éé")
    assert trained.encode("ü") == [0]


def test_training_past_its_limits_keeps_the_common_words(monkeypatch):
    monkeypatch.setattr(train, "_MAX_DISTINCT", 50)
    monkeypatch.setattr(train, "_MAX_WORDS", 100)
    texts = [f"common {number}" for number in range(1000)]
    assert len(train._count_words(texts)) <= 50
    trained = Tokenizer.train(texts, 1000)
    assert (len(trained.encode("common")), len(trained)) == (1, train.MIN_VOCAB_SIZE + 5)


def test_only_the_commonest_words_are_learned_from(monkeypatch):
    monkeypatch.setattr(train, "_MAX_LEARNED", 1)
    size = train.MIN_VOCAB_SIZE + 1
    common = [f"{number}qz" for number in range(2 * size)] * 2
    rare = [f"ab{number}" for number in range(1000)]  # "ab" would be the commonest pair
    trained = Tokenizer.train(rare + common, size)
    assert (len(trained.encode("qz")), len(trained.encode("ab1"))) == (1, 3)


@pytest.mark.parametrize(("text", "size", "message"), [("text", 100, r"100.* 138"), (" ", 1000, "no text")])
def test_training_refuses(text, size, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer.train([text], size)
