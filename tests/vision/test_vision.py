import asyncio
import base64
import json
import subprocess
import sys
import threading

import openai
import pytest
import torch
from helpers import (
    ROOT,
    copy_of,
    edit_json,
    edit_tensors,
    read_json,
    relative_error,
    run_cli,
    run_script,
)
from PIL import Image, ImageDraw
from servers import serving
from vision_reference import IMAGE, KINDS, SHARP, Reference, chat, encoded, picture

import exlkit
from exlkit import ExlkitError
from exlkit.checkpoint.vision import split_config
from exlkit.cli.main import main
from exlkit.util.files import JsonObject
from exlkit.vision.tower import Tower

FLOAT_TOLERANCE = 0.001
SHORT = {"max_tokens": 6, "temperature": 0}


def asking(image, text="What?"):
    return [
        {
            "role": "user",
            "content": [{"type": "image", "image": image}, {"type": "text", "text": text}],
        }
    ]


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    Reference(folder := tmp_path_factory.mktemp("vision"), "qwen2_vl")
    return folder


@pytest.fixture(scope="module")
def seeing(folder):
    with exlkit.load(folder) as model:
        yield model


@pytest.mark.parametrize("kind", KINDS)
def test_float_logits_with_two_images(kind, tmp_path, monkeypatch):
    wanted = Reference(tmp_path, kind, SHARP)
    with exlkit.load(tmp_path) as model:
        wanted.check(model, monkeypatch, FLOAT_TOLERANCE)


@pytest.mark.parametrize("kind", KINDS)
def test_quantised_logits_with_two_images(kind, tmp_path, monkeypatch):
    wanted, folder = Reference(tmp_path / "float", kind), tmp_path / "quantised"
    flags = ["--format", "gptq", "--bits", "8"]
    assert main(["quantize", str(tmp_path / "float"), "-o", str(folder), *flags]) == 0
    wanted.take_weights_of(folder)
    with exlkit.load(folder) as model:
        wanted.check(model, monkeypatch)


def test_a_quantization_config_inside_the_text_config_is_read(tmp_path, monkeypatch):
    wanted, folder = Reference(tmp_path / "float", "llava"), tmp_path / "quantised"
    flags = ["--format", "gptq", "--bits", "8"]
    assert main(["quantize", str(tmp_path / "float"), "-o", str(folder), *flags]) == 0
    wanted.take_weights_of(folder)
    (folder / "quantize_config.json").unlink()
    config = read_json(folder / "config.json")
    layout = config["quantization_config"]

    def nest(**changes):
        text_config = config["text_config"] | {"quantization_config": layout | changes}
        edit_json(folder / "config.json", text_config=text_config, quantization_config=...)

    nest()
    with exlkit.load(folder) as model:
        wanted.check(model, monkeypatch)
    nest(quant_method="bitsandbytes")
    with pytest.raises(exlkit.CheckpointError, match="bitsandbytes"):
        exlkit.load(folder)


def test_the_float_fixture_shows_each_slip_in_the_positions(tmp_path):
    """The slips are made in transformers' own positions, which are [axis, batch, token]."""
    reference = Reference(tmp_path, "qwen2_vl", SHARP)
    inputs = reference.inputs(chat(picture(90, 50, seed=1), picture(40, 72, seed=2)))
    is_image = inputs["input_ids"] == IMAGE
    right, _ = reference.model.model.get_rope_index(
        inputs["input_ids"],
        mm_token_type_ids=is_image.int(),
        image_grid_thw=inputs["image_grid_thw"],
    )
    right = torch.cat([right, right[..., -1:] + 1], dim=-1)
    is_image = torch.cat([is_image, is_image[:, -1:]], dim=-1)
    slips = {
        "height and width swapped": right[[0, 2, 1]],
        "time and height swapped": right[[1, 0, 2]],
        "no grid": torch.arange(right.shape[-1]).expand_as(right),
        "images one place late": right + is_image,
    }
    wanted = reference.logits(inputs, [5])
    assert relative_error(reference.logits(inputs | {"position_ids": right}, [5]), wanted) < 1e-6
    for name, positions in slips.items():
        found = reference.logits(inputs | {"position_ids": positions}, [5])
        assert relative_error(found, wanted) > 10 * FLOAT_TOLERANCE, name


