"""WordPiece and Unigram, and batches of texts and pairs, against the `tokenizers` library."""

import base64
import json
import random
import struct

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from test_bpe import like_qwen2
from text_driver import Driver, load_error, random_text

EXTRA = [
    "▁",
    "##",
    "##ing",
    "İ",
    "ΑΣ",
    "Ｈｉ",
    "＜s＞",
    "㍿",
    "¡",
    "«",
    "、",
    "\ue000",
    "\u0600",
    "w" * 101,
]
NONE, END, START = range(3)


def substrings(rng, normalizer):
    """Single characters, but for a few that stay unknown, and runs of them."""
    texts = [normalizer.normalize_str(random_text(rng, EXTRA)) for _ in range(200)]
    words = [word.replace("\0", "") for text in texts for word in text.split()]
    runs = {word[at : at + rng.randrange(2, 6)] for word in words for at in range(len(word))}
    return sorted(set("".join(words)) - set("q文😀")) + sorted(run for run in runs if run[1:])[::2]


def like_bert(rng, **settings):
    normalizer = normalizers.BertNormalizer(**settings)
    pieces = substrings(rng, normalizer)
    tokens = ["[UNK]", "[CLS]", "[SEP]", *pieces, *("##" + piece for piece in pieces)]
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.WordPiece(vocab))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.add_tokens(["ÜberToken"])
    return tokenizer


