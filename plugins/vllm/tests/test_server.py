"""The real `vllm serve`, with its default cache and no compiler on its path."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {
    "role": "system",
    "content": "You are a careful assistant who answers in one sentence. " * 6,
}
QUESTIONS = [
    "What is the capital of France?",
    "Name a prime.",
    "Why is the sky blue?",
    "What do bees make?",
]


@contextlib.contextmanager
def server(command, environment, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, env=environment, start_new_session=True, **options)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
    try:
        deadline = time.monotonic() + 600
        while True:
            assert process.poll() is None, "the server stopped"
            assert time.monotonic() < deadline, "the server did not start"
            with contextlib.suppress(httpx.ConnectError):
                client.get("/health")
                break
            time.sleep(1)
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
        process.wait(90)


def chat(client, question, **options):
    messages = [SYSTEM, {"role": "user", "content": question}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 16, "temperature": 0} | options
    return client.post("/v1/chat/completions", json=body).raise_for_status().json()


def test_concurrent_chats_give_transformers_tokens(tmp_path):
    (tmp_path / "lscpu").symlink_to(shutil.which("lscpu"))
    environment = os.environ | {"PATH": str(tmp_path), "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--dtype", "float32"]
    with server(command, environment) as client, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda x: chat(client, x, return_token_ids=True), QUESTIONS))
        choice = chat(client, QUESTIONS[0], structured_outputs={"choice": ["yes", "no"]})
    assert choice["choices"][0]["message"]["content"] in ("yes", "no")
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for reply in replies:
        ids = torch.tensor([reply["prompt_token_ids"]])
        expected = stock.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, do_sample=False
        )
        assert reply["choices"][0]["token_ids"] == expected[0, ids.shape[1] :].tolist()


def test_transformers_serves_on_our_kernels_under_run(tmp_path):
    command = [
        sys.executable,
        "-m",
        "gatherops",
        "run",
        "transformers",
        "serve",
        MODEL,
        "--dtype",
        "float32",
    ]
    with (tmp_path / "log").open("w") as log, server(command, os.environ, stderr=log) as client:
        reply = chat(client, QUESTIONS[0])
    assert "Paris" in reply["choices"][0]["message"]["content"]
    lines = (tmp_path / "log").read_text().splitlines()
    last_line = [line for line in lines if line.startswith("gatherops: ")][-1]
    assert "attention" in last_line
    assert "rope" in last_line