def test_configs_as_they_were_first_published(folder, seeing, tmp_path):
    flat = copy_of(folder, tmp_path)
    text = read_json(folder / "config.json")["text_config"]
    rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    edit_json(
        flat / "config.json",
        **text
        | rope
        | dict.fromkeys(["text_config", "rope_parameters"], ...)
        | {"model_type": "qwen2_vl"},
    )
    with exlkit.load(flat) as model:
        found, wanted = (
            one.generate(asking(picture(40, 30)), logprobs=0, **SHORT) for one in (model, seeing)
        )
    assert found.logprobs == wanted.logprobs

    sparse = {
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": {"vocab_size": 32064},
    }
    config, vision = split_config(JsonObject("config.json", sparse))
    assert (config.get_int("hidden_size"), config.get_int("vocab_size"), vision.image_token_id) == (
        4096,
        32064,
        32000,
    )


def test_every_way_of_giving_an_image_is_the_same_image(seeing, tmp_path):
    image = picture(40, 30)
    image.save(path := tmp_path / "é [1].png")
    wanted = seeing.generate(asking(image), **SHORT)
    parts = [{"type": "image", "image": source} for source in (path, str(path), encoded(image))]
    parts += [
        {"type": "image_url", "image_url": {"url": url}} for url in (data_url(image), str(path))
    ]
    for part in parts:
        found = seeing.generate(
            [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}], **SHORT
        )
        assert found.token_ids == wanted.token_ids
        assert found.metrics.cached_tokens == found.metrics.prompt_tokens - 1


def test_a_shared_example_is_encoded_and_computed_once_and_others_are_never_shared(
    folder, monkeypatch
):
    sizes, encode = [], Tower.encode
    monkeypatch.setattr(
        Tower, "encode", lambda *given: sizes.append(given[1].size) or encode(*given)
    )
    example, second = picture(96, 96), picture(80, 80, seed=1)
    nearly = second.copy()
    nearly.putpixel((79, 79), (0, 0, 0))
    with exlkit.load(folder) as model:
        first, other = model.generate_many([chat(example, second), chat(example, nearly)], **SHORT)
    ids = other.prompt_token_ids
    assert other.metrics.cached_tokens == [i for i, n in enumerate(ids) if n == IMAGE][144]
    assert ids == first.prompt_token_ids and sizes == [(96, 96), (80, 80), (80, 80)]
    assert first.metrics.image_seconds > 0 and str(first.metrics).startswith("images")


def test_an_image_that_would_not_reach_the_model_is_an_error(seeing, model, folder, tmp_path):
    image = picture(20, 20)
    with pytest.raises(ExlkitError, match="reads only text"):
        model.generate(asking(image))
    for prompt in (
        "<image> What?",
        [IMAGE],
        [{"role": "user", "content": "<image>"}],
        asking(None),
    ):
        with pytest.raises(ExlkitError, match="with no image"):
            seeing.generate(prompt)
    with pytest.raises(ExlkitError, match="wrote 0 image placeholders for 1"):
        seeing.generate([asking(image)[0] | {"role": "assistant"}])
    with pytest.raises(ExlkitError, match="beside its content"):
        seeing.generate([{"role": "user", "content": "What?", "images": [image]}])
    with pytest.raises(ExlkitError, match="takes 2500 tokens"):
        seeing.generate(asking(picture(400, 400)))
    damaged = copy_of(folder, tmp_path)
    edit_tensors(damaged, lambda all: all.pop(next(name for name in all if "merger" in name)))
    with exlkit.load(damaged) as blind, pytest.raises(ExlkitError, match="lack 1 float tensors"):
        blind.generate(asking(image))


def test_image_options(folder):
    with exlkit.load(folder, image_options={"max_pixels": 1024}) as model:
        assert (
            model.generate(asking(picture(400, 400)), **SHORT).prompt_token_ids.count(IMAGE) == 16
        )
    with (
        exlkit.load(folder, image_options={"max_pixel": 1}) as model,
        pytest.raises(ExlkitError, match="max_pixels"),
    ):
        model.generate(asking(picture(8, 8)))
    with (
        exlkit.load(folder, image_options={"do_resize": "false"}) as model,
        pytest.raises(ExlkitError, match="the text 'false' for do_resize"),
    ):
        model.generate(asking(picture(8, 8)))


