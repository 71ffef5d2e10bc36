"""Tiny models built with transformers, and its logits for them."""

import shutil

import torch
import transformers
from helpers import GPTQ, read_json

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.tensors import to_float32

transformers.logging.disable_progress_bar()
torch.set_num_threads(1)

TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def build(folder, model_type="llama", dtype=torch.float16, shard_size="1GB", **config):
    """Saves a random model with a tokenizer, and returns it in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY | config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        # As initialised, norms are 1 and biases 0, which would hide their being ignored.
        if name.endswith(("norm.weight", "bias")):
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(GPTQ / name, folder / name)
    return reload(folder)


def reload(folder, **config):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **config
    )


def with_decoded_weights(folder):
    """A float32 transformers model that holds the weights as exlkit's readers decode them."""
    values = read_json(folder / "config.json") | {"tie_word_embeddings": False}
    values.pop("quantization_config", None)
    config = transformers.AutoConfig.for_model(**values)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    weights = Checkpoint(folder).weights
    for name, parameter in model.named_parameters():
        module = name.removesuffix(".weight")
        is_linear = module in weights.linears
        decoded = weights.decode(module) if is_linear else to_float32(weights.tensors.read(name))
        assert decoded.shape == parameter.shape
        parameter.data = torch.from_numpy(decoded)
    return model


@torch.no_grad()
def logits(model, ids):
    return model(torch.tensor([ids])).logits[0].numpy()
