"""The option `images`: images and videos in a prompt that is not a chat."""

import asyncio

import numpy as np
import pytest
import torch
from helpers import GPTQ, relative_error
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from vision_reference import IMAGE, KINDS, SHARP, VIDEO, Reference, chat, picture

import exlkit
from exlkit import RequestError

GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logit_bias": {IMAGE: -np.inf}}
MARKED = "<|vision_start|><image><|vision_end|>"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    Reference(folder := tmp_path_factory.mktemp("vision"), "qwen2_vl", SHARP)
    with exlkit.load(folder) as model:
        yield model


def logits_of(model, prompt, **options):
    """The result, and the logits that each of its tokens was chosen from."""
    rows = []
    result = model.generate(
        prompt, logits_processor=lambda _, row: rows.append(row.copy()), **options
    )
    return result, np.stack(rows)[:, :IMAGE]


@pytest.mark.parametrize("kind", KINDS)
def test_text_and_ids_equal_the_chat(kind, tmp_path):
    reference = Reference(tmp_path, kind, SHARP)
    images = [picture(90, 50, seed=1), picture(40, 72, seed=2)]
    text = reference.tokenizer.apply_chat_template(
        chat(*images), chat_template=reference.template, tokenize=False, add_generation_prompt=True
    )
    with exlkit.load(tmp_path, reuse_prefix=False) as model:
        assert model.info.image_token_id == IMAGE
        wanted, wanted_logits = logits_of(model, chat(*images), **GREEDY)
        for prompt in (text, model.encode(text, images=images)):
            found, logits = logits_of(model, prompt, images=images, **GREEDY)
            assert found.prompt_token_ids == wanted.prompt_token_ids
            assert np.array_equal(logits, wanted_logits)


def video_patches(frames):
    """Qwen's patches, cut from the pixels, since its video processor would need torchvision."""
    pixels = (np.stack(frames) / 255 - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD
    count, height, width, _ = pixels.shape
    # The axes: grid, time, token row, patch row, y, token column, patch column, x, colour.
    pixels = pixels.reshape(count // 2, 2, height // 8, 2, 4, width // 8, 2, 4, 3)
    patches = pixels.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * 2 * 4 * 4)
    return {
        "pixel_values_videos": torch.from_numpy(patches).float(),
        "video_grid_thw": torch.tensor([[count // 2, height // 4, width // 4]]),
    }


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl"])
def test_a_video_and_an_image_against_transformers(kind, tmp_path):
    reference = Reference(tmp_path, kind, SHARP)
    # Five grids of 3 x 4 tokens, so that time is the longest axis. The last frame is repeated.
    frames = [picture(32, 24, seed) for seed in range(9)]
    image = picture(24, 16, seed=20)
    with exlkit.load(tmp_path) as model:
        text = f"See {MARKED} and {MARKED}. What?"
        result, found = logits_of(model, text, images=[frames, image], **GREEDY)
        changed = model.generate(text, images=[[*frames[:-1], frames[0]], image], **GREEDY)

    ids = np.array(result.prompt_token_ids)
    start = result.prompt_token_ids.index(IMAGE)
    ids[start : start + 5 * 3 * 4] = VIDEO
    inputs = video_patches([*frames, frames[-1]]) | {"input_ids": torch.from_numpy(ids[None])}
    inputs |= reference.images(images=[image], return_tensors="pt")
    wanted = reference.logits(inputs, result.token_ids[:-1])[-6:, :IMAGE]
    assert relative_error(found, wanted) < 0.001
    assert changed.metrics.cached_tokens <= start


def test_an_event_loop_may_close_its_images(seeing):
    def request():
        image, frame, other = picture(40, 40, seed=5), picture(16, 16), picture(24, 24, seed=6)
        options = {"negative_prompt": chat(other, other), "guidance_scale": 2.0, **GREEDY}
        return [image, frame, other], options | {"images": [image, [frame, frame]]}

    async def main():
        opened, options = request()
        stream = seeing.stream(MARKED * 2, **options)
        for image in opened:
            image.close()
        return await stream

    assert asyncio.run(main()).token_ids == seeing.generate(MARKED * 2, **request()[1]).token_ids


def test_misuse_is_named(seeing, tmp_path):
    image = picture(16, 16)
    for prompt, images, message in [
        (MARKED, image, "images is .* a list of images"),
        ("What?", [image], "images has 1 items, and the prompt has 0 of the placeholder <image>"),
        ([5, IMAGE], [image], "The images have 4 tokens, and the prompt has 1 .*Model.encode"),
        ([IMAGE, 5, IMAGE, IMAGE, IMAGE], [image], "other tokens among those of an image"),
        (chat(image, image), [image], "images goes with a raw prompt"),
        (MARKED, [[]], "no frames"),
        (MARKED, [[image, picture(16, 24)]], "Frame 1 of a video is 16 x 24"),
        (MARKED, [[image] * 600], "A video takes 1200 tokens, and the context is 1024"),
    ]:
        with pytest.raises(RequestError, match=message):
            seeing.generate(prompt, images=images)
    with pytest.raises(RequestError, match="images cannot be combined with suffix"):
        seeing.generate(MARKED, images=[image], suffix="x")

    with exlkit.load(GPTQ) as blind, pytest.raises(RequestError, match="reads only text"):
        blind.generate("What?", images=[image])
    Reference(tmp_path, "llava")
    with exlkit.load(tmp_path) as llava:
        llava.generate("<image>", images=[image], max_tokens=1)  # which caches the only frame
        for video in ([image], [image, image]):
            with pytest.raises(RequestError, match=r"video.*reads none"):
                llava.generate("<image>", images=[video])
