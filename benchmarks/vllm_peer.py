"""vLLM's offline `LLM.generate`, in an environment of its own. Each line of stdin is a job; replies go to a pipe."""

import json
import os
import sys
import time


def main():
    start = time.perf_counter()
    from vllm import LLM, SamplingParams

    llm, replies = LLM(**json.loads(sys.argv[1])), os.fdopen(int(sys.argv[2]), "w", buffering=1)
    llm.generate([f"{number} to warm up " * 30 for number in range(16)], SamplingParams(max_tokens=8), use_tqdm=False)
    print(json.dumps(time.perf_counter() - start), file=replies)
    for rows in map(json.loads, sys.stdin):
        assert llm.reset_prefix_cache() is not False
        parameters = [SamplingParams(**{"temperature": 0} | row["sampling_params"]) for row in rows]
        start = time.perf_counter()
        results = llm.generate([row["prompt"] for row in rows], parameters, use_tqdm=False)
        seconds = time.perf_counter() - start
        tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
        print(json.dumps([tokens, seconds]), file=replies)


if __name__ == "__main__":
    main()
