"""The GGUF and safetensors readers against those formats' own packages, and on damaged files."""

import json
import os
import struct
import subprocess

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from gguf_files import writing

Type = gguf.GGMLQuantizationType
NO_WEIGHTS = [Type.Q8_1, Type.Q8_K, Type.I8, Type.I16, Type.I32, Type.I64, Type.F64]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def run(build):
    command = build / "tests" / "tensors"
    return lambda path: subprocess.run([command, path], capture_output=True, text=True, timeout=600)


@pytest.fixture
def read(run):
    def contents(path):
        done = run(path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return contents


@pytest.fixture
def refusal(run):
    def message(path):
        done = run(path)
        assert done.returncode == 1
        return done.stderr

    return message


def as_the_package_reads(*paths):
    return {
        tensor.name: {
            "shape": tensor.shape[::-1].tolist(),
            "dtype": tensor.tensor_type.name,
            "hex": tensor.data.tobytes().hex(),
        }
        for path in paths
        for tensor in gguf.GGUFReader(path).tensors
    }


def add_blocks(writer, name, kind, seed=0):
    shape = (3, 2 * gguf.GGML_QUANT_SIZES[kind][1])
    blocks = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    writer.add_tensor(name, blocks, raw_dtype=kind)


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_every_type_of_weight(read, tmp_path, alignment):
    with writing(tmp_path / "m.gguf") as writer:
        if alignment:
            writer.add_custom_alignment(alignment)
        for kind in sorted(set(Type) - set(NO_WEIGHTS)):
            add_blocks(writer, kind.name, kind, kind)
    assert read(tmp_path / "m.gguf")["tensors"] == as_the_package_reads(tmp_path / "m.gguf")


def test_every_type_of_value(read, tmp_path):
    values = {"uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1}
    values |= {"int32": -(2**31), "uint64": 2**62, "int64": -(2**63), "float32": 0.25}
    values |= {"float64": 0.1, "bool": True, "string": "é\0\n", "array": ["a", "", "b"]}
    with writing(tmp_path / "m.gguf") as writer:
        writer.add_array("long", list(range(100_000)))
        for kind, value in values.items():
            getattr(writer, f"add_{kind}")(kind, value)
    assert read(tmp_path / "m.gguf")["metadata"] == values | {"general.architecture": "qwen35"}


@pytest.fixture
def shards(tmp_path):
    with writing(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=True) as writer:
        for seed in range(4):
            add_blocks(writer, f"t{seed}", Type.Q4_K, seed)
    return sorted(tmp_path.iterdir())


def test_any_shard_opens_all(read, shards):
    assert len(shards) == 3
    for shard in shards:
        found = read(shard)
        assert found["tensors"] == as_the_package_reads(*shards)
        assert found["metadata"]["general.architecture"] == "qwen35"


def test_a_shard_that_is_missing_or_misnamed(refusal, shards):
    renamed = shards[1].rename(shards[1].with_name("other.gguf"))
    assert f"{shards[1]}: No such file" in refusal(shards[0])
    assert "other.gguf: it is shard 2 of 3, which its name does not say" in refusal(renamed)
    shards[2].rename(shards[1])
    assert f"{shards[1]}: it is shard 3 of 3" in refusal(shards[0])


def write_block(path, block, width=64):
    """A model of one block, or the MTP block that follows it."""
    with writing(path) as writer:
        writer.add_block_count(block + 1)
        writer.add_embedding_length(width)
        if block:
            writer.add_nextn_predict_layers(1)
        add_blocks(writer, "output.weight", Type.Q8_0, block)
        add_blocks(writer, f"blk.{block}.ffn_up.weight", Type.Q8_0, 2 + block)
    return path


def test_an_mtp_file_beside_the_model_joins_it(read, run, tmp_path):
    model = write_block(tmp_path / "M-Q4_K_M.gguf", 0)
    write_block(tmp_path / "mtp-Other-F16.gguf", 1)
    alone = read(model)
    assert alone["tensors"] == as_the_package_reads(model)

    head = write_block(tmp_path / "mtp-M-F16.gguf", 1, width=128)
    assert read(model) == alone
    assert "mtp-M-F16.gguf is not the MTP block of a model of this shape" in run(model).stderr

    write_block(head, 1)
    joined = read(model)
    assert joined["tensors"] == as_the_package_reads(head, model)
    assert joined["metadata"] == read(head)["metadata"]


def u32(value):
    return struct.pack("<I", value)


def u64(value):
    return struct.pack("<Q", value)


# Each writes over the bytes that lie so far past a mark. A name is followed by the rank, two
# dimensions, the type and the offset; an array's key by two types and a count.
DAMAGE = [
    (b"", 0, b"GGML", "it is not a GGUF file"),
    (b"", 0, b"version https://git-lfs.github.com", "it is a Git LFS pointer"),
    (b"GGUF", 0, u32(1), "GGUF version 1 is not supported"),
    (b"GGUF", 0, b"\0\0\0\3", "big-endian GGUF files are not supported"),
    (b"GGUF", 4, u64(2**63), f"it claims {2**63} tensors"),
    (b"GGUF", 12, u64(2**40), f"it claims {2**40} keys"),
    (b"GGUF", 20, u64(2**40), f"key 1 of 4: its name has {2**40} bytes"),
    (b"words", -5, b"\x1b", "key 3 of 4: its name holds a control character"),
    (b"words", -5, b"sizes", "key sizes: it is there twice"),
    (b"words", 0, u32(13), "key words: its type, 13, is unknown"),
    (b"words", 4, u32(9), "key words: arrays of arrays"),
    (b"words", 16, u64(2**64 - 1), "key words: it runs past the end"),
    (b"sizes", 8, u64(2**62), "key sizes: it runs past the end"),
    (b"general.alignment", 4, u32(0), "key general.alignment: it is no power of two"),
    (b"second", -6, b"first.", "tensor first.: it is there twice"),
    (b"second", 0, u32(5), "tensor second: it has 5 dimensions"),
    (b"second", 4, u64(48), "tensor second: its rows of 48 are not whole Q8_0 blocks"),
    (b"second", 12, u64(2**60), "tensor second: its shape is malformed"),
    (b"second", 12, u64(2**30), f"tensor second: its {68 * 2**30} bytes start at"),
    (b"second", 20, u32(Type.I32), "tensor second: its type, I32, is not supported"),
    (b"second", 20, u32(141), "tensor second: its type, number 141, is unknown"),
    (b"second", 24, u64(32), "tensor second: it overlaps tensor first."),
    (b"second", 24, u64(2**64 - 32), "tensor second: its offset is malformed"),
]


@pytest.fixture
def sound(tmp_path):
    with writing(tmp_path / "m.gguf") as writer:
        writer.add_custom_alignment(4)
        writer.add_array("words", ["a", "b"])
        writer.add_array("sizes", [1, 2])
        add_blocks(writer, "first.", Type.Q8_0)
        add_blocks(writer, "second", Type.Q8_0)
    return tmp_path / "m.gguf"


@pytest.mark.parametrize(("mark", "skipped", "patch", "message"), DAMAGE)
def test_damage_to_a_gguf_is_named(refusal, sound, mark, skipped, patch, message):
    content = sound.read_bytes()
    at = content.index(mark) + len(mark) + skipped
    sound.write_bytes(content[:at] + patch + content[at + len(patch) :])
    assert f"{sound}: {message}" in refusal(sound)


def test_a_gguf_cut_anywhere_is_called_truncated(refusal, sound):
    for length in range(sound.stat().st_size - 1, -1, -23):
        os.truncate(sound, length)
        message = refusal(sound)
        assert message.startswith(f"{sound}: ") and "truncated" in message


def test_a_pipe_is_not_waited_for(refusal, tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    assert "model.safetensors: it is not a regular file" in refusal(tmp_path)


def test_safetensors_of_every_dtype(read, tmp_path):
    dtypes = {"BOOL": "?", "U8": "u1", "I16": "i2", "I64": "i8", "F16": "f2", "F64": "f8"}
    arrays = {name: np.arange(6).reshape(2, 3).astype(dtype) for name, dtype in dtypes.items()}
    arrays |= {"F32": np.array(2, "f4"), "I32": np.zeros((0, 4), "i4")}
    save_file(arrays, tmp_path / "model.safetensors")
    assert read(tmp_path)["tensors"] == {
        name: {"dtype": name, "shape": list(array.shape), "hex": array.tobytes().hex()}
        for name, array in arrays.items()
    }


def test_the_index_decides_between_two_copies(read, refusal, tmp_path):
    def write_index(weight_map):
        text = json.dumps({"weight_map": weight_map}, indent=1).replace("\n", "\r\n\r\n")
        (tmp_path / INDEX).write_bytes(text.encode("utf-8-sig"))

    def found():
        return {name: entry["hex"] for name, entry in read(tmp_path)["tensors"].items()}

    one, two = np.array([1], "u1"), np.array([2], "u1")
    save_file({"a": one, "mtp": one}, tmp_path / "model.safetensors")
    save_file({"b": two, "mtp": two}, tmp_path / "extra")
    write_index({"a": "model.safetensors", "mtp": "extra"})
    assert found() == {"a": "01", "b": "02", "mtp": "02"}
    write_index({"a": "model.safetensors", "b": "extra"})
    assert "tensor mtp: it is there twice" in refusal(tmp_path)
    write_index({"a": "left-over-00001-of-00002.safetensors"})
    assert found() == {"a": "01", "mtp": "01"}


def test_an_index_that_is_no_text_is_named(refusal, tmp_path):
    (tmp_path / INDEX).write_text("{}", encoding="utf-16")
    assert f"{INDEX} is not UTF-8 text" in refusal(tmp_path)
    (tmp_path / INDEX).unlink()
    (tmp_path / INDEX).symlink_to("/dev/zero")
    assert f"{INDEX} is not UTF-8 text" in refusal(tmp_path)


def entry(shape, start, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry([4], 0, 4), "b": entry([4], 3, 7)}, "tensor b: it overlaps tensor a"),
        ({"a": entry([9], 0, 8, "F8_E4M3")}, "tensor a: its shape needs 9 bytes, but it has 8"),
        ({"a": entry([2**32, 2**32], 0, 0)}, "tensor a: its shape is malformed"),
        ({"a": entry([2**40], 0, 2**40)}, f"tensor a: its {2**40} bytes start at"),
        ({"a": [{}] * 100_000}, "its header: it has too many JSON objects"),
        ([], "its header: expected a JSON object"),
    ],
)
def test_damage_to_safetensors_is_named(refusal, tmp_path, header, message):
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(u64(len(text)) + text + bytes(8))
    assert f"{tmp_path}/model.safetensors: {message}" in refusal(tmp_path)
