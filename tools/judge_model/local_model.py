"""``make judge-check``: serves a small model with Ollama, and checks it as the judge.

Its arguments go to ``cognition-protocols judge check``.
"""

import os
import subprocess
import sys
import tempfile
import venv
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.downloads import ensure_cached
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_http_ok
from cognition_protocols.sandbox.process import Process

MODEL, QUANTISATION = "HuggingFaceTB/SmolLM3-3B", "Q4_K_M"
NAME = f"{MODEL.partition('/')[2]}:{QUANTISATION}".lower()
# conda-forge's llama.cpp is built without AVX: it can quantise, but is too slow to serve.
LLAMA_CPP, OLLAMA = "llama.cpp ==9222 cpu*", "ollama ==0.24.0 cpu*"
HERE = Path(__file__).parent
# The empty thought turns its reasoning mode off.
# Without a limit, a small model can repeat itself until its context is full.
MODELFILE = """
TEMPLATE "{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
<think>

</think>
"
PARAMETER num_predict 300
PARAMETER num_ctx 2048
PARAMETER num_thread 1
PARAMETER repeat_penalty 1
"""


def build_weights():
    def populate_cache(directory):
        tools = conda_tools(LLAMA_CPP)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            python, unquantised = (
                Path(temporary_directory, "bin", "python"),
                Path(temporary_directory, "whole.gguf"),
            )
            venv.create(temporary_directory, with_pip=True)
            install = [python, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
            for command in (
                [*install, "-r", HERE / "requirements.txt"],
                [python, "-P", HERE / "convert.py", MODEL, unquantised],
                [tools / "llama-quantize", unquantised, directory / "model.gguf", QUANTISATION],
            ):
                subprocess.run(command, check=True, stdout=sys.stderr)

    return ensure_cached("judge-model", [MODEL, QUANTISATION], populate_cache) / "model.gguf"


@contextmanager
def serve_model(model):
    """Serve `model` with a temporary, offline Ollama server, and yield the endpoint."""
    ollama, port = conda_tools(OLLAMA) / "ollama", find_free_port()
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": f"{HOST}:{port}"}
        variables |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_KEEP_ALIVE": "-1"}
        Path(home, "Modelfile").write_text(f'FROM "{model}"{MODELFILE}')
        log, ready = model.with_name("server.log"), partial(is_http_ok, port, "/api/version")
        with Process("Ollama", [ollama, "serve"], log, variables=variables, is_ready=ready):
            create = [ollama, "create", NAME]
            subprocess.run(create, cwd=home, env=variables, check=True, stdout=sys.stderr)
            yield f"http://{HOST}:{port}/v1"


def main(arguments):
    with serve_model(build_weights()) as url:
        judge = {
            "LLM_PROVIDER": "openai",
            "LLM_BASE_MODEL_URL_MCE": url,
            "LLM_MODEL_NAME": NAME,
            "LLM_API_KEY": "none",
            "COGNITION_PROTOCOLS_JUDGE_CONCURRENCY": "1",
            "COGNITION_PROTOCOLS_JUDGE_TIMEOUT_SECONDS": "1800",
        }
        check = [sys.executable, "-m", "cognition_protocols", "judge", "check", *arguments]
        return subprocess.run(check, env=os.environ | judge).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
