"""Seeded random vision models as transformers stores them: a model of small_models.py, a tower, a
tokenizer of bytes, a chat template and the processor's settings. None needs torch to be made."""

import base64
import io
import json
import math

import numpy as np
from ml_dtypes import bfloat16
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import small_gguf
import small_models
from small_models import HIDDEN, VOCAB, prefixed

QWEN, QWEN_MIXTURE, SMOLVLM = "qwen3_5", "qwen3_5_moe", "idefics3"

# As in the real towers, Qwen's heads are 72 wide and its MLP is no multiple of 32, and nor are the
# values in one of the larger SmolVLM's patches.
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 288,
    "num_heads": 4,
    "intermediate_size": 208,
    "num_position_embeddings": 36,
    "out_hidden_size": HIDDEN,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
SMOLVLM_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "intermediate_size": 160,
    "image_size": 56,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
}
COLOURS = {"image_mean": [0.5, 0.45, 0.4], "image_std": [0.5, 0.3, 0.4]}
QWEN_PROCESSOR = COLOURS | {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 1 << 24},
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
}
SMOLVLM_PROCESSOR = COLOURS | {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 3 * 56},
    "max_image_size": {"longest_edge": 56},
    "resample": 1,
}

CONTROLS = [
    *["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    *["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    *["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    *[f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
]
CONTROLS += [f"<spare_{i}>" for i in range(VOCAB - 257 - len(CONTROLS))]

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)


def id_of(control):
    return 257 + CONTROLS.index(control)


def affine(module, rows, *columns):
    return {f"{module}.weight": (rows, *columns), f"{module}.bias": (rows,)}


def qwen_shapes():
    d, f = QWEN_TOWER["hidden_size"], QWEN_TOWER["intermediate_size"]
    layer = affine("norm1", d) | affine("attn.qkv", 3 * d, d) | affine("attn.proj", d, d)
    layer |= affine("norm2", d) | affine("mlp.linear_fc1", f, d) | affine("mlp.linear_fc2", d, f)
    shapes = affine("patch_embed.proj", d, 3, 2, 16, 16) | {"pos_embed.weight": (36, d)}
    shapes |= affine("merger.norm", d) | affine("merger.linear_fc1", 4 * d, 4 * d)
    shapes |= affine("merger.linear_fc2", HIDDEN, 4 * d)
    return prefixed(
        "model.visual.", shapes | prefixed("blocks.0.", layer) | prefixed("blocks.1.", layer)
    )


def smolvlm_shapes():
    d, f = SMOLVLM_TOWER["hidden_size"], SMOLVLM_TOWER["intermediate_size"]
    layer = affine("layer_norm1", d) | affine("layer_norm2", d)
    layer |= affine("mlp.fc1", f, d) | affine("mlp.fc2", d, f)
    for x in ("q", "k", "v", "out"):
        layer |= affine(f"self_attn.{x}_proj", d, d)
    shapes = affine("embeddings.patch_embedding", d, 3, 14, 14) | affine("post_layernorm", d)
    shapes["embeddings.position_embedding.weight"] = (16, d)
    shapes |= prefixed("encoder.layers.0.", layer) | prefixed("encoder.layers.1.", layer)
    projector = {"model.connector.modality_projection.proj.weight": (HIDDEN, 4 * d)}
    return prefixed("model.vision_model.", shapes) | projector


def tower_tensors(kind):
    """Positions weigh as much as pixels, and attention is sharp, so that an error in them shows."""
    random, tensors = np.random.default_rng(3), {}
    for name, shape in (smolvlm_shapes() if kind == SMOLVLM else qwen_shapes()).items():
        is_array = len(shape) == 1 or "pos_embed" in name or "position_embedding" in name
        spread = 0.3 if is_array else (1.5 if "attn" in name else 1) / math.prod(shape[1:]) ** 0.5
        centre = "norm" in name and name.endswith("weight")
        values = centre + spread * random.standard_normal(shape, np.float32)
        tensors[name] = values.astype(bfloat16).astype(np.float32)
    if kind == QWEN_MIXTURE:  # see small_models.steer_routers()
        tensors["model.visual.merger.linear_fc2.weight"][: small_models.EXPERTS] = 0
        tensors["model.visual.merger.linear_fc2.bias"][: small_models.EXPERTS] = range(
            small_models.EXPERTS
        )
    return tensors


def config_of(kind):
    text = small_models.config_of("llama" if kind == SMOLVLM else f"{kind}_text")
    text["max_position_embeddings"] = 4096
    if kind != SMOLVLM:
        del text["architectures"]
    config = {"model_type": kind, "text_config": text, "tie_word_embeddings": False}
    if kind == SMOLVLM:
        return config | {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "vision_config": SMOLVLM_TOWER,
            "scale_factor": 2,
            "image_token_id": id_of("<image>"),
            "pad_token_id": id_of("<|endoftext|>"),
        }
    return config | {
        "architectures": [f"Qwen3_5{'Moe' * (kind == QWEN_MIXTURE)}ForConditionalGeneration"],
        "vision_config": QWEN_TOWER,
        "image_token_id": id_of("<|image_pad|>"),
    }


def save_text_files(folder, kind):
    tokens = [*small_gguf.byte_level_tokens()[:256], "~~"]  # GGUF needs a merge
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("~", "~")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    image = "<image>" if kind == SMOLVLM else "<|vision_start|><|image_pad|><|vision_end|>"
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": TEMPLATE.replace("IMAGE", image),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    processor = SMOLVLM_PROCESSOR if kind == SMOLVLM else QWEN_PROCESSOR
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def save(folder, kind, has_tower=True):
    """Qwen's images take a token for each 32 x 32 pixels, and at least 4. SmolVLM's take 4 for each
    of up to 10 tiles."""
    config = config_of(kind)
    inner = "model.text_model." if kind == SMOLVLM else "model.language_model."
    text = small_models.tensors_of(config["text_config"])
    tensors = {name.replace("model.", inner): values for name, values in text.items()}
    small_models.save(folder, config, tensors | (tower_tensors(kind) if has_tower else {}))
    save_text_files(folder, kind)
    return folder


def picture(width, height, seed=0):
    """Blotches of colour, with fine noise over them."""
    random = np.random.default_rng(seed)
    blotches = Image.fromarray(random.integers(0, 224, (5, 5, 3), np.uint8))
    noise = random.integers(0, 32, (height, width, 3), np.uint8)
    return Image.fromarray(np.asarray(blotches.resize((width, height))) + noise)


def image_part(image, format="PNG"):
    """For a message of the Chat Completions API."""
    file = io.BytesIO()
    image.save(file, format)
    url = f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
