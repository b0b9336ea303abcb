"""The decoding of GGUF's weight types against the gguf package, through tests/drivers/blocks.c."""

import subprocess

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from ml_dtypes import float8_e4m3fn

TYPES = [
    GGMLQuantizationType[name]
    for family in (
        "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K TQ1_0 TQ2_0 MXFP4 NVFP4",
        "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS",
    )
    for name in family.split()
]
Q1_0, Q2_0, F8_E4M3 = 41, 42, 43  # newer than the package
COLUMNS = 512
NOT_FINITE, UNKNOWN = 1, 2


@pytest.fixture
def decode(build):
    def run(kind, blocks, status=0):
        command = [build / "tests/blocks", str(int(kind)), str(COLUMNS)]
        done = subprocess.run(command, input=blocks.tobytes(), capture_output=True, check=False)
        assert done.returncode == status
        return np.frombuffer(done.stdout, np.float32)

    return run


def assert_same_bits(ours, theirs):
    """But for the sign of a zero, which adding zero removes."""
    assert ours.size and np.isfinite(ours).all()
    np.testing.assert_array_equal((ours + 0).view(np.uint32), (theirs.ravel() + 0).view(np.uint32))


def random_blocks(kind):
    """Those that decode to finite weights, and the rest. They reach every codebook entry."""
    weights, size = GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(kind).integers(0, 256, (2**18 // weights, size), np.uint8)
    if kind == GGMLQuantizationType.NVFP4:
        blocks[64:, :4] &= 0x7F
        sound = (blocks[:, :4] < 0x80).all(axis=1)  # the package ignores a scale's sign
    else:
        with np.errstate(all="ignore"):
            sound = np.isfinite(dequantize(blocks, kind)).all(axis=1)
    per_row = COLUMNS // weights
    return blocks[sound][: sound.sum() // per_row * per_row], blocks[~sound]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_random_blocks(decode, kind):
    sound, damaged = random_blocks(kind)
    assert_same_bits(decode(kind, sound), dequantize(sound, kind))

    row = sound[: COLUMNS // GGML_QUANT_SIZES[kind][0]].copy()
    assert len(damaged)
    for block in damaged[:4]:
        row[-1] = block
        decode(kind, row, NOT_FINITE)


@pytest.mark.parametrize(("kind", "bits", "step"), [(Q1_0, 1, 2), (Q2_0, 2, 1)])
def test_plain_fields(decode, kind, bits, step):
    """An F16 scale, then 16 bytes of fields in order, which count steps up from -1."""
    random = np.random.default_rng(kind)
    fields = random.integers(0, 2**bits, (64, 128 // bits), np.uint8)
    scales = random.normal(size=(64, 1)).astype(np.float16)
    stream = np.unpackbits(fields[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(64, -1), axis=-1, bitorder="little")
    blocks = np.hstack([scales.view(np.uint8), packed])
    assert_same_bits(decode(kind, blocks), scales * (step * fields.astype(np.float32) - 1))


def test_fp8(decode):
    codes = np.resize(np.setdiff1d(np.arange(256), [0x7F, 0xFF]), COLUMNS).astype(np.uint8)
    assert_same_bits(decode(F8_E4M3, codes), codes.view(float8_e4m3fn).astype(np.float32))
    codes[-1] = 0xFF
    decode(F8_E4M3, codes, NOT_FINITE)


@pytest.mark.parametrize("name", ["Q8_1", "Q8_K", "I32", "F64"])
def test_types_that_hold_no_weights(decode, name):
    decode(GGMLQuantizationType[name], np.zeros(0, np.uint8), UNKNOWN)
