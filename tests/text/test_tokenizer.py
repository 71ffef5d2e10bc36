import random
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from helpers import CHECKPOINTS, EXL2, GPTQ, copy_of, edit_json, read_json, write_json

from exlkit import CheckpointError, ExlkitError, RequestError, load_tokenizer
from exlkit.text.table import TokenTable
from exlkit.text.tokenizer import Tokenizer

PARTS = ["the", " value", "é", "你好", "🦙", " ", "  ", "\n", "\t", "1", "_x", ".", "\x00", "\xad"]
BPE_PARTS = ["12", "345", "'S", "'ll", "e\u0301", "!\n", "\r\n", "#", "-the"]


def texts(extra=(), count=200):
    rng = random.Random(0)
    return ["".join(rng.choices([*PARTS, *extra], k=rng.randint(1, 10))) for _ in range(count)]


def tokenizer_of(folder):
    return Tokenizer(TokenTable(folder))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The SentencePiece model as the tokenizer.json that transformers makes of it."""
    folder = tmp_path_factory.mktemp("converted")
    transformers.AutoTokenizer.from_pretrained(EXL2).save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    return folder


@pytest.mark.parametrize("name", [GPTQ.name, "tiny-qwen2-gptq8"])
def test_byte_level_against_tokenizers(name):
    theirs = tokenizers.Tokenizer.from_file(str(CHECKPOINTS / name / "tokenizer.json"))
    ours = tokenizer_of(CHECKPOINTS / name)
    for text in texts(["<|im_end|>", "<|im_"]):
        ids = ours.encode(text)
        assert ids == theirs.encode(text).ids
        assert ours.decode(ids, decode_special_tokens=True) == text
    rng = random.Random(0)
    for _ in range(200):
        ids = rng.choices(range(512), k=8)
        assert ours.decode(ids) == theirs.decode(ids)


def test_sentencepiece_against_sentencepiece():
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(EXL2 / "tokenizer.model"))
    ours = tokenizer_of(EXL2)
    for text in texts():
        ids = ours.encode(text)
        assert ids == [1, *theirs.encode(text)]
        assert ours.decode(ids) == theirs.decode(ids)


def test_both_llama_files_against_transformers(converted):
    theirs = transformers.AutoTokenizer.from_pretrained(EXL2)
    for ours in (tokenizer_of(EXL2), tokenizer_of(converted)):
        for text in ["a" + text for text in texts(["</s>", "<s>"])]:
            assert ours.encode(text) == theirs.encode(text)


def test_a_continuation_keeps_its_leading_space(converted):
    for ours in (tokenizer_of(EXL2), tokenizer_of(converted)):
        prompt, whole = ours.encode("the"), ours.encode("the value")
        assert ours.decode(whole[len(prompt) :]) == " value"
        assert ours.decode(whole) == "the value"


def test_one_bos(converted):
    for ours in (tokenizer_of(EXL2), tokenizer_of(converted)):
        assert ours.encode("") == [1]
        assert ours.encode("<s>the").count(1) == ours.encode("the").count(1) == 1


def test_add_bos_token_is_obeyed_and_eos_never_added(tmp_path):
    first, second = copy_of(EXL2, tmp_path), copy_of(GPTQ, tmp_path)
    edit_json(first / "tokenizer_config.json", add_bos_token=False, add_eos_token=True)
    assert not {1, 2} & set(tokenizer_of(first).encode("the"))
    edit_json(second / "tokenizer_config.json", add_bos_token=True, bos_token="<|endoftext|>")
    assert tokenizer_of(second).encode("the") == [0, *tokenizer_of(GPTQ).encode("the")]


def test_legacy_sentencepiece_opens_each_stretch_with_a_space(tmp_path):
    folder = copy_of(EXL2, tmp_path)
    edit_json(folder / "tokenizer_config.json", legacy=True)
    word = tokenizer_of(EXL2).encode("the")[1:]
    assert tokenizer_of(folder).encode("the</s>the") == [1, *word, 2, *word]


@pytest.mark.parametrize("source", [GPTQ, EXL2])
def test_added_tokens_from_every_file_keep_their_ids(source, tmp_path):
    folder = copy_of(source, tmp_path)
    write_json(folder / "added_tokens.json", {"<old>": 600, "<named>": 640})
    listed = {"620": {"content": "<new>", "special": True, "lstrip": True, "rstrip": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, add_bos_token=False)
    edit_json(folder / "special_tokens_map.json", additional_special_tokens=["<named>"])
    ours = tokenizer_of(folder)
    assert ours.encode("<old>  <new> <named>") == [600, 620, 640]
    assert ours.decode([600, 620, 640]) == "<old>"


def test_truncation_and_padding_saved_in_the_file_are_off(tmp_path):
    saved = tokenizers.Tokenizer.from_file(str(GPTQ / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    saved.save(str(tmp_path / "tokenizer.json"))
    assert tokenizer_of(tmp_path).encode("the " * 9) == tokenizer_of(GPTQ).encode("the " * 9)


def test_normalised_control_tokens_match_without_a_space(converted, tmp_path):
    folder = shutil.copytree(converted, tmp_path / "early")
    spec = read_json(folder / "tokenizer.json")
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = [{"type": "Prepend", "prepend": "▁"}, replace]
    edit_json(
        folder / "tokenizer.json",
        normalizer={"type": "Sequence", "normalizers": steps},
        pre_tokenizer=None,
        added_tokens=[token | {"normalized": True} for token in spec["added_tokens"]],
    )
    assert tokenizer_of(folder).encode("the</s>")[-1] == 2


def test_bad_text_is_refused():
    with pytest.raises(ExlkitError, match="not valid Unicode"):
        tokenizer_of(GPTQ).encode("caf\udce9")


def test_add_bos_overrides_the_files_and_never_doubles(tmp_path):
    llama = load_tokenizer(EXL2)
    word = llama.encode("the", add_bos=False)
    assert 1 not in word and llama.encode("the", add_bos=True) == [1, *word]
    assert llama.encode("<s>the", add_bos=True).count(1) == 1
    folder = copy_of(EXL2, tmp_path)
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    assert load_tokenizer(folder).encode("the") == word
    assert load_tokenizer(folder).encode("the", add_bos=True) == [1, *word]
    shutil.copy(GPTQ / "tokenizer.json", tmp_path)
    with pytest.raises(RequestError, match="no BOS"):
        load_tokenizer(tmp_path).encode("the", add_bos=True)


def test_special_tokens_can_be_read_as_plain_text():
    reference = tokenizers.Tokenizer.from_file(str(GPTQ / "tokenizer.json"))
    reference.encode_special_tokens = True
    byte_level = load_tokenizer(GPTQ)
    for text in texts(["<|im_end|>", "<|endoftext|>"]):
        assert byte_level.encode(text, special_tokens=False) == reference.encode(text).ids
    reference = sentencepiece.SentencePieceProcessor(model_file=str(EXL2 / "tokenizer.model"))
    llama = load_tokenizer(EXL2)
    for text in texts(["</s>", "<s>"]):
        assert llama.encode(text, special_tokens=False) == [1, *reference.encode(text)]


def test_token_bytes_add_up_to_the_text():
    tokenizer = load_tokenizer(GPTQ)
    text = "naïve 😀<|im_end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
    assert tokenizer.token_bytes(10**6) == b""


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda tokenizer: tokenizer.token_bytes(-1), "id is -1"),
        (lambda tokenizer: tokenizer.token_bytes("a"), "id is 'a'"),
        (lambda tokenizer: list(map(tokenizer.token_bytes, [1, True])), "id is True"),
        (lambda tokenizer: tokenizer.decode(7), "token_ids is 7"),
        (lambda tokenizer: tokenizer.encode("a", add_bos="no"), "add_bos is 'no'"),
        (lambda tokenizer: tokenizer.encode("a", special_tokens=None), "special_tokens is None"),
    ],
)
def test_bad_arguments_are_named(call, named):
    with pytest.raises(RequestError, match=named):
        call(load_tokenizer(GPTQ))


def test_a_folder_with_no_tokenizer_is_a_checkpoint_error(tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("folder", "class_name"), [(GPTQ, "PreTrainedTokenizerFast"), (EXL2, "AutoTokenizer")]
)
def test_names_and_ids_against_transformers(folder, class_name):
    reference = getattr(transformers, class_name).from_pretrained(folder)
    tokenizer = load_tokenizer(folder)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(tokenizer, name) == getattr(reference, name)
    assert tokenizer.special_token_ids >= set(reference.all_special_ids)
    for token, token_id in reference.get_vocab().items():
        assert (tokenizer.token_to_id(token), tokenizer.id_to_token(token_id)) == (token_id, token)
    assert tokenizer.token_to_id("no such token") is tokenizer.id_to_token(10**6) is None


@pytest.fixture
def bpe_files(tmp_path):
    """A vocabulary with merges across digits, case and line ends, where the two classes differ."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"]
    )
    tokenizer.train_from_iterator(texts(BPE_PARTS), trainer)
    tokenizer.model.save(str(tmp_path))
    listed = {"600": {"content": "<|im_end|>", "special": True}}
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": listed}
    write_json(tmp_path / "tokenizer_config.json", config)
    return tmp_path


