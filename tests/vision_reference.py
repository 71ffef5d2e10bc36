"""Tiny vision-language models built with transformers, and its own logits for a chat."""

import dataclasses
import io
import shutil

import numpy as np
import reference
import tokenizers
import torch
import transformers
from helpers import GPTQ, backend_of, edit_json, relative_error, write_json
from PIL import Image

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.vision import plain_name

KINDS = ["qwen2_vl", "qwen2_5_vl", "llava", "llava_next", "idefics3"]
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
ADDED = [
    "<image>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<fake_token_around_image>",
    "<global-img>",
    *TILES,
]
IMAGE = 512
VIDEO = 560  # which only transformers is given
TEXT = reference.TINY | {"vocab_size": 576, "max_position_embeddings": 1024}
# The deviation of the random weights. With large ones attention is sharp, so that a wrong position
# shows. They also amplify the rounding of activations to 8 bits, so quantised models are flat.
SHARP, FLAT = 0.08, 0.03
CLIP = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
GRIDS = [[32, 64], [64, 32], [64, 64]]


def template(image):
    """As LLaVA's, it reads only lists of parts, and only a user's images."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}"
        "{% elif part.type == 'image' and m.role == 'user' %}" + image + "{% endif %}"
        "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def chat(first, second):
    def asking(image, text):
        parts = [{"type": "image", "image": image}, {"type": "text", "text": text}]
        return {"role": "user", "content": parts}

    answer = {"role": "assistant", "content": [{"type": "text", "text": "A value."}]}
    return [asking(first, "What is this?"), answer, asking(second, "And this?")]


def _parts(kind):
    """The config, the image processor, and what transformers' processor needs besides."""
    if kind.startswith("qwen"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
        tower = {"depth": 2, "num_heads": 2, "patch_size": 4}
        if kind == "qwen2_vl":
            tower |= {"embed_dim": 32, "hidden_size": 128}
        else:
            tower |= {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 128}
            tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
        config = {"text_config": TEXT | {"rope_parameters": rope}, "vision_config": tower}
        config |= {
            "image_token_id": IMAGE,
            "video_token_id": VIDEO,
            "vision_start_token_id": 513,
            "vision_end_token_id": 514,
        }
        return config, transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64), {}
    if kind == "idefics3":
        config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": CLIP}
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        config |= {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 0}
        return config, transformers.Idefics3ImageProcessorPil(**sizes), {"image_seq_len": 4}
    text = TEXT | {"model_type": "llama" if kind == "llava" else "mistral"}
    config = {"text_config": text, "vision_config": CLIP | {"model_type": "clip_vision_model"}}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    counting = {
        "patch_size": 8,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    if kind == "llava":
        return (
            config | {"image_token_index": IMAGE},
            transformers.CLIPImageProcessorPil(**sizes),
            counting,
        )
    config |= {"image_token_index": IMAGE, "image_grid_pinpoints": GRIDS}
    return (
        config,
        transformers.LlavaNextImageProcessorPil(image_grid_pinpoints=GRIDS, **sizes),
        counting,
    )


class Reference:
    def __init__(self, folder, kind, deviation=FLAT):
        self.kind = kind
        values, self.images, self.extra = _parts(kind)
        values["text_config"]["initializer_range"] = deviation
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **values)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 2 and any(
                part in name for part in ("merger", "projector", "connector")
            ):
                parameter.data.normal_(0, 0.06)
        model.half().save_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )
        self.images.save_pretrained(folder)

        tokenizer = tokenizers.Tokenizer.from_file(str(GPTQ / "tokenizer.json"))
        tokenizer.add_special_tokens(ADDED)
        if kind.startswith("llava"):  # which takes a BOS that its template does not write
            first = ("<|endoftext|>", 0)
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
                f"{first[0]} $A", special_tokens=[first]
            )
        tokenizer.save(str(folder / "tokenizer.json"))
        shutil.copyfile(GPTQ / "tokenizer_config.json", folder / "tokenizer_config.json")
        edit_json(folder / "tokenizer_config.json", extra_special_tokens={"image_token": "<image>"})
        image = "<|vision_start|><image><|vision_end|>" if kind.startswith("qwen") else "<image>"
        self.template = template(image)
        write_json(folder / "chat_template.json", {"chat_template": self.template})
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def take_weights_of(self, folder):
        """The text model's linears, as a quantised folder has them."""
        weights = Checkpoint(folder).weights
        for name, parameter in self.model.named_parameters():
            if (module := plain_name(name).removesuffix(".weight")) in weights.linears:
                parameter.data = torch.from_numpy(weights.decode(module))

    def inputs(self, messages):
        text = self.tokenizer.apply_chat_template(
            messages, chat_template=self.template, tokenize=False, add_generation_prompt=True
        )
        images = [part["image"] for one in messages for part in one["content"] if "image" in part]
        if not self.kind.startswith("qwen"):
            name = {"llava": "Llava", "llava_next": "LlavaNext", "idefics3": "Idefics3"}[self.kind]
            processor = getattr(transformers, f"{name}Processor")(
                self.images, self.tokenizer, **self.extra
            )
            return dict(processor(text=[text], images=[images], return_tensors="pt"))
        # Its processor class insists on a video processor, and that on torchvision.
        inputs = dict(self.images(images=images, return_tensors="pt"))
        counts = iter(inputs["image_grid_thw"].prod(-1) // 4)
        first, *rest = text.split("<image>")
        text = first + "".join("<image>" * next(counts) + after for after in rest)
        return inputs | {"input_ids": torch.tensor([self.tokenizer.encode(text)])}

    @torch.no_grad()
    def logits(self, inputs, following):
        ids = torch.cat([inputs["input_ids"], torch.tensor([following])], dim=1)
        inputs = {
            k: v for k, v in inputs.items() if k not in ("attention_mask", "mm_token_type_ids")
        }
        if self.kind.startswith("qwen"):
            inputs["mm_token_type_ids"] = (ids == IMAGE).int() + 2 * (ids == VIDEO).int()
        return self.model(**inputs | {"input_ids": ids}).logits[0].numpy()

    def check(self, model, monkeypatch, tolerance=0.015):
        """The logits of every prompt position and of the tokens decoded after."""
        backend, rows = backend_of(model), {}
        forward = backend.forward

        def recording(spans):
            logits = forward([dataclasses.replace(span, logits=len(span.tokens)) for span in spans])
            ends = np.cumsum([len(span.tokens) for span in spans])
            for span, end in zip(spans, ends, strict=True):
                rows.update(enumerate(logits[end - len(span.tokens) : end].copy(), span.start))
            return np.concatenate(
                [logits[end - s.logits : end] for s, end in zip(spans, ends, strict=True)]
            )

        messages = chat(picture(90, 50, seed=1), picture(40, 72, seed=2))
        options = {
            "max_tokens": 8,
            "temperature": 0,
            "ignore_eos": True,
            "logit_bias": {IMAGE: -np.inf},
        }
        with monkeypatch.context() as patch:
            patch.setattr(backend, "forward", recording)
            result = model.generate(messages, **options)
        inputs = self.inputs(messages)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        wanted, prompt = self.logits(inputs, result.token_ids[:-1]), len(result.prompt_token_ids)
        found = np.stack([rows[position] for position in range(len(wanted))])
        assert relative_error(found[:prompt], wanted[:prompt]) < tolerance
        assert relative_error(found[prompt:], wanted[prompt:]) < tolerance

        # From the cache, in a batch with another image and with plain text.
        other = chat(picture(90, 50, seed=1), picture(64, 64, seed=3))
        again, changed, _ = model.generate_many([messages, other, "Some text"], **options)
        assert again.metrics.cached_tokens == prompt - 1
        for one, sent in ((again, messages), (changed, other)):
            scores = self.logits(self.inputs(sent), one.token_ids[:-1])[-8:, :553]
            scores[:, IMAGE] = -np.inf
            assert (scores.max(axis=1) - scores[np.arange(8), one.token_ids]).max() < 0.05