def test_generate_chat_and_batch(seeing, folder, tmp_path, capsys):
    picture(40, 30).save(path := tmp_path / "a.png")
    (tmp_path / "bad.png").write_text("junk")
    wanted = seeing.generate(asking(path), **SHORT).text
    flags = ["-m", str(folder), "-n", "6", "--temperature", "0"]
    assert main(["generate", *flags, "--image", str(path), "What?"]) == 0
    assert capsys.readouterr().out.rstrip("\n") == wanted.rstrip("\n")
    typed = f"/image {path}\nWhat?\n/save {tmp_path}/c.json\n/load {tmp_path}/c.json\n/retry\n"
    assert run_cli("chat", *flags, stdin=typed.encode()).stdout == f"{wanted}\n" * 2
    (tmp_path / "in.csv").write_text("image,prompt\nbad.png,What?\na.png,What?\n")
    assert main(["batch", str(tmp_path / "in.csv"), "-o", str(tmp_path / "out"), *flags]) == 0
    bad, good = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert "bad.png is not a JPEG" in bad["error"] and good["text"] == wanted


def test_the_server_takes_only_data_urls(seeing, folder, tmp_path):
    (image := picture(40, 30)).save(path := tmp_path / "a.png")
    with serving(folder=folder) as server:

        def ask(part):
            messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
            return server.client.chat.completions.create(model="any", messages=messages, **SHORT)

        reply = ask({"type": "image_url", "image_url": {"url": data_url(image)}})
        assert reply.choices[0].message.content == seeing.generate(asking(image), **SHORT).text
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{server.port}/health"):
            for part in (
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "image", "path": url},
            ):
                with pytest.raises(openai.BadRequestError, match="not a data URL"):
                    ask(part)


def test_text_alone_imports_no_torch_even_with_a_vision_model(folder):
    program = f"""
import sys, exlkit
exlkit.load({str(folder)!r}).generate([{{"role": "user", "content": "Hi"}}], max_tokens=2)
print(sorted({{"torch", "transformers", "PIL"}} & set(sys.modules)))
"""
    assert run_script("-c", program) == "[]\n"


def test_the_example_job(folder, tmp_path):
    picture(40, 30).save(tmp_path / "a.png")
    (tmp_path / "b.txt").write_text("junk")
    lines = run_script(ROOT / "examples/pictures_to_jsonl.py", tmp_path, folder).splitlines()
    assert sorted(list(json.loads(line)) for line in lines) == [
        ["file", "colour"],
        ["file", "error"],
    ]


@pytest.mark.hub
def test_the_real_smolvlm_at_8_bits_names_colours(tmp_path):
    command = [sys.executable, "-m", "exlkit", "quantize", "HuggingFaceTB/SmolVLM-256M-Instruct"]
    command += ["-o", tmp_path, "--format", "gptq", "--bits", "8"]
    done = subprocess.run(command, capture_output=True, text=True)
    if "could not be downloaded" in done.stderr:
        pytest.skip("the hub cannot be reached")
    assert done.returncode == 0, done.stderr

    colours, prompts = ["red", "blue", "green", "yellow"], []
    for index, colour in enumerate(colours):
        draw = ImageDraw.Draw(image := Image.new("RGB", (300 + 40 * index, 300), "white"))
        (draw.ellipse if index % 2 else draw.rectangle)((50, 50, 250, 250), fill=colour)
        prompts.append(
            asking(image, 'What colour is the shape? Answer as JSON, with the key "colour".')
        )
    properties = {"colour": {"enum": [*colours, "black", "purple"]}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["colour"],
        "additionalProperties": False,
    }
    with exlkit.load(tmp_path, image_options={"do_image_splitting": False}) as model:
        results = model.generate_many(prompts, schema=schema, temperature=0)
    assert [json.loads(result.text)["colour"] for result in results] == colours


def test_images_beyond_the_context_are_not_encoded(folder):
    parts = [{"type": "image", "image": picture(40, 30)}] * 500 + [{"type": "image", "image": b"x"}]
    too_long = pytest.raises(exlkit.PromptTooLongError, match="of the prompt's 501 images")
    with exlkit.load(folder, context=64) as model, too_long:
        model.encode([{"role": "user", "content": parts}])


def test_an_event_loop_goes_on_while_an_image_is_encoded(seeing, monkeypatch):
    image = Image.new("RGB", (56, 56), (1, 2, 3))
    chat_before = asking(image.copy())
    may_encode, encode = threading.Event(), Tower.encode

    def held_up(*arguments):
        assert may_encode.wait(30)
        return encode(*arguments)

    async def main():
        with pytest.raises(exlkit.RequestError, match=r"missing\.png"):
            seeing.stream(asking("missing.png"))
        stream = seeing.stream(asking(image), **SHORT)
        image.close()
        asyncio.get_running_loop().call_soon(may_encode.set)
        return await stream

    monkeypatch.setattr(Tower, "encode", held_up)
    assert asyncio.run(main()).token_ids == seeing.generate(chat_before, **SHORT).token_ids
