"""Embeds passages of mixed length with all-MiniLM-L6-v2: Coppice and llama.cpp's server over HTTP,
and ONNX Runtime in this process.

    python tests/e2e/bench_embeddings.py build --llama-cpp FOLDER --converter FILE

It needs tests/requirements-torch.txt and tests/requirements-onnx.txt. The passages are seeded runs
of words from docs/. Each engine tries several ways of batching on some of them, and the fastest is
then timed on all, from texts to vectors. The engines take turns, and each one's best time counts.
"""

import argparse
import base64
import contextlib
import http.client
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

from harness import Server, end_process, free_port, wait_until

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
LONGEST, TRIAL = 256, 10  # tokens in a passage; one passage in so many helps to choose the batching
DOCS = Path(__file__).resolve().parents[2] / "docs"


def passages_of(tokenizer, count, seed=0):
    """Log-normal in length, from a few words to the model's limit."""
    text = " ".join(path.read_text() for path in sorted(DOCS.rglob("*.md")))
    words, draw, passages = re.findall(r"[A-Za-z][a-z']*[,.]?", text), random.Random(seed), []
    while len(passages) < count:
        start = draw.randrange(len(words) - LONGEST)
        passage = " ".join(words[start : start + 2 + int(draw.lognormvariate(3.8, 0.8))])
        if len(tokenizer.encode(passage)) <= LONGEST:
            passages.append(passage)
    return passages


def post(port, texts):
    body = json.dumps({"model": "any", "input": texts, "encoding_format": "base64"})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]]


def over_http(port, size, texts):
    """Two clients, so that the server need not wait for one."""
    requests = [texts[start : start + size] for start in range(0, len(texts), size)]
    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(partial(post, port), requests)))


# An engine yields its ways of batching: a label, a function of texts, and its processes.


def services_of(server):
    return [service["pid"] for service in server.get("/health").json["services"]]


@contextlib.contextmanager
def serve(arguments, folder, *flags):
    server = Server(arguments.build, folder, "--threads", arguments.threads, *flags)
    with contextlib.ExitStack() as stack:
        stack.enter_context(server)
        yield server
        with contextlib.redirect_stdout(io.StringIO()):  # its log
            stack.close()


def coppice(stack, arguments, folder, *flags):
    server = stack.enter_context(serve(arguments, folder, *flags))
    for size in 64, 2000:
        yield f"{size} a request", partial(over_http, server.port, size), services_of(server)


def is_healthy(process, port):
    assert process.poll() is None, "llama-server has exited"
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


def llama_cpp(stack, arguments, folder, kind):
    model = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
    convert = [sys.executable, arguments.converter, folder, "--outtype", kind, "--outfile", model]
    subprocess.run(convert, check=True, capture_output=True)
    for slots, rows in (1, 256), (4, 256), (8, 512), (32, 2048):
        for flash in "on", "off":
            port = free_port()
            command = [arguments.llama_cpp / "llama-server", "--model", model, "--embeddings"]
            command += ["--port", port, "-t", arguments.threads, "-np", slots, "-fa", flash]
            command += ["-c", slots * 2 * LONGEST, "-b", rows, "-ub", rows, "--cache-ram", 0]
            process = subprocess.Popen([*map(str, command), "--log-disable"])
            stack.callback(end_process, process)
            wait_until(partial(is_healthy, process, port), "llama-server")
            label = f"{slots} slots, {rows} rows, flash attention {flash}"
            yield label, partial(over_http, port, 64), [process.pid]


