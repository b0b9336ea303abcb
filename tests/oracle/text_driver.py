"""tests/drivers/text.c from Python, and the models and chats that the text tests share."""

import copy
import json
import lzma
import shutil
import subprocess

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast


class Driver:
    def __init__(self, build, *arguments):
        self.process = subprocess.Popen(
            [build / "tests" / "text", *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.process.communicate()
        assert self.process.returncode == 0

    def ask(self, command, payload=b"", context=0):
        self.process.stdin.write(f"{command} {len(payload)} {context}\n".encode() + payload)
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline().decode(errors="replace"))

    def render(self, source, variables):
        return self.ask("render", json.dumps([source, variables]).encode())

    def raw(self, text):
        return self.ask("raw", text.encode() if isinstance(text, str) else text)["ids"]

    def batch(self, texts, query=None, instruction="", **asked):
        """For each input its `ids`, `second` and `full_length`; or else the refusal."""
        asked = {"max_tokens": 4096, "has_query": query is not None} | asked
        asked["texts"] = texts if query is None else [instruction, query, *texts]
        answer = self.ask("batch", json.dumps(asked).encode())
        return answer.get("error") or answer["inputs"]

    def decode(self, ids):
        return self.ask("decode", json.dumps(ids).encode())["text"]

    def chat(self, messages, **fields):
        return self.ask("chat", json.dumps({"messages": messages, **fields}).encode())


def load_error(build, folder):
    """What the service would say of a folder that it refuses."""
    done = subprocess.run(
        [build / "tests" / "text", folder], input="", capture_output=True, text=True
    )
    assert done.returncode == 1, done.stderr
    return done.stderr


def write_qwen(data, folder, template="qwen3_6.jinja"):
    """Qwen3.5's tokenizer, with one of its templates."""
    packed = (data / "data/tokenizer/tokenizer.json.xz").read_bytes()
    (folder / "tokenizer.json").write_bytes(lzma.decompress(packed))
    shutil.copyfile(data / "data/tokenizer/tokenizer_config.json", folder / "tokenizer_config.json")
    shutil.copyfile(data / "data/templates" / template, folder / "chat_template.jinja")
    return folder


FRAGMENTS = [
    *["the", " the", "The", " quick", "ing", "tion", "don't", "I'LL", "we'Ve", "'ſ", "user"],
    *["    ", " ", "  ", "\n", "\n\n", "\r\n", "\t", " \n ", "\x0b", "\x00", "\x04", "\x1c"],
    *["\x7f", "\x85", "\xa0", "\xad", "\u180e", "\u2003", "\u2028", "\u200b", "\u3000", "\ufeff"],
    *["0", "42", "12345", "3.14", "²", "½", "٣٤", "Ⅷ", "x86_64", "a" * 40, "ab" * 70, "=" * 33],
    *["()", "->", "{", '"', "\\", "...", "<", "|", ">", "</", "_", "def f(x):", "# note"],
    *["é", "e\u0301", "\u0301", "\u0323\u0307", "\u0307\u0323", "\u212b", "\u0958", "ﬁ", "ß"],
    *["中文", "日本語", "한국어", "\u1112\u1161", "\u11ab", "\u11a7", "हिन्दी", "ภาษา", "مرحبا"],
    *["привет", "\u0f73", "😀", "👩‍👩‍👧", "🇳🇴", "\ufffd", "\U0010ffff"],
]


def random_text(rng, extra=(), most=30):
    """Words, digits, white space and marks, thrown together so as to meet at every kind of edge."""
    return "".join(rng.choices([*FRAGMENTS, *extra], k=rng.randrange(most)))


def random_key(rng, most=3):
    """JSON with a NUL in a key is refused."""
    return random_text(rng, most=most).replace("\0", "")


def train_tokenizer(rng, pre_tokenizer, special=(), **model_options):
    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=list(special),
        show_progress=False,
    )
    tokenizer.train_from_iterator([random_text(rng) for _ in range(300)], trainer)
    return tokenizer


def said(role, content):
    return {"role": role, "content": content}


def shared_length(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))


def as_transformers_takes(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def as_the_file_says(folder):
    """AutoTokenizer would put the pre-tokenizer of the config's class in place of the file's."""
    return PreTrainedTokenizerFast.from_pretrained(folder)


def replay_requests(trace):
    """The messages and tools of each turn, as MLPerf's client builds them."""
    for line in trace.read_bytes().splitlines():
        row = json.loads(line)
        if "system" in row:
            messages, tools = [said("system", row["system"])], row["tools"]
        if row["role"] == "assistant":
            yield list(messages), tools
            fields = {key: row[key] for key in ("reasoning_content", "tool_calls")}
            messages.append(said("assistant", None) | fields)
        elif row["role"] == "tool":
            messages += [{"role": "tool", **result} for result in row["tool_results"]]
        else:
            messages.append(said("user", row["content"]))
