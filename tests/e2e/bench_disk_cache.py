"""What the disk cache saves: the time to a first token when the prompt is cold, restored after a
restart, and cached in memory.

    python tests/e2e/bench_disk_cache.py build MODEL FOLDER 4000 [options of coppice serve]

FOLDER is on the disk to be measured. The entries are dropped from the page cache before the read.
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

from harness import Server


def first_token(server, prompt, label):
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 1}
    server.post("/v1/completions", body | {"prompt": [1, 2]})  # so that the workers are warm
    start = time.monotonic()
    reply = server.post("/v1/completions", body).json
    ms = 1000 * (time.monotonic() - start)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    print(f"{label:10}{ms:10.1f} ms, {cached} of {len(prompt)} tokens cached")
    return reply["choices"][0]


def drop_from_page_cache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(build, model, parent, tokens, *options):
    prompt = list(random.Random(0).randbytes(int(tokens)))
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        flags = ["--disk-cache", folder, "--log-level", "warning", *options]
        with Server(build, model, *flags) as server:
            cold = first_token(server, prompt, "cold")
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        for path in files:
            drop_from_page_cache(path)
        print(f"{len(files)} entries, {sum(path.stat().st_size for path in files) / 1e6:.1f} MB")
        with Server(build, model, *flags) as server:
            restored = first_token(server, prompt, "restored")
            first_token(server, prompt, "in memory")
    print("the log-probabilities are", "equal" if restored == cold else "different")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