@pytest.mark.parametrize(
    ("class_name", "add_prefix_space"),
    [("Qwen2Tokenizer", False), ("GPT2Tokenizer", False), ("GPT2TokenizerFast", True)],
)
def test_vocab_and_merges_against_transformers(class_name, add_prefix_space, bpe_files):
    config = bpe_files / "tokenizer_config.json"
    edit_json(config, tokenizer_class=class_name, add_prefix_space=add_prefix_space)
    reference = transformers.AutoTokenizer.from_pretrained(bpe_files)
    tokenizer = load_tokenizer(bpe_files)
    for text in texts([*BPE_PARTS, "<|endoftext|>", "<|im_end|>"]):
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text)
        assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_merges_saved_on_windows_and_damaged_ones(bpe_files):
    wanted = load_tokenizer(bpe_files).encode("the value")
    merges = bpe_files / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n"))
    assert load_tokenizer(bpe_files).encode("the value") == wanted
    merges.write_text("#version: 0.2\nno such\n")
    with pytest.raises(CheckpointError, match="line 2 is 'no such'"):
        load_tokenizer(bpe_files)
    edit_json(bpe_files / "tokenizer_config.json", tokenizer_class="CLIPTokenizer")
    with pytest.raises(
        CheckpointError, match=r"tokenizer_class is 'CLIPTokenizer'.*tokenizer\.json"
    ):
        load_tokenizer(bpe_files)