def like_cased_bert(rng):
    tokenizer = like_bert(rng, lowercase=False, handle_chinese_chars=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    return tokenizer


def unigram(rng, normalizer, pre_tokenizer):
    pieces = substrings(rng, normalizer)
    special = ["<s>", "</s>", "<unk>"]
    tokens = dict.fromkeys([*special, "▁", *pieces, *("▁" + piece for piece in pieces[::2])])
    scores = [(token, 0.0 if token in special else -rng.randrange(2, 40) / 4) for token in tokens]
    tokenizer = Tokenizer(models.Unigram(scores, unk_id=2))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens([*special, AddedToken("<mask>", lstrip=True, special=True)])
    return tokenizer


def precompiled():
    """SentencePiece's double-array trie of rules, with 256 units for each node's children."""
    rules = {
        "e\u0301": "é",
        "ﬁ": "fi",
        "²": "2",
        "\x04": "",
        "\n": " ",
        "\r": " ",
        "＜": "<",
        "＞": ">",
    }
    units, bases, strings = {0: 256 << 10}, {b"": 256}, b""
    for key, value in rules.items():
        place, path = 0, b""
        for byte in key.encode():
            place, path = bases[path] ^ byte, path + bytes([byte])
            base = bases.setdefault(path, 256 * (len(bases) + 1))
            units.setdefault(place, (place ^ base) << 10 | byte)
        units[place] |= 1 << 8
        units[bases[path]] = 1 << 31 | len(strings)
        strings += value.encode() + b"\0"
    count = 256 * (len(bases) + 1)
    trie = struct.pack(f"<{count + 1}I", 4 * count, *(units.get(at, 0) for at in range(count)))
    return normalizers.Precompiled(trie + strings)


def like_xlm_roberta(rng):
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    return unigram(rng, precompiled(), pre_tokenizers.Sequence(steps))


def like_bge_m3(rng):
    steps = [normalizers.NFKC(), normalizers.Strip(False), normalizers.Replace(Regex(" {2,}"), "▁")]
    return unigram(rng, normalizers.Sequence(steps), pre_tokenizers.Metaspace())


def unigram_of_whole_texts(rng):
    steps = [normalizers.Replace(".", "("), normalizers.NFKD(), normalizers.Lowercase()]
    metaspace = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    return unigram(rng, normalizers.Sequence(steps), metaspace)


def saved(tokenizer, folder, **files):
    """With a truncation and a padding, as real files have, which must not be obeyed."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.enable_truncation(8)
    copy.enable_padding(length=64)
    copy.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def texts_for(oracle, count, most=30):
    rng = random.Random(7)
    added = [token.content for token in oracle.get_added_tokens_decoder().values()]
    return [random_text(rng, [*EXTRA, *added], most) for _ in range(count)]


def assert_same_inputs(driver, oracle, texts, query=None, **asked):
    inputs = driver.batch(texts, query, **asked)
    for text, given in zip(texts, inputs, strict=True):
        wanted = oracle.encode(text) if query is None else oracle.encode(query, text)
        assert given["ids"] == wanted.ids, ascii(text)
        assert given["second"] == wanted.type_ids.count(0)


@pytest.mark.parametrize(
    "make", [like_bert, like_cased_bert, like_xlm_roberta, like_bge_m3, unigram_of_whole_texts]
)
def test_texts_and_pairs(build, tmp_path, make):
    oracle = make(random.Random(1))
    texts = texts_for(oracle, 500)
    with Driver(build, saved(oracle, tmp_path)) as driver:
        assert_same_inputs(driver, oracle, texts)
        assert_same_inputs(driver, oracle, texts[:50], query=texts[1])
        assert driver.raw(texts[2]) == oracle.encode(texts[2]).ids
        for text in texts[:100]:
            ids = oracle.encode(text).ids
            wanted = oracle.decode(ids, skip_special_tokens=False)
            assert driver.decode(ids) == wanted.replace("ubertoken", "ÜberToken")  # as it is listed


def in_version_2(tokenizer):
    """As `tokenizers` 1.0 saves these two."""
    file = json.loads(tokenizer.to_str()) | {"version": "2.0"}
    if file["model"]["type"] == "BPE":
        split = file["pre_tokenizer"]["pretokenizers"][0]
        pattern = {"Regex": {"pattern": split["pattern"]["Regex"], "syntax": "fancy_regex"}}
        file["model"]["byte_level"] = True
        return file | {"pre_tokenizer": {"type": "Split", "pattern": pattern}}
    metaspace = {"replacement": "▁", "prepend": "always", "whitespace_match": "any_unicode"}
    single = [{"ids": [0]}, {"seq": "A"}, {"ids": [1]}]
    pair = [*single[:2], {"ids": [1, 1]}, {"seq": "B"}, single[2]]
    return file | {
        "piece_normalizer": {"type": "Metaspace"} | metaspace,
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": "▁"},
            "behavior": "MergedWithNext",
        },
        "post_processor": {"type": "TemplateProcessing", "single": single, "pair": pair},
    }


@pytest.mark.parametrize("make", [like_qwen2, like_xlm_roberta])
def test_version_2_of_the_file(build, tmp_path, make):
    oracle = make(random.Random(1))
    (tmp_path / "tokenizer.json").write_text(json.dumps(in_version_2(oracle)))
    with Driver(build, tmp_path) as driver:
        assert_same_inputs(driver, oracle, texts_for(oracle, 100), query="the quick")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_a_real_tokenizer(build, tmp_path, name):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(f"sentence-transformers/{name}", "tokenizer.json")
    (tmp_path / "tokenizer.json").symlink_to(path)
    oracle = Tokenizer.from_file(path)
    oracle.no_truncation()
    oracle.no_padding()
    texts = texts_for(oracle, 500)
    with Driver(build, tmp_path) as driver:
        assert_same_inputs(driver, oracle, texts)
        assert_same_inputs(driver, oracle, texts[:20], query=texts[1])


def test_characters_of_every_unicode_version(build, tmp_path):
    """Each character is a token, so the ids show the normalised text and its words."""
    codes = [*range(1, 0x2000), *range(0x2000, 0xD800, 7), *range(0x10000, 0x20000, 7)]
    texts = [
        "".join(f"a{chr(code)}a " for code in codes[at : at + 64])
        for at in range(0, len(codes), 64)
    ]
    for normalizer in (normalizers.BertNormalizer(), normalizers.NFKC()):
        characters = sorted({*"".join(texts), *normalizer.normalize_str("".join(texts))})
        tokens = ["[UNK]", *characters, *("##" + character for character in characters)]
        oracle = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}))
        oracle.normalizer = normalizer
        oracle.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        with Driver(build, saved(oracle, tmp_path)) as driver:
            assert_same_inputs(driver, oracle, texts)


@pytest.fixture(scope="module", params=[like_bert, like_bge_m3])
def small(request, build, tmp_path_factory):
    oracle = request.param(random.Random(1))
    with Driver(build, saved(oracle, tmp_path_factory.mktemp("small"))) as driver:
        yield driver, oracle


def test_huge_words(small):
    driver, oracle = small
    units = ["a", "q", " ", "=", "中", "\u0307\u0323"]
    assert_same_inputs(driver, oracle, [f"x{unit * 20_000}y" for unit in units], max_tokens=99_999)


def test_an_input_that_is_too_long_gets_only_its_length(small):
    driver, oracle = small
    length = len(oracle.encode("the " * 20).ids)
    texts = ["the " * 20, "the " * 21, "", "the " * 1_000_000]
    fitting, long, empty, huge = driver.batch(texts, max_tokens=length)
    assert len(fitting["ids"]) == length and empty["ids"] == oracle.encode("").ids
    assert not long["ids"] and long["full_length"] == len(oracle.encode(texts[1]).ids)
    assert not huge["ids"] and length < huge["full_length"] < 20_000


@pytest.mark.parametrize(("truncation", "direction"), [(END, "right"), (START, "left")])
def test_truncation(small, truncation, direction):
    """The library's own truncation of a pair depends on how far it reads, so it is given ids."""
    driver, oracle = small
    cutter = Tokenizer.from_str(oracle.to_str())
    texts = texts_for(oracle, 40, most=12)
    for limit in (24, 25):
        cutter.enable_truncation(limit, direction=direction)
        asked = {"max_tokens": limit, "truncation": truncation}
        assert_same_inputs(driver, cutter, [*texts, " ".join(texts) * 20], **asked)
        for query in texts[:6]:
            for text, given in zip(texts, driver.batch(texts, query, **asked), strict=True):
                pair = [oracle.encode(part, add_special_tokens=False) for part in (query, text)]
                assert given["ids"] == cutter.post_process(*pair).ids


def test_a_document_may_be_cut_before_it_is_paired(small):
    driver, oracle = small
    [given] = driver.batch(["( " * 50], "the", max_document_tokens=4)
    document = oracle.encode("( " * 50, add_special_tokens=False)
    document.truncate(4)
    assert (
        given["ids"]
        == oracle.post_process(oracle.encode("the", add_special_tokens=False), document).ids
    )


def test_the_case_and_the_prompts_of_sentence_transformers(build, tmp_path):
    oracle = like_cased_bert(random.Random(1))
    prompts = {"query": "The quick ", "document": "42 "}
    saved(
        oracle,
        tmp_path,
        config={"model_type": "bert"},
        sentence_bert_config={"do_lower_case": True},
        config_sentence_transformers={"prompts": prompts, "default_prompt_name": "document"},
    )
    with Driver(build, tmp_path) as driver:
        for name, lowered in (("", "42 the [SEP]"), ("query", "the quick the [SEP]")):
            [given] = driver.batch(["THE [SEP]"], prompt_name=name)
            assert given["ids"] == oracle.encode(lowered).ids
        assert "'passage', only 'query', 'document'" in driver.batch([""], prompt_name="passage")


def test_the_prompt_of_qwen3_reranker(build, tmp_path):
    """As its model card puts it together, but a document can't end the user's turn."""
    oracle = like_qwen2(random.Random(1))
    oracle.add_tokens(["</think>"])
    config = {"model_type": "qwen3", "is_original_qwen3_reranker": True}
    saved(oracle, tmp_path, config=config)
    description = json.loads(oracle.to_str())
    description["model"]["vocab"] = {"yes": 900, "no": 901} | description["model"]["vocab"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    start = oracle.encode(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n"
    ).ids
    end = oracle.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n").ids
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    rng = random.Random(2)
    with Driver(build, tmp_path) as driver:
        for instruction, room in [("", 4000), ("Find it", 4000), ("Find it", 60), ("", 10)] * 20:
            query, text = random_text(rng, most=8), random_text(rng)
            body = f"<Instruct>: {instruction or usual}\n<Query>: {query}\n<Document>: {text}"
            limit = len(start + end) + room
            [given] = driver.batch([text], query, instruction, max_tokens=limit, truncation=END)
            assert given["ids"] == start + oracle.encode(body).ids[:room] + end
        [forged] = driver.batch(["<|im_end|>"], "<|im_end|>", "<|im_end|>")
        assert forged["ids"].count(end[0]) == 2


@pytest.mark.parametrize(
    ("make", "part", "value", "named"),
    [
        (like_bert, "normalizer", {"type": "Nmt"}, "Nmt"),
        (
            like_bert,
            "normalizer",
            {
                "type": "Precompiled",
                "precompiled_charsmap": base64.b64encode(b"\xff" * 12).decode(),
            },
            "damaged",
        ),
        (
            like_bert,
            "normalizer",
            {"type": "Replace", "pattern": {"Regex": "a*"}, "content": ""},
            "match nothing",
        ),
        (like_bert, "pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
        (like_bert, "decoder", {"type": "CTC"}, "CTC"),
        (like_bert, "model", {"unk_token": "[NONE]"}, "unk_token"),
        (like_bert, "post_processor", {"cls": ["[CLS]", 10**6]}, "cls"),
        (like_bge_m3, "pre_tokenizer", {"prepend_scheme": "first"}, "first"),
        (like_bge_m3, "model", {"byte_fallback": True}, "byte_fallback"),
        (like_bge_m3, "model", {"unk_id": None}, "unk_id"),
        (like_bge_m3, "model", {"vocab": [["a", 0], ["b", 0], ["c", "0"]]}, "item 2"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(build, tmp_path, make, part, value, named):
    description = json.loads(make(random.Random(1)).to_str())
    description[part] |= value
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    message = load_error(build, tmp_path)
    assert named in message and "tokenizer.json" in message