def onnx_runtime(_, arguments, folder, name):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, f"onnx/{name}"), options)
    tokenizer = plain_tokenizer(folder)

    def embed(size, texts):
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(each) for each in ids])
        vectors = np.empty((len(texts), session.get_outputs()[0].shape[-1]), np.float32)
        for start in range(0, len(texts), size):
            batch = order[start : start + size]
            tokens, mask = np.zeros((2, len(batch), len(ids[batch[-1]])), np.int64)
            for row, index in enumerate(batch):
                tokens[row, : len(ids[index])], mask[row, : len(ids[index])] = ids[index], 1
            inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
            vectors[batch] = (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    for size in 1, 4, 8, 16, 32:
        yield f"{size} a batch, sorted by length", partial(embed, size), []


def plain_tokenizer(folder):
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


# Measuring


def cpu_seconds(pids):
    """Of those processes and this one."""
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids]
    ticks = sum(int(each[11]) + int(each[12]) for each in fields)
    return ticks / os.sysconf("SC_CLK_TCK") + time.process_time()


def timed(way, texts):
    """Seconds, CPU seconds and the vectors."""
    _, embed, pids = way
    cpu, start = cpu_seconds(pids), time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, cpu_seconds(pids) - cpu, vectors


def trial(way, texts):
    timed(way, texts[:4])
    return timed(way, texts[::TRIAL])[0]


def race(arguments, folder, texts):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(folder, device="cpu").encode(texts)
    engines = {"Coppice": (coppice,), "Coppice, `--quant none`": (coppice, "--quant", "none")}
    engines["ONNX Runtime, FP32"] = (onnx_runtime, "model.onnx")
    engines["ONNX Runtime, INT8"] = (onnx_runtime, "model_quantized.onnx")
    if arguments.llama_cpp:
        engines |= {f"llama.cpp, {kind.upper()}": (llama_cpp, kind) for kind in ("f16", "q8_0")}
    with contextlib.ExitStack() as stack:
        ways = {
            name: min(engine(stack, arguments, folder, *more), key=partial(trial, texts=texts))
            for name, (engine, *more) in engines.items()
        }
        rounds = [
            {n: timed(way, texts) for n, way in ways.items()} for _ in range(arguments.rounds)
        ]
    best = {name: min((each[name] for each in rounds), key=lambda run: run[0]) for name in ways}
    print("| engine | batching | passages/s | Coppice's speed-up | CPU s | least cosine | mean |")
    print("|---|---|---|---|---|---|---|")
    for name, (seconds, cpu, vectors) in best.items():
        cosines = (vectors.astype(float) * expected).sum(1) / np.linalg.norm(vectors, axis=1)
        figures = [f"{len(texts) / seconds:,.0f}", f"{seconds / best['Coppice'][0]:.2f}×"]
        figures += [f"{cpu:.1f}", f"{cosines.min():.5f}", f"{cosines.mean():.5f}"]
        print(f"| {name} | {ways[name][0]} |", *(f"{figure} |" for figure in figures))


def peak_megabytes(pids):
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) / 1000


def scale(arguments, folder, tokenizer):
    print("| passages | seconds | the services' peaks of memory, summed, MB |")
    print("|---|---|---|")
    for count in arguments.passages, 10 * arguments.passages:
        texts = passages_of(tokenizer, count)
        with serve(arguments, folder) as server:
            way = "", partial(over_http, server.port, arguments.passages // 4), services_of(server)
            print(f"| {count:,} | {timed(way, texts)[0]:.2f} | {peak_megabytes(way[2]):.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("build", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-server")
    parser.add_argument("--converter", type=Path, default="build/converter/convert_hf_to_gguf.py")
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", choices=["race", "scale"])
    arguments = parser.parse_args()
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    tokenizer = plain_tokenizer(folder)
    texts = passages_of(tokenizer, arguments.passages)
    lengths = [len(encoding) for encoding in tokenizer.encode_batch(texts)]
    print(f"{len(texts):,} passages of {min(lengths)} to {max(lengths)} tokens,", end=" ")
    print(f"{sum(lengths):,} in all, on {arguments.threads} threads\n")
    if arguments.only != "scale":
        race(arguments, folder, texts)
        print()
    if arguments.only != "race":
        scale(arguments, folder, tokenizer)


if __name__ == "__main__":
    main()
