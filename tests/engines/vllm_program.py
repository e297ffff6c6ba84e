"""Serves the requests of `served_models` in vLLM: `vllm_program.py MODEL RESULT.json [OPTIONS AS JSON]`.

It uses prefix caching, chunked prefill and CUDA graphs, and knows nothing of Tilewright but how to count its kernels.
"""

import json
import sys
from pathlib import Path

from loaded_kernels import loaded_kernels
from served_models import FORCED, LONGEST, batches
from vllm import LLM, SamplingParams

OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": LONGEST,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 1024,
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "kv_cache_memory_bytes": 1 << 27,
    "gpu_memory_utilization": 0.03,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


def serve(engine, requests, is_forced):
    shared = {"max_tokens": FORCED, "ignore_eos": True, "temperature": 0, "logprobs": 0, "detokenize": False}
    settings = [
        SamplingParams(trace_decode_token_ids=forced if is_forced else None, **shared) for _, forced in requests
    ]
    return engine.generate([{"prompt_token_ids": prompt} for prompt, _ in requests], settings, use_tqdm=False)


def log_probabilities(answer):
    (output,) = answer.outputs
    return [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]


def main(model, result, options="{}"):
    options = OPTIONS | json.loads(options)
    is_forced = "speculative_config" not in options  # vLLM cannot force the tokens that it speculates on
    engine = LLM(model, enable_trace_replay=is_forced, **options)
    ready = engine.collective_rpc(lambda worker: loaded_kernels())[0]
    answers = [answer for batch in batches() for answer in serve(engine, batch, is_forced)]
    engine.reset_prefix_cache()
    found = {
        "tokens": [list(answer.outputs[0].token_ids) for answer in answers],
        "log_probabilities": [log_probabilities(answer) for answer in answers],
        "cached_tokens": sum(answer.num_cached_tokens for answer in answers),
        "second_alone": log_probabilities(serve(engine, batches()[0][1:2], is_forced)[0]),
        "ready_kernels": len(ready),
        "late_kernels": sorted({*engine.collective_rpc(lambda worker: loaded_kernels())[0]} - {*ready}),
    }
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
