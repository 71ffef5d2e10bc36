"""Builds a tiny Llama checkpoint that says what it is told to.

A script is a cue and some paths, and a path is a list of pieces, each of which becomes one token.
While the cue is anywhere in the prompt, each piece of a path is followed by the next. So a path
starts with the prompt's last piece, and holds no piece twice. Where two paths leave one piece, the
later path is the runner-up. Of several cues in a prompt, the one listed last counts. Off its
script the model finds all tokens about as likely, and EOS a little likelier.
"""

import itertools

import numpy as np
from helpers import write_json
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

HEAD_DIM = 64  # of the one attention head, and so the most scripts that a model can have
UNROTATED = HEAD_DIM // 2 - 1  # the channel that RoPE all but leaves alone


def build(folder, template, scripts, special, **generation):
    """Write the checkpoint into a new folder, and return the folder.

    `scripts` maps each cue to its paths. `special` lists the special tokens, of which the first is
    EOS. Other keywords go into generation_config.json.
    """
    scripted = [piece for paths in scripts.values() for path in paths for piece in path]
    pieces = list(dict.fromkeys([*special, *scripts, *scripted]))
    tokenizer = _tokenizer(pieces, special)
    ids = {piece: tokenizer.encode(piece).ids[0] for piece in pieces}
    eos_id = ids[special[0]]
    tensors = _weights(scripts, ids, eos_id, tokenizer.get_vocab_size())
    intermediate_size, hidden_size = tensors["model.layers.0.mlp.up_proj.weight"].shape

    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", {"eos_token": special[0]})
    write_json(folder / "generation_config.json", {"eos_token_id": eos_id} | generation)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": HEAD_DIM,
        "vocab_size": tokenizer.get_vocab_size(),
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e8,
        "max_position_embeddings": 2**19,
        "eos_token_id": eos_id,
        "tie_word_embeddings": False,
    }
    write_json(folder / "config.json", config)
    return folder


def _tokenizer(pieces, special):
    """One token for each byte, and one for each longer piece."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(piece, special=piece in special, normalized=False)
            for piece in pieces
            if len(piece.encode()) > 1
        ]
    )
    return tokenizer


def _weights(scripts, ids, eos_id, vocab_size):
    """Attention fetches the cue, and one MLP unit for each step fires on its cue and its piece."""
    steps = [
        (cue, piece, successor, 0.8**rank)
        for cue, paths in scripts.items()
        for rank, path in enumerate(paths)
        for piece, successor in itertools.pairwise(path)
    ]
    # Channel 0 is on for every token, and channel 1 for those outside the scripts.
    channels = itertools.count(2)
    current = {piece: next(channels) for piece in ids}
    following = {piece: next(channels) for piece in ids}
    heard = {cue: next(channels) for cue in scripts}
    hidden_size = _round_up(next(channels))
    embed, head = np.zeros((2, vocab_size, hidden_size))
    q, k, v, o = np.zeros((4, HEAD_DIM, hidden_size))
    gate, up, down = np.zeros((3, _round_up(len(steps)), hidden_size))

    embed[:, :2] = 1
    for piece, token in ids.items():
        embed[token, 1] = 0
        embed[token, current[piece]] = 1
        head[token, following[piece]] = 100
    head[eos_id, 0] = 1
    q[UNROTATED, 0] = 16
    for index, cue in enumerate(scripts):
        k[UNROTATED, current[cue]] = 16 * (index + 1)
        v[index, current[cue]] = 1
        o[index, heard[cue]] = 1
    for unit, (cue, piece, successor, strength) in enumerate(steps):
        gate[unit, heard[cue]] = 8
        up[unit, current[piece]] = 1
        down[unit, following[successor]] = strength

    norm = np.full(hidden_size, hidden_size**-0.5)  # makes a vector's length 1
    weights = {
        "model.embed_tokens": embed,
        "model.layers.0.input_layernorm": norm,
        "model.layers.0.self_attn.q_proj": q,
        "model.layers.0.self_attn.k_proj": k,
        "model.layers.0.self_attn.v_proj": v,
        "model.layers.0.self_attn.o_proj": o.T,
        "model.layers.0.post_attention_layernorm": norm,
        "model.layers.0.mlp.gate_proj": gate,
        "model.layers.0.mlp.up_proj": up,
        "model.layers.0.mlp.down_proj": down.T,
        "model.norm": norm,
        "lm_head": head,
    }
    return {
        f"{name}.weight": np.ascontiguousarray(values, np.float32)
        for name, values in weights.items()
    }


def _round_up(size):
    return -(-size // 64) * 64
