"""What transformers makes of a chat with images, and the same request for a server."""

import numpy as np
import torch
import transformers
from PIL.Image import Image

from small_vision import image_part


def request_of(*parts, **fields):
    """One user message, whose parts are texts and Pillow's images."""
    content = [
        image_part(part) if isinstance(part, Image) else {"type": "text", "text": part}
        for part in parts
    ]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0} | fields


class Reference:
    """The processors are those of the Pillow backend, which needs no torchvision."""

    def __init__(self, folder, **processor_settings):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.is_qwen = self.model.config.model_type.startswith("qwen")
        kind = "Qwen2VL" if self.is_qwen else "Idefics3"
        self.images = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(
            folder, **processor_settings
        )

    def inputs(self, *parts, template=None):
        images = [part for part in parts if isinstance(part, Image)]
        content = [
            {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part}
            for part in parts
        ]
        text = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=template,
            add_generation_prompt=True,
            tokenize=False,
        )
        if not self.is_qwen:
            config = self.model.config
            side = config.vision_config.image_size // config.vision_config.patch_size
            tokens = (side // config.scale_factor) ** 2
            processor = transformers.Idefics3Processor(self.images, self.tokenizer, tokens)
            return dict(processor(images=images, text=text, return_tensors="pt"))
        # Qwen's whole processor is for videos too, and that part does need torchvision.
        pixels = self.images(images, return_tensors="pt")
        counts = [*(pixels["image_grid_thw"].prod(-1) // self.images.merge_size**2).tolist(), 0]
        pieces = zip(text.split("<|image_pad|>"), counts, strict=True)
        text = "".join(piece + count * "<|image_pad|>" for piece, count in pieces)
        return {**pixels, **self.tokenizer(text, return_tensors="pt")}

    def logprobs(self, inputs, reply):
        """[len(reply)][vocabulary]: what comes before each token of the reply."""
        ids = torch.cat([inputs["input_ids"], torch.tensor([reply[:-1]], dtype=torch.long)], 1)
        inputs = inputs | {"input_ids": ids, "attention_mask": None}
        if self.is_qwen:
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).int()
        with torch.no_grad():
            logits = self.model(**inputs, use_cache=False).logits[0, -len(reply) :]
        return np.asarray(logits.log_softmax(-1))
