"""Serves the requests of `served_models` in SGLang: `sglang_program.py MODEL RESULT.json [OPTIONS AS JSON]`.

It uses prefix caching, chunked prefill and CUDA graphs, and knows nothing of Tilewright but how to count its work.
SGLang's scheduler imports this file too, and so gets the two changes below.
"""

import inspect
import json
import os
import sys
from pathlib import Path

import sglang
from loaded_kernels import loaded_kernels
from served_models import FORCED, LONGEST, batches, forced_token

from tilewright.compat._hooks.importing import after_import

OPTIONS = {
    "skip_tokenizer_init": True,
    "context_length": LONGEST,
    "max_running_requests": 8,
    "chunked_prefill_size": 1024,
    "max_total_tokens": 16384,
    "cuda_graph_bs_decode": [1, 2, 4, 8],
    "disable_prefill_cuda_graph": True,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "log_level": "info",
}


def force_tokens():
    """SGLang has no way to force a token that leaves its log-probability as it is."""
    sampler = sys.modules["sglang.srt.layers.sampler"]

    def sample(*args, **kwargs):
        positions = inspect.signature(forward).bind(*args, **kwargs).arguments["positions"]
        sampler.sampler_argmax = lambda logits: forced_token(positions.long() + 1)
        return forward(*args, **kwargs)

    forward, sampler.Sampler.forward = sampler.Sampler.forward, sample


def offer_counts():
    """SGLang kills its scheduler, which therefore prints nothing under `--report`. So it counts at each flush."""
    Scheduler = sys.modules["sglang.srt.managers.scheduler"].Scheduler

    def flush_cache(self, *args, **kwargs):
        served = getattr(sys.modules.get("tilewright._runtime.served"), "served", {})
        Path(os.environ["COUNTS"]).write_text(json.dumps({"kernels": loaded_kernels(), "calls": dict(served)}))
        return flush(self, *args, **kwargs)

    flush, Scheduler.flush_cache = Scheduler.flush_cache, flush_cache


def serve(engine, requests):
    settings = {"max_new_tokens": FORCED, "ignore_eos": True, "temperature": 0}
    return engine.generate(input_ids=[prompt for prompt, _ in requests], sampling_params=settings, return_logprob=True)


def column(answer, index):
    return [step[index] for step in answer["meta_info"]["output_token_logprobs"]]


def main(model, result, options="{}"):
    def counts():
        engine.flush_cache()
        return json.loads(Path(os.environ["COUNTS"]).read_text())

    os.environ["COUNTS"] = f"{result}.counts"
    engine = sglang.Engine(model_path=model, **OPTIONS | json.loads(options))
    ready = counts()["kernels"]
    answers = [answer for batch in batches() for answer in serve(engine, batch)]
    engine.flush_cache()
    found = {
        "tokens": [column(answer, 1) for answer in answers],
        "log_probabilities": [column(answer, 0) for answer in answers],
        "cached_tokens": sum(answer["meta_info"]["cached_tokens"] for answer in answers),
        "second_alone": column(serve(engine, batches()[0][1:2])[0], 0),
        "ready_kernels": len(ready),
        "late_kernels": sorted({*counts()["kernels"]} - {*ready}),
        "calls": counts()["calls"],
    }
    Path(result).write_text(json.dumps(found))
    engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
else:
    after_import("sglang.srt.layers.sampler", force_tokens)
    after_import("sglang.srt.managers.scheduler", offer_counts)
