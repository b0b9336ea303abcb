"""The time to the first token for a new image, against llama.cpp's server on the same files.

    python tests/e2e/bench_images.py build PATH/llama-server MODEL.gguf MMPROJ.gguf [WIDTHxHEIGHT]

llama.cpp's convert_hf_to_gguf.py makes the files, the second with --mmproj. Each request has a JPEG
that neither server has seen. They take turns, so that a machine whose speed drifts treats them
alike, and each uses every core.
"""

import os
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "scripts"), str(ROOT / "tests/oracle")]

from race.servers import serving  # noqa: E402

from small_vision import image_part, picture  # noqa: E402

IMAGES = 5  # after one to warm up


def first_token(server, image):
    """Gives the seconds, and the prompt's tokens."""
    content = [image, {"type": "text", "text": "Describe this picture."}]
    request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    start = time.perf_counter()
    reply = server.ask("/v1/chat/completions", request)
    return time.perf_counter() - start, reply["usage"]["prompt_tokens"]


def main(build, llama_server, model, mmproj, size="1600x1200"):
    # The servers run in folders of their own.
    build, llama_server, model, mmproj = map(os.path.abspath, (build, llama_server, model, mmproj))
    width, height = map(int, size.split("x"))
    common = ["--model", model, "--mmproj", mmproj, "--threads", str(len(os.sched_getaffinity(0)))]
    with (
        serving([f"{build}/bin/coppice", "serve", *common]) as ours,
        serving([llama_server, *common, "--ctx-size", "8192", "--jinja"]) as theirs,
    ):
        turns = [("Coppice", ours), ("llama.cpp", theirs)]
        runs = {name: [] for name, _ in turns}
        for seed in range(1 + IMAGES):
            image = image_part(picture(width, height, seed), "JPEG")
            turns.reverse()
            for name, server in turns:
                runs[name].append(first_token(server, image))
    medians = {}
    for name, results in runs.items():
        seconds, tokens = zip(*results[1:], strict=True)
        medians[name] = statistics.median(seconds)
        print(f"{name:10}{tokens[0]:5} prompt tokens, {medians[name]:6.2f} s", end=" ")
        print(f"({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"llama.cpp / Coppice: {medians['llama.cpp'] / medians['Coppice']:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
