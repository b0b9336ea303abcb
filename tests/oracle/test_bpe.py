"""The BPE against the `tokenizers` library."""

import itertools
import json
import random

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from text_driver import FRAGMENTS, Driver, load_error, random_text, train_tokenizer, write_qwen

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def split_by(digits):
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(CONTRACTIONS + digits + REST), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def like_qwen2(rng):
    tokenizer = train_tokenizer(rng, split_by(r"\p{N}"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|im"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def like_llama3(rng):
    tokenizer = train_tokenizer(rng, split_by(r"\p{N}{1,3}"), ignore_merges=True)
    description = json.loads(tokenizer.to_str())
    del description["model"]["merges"][::3]  # so that taking a word whole makes a difference
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens(["<|begin_of_text|>"])
    bos = ("<|begin_of_text|>", tokenizer.token_to_id("<|begin_of_text|>"))
    tokenizer.post_processor = processors.Sequence(
        [
            processors.ByteLevel(),
            processors.TemplateProcessing(single=f"{bos[0]} $A", special_tokens=[bos]),
        ]
    )
    return tokenizer


def like_smollm(rng, individual_digits=True):
    steps = [pre_tokenizers.Digits(individual_digits), pre_tokenizers.ByteLevel(False)]
    return train_tokenizer(rng, pre_tokenizers.Sequence(steps), ["<|endoftext|>"])


def like_gpt_oss(rng):
    start, end = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{start}{upper}*{lower}+{end}{start}{upper}+{lower}*{end}"
    pattern = words + r"\p{N}{1,3}" + REST.replace(r"+[\r\n]*", r"+[\r\n/]*")
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer = train_tokenizer(rng, pre_tokenizers.Sequence(steps), ignore_merges=True)
    tags = ["start", "end", "channel", "constrain", "message", "call", "return"]
    tokenizer.add_special_tokens([f"<|{tag}|>" for tag in tags])
    return tokenizer


def like_gemma4(rng):
    """Set up as transformers' GemmaTokenizer. Rare characters are left to byte fallback."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    special = ["<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|think|>", '<|"|>']
    for tag in ("channel", "tool", "tool_call", "tool_response"):
        special += [f"<|{tag}>", f"<{tag}|>"]
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=special, show_progress=False)
    common = [fragment for fragment in FRAGMENTS[:-12] if "\0" not in fragment]
    tokenizer.train_from_iterator(["".join(rng.choices(common, k=20)) for _ in range(300)], trainer)
    description = json.loads(tokenizer.to_str())
    vocab = description["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 1)]
    )
    return tokenizer


def with_odd_added_tokens(rng):
    tokenizer = like_smollm(rng, individual_digits=False)
    tokenizer.add_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("x<le", normalized=True),
            AddedToken("   ", normalized=True),
        ]
    )
    return tokenizer


def assert_same_ids(driver, oracle, count):
    rng = random.Random(7)
    added = [token.content for token in oracle.get_added_tokens_decoder().values()][:20]
    for _ in range(count):
        text = random_text(rng, [*added, "x", "▁", "/", "<0x41>"])
        assert driver.raw(text) == oracle.encode(text).ids, ascii(text)


@pytest.mark.parametrize(
    "make", [like_qwen2, like_llama3, like_smollm, like_gpt_oss, like_gemma4, with_odd_added_tokens]
)
def test_a_trained_tokenizer(build, tmp_path, make):
    oracle = make(random.Random(1))
    oracle.save(str(tmp_path / "tokenizer.json"))
    with Driver(build, tmp_path) as driver:
        assert_same_ids(driver, oracle, 1500)


@pytest.mark.hub
def test_smollm(build, smollm):
    with Driver(build, smollm) as driver:
        assert_same_ids(driver, Tokenizer.from_file(str(smollm / "tokenizer.json")), 1500)


def test_long_text_and_added_spaces_with_byte_fallback(build, tmp_path):
    rng = random.Random(1)
    oracle = like_gemma4(rng)
    oracle.add_tokens([AddedToken(token, normalized=False) for token in ("▁▁", "\n\n")])
    oracle.save(str(tmp_path / "tokenizer.json"))
    with Driver(build, tmp_path) as driver:
        assert_same_ids(driver, oracle, 300)
        for text in ("".join(rng.choices(FRAGMENTS[:7], k=20_000)), " " * 20_001, "😀é" * 5000):
            assert driver.raw(text) == oracle.encode(text).ids


def test_qwen(build, data, tmp_path):
    oracle = Tokenizer.from_file(str(write_qwen(data, tmp_path) / "tokenizer.json"))
    golden = json.loads((data / "data/tokenizer/golden_encodings.json").read_text())["entries"]
    assert len(golden) == 64
    with Driver(build, tmp_path) as driver:
        for entry in golden:
            assert driver.raw(entry["text"]) == entry["ids"], entry["text"]
        assert_same_ids(driver, oracle, 3000)


@pytest.mark.parametrize("letters", [r"\p{L}+", r"\p{Lu}a|\p{Ll}\."], ids=["any", "cased"])
def test_characters_of_every_unicode_version(build, tmp_path, letters):
    """Merges with a following dot or apostrophe show the class that a character is put in."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(byte, end) for byte in alphabet for end in ".'a"]
    vocab = {token: id for id, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    oracle = Tokenizer(models.BPE(vocab, merges))
    oracle.normalizer = normalizers.NFC()
    oracle.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(letters + r"|\p{M}+\.|\p{N}+'"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    oracle.save(str(tmp_path / "tokenizer.json"))
    codes = [*range(0x2000), *range(0x2000, 0xD800, 7), *range(0x10000, 0x33000, 13)]
    with Driver(build, tmp_path) as driver:
        for start in range(0, len(codes), 64):
            text = "".join(f"{c}a{c}.{c}'\u0345{c}\u0334 " for c in map(chr, codes[start:][:64]))
            assert driver.raw(text) == oracle.encode(text).ids, hex(codes[start])


@pytest.fixture(scope="module")
def small(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    oracle = like_qwen2(random.Random(1))
    oracle.save(str(folder / "tokenizer.json"))
    with Driver(build, folder) as driver:
        yield driver, oracle


@pytest.mark.parametrize(
    "unit", ["a", "ab", " ", "\n", " \n", "=", "中", "\u0307\u0323"], ids=ascii
)
def test_a_huge_word(small, unit):
    driver, oracle = small
    text = "x" + unit * 100_000 + "y"
    assert driver.raw(text) == oracle.encode(text).ids


def test_long_words_of_mixed_letters(small):
    driver, oracle = small
    rng = random.Random(2)
    for _ in range(30):
        text = "".join(rng.choices(["a" * 7, "ab", "the", "ing", "t", "é"], k=5000))
        assert driver.raw(text) == oracle.encode(text).ids


def test_a_word_whose_last_letter_decides_every_merge(build, tmp_path):
    """Pairs merge from the right, so no window of the word shows how its start is cut."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = [letter for letter in alphabet if letter.isascii()]
    blocks = [a + b for a in letters[:47] for b in letters[47:]]
    joins = list(itertools.pairwise(blocks))[::-1]
    merges = [tuple(block) for block in blocks] + joins
    vocab = {token: id for id, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    oracle = Tokenizer(models.BPE(vocab, merges))
    oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    oracle.save(str(tmp_path / "tokenizer.json"))
    with Driver(build, tmp_path) as driver:
        for count in (2207, 2208, 2209):
            text = "".join(blocks[:count])
            assert driver.raw(text) == oracle.encode(text).ids


@pytest.mark.parametrize("unit", ["q", "q ", "<think>", "q<think>"])
def test_an_oversized_prompt_is_abandoned_and_not_remembered(small, unit):
    driver, oracle = small
    text = unit * 150_000
    cut = driver.ask("raw", text.encode(), context=40_000)
    assert cut["abandoned"] and 80_000 < cut["count"] < 90_000
    whole = driver.ask("raw", text.encode())
    assert not whole["abandoned"] and whole["count"] >= 150_000
    assert whole["ids"][:80_000] == cut["ids"][:80_000]
    near = driver.ask("raw", (unit * 30_000).encode(), context=100)
    assert not near["abandoned"] and near["ids"] == oracle.encode(unit * 30_000).ids


def test_a_huge_text_of_few_tokens_is_not_abandoned(build, tmp_path):
    merges = [("a" * 2**power,) * 2 for power in range(7)]
    oracle = Tokenizer(models.BPE({"a" * 2**power: power for power in range(8)}, merges))
    oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    oracle.save(str(tmp_path / "tokenizer.json"))
    with Driver(build, tmp_path) as driver:
        answer = driver.ask("raw", b"a" * (128 * 20_000 + 3), context=30_000)
    assert not answer["abandoned"] and answer["ids"] == [7] * 20_000 + [1, 0]


def test_invalid_utf8_is_replaced_as_python_does(small):
    driver, oracle = small
    rng = random.Random(3)
    alphabet = b"a \x00\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xe2\xed\xef\xf0\xf4\xf5\xff"
    for _ in range(2000):
        broken = bytes(rng.choices(alphabet, k=rng.randrange(12)))
        assert driver.raw(broken) == oracle.encode(broken.decode(errors="replace")).ids, broken


def test_added_tokens_come_from_the_config_too(build, tmp_path):
    oracle = like_qwen2(random.Random(1))
    oracle.save(str(tmp_path / "tokenizer.json"))
    new_id = oracle.get_vocab_size()
    config = {"added_tokens_decoder": {new_id: {"content": "<|audio|>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with Driver(build, tmp_path) as driver:
        assert driver.raw("a<|audio|>") == [*oracle.encode("a").ids, new_id]
        assert driver.ask("info")["count"] == new_id + 1


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("model.type", "WordLevel", "WordLevel"),
        ("model.byte_fallback", True, "byte_fallback"),
        ("model.vocab.a", -1, "'a' has no id"),
        ("model.merges.5", ["no", "such"], "merge 5"),
        ("model.merges", None, "model.merges"),
        ("normalizer.type", "NFKC", "NFKC"),
        ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace"),
        ("pre_tokenizer", None, "ByteLevel"),
        ("pre_tokenizer.pretokenizers.0.behavior", "Removed", "Isolated"),
        ("pre_tokenizer.pretokenizers.0.pattern.Regex", "(", "pattern"),
        ("pre_tokenizer.pretokenizers.1.add_prefix_space", True, "add_prefix_space"),
        ("post_processor", {"type": "Unknown"}, "Unknown"),
        ("added_tokens.0.single_word", True, "single_word"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(build, small, tmp_path, path, value, named):
    place = description = json.loads(small[1].to_str())
    *keys, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    for key in keys:
        place = place[key]
    place[last] = value
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    message = load_error(build, tmp_path)
    assert named in message and "tokenizer.json" in message
