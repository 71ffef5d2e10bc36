"""The names and keywords that programs may rely on."""

import dataclasses

import pytest

import exlkit
import exlkit.compat
from exlkit.cli.main import COMMANDS
from exlkit.loading.settings import Settings

# Names may be added here, and never removed.
PUBLIC = {
    exlkit: "BackendError ChatTemplate CheckpointError Chunk ExlkitError FinishReason GpuShare "
    "LoadKeywords LogitsProcessor Metrics Model ModelInfo OptionKeywords Options Progress Prompt "
    "PromptTooLongError RequestError Result Rope Status Stream TokenLogprob TokenStreamer "
    "Tokenizer ToolCall inspect load load_tokenizer",
    exlkit.compat: "DynamicGenerator DynamicGeneratorAsync DynamicJob DynamicJobAsync Settings "
    "StreamingGenerator Tokenizer VisionTower",
}
MEMBERS = {
    exlkit.Model: "close encode fit generate generate_many logits score status stream",
    exlkit.Stream: "cancel progress result wait",
    exlkit.TokenStreamer: "flush is_holding matched push",
    exlkit.Tokenizer: "bos_token_id decode encode eos_token_id id_to_token pad_token_id "
    "special_token_ids token_bytes token_to_id",
    exlkit.ChatTemplate: "render",
    exlkit.Chunk: "content logprobs reasoning text token_ids tool_calls",
    exlkit.ToolCall: "arguments as_dict id name",
    exlkit.TokenLogprob: "logprob token_id top",
    exlkit.Result: "content finish_reason logprobs message metrics prompt_token_ids reasoning "
    "text token_ids tool_calls",
    exlkit.Metrics: "accepted_tokens cached_tokens decode_seconds decode_tokens_per_second "
    "drafted_tokens first_token_seconds generated_tokens image_seconds prompt_seconds "
    "prompt_tokens prompt_tokens_per_second queue_seconds",
    exlkit.ModelInfo: "adapters architecture bits_per_weight bos_token_id cache_bytes cache_tokens "
    "chat_eos_token_ids chat_template context cpu_layers "
    "eos_token_ids format gpu_plan image_token_id is_estimate layers "
    "path rope runs_on_cpu sampling_defaults skipped_checks sources takes_images token_names "
    "vocab_size warnings weight_bytes",
    exlkit.compat.StreamingGenerator: "begin_stream begin_stream_ex full generate_simple "
    "get_sd_stats reset_sd_stats sequence_ids set_stop_conditions stream stream_ex warmup",
    exlkit.compat.DynamicGenerator: "active_jobs cancel clear_queue enqueue generate iterate "
    "num_active_jobs num_pending_jobs num_remaining_jobs pending_jobs set_loras warmup",
    exlkit.compat.VisionTower: "get_image_embeddings get_video_embeddings",
    exlkit.compat.DynamicGeneratorAsync: "active_jobs cancel close enqueue num_active_jobs "
    "num_pending_jobs num_remaining_jobs pending_jobs set_loras warmup",
}
KEYWORDS = {
    Settings: "backend cache_bits cache_tokens chat_template context cpu_layers "
    "draft_model gpu_split "
    "image_options lora "
    "ngram_draft progress quantize_head reuse_prefix rope_alpha rope_scale rope_yarn "
    "tensor_parallel threads",
    exlkit.Options: "adapter banned_strings chat_template_kwargs choices continue_final_message "
    "decode_special_tokens dry_allowed_length "
    "dry_base dry_multiplier dry_range dry_sequence_breakers frequency_penalty grammar "
    "guidance_scale ignore_eos images "
    "logit_bias logits_processor logprobs logprobs_after_sampling max_tokens min_p min_tokens "
    "negative_prompt "
    "parallel_tool_calls penalize_prompt presence_penalty read_ahead regex repetition_penalty "
    "schema seed separate_reasoning stop suffix temperature token_healing tool_choice tools top_k "
    "top_p typical_p xtc_probability xtc_threshold",
}


def test_the_public_names():
    for module, names in PUBLIC.items():
        assert sorted(module.__all__) == names.split()
    for cls, names in MEMBERS.items():
        assert [name for name in dir(cls) if not name.startswith("_")] == names.split()
    assert sorted(COMMANDS) == [
        "batch",
        "bench",
        "chat",
        "generate",
        "inspect",
        "perplexity",
        "quantize",
        "serve",
    ]


@pytest.mark.parametrize("cls", KEYWORDS)
def test_the_keywords_are_kept(cls):
    assert sorted(field.name for field in dataclasses.fields(cls)) == KEYWORDS[cls].split()
