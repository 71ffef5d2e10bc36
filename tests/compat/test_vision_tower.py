"""exllamav2's way of giving a model images, against the option `images`."""

import pytest
from helpers import GPTQ
from vision_reference import IMAGE, KINDS, SHARP, Reference, picture

import exlkit
from exlkit import RequestError
from exlkit.compat import DynamicGenerator, DynamicJob, Settings, VisionTower


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    Reference(folder := tmp_path_factory.mktemp("vision"), "qwen2_5_vl", SHARP)
    with exlkit.load(folder) as model:
        yield model


def greedy(model, prompt, images):
    return model.generate(prompt, images=images, max_tokens=8, temperature=0, ignore_eos=True)


def embed(model, image, alias=None):
    return VisionTower().get_image_embeddings(model, None, image, alias)


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_with_two_images(kind, tmp_path):
    Reference(tmp_path, kind, SHARP)
    images = [picture(90, 50, seed=1), picture(40, 72, seed=2)]
    with exlkit.load(tmp_path) as model:
        marked = "<|vision_start|><image><|vision_end|>" if "qwen" in kind else "<image>"
        text = f"See {marked} and {marked}{marked} What?"
        wanted = greedy(model, text, [images[1], images[0], images[1]])

        # One alias starts the other, and the prompt has them in another order, and one twice.
        embeddings = [embed(model, images[0], "IMG1"), embed(model, images[1], "IMG10")]
        images[0].close()
        generator = DynamicGenerator(model)
        ids = generator.tokenizer.encode(
            "See IMG10 and IMG1IMG10 What?", add_bos=False, embeddings=embeddings
        ).tolist()
        ids[0][:0] = model.tokenizer.encode("")
        generator.enqueue(DynamicJob(ids, 8, gen_settings=Settings.greedy(), embeddings=embeddings))
        results = []
        while generator.num_remaining_jobs():
            results += generator.iterate()

    assert embeddings[0].metadata == {"original_size": (50, 90)}
    assert results[-1]["full_completion"] == wanted.text
    # The cache knows a prompt by its tokens and its pixels, so the two prompts are the same.
    assert results[-1]["cached_tokens"] == len(wanted.prompt_token_ids) - 1


def test_generate_takes_embeddings_for_each_prompt(seeing):
    frames = [picture(32, 24, seed) for seed in range(4)]
    video = VisionTower().get_video_embeddings(seeing, None, frames)
    image = embed(seeing, frames[0])
    assert (video.length, image.first_index) == (2 * 12 + 2, video.first_index + video.length)
    assert image.get_ids_tensor().tolist() == [image.get_ids()]

    generator = DynamicGenerator(seeing)
    options = {"gen_settings": Settings.greedy(), "completion_only": True}
    prompts = [f"{video.text_alias} What?", f"{image.text_alias} What?", "What?"]
    found = generator.generate(prompts, 8, embeddings=[[video], [image], None], **options)
    marked = "<|vision_start|><image><|vision_end|> What?"
    requests = [(marked, [frames]), (marked, frames[:1]), ("What?", [])]
    assert found == [greedy(seeing, *request).text for request in requests]
    assert len(set(found)) == 3
    assert generator.generate(prompts[0], 8, embeddings=[video], **options) == found[0]


def test_misuse_is_named(seeing):
    image = embed(seeing, picture(16, 16))
    ids = image.get_ids()
    for row, embeddings in [(ids, None), (ids[1:], [image]), ([*ids[:-1], 5], [image])]:
        with pytest.raises(RequestError, match="cut short or is not in embeddings"):
            DynamicJob([row], 5, embeddings=embeddings)
    with pytest.raises(RequestError, match="Only the first may have one"):
        DynamicJob([[ids], [ids]], 5, gen_settings=Settings(cfg_scale=2), embeddings=[image])
    with pytest.raises(RequestError, match="placeholder"):
        DynamicGenerator(seeing).enqueue(DynamicJob([[*ids, IMAGE]], 5, embeddings=[image]))
    with pytest.raises(RequestError, match="a list of embeddings, or None, for each of the 2"):
        DynamicGenerator(seeing).generate(["a", "b"], 5, embeddings=[image])
    with pytest.raises(RequestError, match="should be a PIL image"):
        embed(seeing, "cat.png")
    with pytest.raises(RequestError, match="should be a list of PIL images"):
        VisionTower().get_video_embeddings(seeing, None, picture(16, 16))
    with exlkit.load(GPTQ) as blind, pytest.raises(RequestError, match="reads only text"):
        embed(blind, picture(16, 16))
