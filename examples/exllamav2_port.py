"""A loop written for ExLlamaV2StreamingGenerator. Only its set-up has changed.

python examples/exllamav2_port.py [MODEL]
"""

import sys
import time

import exlkit
from exlkit.compat import Settings, StreamingGenerator

# These four lines replace the config, model, cache, tokenizer, generator and sampler settings.
model = exlkit.load(sys.argv[1] if len(sys.argv) > 1 else None, gpu_split="auto")
generator = StreamingGenerator(model)
tokenizer = generator.tokenizer
settings = Settings()

settings.temperature = 0.85
settings.top_k = 50
settings.top_p = 0.8
settings.token_repetition_penalty = 1.05
settings.disallow_tokens(tokenizer, [tokenizer.eos_token_id])

prompt = "Our story begins in a small fishing village, where"
input_ids = tokenizer.encode(prompt, add_bos=True)
max_new_tokens = 60

generator.warmup()
generator.set_stop_conditions([tokenizer.eos_token_id])
generator.begin_stream(input_ids, settings)

print(prompt, end="", flush=True)
began, generated_tokens = time.perf_counter(), 0
while True:
    chunk, eos, _ = generator.stream()
    generated_tokens += 1
    print(chunk, end="", flush=True)
    if eos or generated_tokens == max_new_tokens:
        break
print(f"\n\n{generated_tokens / (time.perf_counter() - began):.1f} tokens/s")

model.close()
